"""How far a fault's effects reach: pauses travel upstream, and displaced traffic queues wherever it goes."""

from collections.abc import Callable, Iterable, Iterator

from tailwatch_pipelines.fabric.cabling import Port
from tailwatch_pipelines.fabric.model import Fabric
from tailwatch_pipelines.fabric.rates import PACKET_BYTES
from tailwatch_pipelines.incidents.contrast import Contrast, PortShift
from tailwatch_pipelines.incidents.results import Cause
from tailwatch_pipelines.incidents.thresholds import IncidentThresholds

# A victim shows a fainter sign than an origin must.
VICTIM_SHARE = 0.1
# Marking fewer packets than this is no sign of a queue.
LEAST_MARKED_SHARE = 1e-3
# On average a bursty port is full long before it is always busy.
FULL_LOAD = 0.6
# A port carries a flood's traffic when it gained this share of what the hot port did.
FLOOD_SHARE = 0.08


class Spread:
    def __init__(self, contrast: Contrast, topology: Fabric, limits: IncidentThresholds) -> None:
        self._contrast, self._topology, self._limits = contrast, topology, limits

    def is_paused(self, shift: PortShift) -> bool:
        return shift["paused"].surged(self._limits.surge_ratio / 2, VICTIM_SHARE * self._limits.paused_share)

    def is_queueing(self, shift: PortShift) -> bool:
        ratio, packets = self._limits.surge_ratio / 2, (shift["tx_bytes"].during or 0) / PACKET_BYTES
        return (
            shift["ecn_marked"].surged(ratio, LEAST_MARKED_SHARE * packets)
            or shift["depth"].surged(ratio, 8 * PACKET_BYTES)
            or shift["drops"].surged(ratio, 1)
        )

    def is_strained(self, shift: PortShift) -> bool:
        """It queues, or its switch holds back what comes in. With neither measured, a nearly full port must do."""
        if self.is_queueing(shift) or any(map(self.is_paused, self._feeders(shift.port[0]))):
            return True
        unmeasured = shift["ecn_marked"].during is None and shift["depth"].during is None
        return unmeasured and (shift["tx_bytes"].during or 0) > FULL_LOAD * shift.line_bytes

    def victims(self, cause: Cause, origin: Port) -> list[Port]:
        """Egress ports that suffer from a fault at `origin`, nearest first."""
        peer = self._topology.peer(origin)
        if peer is None:
            return []
        if cause == "pfc_storm":
            return [peer, *self._upstream([peer[0]], self.is_paused)]
        if cause in ("link_degraded", "link_errors"):
            return list(self._upstream([origin[0], peer[0]], self.is_paused))
        if cause == "link_down":
            return self._rerouted(origin, peer)
        gain = max(self._contrast.at(origin)["tx_bytes"].gain, 0)

        def loaded(shift: PortShift) -> bool:
            return shift["tx_bytes"].gain > FLOOD_SHARE * gain > 0

        upstream = self._upstream([origin[0]], lambda shift: loaded(shift) or self.is_paused(shift))
        return [*upstream, *self._downstream([peer[0]], loaded)]

    def _rerouted(self, origin: Port, peer: Port) -> list[Port]:
        """Flows leave a dead link for its siblings, and every switch that has to hash them anew shuffles its own."""
        if self._topology.is_host(origin[0]) or self._topology.is_host(peer[0]):
            return []

        def shifted(shift: PortShift) -> bool:
            inner = not self._topology.faces_host(shift.port) and not self._topology.is_host(shift.port[0])
            return inner and (shift["tx_bytes"].surged(1.1, 0.01 * shift.line_bytes) or self.is_paused(shift))

        ends = [origin[0], peer[0]]
        reached = [*self._downstream(ends, shifted), *self._upstream(ends, shifted)]
        switches = dict.fromkeys(device for device, _ in reached)
        return [*reached, *self._downstream(switches, shifted), *self._upstream(switches, self.is_paused)]

    def _feeders(self, device: str) -> Iterator[PortShift]:
        for port in self._topology.ports_of(device):
            if peer := self._topology.peer(port):
                yield self._contrast.at(peer)

    def _upstream(self, devices: Iterable[str], suffers: Callable[[PortShift], bool]) -> Iterator[Port]:
        return self._walk(devices, lambda device: ((s.port, s.port[0]) for s in self._feeders(device) if suffers(s)))

    def _downstream(self, devices: Iterable[str], suffers: Callable[[PortShift], bool]) -> Iterator[Port]:
        def steps(device: str) -> Iterator[tuple[Port, str]]:
            for shift in self._contrast.on(device):
                if suffers(shift) and (peer := self._topology.peer(shift.port)):
                    yield shift.port, peer[0]

        return self._walk(devices, steps)

    def _walk(self, devices: Iterable[str], steps: Callable[[str], Iterable[tuple[Port, str]]]) -> Iterator[Port]:
        queue = list(devices)
        seen = set(queue)
        for device in queue:
            for port, following in () if self._topology.is_host(device) else steps(device):
                yield port
                if following not in seen:
                    seen.add(following)
                    queue.append(following)
