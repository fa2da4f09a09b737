"""What went wrong in the fabric between two stretches of time, whichever jobs it hurts.

A fault is an origin and its victims. Faults of a link or NIC come first, since they explain the queues around them.
Only a hot port that none of them explains is the seat of congestion.
"""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

import polars as pl

from tailwatch_pipelines.fabric.cabling import Port
from tailwatch_pipelines.fabric.model import Fabric
from tailwatch_pipelines.fabric.rates import ERROR_COUNTERS, PACKET_BYTES
from tailwatch_pipelines.incidents.contrast import Contrast, PortShift
from tailwatch_pipelines.incidents.results import Cause
from tailwatch_pipelines.incidents.spread import Spread
from tailwatch_pipelines.incidents.thresholds import IncidentThresholds
from tailwatch_pipelines.incidents.wording import gbps, port_name

# Any link has a stray error now and then. Retransmission starts to cost at about one packet in a million.
LEAST_ERRORS = 10
HARMLESS_LOSS, CRIPPLING_LOSS = 1e-8, 1e-4
# A port that carried less than this share of its speed was not in use.
IDLE_LOAD = 1e-4
# This many faults of one kind on one switch are the switch's fault. On a host, two are.
FAULTS_OF_A_SWITCH = 3
# Uplinks are rebalanced, not loaded, when the others lost this share of what one gained.
MOVED_SHARE = 0.5


@dataclass
class Fault:
    cause: Cause
    # The first is the origin. Any others have the same trouble on the same device.
    ports: list[Port]
    # From 0 to 1: how clearly the counters show it.
    strength: float
    summary: str
    # The counter or gauge that shows it, and the port that reports that.
    signal: str
    signal_port: Port
    # Ports that suffer from it, nearest first.
    victims: list[Port] = field(default_factory=list)
    # New traffic or a broken part: nothing that another fault could have brought about.
    stands_alone: bool = True


def find_faults(contrast: Contrast, topology: Fabric, limits: IncidentThresholds) -> list[Fault]:
    return _Search(contrast, topology, limits).faults()


