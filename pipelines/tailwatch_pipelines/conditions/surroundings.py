"""What a job's ports, GPUs and ranks did in each cell of time round a slowdown, and the conditions found there."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np
import polars as pl

from tailwatch_pipelines.conditions.replicas import Replicas
from tailwatch_pipelines.conditions.telemetry import Job, Telemetry
from tailwatch_pipelines.conditions.thresholds import EventThresholds
from tailwatch_pipelines.fabric.cabling import Port
from tailwatch_pipelines.signals.ports import USUAL_SPEED_GBPS, PauseRule
from tailwatch_pipelines.signals.ranks import RankTimes, rank_times
from tailwatch_pipelines.signals.samples import Flags, Integers, Reals
from tailwatch_pipelines.signals.tracks import correlation, mean_of, median_of
from tailwatch_pipelines.wording import port_name

Cause = Literal[
    "pfc_storm", "congestion", "ecmp_imbalance", "link_errors", "link_degraded", "link_down",
    "straggler", "hang", "crash", "change", "unexplained",
]  # fmt: skip
# Two series that correlate this well show one thing.
ALIKE = 0.75
# No more of one kind are tried, the strongest first.
MOST_OF_A_KIND = 64
LONGEST_EXPORTER_SECONDS = 60


class Rank(NamedTuple):
    host: str | None
    gpu: int | None = None
    rank: int | None = None

    def __str__(self) -> str:
        place = " ".join(filter(None, [self.host, f"GPU {self.gpu}" if self.gpu is not None else None]))
        return place if self.rank is None else f"rank {self.rank} ({place})" if place else f"rank {self.rank}"


@dataclass
class Condition:
    """Something that may slow a job, and how strongly it showed in each cell."""

    cause: Cause
    # The same for every job that it slows.
    key: str
    # 0 where it is absent, and NaN where that is unknown.
    strength: Reals
    # The chance that it is the cause, if it agrees with the loss in time.
    prior: float
    summary: str
    # What `strength` measures.
    signal: str
    unit: str = "share"
    # Where it is: ports or ranks, the origin first. Victims are ports that suffer from it, the nearest first.
    ports: list[Port] = field(default_factory=list)
    ranks: list[Rank] = field(default_factory=list)
    victims: list[Port] = field(default_factory=list)
    # The largest share of a job's time that one unit of strength can cost, where that is known.
    most_loss: float | None = None
    # It may slow all of a job's GPUs alike, so that none of them waits.
    slows_compute: bool = False
    # It is known only by what it does, and has no symptom of its own.
    is_change: bool = False
    # Another fault nearby can bring it about.
    may_be_echo: bool = False
    # Of the ports along one flood, the hottest is its bottleneck.
    heat: float = 0
    # The job may not even cross it.
    is_suspect: bool = False


class Surroundings:
    def __init__(self, telemetry: Telemetry, job: Job, start: Reals, end: Reals, loss: Reals, healthy: Flags) -> None:
        self.telemetry, self.job, self.start, self.end = telemetry, job, start, end
        self.loss, self.healthy, self.seconds = loss, healthy, end - start
        self.fabric = job.fabric
        self.limits: EventThresholds = telemetry.limits
        self.pause_rule: PauseRule = telemetry.pause_rule
        self._known: dict[str, Reals] = {}

    def usual(self, values: Reals) -> Reals:
        """Each row's level in the healthy cells, as a column."""
        return median_of(values[..., self.healthy])[..., None]

    def gain(self, values: Reals) -> Reals:
        return values - self.usual(values)

    def strongest(self, strength: Reals, least: Reals | float) -> Integers:
        """The rows that reach `least` while the job is slow, in more than a moment."""
        slow = np.sort(np.nan_to_num(strength[:, ~self.healthy]), axis=1)
        peak = slow[:, -min(max(slow.shape[1] // 10, 2), slow.shape[1]) :].mean(axis=1)
        rows = np.flatnonzero(peak > np.ravel(least))
        return rows[np.argsort(-peak[rows], kind="stable")][:MOST_OF_A_KIND]

    def contrast(self, values: Reals, strength: Reals) -> tuple[float, float]:
        """One row's level without the condition, and with it."""
        usual, now = self.contrasts(values, strength)
        return float(usual), float(now)

    def contrasts(self, values: Reals, strength: Reals) -> Reals:
        """The same for many rows, as two. Unknown is 0."""
        present = strength > np.fmax.reduce(strength) / 2
        both = np.array([median_of(values[..., self.healthy]), mean_of(values[..., present])])
        return np.where(np.isnan(both), 0, both)

    # Ports: one row for each of `ports`.

    @cached_property
    def ports(self) -> list[Port]:
        return list(self.job.ports.names.iter_rows())

    @cached_property
    def row_of(self) -> dict[Port, int]:
        return {port: row for row, port in enumerate(self.ports)}

    @cached_property
    def peer_row(self) -> Integers:
        """-1 where the other end is unknown or reports nothing."""
        peers = map(self.fabric.peer, self.ports)
        return np.array([self.row_of.get(peer, -1) if peer else -1 for peer in peers], np.int64)

    @cached_property
    def on_host(self) -> Flags:
        return np.array([self.fabric.is_host(device) for device, _ in self.ports], np.bool_)

    def is_foreign_host(self, device: str) -> bool:
        """Not the job's, even under another name: the job is placed, and each of its hosts reports by itself."""
        return self._knows_own_hosts and device not in self.job.hosts and self.fabric.is_host(device)

    @cached_property
    def _knows_own_hosts(self) -> bool:
        return (
            not isinstance(self.job, Replicas)
            and bool(self.job.stays.height)
            and all(map(self.rows_on, self.job.hosts))
        )

    def rows_on(self, device: str) -> list[int]:
        return self._rows_by_device.get(device, [])

    @cached_property
    def _rows_by_device(self) -> dict[str, list[int]]:
        rows: dict[str, list[int]] = {}
        for row, (device, _) in enumerate(self.ports):
            rows.setdefault(device, []).append(row)
        return rows

    def port_values(self, name: str) -> Reals:
        """A counter's rate, a gauge, or one of `errors`, `paused`, `pausing` and `queue`."""
        if name not in self._known:
            tracks = self.telemetry.port_tracks(self.job.ports, name)
            self._known[name] = tracks.means(np.arange(len(self.ports)), self.start, self.end)
        return self._known[name]

    def at_peer(self, values: Reals) -> Reals:
        return np.where(self.peer_row[:, None] >= 0, values[self.peer_row], np.nan)

    @cached_property
    def line_bytes(self) -> Reals:
        """A second, as a column."""
        reported = np.fmax.reduce(self.port_values("speed_gbps"), axis=1)
        cabled = np.array([(end := self.fabric.end(port)) and end.speed_gbps for port in self.ports], np.float64)
        gbps = np.nan_to_num(np.where(reported > 0, reported, cabled), nan=USUAL_SPEED_GBPS)
        return np.asarray(gbps[:, None] * 1e9 / 8)

    @cached_property
    def load(self) -> Reals:
        """What a port sends, as a share of its speed. Its peer's count stands in for its own."""
        sent = self.port_values("tx_bytes")
        return np.where(np.isnan(sent), self.at_peer(self.port_values("rx_bytes")), sent) / self.line_bytes

    @cached_property
    def paused(self) -> Reals:
        own = self.port_values("paused")
        return np.where(np.isnan(own), self.at_peer(self.port_values("pausing")), own)

    @cached_property
    def load_gain(self) -> Reals:
        return self.gain(self.load)

    @cached_property
    def paused_gain(self) -> Reals:
        return self.gain(self.paused)

    @cached_property
    def all_reported(self) -> Flags:
        """The cells for which nearly every port has been heard. Until then, only a fault's echo may have been."""
        heard = (~np.isnan(np.fmax(self.load, self.paused))).sum(axis=0)
        return np.asarray(heard >= 0.85 * heard.max())

    def is_lower_end(self, port: Port) -> bool:
        return self.fabric.is_host(port[0]) or self.fabric.is_uplink(port)

    def link_name(self, port: Port) -> str:
        peer = self.fabric.peer(port)
        return port_name(port) + (f" (to {port_name(peer)})" if peer else "")

    def on_link(self, cause: Cause, row: int, strength: Reals, prior: float, what: str, signal: str) -> Condition:
        port = self.ports[row]
        link = min(port, self.fabric.peer(port) or port)
        summary = f"{self.link_name(port)} {what}"
        return Condition(cause, f"link {port_name(link)}", strength, prior, summary, signal, ports=[port])

    def victims(self, origin: Port, strength: Reals, symptoms: Reals, least: float) -> list[Port]:
        """Walk from both ends of a link over the ports whose symptom comes and goes with `strength`."""
        rows = np.flatnonzero((symptoms > least).any(axis=1))
        suffering = {self.ports[row] for row in rows[correlation(symptoms[rows], strength, self.seconds) > ALIKE**2]}
        queue = [end[0] for end in (origin, self.fabric.peer(origin)) if end]
        found: dict[Port, None] = {}
        for device in queue:
            for end in self.fabric.ends.get(device, ()) if not self.fabric.is_host(device) else ():
                if reached := [port for port in (end[2:4], end[:2]) if port in suffering]:
                    found |= dict.fromkeys(reached)
                    queue += [] if end.peer_device in queue else [end.peer_device]
        return [port for port in found if port != origin]

    # GPUs and ranks.

    def gpu_values(self, name: str) -> Reals:
        """One row for each of the job's `gpus`."""
        if name not in self._known:
            tracks = self.telemetry.gpu_tracks(self.job.gpu_samples, name)
            self._known[name] = tracks.means(self.job.gpu_rows, self.start, self.end)
        return self._known[name]

    def gpu_share(self, name: str) -> Reals:
        """Over each GPU's own healthy mean. A metric that reads zero while the job computes is broken."""
        values = self.gpu_values(name)
        usual = mean_of(values[:, self.healthy])[:, None]
        return values / np.where(usual > 0.01, usual, np.nan)

    @cached_property
    def activity_metric(self) -> str | None:
        """The best sign of useful work. Utilisation is none: a GPU that waits in a collective reads 100%."""
        return next((name for name in ("sm_active", "tensor_active") if (self.gpu_share(name) > 0).any()), None)

    @cached_property
    def gpu_waiting(self) -> Reals | None:
        """The share of its work that the typical GPU of the job did not do."""
        if isinstance(self.job, Replicas):
            # A server's GPUs are as busy as its load makes them.
            return None
        return 1 - median_of(self.gpu_share(self.activity_metric), 0) if self.activity_metric else None

    @cached_property
    def gpu_period(self) -> float:
        """An exporter repeats its last reading between its own samples, so this is its period and not the scraper's."""
        rows, metric = self.job.gpu_samples.rows, self.activity_metric or "util"
        own = rows.head(10_000).filter((pl.col(metric).diff().over("host", "gpu") != 0).fill_null(True))
        gap = own.select(pl.col("time").diff().over("host", "gpu").dt.total_milliseconds().median()).item()
        return gap / 1e3 if gap and gap <= LONGEST_EXPORTER_SECONDS * 1e3 else 0

    @cached_property
    def rank_times(self) -> RankTimes:
        return rank_times(self.job.collectives, self.start, self.end, self.healthy)

    def on_hosts(
        self, ranks: Sequence[Rank], strength: Reals, least: float, make: Callable[[int, Condition], None]
    ) -> Iterator[Condition]:
        """A straggler on each host whose rows stand out from the other hosts'. `make` completes it from its row."""
        if len(ranks) < 2:
            return
        level = np.nan_to_num(mean_of(strength[:, ~self.healthy]))
        hosts: dict[object, list[int]] = {}
        for row in np.argsort(-level, kind="stable"):
            hosts.setdefault(ranks[row].host or ranks[row], []).append(row)
        # A slow rail or pipeline stage sets a GPU apart on many hosts, and so does chance. Only what is beyond counts.
        firsts = np.array([own[0] for own in hosts.values()])
        common = np.nan_to_num(strength[firsts[1 + (len(firsts) > 4) :][: max(len(firsts) // 2, 1)]])
        strength = strength - (common.mean(axis=0) if len(common) else 0)
        noise = np.nan_to_num(median_of(np.sqrt(mean_of(np.square(strength[:, self.healthy])))))
        standing_out = set(self.strongest(strength, max(least, 2 * float(noise))))
        for own in hosts.values():
            if own := [row for row in own if row in standing_out]:
                late, who = [row for row in own if level[row] >= level[own[0]] / 2] or own, ranks[own[0]]
                key = f"straggler {who.host or f'{self.job.name} {who}'}"
                condition = Condition("straggler", key, mean_of(strength[late], axis=0), 0, "", "")
                condition.ranks = [ranks[row] for row in late]
                make(own[0], condition)
                yield condition
