"""Raw rows for any range, at a bounded cost. Ranks and GPUs have no rollups, so long ranges are sampled."""

import time
from collections.abc import Callable
from datetime import timedelta

import polars as pl

from tailwatch.series.grid import MAX_RAW_ROWS, Grid, Source, floor
from tailwatch.service import Service
from tailwatch_pipelines.history import Span
from tailwatch_pipelines.records import RecordName

SAMPLED_BUCKETS = 48
MAX_WINDOW_ROWS = 1_000_000
# On a very large store, the buckets not reached by then stay empty.
WORK_SECONDS = 2.0


def reduced(
    service: Service, record: RecordName, grid: Grid, shortest: timedelta, reduce: Callable[[Span, Grid], pl.DataFrame]
) -> tuple[pl.DataFrame, Grid, Source]:
    """`reduce` over the whole range if that is cheap, or else over a window in each bucket: `shortest`, or more."""
    count = service.store.count(record, grid.whole)
    extent = service.store.extent(record) if count > MAX_RAW_ROWS else None
    if extent is None:
        return reduce(grid.whole, grid), grid, "raw"
    held = Span(max(grid.span.start, extent.start), min(grid.span.end, extent.end))
    grid = Grid(held, grid.seconds).at_least(max(held.seconds / SAMPLED_BUCKETS, shortest.total_seconds()))
    affordable = timedelta(seconds=held.seconds * MAX_WINDOW_ROWS / count)
    length = min(max(shortest, grid.width * MAX_RAW_ROWS / count), affordable)
    deadline, parts = time.monotonic() + WORK_SECONDS, []
    # The newest first, and then ever finer, so that stopping early leaves the samples evenly spread.
    for _, start in sorted(enumerate(reversed(grid.starts())), key=lambda item: f"{item[0]:016b}"[::-1]):
        first = max(start, floor(held.start, 1))
        parts.append(reduce(Span(first, min(first + length, start + grid.width)), grid))
        if time.monotonic() > deadline:
            break
    return pl.concat(parts), grid, "sampled"
