"""Which ranks the others wait for."""

from datetime import timedelta

import polars as pl

from tailwatch.series import sampling
from tailwatch.series.collectives import SHORTEST_BUCKET_SECONDS, Selection
from tailwatch.series.grid import Answer, Grid
from tailwatch.series.relations import where
from tailwatch.service import Service
from tailwatch_pipelines.history import Span
from tailwatch_pipelines.records import TIME
from tailwatch_pipelines.signals.collectives import RANK_COLUMNS, rank_waits

MAX_RANKS = 48
MAX_BUCKETS = 120
# Longer than most steps, so that a window holds whole collectives.
SHORTEST_WINDOW = timedelta(seconds=4)
RANK = ("job", "host", "gpu", "rank")


def lateness(service: Service, grid: Grid, selection: Selection) -> Answer:
    """All ranks finish together, so the longest duration less a rank's own is how late it came."""
    history = service.history()

    def by_rank(span: Span, grid: Grid) -> pl.DataFrame:
        columns = [*RANK_COLUMNS, "host", "gpu", "rank"]
        rows = history.read("collectives", span, columns=columns, where=where(vars(selection)))
        # A rank's number differs between communicators, so its GPU names it where that is known.
        placed = pl.col("host").is_not_null() & pl.col("gpu").is_not_null()
        joined = rank_waits(rows).drop_nulls("late_us").with_columns(rank=pl.when(~placed).then("rank"))
        return joined.group_by(grid.bucket(), *RANK).agg(pl.col("late_us").mean())

    grid = grid.at_least(max(grid.span.seconds / (MAX_BUCKETS - 2), SHORTEST_BUCKET_SECONDS))
    cells, grid, source = sampling.reduced(service, "collectives", grid, SHORTEST_WINDOW, by_rank)
    if cells.is_empty():
        return Answer(cells, source, grid.seconds)
    ranks = cells.group_by(RANK).agg(pl.col("late_us").mean()).sort("late_us", *RANK, descending=True)
    numbers = (f"{word} " + pl.col(word.lower()).cast(pl.String) for word in ("GPU", "rank"))
    name = pl.concat_str("job", "host", *numbers, separator=" ", ignore_nulls=True)
    latest = ranks.head(MAX_RANKS).select(*RANK, series=name)
    # A heat map needs every cell, to know their width.
    times = pl.Series("time", grid.starts(), TIME)
    times = times.filter(times.is_between(cells["time"].min(), cells["time"].max()))
    every = latest.join(times.to_frame(), how="cross")
    rows = every.join(cells, on=["time", *RANK], how="left", nulls_equal=True).sort("time", "series")
    return Answer(rows, source, grid.seconds, ranks.height > MAX_RANKS)
