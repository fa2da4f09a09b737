"""The summaries from which verdicts are drawn: written once as samples arrive, and read in bounded pieces."""

from collections.abc import Collection, Sequence
from datetime import datetime, timedelta

import polars as pl

from tailwatch.monitor import rollups
from tailwatch.monitor.pieces import pieces
from tailwatch.monitor.tick import Tick
from tailwatch.store.store import Store
from tailwatch_pipelines.fabric.placement import tenancies
from tailwatch_pipelines.history import Span, merge_spans
from tailwatch_pipelines.records import FLAG, INTEGER, REAL, TEXT, TIME
from tailwatch_pipelines.regressions import samples, shifts
from tailwatch_pipelines.regressions.windows import MINUTE

SAMPLES = "verdict_samples"
COHORTS = "verdict_cohorts"
RUNS = "verdict_runs"
SLOT_LEVELS = "verdict_levels"
HOURLY_LEVELS = "verdict_hourly_levels"

RUNS_SCHEMA: dict[str, pl.DataType] = {
    "time": TIME, "run": TEXT, "job": TEXT, "op": TEXT, "nranks": INTEGER, "bytes": INTEGER, "algo": TEXT,
    "duration_us": REAL,
}  # fmt: skip
HOUR = timedelta(hours=1)
# A cohort's minute is at most some hundreds of rows of samples.
COHORT_MINUTES_AT_ONCE = 4_000


def refresh(tick: Tick) -> list[Span]:
    """Summarise the minutes that got samples, or whose jobs a new placement may rename. Gives those minutes."""
    changed = merge_spans([*tick.changed.get("collectives", []), *tick.changed.get("timings", []), *_renamed(tick)])
    # A trickle of sparse samples is cheaper in one piece than minute by minute.
    spans = merge_spans(changed, gap=HOUR if len(changed) > 60 else timedelta())
    for piece in pieces(tick, "collectives", spans, "timings"):
        _summarise(tick, piece)
    return changed


def refresh_hours(store: Store, hours: Span) -> None:
    for piece in read_pieces(store, hours):
        whole = Span(piece.start.replace(minute=0), (piece.end - MINUTE).replace(minute=0) + HOUR)
        levels = shifts.hourly_levels(store.summaries.read(SLOT_LEVELS, shifts.LEVELS, whole))
        store.summaries.replace(HOURLY_LEVELS, whole, levels.sort("time"), written_after=store.expired_through())


def _renamed(tick: Tick) -> list[Span]:
    if "placements" not in tick.changed:
        return []
    held = tenancies(pl.concat(tick.store.read("placements", span) for span in tick.changed["placements"]))
    sql = "SELECT DISTINCT time FROM {summary} WHERE guessed AND time >= ? AND time < ?"
    return [
        Span(minute, minute + MINUTE)
        for span in merge_spans(Span(start - MINUTE, end) for start, end in held.select("start", "end").unique().rows())
        for minute in _query(tick.store, COHORTS, sql, [span.start, span.end], {"time": TIME})["time"]
    ]


def _summarise(tick: Tick, span: Span) -> None:
    store = tick.store
    collectives = tick.history.read("collectives", span, columns=samples.COLLECTIVE_COLUMNS)
    timings = samples.timings_as_ranks(tick.history.read("timings", span, columns=samples.TIMING_COLUMNS))
    runs = collectives.filter(pl.col("run").is_not_null()).with_columns(samples.algorithm()).select(*RUNS_SCHEMA)
    ranks = pl.concat([collectives.filter(pl.col("run").is_null()), timings])
    slots, cohorts = samples.split_summary(tick.executor.by_key(samples.summarise, ranks, "job"))
    # Slots last as long as the samples. After that the rollups' minutes stand in for them.
    keep, expired = timedelta(days=store.options.raw_days), store.expired_through()
    store.summaries.replace(SAMPLES, span, slots.sort("time"), keep)
    store.summaries.replace(SLOT_LEVELS, span, shifts.slot_levels(slots), keep)
    store.summaries.replace(COHORTS, span, cohorts.sort("time"), written_after=expired)
    if runs.height:
        store.summaries.replace(RUNS, span, runs, written_after=expired)


