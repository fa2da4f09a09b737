"""The parts to replace or watch, from what a service's store keeps beyond its samples."""

from datetime import datetime, timedelta

import polars as pl

from tailwatch.monitor.events import EVENTS
from tailwatch.monitor.feedback import corrected_incidents
from tailwatch.monitor.rollups import GPU_STATES, PORT_READINGS, PORT_ROLLUPS
from tailwatch.service import Service
from tailwatch.store.database import Schema
from tailwatch.store.export import without_formulas
from tailwatch_pipelines.conditions.events import Event
from tailwatch_pipelines.history import HOUR, INSTANT, MINUTE, History, Span, extent_of, floor_to, hull
from tailwatch_pipelines.records import ARRIVAL, PORT_KEY
from tailwatch_pipelines.reports.parts.links import LEVELS_SCHEMA
from tailwatch_pipelines.reports.parts.report import WEAR_EVENTS, Evidence, parts_report
from tailwatch_pipelines.reports.parts.results import DAY, Item, Parts
from tailwatch_pipelines.reports.parts.spells import SPELLS_SCHEMA, WATCHED_BIN
from tailwatch_pipelines.signals.gpus import STATES_SCHEMA
from tailwatch_pipelines.signals.ports import READINGS_SCHEMA, rare_rollups
from tailwatch_pipelines.signals.samples import epoch_us

# Levels are averaged over this long, back to this age, and by the day before that.
STRETCHES = ((10 * MINUTE, 2 * HOUR), (HOUR, 6 * HOUR), (6 * HOUR, DAY))
# A table that an earlier release wrote gains these columns only with its next rows.
_ROLLUPS = """WITH rollups AS (FROM {summary} WHERE time >= ? AND time < ? UNION ALL BY NAME
    SELECT 0e0 AS raw_ber, 0e0 AS effective_ber, 0e0 AS fec_codewords WHERE false)"""
_UNTIL = "max(epoch_us(time) + minutes * 60000000)"


def parts_of(service: Service) -> Parts:
    store, history, settings = service.store, service.history(), service.settings
    if (end := _latest(service)) is None:
        return Parts(not_checked=["Nothing: there is no data yet"])
    start = floor_to(end - timedelta(days=settings.parts.days), HOUR)
    incidents = corrected_incidents(store, Span(start))
    # A job dies after its last sample.
    period = Span(start, max([end, *(one.end or one.start for one in incidents)]) + INSTANT)
    sources = history.renamed(store.sources.frame()).group_by("device").agg(pl.col("latest").max().clip(None, end))
    found = Evidence(
        period,
        *_ports(service, period),
        history.renamed(store.summaries.read(GPU_STATES, STATES_SCHEMA, period)).sort("time"),
        _logged_xids(history).filter((pl.col("time") >= period.start).fill_null(True)),
        store.results.having(EVENTS, Event, period, "kind", WEAR_EVENTS),
        incidents,
        dict(sources.iter_rows()),
    )
    return parts_report(found, history, settings.parts, settings.incidents.events)


def _logged_xids(history: History) -> pl.DataFrame:
    """A line that has only the time of its arrival may be of any age."""
    lines = history.read("messages", where={"kind": ["xid"]})
    time = pl.when(pl.col("time_basis").ne_missing(ARRIVAL)).then("time")
    return lines.select(time, "gpu", "pci", device="host", xid="code")


def _latest(service: Service) -> datetime | None:
    """Summaries, logs, a scheduler's history and discovered cabling are judged without any samples too."""
    store = service.store
    if watermark := store.watermark():
        return watermark
    kept = (
        store.summaries.query(name, "SELECT max(time) AS time FROM {summary}") for name in (PORT_ROLLUPS, GPU_STATES)
    )
    ends = [
        store.read("placements")["end"],
        *(rows["time"] for rows in (store.read("links"), store.read("messages"), *kept) if rows is not None),
    ]
    # A scheduler may give the time limit of a running job as its end.
    dated = hull(extent_of(times.filter(times <= store.clock())) for times in ends)
    return dated.end if dated else None


