"""What each port did before a slowdown and during it."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import polars as pl

from tailwatch_pipelines.fabric.cabling import Port
from tailwatch_pipelines.fabric.rates import (
    ERROR_COUNTERS,
    LONGEST_GAP_SECONDS,
    PAUSED_BITS_PER_FRAME,
    USUAL_SPEED_GBPS,
    counter_increases,
    reported,
)
from tailwatch_pipelines.history import Span
from tailwatch_pipelines.incidents.queues import priority_of, whole_ports
from tailwatch_pipelines.records import PORT_KEY, REAL, TEXT

COUNTERS = (
    "tx_bytes", "rx_bytes", "pause_rx_us", "pause_tx_us", "pause_rx_frames", "pause_tx_frames", "xmit_wait",
    "pfc_watchdog", "ecn_marked", "cnp_rx", "drops", "retransmits", "link_flaps", *ERROR_COUNTERS,
)  # fmt: skip
GAUGES = ("queue_bytes", "queue_peak_bytes", "link_up", "speed_gbps", "rx_power_dbm")
PORT_COLUMNS = ("time", *PORT_KEY, *COUNTERS, *GAUGES)


class Shift(NamedTuple):
    """None where it was not reported."""

    before: float | None
    during: float | None

    @property
    def gain(self) -> float:
        return self.during - self.before if self.before is not None and self.during is not None else 0.0

    def surged(self, ratio: float, floor: float) -> bool:
        return self.before is not None and self.during is not None and self.during > max(floor, ratio * self.before)


class Columns(dict[str, list[Any]]):
    """A frame's columns as lists, each made when first asked for. A search looks at many ports and few columns."""

    def __init__(self, frame: pl.DataFrame) -> None:
        self._frame = frame

    def __missing__(self, name: str) -> list[Any]:
        known = name in self._frame.columns
        return self.setdefault(name, self._frame[name].to_list() if known else [None] * self._frame.height)


@dataclass(frozen=True, slots=True)
class PortShift:
    """Counters are rates a second. `paused` and `pausing` are shares of the time, from either end's counters."""

    port: Port
    columns: Columns = field(compare=False, repr=False)
    # None for a port that reports nothing.
    row: int | None

    def __getitem__(self, name: str) -> Shift:
        return Shift(self.value(f"{name}_before"), self.value(name))

    def value(self, column: str) -> Any:
        return None if self.row is None else self.columns[column][self.row]

    @property
    def queue(self) -> str | None:
        queue: str | None = self.value("queue")
        return queue

    @property
    def line_bytes(self) -> float:
        """Bytes a second at full speed. Where no speed is known, the port is taken to be half full at its busiest."""
        speed: float | None = self["speed_gbps"].before or self.value("cabled_gbps")
        return speed * 1e9 / 8 if speed else 2 * max(self["tx_bytes"].before or 1, self["tx_bytes"].during or 1)

    @property
    def load_gain(self) -> float:
        return self["tx_bytes"].gain / self.line_bytes


def port_samples(ports: pl.DataFrame) -> pl.DataFrame:
    """Each sample's counter increases beside its gauges. A reset's increase is only a bound, so it is left out."""
    samples = counter_increases(ports, COUNTERS, keep=GAUGES, longest_gap=LONGEST_GAP_SECONDS)
    counters = [name for name in COUNTERS if name in samples.columns]
    columns = [*counters, *(f"{name}_seconds" for name in counters)]
    return samples.with_columns(pl.when(~pl.col("reset")).then(pl.col(columns))) if samples["reset"].any() else samples


class Contrast:
    def __init__(self, samples: pl.LazyFrame, cabling: pl.DataFrame, before: Span, during: Span, tick_seconds: float):
        self.samples, self.before, self.during = samples, before, during
        past = _by_port(samples.filter(before.holds()).collect(), healthy=True).drop("queue")
        present = _by_port(samples.filter(during.holds()).collect(), healthy=False)
        links = cabling.select("device", "port", "peer_device", "peer_port", cabled_gbps="speed_gbps")
        self.frame = (
            _with_pauses(present, links, tick_seconds)
            .join(
                _with_pauses(past, links, tick_seconds).drop("peer_device", "peer_port", "cabled_gbps"),
                on=["device", "port"],
                how="full",
                coalesce=True,
                suffix="_before",
            )
            .sort("device", "port")
        )
        self._columns = Columns(self.frame)
        self._devices: dict[str, dict[str, PortShift]] = {}

    def on(self, device: str) -> list[PortShift]:
        return list(self._ports_of(device).values())

    def at(self, port: Port) -> PortShift:
        return self._ports_of(port[0]).get(port[1]) or PortShift(port, self._columns, None)

    def where(self, condition: pl.Expr) -> Iterator[PortShift]:
        for row in self.frame.select(pl.arg_where(condition)).to_series():
            yield self._shift(row)

    def _ports_of(self, device: str) -> dict[str, PortShift]:
        if device not in self._devices:
            names = self._columns["device"]
            shifts = map(self._shift, range(bisect_left(names, device), bisect_right(names, device)))
            self._devices[device] = {shift.port[1]: shift for shift in shifts}
        return self._devices[device]

    def _shift(self, row: int) -> PortShift:
        return PortShift((self._columns["device"][row], self._columns["port"][row]), self._columns, row)


