"""Signs of trouble on ports, minute by minute. Each device is treated by itself."""

import polars as pl

from tailwatch_pipelines.fabric.events import signs
from tailwatch_pipelines.fabric.events.falls import FALLS, fall_signs
from tailwatch_pipelines.fabric.events.kinds import event_kinds
from tailwatch_pipelines.fabric.events.thresholds import EventThresholds
from tailwatch_pipelines.fabric.rates import (
    ERROR_COUNTERS,
    LONGEST_GAP_SECONDS,
    PACKET_BYTES,
    USUAL_SPEED_GBPS,
    counter_increases,
)
from tailwatch_pipelines.history import Span
from tailwatch_pipelines.incidents.queues import priority_of
from tailwatch_pipelines.records import INTEGER, PORT_KEY, REAL

COUNTERS = (
    "tx_bytes", "pause_rx_us", "pause_tx_us", "pause_rx_frames", "pause_tx_frames", "pfc_watchdog", "xmit_wait",
    "ecn_marked", "cnp_rx", "drops", "retransmits", "fec_corrected", "link_flaps", *ERROR_COUNTERS,
)  # fmt: skip
QUEUES = ("queue_bytes", "queue_peak_bytes")
PORT_COLUMNS = ("time", *PORT_KEY, *COUNTERS, *QUEUES, *FALLS.values())
# A burst's peak is this many times the queue's usual depth.
BURST_RATIO = 10


def port_signs(
    ports: pl.DataFrame,
    *,
    span: Span,
    roles: pl.DataFrame,
    earlier: pl.DataFrame,
    limits: EventThresholds,
    tick_seconds: float,
) -> pl.DataFrame:
    """The signs in `span`. `ports` should hold the minute before it and one sample more. `roles` are as
    `Fabric.roles` gives them."""
    samples = counter_increases(ports, COUNTERS, keep=(*QUEUES, *FALLS.values()), longest_gap=LONGEST_GAP_SECONDS)
    if samples.is_empty():
        return signs.no_signs()
    samples = signs.timed(samples.with_columns(series=pl.struct(PORT_KEY).rle_id()))
    subjects = _subjects(samples, roles)
    heard = signs.heard_minutes(samples).join(subjects, on="series")
    kinds, values = event_kinds(limits), _values(samples.columns, tick_seconds)
    recent = samples.filter(span.holds())
    minutes = _by_minute(recent).join(heard, on=["series", "time"]).with_columns(**values)
    minutes = _across_ports(minutes, limits)
    names = [name for name, kind in kinds.items() if kind.rule != "fall" and name in minutes.columns]
    readings = recent.lazy().with_columns(**dict.fromkeys(names, pl.lit(None, REAL)) | values)
    levels = signs.stacked(
        [signs.level_signs(minutes, readings, name, kinds[name], _matters(name, minutes, limits)) for name in names]
    )
    levels = signs.with_clear_minutes(levels, earlier, minutes, kinds)
    found = signs.stacked([levels, signs.appearances(heard), *fall_signs(samples, subjects, kinds)])
    return _without_echoes(found.filter(span.holds()))


def _subjects(samples: pl.DataFrame, roles: pl.DataFrame) -> pl.DataFrame:
    subjects = samples.select("series", *PORT_KEY).filter(pl.col("series").diff().ne_missing(0))
    return subjects.join(roles, on=["device", "port"], how="left").with_columns(
        pl.col("is_cabled", "is_nic", "is_uplink", "serves_gpus").fill_null(False), gpu=pl.lit(None, INTEGER)
    )


def _by_minute(samples: pl.DataFrame) -> pl.DataFrame:
    counters = [name for name in COUNTERS if name in samples.columns]
    sums = [pl.col(name, f"{name}_seconds").sum() for name in counters]
    depths = [pl.col(name).mean() for name in QUEUES if name in samples.columns]
    speed = pl.col("speed_gbps").max() if "speed_gbps" in samples.columns else pl.lit(None, REAL).alias("speed_gbps")
    minutes = samples.group_by("series", time="minute").agg(*sums, *depths, speed)
    return minutes.with_columns(pl.when(pl.col(f"{name}_seconds") > 0).then(name) for name in counters)