def _query(store: Store, name: str, sql: str, params: Sequence[object], schema: dict[str, pl.DataType]) -> pl.DataFrame:
    rows = store.summaries.query(name, sql, params)
    return pl.DataFrame(schema=schema) if rows is None else rows.cast(pl.Schema(schema))


def cohorts_in(store: Store, span: Span) -> pl.DataFrame:
    sql = """SELECT cohort, any_value(job) AS job, any_value(hosts) AS hosts, any_value("partial") AS "partial"
        FROM {summary} WHERE time >= ? AND time < ? GROUP BY cohort ORDER BY cohort"""
    schema = {"cohort": INTEGER, "job": TEXT, "hosts": TEXT, "partial": FLAG}
    return _query(store, COHORTS, sql, [span.start - MINUTE, span.end], schema)


def busy_minutes(store: Store, span: Span, cohorts: Collection[int]) -> list[datetime]:
    sql = """SELECT DISTINCT time FROM {summary}
        WHERE time >= ? AND time < ? AND cohort IN (SELECT unnest(?::BIGINT[])) ORDER BY time"""
    return _query(store, COHORTS, sql, [span.start, span.end, list(cohorts)], {"time": TIME})["time"].to_list()


def cohort_spans(store: Store, span: Span) -> dict[int, Span]:
    """From each cohort's first minute with data to the end of its last."""
    sql = "SELECT cohort, min(time) AS a, max(time) AS b FROM {summary} WHERE time >= ? AND time < ? GROUP BY cohort"
    rows = _query(store, COHORTS, sql, [span.start - MINUTE, span.end], {"cohort": INTEGER, "a": TIME, "b": TIME})
    return {cohort: Span(first, last + MINUTE) for cohort, first, last in rows.iter_rows()}


def read_pieces(store: Store, span: Span) -> list[Span]:
    """The whole minutes of `span` that hold data, in pieces that fit in memory."""
    sql = "SELECT time, count(*) AS cohorts FROM {summary} WHERE time > ? AND time < ? GROUP BY time ORDER BY time"
    minutes = _query(store, COHORTS, sql, [span.start - MINUTE, span.end], {"time": TIME, "cohorts": INTEGER})
    grouped = minutes.group_by(piece=pl.col("cohorts").cum_sum() // COHORT_MINUTES_AT_ONCE, maintain_order=True)
    bounds = grouped.agg(start=pl.col("time").min(), end=pl.col("time").max() + MINUTE)
    return [Span(start, end) for _, start, end in bounds.iter_rows()]


def job_slots(store: Store, span: Span) -> pl.DataFrame:
    sql = "SELECT DISTINCT job, time FROM {summary} WHERE time >= ? AND time < ?"
    return _query(store, SLOT_LEVELS, sql, [span.start, span.end], {"job": TEXT, "time": TIME})


def rolled_up(store: Store, span: Span, covered: pl.Series) -> pl.DataFrame:
    """Rows of SAMPLES, by minute and without a cohort, for the minutes of `span` that are not `covered`."""
    parts = [
        store.summaries.read(rollups.COLLECTIVE_HISTOGRAMS, rollups.COLLECTIVE_HISTOGRAMS_SCHEMA, span),
        store.summaries.read(rollups.TIMING_HISTOGRAMS, rollups.TIMING_HISTOGRAMS_SCHEMA, span).rename({"name": "op"}),
    ]
    minutes = pl.concat([pl.DataFrame(schema=samples.SAMPLES), *parts], how="diagonal")
    return minutes.filter(~pl.col("time").is_in(covered.implode())).select(*samples.SAMPLES)
