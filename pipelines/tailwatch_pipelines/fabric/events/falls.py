"""Gauges that fell: a link's state, its speed and its light."""

from collections.abc import Mapping

import polars as pl

from tailwatch_pipelines.fabric.events.kinds import Kind
from tailwatch_pipelines.fabric.events.signs import follows_on
from tailwatch_pipelines.records import REAL

FALLS = {
    "link_down": "link_up",
    "speed_lost": "speed_gbps",
    "rx_light_low": "rx_power_dbm",
    "tx_light_low": "tx_power_dbm",
}
# Optics report about this when no light arrives at all.
DARK_DBM = -35
LEAST_SIBLINGS = 3


def fall_signs(samples: pl.DataFrame, subjects: pl.DataFrame, kinds: Mapping[str, Kind]) -> list[pl.DataFrame]:
    """A row for each minute in which a gauge moved, was first heard, or lies below what it should be."""
    found = []
    for name, gauge in FALLS.items():
        if gauge not in samples.columns:
            continue
        reading, floor = pl.col("reading"), kinds[name].floor
        up = pl.col("link_up").fill_null(1) > 0 if "link_up" in samples.columns else pl.lit(True)
        valid = (
            pl.lit(True) if name == "link_down" else up & (pl.col(gauge) > (0 if name == "speed_lost" else DARK_DBM))
        )
        rows = samples.filter(pl.col(gauge).is_not_null() & valid).select(
            "series", "minute", "time", reading=pl.col(gauge).cast(REAL)
        )
        rows = rows.with_columns(before=pl.when(follows_on()).then(reading.shift()))
        fell, rose = pl.col("before") - reading >= floor, reading - pl.col("before") >= floor / 2
        minutes = (
            rows.with_columns(
                fell_at=pl.when(fell).then("time"),
                rose_at=pl.when(rose).then("time"),
                fell_from=pl.when(fell).then("before"),
            )
            .group_by("series", "minute")
            .agg(
                value=reading.last(),
                worst=reading.min(),
                was=pl.col("fell_from").max(),
                first=pl.col("fell_at").min(),
                last=pl.col("rose_at").max(),
                begins=pl.col("time").first(),
                new=pl.col("before").first().is_null(),
            )
        )
        minutes = minutes.join(subjects, on="series").with_columns(usual=pl.max_horizontal("was", _expected(name)))
        low = pl.col("usual") - pl.col("worst") >= floor / 2
        kept = minutes.filter(low.fill_null(False) | pl.col("new") | pl.col("last").is_not_null())
        found.append(kept.with_columns(time="minute", kind=pl.lit(name), first=pl.coalesce("first", "begins")))
    return found


def _expected(name: str) -> pl.Expr:
    """An unused port may be down or slow. A cabled one may not."""
    if name == "link_down":
        return pl.when("is_cabled").then(1.0)
    if name == "speed_lost":
        return pl.col("cabled_gbps")
    device = ("minute", "device", "queue")
    return pl.when(pl.len().over(device) > LEAST_SIBLINGS).then(pl.col("value").median().over(device))
