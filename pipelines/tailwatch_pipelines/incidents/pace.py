"""How long each job's collectives and timings took, in buckets of a few seconds."""

import polars as pl

from tailwatch_pipelines.records import FLAG, INTEGER, REAL, TEXT, TIME

BUCKET_SECONDS = 5
COLLECTIVES = "collectives"
STEP = "step"
# Sizes within a sixteenth of an octave (4%) are one shape, so a job whose sizes vary freely has a bounded number.
SIZE_BINS_PER_OCTAVE = 16

PACE_SCHEMA = {
    "time": TIME,
    "job": TEXT,
    # COLLECTIVES, or a timing's name.
    "source": TEXT,
    "shape": TEXT,
    "count": INTEGER,
    "total_us": INTEGER,
    "p99_us": REAL,
    "last_entered": TIME,
    "last_finished": TIME,
    # Its job may change when a placement arrives.
    "job_guessed": FLAG,
}
COLLECTIVE_COLUMNS = ("time", "job", "op", "bytes", "nranks", "duration_us", "run", "time_guessed", "job_guessed")
TIMING_COLUMNS = ("time", "job", "name", "duration_us", "job_guessed")
# No sum of durations this long overflows, and no real one is longer.
LONGEST_US = 1e12


def production(collectives: pl.DataFrame) -> pl.DataFrame:
    """Leave out benchmark rows, and rows whose time says only when they were written."""
    real = pl.col("run").is_null() & ~pl.col("time_guessed").fill_null(False)
    return collectives.filter(real).drop("run", "time_guessed")


def size_bin() -> pl.Expr:
    return (pl.col("bytes").clip(1).log(2) * SIZE_BINS_PER_OCTAVE).round().cast(pl.Int16).alias("size")


def bucket_of(seconds: float = BUCKET_SECONDS) -> pl.Expr:
    return pl.col("time").dt.truncate(f"{round(seconds)}s")


def collective_pace(collectives: pl.DataFrame) -> pl.DataFrame:
    shape = pl.concat_str("op", pl.col("size").fill_null(-1), pl.col("nranks").fill_null(0), separator="/")
    buckets = production(collectives).group_by(bucket_of(), "job", "op", size_bin(), "nranks").agg(_measures())
    return buckets.with_columns(source=pl.lit(COLLECTIVES), shape=shape).select(*PACE_SCHEMA)


def timing_pace(timings: pl.DataFrame) -> pl.DataFrame:
    buckets = timings.group_by(bucket_of(), "job", "name").agg(_measures())
    source = pl.col("name").replace(COLLECTIVES, f"{COLLECTIVES} timing")
    return buckets.with_columns(source=source, shape=pl.lit("")).select(*PACE_SCHEMA)


def _measures() -> list[pl.Expr]:
    duration = pl.col("duration_us").clip(0, LONGEST_US)
    # Whole microseconds add up to the same sum in any order of rows.
    whole_us = duration.ceil().cast(INTEGER)
    return [
        pl.len().cast(INTEGER).alias("count"),
        whole_us.sum().alias("total_us"),
        duration.quantile(0.99, "higher").alias("p99_us"),
        pl.col("time").max().alias("last_entered"),
        (pl.col("time") + whole_us.cast(pl.Duration("us"))).max().alias("last_finished"),
        pl.col("job_guessed").any(),
    ]
