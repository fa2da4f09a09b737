"""Whole ports' rates, from the rollups or from raw samples."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from datetime import timedelta

import numpy as np
import polars as pl

from tailwatch.monitor.rollups import PORT_ROLLUPS
from tailwatch.series.grid import HOUR, MAX_RAW_ROWS, MINUTE, Grid, Source, floor
from tailwatch.series.relations import Filters, Relation, given, where
from tailwatch.service import Service
from tailwatch_pipelines.fabric.model import Fabric
from tailwatch_pipelines.records import PORT_COUNTERS, PORT_KEY, PORT_METRICS, REAL
from tailwatch_pipelines.signals import ports
from tailwatch_pipelines.signals.arrays import hashes_of, numbered, selected
from tailwatch_pipelines.signals.ports import CONCURRENT, ERROR_COUNTERS, LOW_IS_BAD, ROLLUP_SCHEMA
from tailwatch_pipelines.signals.samples import SHORTEST_OUTAGE

# From a whole port's gauges and its counters' rates a second.
FIGURES: Mapping[str, str] = {
    "tx_gbps": "tx_bytes * 8e-9",
    "rx_gbps": "rx_bytes * 8e-9",
    "speed_gbps": "coalesce(speed_gbps, cabled_gbps)",
    "utilisation": "tx_bytes * 8e-9 / nullif(coalesce(speed_gbps, cabled_gbps), 0)",
    "queue_peak_bytes": "greatest(queue_bytes, queue_peak_bytes)",
    "paused_share": "pause_rx_us * 1e-6",
    "pausing_share": "pause_tx_us * 1e-6",
    "pause_frames_per_second": "pause_rx_frames",
    "xmit_wait_per_second": "xmit_wait",
    "ecn_per_second": "ecn_marked",
    "drops_per_second": "drops",
    "errors_per_second": f"greatest({', '.join(ERROR_COUNTERS)})",
    "retransmits_per_second": "retransmits",
    "corrections_per_second": "fec_corrected",
    "rx_power_dbm": "rx_power_dbm",
}
_EXPRESSIONS = {name: pl.sql_expr(sql).cast(REAL).alias(name) for name, sql in FIGURES.items()}
# Scanning for one device's rows is far cheaper than loading them.
SCANNED_PER_LOADED = 20


@dataclass(frozen=True)
class PortRows:
    """Raw rows are bucketed on the relation's grid. Rollup rows keep their minute or hour."""

    relation: Relation
    fabric: Fabric
    # Without these, a query is spared a join each.
    has_queues: bool
    lacks_speeds: bool

    @property
    def source(self) -> Source:
        return self.relation.source

    def means(self, figures: Iterable[str], ids: pl.Series | None = None) -> pl.DataFrame:
        """A row for each port over the whole range, with an `id` by which to ask for only some."""
        only = "" if ids is None else f"WHERE hash(device, port) IN ({', '.join(map(str, ids)) or 'NULL'})"
        return self.query("SELECT * EXCLUDE time, hash(device, port) AS id FROM ports", figures, "NULL", only)

    def query(
        self, sql: str, figures: Iterable[str], bucket: str | None, only: str = "", **frames: pl.DataFrame
    ) -> pl.DataFrame:
        """`sql` selects from `ports`: `device`, `port`, the figures and `time`, which is the value of `bucket`, or else
        each row's own. `only` narrows the rows beforehand."""
        names = list(figures)
        metrics = _metrics_behind(names)
        rates = ", ".join(f"{_rate(name, bucket is not None)} AS {name}" for name in metrics)
        keys = f"{bucket or 'time'} AS time, device, port{', queue' * self.has_queues}"
        rows = f"(SELECT {keys}, {rates} FROM samples {only} {'GROUP BY ALL' if bucket else ''})"
        if self.has_queues:
            reported = ", ".join(f"any_value({name}) AS {name}" for name in metrics)
            queues = self.relation.query(f"SELECT device, port, queue, {reported} FROM samples GROUP BY ALL")
            frames["counting"] = ports.counting_queues(queues, metrics)
            rows = f"""(SELECT time, q.device, q.port, {", ".join(map(_over_queues, metrics))} FROM {rows} q
                JOIN counting c ON (q.device, q.port, q.queue) IS NOT DISTINCT FROM (c.device, c.port, c.queue)
                GROUP BY ALL)"""
        if self.lacks_speeds and "speed_gbps" in metrics:
            frames["cabled"] = self.fabric.ports["device", "port", "cabled_gbps"]
            rows += " LEFT JOIN cabled USING (device, port)"
        else:
            rows = f"(SELECT *, NULL AS cabled_gbps FROM {rows})"
        columns = ", ".join(f"({FIGURES[name]})::DOUBLE AS {name}" for name in names)
        return self.relation.query(f", ports AS (SELECT time, device, port, {columns} FROM {rows}) {sql}", **frames)


