"""Filtering, sorting and paging the lists of incidents, events, verdicts, alerts, silences and jobs, in one way."""

import heapq
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from datetime import datetime
from typing import Literal, NamedTuple

from tailwatch.alerts.ledger import ALERTS, SILENCES
from tailwatch.alerts.model import Alert, Silence
from tailwatch.monitor.events import EVENTS
from tailwatch.monitor.incidents import INCIDENTS
from tailwatch.monitor.verdicts.plans import REGRESSIONS
from tailwatch.store.cursors import cursor_after, position_of
from tailwatch.store.digests import Digests
from tailwatch_pipelines.errors import InputError
from tailwatch_pipelines.fabric.scopes import Names
from tailwatch_pipelines.history import LATEST, Span
from tailwatch_pipelines.incidents.losses import intervals_of
from tailwatch_pipelines.incidents.results import Event, Incident
from tailwatch_pipelines.regressions.results import Regression

Sort = Literal["newest", "oldest", "urgent", "cost"]
UNANNOUNCED = "unannounced"
# Letter case does not matter in these.
_CASELESS = ("device", "port", "end", "cause")
_BULKY = ("evidence", "path", "ruled_out", "not_checked")


class Entry(NamedTuple):
    """What a list needs to know of an item to find its place."""

    id: str
    start: datetime
    until: datetime
    # The filters that it passes, as `facets` writes them.
    facets: tuple[str, ...]
    urgency: int
    cost: float = 0


_RANKS: Mapping[Sort, Callable[[Entry], float]] = {
    "newest": lambda entry: 0,
    "oldest": lambda entry: -entry.start.timestamp(),
    "urgent": lambda entry: entry.urgency,
    "cost": lambda entry: entry.cost,
}


def facets(**fields: str | Iterable[str | None] | None) -> tuple[str, ...]:
    """Each field has one value, several or none."""
    found = {
        sys.intern(f"{name}={value.casefold() if name in _CASELESS else value}")
        for name, values in fields.items()
        for value in ([values] if isinstance(values, str) else values or ())
        if value
    }
    return tuple(found)


def at_place(device: str | None, port: str | None) -> tuple[str, ...]:
    """The filter for a device, a port's name, or that port of that device."""
    return facets(end=f"{device} {port}") if device and port else facets(device=device, port=port)


def matching(entries: Iterable[Entry], span: Span, wanted: Iterable[str]) -> list[Entry]:
    needed = set(wanted)
    return [one for one in entries if one.start < span.end and one.until >= span.start and needed.issubset(one.facets)]


def page_of(entries: Iterable[Entry], sort: Sort, cursor: str | None, limit: int) -> tuple[list[str], str | None]:
    """The ids of a page, and the cursor of the next. Entries that rank alike come newest first."""
    rank = _RANKS[sort]
    places: Iterable[tuple[float, datetime, str]] = ((float(rank(one)), one.start, one.id) for one in entries)
    if cursor:
        last = _place_of(cursor, sort)
        places = (place for place in places if place < last)
    found = heapq.nlargest(limit + 1, places)
    ids = [id for _, _, id in found[:limit]]
    if len(found) <= limit:
        return ids, None
    value, start, id = found[limit - 1]
    return ids, cursor_after(start, id if sort == "newest" else f"{sort} {value!r} {id}")


def _place_of(cursor: str, sort: Sort) -> tuple[float, datetime, str]:
    start, tiebreak = position_of(cursor)
    if sort == "newest":
        return 0, start, tiebreak
    try:
        value, id = tiebreak.removeprefix(f"{sort} ").split(" ", 1)
        return float(value), start, id
    except ValueError:
        raise InputError("`cursor` must be the `next` of a page with the same `sort`") from None


class IncidentDigest(NamedTuple):
    entry: Entry
    # Without its evidence, and with only the first origin among its culprits.
    incident: Incident


