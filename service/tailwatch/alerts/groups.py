"""Alerts for conditions that come in crowds, such as audit findings and silent sources."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from itertools import count

from tailwatch.alerts.model import Alert
from tailwatch.alerts.wording import abridged, alert_id
from tailwatch.options import Kind


@dataclass(frozen=True)
class Member:
    id: str
    # Only members with the same cause share an alert.
    cause: str
    start: datetime
    name: str
    line: str
    places: tuple[tuple[str, ...], ...] = ()
    fix: str | None = None


@dataclass(frozen=True)
class Crowd:
    """One sort of grouped alert."""

    kind: Kind
    causes: Sequence[str]
    title: Callable[[Sequence[Member]], str]
    resolution: str


def regrouped(
    crowd: Crowd,
    members: Iterable[Member],
    firing: Sequence[Alert],
    *,
    now: datetime,
    window: timedelta,
    exists: Callable[[str], bool],
) -> list[Alert]:
    """The firing alerts revised, and new ones. A member stays in its alert; one that comes later than `window`
    after an alert's start gets a new alert, so that it is not hidden by an acknowledgement of the others."""
    known = {alert.id: alert for alert in firing if alert.kind == crowd.kind and alert.cause in crowd.causes}
    homes = {member: alert.id for alert in known.values() for member in alert.members}
    starts = {alert.id: (alert.cause, alert.start) for alert in known.values()}
    groups: dict[str, list[Member]] = {id: [] for id in known}
    for member in sorted(members, key=lambda member: (member.start, member.name, member.id)):
        near = (
            id for id, (cause, start) in starts.items() if cause == member.cause and abs(member.start - start) <= window
        )
        home = homes.get(member.id) or next(near, None)
        if home is None:
            ids = (alert_id(crowd.kind, member.id, time) for time in count())
            home = next(id for id in ids if id not in groups and not exists(id))
            starts[home], groups[home] = (member.cause, member.start), []
        groups[home].append(member)
    return [
        _alert(crowd, id, starts[id][1], group) if group else known[id].resolved(now, crowd.resolution)
        for id, group in groups.items()
    ]


def _alert(crowd: Crowd, id: str, start: datetime, members: Sequence[Member]) -> Alert:
    first = members[0]
    places = sorted({place for member in members for place in member.places})
    return Alert(
        id=id,
        kind=crowd.kind,
        state="firing",
        start=start,
        title=crowd.title(members),
        summary=first.line if len(members) == 1 else f"The first of {len(members):,}: {first.line}",
        cause=first.cause,
        evidence=abridged([member.line for member in members]) if len(members) > 1 else [],
        runbook=first.fix,
        places=[list(place) for place in places],
        members=[member.id for member in members],
    )
