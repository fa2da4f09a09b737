"""Which job ran where, from Slurm's `sacct --parsable2`."""

import itertools
import math
import re
from collections.abc import Sequence
from dataclasses import replace

import polars as pl

from tailwatch_pipelines.errors import InputError, LimitError
from tailwatch_pipelines.formats.base import Context, Decoded, Format, combine
from tailwatch_pipelines.formats.cells import LINE, parse_rows
from tailwatch_pipelines.formats.native.delimited import find_header, read_table
from tailwatch_pipelines.formats.options import how_to_set
from tailwatch_pipelines.job_states import FINAL_STATES
from tailwatch_pipelines.records import INTEGER, PLACEMENTS, TEXT

_TIME = r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d"
_NO_TIME, NO_NODES = ("Unknown", "None"), "None assigned"
_HEADERLESS_ROW = re.compile(rf"\s*\d+(?:[_+][\d\[\],%-]+)?(?:\.\w+)?\|(?:[^|\n]*\|)*?{_TIME}(?:\||$)".encode(), re.M)
_COMMAND = "sacct --allusers --parsable2 --format=JobID,JobName,State,Start,End,NodeList,AllocTRES"
# (type, count) of the whole job's GPUs. AllocGRES is of Slurm before 20.11, which may write "gpu" as its number.
TRES_GPUS = re.compile(r"(?:^|,)gres/gpu(:[^=,]+)?=(\d{1,9})(?=,|$)")
_GRES_GPUS = re.compile(r"(?:^|,)(?:gpu|7696487)(:[^:,]+)?:(\d{1,9})(?=[,(]|$)")
# Slurm adds who did it: "CANCELLED by 1000".
_STATE = re.compile(rf"(?:{'|'.join(FINAL_STATES)}|RUNNING|PENDING|SUSPENDED|RESIZING)(?: by \d+)?")
# Each host of a job is a row of about 100 bytes, however short the list that names it.
BYTES_A_PLACEMENT = 100

# Several times the largest cluster built, and small enough to refuse `n[0-999999999]` at once.
MAX_HOSTS = 200_000
_ITEM = r"(?:[\w.-]++|\[[\d,-]++\])++"
HOSTLIST = re.compile(rf"{_ITEM}(?:,{_ITEM})*+", re.ASCII)


def _is_header(names: Sequence[str]) -> bool:
    # A table of placements has a state too, beside its host.
    marks = {"nodelist", "node_list", *(() if "host" in names else ("state", "partition"))}
    return ("job" in names or "jobidraw" in names) and not marks.isdisjoint(names)


def _detect(head: bytes) -> bool:
    return bool(_HEADERLESS_ROW.match(head)) or (b"job" in head.lower() and find_header(head, _is_header) is not None)


def _decode(data: bytes, context: Context) -> Decoded:
    notes = Decoded(understood={"JobID, NodeList, Start, End": f"placements (times in {context.read.timezone})"})
    if _HEADERLESS_ROW.match(data):
        data = _missing_header(data, context, notes).encode() + b"\n" + data
        context = replace(context, line_offset=context.line_offset - 1)
    # sacct quotes nothing, so a quote in a job's name is just a character, unless a spreadsheet saved the file again.
    is_from_sacct = b"|" in data[:4_096] and not data.lstrip().startswith(b'"')
    table = read_table(data.replace(b'"', b"'") if is_from_sacct else data, context, _is_header)
    table.frame = table.frame.rename(
        {"node_list": "nodelist"} if "nodelist" not in table.frame.columns else {}, strict=False
    )
    names = table.frame.columns
    if "nodelist" not in names or "start" not in names:
        raise InputError(f"sacct's output needs the columns Start and NodeList; run {_COMMAND}")
    jobs = table.frame.select(
        LINE,
        job=pl.col("jobidraw" if "jobidraw" in names and "job" not in names else "job").str.strip_chars(),
        host=pl.col("nodelist").str.strip_chars(),
        **{name: pl.col(name).str.strip_chars().replace(_NO_TIME, None) for name in ("start", "end") if name in names},
        name=pl.coalesce(pl.col("^job_?name$"), pl.lit(None, TEXT)),
        state=pl.coalesce(pl.col("^state$"), pl.lit("")).str.to_uppercase().str.extract(f"({'|'.join(FINAL_STATES)})"),
        tres=pl.coalesce(pl.col("^alloc_?tres$"), pl.lit("")),
        gres=pl.coalesce(pl.col("^alloc_?gres$"), pl.lit("")),
    )
    is_step = pl.col("job").str.contains(".", literal=True).fill_null(False)
    never_ran = pl.col("start").is_null() | (pl.col("host") == NO_NODES).fill_null(True)
    notes.skip("steps of a job", jobs.filter(is_step).height)
    notes.skip("jobs that have not run", jobs.filter(~is_step & never_ran).height)
    jobs = jobs.filter(~is_step & ~never_ran)

    hosts, gpus, total = [], [], 0
    for line, hostlist, tres, gres in jobs.select(LINE, "host", "tres", "gres").iter_rows():
        try:
            hosts.append(expand(hostlist))
        except ValueError as error:
            notes.reject(context, line, f"NodeList {error}", table.raw(line))
            hosts.append([])
        if (total := total + len(hosts[-1])) * BYTES_A_PLACEMENT > context.limits.max_bytes:
            raise LimitError(f"the jobs have over {total:,} hosts in all, past the size limit; send a shorter period")
        gpus.append(gpu_shares(gpu_count(TRES_GPUS, tres) or gpu_count(_GRES_GPUS, gres), len(hosts[-1])))
    rows = jobs.with_columns(host=pl.Series(hosts, dtype=pl.List(TEXT)), gpus=pl.Series(gpus, dtype=pl.List(INTEGER)))
    rows = rows.explode("host", "gpus").drop_nulls("host")
    return combine([table.notes, notes, parse_rows(PLACEMENTS, rows, context, table.raw)])


