"""One alert for many things that begin together, such as audit findings and silent sources."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from itertools import count
from typing import get_args

from tailwatch.alerts.model import Alert
from tailwatch.alerts.wording import abridged, alert_id
from tailwatch.options import Kind
from tailwatch_pipelines.reports.results import Check, Finding
from tailwatch_pipelines.wording import listed

CHECK_TITLES = {
    "rail": "Wrong rail or plane",
    "speed": "Link below its speed",
    "mtu": "MTU mismatch",
    "pfc": "PFC mismatch",
    "drift": "Drifted setting",
    "cabling": "Cabling fault",
    "oversubscription": "Oversubscription",
}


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
class Grouping:
    """One sort of grouped alert."""

    kind: Kind
    causes: Sequence[str]
    title: Callable[[Sequence[Member]], str]
    resolution: str


def regrouped(
    grouping: Grouping,
    members: Iterable[Member],
    firing: Sequence[Alert],
    *,
    now: datetime,
    window: timedelta,
    exists: Callable[[str], bool],
) -> list[Alert]:
    """The firing alerts revised, and new ones. A member stays in its alert; one that comes later than `window`
    after an alert's start gets a new alert, so that it is not hidden by an acknowledgement of the others."""
    known = {alert.id: alert for alert in firing if alert.kind == grouping.kind and alert.cause in grouping.causes}
    homes = {member: alert.id for alert in known.values() for member in alert.members}
    starts = {alert.id: (alert.cause, alert.start) for alert in known.values()}
    groups: dict[str, list[Member]] = {id: [] for id in known}
    for member in sorted(members, key=lambda member: (member.start, member.name, member.id)):
        near = (
            id for id, (cause, start) in starts.items() if cause == member.cause and abs(member.start - start) <= window
        )
        home = homes.get(member.id) or next(near, None)
        if home is None:
            ids = (alert_id(grouping.kind, member.id, time) for time in count())
            home = next(id for id in ids if id not in groups and not exists(id))
            starts[home], groups[home] = (member.cause, member.start), []
        groups[home].append(member)
    return [
        _alert(grouping, id, starts[id][1], group) if group else known[id].resolved(now, grouping.resolution)
        for id, group in groups.items()
    ]


def _alert(grouping: Grouping, id: str, start: datetime, members: Sequence[Member]) -> Alert:
    first = members[0]
    places = sorted({place for member in members for place in member.places})
    return Alert(
        id=id,
        kind=grouping.kind,
        state="firing",
        start=start,
        title=grouping.title(members),
        summary=first.line if len(members) == 1 else f"The first of {len(members):,}: {first.line}",
        cause=first.cause,
        evidence=abridged([member.line for member in members]) if len(members) > 1 else [],
        runbook=first.fix,
        places=[list(place) for place in places],
        members=[member.id for member in members],
    )


def finding_member(finding: Finding, found: datetime) -> Member:
    link = tuple(filter(None, [finding.device, finding.peer_device]))
    return Member(
        id=finding.id,
        cause=finding.check,
        start=found,
        name=" ".join(filter(None, [finding.device, finding.port])),
        line=finding.message,
        places=tuple((device,) for device in finding.devices) or (link,),
        fix=finding.fix,
    )


def _findings_title(members: Sequence[Member]) -> str:
    cause = members[0].cause
    return f"{CHECK_TITLES.get(cause, cause)} at {listed((member.name for member in members), 2)}"


FINDINGS = Grouping("audit", get_args(Check), _findings_title, "The audit no longer finds it.")
