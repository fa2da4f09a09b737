"""Keeps the list of changes, and a verdict on each change and each lasting shift."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime, timedelta

import polars as pl

from tailwatch.monitor.tick import Tick
from tailwatch.monitor.verdicts import shifts, summaries
from tailwatch.monitor.verdicts.evidence import Evidence, rate_spans
from tailwatch.monitor.verdicts.plans import NEARBY, REGRESSIONS, WATCHES, Plan, Watch
from tailwatch.store.journal import LIVE_MINUTES
from tailwatch.store.store import Store
from tailwatch_pipelines.history import ALWAYS, EARLIEST, LATEST, MINUTE, Span, floor_to, merge_spans
from tailwatch_pipelines.incidents.results import Incident
from tailwatch_pipelines.records import SAMPLE_RECORDS, RecordName
from tailwatch_pipelines.regressions.changes import find_changes
from tailwatch_pipelines.regressions.results import Change, Outcome, Period, Regression, Rollback, Verdict
from tailwatch_pipelines.regressions.windows import INCIDENT_SLACK, LOOKS
from tailwatch_pipelines.regressions.wording import PRECEDENCE
from tailwatch_pipelines.seen import Seen
from tailwatch_pipelines.wording import counted, stable_id

CHANGES = "changes"
INCIDENTS_SEEN = "regressions/incidents_seen"
# New data can move the start or the cause of an incident that began this much earlier.
INCIDENTS_REACH = timedelta(hours=1)
# For each of these records, the state under HELD names the unfinished minute in which its rows wait.
HELD = "regressions/held/"
STREAMED: tuple[RecordName, ...] = (*SAMPLE_RECORDS, "placements")
# A shift that nobody announced is listed only with one of these.
MOVED: tuple[Outcome, ...] = ("regression", "improvement")


def update(tick: Tick) -> None:
    tick, held = _finished_minutes(tick)
    if tick.changed:
        _judge(tick)
    for key, minute in held.items():
        if minute:
            tick.store.state.put(key, minute)
        else:
            tick.store.state.delete(key)


def as_of_now(result: Regression, store: Store) -> Regression:
    """While older durations that bear on a change wait for their turn, only a regression stands, and nothing is final.

    The newest minutes of a live stream always wait, and hold nothing back.
    """
    watch, watermark = store.results.get(WATCHES, Watch, result.id), store.watermark()
    if not (watch and watermark and result.change):
        return result
    bearing = Span(watch.start, watch.end or max(result.time, floor_to(watermark, MINUTE) - LIVE_MINUTES * MINUTE))
    place = store.journal.place("regressions")
    unread = merge_spans(span for record in summaries.DURATIONS for span in store.journal.unread(place, record))
    minutes = sum((part.end - part.start) // MINUTE for span in unread if (part := span.within(bearing)))
    if not minutes:
        return result
    said = f"The analysis has not caught up: it has yet to read {counted(minutes, 'minute')} of data around the change."
    if result.verdict == "regression":
        return result.model_copy(update={"final": False, "notes": [*result.notes, said]})
    expected = (bearing.end - bearing.start) // MINUTE
    seen = [*result.seen, Seen(what="minutes", seen=expected - minutes, expected=expected)]
    return result.model_copy(
        update={"verdict": "inconclusive", "final": False, "summary": said, "notes": [], "seen": seen, "rollback": None}
    )


def _finished_minutes(tick: Tick) -> tuple[Tick, dict[str, bytes | None]]:
    """Live data is judged once a minute, not at every tick. Also gives the state to store once that has succeeded.

    The newest minute is held back until the data moves on, or until a minute of wall-clock time says that it will not.
    """
    is_live = abs(tick.now - tick.watermark) < MINUTE
    end = floor_to(tick.watermark, MINUTE) if is_live else LATEST
    changed, stored, held = dict(tick.changed), tick.store.state.under(HELD), {}
    for record in STREAMED:
        spans, old = changed.pop(record, []), stored.get(HELD + record)
        if old:
            minute = datetime.fromisoformat(old.decode())
            spans = merge_spans([*spans, Span(minute, minute + MINUTE)])
        if due := [part for span in spans if (part := span.within(Span(EARLIEST, end)))]:
            changed[record] = due
        if (new := end.isoformat().encode() if spans and spans[-1].end > end else None) != old:
            held[HELD + record] = new
    return replace(tick, changed=changed), held


def _judge(tick: Tick) -> None:
    sampled = summaries.refresh(tick)
    if "changes" in tick.changed or "settings" in tick.changed:
        _list_changes(tick)
    shifts.search(tick, sampled)
    evidence = Evidence(tick.store, tick.history, tick.settings.regressions)
    faults = _revised_incidents(tick)
    for watch in _affected(tick, [*sampled, *faults]):
        _follow(tick, watch, evidence, sampled)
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


def _affected(tick: Tick, revised: list[Span]) -> list[Watch]:
    """The watches that are still open, and the final ones in whose data time something arrived or was revised."""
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
        if watch.end is None or Span(watch.start, watch.end).overlaps(*spans)
    ]


def _follow(tick: Tick, watch: Watch, evidence: Evidence, sampled: Sequence[Span]) -> None:
    """The samples are only read if the verdict can have changed."""
    plan, results = Plan(watch.change, watch.announced, evidence), tick.store.results
    if plan.explained_by_a_fault:
        results.delete(REGRESSIONS, [watch.id])
        update = {"start": watch.change.time, "end": watch.change.last_switch_over + MINUTE, "basis": ""}
        results.put(WATCHES, [watch.model_copy(update=update)])
        return
    final = tick.store.watermark() is not None and tick.watermark >= plan.depends_on.end
    read = [span for selection in (plan.selection, plan.original) if selection and (span := selection.hull())]
    basis = _basis(plan, read, final)
    if (
        basis != watch.basis
        or any(span.overlaps(*sampled) for span in read)
        or any(span.overlaps(*tick.changed.get("ports", [])) for span in rate_spans(plan.selection))
    ):
        result = _result(plan, final)
        if watch.announced or result.verdict in MOVED:
            results.put(REGRESSIONS, [result])
        else:
            results.delete(REGRESSIONS, [watch.id])
    update = {"start": plan.depends_on.start, "end": plan.depends_on.end if final else None, "basis": basis}
    results.put(WATCHES, [watch.model_copy(update=update)])


def _basis(plan: Plan, read: Sequence[Span], final: bool) -> str:
    # Rows are only ever added, so their count tells whether they changed.
    settings = plan.evidence.settings.filter(pl.col("time") < (read[0].end if read else plan.change.time)).height
    sources = (
        plan.selection,
        plan.original,
        sorted(plan.handover.earlier_runs),
        [side.height for side in plan.runs],
        settings,
        plan.failed,
        plan.silent,
    )
    return stable_id("basis", plan.change, sources, plan.notes, plan.nearby, final, plan.evidence.thresholds)


def _result(plan: Plan, final: bool) -> Regression:
    change, selection, evidence = plan.change, plan.selection, plan.evidence
    changed = {change.kind: change.to or "changed"} if plan.announced else None
    wanted = PRECEDENCE if plan.announced else MOVED
    verdict = evidence.weigh(
        selection,
        plan.fleet,
        plan.runs,
        looks=LOOKS,
        notes=plan.notes,
        changed=changed,
        wanted=wanted,
        failed=plan.failed,
        silent=plan.silent,
    )
    rollback = None
    if plan.original and change.rollback_of:
        no_runs = plan.runs[0].clear(), plan.runs[1].clear()
        against = evidence.weigh(
            plan.original,
            plan.fleet,
            no_runs,
            looks=LOOKS,
            wanted=["regression"],
            failed=plan.failed,
            silent=plan.silent,
        )
        rollback = _rollback(change.rollback_of, against)
        # A rollback that leaves jobs slower than they were at first has failed, however much it helped.
        if rollback.restored is False:
            verdict, selection = against, plan.original
        verdict.summary = f"{verdict.summary} {rollback.summary}"
    if not plan.announced:
        verdict.summary = f"A lasting shift that no recorded change explains. {verdict.summary}"
    return Regression(
        **dict(verdict),
        id=change.id,
        time=change.time,
        change=change if plan.announced else None,
        final=final,
        jobs=sorted({job for group in verdict.groups if group.role == "changed" for job in group.jobs}),
        before=_period(selection.span("before")),
        after=_period(selection.span("after")),
        rollback=rollback,
        nearby_changes=plan.nearby,
    )


def _period(span: Span | None) -> Period | None:
    return Period(start=span.start, end=span.end) if span else None


def _rollback(of: str, against_original: Verdict) -> Rollback:
    restored, summary = {
        "regression": (False, "This rollback has not restored the durations from before the change that it undoes."),
        "inconclusive": (None, "The data does not show yet whether this rollback restored the original durations."),
    }.get(against_original.verdict, (True, "This rollback restored the durations from before the change it undoes."))
    return Rollback(of=of, restored=restored, verdict=against_original.verdict, summary=summary)
