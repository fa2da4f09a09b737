"""Keeps each job's activity, its diagnoses and the incidents up to date."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from functools import partial

import polars as pl

from tailwatch.alerts.ledger import OPEN
from tailwatch.monitor import deaths, latencies, progress
from tailwatch.monitor.derive import Summary, summarise
from tailwatch.monitor.events import EVENTS
from tailwatch.monitor.recabling import recabling
from tailwatch.monitor.tick import Tick
from tailwatch_pipelines.conditions.fading import FADING
from tailwatch_pipelines.history import HOUR, INSTANT, LATEST, MINUTE, Span, floor_to, merge_spans
from tailwatch_pipelines.incidents import grouping
from tailwatch_pipelines.incidents.latencies import HISTOGRAMS
from tailwatch_pipelines.incidents.results import Diagnosis, Event, Incident
from tailwatch_pipelines.incidents.review import Review, telemetry_of
from tailwatch_pipelines.incidents.thresholds import METHOD
from tailwatch_pipelines.records import FLAG, INTEGER, SAMPLE_RECORDS, TEXT, TIME
from tailwatch_pipelines.signals import jobs
from tailwatch_pipelines.signals.pace import Activity, by_job

INCIDENTS, DIAGNOSES = "incidents", "diagnoses"
COLLECTIVE_ACTIVITY, TIMING_ACTIVITY = "collective_activity", "timing_activity"
SUMMARIES = (
    Summary(
        COLLECTIVE_ACTIVITY, "collectives", jobs.COLLECTIVE_COLUMNS, jobs.collective_activity, expires_with_samples=True
    ),
    Summary(TIMING_ACTIVITY, "timings", jobs.TIMING_COLUMNS, jobs.timing_activity, expires_with_samples=True),
)
PLACED, PLACED_SCHEMA = "pace_placements", {"time": TIME, "job": TEXT, "end": TIME, "places": INTEGER}
# Set once the samples that an earlier release left behind have their activity.
SUMMARISED = "incidents/summarised"
# A new row bears on the baseline for this long, and a job is read from this far before a change: a healthy one, one
# with a diagnosis nearby, and one with so few rows that it may be logged rarely.
BASELINE = timedelta(seconds=METHOD.block_seconds * METHOD.baseline_blocks)
HEALTHY_PAST, SLOW_PAST, SPARSE_PAST = 2 * BASELINE, 2 * BASELINE + timedelta(seconds=METHOD.part_seconds[1]), 72 * HOUR
FEW_ROWS = 100
# Counters lag their job, and an increase is known only from the sample after it.
SAMPLE_LAG = MINUTE


def update(tick: Tick) -> None:
    limits, results = tick.settings.incidents, tick.store.results
    progress.update(tick)
    with recabling(tick, INCIDENTS) as recabled, _replacements(tick) as replaced, _upgrade(tick) as (past, inherited):
        relabelled = [*replaced, *(span.widened(MINUTE, MINUTE) for span in tick.changed.get("gpus", []))]
        paced = latencies.summarise(tick)
        for summary in SUMMARIES:
            outdated = [*past, *_guessed(tick, summary.name, relabelled)]
            summarise(tick, summary.record, [summary, progress.PROGRESS[summary.record]], outdated)
            paced += [*tick.changed.get(summary.record, []), *outdated[len(past) :]]
        lead = timedelta(seconds=limits.change_lead_seconds)
        spans = [
            *(span.widened(SAMPLE_LAG) for record in SAMPLE_RECORDS for span in tick.changed.get(record, [])),
            *(span.widened(SAMPLE_LAG, BASELINE) for span in paced),
            *(
                span.widened(MINUTE, lead)
                for record in ("changes", "settings")
                for span in tick.changed.get(record, [])
            ),
            *(Span(one.start, LATEST) for one in inherited),
            *recabled,
            *replaced,
        ]
        changed = [
            Span(span.start, min(span.end, tick.watermark + MINUTE))
            for span in merge_spans(spans)
            if span.start <= tick.watermark
        ]
        telemetry = telemetry_of(tick.history, tick.watermark, limits, partial(_eventful, tick))
        for reach in merge_spans(changed, SLOW_PAST):
            reach = Span(max(reach.start, tick.watermark - 3650 * 24 * HOUR), reach.end)
            nearby = results.overlapping(DIAGNOSES, Diagnosis, reach.widened(SLOW_PAST, SLOW_PAST))
            nearby = [one for one in nearby if not one.death]
            served = [one for one in nearby if one.id.startswith(HISTOGRAMS)]
            trained = [one for one in nearby if not one.id.startswith(HISTOGRAMS)]
            activity = _activity(tick, reach, trained)
            within = [span for span in changed if reach.start < span.end and span.start < reach.end]
            read = reach.widened(HEALTHY_PAST, SLOW_PAST), reach.widened(SLOW_PAST, SLOW_PAST)
            found = Review(activity, trained, within, telemetry, limits).diagnoses()
            _regroup(tick, nearby, [*found, *latencies.review(tick, served, within, telemetry, read)])
        stored_in = partial(results.overlapping, DIAGNOSES, Diagnosis)
        _regroup(tick, *deaths.reviewed(tick, merge_spans(spans), telemetry, stored_in, partial(_activity_of, tick)))


def _activity_of(tick: Tick, job: str, span: Span) -> Activity | None:
    rows = pl.concat(
        tick.store.summaries.read(one.name, jobs.ACTIVITY_SCHEMA, span, {"job": [job]}) for one in SUMMARIES
    )
    return by_job(rows, tick.settings.incidents.pause_names)[job] if rows.height else None


def _eventful(tick: Tick, span: Span) -> list[tuple[str, str]]:
    events = tick.store.results.overlapping(EVENTS, Event, span)
    events.sort(key=lambda event: (event.start < span.start, not event.harmful, event.start, event.id))
    return [(event.device, event.port) for event in events if event.port and event.kind != FADING]


def _activity(tick: Tick, changed: Span, diagnoses: Sequence[Diagnosis]) -> dict[str, tuple[float, Activity]]:
    """Of each job that is active near the change: the time from which it is read, and its rows."""

    def read(past: timedelta, names: list[str] | None) -> dict[str, tuple[float, Activity]]:
        span, where = changed.widened(past, SLOW_PAST), {"job": names} if names else None
        rows = [tick.store.summaries.read(one.name, jobs.ACTIVITY_SCHEMA, span, where) for one in SUMMARIES]
        found = by_job(pl.concat(rows), tick.settings.incidents.pause_names) if any(map(len, rows)) else {}
        return {job: (span.start.timestamp(), activity) for job, activity in found.items()}

    activity = read(HEALTHY_PAST, None)
    if slow := sorted({one.job for one in diagnoses if one.examined[1] > changed.start - BASELINE}):
        activity |= read(SLOW_PAST, slow)
    sparse = [
        job
        for job, (_, rows) in activity.items()
        if len(rows) < FEW_ROWS and rows["time"][-1] > changed.start.timestamp() - BASELINE.total_seconds()
    ]
    return activity | (read(SPARSE_PAST, sparse) if sparse else {})


def _regroup(tick: Tick, before: list[Diagnosis], after: list[Diagnosis]) -> None:
    results, limits = tick.store.results, tick.settings.incidents
    old = {one.id: one for one in before}
    new = {
        one.id: one.model_copy(update={"incident": old[one.id].incident if one.id in old else None}) for one in after
    }
    revised = [
        one for id in old.keys() | new.keys() if old.get(id) != new.get(id) for one in (old.get(id), new.get(id)) if one
    ]
    if not revised:
        return
    gap = timedelta(seconds=limits.same_incident_seconds)
    spans = merge_spans(Span(one.start, one.last_seen).widened(gap, gap) for one in revised)
    earlier = {one.id: one for span in spans for one in results.overlapping(INCIDENTS, Incident, span)}
    # An incident is made anew from all its diagnoses, however far back they reach.
    whole = merge_spans([*spans, *(Span(one.start, one.end or LATEST).widened(gap, gap) for one in earlier.values())])
    stored = {
        one.id: one for span in whole for one in results.overlapping(DIAGNOSES, Diagnosis, span) if one.id not in old
    }
    members = [
        one
        for one in (stored | new).values()
        if one.incident in earlier
        or (not one.incident and any(one.start < span.end and span.start < one.last_seen for span in whole))
    ]
    groups = grouping.group(members, limits)
    ids = grouping.name(groups, list(earlier.values()), lambda id: bool(results.known(INCIDENTS, [id])))
    incident_of = {one.id: id for group, id in zip(groups, ids, strict=True) for one in group}
    results.put(INCIDENTS, map(grouping.report, groups, ids))
    # One without intervals is an earlier release's, whose diagnoses were never stored.
    results.delete(INCIDENTS, [id for id, one in earlier.items() if id not in ids and one.intervals])
    results.put(DIAGNOSES, [one.model_copy(update={"incident": incident_of.get(one.id)}) for one in members])
    results.delete(DIAGNOSES, old.keys() - new.keys())


@contextmanager
def _upgrade(tick: Tick) -> Iterator[tuple[list[Span], list[Incident]]]:
    """In a store of an earlier release: the past to summarise, and the incidents that it left open. Those are judged
    anew under their ids, and ended if nothing is found."""
    store = tick.store
    if store.state.get(SUMMARISED):
        yield [], []
        return
    inherited = store.results.overlapping(INCIDENTS, Incident, OPEN)
    start = min([tick.watermark, *(one.start for one in inherited)]) - HEALTHY_PAST
    yield [Span(floor_to(start, MINUTE), tick.watermark + INSTANT)], inherited
    left = [one for one in store.results.overlapping(INCIDENTS, Incident, OPEN) if not one.intervals]
    store.results.put(INCIDENTS, [one.model_copy(update={"end": one.last_seen or one.start}) for one in left])
    store.state.put(SUMMARISED, b"yes")


@contextmanager
def _replacements(tick: Tick) -> Iterator[list[Span]]:
    """When the placements that arrived can give rows another job. A placement that only ends changes little."""
    spans, placed = [], {}
    for changed in tick.changed.get("placements", []):
        rows = tick.history.read("placements", changed).group_by(pl.col("start").alias("time"), "job")
        placed[changed] = rows.agg(pl.col("end").max(), places=pl.struct("host", "gpu").n_unique().cast(INTEGER))
        known = tick.store.summaries.read(PLACED, PLACED_SCHEMA, changed)
        new = placed[changed].join(known, on=list(PLACED_SCHEMA), how="anti", nulls_equal=True)
        both = new.join(known.with_columns(seen=True), on=["time", "job", "places"], how="left")
        ends = pl.col("end").fill_null(LATEST), pl.col("end_right").fill_null(LATEST)
        first = pl.when("seen").then(pl.min_horizontal(ends)).otherwise("time").dt.truncate("1m")
        last = pl.when("seen").then(pl.max_horizontal(ends)).otherwise(ends[0]).clip(upper_bound=tick.watermark)
        spans += [Span(*pair) for pair in both.select(a=first - MINUTE, b=last + MINUTE).unique().iter_rows()]
    yield merge_spans(span for span in spans if span.start < span.end)
    for changed, frame in placed.items():
        tick.store.summaries.replace(PLACED, changed, frame)


def _guessed(tick: Tick, name: str, spans: list[Span]) -> Iterator[Span]:
    """The minutes with rows whose job a placement or a GPU's label can change."""
    for span in merge_spans(spans):
        rows = tick.store.summaries.read(name, {"time": TIME, "job_guessed": FLAG}, span)
        if rows["job_guessed"].any():
            minutes = rows.filter("job_guessed")["time"].dt.truncate("1m").unique()
            yield from (Span(minute, minute + MINUTE) for minute in minutes)
