"""Which samples before are compared with which samples after."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple, cast

import numpy as np
import polars as pl

from tailwatch_pipelines.records import INTEGER, REAL, TEXT
from tailwatch_pipelines.regressions.contrast import Contrast
from tailwatch_pipelines.regressions.sides import Side
from tailwatch_pipelines.wording import listed

# What a comparison works on. Slots are in order of time; `op` is a collective's operation or a timing's name.
OBSERVATIONS = {
    "slot": INTEGER, "job": TEXT, "op": TEXT, "bytes": INTEGER, "nranks": INTEGER, "log_us": REAL, "count": INTEGER,
    "work": REAL,
}  # fmt: skip
# Sizes within about 2% of each other are one size: libraries round them, and expert routing varies them.
SIZES_PER_DOUBLING = 32
# A job whose mean batch differs by a larger ratio does other work. A smaller one cannot pass for a regression.
SAME_WORK = 1.03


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
    # A sentence on each job that is not compared because its work differs.
    other_work: Sequence[str] = ()


_Groups = dict[tuple[str, Shape], pl.DataFrame]


def size_bucket() -> pl.Expr:
    return ((pl.col("bytes") + 1).log(2) * SIZES_PER_DOUBLING).round().cast(INTEGER).alias("size")


def match(before: pl.DataFrame, after: pl.DataFrame, half_width: float, *, any_job: bool = False) -> Matched:
    """Pair groups within a job, then across jobs that run just the same shapes.

    With `any_job` the caller vouches that both sides are one workload, and what is left is paired by shape alone.
    """
    sides = earlier, later = _groups(before), _groups(after)
    workloads, work = (_workloads(earlier), _workloads(later)), (_mean_work(before), _mean_work(after))
    seconds = sum(map(_seconds, later.values()))
    likenesses: list[Callable[[int, str], Hashable]] = [
        lambda side, job: job,
        # Step times alone do not show that two jobs do the same work.
        lambda side, job: workloads[side][job] or (side, job),
    ]
    if any_job:
        likenesses.append(lambda side, job: None)
    pairs, other_work = [], set()
    for likeness in likenesses:
        jobs: defaultdict[tuple[Hashable, Shape], tuple[list[str], list[str]]] = defaultdict(lambda: ([], []))
        for side, groups in enumerate(sides):
            for job, shape in sorted(groups, key=lambda group: group[0]):
                jobs[likeness(side, job), shape][side].append(job)
        for (_, shape), (old, new) in jobs.items():
            if (ratio := _work_ratio(work, old, new)) and max(ratio, 1 / ratio) > SAME_WORK:
                other_work.add(f"{listed(new)} did {ratio:.2f} times the work a step, so it is not compared.")
            elif old and new:
                first = pl.concat(earlier.pop((job, shape)) for job in old)
                second = pl.concat(later.pop((job, shape)) for job in new)
                contrast = Contrast(_side(first, half_width), _side(second, half_width))
                pairs.append(Pair(new, old, shape, cast(int | None, second["bytes"].max()), contrast))
    pairs.sort(key=lambda pair: (pair.jobs, pair.shape.op, pair.shape.nranks or 0, pair.bytes or 0))
    unmatched_share = sum(map(_seconds, later.values())) / seconds if seconds else 0.0
    return Matched(pairs, len(earlier) + len(later), unmatched_share, sorted(other_work))


def _groups(observations: pl.DataFrame) -> _Groups:
    parts = observations.with_columns(size_bucket()).partition_by("job", "op", "size", "nranks", as_dict=True)
    return {(job, Shape(op, size, nranks)): rows for (job, op, size, nranks), rows in parts.items()}


def _seconds(rows: pl.DataFrame) -> float:
    return float(rows["count"].to_numpy() @ np.exp(rows["log_us"].to_numpy())) / 1e6


def _mean_work(observations: pl.DataFrame) -> dict[str, float]:
    steps = observations.lazy().filter(pl.col("work") > 0, op="step").group_by("job")
    return dict(steps.agg(pl.col("work").dot("count") / pl.col("count").sum()).collect().iter_rows())


def _work_ratio(work: Sequence[dict[str, float]], *jobs: Sequence[str]) -> float | None:
    """After over before, where both sides say what they did."""
    old, new = ([side[job] for job in own if job in side] for side, own in zip(work, jobs, strict=True))
    return fmean(new) / fmean(old) if old and new else None


def _workloads(groups: _Groups) -> dict[str, frozenset[Shape]]:
    shapes: dict[str, set[Shape]] = {job: set() for job, _ in groups}
    for job, shape in groups:
        if shape.size is not None:
            shapes[job].add(shape)
    return {job: frozenset(found) for job, found in shapes.items()}


def _side(rows: pl.DataFrame, half_width: float) -> Side:
    slots, logs, counts = (rows[name].to_numpy() for name in ("slot", "log_us", "count"))
    # Sorted, so that rounding does not depend on the order in which rows arrived.
    order = np.lexsort((counts, logs, slots))
    return Side(slots[order], logs[order], counts[order].astype(np.float64), half_width)
