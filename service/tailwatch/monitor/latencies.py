"""Keeps the increases of latency histograms, and the diagnoses and events that are drawn from them."""

from collections.abc import Sequence
from datetime import timedelta

import polars as pl

from tailwatch.monitor.events import EVENTS
from tailwatch.monitor.pieces import pieces
from tailwatch.monitor.tick import Tick
from tailwatch.store.store import Store
from tailwatch_pipelines.conditions.telemetry import Telemetry
from tailwatch_pipelines.fabric.joined import JoinedHistory
from tailwatch_pipelines.history import ALWAYS, INSTANT, MINUTE, Span, Where
from tailwatch_pipelines.incidents.latencies import OVERLOAD, LatencyReview
from tailwatch_pipelines.incidents.results import Diagnosis, Event
from tailwatch_pipelines.records import INTEGER, TEXT
from tailwatch_pipelines.signals.latencies import BUCKETS, COLUMNS, LONGEST_INTERVAL, SERIES, increases
from tailwatch_pipelines.signals.pace import RESTART_SECONDS

LATENCY_BUCKETS = "latency_buckets"
# Nearly always, the scrape before lies within this time.
USUAL_INTERVAL = 2 * MINUTE


def read_buckets(store: Store, history: JoinedHistory, span: Span, where: Where | None = None) -> pl.DataFrame:
    """Hosts are kept as they were sent, so that cabling which arrives later can still give them their names."""
    rows = store.summaries.read(LATENCY_BUCKETS, {**BUCKETS, "cohort": INTEGER}, span, where)
    return history.renamed(rows.rename({"host": "device"})).rename({"device": "host"}) if rows.height else rows


def summarise(tick: Tick) -> list[Span]:
    """Gives the time that it has summarised."""
    # A scrape bears on the increase after it, and on whether the one before it was whole.
    changed = [span.widened(MINUTE, LONGEST_INTERVAL) for span in tick.changed.get("latencies", [])]
    spans = list(pieces(tick, "latencies", changed))
    samples = tick.store.in_true_time()
    for span in spans:
        rows = samples.read("latencies", span.widened(USUAL_INTERVAL, MINUTE), columns=COLUMNS)
        if (rows.group_by(SERIES).agg(pl.col("time").min())["time"] >= span.start).any():
            rows = samples.read("latencies", span.widened(LONGEST_INTERVAL, MINUTE), columns=COLUMNS)
        grown = increases(rows).filter(span.holds()).sort("time", maintain_order=True)
        grown = grown.with_columns(cohort=(pl.struct("job", "host").hash() // 2).cast(INTEGER))
        tick.store.summaries.replace(LATENCY_BUCKETS, span, grown, timedelta(days=tick.settings.store.raw_days))
    return spans


def review(
    tick: Tick, stored: Sequence[Diagnosis], changed: list[Span], telemetry: Telemetry, spans: tuple[Span, Span]
) -> list[Diagnosis]:
    """In place of the stored diagnoses. `spans` is what to read of a healthy model, and of one with a diagnosis."""
    jobs = tick.store.summaries.read(LATENCY_BUCKETS, {"job": TEXT}, spans[0])["job"].unique().sort()
    if jobs.is_empty():
        return list(stored)
    found = LatencyReview(stored, changed, telemetry, tick.settings.incidents)
    for job in jobs:
        span = spans[any(one.job == job for one in stored)]
        span = Span(span.start, min(span.end, tick.watermark + INSTANT))
        if (rows := read_buckets(tick.store, tick.history, span, {"job": [job]})).height:
            found.review(job, rows, span.start.timestamp())
    _replace_overloads(tick, found.events, changed, spans[0])
    return found.diagnoses


def _replace_overloads(tick: Tick, events: list[Event], changed: list[Span], read: Span) -> None:
    """One that began too long ago to be seen again ends there: its load has become the usual one."""
    results, settled = tick.store.results, read.start + timedelta(seconds=RESTART_SECONDS)
    events = [one for one in events if one.start >= settled]
    old = [one for one in results.overlapping(EVENTS, Event, read) if one.kind == OVERLOAD]
    old = [one for one in old if one.id not in {new.id for new in events}]
    ended = [one.model_copy(update={"end": changed[0].start}) for one in old if one.start < settled and not one.end]
    outdated = [one for one in old if one.start >= settled and Span(one.start, one.end or read.end).overlaps(*changed)]
    moved = [one for one in old for new in events if new.device == one.device and _span(new).overlaps(_span(one))]
    results.put(EVENTS, [*events, *ended])
    results.delete(EVENTS, {one.id for one in (*outdated, *moved) if one.start >= settled})


def _span(event: Event) -> Span:
    return Span(event.start, event.end or ALWAYS.end)
