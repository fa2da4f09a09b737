"""One change, or one suspected shift, followed until its verdict is final."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta

import polars as pl
from pydantic import BaseModel

from tailwatch.monitor import regression_summaries as summaries
from tailwatch.monitor.regression_evidence import Evidence, Runs, rate_spans
from tailwatch_pipelines.history import Span
from tailwatch_pipelines.regressions import windows
from tailwatch_pipelines.regressions.changes import stable_id, switch_times
from tailwatch_pipelines.regressions.fleet import Fleet
from tailwatch_pipelines.regressions.results import Change, Period, Regression, Rollback, Verdict
from tailwatch_pipelines.regressions.windows import INCIDENT_SLACK, LOOKS, NO_FAULT, Selection

WATCHES = "verdict_watches"
REGRESSIONS = "regressions"
MAX_NEARBY = 5
NEARBY = timedelta(hours=24)


class Watch(BaseModel):
    """From `start` to `end` is the data time on which a verdict depends. It has no end until the verdict is final."""

    id: str
    start: datetime
    end: datetime | None = None
    change: Change
    announced: bool = True
    # Stands for all that went into the stored verdict, other than the samples themselves.
    basis: str = ""


@dataclass(frozen=True)
class News:
    """The data time in which something arrived."""

    samples: Sequence[Span]
    ports: Sequence[Span]
    # None until a sample has arrived.
    watermark: datetime | None


@dataclass(frozen=True)
class _Plan:
    fleet: Fleet
    selection: Selection
    runs: Runs
    # For a rollback: the same later side, against the time before the change that it undoes.
    original: Selection | None
    notes: list[str]
    nearby: list[Change]
    depends_on: Span
    final: bool


def overlap(first: Sequence[Span], second: Sequence[Span]) -> bool:
    return any(one.start < other.end and other.start < one.end for one in first for other in second)


def follow(watch: Watch, evidence: Evidence, news: News) -> None:
    """Bring a watch's verdict up to date. The samples are only read if the verdict can have changed."""
    plan = _plan(watch, evidence, news.watermark)
    selections = [plan.selection, *filter(None, [plan.original])]
    hull = [span for selection in selections if (span := selection.hull())]
    settings = evidence.settings.filter(pl.col("time") < (hull[0].end if hull else watch.change.time)).height
    runs = [side.height for side in plan.runs]
    basis = stable_id(
        "basis", watch.change, selections, runs, settings, plan.notes, plan.nearby, plan.final, evidence.thresholds
    )
    if basis != watch.basis or overlap(hull, news.samples) or overlap(rate_spans(plan.selection), news.ports):
        result = _result(watch, plan, evidence)
        if watch.announced or result.verdict in ("regression", "improvement"):
            evidence.store.results.put(REGRESSIONS, [result])
        else:
            evidence.store.results.delete(REGRESSIONS, [watch.id])
    update = {"start": plan.depends_on.start, "end": plan.depends_on.end if plan.final else None, "basis": basis}
    if (revised := watch.model_copy(update=update)) != watch:
        evidence.store.results.put(WATCHES, [revised])


def _plan(watch: Watch, evidence: Evidence, watermark: datetime | None) -> _Plan:
    change, store, thresholds = watch.change, evidence.store, evidence.thresholds
    hours = timedelta(hours=thresholds.reach_hours)
    reach = Span(change.time, change.last_switch_over).widened(hours, hours)
    undone = store.results.get(WATCHES, Watch, change.rollback_of) if change.rollback_of else None
    fleet = evidence.fleet(Span((undone or watch).change.time - hours, reach.end), change.time)
    exposures = fleet.exposures(switch_times(change))
    minutes = summaries.busy_minutes(store, reach, exposures.keys())
    extent = windows.extent_of(minutes, change.time, change.last_switch_over, thresholds.window_minutes)
    depends_on = Span(
        extent.before.start if extent.before and extent.before_is_full else reach.start,
        extent.after.end if extent.after and extent.after_is_full else reach.end,
    )
    near = depends_on if watch.announced else depends_on.widened(NEARBY, NEARBY)
    others = [w.change for w in store.results.overlapping(WATCHES, Watch, near) if w.announced and w.id != watch.id]
    others = [other for other in others if other.time < near.end and other.last_switch_over >= near.start]
    others.sort(key=lambda other: (abs(other.time - change.time), other.id))
    selection, original = Selection(), None
    if extent.before and extent.after:
        sides = extent.before, extent.after
        selection = windows.around_change(
            change, fleet, exposures, sides, others, thresholds, announced=watch.announced
        )
        selection = _with_faults(watch, _active(selection, evidence), evidence)
    if undone and extent.after:
        original, since = _original(undone.change, watch, fleet, extent.after, others, evidence)
        depends_on = Span(min(depends_on.start, since), depends_on.end)
    runs = _runs(watch, depends_on, others, fleet, evidence)
    notes = _scope_notes(change, fleet, extent) if not (runs[0].height and runs[1].height) else []
    nearby = [] if watch.announced else [o for o in others if abs(o.time - change.time) <= NEARBY][:MAX_NEARBY]
    final = watermark is not None and watermark >= depends_on.end
    return _Plan(fleet, selection, runs, original, notes, nearby, depends_on, final)


def _active(selection: Selection, evidence: Evidence) -> Selection:
    """Without the windows in which their cohort did not run, so that other days' jobs leave no trace."""
    if hull := selection.hull():
        ran = summaries.cohort_spans(evidence.store, hull)
        selection.windows = [
            w for w in selection.windows if w.cohort in ran and overlap([ran[w.cohort]], [Span(w.start, w.end)])
        ]
    return selection


