"""Collective records that were dropped, and hosts whose clocks disagree."""

from collections.abc import Iterator

import polars as pl

from tailwatch_pipelines.records import UNKNOWN_JOB
from tailwatch_pipelines.reports.coverage.grouping import gaps_of
from tailwatch_pipelines.reports.results import Completeness, Gap
from tailwatch_pipelines.reports.thresholds import ReportThresholds
from tailwatch_pipelines.wording import counted

CLOCK_FIX = "Run chrony or PTP on it, and check that it sends UTC or its offset."
# No rank of these can finish before all have joined, so they end together.
END_TOGETHER = ("AllReduce", "AllGather", "ReduceScatter", "AllToAll")
FEWEST_COLLECTIVES = 5


def completeness(collectives: pl.DataFrame) -> list[Completeness]:
    """Some sources number a communicator's collectives, others each operation's; the reading that loses less holds."""
    rank, seq = ["job", "comm", "host", "rank"], pl.col("seq")
    numbered = (
        collectives.filter(seq.is_not_null(), pl.col("op") != "SendRecv").unique([*rank, "op", "seq"]).sort("seq")
    )
    # Steps that were sampled at a fixed stride are not lost.
    expected = ((seq.max() - seq.min()) / seq.diff().min().clip(1)).fill_null(0).cast(pl.Int64) + 1
    by_op = numbered.group_by(*rank, "op").agg(by_op=expected).group_by(rank).agg(pl.col("by_op").sum())
    ranks = numbered.group_by(rank).agg(records=pl.len(), by_comm=pl.when(seq.n_unique() == pl.len()).then(expected))
    jobs = (
        ranks.join(by_op, on=rank, nulls_equal=True)
        .group_by("job")
        .agg(pl.col("records").sum(), expected=pl.min_horizontal("by_op", "by_comm").sum())
        .with_columns(share=pl.col("records") / pl.col("expected"))
    )
    return [Completeness(**row) for row in jobs.sort("job").iter_rows(named=True)]


def record_gaps(collectives: pl.DataFrame, jobs: list[Completeness], thresholds: ReportThresholds) -> Iterator[Gap]:
    for job in jobs:
        if 1 - job.share > thresholds.lost_records_share:
            yield Gap(
                kind="dropped_records",
                message=f"job {job.job} has {job.records:,} of {job.expected:,} collective records ({job.share:.0%}), "
                "so its p99 may be too low; a missing record is not a hang",
                fix="Have NCCL Inspector dump more often (NCCL_INSPECTOR_DUMP_THREAD_INTERVAL_MICROSECONDS).",
            )
    communicators = collectives.drop_nulls("rank").group_by("job", "comm", "nranks").agg(seen=pl.col("rank").n_unique())
    short = communicators.filter(pl.col("seen") < pl.col("nranks")).sort("nranks", "seen").group_by("job").last()
    for name, _, nranks, seen in short.sort("job").iter_rows():
        message = (
            f"job {name} has records from {seen:,} of a communicator's {nranks:,} ranks, so a late rank may go unnamed"
        )
        yield Gap(kind="missing_ranks", message=message, fix="Ship the logs or traces of every rank.")
    for (name,) in collectives.filter("time_guessed").select("job").unique().sort("job").iter_rows():
        message = f"job {name}'s records say when they were written, not when the collective ran"
        yield Gap(kind="untimed_records", message=message, fix="Set NCCL_INSPECTOR_DUMP_VERBOSE=1.")
    for (name,) in collectives.filter(pl.col("host").is_null()).select("job").unique().sort("job").iter_rows():
        message = f"job {name}'s records name no host, so they cannot be tied to ports"
        yield Gap(kind="unplaced_job", message=message, fix="Load each host's files with --device HOST.")
    if jobless := collectives.filter(job=UNKNOWN_JOB).height:
        message = f"{counted(jobless, 'collective record')} name no job, and no placement covers them"
        yield Gap(kind="unplaced_job", message=message, fix="Load placements (sacct), or give --job or ?job=.")


def clock_offsets(collectives: pl.DataFrame, thresholds: ReportThresholds) -> dict[str, float]:
    """Each host's clock against the others', in seconds, from when its ranks saw the same collectives end."""
    collective, end = ("job", "comm", "op", "seq"), pl.col("end")
    ends = (
        collectives.filter(pl.col("op").is_in(END_TOGETHER), ~pl.col("time_guessed").fill_null(False))
        .drop_nulls(["seq", "host"])
        .group_by(*collective, "host")
        .agg(end=(pl.col("time").dt.epoch("us") + pl.col("duration_us")).max(), transfer=pl.col("duration_us").min())
        .filter(pl.len().over(collective) > 1)
        .select(
            "host",
            offset=(end - end.quantile(0.5, "lower").over(collective)) / 1e6,
            transfer=pl.col("transfer").min().over(collective) / 1e6,
        )
    )
    offset = pl.col("offset")
    hosts = ends.group_by("host").agg(
        offset.median(),
        pl.col("transfer").median(),
        samples=pl.len(),
        scatter=(offset - offset.median()).abs().median(),
    )
    # Ranks leave a ring up to a transfer apart, and an offset that wanders is no clock's.
    sure = offset.abs() > pl.max_horizontal(thresholds.clock_offset_seconds, "transfer", 4 * pl.col("scatter"))
    return dict(hosts.filter(sure, pl.col("samples") >= FEWEST_COLLECTIVES).select("host", "offset").iter_rows())


def clock_gaps(offsets: dict[str, float], thresholds: ReportThresholds) -> list[Gap]:
    problems = {
        host: f"has a clock {abs(seconds):.3g} s {'ahead of' if seconds > 0 else 'behind'} the other hosts of its job"
        for host, seconds in offsets.items()
    }
    return gaps_of("clock_offset", problems, CLOCK_FIX, thresholds)
