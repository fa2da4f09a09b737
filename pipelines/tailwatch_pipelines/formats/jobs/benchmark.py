"""One run of nccl-tests or rccl-tests, whichever way it was written, and the records that it becomes."""

import hashlib
import re
import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from pathlib import PurePath

import polars as pl

from tailwatch_pipelines.formats.base import Context, Decoded, FailedRunError
from tailwatch_pipelines.formats.operations import fallback_job, operation
from tailwatch_pipelines.formats.options import how_to_set
from tailwatch_pipelines.records import COLLECTIVES, PLACEMENTS, SETTINGS, Record

IN_PLACE = "in-place"
_OP_IN_A_NAME = re.compile(
    r"all[-_]?(?:reduce|gather|to[-_]?all|2all)|reduce[-_]?scatter|send[-_]?recv|broadcast|(?<![a-z])(?:reduce|a2a)(?![a-z])",
    re.I,
)
# Bandwidths are printed with two decimals, so their ratio means something only above this, and to within this share.
_MIN_BANDWIDTH_GBS, _RATIO_TOLERANCE = 1.0, 0.03
_MAX_BYTES, _MAX_DURATION_US = 2**62, 1e15


@dataclass(frozen=True)
class Measurement:
    bytes: int
    duration_us: float
    in_place: bool
    algbw_gbs: float = 0.0
    busbw_gbs: float = 0.0
    time: datetime | None = None
    algo: str | None = None
    proto: str | None = None

    def __post_init__(self) -> None:
        if not (0 <= self.bytes < _MAX_BYTES and 0 <= self.duration_us < _MAX_DURATION_US):
            raise ValueError("the size or time is out of range")


@dataclass
class Run:
    line: int | None = None
    # As in `all_reduce_perf`.
    program: str | None = None
    # Rank to its group, host and process.
    ranks: dict[int, tuple[int, str, int]] = field(default_factory=dict)
    # Where the list of ranks is known to be incomplete.
    rank_count: int | None = None
    settings: dict[str, str] = field(default_factory=dict)
    measurements: list[Measurement] = field(default_factory=list)
    start: datetime | None = None
    end: datetime | None = None
    reduces: bool = False
    has_root: bool = False

    @property
    def nranks(self) -> int | None:
        """The ranks in one communicator: NCCL_TESTS_SPLIT runs several side by side."""
        groups = Counter(group for group, _, _ in self.ranks.values())
        if len(groups) > 1:
            return groups[min(groups)]
        return self.rank_count or (max(self.ranks) + 1 if self.ranks else None)

    @property
    def id(self) -> str:
        content = (sorted(self.ranks.items()), [(row.bytes, row.duration_us) for row in self.measurements])
        return hashlib.sha256(repr(content).encode()).hexdigest()[:16]


def version_text(code: int) -> str:
    """22807 is 2.28.7. Until 2.9 the minor version had one digit: 2708 is 2.7.8."""
    major, rest = divmod(code, 10_000 if code >= 10_000 else 1_000)
    return f"{major}.{rest // 100}.{rest % 100}"


def run_records(runs: Sequence[Run], context: Context, decoded: Decoded) -> Decoded:
    """Add the runs' collectives, and their hosts and settings, to `decoded`."""
    job, job_guessed = fallback_job(context)
    collectives: list[dict[str, object]] = []
    placements: list[dict[str, object]] = []
    settings: list[dict[str, object]] = []
    for run in runs:
        if not run.measurements:
            where = f"the run at line {run.line}" if run.line else "the run"
            decoded.warnings.append(f"{where} has no results: it failed or hung")
            continue
        times = [row.time for row in run.measurements if row.time]
        start = run.start or min(times, default=context.now)
        end = max(run.end or start, *times, start + timedelta(seconds=1))
        decoded.stamped |= not (run.start or times)
        run_id = run.id
        shared = {"job": job, "op": _operation(run, context, decoded), "nranks": run.nranks, "run": run_id}
        collectives += [shared | _cells(row, start) | {"job_guessed": job_guessed or None} for row in run.measurements]
        for host in dict.fromkeys(host for _, host, _ in run.ranks.values()):
            placements.append({"job": job, "host": host, "start": start, "end": end, "run": run_id})
            settings += [
                {"time": start, "device": host, "key": key, "value": value, "run": run_id}
                for key, value in run.settings.items()
            ]
    if not (collectives or decoded.rejected):
        raise FailedRunError(f"{context.source}: the benchmark has no results: it failed or hung")
    for record, rows in ((COLLECTIVES, collectives), (PLACEMENTS, placements), (SETTINGS, settings)):
        if rows:
            decoded.records[record.name] = _frame(record, rows)
    decoded.understood |= {
        "size": "bytes (the whole buffer)",
        "time": "duration_us (us; a mean over iterations and ranks, so it has no tail)",
    }
    return decoded


def _cells(row: Measurement, start: datetime) -> dict[str, object]:
    return {
        "time": row.time or start,
        "time_guessed": None if row.time else True,
        "duration_us": row.duration_us,
        "bytes": row.bytes,
        "variant": IN_PLACE if row.in_place else None,
        "algo": row.algo,
        "proto": row.proto,
    }


def _frame(record: Record, rows: list[dict[str, object]]) -> pl.DataFrame:
    return record.conform(pl.DataFrame(rows, schema={name: record.schema[name] for name in rows[0]}))


def _operation(run: Run, context: Context, decoded: Decoded) -> str:
    """From the log, `read.op`, the path (unless the bandwidths contradict it) or the bandwidths, in that order."""
    if stated := run.program or context.read.op:
        return operation(PurePath(stated).name)
    possible = _operations_by_bandwidth(run)
    for part in reversed(PurePath(context.source).parts[-3:]):
        for name in _OP_IN_A_NAME.findall(part):
            if possible is None or operation(name) in possible:
                decoded.understood[name] = f"op {operation(name)} (from the path)"
                return operation(name)
    fitting = [op for op in possible or () if _fits_the_columns(op, run)]
    if len(fitting) == 1:
        decoded.understood["busbw / algbw"] = f"op {fitting[0]}"
        return fitting[0]
    decoded.warn(f"the log names no operation; put it in the file's name, or {how_to_set('op', 'its name')}")
    return "Unknown"


def _operations_by_bandwidth(run: Run) -> list[str] | None:
    """The operations whose factor between bus and algorithm bandwidth this run shows, or None if it shows none."""
    ratios = [row.busbw_gbs / row.algbw_gbs for row in run.measurements if row.algbw_gbs >= _MIN_BANDWIDTH_GBS]
    if not ratios or not run.nranks or run.nranks < 2:
        return None
    share = (run.nranks - 1) / run.nranks
    factors = {
        "AllReduce": 2 * share,
        **dict.fromkeys(("AllGather", "ReduceScatter", "AllToAll"), share),
        **dict.fromkeys(("Broadcast", "Reduce", "SendRecv"), 1.0),
    }
    ratio = statistics.median(ratios)
    return [op for op, factor in factors.items() if abs(ratio / factor - 1) < _RATIO_TOLERANCE] or None


def _fits_the_columns(op: str, run: Run) -> bool:
    """Whether the redop and root cells suit the operation. sendrecv prints a redop that it does not use."""
    return run.has_root == (op in ("Broadcast", "Reduce")) and (op == "SendRecv" or run.reduces == ("Reduce" in op))
