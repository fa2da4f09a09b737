"""The output of `ethtool -S`. It names no time, host or port, so the port comes from a prompt or the file's name."""

import re
from pathlib import PurePath

from tailwatch_pipelines.formats.base import Context, Decoded, Format
from tailwatch_pipelines.formats.counters.json_messages import JSON_TAGS
from tailwatch_pipelines.formats.counters.readings import read_samples
from tailwatch_pipelines.formats.counters.samples import NO_TIME, SampleList, labels_text
from tailwatch_pipelines.formats.counters.spans import Lines

UNKNOWN_PORT = "unknown"
_COUNTER = re.compile(r"(\[[^\]]{1,20}\]: *)?([A-Za-z][^:]{0,200}): *(.*)")
_COMMAND = re.compile(r"ethtool +(?:-S|--statistics) +([\w.-]+)")
_NETDEV = re.compile(r"(?<![a-z0-9])(?:eth|en[opsx]|enP|ibp?|bond|swp|rdma)\d[A-Za-z0-9]*")


def _detect(head: bytes) -> bool:
    counters = re.findall(rb"^[ \t]*[rt]x_\w+: \d+[ \t]*$", head, re.MULTILINE)
    return len(counters) >= 2 or b"NIC statistics:\n" in head


def decode_ethtool(data: bytes, context: Context) -> Decoded:
    decoded, found, lines = Decoded(), SampleList(), Lines(data)
    in_name = _NETDEV.search(PurePath(context.source).name)
    port, unnamed = in_name[0] if in_name else None, False
    for number in range(len(lines.ends)):
        line = lines[number].decode().strip()
        if command := _COMMAND.search(line):
            port = command[1]
        elif not line or line == "NIC statistics:":
            continue
        elif not (counter := _COUNTER.fullmatch(line)):
            decoded.skip("a line that is not name: value")
        elif counter[1]:
            decoded.skip("a counter of one ring, which repeats the port's")
        else:
            unnamed |= port is None
            found.add(f"ethtool/{counter[2]}", labels_text({"port": port or UNKNOWN_PORT}), NO_TIME, counter[3], number)
    if unnamed:
        decoded.warnings.append(
            f"ethtool's output names no port, so it is kept as {UNKNOWN_PORT!r}; "
            "put the interface in the file's name, or the command in the line above the output"
        )
    return read_samples(found.finish(), JSON_TAGS, lines.locate, context, decoded)


ETHTOOL = Format("ethtool", "the output of ethtool -S", _detect, decode_ethtool)
