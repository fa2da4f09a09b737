"""Which samples before are compared with which samples after."""

from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import polars as pl

from tailwatch_pipelines.records import INTEGER, REAL, TEXT
from tailwatch_pipelines.regressions.contrast import Contrast
from tailwatch_pipelines.regressions.sides import Side

# What a comparison works on. Slots are in order of time; `op` is a collective's operation or a timing's name.
OBSERVATIONS = {
    "slot": INTEGER, "job": TEXT, "op": TEXT, "bytes": INTEGER, "nranks": INTEGER, "log_us": REAL, "count": INTEGER,
}  # fmt: skip
# Sizes within about 2% of each other are one size: libraries round them, and expert routing varies them.
SIZES_PER_DOUBLING = 32


class Shape(NamedTuple):
    op: str
    size: int | None
    nranks: int | None


@dataclass(frozen=True)
class Pair:
    jobs: list[str]
    jobs_before: list[str]
    shape: Shape
    bytes: int | None
    contrast: Contrast


@dataclass(frozen=True)
class Matched:
    pairs: list[Pair]
    # Groups that ran on one side only, and the share of the later side's time that they hold.
    unmatched: int
    unmatched_share: float


_Groups = dict[tuple[str, Shape], pl.DataFrame]


def size_bucket() -> pl.Expr:
    return ((pl.col("bytes") + 1).log(2) * SIZES_PER_DOUBLING).round().cast(INTEGER).alias("size")


def match(before: pl.DataFrame, after: pl.DataFrame, half_width: float, *, any_job: bool = False) -> Matched:
    """Pair groups within a job, then across jobs that run just the same shapes.

    With `any_job` the caller vouches that both sides are one workload, and what is left is paired by shape alone.
    """
    earlier, later = _groups(before), _groups(after)
    workloads = _workloads(earlier), _workloads(later)
    seconds = sum(map(_seconds, later.values()))
    likenesses: list[Callable[[int, str], Hashable]] = [
        lambda side, job: job,
        # Step times alone do not show that two jobs do the same work.
        lambda side, job: workloads[side][job] or (side, job),
    ]
    if any_job:
        likenesses.append(lambda side, job: None)
    pairs = [pair for likeness in likenesses for pair in _take_pairs(earlier, later, likeness, half_width)]
    pairs.sort(key=lambda pair: (pair.jobs, pair.shape.op, pair.shape.nranks or 0, pair.bytes or 0))
    return Matched(pairs, len(earlier) + len(later), sum(map(_seconds, later.values())) / seconds if seconds else 0.0)


def _groups(observations: pl.DataFrame) -> _Groups:
    ordered = observations.with_columns(size_bucket()).sort("slot", "log_us", "count")
    parts = ordered.partition_by("job", "op", "size", "nranks", as_dict=True)
    return {(job, Shape(op, size, nranks)): rows for (job, op, size, nranks), rows in parts.items()}


def _seconds(rows: pl.DataFrame) -> float:
    return float(rows["count"].to_numpy() @ np.exp(rows["log_us"].to_numpy())) / 1e6


def _workloads(groups: _Groups) -> dict[str, frozenset[Shape]]:
    shapes: dict[str, set[Shape]] = {job: set() for job, _ in groups}
    for job, shape in groups:
        if shape.size is not None:
            shapes[job].add(shape)
    return {job: frozenset(found) for job, found in shapes.items()}


def _take_pairs(
    earlier: _Groups, later: _Groups, likeness: Callable[[int, str], Hashable], half_width: float
) -> list[Pair]:
    """Remove and pair the groups that have the same shape and whose jobs are alike."""
    jobs: defaultdict[tuple[Hashable, Shape], tuple[list[str], list[str]]] = defaultdict(lambda: ([], []))
    for side, groups in enumerate((earlier, later)):
        for job, shape in groups:
            jobs[likeness(side, job), shape][side].append(job)
    pairs = []
    for (_, shape), (old, new) in jobs.items():
        if old and new:
            before = pl.concat(earlier.pop((job, shape)) for job in sorted(old))
            after = pl.concat(later.pop((job, shape)) for job in sorted(new))
            size = after["bytes"].max()
            contrast = Contrast(_side(before, half_width), _side(after, half_width))
            pairs.append(Pair(sorted(new), sorted(old), shape, size if isinstance(size, int) else None, contrast))
    return pairs


def _side(rows: pl.DataFrame, half_width: float) -> Side:
    return Side(rows["slot"].to_numpy(), rows["log_us"].to_numpy(), rows["count"].cast(REAL).to_numpy(), half_width)