class RecentRows:
    """Rollups that are still in memory, where `means` takes half the time that it does in the database."""

    source: Source = "rollups"

    def __init__(self, rows: pl.DataFrame, fabric: Fabric) -> None:
        self.rows, self.fabric = rows, fabric
        self._series, examples = numbered(hashes_of(rows, PORT_KEY))
        self._names = selected(rows, PORT_KEY)[examples].with_columns(id=pl.struct(ports.PORT).hash())

    def means(self, figures: Iterable[str], ids: pl.Series | None = None) -> pl.DataFrame:
        rows, series, count, names = self.rows, self._series, self._names.height, list(figures)
        chosen = np.ones(count, np.bool_) if ids is None else self._names["id"].is_in(ids.implode()).to_numpy()
        metrics = _metrics_behind(names)
        if ids is not None:
            at = np.flatnonzero(chosen[series])
            rows, series = selected(rows, ["seconds", *metrics])[at], series[at]
        seconds, columns = rows["seconds"].to_numpy(), []
        for name in metrics:
            values, mean = rows[name].to_numpy().astype(np.float64, copy=False), np.full(count, np.nan)
            if name in PORT_COUNTERS:
                known = ~np.isnan(values)
                total, time = (np.bincount(series, np.where(known, part, 0), count) for part in (values, seconds))
                np.divide(total, time, out=mean, where=time > 0)
            else:
                np.fmax.at(mean, series, values)
            columns.append(pl.Series(name, mean[chosen], nan_to_null=True))
        whole = ports.whole_ports(self._names[np.flatnonzero(chosen)].hstack(columns), metrics, by=["id"]).lazy()
        cabled = self.fabric.ports.lazy().select(*ports.PORT, "cabled_gbps")
        figured = whole.join(cabled, on=ports.PORT, how="left").select(
            *ports.PORT, "id", *(_EXPRESSIONS[name] for name in names)
        )
        return figured.collect()


def recent_rows(service: Service, grid: Grid, filters: Filters) -> RecentRows | None:
    summaries, span = service.store.summaries, grid.whole
    if grid.seconds < MINUTE or not summaries.in_memory(PORT_ROLLUPS, span):
        return None
    rows = summaries.read(PORT_ROLLUPS, ROLLUP_SCHEMA, span, where(filters))
    # An hour that has a minute's row is not folded. A folded first hour would be stamped before the range.
    if rows["minutes"].max() != 1 or not (rows["time"] < floor(span.start, HOUR) + timedelta(hours=1)).any():
        return None
    return RecentRows(rows, service.history().fabric(grid.span.end))


def port_rows(service: Service, grid: Grid, filters: Filters) -> PortRows:
    raw = _from_samples(service, grid, filters)
    # A folded hour is stamped with its start, which may lie before the range.
    relation = raw or Relation.of_rollup(service.store, PORT_ROLLUPS, ROLLUP_SCHEMA, Grid(grid.span, HOUR), filters)
    tests = ("minutes = 60", "queue IS NOT NULL", "speed_gbps IS NULL")
    found = relation.query("SELECT " + ", ".join(f"EXISTS (FROM samples WHERE {test})" for test in tests))
    folded, has_queues, lacks_speeds = found.row(0)
    if raw is None:
        relation = replace(relation, grid=grid.at_least(HOUR if folded else MINUTE))
    return PortRows(relation, service.history().fabric(grid.span.end), has_queues, lacks_speeds)


def _metrics_behind(figures: Iterable[str]) -> list[str]:
    words = {word for name in figures for word in re.findall(r"\w+", FIGURES[name])}
    return [name for name in PORT_METRICS if name in words]


def _rate(metric: str, over_rows: bool) -> str:
    if metric not in PORT_COUNTERS:
        return f"max({metric})" if over_rows else metric
    if over_rows:
        return f"sum({metric}) / nullif(sum(if({metric} IS NULL, 0, seconds)), 0)"
    return f"{metric} / nullif(seconds, 0)"


def _over_queues(metric: str) -> str:
    """As `ports.over_queues`, of the queues that count."""
    adds_up = metric in PORT_COUNTERS and metric not in CONCURRENT
    together = "sum" if adds_up else "min" if metric in LOW_IS_BAD else "max"
    return f"{together}(q.{metric}) FILTER (c.{metric}) AS {metric}"


def _from_samples(service: Service, grid: Grid, filters: Filters) -> Relation | None:
    """None where the rollups serve better."""
    if not grid.reads_raw(service.store, "ports", MAX_RAW_ROWS * (SCANNED_PER_LOADED if given(filters) else 1)):
        return None
    metrics, around = _metrics_behind(FIGURES), grid.whole.widened(SHORTEST_OUTAGE)
    samples = service.history().read("ports", around, columns=["time", *PORT_KEY, *metrics], where=where(filters))
    if samples.height > 2 * MAX_RAW_ROWS:
        return None
    signals, counters = ports.queue_signals(samples, metrics), [name for name in metrics if name in PORT_COUNTERS]
    timed = [f"{name}_seconds" for name in counters]
    # Shorter buckets than the usual sampling interval would each hold only some of the ports.
    grid = grid.at_least(round(signals.select(pl.max_horizontal(0.0, pl.col(timed).median())).item()))
    sums = signals.group_by(grid.bucket(), *PORT_KEY).agg(map(ports.over_time, (*metrics, *timed)))
    # Counters may be sampled apart, so each is scaled to the bucket by its own time.
    scaled = (ports.rate(name) * grid.seconds for name in counters)
    return Relation(service.store, sums.with_columns(*scaled, seconds=pl.lit(grid.seconds, REAL), minutes=0), grid)