def rate_of(name: str) -> pl.Expr:
    """Null where no time was observed."""
    return (pl.col(name).sum() / pl.col(f"{name}_seconds").sum()).fill_nan(None).alias(name)


def _by_port(samples: pl.DataFrame, *, healthy: bool) -> pl.DataFrame:
    """The healthy side takes a gauge's best reading and the other its worst, so an onset that is off does no harm."""
    counters, gauges = reported(samples, COUNTERS), reported(samples, GAUGES)
    extremes = [name for name in gauges if not name.startswith("queue")]
    levels = [pl.col(name).mean() for name in gauges if name not in extremes]
    levels += [pl.col(name).max() if healthy else pl.col(name).min() for name in extremes]
    readings = samples.lazy().with_columns(_while_up(name, "link_up" in gauges) for name in extremes)
    saturated = pl.col("saturated").any() if counters else pl.lit(False)
    queues = readings.group_by(PORT_KEY).agg(*map(rate_of, counters), *levels, saturated=saturated).collect()
    ports = _whole_ports(queues, counters, gauges) if queues["queue"].count() else queues
    absent = [pl.lit(None, REAL).alias(name) for name in (*COUNTERS, *GAUGES) if name not in ports.columns]
    return ports.with_columns(absent).with_columns(
        errors=pl.max_horizontal(ERROR_COUNTERS), depth=pl.coalesce("queue_peak_bytes", "queue_bytes")
    )


def _while_up(name: str, state_known: bool) -> pl.Expr:
    """A dead link's speed and light say nothing."""
    up = pl.col("link_up").fill_null(1) > 0 if state_known and name != "link_up" else pl.lit(True)
    return pl.when(up & (pl.col(name) > 0) if name == "speed_gbps" else up).then(pl.col(name).cast(REAL)).alias(name)


def _whole_ports(queues: pl.DataFrame, counters: list[str], gauges: list[str]) -> pl.DataFrame:
    """Each port's `queue` is the priority that shows the most trouble."""
    signs = ("pause_tx_us", "pause_rx_us", "pause_tx_frames", "pause_rx_frames", "ecn_marked", "drops", "tx_bytes")
    order = [pl.col(name).fill_null(0) for name in signs if name in counters]
    ranked = queues.sort(*order, "queue").with_columns(queue=priority_of(pl.col("queue")))
    ports = ranked.group_by("device", "port").agg(pl.col("queue").drop_nulls().last(), pl.col("saturated").any())
    return ports.join(whole_ports(queues, ["device", "port"], counters, gauges), on=["device", "port"])


def _with_pauses(ports: pl.DataFrame, links: pl.DataFrame, tick_seconds: float) -> pl.DataFrame:
    """Either end's counters tell who paused whom, so an end that reports nothing still gets a row."""
    ports = ports.join(links, on=["device", "port"], how="full", coalesce=True)
    bits_a_second = pl.coalesce("speed_gbps", "cabled_gbps", pl.lit(USUAL_SPEED_GBPS)) * 1e9
    own = ports.with_columns(
        held=pl.coalesce(pl.col("pause_rx_us") / 1e6, pl.col("xmit_wait") * tick_seconds),
        holding=pl.col("pause_tx_us") / 1e6,
        held_frames=pl.col("pause_rx_frames") * PAUSED_BITS_PER_FRAME / bits_a_second,
        holding_frames=pl.col("pause_tx_frames") * PAUSED_BITS_PER_FRAME / bits_a_second,
    )
    shares = ("held", "holding", "held_frames", "holding_frames")
    far = own.select(*shares, "rx_bytes", "tx_bytes", peer_device="device", peer_port="port").cast({"peer_port": TEXT})
    return (
        own.join(far, on=["peer_device", "peer_port"], how="left", suffix="_far")
        .with_columns(
            paused=pl.coalesce("held", "holding_far", "held_frames", "holding_frames_far").clip(0, 1),
            pausing=pl.coalesce("holding", "held_far", "holding_frames", "held_frames_far").clip(0, 1),
            pause_timed=pl.coalesce("holding", "held_far").is_not_null(),
            tx_bytes=pl.coalesce("tx_bytes", "rx_bytes_far"),
            rx_bytes=pl.coalesce("rx_bytes", "tx_bytes_far"),
        )
        .drop(*shares, pl.selectors.ends_with("_far"))
    )
