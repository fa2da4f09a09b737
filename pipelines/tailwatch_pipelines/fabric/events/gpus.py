"""Signs of trouble on GPUs, minute by minute. Each host is treated by itself."""

import polars as pl

from tailwatch_pipelines.fabric.events import signs
from tailwatch_pipelines.fabric.events.kinds import event_kinds
from tailwatch_pipelines.fabric.events.thresholds import EventThresholds
from tailwatch_pipelines.history import Span
from tailwatch_pipelines.records import REAL, TEXT

GPU_COLUMNS = ("time", "host", "gpu", "util", "sm_clock_mhz", "xid", "throttle_reasons")
# NVML's hardware slowdown, both thermal slowdowns and power brake. Idling and the power cap are normal.
HARMFUL_THROTTLES = 0x08 | 0x20 | 0x40 | 0x80
BUSY_UTIL = 0.5
KINDS = ("gpu_throttled", "gpu_xid")


def gpu_signs(gpus: pl.DataFrame, *, span: Span, earlier: pl.DataFrame, limits: EventThresholds) -> pl.DataFrame:
    """The signs in `span`. `gpus` should begin two minutes before it."""
    if gpus.is_empty():
        return signs.no_signs()
    rows = gpus.sort("host", "gpu", "time", "xid").with_columns(series=pl.struct("host", "gpu").rle_id())
    rows = signs.timed(rows).with_columns(clock=pl.when(pl.col("util") >= BUSY_UTIL).then("sm_clock_mhz"))
    slowed = pl.col("clock") < limits.throttled_clock * pl.col("clock").median().over("host", "minute")
    flagged = (pl.col("throttle_reasons") & HARMFUL_THROTTLES) > 0
    # The XID gauge holds the last code for ever, so only a new code is news.
    repeated = (signs.follows_on() & (pl.col("xid").diff() == 0)).fill_null(False)
    codes = rows.drop_nulls("xid").filter(~repeated).select("series", "time", gpu_xid=pl.col("xid").cast(REAL))
    readings = rows.join(codes, on=["series", "time"], how="left").with_columns(
        pl.col("gpu_xid").fill_null(0), gpu_throttled=pl.max_horizontal(slowed, flagged).cast(REAL)
    )
    heard = (
        readings.group_by("series", time="minute")
        .agg(
            pl.col("host").first().alias("device"),
            pl.col("gpu").first(),
            pl.col("gpu_throttled").mean(),
            pl.col("gpu_xid").max(),
        )
        .join(signs.heard_minutes(rows), on=["series", "time"])
        .with_columns(port=pl.lit(None, TEXT), queue=pl.lit(None, TEXT))
        .filter(span.holds())
    )
    kinds = event_kinds(limits)
    levels = signs.stacked([signs.level_signs(heard, readings.lazy(), name, kinds[name]) for name in KINDS])
    return signs.stacked([signs.with_clear_minutes(levels, earlier, heard, kinds), signs.appearances(heard)])