class _Search:
    def __init__(self, contrast: Contrast, topology: Fabric, limits: IncidentThresholds) -> None:
        self._contrast, self._topology, self._limits = contrast, topology, limits
        self._spread = Spread(contrast, topology, limits)
        self._explained: set[Port] = set()

    def faults(self) -> list[Fault]:
        broken = [*self._dead_links(), *self._slowed_links(), *self._corrupting_links(), *self._pausing_hosts()]
        found = [self._claim(fault) for fault in self._by_device(self._one_a_link(broken))]
        for fault in (*self._hot_ports(), *self._pausing_switches()):
            if fault.signal_port not in self._explained and fault.ports[0] not in self._explained:
                found.append(self._claim(fault))
        return found

    def _claim(self, fault: Fault) -> Fault:
        victims = (port for origin in fault.ports for port in self._spread.victims(fault.cause, origin))
        fault.victims = [port for port in dict.fromkeys(victims) if port not in fault.ports]
        self._explained.update(fault.ports, fault.victims, filter(None, map(self._topology.peer, fault.ports)))
        return fault

    def _dead_links(self) -> Iterator[Fault]:
        went_down = (pl.col("link_up") == 0) & (pl.col("link_up_before") > 0)
        flapped = pl.col("link_flaps") > self._limits.surge_ratio * pl.col("link_flaps_before")
        for shift in self._contrast.where(went_down | flapped):
            carried = shift["tx_bytes"].before
            if carried is not None and carried < IDLE_LOAD * shift.line_bytes:
                continue
            down = shift["link_up"].during == 0
            flaps = (shift["link_flaps"].during or 0) * self._contrast.during.seconds
            what = "went down" if down else f"flapped about {max(flaps, 1):.0f} times"
            summary = f"{self._link(shift.port)} {what}" + (f"; it had carried {gbps(carried)}" if carried else "")
            signal = "link_up" if down else "link_flaps"
            yield Fault("link_down", [shift.port], 0.97 if down else 0.8, summary, signal, shift.port)

    def _slowed_links(self) -> Iterator[Fault]:
        for shift in self._contrast.where(pl.col("speed_gbps") < 0.95 * pl.col("speed_gbps_before")):
            before, during = shift["speed_gbps"]
            summary = f"{self._link(shift.port)} dropped from {before:g} to {during:g} Gb/s"
            yield Fault("link_degraded", [shift.port], 0.95, summary, "speed_gbps", shift.port)

    def _corrupting_links(self) -> Iterator[Fault]:
        many = pl.col("errors") * self._contrast.during.seconds >= LEAST_ERRORS
        for shift in self._contrast.where(
            many & (pl.col("errors") > self._limits.surge_ratio * pl.col("errors_before"))
        ):
            errors = shift["errors"]
            loss = errors.gain / max((shift["rx_bytes"].during or shift.line_bytes / 2) / PACKET_BYTES, 1)
            if loss <= HARMLESS_LOSS:
                continue
            severity = min(math.log(loss / HARMLESS_LOSS) / math.log(CRIPPLING_LOSS / HARMLESS_LOSS), 1)
            signal = max(ERROR_COUNTERS, key=lambda name: shift[name].during or 0)
            summary = (
                f"{self._link(shift.port)} counted {errors.during:,.1f} {signal} a second, against "
                f"{errors.before:,.1f} before: about 1 for every {max(1 / loss, 1):,.0f} packets received"
            )
            yield Fault("link_errors", [shift.port], 0.3 + 0.6 * severity, summary, signal, shift.port)

    def _pausing(self, least_share: float) -> list[PortShift]:
        surged = pl.col("pausing") > self._limits.surge_ratio * pl.col("pausing_before")
        pausing = self._contrast.where(surged & (pl.col("pausing") > least_share))
        return sorted(pausing, key=lambda shift: -shift["pausing"].gain)

    def _pausing_hosts(self) -> Iterator[Fault]:
        """A host forwards nothing, so its pauses are its own. On InfiniBand an incast into it looks the same, but
        comes with more traffic."""
        for shift in self._pausing(self._limits.paused_share):
            peer = self._topology.peer(shift.port)
            flooded = shift["rx_bytes"].gain > self._limits.added_load_share * shift.line_bytes
            by_credits = peer is not None and self._contrast.at(peer)["xmit_wait"].during is not None
            if self._topology.is_host(shift.port[0]) and not (flooded and by_credits):
                yield self._storm(shift, 0.75 + 0.2 * min((shift["pausing"].during or 0) / 0.1, 1))

    def _pausing_switches(self) -> Iterator[Fault]:
        """A switch that pauses its neighbour though none of its own ports is paused as much."""
        for shift in self._pausing(5 * self._limits.paused_share):
            others = [other for other in self._contrast.on(shift.port[0]) if other.port != shift.port]
            if any(other["paused"].gain > shift["pausing"].gain / 2 for other in others):
                continue
            if self._topology.is_host(shift.port[0]) or self._topology.peer(shift.port) in self._explained:
                continue
            queued = [
                other for other in others if self._spread.is_queueing(other) and not self._spread.is_paused(other)
            ]
            if queued:
                hottest = max(queued, key=lambda other: (other["ecn_marked"].gain, other["depth"].gain))
                yield self._congestion(hottest, 0.5, stands_alone=False)
            else:
                yield self._storm(shift, 0.75)

    def _storm(self, shift: PortShift, strength: float) -> Fault:
        peer = self._topology.peer(shift.port)
        sources = [(shift, "pause_tx_us")]
        if peer:
            sources += [(self._contrast.at(peer), "pause_rx_us"), (self._contrast.at(peer), "xmit_wait")]
        sources += [(shift, "pause_tx_frames"), *([(self._contrast.at(peer), "pause_rx_frames")] if peer else [])]
        witness, signal = next(pair for pair in sources if pair[0][pair[1]].during is not None)
        if shift.value("pause_timed"):
            amount = f"for {shift['pausing'].during:.0%} of the time, against {shift['pausing'].before:.1%} before"
        else:
            amount = f"with {witness[signal].during:,.0f} frames a second, against {witness[signal].before or 0:,.0f}"
        verb = "withheld credits from" if signal == "xmit_wait" else "paused"
        summary = f"{port_name(shift.port)} {verb} {port_name(peer) if peer else 'its peer'} {amount}"
        if (shift["paused"].during or 1) < self._limits.paused_share or shift["paused"].during == 0:
            summary += ", and was not paused itself"
        return Fault("pfc_storm", [shift.port], strength, summary, signal, witness.port)

    def _hot_ports(self) -> list[Fault]:
        """Ports that carry more than before and queue for it, the likeliest bottleneck first."""
        busier = self._contrast.where(pl.col("tx_bytes") > 1.2 * pl.col("tx_bytes_before"))
        hot = [
            shift
            for shift in busier
            if shift.load_gain > self._limits.added_load_share / 2
            and not self._topology.is_host(shift.port[0])
            and self._spread.is_strained(shift)
        ]
        most_marks = max((shift["ecn_marked"].gain for shift in hot), default=0)
        ranked: list[tuple[float, Fault]] = []
        for shift in hot:
            heat = shift.load_gain * math.sqrt(
                max(shift["ecn_marked"].gain / most_marks, 0.01) if most_marks > 0 else 1
            )
            strength = 0.6 + 0.3 * min(shift.load_gain / (4 * self._limits.added_load_share), 1)
            if lost := self._lost_by_siblings(shift):
                ranked.append((2 * heat, self._imbalance(shift, lost, strength)))
            elif shift.load_gain > self._limits.added_load_share:
                edge = self._topology.faces_host(shift.port)
                ranked.append((heat * (1.25 if edge else 1), self._congestion(shift, strength, stands_alone=edge)))
        return [fault for _, fault in sorted(ranked, key=lambda pair: -pair[0])] + self._flooded_hosts()

    def _flooded_hosts(self) -> list[Fault]:
        """Without cabling, an incast still shows at the NIC that receives it."""
        flooded = self._contrast.where(
            pl.col("peer_device").is_null() & (pl.col("rx_bytes") > 2 * pl.col("rx_bytes_before"))
        )
        faults = []
        for shift in flooded:
            gain = shift["rx_bytes"].gain - max(shift["tx_bytes"].gain, 0)
            if self._topology.is_host(shift.port[0]) and gain > 3 * self._limits.added_load_share * shift.line_bytes:
                before, during = shift["rx_bytes"]
                summary = f"{port_name(shift.port)} received {gbps(during)}, against {gbps(before)}, and sent no more"
                faults.append(Fault("congestion", [shift.port], 0.75, summary, "rx_bytes", shift.port))
        return faults

    def _lost_by_siblings(self, shift: PortShift) -> float:
        """What the switch's other uplinks send less, if this one took it over. What they receive shows how much of
        their fall is only the jobs' slowdown."""
        cabled = self._topology.peer(shift.port) is not None
        if cabled and not self._topology.is_uplink(shift.port):
            return 0.0
        group = [one for one in self._contrast.on(shift.port[0]) if not cabled or self._topology.is_uplink(one.port)]
        received = [sum(one["rx_bytes"][side] or 0 for one in group) for side in (0, 1)]
        pace = min(received[1] / received[0], 1) if received[0] else 1
        losses = [
            (one["tx_bytes"].before or 0) * pace - (one["tx_bytes"].during or 0)
            for one in group
            if one.port != shift.port
        ]
        lost = sum(losses) if cabled else sum(loss for loss in losses if loss > 0.1 * shift["tx_bytes"].gain)
        return lost if lost >= MOVED_SHARE * shift["tx_bytes"].gain else 0.0

    def _imbalance(self, shift: PortShift, lost: float, strength: float) -> Fault:
        before, during = shift["tx_bytes"]
        summary = (
            f"{self._link(shift.port)} carried {gbps(during)}, against {gbps(before)} before, while the switch's "
            f"other uplinks lost {gbps(lost)}{_strain(shift)}"
        )
        return Fault("ecmp_imbalance", [shift.port], strength, summary, "tx_bytes", shift.port, stands_alone=False)

    def _congestion(self, shift: PortShift, strength: float, *, stands_alone: bool) -> Fault:
        before, during = shift["tx_bytes"]
        summary = f"{self._link(shift.port)} carried {gbps(during)}, against {gbps(before)} before{_strain(shift)}"
        signal = "ecn_marked" if shift["ecn_marked"].gain > 0 else "tx_bytes"
        return Fault("congestion", [shift.port], strength, summary, signal, shift.port, stands_alone=stands_alone)

    def _one_a_link(self, faults: list[Fault]) -> list[Fault]:
        """Both ends report a fault, and a failing link may show several. Keep the clearest, at the lower end."""
        by_link: dict[frozenset[Port | None], Fault] = {}
        for fault in sorted(faults, key=lambda one: (-one.strength, not self._is_lower_end(one.ports[0]))):
            by_link.setdefault(frozenset((fault.ports[0], self._topology.peer(fault.ports[0]))), fault)
        return list(by_link.values())

    def _is_lower_end(self, port: Port) -> bool:
        return self._topology.is_host(port[0]) or self._topology.is_uplink(port)

    def _by_device(self, faults: list[Fault]) -> list[Fault]:
        """Many links of one device that fail alike are one fault."""
        ends = [[end for end in (one.ports[0], self._topology.peer(one.ports[0])) if end] for one in faults]
        ends = [both[:1] if one.cause == "pfc_storm" else both for one, both in zip(faults, ends, strict=True)]
        counts = Counter((one.cause, end[0]) for one, both in zip(faults, ends, strict=True) for end in both)
        merged: dict[object, Fault] = {}
        for fault, both in zip(faults, ends, strict=True):
            end = max(both, key=lambda port: counts[fault.cause, port[0]])
            if counts[fault.cause, end[0]] < (2 if self._topology.is_host(end[0]) else FAULTS_OF_A_SWITCH):
                merged[fault.ports[0]] = fault
            elif (first := merged.setdefault((fault.cause, end[0]), fault)) is fault:
                fault.ports = [end]
                fault.summary += f"; {counts[fault.cause, end[0]]} links of {end[0]} are affected alike"
            else:
                first.ports.append(end)
        return list(merged.values())

    def _link(self, port: Port) -> str:
        peer = self._topology.peer(port)
        return port_name(port) + (f" (to {port_name(peer)})" if peer else "")


def _strain(shift: PortShift) -> str:
    marks, depth = shift["ecn_marked"], shift["depth"]
    parts = []
    if marks.gain > 0:
        parts.append(f"it marked {marks.during:,.0f} packets a second, against {marks.before:,.0f}")
    if depth.gain > 0:
        parts.append(f"its queue held {(depth.during or 0) / 1e3:,.0f} kB, against {(depth.before or 0) / 1e3:,.0f}")
    return "".join(f"; {part}" for part in parts)
