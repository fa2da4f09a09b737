"""Keeps incidents up to date. Each step redoes only what the new rows can have changed."""

from datetime import timedelta

from tailwatch.monitor import pace
from tailwatch.monitor.casebook import CASES, Casebook, Revision
from tailwatch.monitor.pieces import INSTANT, overlap
from tailwatch.monitor.recabling import recabling
from tailwatch.monitor.tick import Tick
from tailwatch_pipelines.history import Span, merge_spans
from tailwatch_pipelines.incidents.assembly import assemble
from tailwatch_pipelines.incidents.cases import Case
from tailwatch_pipelines.incidents.episodes import moment
from tailwatch_pipelines.incidents.reporting import Roster, name_clusters, report
from tailwatch_pipelines.incidents.results import Incident
from tailwatch_pipelines.incidents.scene import Scene

INCIDENTS, ROSTERS = "incidents", "incident_rosters"


def update(tick: Tick) -> None:
    scene = Scene(tick.history, tick.watermark, tick.settings.incidents, tick.executor)
    with recabling(tick, INCIDENTS) as recabled:
        replaced = pace.replaced_spans(tick)
        repaced = pace.summarise(tick, replaced)
        casebook = Casebook(tick, scene, [*recabled, *replaced, *repaced])
        for stretch in pace.follow(tick, repaced):
            casebook.note(stretch)
        revisions = casebook.revisions()
        _reassemble(tick, revisions)
        casebook.save(revisions)
        pace.finish(tick)


def _reassemble(tick: Tick, revisions: list[Revision]) -> None:
    limits, results = tick.settings.incidents, tick.store.results
    reach = timedelta(seconds=max(limits.same_incident_seconds, limits.evidence_seconds))
    spans = merge_spans(span.widened(reach, reach) for old, new in revisions for span in _disturbed(old, new))
    if not spans:
        return
    cases, rosters = _Neighbourhood(tick, revisions, reach).around(spans)
    clusters = assemble(cases, limits)
    ids = name_clusters(clusters, rosters, lambda id: results.get(ROSTERS, Roster, id) is not None)
    reports: list[tuple[Incident, Roster]] = [report(cluster, id) for cluster, id in zip(clusters, ids, strict=True)]
    withdrawn = {roster.id for roster in rosters}.difference(ids)
    # A roster is written first and deleted last, so that no incident is ever without one.
    results.put(ROSTERS, [roster for _, roster in reports])
    results.put(INCIDENTS, [incident for incident, _ in reports])
    results.delete(INCIDENTS, withdrawn)
    results.delete(ROSTERS, withdrawn)


def _disturbed(old: Case | None, new: Case | None) -> list[Span]:
    """Where a revision can change an incident. A case that only went on disturbs its two ends, however long it is."""
    versions = [case for case in (old, new) if case and case.can_be_reported]
    if not versions:
        return []
    start, seen = versions[0].start, [moment(case.episode.last_seen) for case in versions]
    if old and new and old.diagnosis == new.diagnosis:
        return [Span(start, start + INSTANT), Span(min(seen), max(seen) + INSTANT)]
    return [Span(start, max(seen) + INSTANT)]


class _Neighbourhood:
    """The cases that must be assembled together: those in some spans, and every case that they are bound up with."""

    def __init__(self, tick: Tick, revisions: list[Revision], reach: timedelta) -> None:
        self._results, self._reach = tick.store.results, reach
        self._revised = {case.id: new for old, new in revisions if (case := old or new)}
        self._cases: dict[str, Case] = {}
        self._rosters: dict[str, Roster] = {}
        self._unvisited: list[Case] = []

    def around(self, spans: list[Span]) -> tuple[list[Case], list[Roster]]:
        for case in filter(None, self._revised.values()):
            self._add(case.id, case)
        for span in spans:
            for case in self._results.overlapping(CASES, Case, span):
                self._add(case.id, case)
            for roster in self._results.overlapping(ROSTERS, Roster, span):
                self._add_roster(roster)
        while self._unvisited:
            case = self._unvisited.pop()
            onset = Span(case.start, case.start).widened(self._reach, self._reach)
            if not any(span.start <= onset.start and onset.end <= span.end for span in spans):
                self._visit(case, onset)
        return list(self._cases.values()), sorted(self._rosters.values(), key=lambda roster: roster.id)

    def _visit(self, case: Case, onset: Span) -> None:
        for other in self._results.overlapping(CASES, Case, onset):
            began_near = overlap(onset, [Span(other.start, other.start + INSTANT)])
            if other.episode.job == case.episode.job and (began_near or other.id == case.episode.parent):
                self._add(other.id, other)
        for roster in self._results.overlapping(ROSTERS, Roster, onset):
            if case.id in roster.cases:
                self._add_roster(roster)

    def _add_roster(self, roster: Roster) -> None:
        self._rosters[roster.id] = roster
        for id in roster.cases:
            if id not in self._cases:
                self._add(id, None if id in self._revised else self._results.get(CASES, Case, id))

    def _add(self, id: str, stored: Case | None) -> None:
        case = self._revised.get(id, stored)
        if case and case.can_be_reported and id not in self._cases:
            self._cases[id] = case
            self._unvisited.append(case)
