"""Keeps the events that the signs of ports and GPUs add up to."""

from datetime import datetime

import polars as pl

from tailwatch.monitor.tick import Tick
from tailwatch_pipelines.conditions.events import PAST, Event, EventTracker
from tailwatch_pipelines.conditions.fading import FADING
from tailwatch_pipelines.conditions.registry import event_rules
from tailwatch_pipelines.conditions.signs import SIGN_SCHEMA
from tailwatch_pipelines.conditions.thresholds import EventThresholds
from tailwatch_pipelines.history import HOUR, INSTANT, MINUTE, Span, merge_spans
from tailwatch_pipelines.incidents.latencies import OVERLOAD
from tailwatch_pipelines.records import RecordName
from tailwatch_pipelines.signals.samples import LONGEST_GAP

EVENTS = "events"
EVENT_KINDS = sorted({FADING, OVERLOAD, *(name.partition("/")[0] for name in event_rules(EventThresholds()))})
SIGNS: dict[RecordName, str] = {"ports": "port_signs", "gpus": "gpu_signs"}
# An event's start and end may lie this long before the minutes that showed them.
NOTICED_WITHIN = LONGEST_GAP + 2 * MINUTE
LONGEST_STEP = 6 * HOUR


def update(tick: Tick, changed: list[Span]) -> None:
    """`changed` are the minutes whose signs have been written again."""
    todo = merge_spans(changed, PAST)
    events: dict[str, Event | None] = {}
    while todo:
        todo = _replay(tick, todo, events)
    tick.store.results.put(EVENTS, filter(None, events.values()))
    tick.store.results.delete(EVENTS, [id for id, event in events.items() if event is None])


def _replay(tick: Tick, todo: list[Span], events: dict[str, Event | None]) -> list[Span]:
    """Go on from the first change until the open events are those that were open before. Gives what is left to do."""
    time, step = todo[0].start, HOUR
    tracker = EventTracker(_open_at(tick, time), tick.settings.incidents.events)
    while True:
        span = Span(time, min(time + step, tick.watermark + INSTANT))
        signs = [tick.store.summaries.read(name, SIGN_SCHEMA, span.widened(PAST)) for name in SIGNS.values()]
        tracker.feed(pl.concat(signs), span.start)
        for event in _tracked(tick, span):
            if span.start <= (event.first_minute or event.start) < span.end:
                events.setdefault(event.id, None)
        todo = [Span(max(one.start, span.end), max(one.end, span.end)) for one in todo if one.end + PAST > span.end]
        latest = span.end > tick.watermark
        later = {} if latest else {event.id: event for event in _open_at(tick, span.end)}
        agreed = later.keys() == {event.id for event in tracker.open_events} and not (
            todo and todo[0].start <= span.end
        )
        if latest or agreed:
            ends = {id: {"end": event.end, "recovery_seen": event.recovery_seen} for id, event in later.items()}
            events |= {event.id: event for event in tracker.ended}
            events |= {event.id: event.model_copy(update=ends.get(event.id)) for event in tracker.open_events}
            return [] if latest else todo
        # An empty stretch may be years long.
        time, step = span.end, min(2 * step, LONGEST_STEP) if any(frame.height for frame in signs) else 2 * step


def _tracked(tick: Tick, span: Span) -> list[Event]:
    """Fades come from rollups and overloads from histograms, and not from signs."""
    near = tick.store.results.overlapping(EVENTS, Event, span.widened(NOTICED_WITHIN))
    return [event for event in near if event.kind not in (FADING, OVERLOAD)]


def _open_at(tick: Tick, time: datetime) -> list[Event]:
    return [
        event
        for event in _tracked(tick, Span(time, time + INSTANT))
        if (event.first_minute or event.start) < time and (event.recovery_seen is None or event.recovery_seen >= time)
    ]
