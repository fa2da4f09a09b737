"""Ports as rows of increases over `seconds`, from the rollups or from raw samples, and the rates that they give."""

from collections.abc import Mapping

import polars as pl

from tailwatch.monitor import rollups
from tailwatch.series.grid import HOUR, MAX_RAW_ROWS, MINUTE, Grid
from tailwatch.series.relations import Filters, Relation, given, where
from tailwatch.service import Service
from tailwatch_pipelines.fabric.rates import counter_increases
from tailwatch_pipelines.records import PORT_KEY, REAL
from tailwatch_pipelines.signals.samples import SHORTEST_OUTAGE

ERROR_COUNTERS = ("rx_errors", "crc_errors", "symbol_errors", "fec_uncorrected")
# What each figure is the rate of. One bad frame shows in several error counters, so their largest stands for them.
RATES: Mapping[str, str] = {
    "tx_gbps": "tx_bytes * 8e-9",
    "rx_gbps": "rx_bytes * 8e-9",
    "paused_share": "pause_rx_us * 1e-6",
    "pausing_share": "pause_tx_us * 1e-6",
    "pause_frames_per_second": "pause_rx_frames",
    "xmit_wait_per_second": "xmit_wait",
    "ecn_per_second": "ecn_marked",
    "drops_per_second": "drops",
    "errors_per_second": f"greatest({', '.join(ERROR_COUNTERS)})",
    "retransmits_per_second": "retransmits",
}
COUNTERS = (
    "tx_bytes", "rx_bytes", "pause_rx_us", "pause_tx_us", "pause_rx_frames", "xmit_wait", "ecn_marked", "drops",
    "retransmits", *ERROR_COUNTERS,
)  # fmt: skip
GAUGES = ("queue_bytes", "queue_peak_bytes", "speed_gbps")
QUEUE_PEAK = "max(greatest(queue_bytes, queue_peak_bytes))"
# Priorities are paused at the same time, so their shares do not add up.
SHARES = ("paused_share", "pausing_share")
# Scanning for one device's rows is far cheaper than loading them.
SCANNED_PER_LOADED = 20


def port_rows(service: Service, grid: Grid, filters: Filters) -> Relation:
    """Raw rows are bucketed on the relation's grid. Rollup rows keep their minute or hour."""
    most = MAX_RAW_ROWS * (SCANNED_PER_LOADED if given(filters) else 1)
    if grid.reads_raw(service.store, "ports", most):
        columns, around = ["time", *PORT_KEY, *COUNTERS, *GAUGES], grid.whole.widened(SHORTEST_OUTAGE)
        samples = service.history().read("ports", around, columns=columns, where=where(filters))
        if samples.height <= 2 * MAX_RAW_ROWS:
            return _from_samples(service, grid, samples)
    # A folded hour is stamped with its start, which may lie before the range.
    hours = Relation.of_rollup(
        service.store, rollups.PORT_ROLLUPS, rollups.PORT_ROLLUPS_SCHEMA, Grid(grid.span, HOUR), {}
    )
    folded = isinstance(hours.rows, str) and hours.query("SELECT 1 FROM samples WHERE minutes = 60 LIMIT 1").height
    return Relation(service.store, hours.rows, grid.at_least(HOUR if folded else MINUTE), filters)


def has_queues(relation: Relation) -> bool:
    return not relation.query("SELECT 1 FROM samples WHERE queue IS NOT NULL LIMIT 1").is_empty()


def rate(name: str) -> str:
    """SQL for one port's figure, over the rows of a group."""
    return f"sum({RATES[name]}) / nullif(sum(if({RATES[name]} IS NOT NULL, seconds, 0)), 0) AS {name}"


def whole_ports(queues: pl.DataFrame, by: list[str]) -> pl.DataFrame:
    """From figures by queue: what the port reports of itself, or else what its queues report together."""
    if queues["queue"].null_count() == queues.height:
        return queues.drop("queue")
    figures = [name for name in queues.columns if name not in (*by, "queue")]

    def merged(name: str) -> pl.Expr:
        value = pl.col(name)
        together = pl.when(value.count() > 0).then(value.sum()) if name in RATES and name not in SHARES else value.max()
        return pl.coalesce(value.filter(pl.col("queue").is_null()).max(), together).alias(name)

    return queues.group_by(by).agg(map(merged, figures))


def _from_samples(service: Service, grid: Grid, samples: pl.DataFrame) -> Relation:
    increases = counter_increases(samples, COUNTERS)
    counters = [name for name in COUNTERS if name in increases.columns]
    # Shorter buckets than the usual sampling interval would each hold only some of the ports.
    interval = increases.select(pl.max_horizontal(0.0, *(pl.col(f"{name}_seconds").median() for name in counters)))
    grid = grid.at_least(round(interval.max().item() or 0))
    # Counters may be sampled apart, so each is scaled to the bucket by its own time.
    seconds = pl.lit(float(grid.seconds), REAL)
    scaled = [(pl.col(name).sum() / pl.col(f"{name}_seconds").sum() * seconds).fill_nan(None) for name in counters]
    rates = increases.group_by(grid.bucket(), *PORT_KEY).agg(*scaled, seconds=seconds)
    gauges = samples.group_by(grid.bucket(), *PORT_KEY).agg(pl.col(GAUGES[:2]).max(), pl.col("speed_gbps").min())
    rows = rates.join(gauges, on=["time", *PORT_KEY], nulls_equal=True)
    return Relation(
        service.store, pl.concat([pl.DataFrame(schema=rollups.PORT_ROLLUPS_SCHEMA), rows], how="diagonal"), grid
    )
