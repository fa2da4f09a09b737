"""A port that differs from its equals, for a job that has no healthy past to compare with."""

from collections.abc import Iterator, Sequence
from statistics import median, median_high

from tailwatch_pipelines.fabric.cabling import Port
from tailwatch_pipelines.fabric.model import Fabric, Worker
from tailwatch_pipelines.fabric.rates import ERROR_COUNTERS, PACKET_BYTES
from tailwatch_pipelines.history import Span
from tailwatch_pipelines.incidents import blame
from tailwatch_pipelines.incidents.cases import Finding
from tailwatch_pipelines.incidents.contrast import Contrast, PortShift
from tailwatch_pipelines.incidents.faults import Fault
from tailwatch_pipelines.incidents.results import Cause
from tailwatch_pipelines.incidents.scene import Scene
from tailwatch_pipelines.incidents.wording import gbps, port_name

HARMFUL_LOSS = 1e-6
# One NIC does the work of two when it carries this many times its equals' traffic and a neighbour next to none.
DOUBLED, UNUSED = 1.6, 0.1
# A job's bus bandwidth is set by a NIC when it lies between these shares of that NIC's speed.
BOUND_BY_NIC = (0.6, 1.05)


def odd_nic(
    scene: Scene, window: Span, slow: Sequence[Worker], everyone: Sequence[Worker], *, bus_gbps: float | None = None
) -> tuple[Finding | None, float]:
    """The port on the slow workers' path that stands out, and the share of a transfer's time that it costs if known.

    With `bus_gbps` nothing is known to be slow yet. Then a NIC counts only if it is slower than the job's others and
    the job moves its data at just that speed.
    """
    if bus_gbps is not None and not _nic_speeds_differ(scene, window, everyone):
        return None, 0.0
    topology = scene.topology(window.start)
    contrast, _ = scene.fabric(Span(window.start, window.start), window)
    equals, own = (_nics(workers, contrast, topology) for workers in (everyone, slow))
    footprint = topology.footprint(slow)
    uplinks = [port for leaf in sorted(topology.footprint(everyone).leaves) for port in topology.ports_of(leaf)]
    uplinks = [port for port in uplinks if topology.is_uplink(port)]
    crossed = [contrast.at(port) for port in uplinks if topology.crosses(footprint, port)]
    faults = [
        *_oddities(own, equals, contrast, topology, scene),
        *_oddities(crossed, [contrast.at(port) for port in uplinks], contrast, topology, scene),
        *_shared_nics(own, equals, contrast),
    ]
    for fault in sorted(faults, key=lambda one: -one.strength):
        speed, usual = contrast.at(fault.ports[0])["speed_gbps"].during, _usual(equals, "speed_gbps")
        share = 1 - speed / usual if speed and usual else 0.0
        bound = speed and bus_gbps and BOUND_BY_NIC[0] < bus_gbps / speed < BOUND_BY_NIC[1]
        if bus_gbps is None or (bound and fault.cause == "link_degraded" and topology.is_host(fault.ports[0][0])):
            suspect = blame.Suspect(fault, fault.strength, frozenset(), cabled=True)
            return blame.network_finding(suspect, contrast, topology, None), share
    return None, 0.0


def _nic_speeds_differ(scene: Scene, window: Span, workers: Sequence[Worker]) -> bool:
    hosts = sorted({host for host, _ in workers})
    speeds = scene.read("ports", [window], ["speed_gbps"], {"device": hosts})["speed_gbps"]
    return speeds.filter(speeds > 0).n_unique() > 1


def _nics(workers: Sequence[Worker], contrast: Contrast, topology: Fabric) -> list[PortShift]:
    ports: list[Port] = sorted(topology.footprint(workers).nics)
    hosts = sorted({host for host, _ in workers})
    uncabled = [
        nic for host in hosts for nic in contrast.on(host) if (nic["tx_bytes"].during or 0) > 0.01 * nic.line_bytes
    ]
    return [contrast.at(port) for port in ports] or uncabled


def _usual(ports: list[PortShift], name: str) -> float | None:
    values = [value for port in ports if (value := port[name].during) is not None]
    return (median_high(values) if name == "speed_gbps" else median(values)) if values else None


def _oddities(
    own: list[PortShift], equals: list[PortShift], contrast: Contrast, topology: Fabric, scene: Scene
) -> Iterator[Fault]:
    speed, errors, pausing = (_usual(equals, name) or 0 for name in ("speed_gbps", "errors", "pausing"))
    ratio, loads = scene.limits.surge_ratio, {side: _usual(equals, side) or 0 for side in ("tx_bytes", "rx_bytes")}
    for shift in own:
        peer = topology.peer(shift.port)
        ends = [shift, *([contrast.at(peer)] if peer else [])]
        if 0 < (own_speed := shift["speed_gbps"].during or 0) < 0.95 * speed:
            yield _fault(
                "link_degraded", shift, 0.85, f"runs at {own_speed:g} Gb/s, its equals at {speed:g}", "speed_gbps"
            )
        if shift["link_up"].during == 0 and topology.is_uplink(shift.port):
            yield _fault("link_down", shift, 0.6, "is cabled but down", "link_up")
        for end in ends:
            least = HARMFUL_LOSS * max((end["rx_bytes"].during or end.line_bytes) / PACKET_BYTES, 1 / HARMFUL_LOSS / 10)
            if (rate := end["errors"].during or 0) > max(least, ratio * errors):
                signal = max(ERROR_COUNTERS, key=lambda name, end=end: end[name].during or 0)  # type: ignore[misc]
                yield _fault(
                    "link_errors", end, 0.75, f"counts {rate:,.1f} errors a second, its equals {errors:,.1f}", signal
                )
        side = "tx_bytes" if topology.is_uplink(shift.port) else "rx_bytes"
        load, usual = shift[side].during or 0, loads[side]
        if usual and load > DOUBLED * usual + scene.limits.added_load_share * shift.line_bytes:
            cause: Cause = "ecmp_imbalance" if topology.is_uplink(shift.port) else "congestion"
            yield _fault(cause, shift, 0.55, f"carries {gbps(load)}, its equals {gbps(usual)}", side)
        share = shift["pausing"].during or 0
        if topology.is_host(shift.port[0]) and share > max(2 * scene.limits.paused_share, ratio * pausing):
            what = f"holds back its peer for {share:.0%} of the time, its equals for {pausing:.1%}"
            yield _fault("pfc_storm", shift, 0.8, what, "pause_tx_frames")


def _shared_nics(own: list[PortShift], equals: list[PortShift], contrast: Contrast) -> Iterator[Fault]:
    usual = _usual(equals, "tx_bytes") or 0
    for nic in own:
        if usual and (nic["tx_bytes"].during or 0) > DOUBLED * usual:
            for other in contrast.on(nic.port[0]):
                sent, alike = other["tx_bytes"].during, other["speed_gbps"].during == nic["speed_gbps"].during
                if (
                    sent is not None
                    and sent < UNUSED * usual
                    and (other in equals or (alike and not nic.value("peer_device")))
                ):
                    what = f"carries {gbps(nic['tx_bytes'].during)} and {other.port[1]} beside it {gbps(sent)}"
                    fault = _fault(
                        "congestion", nic, 0.8, f"{what}, their equals {gbps(usual)}: two GPUs share it", "tx_bytes"
                    )
                    fault.ports.append(other.port)
                    yield fault


def _fault(cause: Cause, shift: PortShift, strength: float, what: str, signal: str) -> Fault:
    return Fault(cause, [shift.port], strength, f"{port_name(shift.port)} {what}", signal, shift.port)
