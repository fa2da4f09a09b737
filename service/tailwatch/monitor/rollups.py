"""The rollups that outlive raw samples and answer long-range queries, and the folding of ports' minutes into hours."""

from datetime import datetime, timedelta

import polars as pl

from tailwatch.monitor.pieces import ROWS_AT_ONCE
from tailwatch.store.store import Store
from tailwatch_pipelines.history import EARLIEST, HOUR, MINUTE, Span, floor_to
from tailwatch_pipelines.records import INTEGER, REAL, TEXT, TIME
from tailwatch_pipelines.signals.ports import ROLLUP_SCHEMA, hour_rollups

COLLECTIVE_HISTOGRAMS = "collective_histograms"
TIMING_HISTOGRAMS = "timing_histograms"
PORT_ROLLUPS = "port_rollups"
PORT_READINGS = "port_readings"
GPU_STATES = "gpu_states"
# The names of `Minutes.kept`.
KEPT = {"ports": (PORT_ROLLUPS, PORT_READINGS), "gpus": (GPU_STATES,)}

COLLECTIVE_HISTOGRAMS_SCHEMA: dict[str, pl.DataType] = {
    "time": TIME, "job": TEXT, "op": TEXT, "bytes": INTEGER, "nranks": INTEGER, "bin": pl.Int16(),
    "count": INTEGER, "ranks_seen": INTEGER, "rank_us": REAL, "transfer_rank_us": REAL,
}  # fmt: skip
TIMING_HISTOGRAMS_SCHEMA: dict[str, pl.DataType] = {
    "time": TIME, "job": TEXT, "name": TEXT, "bin": pl.Int16(), "count": INTEGER,
}  # fmt: skip
PORT_ROLLUPS_SCHEMA = ROLLUP_SCHEMA

# Ports keep their minutes for this long, and then only their hours.
FOLD_AFTER = timedelta(hours=6)


def fold_port_rollups(store: Store) -> None:
    """Turn the minutes of each hour that has been left alone for a while into one row a port."""
    hours = store.summaries.query(
        PORT_ROLLUPS,
        """SELECT epoch_us(time) // 3600000000 AS hour FROM {summary} WHERE minutes = 1
            GROUP BY hour HAVING max(_written) < ?""",
        [store.clock() - FOLD_AFTER],
    )
    step = MINUTE * max(ROWS_AT_ONCE // max(store.names().height, 1), 1)
    for hour in [] if hours is None else (hours["hour"] * 3_600_000_000).cast(TIME):
        folded = pl.DataFrame(schema=ROLLUP_SCHEMA)
        for start in pl.datetime_range(hour, hour + HOUR, step, closed="left", eager=True):
            minutes = store.summaries.read(PORT_ROLLUPS, ROLLUP_SCHEMA, Span(start, min(start + step, hour + HOUR)))
            folded = hour_rollups(pl.concat([folded, minutes]))
        store.summaries.replace(PORT_ROLLUPS, Span(hour, hour + HOUR), folded)


def with_folded_hours(store: Store, span: Span) -> Span:
    """The span, widened to the whole of each folded hour that it touches."""
    sql = "SELECT min(time), max(time) FROM {summary} WHERE minutes = 60 AND time >= ? AND time < ?"
    folded = store.summaries.query(PORT_ROLLUPS, sql, [floor_to(span.start, HOUR), span.end])
    first, last = (None, None) if folded is None else folded.row(0)
    return Span(min(span.start, first), max(span.end, last + HOUR)) if first and last else span


def outlived_until(store: Store) -> datetime:
    """Ports' rollups before this time may have outlived their samples."""
    if (expired := store.expired_through()) == EARLIEST:
        return EARLIEST
    old = store.summaries.query(PORT_ROLLUPS, "SELECT max(time) FROM {summary} WHERE _written <= ?", [expired])
    return EARLIEST if old is None or old.item() is None else floor_to(old.item(), HOUR) + HOUR
