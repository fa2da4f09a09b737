"""Keeps the rollups that outlive raw samples and answer long-range queries."""

from collections.abc import Iterator
from datetime import datetime, timedelta

import polars as pl

from tailwatch.monitor.pieces import HOUR, MINUTE, ROWS_AT_ONCE, pieces
from tailwatch.monitor.tick import Tick
from tailwatch.store.store import Store
from tailwatch_pipelines.fabric import port_rollups
from tailwatch_pipelines.fabric.rates import devices_lacking_a_past
from tailwatch_pipelines.history import Span
from tailwatch_pipelines.records import INTEGER, REAL, TEXT, TIME
from tailwatch_pipelines.signals.collectives import (
    RANK_COLUMNS,
    collective_histograms,
    timing_histograms,
    whole_collectives,
)

COLLECTIVE_HISTOGRAMS = "collective_histograms"
TIMING_HISTOGRAMS = "timing_histograms"
PORT_ROLLUPS = "port_rollups"

COLLECTIVE_HISTOGRAMS_SCHEMA: dict[str, pl.DataType] = {
    "time": TIME, "job": TEXT, "op": TEXT, "bytes": INTEGER, "nranks": INTEGER, "bin": pl.Int16(),
    "count": INTEGER, "ranks_seen": INTEGER, "rank_us": REAL, "transfer_rank_us": REAL,
}  # fmt: skip
TIMING_HISTOGRAMS_SCHEMA: dict[str, pl.DataType] = {
    "time": TIME, "job": TEXT, "name": TEXT, "bin": pl.Int16(), "count": INTEGER,
}  # fmt: skip
PORT_ROLLUPS_SCHEMA = port_rollups.SCHEMA

# How far apart a collective's ranks may enter it and still be joined.
RANK_SPREAD = timedelta(seconds=30)
# How far back a counter's previous sample is looked for: at most, and at first.
SAMPLE_GAP, USUAL_GAP = timedelta(seconds=130), timedelta(seconds=15)
# Ports keep their minutes for this long, and then only their hours.
FOLD_AFTER = timedelta(hours=6)


def update(tick: Tick) -> None:
    for span in pieces(tick, "collectives", [s.widened(MINUTE) for s in tick.changed.get("collectives", [])]):
        ranks = tick.history.read("collectives", span.widened(RANK_SPREAD, RANK_SPREAD), columns=RANK_COLUMNS)
        whole = tick.executor.by_key(whole_collectives, ranks.filter(pl.col("run").is_null()), "job")
        _replace(tick.store, COLLECTIVE_HISTOGRAMS, span, collective_histograms(whole))
    for span in pieces(tick, "timings", tick.changed.get("timings", [])):
        timings = tick.history.read("timings", span, columns=["time", "job", "name", "duration_us"])
        _replace(tick.store, TIMING_HISTOGRAMS, span, timing_histograms(timings))
    for span in pieces(tick, "ports", [_port_span(tick.store, span) for span in tick.changed.get("ports", [])]):
        ports = _with_previous_samples(tick, span)
        _replace(tick.store, PORT_ROLLUPS, span, tick.executor.by_key(port_rollups.by_minute, ports, "device"))


def fold_port_rollups(store: Store) -> None:
    """Turn the minutes of each hour that has been left alone for a while into one row a port."""
    hours = store.summaries.query(
        PORT_ROLLUPS,
        """SELECT epoch_us(time) // 3600000000 AS hour FROM {summary} WHERE minutes = 1
            GROUP BY hour HAVING max(_written) < ?""",
        [store.clock() - FOLD_AFTER],
    )
    for start in [] if hours is None else (hours["hour"] * 3_600_000_000).cast(TIME):
        hour = Span(start, start + HOUR)
        folded = pl.DataFrame(schema=PORT_ROLLUPS_SCHEMA)
        for span in _cut(hour, _minutes_at_once(store.names().height)):
            minutes = store.summaries.read(PORT_ROLLUPS, PORT_ROLLUPS_SCHEMA, span)
            folded = port_rollups.by_hour(pl.concat([folded, minutes]))
        store.summaries.replace(PORT_ROLLUPS, hour, folded)


def _with_previous_samples(tick: Tick, span: Span) -> pl.DataFrame:
    """Looking far back for every port would cost more than the span itself."""
    ports = tick.history.read("ports", span.widened(USUAL_GAP))
    if devices := devices_lacking_a_past(ports, span.start):
        earlier = Span(span.start - SAMPLE_GAP, span.start - USUAL_GAP)
        return pl.concat([tick.history.read("ports", earlier, where={"device": devices}), ports])
    return ports


def _port_span(store: Store, changed: Span) -> Span:
    """A late sample also changes the next one's increase, and a folded hour can only be redone whole."""
    span = changed.widened(timedelta(), 2 * MINUTE)
    hours = Span(span.start.replace(minute=0), _next_hour(span.end))
    sql = "SELECT 1 FROM {summary} WHERE minutes = 60 AND time >= ? AND time < ? LIMIT 1"
    folded = store.summaries.query(PORT_ROLLUPS, sql, [hours.start, hours.end])
    return span if folded is None or folded.is_empty() else hours


def _next_hour(time: datetime) -> datetime:
    return time if time.minute == 0 else time.replace(minute=0) + HOUR


def _minutes_at_once(rows_a_minute: float) -> timedelta:
    return MINUTE * max(int(ROWS_AT_ONCE / max(rows_a_minute, 1)), 1)


def _cut(span: Span, step: timedelta) -> Iterator[Span]:
    start = span.start
    while start < span.end:
        yield Span(start, min(start + step, span.end))
        start += step


def _replace(store: Store, name: str, span: Span, rows: pl.DataFrame) -> None:
    store.summaries.replace(name, span, rows.filter(span.holds()).sort("time"), written_after=store.expired_through())