def gpu_count(pattern: re.Pattern[str], cell: str) -> int:
    """Slurm lists the GPUs of each type beside their total."""
    counts = {kind: int(count) for kind, count in pattern.findall(cell.strip())}
    return counts.get("", sum(counts.values()))


def gpu_shares(gpus: int, hosts: int) -> list[int | None]:
    """sacct gives only the sum, so it is spread evenly. None listed may mean that Slurm does not track GPUs."""
    return [gpus // hosts + (at < gpus % hosts) if gpus else None for at in range(hosts)]


def _missing_header(data: bytes, context: Context, notes: Decoded) -> str:
    """The columns are the caller's choice. They are inferred only where the cells leave one possibility."""
    if context.read.sacct_format:
        return "|".join(title.partition("%")[0] for title in context.read.sacct_format.split(","))
    rows = [line.split("|") for line in data.decode().strip().split("\n")]
    columns = list(zip(*(row for row in rows if len(row) == len(rows[0])), strict=True))
    times = [at for at, cells in enumerate(columns) if all(re.fullmatch(_TIME, c) or c in _NO_TIME for c in cells)]
    pairs = [(start, end) for start, end in itertools.pairwise(times) if end == start + 1]
    named = [at for at, cells in enumerate(columns) if all(_may_be_hosts(cell) for cell in cells)]
    nodes = [at for at in named if any("[" in cell or cell == NO_NODES for cell in columns[at])] or named
    if len(pairs) != 1 or len(nodes) != 1:
        fix = how_to_set("sacct_format", "the --format that was used")
        raise InputError(f"this sacct output has no header and its columns are ambiguous; drop --noheader, or {fix}")
    titles = {0: "JobID", pairs[0][0]: "Start", pairs[0][1]: "End", nodes[0]: "NodeList"}
    with_gpus = [at for at, cells in enumerate(columns) if any(map(TRES_GPUS.search, cells))]
    if len(with_gpus) == 1:
        titles[with_gpus[0]] = "AllocTRES"
    states = [at for at, cells in enumerate(columns) if all(map(_STATE.fullmatch, cells))]
    if len(states) == 1:
        titles[states[0]] = "State"
    guesses = ", ".join(f"{title} is column {at + 1}" for at, title in titles.items())
    notes.warnings.append(f"there is no header, so it is taken that {guesses}")
    return "|".join(titles.get(at, f"unused{at}") for at in range(len(columns)))


def _may_be_hosts(cell: str) -> bool:
    return cell == NO_NODES or bool(cell[:1].isalpha() and HOSTLIST.fullmatch(cell) and not cell.isupper())


FORMAT = Format("sacct", "Slurm's sacct --parsable2", _detect, _decode)


def expand(hostlist: str) -> list[str]:
    """Every host's name, with its zero padding. Raises ValueError."""
    if not HOSTLIST.fullmatch(hostlist):
        cause = "is cut short; use sacct --parsable2" if hostlist.endswith("+") else "is not a list of hosts"
        raise ValueError(f"{hostlist[:60]!r} {cause}")
    hosts: list[str] = []
    for item in re.findall(_ITEM, hostlist):
        parts = [_numbers(part) if at % 2 else [part] for at, part in enumerate(re.split(r"[\[\]]", item))]
        if len(hosts) + math.prod(map(len, parts)) > MAX_HOSTS:
            raise ValueError(f"the list has more than {MAX_HOSTS:,} hosts")
        hosts += map("".join, itertools.product(*parts))
    return hosts


def _numbers(ranges: str) -> list[str]:
    numbers: list[str] = []
    for text in ranges.split(","):
        span = re.fullmatch(r"(\d{1,12})(?:-(\d{1,12}))?", text)
        if not span or not 0 <= int(span[2] or span[1]) - int(span[1]) < MAX_HOSTS - len(numbers):
            raise ValueError(f"[{text[:60]}] is not a range of up to {MAX_HOSTS:,} hosts")
        numbers += (str(number).zfill(len(span[1])) for number in range(int(span[1]), int(span[2] or span[1]) + 1))
    return numbers