def _values(columns: list[str], tick_seconds: float) -> dict[str, pl.Expr]:
    """What each kind is judged by, for a sample or a minute alike. A kind whose counters are absent is left out."""

    def rates(*names: str) -> list[pl.Expr]:
        return [pl.col(name) / pl.col(f"{name}_seconds") for name in names if name in columns]

    def untimed(side: str) -> list[pl.Expr]:
        timed = pl.col(f"pause_{side}_us").is_not_null() if f"pause_{side}_us" in columns else pl.lit(False)
        return [pl.when(~timed).then(rate) for rate in rates(f"pause_{side}_frames")]

    depths = [pl.col(name).cast(REAL) for name in QUEUES if name in columns]
    sources = {
        "pause_storm": [(rate / 1e6).clip(0, 1) for rate in rates("pause_tx_us")],
        "pause_spread": [(rate / 1e6).clip(0, 1) for rate in rates("pause_rx_us")],
        "pause_storm/frames": untimed("tx"),
        "pause_spread/frames": untimed("rx"),
        "xmit_wait": [(rate * tick_seconds).clip(0, 1) for rate in rates("xmit_wait")],
        "pfc_watchdog": [pl.col("pfc_watchdog")] if "pfc_watchdog" in columns else [],
        "link_flap": [pl.col("link_flaps")] if "link_flaps" in columns else [],
        "queue_buildup": depths,
        "microburst": depths[1:],
        "ecn_surge": rates("ecn_marked"),
        "cnp_surge": rates("cnp_rx"),
        "drops": rates("drops"),
        "retransmits": rates("retransmits"),
        "fec_surge": rates("fec_corrected"),
        "link_errors": [pl.max_horizontal(errors)] if (errors := rates(*ERROR_COUNTERS)) else [],
        "sent": rates("tx_bytes"),
    }
    return {name: pl.coalesce(choices) for name, choices in sources.items() if choices}


def _matters(name: str, minutes: pl.DataFrame, limits: EventThresholds) -> pl.Expr:
    """Marks on a small share of the packets are congestion control at its ordinary work, and the peak of a standing
    queue is no burst."""
    if name in ("ecn_surge", "cnp_surge") and "sent" in minutes.columns:
        return pl.col(name) >= (limits.marked_share * pl.col("sent") / PACKET_BYTES).fill_null(0)
    if name == "microburst":
        return pl.col(name) > BURST_RATIO * pl.col("queue_bytes")
    return pl.lit(True)


def _across_ports(minutes: pl.DataFrame, limits: EventThresholds) -> pl.DataFrame:
    """What a port's value means given its device's other ports."""
    kinds = event_kinds(limits)
    # A switch that is paused or congested itself only passes the pressure on.
    pressures = [
        name
        for name in ("pause_spread", "pause_spread/frames", "ecn_surge", "queue_buildup")
        if name in minutes.columns
    ]
    pressed = pl.any_horizontal(
        False, *((pl.col(name) >= kinds[name].floor / 2) & _matters(name, minutes, limits) for name in pressures)
    )
    origin = pl.col("is_nic") | ~pressed.any().over("time", "device") if pressures else pl.lit(True)
    storms = [name for name in ("pause_storm", "pause_storm/frames") if name in minutes.columns]
    minutes = minutes.with_columns(pl.col(name) * origin.cast(REAL) for name in storms)
    if "sent" not in minutes.columns:
        return minutes
    speed = pl.coalesce("cabled_gbps", pl.when(pl.col("speed_gbps") > 0).then("speed_gbps"), USUAL_SPEED_GBPS)
    minutes = minutes.with_columns(load=pl.col("sent") * 8 / 1e9 / speed)
    return minutes.with_columns(
        ecmp_imbalance=_unevenness(pl.when("is_uplink").then("load"), limits, least_working=0),
        # One busy GPU on an otherwise idle host is no imbalance.
        rail_imbalance=_unevenness(pl.when("serves_gpus").then("load"), limits, least_working=0.5),
    )


def _unevenness(load: pl.Expr, limits: EventThresholds, least_working: float) -> pl.Expr:
    """A port's load over the mean of the others in its group, or 0 where that is no concern."""
    group = ("time", "device", "queue")
    others = ((load.sum().over(group) - load) / (load.count().over(group).cast(REAL) - 1)).fill_nan(None)
    ratio = load / others.clip(limits.uneven_load / 50)
    working = (load > limits.uneven_load / 4).mean().over(group) > least_working
    return ratio * (working & (load >= limits.uneven_load) & (ratio >= limits.uneven_ratio)).cast(REAL)


def _without_echoes(found: pl.DataFrame) -> pl.DataFrame:
    """Where a priority shows a condition, the whole port's row shows the same one again."""
    priorities = found.filter(pl.col("value") > 0, pl.col("kind").is_in(list(FALLS)).not_())
    priorities = priorities.filter(priority_of(pl.col("queue")) == pl.col("queue"))
    echo = priorities.select("time", "device", "port", "kind", echo=True).unique()
    marked = found.join(echo, on=["time", "device", "port", "kind"], how="left")
    silenced = pl.col("echo").is_not_null() & pl.col("queue").is_null()
    return marked.with_columns(value=pl.when(silenced).then(0.0).otherwise("value")).drop("echo")
