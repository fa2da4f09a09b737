"""Which of the fabric's faults slowed a job. A fault is a suspect only where the job's traffic can meet it."""

from dataclasses import dataclass

from tailwatch_pipelines.fabric.cabling import Port
from tailwatch_pipelines.fabric.model import Fabric, Footprint
from tailwatch_pipelines.incidents.cases import Finding
from tailwatch_pipelines.incidents.contrast import Contrast
from tailwatch_pipelines.incidents.faults import Fault
from tailwatch_pipelines.incidents.idling import Idleness, correlate, series_of, signal_of, trails_of
from tailwatch_pipelines.incidents.ranks import Group
from tailwatch_pipelines.incidents.results import Culprit, Evidence, Hop
from tailwatch_pipelines.incidents.thresholds import IncidentThresholds
from tailwatch_pipelines.incidents.wording import listed, port_name

# Meeting only a fault's victims, or knowing no cabling, is weaker evidence than crossing its link.
THROUGH_VICTIMS, WITHOUT_CABLING = 0.85, 0.6
LEAST_SCORE, LEAST_SECOND_SCORE = 0.35, 0.5
# A fault that is met by groups with this share of the added time may explain all of it: the others wait for them.
FULL_COVER = 0.5
# A second fault that could be an effect of the first must reach this share of the added time by itself.
OWN_COVER = 0.25
MOST_FAULTS, MOST_VICTIMS = 3, 8
FALLS_WHEN_BAD = ("link_up", "speed_gbps")
UNITS = {"link_up": "up", "speed_gbps": "Gb/s", "tx_bytes": "bytes/s", "rx_bytes": "bytes/s"}
HEADLINES = {
    "pfc_storm": "a pause storm from {}",
    "congestion": "congestion at {}",
    "ecmp_imbalance": "traffic hashed unevenly onto {}",
    "link_errors": "corrupt frames at {}",
    "link_degraded": "lost speed at {}",
    "link_down": "a dead link at {}",
}


@dataclass(frozen=True)
class Suspect:
    fault: Fault
    score: float
    # The groups whose traffic meets it.
    groups: frozenset[str]
    cabled: bool
    # Whether the job's traffic can cross the origin's own link.
    direct: bool = True


def suspects(
    faults: list[Fault], groups: list[Group], contrast: Contrast, topology: Fabric, limits: IncidentThresholds
) -> list[Suspect]:
    """Every fault that the job's traffic can meet, the likeliest first."""
    if not groups:
        return []
    footprints = {group.name: topology.footprint(group.workers) for group in groups}
    hosts = {host for group in groups for host, _ in group.workers}
    mapped = any(topology.ports_of(host) for host in hosts)
    found = []
    for fault in faults:
        cabled = mapped and topology.peer(fault.ports[0]) is not None
        if cabled:
            direct = _meeting(fault.ports, footprints, topology)
            met = direct | _meeting(fault.victims, footprints, topology)
            fit = max(_cover(direct, groups), THROUGH_VICTIMS * _cover(met, groups))
        else:
            met = direct = frozenset(footprints)
            fit = _fit_without_cabling(fault, hosts, mapped, contrast, topology, limits)
        if fit > 0:
            found.append(Suspect(fault, fault.strength * fit, met, cabled, bool(direct)))
    return sorted(found, key=lambda suspect: -round(suspect.score, 6))


def chosen(found: list[Suspect], groups: list[Group]) -> list[Suspect]:
    """The likeliest, and any other that is a fault in its own right."""
    picked = [suspect for suspect in found[:1] if suspect.score >= LEAST_SCORE]
    for suspect in found[1:] if picked else ():
        own = suspect.groups.difference(*(one.groups for one in picked))
        separate = suspect.fault.stands_alone or FULL_COVER * _cover(own, groups) >= OWN_COVER
        if suspect.score >= LEAST_SECOND_SCORE and suspect.cabled and suspect.direct and separate:
            picked.append(suspect)
    return picked[:MOST_FAULTS]


def _meeting(ports: list[Port], footprints: dict[str, Footprint], topology: Fabric) -> frozenset[str]:
    return frozenset(
        name for name, footprint in footprints.items() if any(topology.crosses(footprint, port) for port in ports)
    )


def _cover(names: frozenset[str], groups: list[Group]) -> float:
    """How well slowness of just these groups accounts for the job's: from 0 to 1."""
    added = {group.name: max(group.added_us, 0) for group in groups}
    total = sum(added.values())
    if not names or not total:
        return 0.0
    return min(sum(added[name] for name in sorted(names)) / total / FULL_COVER, 1)