def _ports(service: Service, period: Span) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Their levels and their spells."""
    store, errors = service.store, service.settings.incidents.events.errors_per_second
    queries = [f"{_ROLLUPS} {sql}" for sql in (_levels_sql(period.end), _spells_sql(errors))]
    levels, spells = (store.summaries.query(PORT_ROLLUPS, sql, [period.start, period.end]) for sql in queries)
    if levels is None or spells is None:
        return pl.DataFrame(schema=LEVELS_SCHEMA), pl.DataFrame(schema=SPELLS_SCHEMA)
    counted = levels.filter("is_counted").select(PORT_KEY).unique()
    lone = store.summaries.read(PORT_READINGS, READINGS_SCHEMA, period)
    if (rare := lone.join(counted, on=PORT_KEY, how="anti", nulls_equal=True)).height:
        with store.database.snapshot() as session:
            session.cursor.register("rare", rare_rollups(rare))
            more = [session.frame(sql.replace("{summary}", "rare"), period.start, period.end) for sql in queries]
            session.cursor.unregister("rare")
        levels, spells = (
            pl.concat([levels, more[0]], how="vertical_relaxed"),
            pl.concat([spells, more[1]], how="vertical_relaxed"),
        )

    def conformed(rows: pl.DataFrame, schema: Schema) -> pl.DataFrame:
        return service.history().renamed(rows[list(schema)].cast(pl.Schema(schema))).sort("time")

    return conformed(levels, LEVELS_SCHEMA), conformed(spells, SPELLS_SCHEMA)


def _levels_sql(end: datetime) -> str:
    """The counters of a link that is down stand still, and would pass for a low rate."""
    widths = " ".join(
        f"WHEN epoch_us(time) >= {epoch_us(floor_to(end - age, wider))} THEN {width // INSTANT}"
        for (width, age), wider in zip(STRETCHES, (HOUR, 6 * HOUR, DAY), strict=True)
    )
    return f"""SELECT device, port, queue, min(time) AS time, {_UNTIL} AS until,
            avg(rx_power_dbm) AS rx_power_dbm, avg(tx_power_dbm) AS tx_power_dbm,
            avg(fec_corrected / seconds) AS corrections, avg(raw_ber) AS raw_ber, avg(effective_ber) AS effective_ber,
            min(speed_gbps) AS speed_gbps, arg_max(speed_gbps, time) AS last_gbps, count(seconds) > 0 AS is_counted
        FROM rollups WHERE link_up IS DISTINCT FROM 0
        GROUP BY device, port, queue, epoch_us(time) - epoch_us(time) % CASE {widths} ELSE {DAY // INSTANT} END"""


def _spells_sql(least_errors: float) -> str:
    """Some switches count the symbols that FEC corrected as symbol errors, so those count only for want of better."""
    errors = "coalesce(greatest(crc_errors, fec_uncorrected), symbol_errors, rx_errors)"
    return f"""SELECT device, port, time, time + {HOUR // INSTANT} AS until, max(flaps) AS flaps,
            max(errors) FILTER (errors >= {least_errors}) AS errors, max(bin) FILTER (bin >= {WATCHED_BIN}) AS fec_bin
        FROM (SELECT device, port, epoch_us(time) // {HOUR // INSTANT} * {HOUR // INSTANT} AS time,
                sum(link_flaps) AS flaps, sum({errors}) / greatest(sum(seconds), 3600) AS errors,
                max(try_cast(queue[4:] AS INTEGER)) FILTER (fec_codewords > 0) AS bin
            FROM rollups WHERE link_flaps > 0 OR {errors} > 0 OR fec_codewords > 0 GROUP BY device, port, queue, 3)
        WHERE flaps > 0 OR errors >= {least_errors} OR bin >= {WATCHED_BIN} GROUP BY device, port, time"""


def as_csv(parts: Parts) -> bytes:
    """An item a row. A cell that holds several values has one a line."""
    rows = [
        {
            name: "\n".join(cell) if isinstance(cell, list) else cell
            for name, cell in item.model_dump(mode="json").items()
        }
        for item in parts.items
    ]
    columns = ["action", *(name for name in Item.model_fields if name != "action")]
    table = pl.DataFrame(rows, infer_schema_length=None) if rows else pl.DataFrame(schema=columns)
    return without_formulas(table[columns]).write_csv().encode()