def _with_faults(watch: Watch, selection: Selection, evidence: Evidence) -> Selection:
    change, hull = watch.change, selection.hull()
    if not hull:
        return selection
    incidents = evidence.incidents(hull)
    edges = [time for one in incidents if one.cause not in NO_FAULT for time in (one.start, one.end) if time]
    # A fault also moves the jobs that it does not slow: one job's loss is another's gain.
    if not watch.announced and any(
        change.time - INCIDENT_SLACK <= t <= change.last_switch_over + INCIDENT_SLACK for t in edges
    ):
        return Selection()
    windows.without_faults(selection, incidents, change if watch.announced else None, evidence.thresholds)
    return selection


def _original(
    undone: Change, watch: Watch, fleet: Fleet, after: Span, others: Sequence[Change], evidence: Evidence
) -> tuple[Selection, datetime]:
    """A rollback's later side with the earlier side of what it undoes, and how far back that depends on data."""
    thresholds, change = evidence.thresholds, watch.change
    reach = Span(undone.time - timedelta(hours=thresholds.reach_hours), undone.time)
    exposures = fleet.exposures(switch_times(change))
    minutes = summaries.busy_minutes(evidence.store, reach, exposures.keys())
    extent = windows.extent_of(minutes, undone.time, undone.time, thresholds.window_minutes)
    if not extent.before:
        return Selection(), reach.start
    selection = windows.around_change(change, fleet, exposures, (after, after), others, thresholds)
    later = [window for window in selection.windows if window.side == "after"]
    earlier = [
        windows.Window(
            number,
            cohort.job,
            "changed" if number in exposures else "control",
            "before",
            extent.before.start,
            undone.time,
        )
        for number, cohort in fleet.cohorts.items()
    ]
    selection.windows = earlier + later
    return _with_faults(
        watch, _active(selection, evidence), evidence
    ), extent.before.start if extent.before_is_full else reach.start


def _runs(watch: Watch, span: Span, others: Sequence[Change], fleet: Fleet, evidence: Evidence) -> Runs:
    """Benchmark runs in scope, from the previous change of those hosts to the next."""
    change, runs = watch.change, evidence.runs(span)
    if runs.is_empty() or not watch.announced:
        return runs.clear(), runs.clear()
    names, bench = fleet.with_runs(runs, evidence.run_hosts(runs))
    starts = dict(runs.group_by("run").agg(pl.col("time").min()).iter_rows())
    exposures = bench.exposures(switch_times(change))
    sides = Span(span.start, change.time), Span(change.time, span.end)
    # A benchmark warms itself up.
    thresholds = evidence.thresholds.model_copy(update={"warmup_seconds": 0})
    chosen = windows.around_change(change, bench, exposures, sides, others, thresholds).windows
    inside = [w for w in chosen if w.role == "changed" and w.start <= starts[names[w.cohort]] < w.end]
    before, after = ([names[w.cohort] for w in inside if w.side == side] for side in ("before", "after"))
    return runs.filter(pl.col("run").is_in(before)), runs.filter(pl.col("run").is_in(after))


def _scope_notes(change: Change, fleet: Fleet, extent: windows.Extent) -> list[str]:
    if not extent.before and not extent.after:
        return [f"No job in the scope {change.scope[:200]} has sent collectives or timings around the change."]
    if not extent.before or not extent.after:
        return [f"There is no data from {'after' if extent.before else 'before'} the change."]
    if "*" not in (globs := switch_times(change)) and fleet.uncabled(n for glob in globs for n in fleet.named(glob)):
        return ["The cabling of a switch in the scope is unknown, so every job is taken to cross it."]
    return []


def _result(watch: Watch, plan: _Plan, evidence: Evidence) -> Regression:
    change, selection = watch.change, plan.selection
    changed = {change.kind: change.to or "changed"} if watch.announced else None
    verdict = evidence.weigh(selection, plan.fleet, plan.runs, looks=LOOKS, notes=plan.notes, changed=changed)
    rollback = None
    if plan.original and change.rollback_of:
        against = evidence.weigh(plan.original, plan.fleet, (plan.runs[0].clear(), plan.runs[1].clear()), looks=LOOKS)
        rollback = _rollback(change.rollback_of, against)
        # A rollback that leaves jobs slower than they were at first has failed, however much it helped.
        if rollback.restored is False:
            verdict, selection = against, plan.original
        verdict.summary = f"{verdict.summary} {rollback.summary}"
    if not watch.announced:
        verdict.summary = f"A lasting shift that no recorded change explains. {verdict.summary}"
    before, after = (
        Period(start=s.start, end=s.end) if (s := selection.span(side)) else None for side in ("before", "after")
    )
    return Regression(
        **dict(verdict),
        id=watch.id,
        time=change.time,
        change=change if watch.announced else None,
        final=plan.final,
        jobs=sorted({job for group in verdict.groups if group.role == "changed" for job in (group.job or "").split()}),
        before=before,
        after=after,
        rollback=rollback,
        nearby_changes=plan.nearby,
    )


def _rollback(of: str, against_original: Verdict) -> Rollback:
    restored, summary = {
        "regression": (False, "This rollback has not restored the durations from before the change that it undoes."),
        "inconclusive": (None, "The data does not show yet whether this rollback restored the original durations."),
    }.get(against_original.verdict, (True, "This rollback restored the durations from before the change it undoes."))
    return Rollback(of=of, restored=restored, verdict=against_original.verdict, summary=summary)
