"""Sources that have gone silent, or whose times do not follow the clock."""

from datetime import datetime

import polars as pl

from tailwatch_pipelines.reports.coverage.collectives import CLOCK_FIX
from tailwatch_pipelines.reports.coverage.grouping import gaps_of
from tailwatch_pipelines.reports.results import Gap
from tailwatch_pipelines.reports.thresholds import ReportThresholds
from tailwatch_pipelines.wording import duration_text, moment

# The others end with their job.
CONTINUOUS = ("ports", "gpus")


def source_gaps(
    sources: pl.DataFrame, measured: pl.DataFrame, now: datetime | None, thresholds: ReportThresholds
) -> list[Gap]:
    """`sources` has record, device, last_time and last_arrival. `now` is None for files, which have no arrival."""
    time, arrival = pl.col("last_time"), pl.col("last_arrival")

    def seconds(duration: pl.Expr) -> pl.Expr:
        return duration.dt.total_microseconds() / 1e6

    own_pace = measured.group_by("record", "device").agg(pl.col("interval").min())
    patience = (thresholds.silent_intervals * pl.col("interval")).fill_null(0).clip(thresholds.silent_seconds)
    rows = (
        sources.group_by("record", "device")
        .agg(time.max(), arrival.max())
        .join(own_pace, on=["record", "device"], how="left")
        .with_columns(
            ahead=seconds(time - arrival),
            behind=seconds(time.quantile(0.5, "higher").over("record") - time),
            quiet=seconds(pl.lit(now, sources.schema["last_arrival"]) - arrival),
            continuous=pl.col("record").is_in(CONTINUOUS),
        )
        # In a backlog or a file, old times say nothing about a clock.
        .with_columns(
            live=pl.col("quiet").is_not_null() & (pl.col("ahead").quantile(0.5, "higher").over("record") > -patience)
        )
    )
    quiet, behind = (pl.col("quiet") > patience).fill_null(False), pl.col("behind") > patience
    silent = {
        row["device"]: f"has sent no {row['record']} data since {moment(row['last_time'])}"
        for row in rows.filter("continuous", quiet | (behind & ~pl.col("live"))).iter_rows(named=True)
    }
    stale = {
        device: f"still sends, but its times are {duration_text(lag)} behind the others'"
        for device, lag in rows.filter("continuous", "live", behind, ~quiet).select("device", "behind").iter_rows()
    }
    early = rows.filter(pl.col("quiet").is_not_null(), pl.col("ahead") > thresholds.clock_offset_seconds)
    ahead = {
        device: f"has a clock at least {duration_text(lead)} ahead of Tailwatch's"
        for device, lead in early.select("device", "ahead").iter_rows()
    }
    restamp = f"If it stamps values with their last change, set gnmic's override-timestamps. Otherwise: {CLOCK_FIX}"
    return [
        *gaps_of(
            "silent_source", silent, "Check the device, its exporter and the collector's path to Tailwatch.", thresholds
        ),
        *gaps_of("stale_timestamps", stale, restamp, thresholds),
        *gaps_of("clock_offset", ahead, CLOCK_FIX, thresholds),
    ]
