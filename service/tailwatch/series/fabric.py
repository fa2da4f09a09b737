"""The fabric as a whole, and whether its traffic is spread evenly over rails and over each switch's uplinks."""

import math

import polars as pl

from tailwatch.series.grid import MAX_SERIES, Answer, Grid, Source, with_gaps
from tailwatch.series.jobs import ports_of
from tailwatch.series.port_rows import port_rows
from tailwatch.service import Service

TOTALS = ("pause_frames_per_second", "xmit_wait_per_second", "ecn_per_second", "drops_per_second", "errors_per_second")
PEAKS = ("utilisation", "paused_share", "pausing_share", "queue_peak_bytes")
MAX_SWITCHES = 10
# Past this many rows, one minute stands for each bucket, and buckets widen.
MAX_ROWS = 2_000_000
# Uplinks that carry less than this are idle, and the ratio of their traffic is noise.
IDLE_GBPS = 0.1


def totals(service: Service, grid: Grid, device: str | None, job: str | None = None) -> Answer:
    """Counts added up over all ports, or a job's, and the worst port's utilisation, queue and pause."""
    grid, own = ports_of(service, grid, job)
    ports = port_rows(service, grid, {"device": device})
    frames, only = ({}, "") if own is None else ({"own": own}, "SEMI JOIN own USING (device, port)")
    figures = ", ".join([*(f"sum({name}) AS {name}" for name in TOTALS), *(f"max({name}) AS {name}" for name in PEAKS)])
    sql = f"SELECT time, {figures}, avg(utilisation) AS mean_utilisation FROM ports {only} GROUP BY time"
    moments, grid = ports.query(sql, (*TOTALS, *PEAKS), None, "", **frames), ports.relation.grid
    rows = moments.group_by(grid.bucket()).agg(pl.col(*TOTALS, "mean_utilisation").mean(), pl.col(PEAKS).max())
    return Answer(with_gaps(rows, grid), ports.source, grid.seconds)


def rails(service: Service, grid: Grid) -> Answer:
    nics = service.history().fabric(grid.span.end).ports.drop_nulls("rail")
    ports = nics.select("device", "port", series="rail " + pl.col("rail"))
    rows, grid, source = _over_ports(service, grid, None, ports, "avg(tx_gbps) AS tx_gbps")
    kept = rows["series"].unique().sort()
    rows = rows.filter(pl.col("series").is_in(kept.head(MAX_SERIES).implode()))
    return Answer(with_gaps(rows, grid), source, grid.seconds, len(kept) > MAX_SERIES)


def uplinks(service: Service, grid: Grid, device: str | None) -> Answer:
    """For the switches that were most uneven at any time."""
    ports = service.history().fabric(grid.span.end).ports.filter("is_uplink").select("device", "port", series="device")
    ratio = f"CASE WHEN count(tx_gbps) > 1 AND avg(tx_gbps) > {IDLE_GBPS} THEN max(tx_gbps) / avg(tx_gbps) END"
    rows, grid, source = _over_ports(service, grid, device, ports, f"{ratio} AS busiest_over_mean")
    switches = rows.group_by("series").agg(pl.col("busiest_over_mean").max()).drop_nulls()
    top = switches.sort("busiest_over_mean", "series", descending=[True, False]).head(MAX_SWITCHES)
    rows = rows.join(top, on="series", how="semi")
    return Answer(with_gaps(rows, grid), source, grid.seconds, switches.height > MAX_SWITCHES)


def _over_ports(
    service: Service, grid: Grid, device: str | None, ports: pl.DataFrame, figure: str
) -> tuple[pl.DataFrame, Grid, Source]:
    """`figure` over the `tx_gbps` of each series' ports, in each bucket."""
    rows = port_rows(service, grid, {"device": device})
    grid, source, only = rows.relation.grid, rows.source, ""
    moments = rows.relation.query("SELECT time, count(*) AS rows FROM samples GROUP BY time ORDER BY time")
    if moments["rows"].sum() > MAX_ROWS:
        buckets = max(1, math.floor(MAX_ROWS * moments.height / moments["rows"].sum()))
        grid, source = grid.at_least(grid.span.seconds / buckets), "sampled"
        chosen = moments.group_by(grid.bucket().alias("bucket")).agg(pl.col("time").min())["time"]
        only = "WHERE time IN ('{}')".format("', '".join(time.isoformat() for time in chosen))
    sql = f"SELECT time, series, {figure} FROM ports JOIN chosen_ports USING (device, port) GROUP BY time, series"
    return rows.query(sql, ["tx_gbps"], grid.bucket_sql, only, chosen_ports=ports), grid, source
