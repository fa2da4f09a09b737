"""Keeps the list of changes, and a verdict on each change and each lasting shift."""

from datetime import datetime, timedelta

from tailwatch.monitor.pieces import overlap
from tailwatch.monitor.tick import Tick
from tailwatch.monitor.verdicts import shifts, summaries
from tailwatch.monitor.verdicts.evidence import Evidence
from tailwatch.monitor.verdicts.plans import NEARBY, WATCHES, Watch
from tailwatch.monitor.verdicts.watches import REGRESSIONS, News, follow
from tailwatch_pipelines.history import ALWAYS, LATEST, Span
from tailwatch_pipelines.incidents.results import Incident
from tailwatch_pipelines.regressions.changes import find_changes
from tailwatch_pipelines.regressions.results import Change
from tailwatch_pipelines.regressions.windows import INCIDENT_SLACK

CHANGES = "changes"
INCIDENTS_SEEN = "regressions/incidents_seen"
# New data can move the start or the cause of an incident that began this much earlier.
INCIDENTS_REACH = timedelta(hours=1)


def update(tick: Tick) -> None:
    sampled = summaries.refresh(tick)
    if "changes" in tick.changed or "settings" in tick.changed:
        _list_changes(tick)
    shifts.search(tick, sampled)
    evidence = Evidence(tick.store, tick.history, tick.settings.regressions)
    news = News(sampled, tick.changed.get("ports", []), tick.watermark if tick.store.watermark() else None)
    faults = _revised_incidents(tick)
    for watch in _stirred(tick, [*sampled, *faults]):
        follow(watch, evidence, news)
    if faults:
        tick.store.state.put(INCIDENTS_SEEN, tick.now.isoformat().encode())


def _revised_incidents(tick: Tick) -> list[Span]:
    """Incidents take their own turns, and can come later than the samples from which a final verdict was drawn."""
    seen = tick.store.state.get(INCIDENTS_SEEN)
    since = datetime.fromisoformat(seen.decode()) if seen else ALWAYS.start
    revised = tick.store.results.written_since("incidents", Incident, since)
    return [Span(one.start, one.end or LATEST).widened(INCIDENT_SLACK, INCIDENT_SLACK) for one in revised]


def _list_changes(tick: Tick) -> None:
    results = tick.store.results
    # Read before the records, so that a change posted in between is not taken for a stale one.
    listed = {change.id for change in results.overlapping(CHANGES, Change)}
    changes = find_changes(tick.history.read("changes"), tick.history.read("settings"), tick.settings.regressions)
    results.put(CHANGES, changes.listed)
    results.delete(CHANGES, listed - {change.id for change in changes.listed})
    watched = {watch.id: watch.change for watch in results.overlapping(WATCHES, Watch) if watch.announced}
    stale = watched.keys() - {change.id for change in changes.rollouts}
    results.delete(REGRESSIONS, stale)
    results.delete(WATCHES, stale)
    fresh = [change for change in changes.rollouts if watched.get(change.id) != change]
    results.put(WATCHES, [Watch(id=change.id, start=change.time, change=change) for change in fresh])


def _stirred(tick: Tick, revised: list[Span]) -> list[Watch]:
    """The watches that are still open, and the final ones whose data time got news."""
    spans = list(revised)
    for record, minutes in tick.changed.items():
        margin = NEARBY if record in ("changes", "settings") else INCIDENTS_REACH
        # Cabling and placement hold from their time on.
        lasting = record in ("links", "placements", "settings")
        spans += [Span(span.start - margin, LATEST if lasting else span.end + margin) for span in minutes]
    since = Span(min((span.start for span in spans), default=ALWAYS.end - NEARBY), LATEST)
    return [
        watch
        for watch in tick.store.results.overlapping(WATCHES, Watch, since)
        if watch.end is None or overlap(Span(watch.start, watch.end), spans)
    ]
