"""Whether traffic is spread evenly over rails, and over each switch's uplinks."""

import math

import polars as pl

from tailwatch.series.cabling import cabled_ports
from tailwatch.series.grid import MAX_SERIES, Answer, Grid, Source, with_gaps
from tailwatch.series.port_rows import port_rows, rate
from tailwatch.service import Service

MAX_SWITCHES = 10
# Past this many rows, one minute stands for each bucket, and buckets widen.
MAX_ROWS = 2_000_000
# Uplinks that carry less than this are idle, and the ratio of their traffic is noise.
IDLE_GBPS = 0.1


def rails(service: Service, grid: Grid) -> Answer:
    nics = cabled_ports(service, grid.span.end).drop_nulls("nic_rail")
    ports = nics.select("device", "port", series="rail " + pl.col("nic_rail"))
    rows, grid, source = _over_ports(service, grid, None, ports, "avg(tx_gbps) AS tx_gbps")
    kept = rows["series"].unique().sort()
    rows = rows.filter(pl.col("series").is_in(kept.head(MAX_SERIES).implode()))
    return Answer(with_gaps(rows, grid), source, grid.seconds, len(kept) > MAX_SERIES)


def uplinks(service: Service, grid: Grid, device: str | None) -> Answer:
    """For the switches that were most uneven at any time."""
    ports = cabled_ports(service, grid.span.end).filter("is_uplink").select("device", "port", series="device")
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
    relation = port_rows(service, grid, {"device": device})
    grid, source, only = relation.grid, relation.source, ""
    moments = relation.query("SELECT time, count(*) AS rows FROM samples GROUP BY time ORDER BY time")
    if moments["rows"].sum() > MAX_ROWS:
        buckets = max(1, math.floor(MAX_ROWS * moments.height / moments["rows"].sum()))
        grid, source = grid.at_least(grid.span.seconds / buckets), "sampled"
        chosen = moments.group_by(grid.bucket().alias("bucket")).agg(pl.col("time").min())["time"]
        only = "WHERE time IN ('{}')".format("', '".join(time.isoformat() for time in chosen))
    sql = f""", queues AS (
            SELECT {grid.bucket_sql} AS time, series, device, port, queue IS NULL AS whole, queue, {rate("tx_gbps")}
            FROM (FROM samples {only}) JOIN chosen_ports USING (device, port) GROUP BY ALL
        ), whole_ports AS (
            SELECT time, series, device, port, coalesce(sum(tx_gbps) FILTER (whole), sum(tx_gbps)) AS tx_gbps
            FROM queues GROUP BY ALL
        )
        SELECT time, series, {figure} FROM whole_ports GROUP BY time, series"""
    return relation.query(sql, chosen_ports=ports), grid, source
