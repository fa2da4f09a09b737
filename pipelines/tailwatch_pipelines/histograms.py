"""Durations as log histograms. Percentiles cannot be averaged; these can be added up."""

import math
from collections.abc import Mapping, Sequence

import polars as pl

# A bin is 2% wide, so a percentile read from one is within 1% of the true value. Stored rollups depend on this.
BIN_RATIO = 1.02
SHORTEST_US = 0.01
PERCENTILES = {"p50_us": 0.5, "p95_us": 0.95, "p99_us": 0.99}


def bin_of(duration_us: pl.Expr) -> pl.Expr:
    return (duration_us.clip(SHORTEST_US).log() / math.log(BIN_RATIO)).floor().cast(pl.Int16)


def middle_of(bin_number: pl.Expr) -> pl.Expr:
    return ((bin_number + 0.5) * math.log(BIN_RATIO)).exp()


def percentiles(bins: pl.DataFrame, by: Sequence[str], wanted: Mapping[str, float] = PERCENTILES) -> pl.DataFrame:
    """Merge rows of (`bin`, `count`) within each group, and read the wanted percentiles off the result."""
    share_below = pl.col("count").cum_sum() / pl.col("count").sum()
    return (
        bins.group_by(*by, "bin")
        .agg(pl.col("count").sum())
        .sort("bin")
        .group_by(by)
        .agg(
            pl.col("count").sum(),
            *(
                middle_of(pl.col("bin").filter(share_below >= share).first()).alias(name)
                for name, share in wanted.items()
            ),
        )
        .sort(by)
    )
