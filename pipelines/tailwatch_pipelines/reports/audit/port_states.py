"""What each port last said about its speed, MTU and link. Some devices say it only when it changes."""

from collections.abc import Iterable

import polars as pl

from tailwatch_pipelines.history import History, Span
from tailwatch_pipelines.records import INTEGER, REAL, TEXT, TIME
from tailwatch_pipelines.reports.windows import read_in_steps

GAUGES = ("speed_gbps", "mtu")
STATES_SCHEMA = pl.Schema(
    {
        "device": TEXT,
        "port": TEXT,
        "speed_gbps": REAL,
        "mtu": INTEGER,
        **dict.fromkeys(("speed_gbps_time", "mtu_time", "up_time", "down_time"), TIME),
    }
)
NO_STATES = STATES_SCHEMA.to_frame()


def port_states(history: History, spans: Iterable[Span], known: pl.DataFrame = NO_STATES) -> pl.DataFrame:
    """Bring `known` up to date with the samples in `spans`. Their order does not matter, nor does reading one twice."""
    time, down = pl.col("time"), pl.col("link_up") == 0
    # A port without a link reports zero, or the speed that it would like to have.
    speed = pl.when((pl.col("speed_gbps") > 0) & ~down.fill_null(False)).then("speed_gbps")
    for span in spans:
        for ports in read_in_steps(history, "ports", span, ["time", "device", "port", *GAUGES, "link_up"]):
            states = ports.filter(pl.any_horizontal(pl.col(*GAUGES, "link_up").is_not_null())).select(
                "device",
                "port",
                speed_gbps=speed,
                mtu=pl.when(pl.col("mtu") > 0).then("mtu"),
                speed_gbps_time=pl.when(speed.is_not_null()).then(time),
                mtu_time=pl.when(pl.col("mtu") > 0).then(time),
                up_time=pl.when(~down).then(time),
                down_time=pl.when(down).then(time),
            )
            known = merged(pl.concat([known, states]))
    return known


def merged(states: pl.DataFrame) -> pl.DataFrame:
    return states.group_by("device", "port").agg(
        *(pl.col(name).max_by(f"{name}_time") for name in GAUGES), pl.col("^.*_time$").max()
    )


def is_down(down_seconds: float) -> pl.Expr:
    since_up = (pl.col("down_time") - pl.col("up_time")).dt.total_microseconds() / 1e6
    return (since_up >= down_seconds).fill_null(pl.col("down_time").is_not_null())


def verdicts(states: pl.DataFrame, down_seconds: float) -> pl.DataFrame:
    """The part of the states on which findings depend."""
    return states.select("device", "port", *GAUGES, down=is_down(down_seconds)).sort("device", "port")
