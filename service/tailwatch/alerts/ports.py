"""Alerts for harmful events on ports and GPUs that no incident accounts for, one for all that began together."""

from collections import Counter
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, field
from datetime import datetime, timedelta

from tailwatch.alerts.model import Alert
from tailwatch.alerts.wording import abridged, alert_id
from tailwatch.options import AlertOptions
from tailwatch_pipelines.history import LATEST
from tailwatch_pipelines.incidents.results import Event, Incident
from tailwatch_pipelines.wording import listed

End = tuple[str, str | None]

# Healthy ports show these too, when they pass on the pauses of a fault further down.
SYMPTOMS = ("pause_storm", "pfc_watchdog")
KIND_TITLES = {"pfc_watchdog": "PFC watchdog", "gpu_xid": "XID error"}
HOST_CAUSES = ("straggler", "hang", "change", "unexplained")
PORT_RUNBOOK = "No slowdown is put down to it. Check the port, its peer and the cable before a job comes to need them."
GPU_RUNBOOK = "Look the XID up in NVIDIA's catalogue, and run `dcgmi diag` on the host before its next job."


@dataclass(frozen=True)
class Surroundings:
    """What is known around the events."""

    incidents: Sequence[Incident]
    peers: Mapping[End, End]
    hosts: Set[str]
    # The time of each device's latest sample.
    heard: Mapping[str, datetime]
    watermark: datetime
    now: datetime
    options: AlertOptions

    def link(self, event: Event) -> frozenset[End]:
        end = (event.device, event.port)
        return frozenset([end, self.peers.get(end, end)])


@dataclass
class _Group:
    known: Alert | None
    events: list[Event] = field(default_factory=list)


def port_alerts(events: Sequence[Event], known: Sequence[Alert], around: Surroundings) -> list[Alert]:
    """`events` must hold every member of `known`. An event that has paged someone stays in its alert."""
    paged: dict[str, _Group] = {}
    for alert in known:
        paged |= dict.fromkeys(alert.members if alert.live else (), _Group(alert))
    listed_in = {member: alert for alert in known if not alert.live for member in alert.members}
    window = timedelta(seconds=around.options.group_seconds)
    hold = timedelta(seconds=around.options.event_hold_seconds)
    groups: dict[int, _Group] = {}
    by_link: dict[frozenset[End], tuple[_Group, datetime]] = {}
    by_family: dict[str, tuple[_Group, datetime]] = {}
    for event in sorted(events, key=lambda event: (event.start, event.id)):
        group = paged.get(event.id)
        if not event.harmful or (group is None and any(_explains(i, event, around) for i in around.incidents)):
            continue
        link, family = around.link(event), "symptom" if _is_symptom(event) else event.kind
        nearby = (by_link.get(link), by_family.get(family))
        group = group or next((near[0] for near in nearby if near and event.start <= near[1]), _Group(None))
        group.events.append(event)
        groups[id(group)] = group
        until = event.end + hold if event.end else LATEST
        by_link[link] = group, max(until, by_link[link][1]) if link in by_link else until
        # Counted from the first event, or a large fabric's unrelated faults would chain into one alert.
        if event.start <= group.events[0].start + window:
            by_family[family] = group, group.events[0].start + window
    return [_alert(id, group, around) for id, group in _identified(list(groups.values()), listed_in).items()]


def _identified(groups: Sequence[_Group], listed_in: Mapping[str, Alert]) -> dict[str, _Group]:
    named = {group.known.id: group for group in groups if group.known}
    for group in (group for group in groups if not group.known):
        earlier = [listed_in[event.id].id for event in group.events if event.id in listed_in]
        first = group.events[0].id
        names = [*earlier, alert_id("port", first), alert_id("port", first, len(named))]
        named[next(name for name in names if name not in named)] = group
    return named


def _is_symptom(event: Event) -> bool:
    return event.kind in SYMPTOMS


def _explains(incident: Incident, event: Event, around: Surroundings) -> bool:
    slack = timedelta(seconds=around.options.group_seconds)
    if incident.start > (event.end or LATEST) + slack or event.start > (incident.end or LATEST) + slack:
        return False
    # A link that is still dead when its job has moved on needs an alert of its own.
    hold = timedelta(seconds=around.options.event_hold_seconds)
    if incident.end and (event.end or around.heard.get(event.device, around.watermark)) > incident.end + hold:
        return False
    if _is_symptom(event) and event.device in around.hosts:
        # A host forwards nothing, so its pauses are a fault of its own.
        origins = [one for one in incident.culprits if one.role == "origin"]
        blamed = origins or [one for one in incident.culprits if one.role == "suspect"]
        return any(event.device in (one.device, one.peer_device) for one in blamed)
    link = around.link(event)
    devices = {device for device, _ in link}
    together = abs(event.start - incident.start) <= slack
    for culprit in incident.culprits:
        if link & {(culprit.device, culprit.port), (culprit.peer_device, culprit.peer_port)}:
            return True
        if culprit.device in devices and (together or culprit.port is None):
            return True
    return _is_symptom(event) and incident.cause not in HOST_CAUSES and event.start >= incident.start - slack


def _alert(id: str, group: _Group, around: Surroundings) -> Alert:
    events = group.events
    names = list(dict.fromkeys(_name(event) for event in events))
    kind = Counter(event.kind for event in events).most_common(1)[0][0]
    last_seen = max(event.end or min(around.heard.get(event.device, LATEST), around.watermark) for event in events)
    alert = Alert(
        id=id,
        kind="port",
        state="firing",
        start=events[0].start,
        title=f"{KIND_TITLES.get(kind) or kind.replace('_', ' ').capitalize()} on {listed(names, 2, ranked=True)}",
        summary=events[0].summary if len(events) == 1 else f"{len(events):,} events. The first: {events[0].summary}",
        cause=kind,
        evidence=abridged([event.summary for event in events]) if len(events) > 1 else [],
        runbook=PORT_RUNBOOK if events[0].port else GPU_RUNBOOK,
        places=[list(ends) for ends in sorted({tuple(sorted({d for d, _ in around.link(e)})) for e in events})],
        members=[event.id for event in events],
        last_seen=last_seen,
    )
    if any(event.end is None for event in events):
        return alert
    # Holding old data's alerts would leave them firing for good, as no later data comes.
    current = group.known or (around.now - last_seen).total_seconds() <= around.options.fresh_seconds
    held = current and (around.watermark - last_seen).total_seconds() < around.options.event_hold_seconds
    return alert if held else alert.resolved(last_seen, "Its events have ended.")


def _name(event: Event) -> str:
    return " ".join(filter(None, [event.device, event.port, None if event.gpu is None else f"GPU {event.gpu}"]))
