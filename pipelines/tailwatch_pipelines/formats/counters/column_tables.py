"""Tables that commands print in columns: `dcgmi dmon`, `nvidia-smi dmon` and SONiC's `show pfc counters`."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from tailwatch_pipelines.errors import InputError
from tailwatch_pipelines.formats.base import Context, Decoded, Format
from tailwatch_pipelines.formats.counters.json_messages import JSON_TAGS
from tailwatch_pipelines.formats.counters.readings import read_samples
from tailwatch_pipelines.formats.counters.samples import NO_TIME, SampleList, labels_text, microseconds
from tailwatch_pipelines.formats.counters.spans import Lines
from tailwatch_pipelines.formats.times import parse_time

_NO_VALUE = ("-", "N/A")
_GROUPED = re.compile(r"\d{1,3}(?:,\d{3})+")


@dataclass(frozen=True)
class Table:
    # Its group `titles` holds the titles of the columns after the first. A header may come again at any line.
    header: re.Pattern[str]
    # Its groups are `key`, `cells` and optionally `time`.
    row: re.Pattern[str]
    # What the key is: `gpu` or `port`.
    label: str
    # From the header and a title, the column's name in `names.tsv`.
    name: Callable[[re.Match[str], str], str]
    # Says how to get a time on each row.
    dating: str


def _decode(table: Table, data: bytes, context: Context) -> Decoded:
    decoded, lines, header = Decoded(), Lines(data), None
    # The value and line, by name, key and time.
    cells: dict[tuple[str, str, int], tuple[str, int]] = {}
    for number in range(len(lines.ends)):
        line = lines[number].decode().strip()
        if found := table.header.fullmatch(line):
            header = found
        elif header and (row := table.row.fullmatch(line)):
            try:
                time_us, values = _row(header, row, context)
            except InputError as error:
                decoded.reject(context, number + 1, str(error), f"{header[0]}\n{line}".encode())
                continue
            for title, value in values:
                key = table.name(header, title), row["key"], time_us
                if key in cells and time_us == NO_TIME:
                    decoded.skip("an earlier reading without a time")
                    decoded.warn(f"the rows have no date, so only the last reading is kept; {table.dating}")
                cells[key] = value, number
        elif line:
            decoded.skip("a line that is no row of the table")
    samples = SampleList()
    for (name, subject, time_us), (value, number) in cells.items():
        samples.add(name, labels_text({table.label: subject}), time_us, value, number)
    return read_samples(samples.finish(), JSON_TAGS, lines.locate, context, decoded)


def _row(header: re.Match[str], row: re.Match[str], context: Context) -> tuple[int, list[tuple[str, str]]]:
    """Its time, and the titles and values of the cells that hold one."""
    titles, values = header["titles"].split(), row["cells"].split()
    if len(values) != len(titles):
        raise InputError(f"has {len(values)} values, and the header has {len(titles)}")
    time = " ".join((row.groupdict().get("time") or "").split())
    plain = [value.replace(",", "") if _GROUPED.fullmatch(value) else value for value in values]
    pairs = [(title, value) for title, value in zip(titles, plain, strict=True) if value not in _NO_VALUE]
    return microseconds(parse_time(time, context.read)) if time else NO_TIME, pairs


def _detect(table: Table, head: bytes) -> bool:
    return any(table.header.fullmatch(line.strip()) for line in head[:2_048].decode(errors="replace").split("\n"))


def _format(name: str, command: str, table: Table) -> Format:
    return Format(name, f"the output of {command}", partial(_detect, table), partial(_decode, table))


DCGMI_DMON = _format(
    "dcgmi-dmon",
    "dcgmi dmon",
    Table(
        re.compile(r"# ?(?:Entity|GPU)\s+(?P<titles>[A-Z][A-Z\d_\s]+)"),
        re.compile(r"(?:GPU\s+)?(?P<key>\d+)\s+(?P<cells>.+)"),
        "gpu",
        lambda _, title: f"dcgmi/{title}",
        "dcgm-exporter gives a history",
    ),
)
NVIDIA_SMI_DMON = _format(
    "nvidia-smi-dmon",
    "nvidia-smi dmon",
    Table(
        re.compile(r"#\s*(?:Date\s+)?(?:Time\s+)?gpu\s+(?P<titles>(?:pwr|sm|mclk|fb|pviol|rxpci|sbecc)\b[a-z\d_\s]*)"),
        re.compile(r"(?:(?P<time>\d{8}\s+[\d:]{8})\s+|\d{8}\s+|\d\d:[\d:]{5}\s+)?(?P<key>\d{1,3})\s+(?P<cells>.+)"),
        "gpu",
        lambda _, title: f"dmon/{title}",
        "add `-o DT`",
    ),
)
SONIC_PFC = _format(
    "sonic-pfc",
    "SONiC's show pfc counters",
    Table(
        re.compile(r"Port (?P<way>Rx|Tx)\s+(?P<titles>PFC0[PFC\d\s]*)"),
        re.compile(r"(?P<key>[A-Za-z][\w/-]*\d[a-z]?)\s+(?P<cells>[\dN].*)"),
        "port",
        lambda header, title: f"SAI_PORT_STAT_PFC_{title.removeprefix('PFC')}_{header['way'].upper()}_PKTS",
        "load each run of the command by itself",
    ),
)