def _incident(incident: Incident) -> IncidentDigest:
    culprits = incident.culprits
    ends = [end for one in culprits for end in ((one.device, one.port), (one.peer_device, one.peer_port)) if end[1]]
    passes = facets(
        job=incident.jobs,
        cause=incident.cause,
        state="ended" if incident.end else "open",
        device=(name for one in culprits for name in (one.device, one.host)),
        port=(port for _, port in ends),
        end=(f"{device} {port}" for device, port in ends),
    )
    until, cost = incident.end or LATEST, incident.lost_gpu_seconds
    entry = Entry(incident.id, incident.start, until, passes, incident.end is None, cost)
    origins = [one for one in culprits if one.role == "origin"][:1]
    bare = {"culprits": origins, "intervals": intervals_of(incident)} | {name: [] for name in _BULKY}
    return IncidentDigest(entry, incident.model_copy(update=bare))


def _event(event: Event) -> Entry:
    passes = facets(
        cause=event.kind,
        state=("ended" if event.end else "open", "harmful" if event.harmful else "harmless"),
        device=event.device,
        port=event.port,
        end=event.port and f"{event.device} {event.port}",
    )
    return Entry(event.id, event.start, event.end or LATEST, passes, 2 * (event.end is None) + event.harmful)


def _alert(alert: Alert) -> Entry:
    is_unhandled = alert.firing and alert.live and not (alert.acknowledged or alert.silenced_by)
    passes = facets(
        job=alert.jobs,
        cause=alert.cause,
        state=alert.state,
        kind=alert.kind,
        incident=alert.incident_id,
        device=(name for place in alert.places for name in place),
    )
    urgency = alert.firing * (1 + (alert.severity == "critical") + 2 * is_unhandled)
    return Entry(alert.id, alert.start, alert.end or LATEST, passes, urgency, alert.lost_gpu_seconds or 0)


class VerdictDigest(NamedTuple):
    entry: Entry
    scope: str


def _verdict(verdict: Regression) -> VerdictDigest:
    change = verdict.change
    passes = facets(
        job=verdict.jobs,
        cause=change.kind if change else UNANNOUNCED,
        state=verdict.verdict,
        version=[change.to, change.from_, *(change.from_ or "").split(", ")] if change else None,
    )
    urgency = {"regression": 2, "inconclusive": 1}.get(verdict.verdict, 0)
    return VerdictDigest(Entry(verdict.id, verdict.time, verdict.time, passes, urgency), change.scope if change else "")


def reaching(verdicts: Iterable[VerdictDigest], device: str | None) -> Iterator[Entry]:
    """Those on a change whose scope holds the device, or else all."""
    names = Names([device or ""])
    return (one.entry for one in verdicts if not device or (one.scope and names.in_scope(one.scope)))


def silence_entries(
    silences: Iterable[Silence], alerts: Iterable[Entry], now: datetime, job: str | None, device: str | None
) -> Iterator[Entry]:
    """A silence passes the filters that its alert does. Globs are tried on the job and device that are asked for."""
    inherited = {alert.id: alert.facets for alert in alerts}
    jobs, devices = Names((), [job or ""]), Names([device or ""])
    for one in silences:
        state = one.state_at(now)
        passes = facets(
            state=state,
            cause=one.kinds,
            job=job and jobs.in_scope(*one.jobs),
            device=device and devices.in_scope(*one.devices),
        )
        passes += tuple(facet for facet in inherited.get(one.alert_id or "", ()) if not facet.startswith("state="))
        yield Entry(one.id, one.start, one.end, passes, {"in_force": 2, "planned": 1}.get(state, 0))


INCIDENT_DIGESTS = Digests(INCIDENTS, Incident, _incident)
EVENT_DIGESTS = Digests(EVENTS, Event, _event)
ALERT_DIGESTS = Digests(ALERTS, Alert, _alert)
SILENCE_DIGESTS = Digests(SILENCES, Silence, lambda silence: silence)
VERDICT_DIGESTS = Digests(REGRESSIONS, Regression, _verdict)
