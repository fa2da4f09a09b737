"""Keeps the signs of trouble on ports and GPUs, and the events that they add up to."""

from datetime import datetime, timedelta
from functools import partial
from itertools import pairwise

import polars as pl

from tailwatch.monitor.pace import keep_for
from tailwatch.monitor.pieces import HOUR, INSTANT, MINUTE, floor_to, pieces
from tailwatch.monitor.recabling import recabling
from tailwatch.monitor.tick import Tick
from tailwatch_pipelines.fabric.events.gpus import GPU_COLUMNS, gpu_signs
from tailwatch_pipelines.fabric.events.ports import PORT_COLUMNS, port_signs
from tailwatch_pipelines.fabric.events.runs import PAST, Runs
from tailwatch_pipelines.fabric.events.signs import SIGN_SCHEMA
from tailwatch_pipelines.history import Span, merge_spans
from tailwatch_pipelines.incidents.results import Event
from tailwatch_pipelines.incidents.scene import Scene
from tailwatch_pipelines.records import PORT_KEY, RecordName

EVENTS = "events"
SIGNS: dict[RecordName, str] = {"ports": "port_signs", "gpus": "gpu_signs"}
# A minute's signs rest on the minute before it and on the sample before that.
LOOKBACK = 2 * MINUTE + timedelta(seconds=10)
# Nearly always that sample is this recent.
USUAL_LOOKBACK = MINUTE + timedelta(seconds=15)
# New cabling is applied to at most this many stored samples, the newest. Older events stay as they were judged.
RECABLED_ROWS = 20_000_000
LONGEST_STEP = 6 * HOUR


def update(tick: Tick) -> None:
    scene = Scene(tick.history, tick.watermark, tick.settings.incidents, tick.executor)
    with recabling(tick, EVENTS) as recabled:
        redone = [span for record in SIGNS for span in _update_signs(tick, scene, record, recabled)]
        todo = merge_spans(redone, PAST)
        events: dict[str, Event | None] = {}
        while todo:
            todo = _replay(tick, todo, events)
        tick.store.results.put(EVENTS, filter(None, events.values()))
        tick.store.results.delete(EVENTS, [id for id, event in events.items() if event is None])


def _update_signs(tick: Tick, scene: Scene, record: RecordName, recabled: list[Span]) -> list[Span]:
    changed = [span.widened(timedelta(), 3 * MINUTE) for span in tick.changed.get(record, [])]
    if record == "ports" and recabled and (extent := tick.store.extent(record)):
        stored = Span(max(extent.start, recabled[0].start), tick.watermark + INSTANT)
        share = min(RECABLED_ROWS / max(tick.store.count(record, stored), 1), 1)
        changed.append(Span(floor_to(stored.end - (stored.end - stored.start) * share, MINUTE), stored.end))
    done = []
    for piece in pieces(tick, record, [span for span in changed if span.start < span.end]):
        for span in _by_cabling(piece, scene) if record == "ports" else [piece]:
            earlier = tick.store.summaries.read(SIGNS[record], SIGN_SCHEMA, Span(span.start - MINUTE, span.start))
            signs = _signs(tick, scene, record, span, earlier)
            tick.store.summaries.replace(SIGNS[record], span, signs.sort("time"), keep_for(tick))
            done.append(span)
    return done


def _by_cabling(span: Span, scene: Scene) -> list[Span]:
    cuts = sorted({floor_to(time - INSTANT, MINUTE) + MINUTE for time in scene.recablings(span)})
    edges = [span.start, *(cut for cut in cuts if span.start < cut < span.end), span.end]
    return [Span(*pair) for pair in pairwise(edges)]


def _signs(tick: Tick, scene: Scene, record: RecordName, span: Span, earlier: pl.DataFrame) -> pl.DataFrame:
    limits = tick.settings.incidents
    if record == "gpus":
        function = partial(gpu_signs, span=span, earlier=earlier, limits=limits.events)
        return tick.executor.by_key(function, scene.read(record, [span.widened(LOOKBACK)], GPU_COLUMNS), "host")
    roles = tick.history.fabric(span.start).roles(tick.history.names().filter(record="ports"))
    function = partial(
        port_signs,
        span=span,
        roles=roles,
        earlier=earlier,
        limits=limits.events,
        tick_seconds=limits.xmit_wait_tick_seconds,
    )
    return tick.executor.by_key(function, _port_rows(scene, span), "device")


def _port_rows(scene: Scene, span: Span) -> pl.DataFrame:
    """Only a device with a port that is polled less often is read further back."""
    near = span.widened(USUAL_LOOKBACK)
    rows = scene.read("ports", [near], PORT_COLUMNS)
    firsts = rows.group_by(PORT_KEY).agg(pl.col("time").min())
    if devices := firsts.filter(pl.col("time") >= span.start - MINUTE)["device"].unique().to_list():
        earlier = scene.read("ports", [Span(span.start - LOOKBACK, near.start)], PORT_COLUMNS, {"device": devices})
        return pl.concat([earlier, rows])
    return rows


def _replay(tick: Tick, todo: list[Span], events: dict[str, Event | None]) -> list[Span]:
    """Go on from the first change until the open events are those that were open before. Gives what is left to do."""
    time, step = todo[0].start, HOUR
    runs = Runs(_open_at(tick, time), tick.settings.incidents.events)
    while True:
        span = Span(time, min(time + step, tick.watermark + INSTANT))
        signs = [tick.store.summaries.read(name, SIGN_SCHEMA, span.widened(PAST)) for name in SIGNS.values()]
        runs.feed(pl.concat(signs), span.start)
        for event in tick.store.results.overlapping(EVENTS, Event, span.widened(LOOKBACK)):
            if span.start <= (event.first_minute or event.start) < span.end:
                events.setdefault(event.id, None)
        todo = [Span(max(one.start, span.end), max(one.end, span.end)) for one in todo if one.end + PAST > span.end]
        latest = span.end > tick.watermark
        later = {} if latest else {event.id: event for event in _open_at(tick, span.end)}
        agreed = later.keys() == {event.id for event in runs.open_events} and not (todo and todo[0].start <= span.end)
        if latest or agreed:
            ends = {id: {"end": event.end, "recovery_seen": event.recovery_seen} for id, event in later.items()}
            events |= {event.id: event for event in runs.ended}
            events |= {event.id: event.model_copy(update=ends.get(event.id)) for event in runs.open_events}
            return [] if latest else todo
        # An empty stretch may be years long.
        time, step = span.end, min(2 * step, LONGEST_STEP) if any(frame.height for frame in signs) else 2 * step


def _open_at(tick: Tick, time: datetime) -> list[Event]:
    near = tick.store.results.overlapping(EVENTS, Event, Span(time, time + INSTANT).widened(LOOKBACK + MINUTE))
    return [
        event
        for event in near
        if (event.first_minute or event.start) < time and (event.recovery_seen is None or event.recovery_seen >= time)
    ]
