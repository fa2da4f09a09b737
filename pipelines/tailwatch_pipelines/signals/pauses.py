"""Planned pauses: the times at which a job stops or slows its steps on purpose, and says so in its timings."""

from collections.abc import Collection

import polars as pl

# These write a model to storage, over the same NICs as the collectives.
CHECKPOINTS = ("checkpoint", "ckpt", "save")
PLANNED_PAUSES = (*CHECKPOINTS, "load", "eval", "evaluation", "validation", "warmup")


def is_pause(column: str = "name", names: Collection[str] = PLANNED_PAUSES) -> pl.Expr:
    """Whether a timing's name is one of `names`, whatever its case and punctuation: `Warm-up` is `warmup`."""
    plain = ["".join(filter(str.isalnum, name.lower())) for name in names]
    return pl.col(column).str.to_lowercase().str.replace_all(r"[\W_]", "").is_in(plain)


def planned_pauses(timings: pl.DataFrame, names: Collection[str] = PLANNED_PAUSES) -> pl.DataFrame:
    """(job, start, end) for each pause, in order, from rows of (job, name, time, duration_us).

    Rows that overlap are one pause, as when each rank reports the same checkpoint.
    """
    end = pl.col("time") + pl.duration(microseconds=pl.col("duration_us").cast(pl.Int64))
    rows = timings.lazy().filter(is_pause(names=names)).select("job", start="time", end=end).sort("job", "start")
    begins = (pl.col("start") > pl.col("end").cum_max().shift().over("job")).fill_null(True)
    pauses = rows.group_by("job", pause=begins.cum_sum(), maintain_order=True)
    return pauses.agg(pl.col("start").min(), pl.col("end").max()).drop("pause").collect()
