"""Ports by the minute or by the hour, in columns that can be added up again."""

import polars as pl

from tailwatch_pipelines.fabric.rates import counter_increases
from tailwatch_pipelines.records import INTEGER, PORT_COUNTERS, PORT_GAUGES, PORT_KEY, REAL, TEXT, TIME

# Of a gauge the worst reading is kept: the lowest of these, and the highest of the others.
LOW_IS_BAD = ("link_up", "speed_gbps", "mtu", "rx_power_dbm", "tx_power_dbm")

# A counter's column holds its increase over `seconds` of observation. `minutes` is the bucket's width, 1 or 60.
SCHEMA: dict[str, pl.DataType] = {
    "time": TIME,
    **dict.fromkeys(PORT_KEY, TEXT),
    "minutes": INTEGER,
    "seconds": REAL,
    **dict.fromkeys(PORT_COUNTERS, REAL),
    **PORT_GAUGES,
}


def by_minute(ports: pl.DataFrame) -> pl.DataFrame:
    """An increase is booked in the minute of the sample that showed it."""
    minute = pl.col("time").dt.truncate("1m")
    increases = counter_increases(ports)
    counters = [name for name in PORT_COUNTERS if name in increases.columns]
    gauges = [name for name in PORT_GAUGES if name in ports.columns and ports[name].null_count() < ports.height]
    observed = pl.max_horizontal(pl.lit(None, REAL), *(pl.col(f"{name}_seconds").sum() for name in counters))
    rolled = increases.group_by(minute, *PORT_KEY).agg(*map(_total, counters), observed.alias("seconds"))
    if gauges:
        worst = ports.group_by(minute, *PORT_KEY).agg(map(_worst, gauges))
        rolled = rolled.join(worst, on=["time", *PORT_KEY], how="left", nulls_equal=True)
    rolled = rolled.with_columns(minutes=pl.lit(1, INTEGER))
    return pl.concat([pl.DataFrame(schema=SCHEMA), rolled], how="diagonal")


def by_hour(rollups: pl.DataFrame) -> pl.DataFrame:
    return (
        rollups.group_by(pl.col("time").dt.truncate("1h"), *PORT_KEY)
        .agg(*map(_total, ("seconds", *PORT_COUNTERS)), *map(_worst, PORT_GAUGES))
        .with_columns(minutes=pl.lit(60, INTEGER))
        .select(list(SCHEMA))
    )


def _total(name: str) -> pl.Expr:
    return pl.when(pl.col(name).count() > 0).then(pl.col(name).sum()).alias(name)


def _worst(name: str) -> pl.Expr:
    return pl.col(name).min() if name in LOW_IS_BAD else pl.col(name).max()
