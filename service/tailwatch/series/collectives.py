"""Percentiles of collectives and of steps. They are read off merged histograms, never averaged."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal

import polars as pl

from tailwatch.monitor import rollups
from tailwatch.series.grid import MAX_SERIES, MINUTE, Answer, Grid, with_gaps
from tailwatch.series.relations import Relation, where
from tailwatch.service import Service
from tailwatch_pipelines.histograms import bin_of, percentiles
from tailwatch_pipelines.history import Span
from tailwatch_pipelines.signals.collectives import (
    RANK_COLUMNS,
    RANK_SPREAD,
    SHAPE,
    bus_bandwidth_gbs,
    whole_collectives,
)
from tailwatch_pipelines.wording import size_text

By = Literal["job", "op", "size", "shape", "all"]
KEYS: Mapping[By, tuple[str, ...]] = {
    "job": ("job",),
    "op": ("op",),
    "size": ("bytes",),
    "shape": ("job", "op", "bytes"),
    "all": (),
}
MAX_SHAPES = 500
# With fewer seconds than this, a bucket holds too few collectives for a percentile.
SHORTEST_BUCKET_SECONDS = 5

# Every column can be added up again. Rows with one rank, or with no size, say nothing of waiting or of bandwidth.
SUMS = """sum(count)::BIGINT AS count, sum(ranks_seen)::DOUBLE AS ranks_seen, sum(rank_us) AS rank_us,
    sum(transfer_rank_us) AS transfer_rank_us, sum(bytes::DOUBLE * ranks_seen) AS rank_bytes,
    sum(transfer_rank_us) FILTER (bytes IS NOT NULL) AS sized_rank_us"""


@dataclass(frozen=True)
class Selection:
    job: str | None = None
    op: str | None = None
    bytes: int | None = None


def over_time(service: Service, grid: Grid, selection: Selection, by: By) -> Answer:
    """For the series with the most time in collectives."""
    relation, keys = _histograms(service, grid, selection), KEYS[by]
    grid = relation.grid
    top, truncated = _largest(relation, keys, "rank_us", MAX_SERIES)
    sums = _sums(relation, top, f"{grid.bucket_sql} AS time, ")
    rows = _figures(sums, ["time", "number"]).join(_labelled(top, keys).select("number", "series"), on="number")
    # The last bucket may not be over yet.
    latest = min(grid.span.end, service.store.watermark() or grid.span.end)
    elapsed_us = (pl.lit(latest) - pl.col("time")).dt.total_microseconds().clip(upper_bound=grid.seconds * 1e6)
    inside = pl.when(elapsed_us >= SHORTEST_BUCKET_SECONDS * 1e6).then(pl.col("rank_us") / elapsed_us)
    return Answer(
        with_gaps(rows.with_columns(ranks_in_collectives=inside), grid), relation.source, grid.seconds, truncated
    )


def shapes(service: Service, span: Span, selection: Selection) -> Answer:
    """One row a job, operation, size and group size."""
    relation = _histograms(service, Grid.whole_range(span), selection)
    answer = _overall(relation, SHAPE, MAX_SHAPES)
    coverage = (pl.col("ranks_seen") / pl.col("count") / pl.col("nranks")).clip(upper_bound=1)
    return replace(answer, rows=answer.rows.with_columns(coverage=coverage))


def overall(service: Service, span: Span, selection: Selection, keys: tuple[str, ...]) -> Answer:
    """One row a group, from the rollups."""
    return _overall(_rollups(service, Grid(span, MINUTE), selection), keys, MAX_SERIES)


def timings(service: Service, grid: Grid, job: str | None) -> Answer:
    """Steps, requests and whatever else jobs time, a series for each job and name."""
    keys, filters = ("job", "name"), {"job": job}
    if grid.reads_raw(service.store, "timings"):
        grid = grid.at_least(SHORTEST_BUCKET_SECONDS)
        raw = service.history().read(
            "timings", grid.whole, columns=["time", *keys, "duration_us"], where=where(filters)
        )
        relation = Relation(service.store, raw.with_columns(bin=bin_of(pl.col("duration_us")), count=1), grid)
    else:
        relation = _timing_rollups(service, grid, job)
        grid = relation.grid
    top, truncated = _largest(relation, keys, "count", MAX_SERIES)
    sql = f"SELECT {grid.bucket_sql} AS time, number, bin, sum(count)::BIGINT AS count FROM {_joined(top)} GROUP BY ALL"
    rows = percentiles(relation.query(sql, top=top), ["time", "number"]).join(_labelled(top, keys), on="number")
    return Answer(with_gaps(rows, grid), relation.source, grid.seconds, truncated)


def distinct(service: Service, span: Span, selection: Selection, column: str, most: int) -> pl.Series:
    """The values that a column of the shape had, in order."""
    relation = _rollups(service, Grid(span, MINUTE), selection)
    return _largest(relation, (column,), "rank_us", most)[0][column].drop_nulls().sort()


def timed_jobs(service: Service, span: Span, most: int) -> pl.Series:
    return _largest(_timing_rollups(service, Grid(span, MINUTE), None), ("job",), "count", most)[0]["job"]


def size_label(size_bytes: int | None) -> str:
    return size_text(size_bytes, exact=True) or "no size"


def _labelled(rows: pl.DataFrame, keys: tuple[str, ...]) -> pl.DataFrame:
    """Add `series`, made of the keys."""
    if not keys:
        return rows.with_columns(series=pl.lit("all"))
    sizes = {size: size_label(size) for size in rows["bytes"].unique()} if "bytes" in keys else {}
    parts = [pl.col(key).replace_strict(sizes, return_dtype=pl.String) if key == "bytes" else key for key in keys]
    return rows.with_columns(series=pl.concat_str(parts, separator=" ", ignore_nulls=True))


def _timing_rollups(service: Service, grid: Grid, job: str | None) -> Relation:
    name, schema = rollups.TIMING_HISTOGRAMS, rollups.TIMING_HISTOGRAMS_SCHEMA
    return Relation.of_rollup(service.store, name, schema, grid.at_least(MINUTE), {"job": job})


def _rollups(service: Service, grid: Grid, selection: Selection) -> Relation:
    name, schema = rollups.COLLECTIVE_HISTOGRAMS, rollups.COLLECTIVE_HISTOGRAMS_SCHEMA
    return Relation.of_rollup(service.store, name, schema, grid.at_least(MINUTE), vars(selection))


def _histograms(service: Service, grid: Grid, selection: Selection) -> Relation:
    if not grid.reads_raw(service.store, "collectives"):
        return _rollups(service, grid, selection)
    grid = grid.at_least(SHORTEST_BUCKET_SECONDS)
    around = grid.whole.widened(RANK_SPREAD, RANK_SPREAD)
    ranks = service.history().read("collectives", around, columns=RANK_COLUMNS, where=where({"job": selection.job}))
    seen = pl.col("ranks_seen")
    rows = whole_collectives(ranks.filter(pl.col("run").is_null())).with_columns(
        bin=bin_of(pl.col("mean_us")),
        count=1,
        rank_us=pl.col("mean_us") * seen,
        transfer_rank_us=pl.col("transfer_us") * seen,
    )
    return Relation(service.store, rows, grid, vars(selection))


def _overall(relation: Relation, keys: tuple[str, ...], most: int) -> Answer:
    top, truncated = _largest(relation, keys, "rank_us", most)
    rows = _figures(_sums(relation, top, ""), ["number"]).join(top, on="number")
    return Answer(rows.sort(keys), relation.source, None, truncated)


def _largest(relation: Relation, keys: tuple[str, ...], weight: str, most: int) -> tuple[pl.DataFrame, bool]:
    """The heaviest groups, each with a `number`, and whether there are more."""
    if not keys:
        return pl.DataFrame({"number": [0]}, {"number": pl.UInt32}), False
    names = ", ".join(keys)
    top = relation.query(
        f"SELECT {names} FROM samples GROUP BY ALL ORDER BY sum({weight}) DESC, {names} LIMIT {most + 1}"
    )
    return top.head(most).with_row_index("number"), top.height > most


def _joined(top: pl.DataFrame) -> str:
    keys = [name for name in top.columns if name != "number"]
    renamed = ", ".join(["number", *(f"{key} AS top_{key}" for key in keys)])
    matches = " AND ".join(["true", *(f"{key} IS NOT DISTINCT FROM top_{key}" for key in keys)])
    return f"samples JOIN (SELECT {renamed} FROM top) ON {matches}"


def _sums(relation: Relation, top: pl.DataFrame, bucket: str) -> pl.DataFrame:
    return relation.query(f"SELECT {bucket}number, op, nranks, bin, {SUMS} FROM {_joined(top)} GROUP BY ALL", top=top)


def _figures(sums: pl.DataFrame, by: list[str]) -> pl.DataFrame:
    sized_us = pl.col("sized_rank_us")
    rated = sums.with_columns(bytes="rank_bytes").with_columns(bus_gbs=bus_bandwidth_gbs(sized_us))
    totals = rated.group_by(by).agg(
        pl.col("ranks_seen", "rank_us", "transfer_rank_us").sum(),
        bus_gbs=((pl.col("bus_gbs") * sized_us).sum() / sized_us.filter(pl.col("bus_gbs").is_not_null()).sum()),
    )
    split = pl.col("ranks_seen") > pl.col("count")
    waiting_rank_us = (pl.col("rank_us") - pl.col("transfer_rank_us")).clip(0)
    return (
        percentiles(sums, by)
        .join(totals, on=by)
        .with_columns(
            transfer_us=pl.when(split).then(pl.col("transfer_rank_us") / pl.col("ranks_seen")),
            waiting_us=pl.when(split).then(waiting_rank_us / pl.col("ranks_seen")),
            waiting_share=pl.when(split).then(waiting_rank_us / pl.col("rank_us")),
        )
        .fill_nan(None)
    )
