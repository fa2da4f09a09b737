"""Lasting shifts in each group's history, as candidates for a verdict of their own."""

import math
from collections.abc import Sequence
from datetime import datetime, timedelta
from itertools import pairwise

import numpy as np
import polars as pl

from tailwatch_pipelines.histograms import percentiles
from tailwatch_pipelines.records import INTEGER, REAL, TEXT, TIME
from tailwatch_pipelines.regressions.changepoints import Step, find_steps
from tailwatch_pipelines.regressions.matching import size_bucket
from tailwatch_pipelines.regressions.results import Change
from tailwatch_pipelines.regressions.thresholds import RegressionThresholds
from tailwatch_pipelines.wording import stable_id

GROUP = ("job", "op", "size", "nranks")
# A group's median and tail from `time` to `last`, in which it has data in `slots` slots.
LEVELS = {
    "time": TIME, "job": TEXT, "op": TEXT, "size": INTEGER, "nranks": INTEGER,
    "last": TIME, "slots": INTEGER, "p50_us": REAL, "p99_us": REAL,
}  # fmt: skip
# `since` is the last data before the shift, and `slots` the fewer of those in the two levels that meet there.
STEPS = {"time": TIME, "job": TEXT, "since": TIME, "slots": INTEGER}

# The level on each side must have been seen for this long before a shift is put to the test.
SHORTEST_LEVEL = timedelta(seconds=100)
# Only series whose ranks drift by this many standard errors are fitted. It lets through all that the fit would find.
SCREEN = 2.8


def slot_levels(samples: pl.DataFrame) -> pl.DataFrame:
    """From rows of SAMPLES to rows of LEVELS."""
    levels = percentiles(samples.with_columns(size_bucket()), ["time", *GROUP], {"p50_us": 0.5, "p99_us": 0.99})
    return levels.with_columns(last="time", slots=pl.lit(1, INTEGER)).select(*LEVELS)


def hourly_levels(levels: pl.DataFrame) -> pl.DataFrame:
    """An hour's typical slot. This is only searched for shifts, and never reported as the hour's percentile."""
    hours = levels.group_by(pl.col("time").dt.truncate("1h").alias("hour"), *GROUP)
    return hours.agg(
        pl.col("time").min(), pl.col("last").max(), pl.col("slots").sum(), pl.col("p50_us", "p99_us").median()
    ).select(*LEVELS)


def lasting_steps(levels: pl.DataFrame, thresholds: RegressionThresholds) -> pl.DataFrame:
    """From rows of LEVELS to rows of STEPS."""
    found = []
    lasting = timedelta(minutes=thresholds.lasting_minutes)
    levels = levels.sort("time")
    for column, effect in (("p50_us", thresholds.min_median_effect), ("p99_us", thresholds.min_tail_effect)):
        for series in _drifting(levels, column, effect).partition_by(GROUP):
            times, lasts = series["time"].to_list(), series["last"].to_list()
            steps = find_steps(series[column].to_numpy().astype(np.float64), effect - 1)
            for step in _lasting(steps, times, lasting, effect):
                slots = min(series["slots"][step.index - 1 : step.index + 1])
                found.append((times[step.index], series["job"][0], lasts[step.index - 1], slots))
    return pl.DataFrame(found, schema=STEPS, orient="row")


def _drifting(levels: pl.DataFrame, column: str, effect: float) -> pl.DataFrame:
    """A cheap screen over all groups at once, so that steady ones cost no fit."""
    rank, count = pl.col(column).rank(), pl.len().cast(REAL)
    seen = pl.int_range(1, pl.len() + 1).cast(REAL)
    drift = (rank - rank.mean()).cum_sum().abs() / (seen * (count - seen + 1) / count).sqrt() / rank.std()
    smooth = pl.col(column).rolling_median(5, min_samples=3)
    passing = levels.group_by(GROUP).agg(passes=(drift.max() > SCREEN) & (smooth.max() >= effect * smooth.min()))
    return levels.join(passing.filter("passes"), on=GROUP, how="semi", nulls_equal=True, maintain_order="left")


def _lasting(steps: Sequence[Step], times: Sequence[datetime], lasting: timedelta, effect: float) -> list[Step]:
    """Leave out each episode: steps that within `lasting` lead back to the level at which they began."""
    kept: list[Step] = []
    for step in steps:
        recent = (at for at, old in enumerate(kept) if times[step.index] - times[old.index] < lasting)
        undone = next((at for at in recent if _is_back(kept[at], step, effect)), None)
        kept = [*kept, step] if undone is None else kept[:undone]
    return [s for s in kept if min(times[s.index] - times[0], times[-1] - times[s.index]) >= SHORTEST_LEVEL]


def _is_back(first: Step, later: Step, effect: float) -> bool:
    went = abs(math.log(first.after / first.before))
    return abs(math.log(later.after / first.before)) < max(math.log(effect), went / 3)


def as_changes(steps: pl.DataFrame, apart: timedelta, kind: str) -> list[Change]:
    """Steps that come together are one shift, in which each job has its own time."""
    steps = steps.sort("time", "job")
    breaks = (steps["time"].diff() > apart).arg_true().to_list()
    shifts = []
    for start, end in pairwise([0, *breaks, steps.height] if steps.height else []):
        # A job's groups seldom agree to the slot, and the middle one is the best guess.
        times = dict(steps[start:end].group_by("job").agg(pl.col("time").get(pl.len() // 2)).sort("job").rows())
        time = min(times.values())
        name = stable_id("shift", kind, time.replace(second=0, microsecond=0).isoformat())
        shifts.append(Change(id=name, time=time, kind=kind, scope=" ".join(sorted(times)), switch_overs=times))
    return shifts
