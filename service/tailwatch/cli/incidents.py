"""Incidents and events for a terminal."""

from collections import Counter
from collections.abc import Sequence
from datetime import datetime

from tailwatch.cli.output import print_table, say
from tailwatch_pipelines.incidents.results import Culprit, Event, Incident
from tailwatch_pipelines.incidents.runbooks import RUNBOOKS

EVENTS_SHOWN = 10


def print_incident(incident: Incident) -> None:
    say(f"{incident.cause}: {incident.summary}" if incident.summary else incident.cause, "bold red")
    hours = incident.lost_gpu_seconds / 3600
    lines = [
        ("id", incident.id),
        ("when", _period(incident.start, incident.end)),
        ("jobs", ", ".join(incident.jobs)),
        ("cost", f"{incident.lost_gpu_seconds:,.0f} GPU-seconds ({hours:,.2f} GPU-hours)"),
        ("confidence", f"{incident.confidence:.0%}"),
        *((culprit.role, _place(culprit)) for culprit in incident.culprits),
        *(("evidence", evidence.summary) for evidence in incident.evidence),
        *(("ruled out", text) for text in incident.ruled_out),
        *(("not checked", text) for text in incident.not_checked),
        *(("next", text) for text in RUNBOOKS[incident.cause].check),
    ]
    previous = None
    for label, text in lines:
        say(f"  {label if label != previous else '':<12}{text}")
        previous = label
    say()


def print_events(events: Sequence[Event]) -> None:
    """A storm makes hundreds, so only the gravest are listed."""
    kinds = Counter(event.kind for event in events).most_common()
    say(f"Events on ports and GPUs: {', '.join(f'{count} {kind}' for kind, count in kinds)}", "bold")
    gravest = sorted(events, key=lambda event: (not event.harmful, event.start))[:EVENTS_SHOWN]
    print_table(("when", "kind", "what"), ((_period(e.start, e.end), e.kind, e.summary) for e in gravest))
    if len(events) > EVENTS_SHOWN:
        say(f"... and {len(events) - EVENTS_SHOWN} more, which --json lists")


def _period(start: datetime, end: datetime | None) -> str:
    if end is None:
        return f"since {start:%Y-%m-%d %H:%M:%S} UTC"
    return f"{start:%Y-%m-%d %H:%M:%S} to {end:{'' if end.date() == start.date() else '%Y-%m-%d '}%H:%M:%S} UTC"


def _place(culprit: Culprit) -> str:
    ends = [(culprit.device, culprit.port), (culprit.peer_device, culprit.peer_port)]
    link = " <-> ".join(" ".join(filter(None, end)) for end in ends if any(end))
    details = {"priority": culprit.queue, "GPU": culprit.gpu, "rank": culprit.rank}
    return ", ".join(filter(None, [link, *(f"{name} {value}" for name, value in details.items() if value is not None)]))
