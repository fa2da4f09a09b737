"""What a job's step or request timings say about its slowdown."""

import polars as pl

from tailwatch_pipelines.history import Span
from tailwatch_pipelines.incidents.pace import STEP
from tailwatch_pipelines.incidents.ranks import LEAST_HELD_SHARE, MOST_STRAGGLERS_SHARE, Group, Profile, Rank, Straggler
from tailwatch_pipelines.incidents.thresholds import IncidentThresholds
from tailwatch_pipelines.records import INTEGER, TEXT

STEP_COLUMNS = ("time", "name", "seq", "rank", "host", "duration_us", "compute_us", "comm_us", "idle_us")


def step_rows(timings: pl.DataFrame, source: str) -> pl.DataFrame:
    rows = timings.filter(pl.col("name") == source).sort("time", "host", "rank", "duration_us").with_row_index()
    return rows.with_columns(worker=pl.col("index").first().over("host", "rank"), gpu=pl.lit(None, INTEGER)).drop(
        "index"
    )


def timing_profile(rows: pl.DataFrame, before: Span, during: Span, limits: IncidentThresholds) -> Profile:
    """From timings alone. With `compute_us` they show a straggler too; without, only that the job is slower."""
    hosts = rows["host"].cast(TEXT).drop_nulls().unique()
    profile = Profile([Group(STEP, frozenset((host, None) for host in hosts))], ranks=rows["worker"].n_unique())
    timed = rows.drop_nulls("compute_us")
    past, present = timed.filter(before.holds()), timed.filter(during.holds())
    if past.is_empty() or present.is_empty():
        return profile
    (step_before, longest_before), (step, longest) = _critical_path(past), _critical_path(present)
    if step <= step_before:
        return profile
    profile.network_share = 1 - (longest - longest_before) / (step - step_before)
    work = _work(present).join(_work(past), on="worker", suffix="_before")
    gain = pl.col("compute_us") - pl.col("compute_us_before")
    work = work.with_columns(held_us=gain - gain.quantile(0.5, "lower"))
    late = work.filter(
        pl.col("held_us") > limits.rise_sigmas * (pl.col("variance") + pl.col("variance_before")).sqrt(),
        pl.col("held_us") > LEAST_HELD_SHARE * (step - step_before),
        pl.col("held_us") > limits.straggler_share * pl.col("held_us").max(),
    ).sort("held_us", "worker", descending=True)
    if late.height <= max(1, MOST_STRAGGLERS_SHARE * work.height) or late["host"].drop_nulls().n_unique() == 1:
        profile.stragglers = [
            Straggler(Rank(host, None, rank), held * steps, (step - step_before) * steps)
            for host, rank, held, steps in late.select("host", "rank", "held_us", "steps").iter_rows()
        ]
    return profile


def _work(rows: pl.DataFrame) -> pl.DataFrame:
    compute = pl.col("compute_us")
    return rows.group_by("worker", maintain_order=True).agg(
        pl.col("host", "rank").first(), compute.mean(), variance=compute.var() / pl.len(), steps=pl.len()
    )


def _critical_path(rows: pl.DataFrame) -> tuple[float, float]:
    """The mean step, and the mean of its longest compute."""
    step = pl.coalesce("seq", pl.col("time").dt.epoch("s"))
    steps = rows.group_by(step, maintain_order=True).agg(pl.col("duration_us").mean(), pl.col("compute_us").max())
    duration, compute = steps.select(pl.col("duration_us", "compute_us").mean()).row(0)
    return duration, compute
