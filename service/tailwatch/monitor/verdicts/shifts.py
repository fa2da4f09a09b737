"""Searches the groups' histories for lasting shifts, and keeps a watch on each."""

from collections.abc import Sequence
from datetime import datetime, timedelta

import polars as pl

from tailwatch.monitor.tick import Tick
from tailwatch.monitor.verdicts import summaries
from tailwatch.monitor.verdicts.plans import REGRESSIONS, WATCHES, Watch
from tailwatch_pipelines.history import EARLIEST, HOUR, MINUTE, Span, floor_to, merge_spans
from tailwatch_pipelines.regressions import shifts
from tailwatch_pipelines.regressions.changepoints import MIN_ROWS
from tailwatch_pipelines.signals.pauses import is_pause

# History is searched in fixed tiles with some context, so what is found does not depend on how the data was batched.
SLOT_TILE = timedelta(hours=2)
# Jobs that run now and then, or report rarely, are searched by the hour.
HOURLY_TILE = timedelta(days=7)
HOURLY_CONTEXT = timedelta(days=14)


def search(tick: Tick, changed: Sequence[Span]) -> None:
    """Only finished minutes and hours are searched, so most ticks have nothing to do."""
    thresholds = tick.settings.regressions
    context = timedelta(minutes=thresholds.lasting_minutes + 10)
    for tile, known in _tiles(changed, tick.watermark, MINUTE, SLOT_TILE, context):
        _keep(tick, tile, _steps(tick, summaries.SLOT_LEVELS, known), "shift")
    hours = merge_spans(map(summaries.whole_hours, changed))
    for span in _finished(hours, tick.watermark, HOUR):
        summaries.refresh_hours(tick.store, span)
    # Keep only the steps that the search by slots cannot see: those across a long gap, or among too few samples.
    unseen = (pl.col("time") - pl.col("since") > context) | (pl.col("slots") * (context / HOUR) < MIN_ROWS)
    for tile, known in _tiles(hours, tick.watermark, HOUR, HOURLY_TILE, HOURLY_CONTEXT):
        _keep(tick, tile, _steps(tick, summaries.HOURLY_LEVELS, known).filter(unseen), "slow-shift")


def _finished(changed: Sequence[Span], watermark: datetime, step: timedelta) -> list[Span]:
    return list(filter(None, map(Span(EARLIEST, floor_to(watermark, step)).within, changed)))


def _tiles(
    changed: Sequence[Span], watermark: datetime, step: timedelta, tile: timedelta, context: timedelta
) -> list[tuple[Span, Span]]:
    """Each tile whose context holds changed data, with the span to search for that tile's shifts."""
    end, starts = floor_to(watermark, step), set()
    for span in merge_spans(span.widened(context, context) for span in _finished(changed, watermark, step)):
        first = floor_to(span.start, tile)
        starts |= {first + number * tile for number in range(-((first - min(span.end, end)) // tile))}
    return [
        (Span(start, start + tile), Span(start - context, min(start + tile + context, end))) for start in sorted(starts)
    ]


def _steps(tick: Tick, name: str, span: Span) -> pl.DataFrame:
    thresholds = tick.settings.regressions
    levels = tick.store.summaries.read(name, shifts.LEVELS, span)
    levels = levels.filter(~is_pause("op", thresholds.ignored_timings))
    return shifts.lasting_steps(levels, thresholds)


def _keep(tick: Tick, tile: Span, steps: pl.DataFrame, kind: str) -> None:
    results = tick.store.results
    apart = timedelta(seconds=tick.settings.regressions.apart_seconds)
    found = {shift.id: shift for shift in shifts.as_changes(steps, apart, kind) if tile.start <= shift.time < tile.end}
    stored = {
        watch.id: watch.change
        for watch in results.overlapping(WATCHES, Watch, tile)
        if not watch.announced and watch.change.kind == kind and tile.start <= watch.change.time < tile.end
    }
    results.delete(REGRESSIONS, stored.keys() - found.keys())
    results.delete(WATCHES, stored.keys() - found.keys())
    fresh = [shift for shift in found.values() if stored.get(shift.id) != shift]
    results.put(WATCHES, [Watch(id=shift.id, start=shift.time, change=shift, announced=False) for shift in fresh])