def _fit_without_cabling(
    fault: Fault, hosts: set[str], mapped: bool, contrast: Contrast, topology: Fabric, limits: IncidentThresholds
) -> float:
    """A fault on one of the job's own hosts needs no cabling. One on a switch needs the job's NICs to have felt it."""
    device = fault.ports[0][0]
    if device in hosts:
        return THROUGH_VICTIMS
    if (hosts and topology.is_host(device)) or (mapped and topology.ports_of(device)):
        return 0.0
    signs = {"link_errors": ("retransmits",), "link_down": (), "link_degraded": ()}.get(
        fault.cause, ("cnp_rx", "paused")
    )
    nics = [shift for host in sorted(hosts) for shift in contrast.on(host)]
    readings = [nic[sign] for nic in nics for sign in signs if nic[sign].during is not None]
    if readings and not any(reading.surged(limits.surge_ratio / 2, 0) for reading in readings):
        return 0.0
    return WITHOUT_CABLING


def network_finding(suspect: Suspect, contrast: Contrast, topology: Fabric, idle: Idleness | None) -> Finding:
    fault = suspect.fault
    origin, peer = fault.ports[0], topology.peer(fault.ports[0])
    name = f"{port_name(fault.signal_port)} {fault.signal}"
    signal = signal_of(contrast.samples, fault.signal_port, fault.signal)
    series = series_of(signal, name, "network", UNITS.get(fault.signal, "1/s"))
    evidence = [Evidence(summary=fault.summary, series=[series] if signal.height else [])]
    evidence += _corroboration(fault, contrast, topology)
    victims = [port for port in fault.victims if port != peer]
    if victims:
        shown = listed([port_name(port) for port in victims])
        evidence.append(Evidence(summary=f"Its effects spread to {shown}: victims, not causes"))
    certain = suspect.cabled or topology.is_host(origin[0])
    culprits = [port_culprit(port, contrast, topology, "origin" if certain else "suspect") for port in fault.ports]
    if peer:
        culprits.append(port_culprit(peer, contrast, topology, "victim" if fault.cause == "pfc_storm" else "suspect"))
    culprits += [port_culprit(port, contrast, topology, "victim") for port in victims[:MOST_VICTIMS]]
    ends = [(port, far) for port in (origin, *victims[:MOST_VICTIMS]) if (far := topology.peer(port))]
    link = min(origin, peer or origin)
    return Finding(
        cause=fault.cause,
        key=f"{fault.cause} {origin[0] if len(fault.ports) > 1 else port_name(link)}",
        confidence=round(suspect.score, 2),
        headline=HEADLINES[fault.cause].format(port_name(origin)),
        culprits=culprits,
        path=[Hop(device=near[0], port=near[1], peer_device=far[0], peer_port=far[1]) for near, far in ends],
        evidence=evidence,
        trails=trails_of(series, source="port", port=fault.signal_port, column=fault.signal),
        correlation=correlate(signal, idle, name, inverted=fault.signal in FALLS_WHEN_BAD) if idle else None,
        reach=sorted({end[0] for port in (*fault.ports, *fault.victims) for end in (port, topology.peer(port)) if end}),
    )


def port_culprit(port: Port, contrast: Contrast, topology: Fabric, role: str) -> Culprit:
    peer = topology.peer(port)
    nic = next((end for end in (port, peer) if end and topology.is_host(end[0])), None)
    return Culprit.model_validate(
        {
            "device": port[0],
            "port": port[1],
            "peer_device": peer and peer[0],
            "peer_port": peer and peer[1],
            "queue": contrast.at(port).queue or (peer and contrast.at(peer).queue),
            "host": nic and nic[0],
            "gpu": nic and topology.gpu_of(nic),
            "role": role,
        }
    )


def _corroboration(fault: Fault, contrast: Contrast, topology: Fabric) -> list[Evidence]:
    notes = []
    for end in filter(None, (fault.ports[0], topology.peer(fault.ports[0]))):
        shift = contrast.at(end)
        light = shift["rx_power_dbm"]
        if light.gain < -2:
            notes.append(f"Light received at {port_name(end)} fell from {light.before:.1f} to {light.during:.1f} dBm")
        if shift["pfc_watchdog"].gain > 0:
            notes.append(f"The pause watchdog of {port_name(end)} tripped")
        if shift["drops"].gain > 1:
            notes.append(f"{port_name(end)} dropped {shift['drops'].during:,.0f} packets a second")
    return [Evidence(summary=note) for note in notes]
