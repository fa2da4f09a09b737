"""The fabric as a whole: counts added up over all ports, and the worst port's utilisation, queue and pause."""

import polars as pl

from tailwatch.series.cabling import cabled_ports
from tailwatch.series.grid import Answer, Grid, with_gaps
from tailwatch.series.port_rows import QUEUE_PEAK, RATES, has_queues, port_rows
from tailwatch.service import Service

TOTALS = ("pause_frames_per_second", "xmit_wait_per_second", "ecn_per_second", "drops_per_second", "errors_per_second")
PEAKS = ("utilisation", "paused_share", "queue_peak_bytes")
WITH_CABLED_SPEED = """(SELECT * REPLACE (coalesce(speed_gbps, cabled_gbps) AS speed_gbps)
    FROM samples LEFT JOIN cabled USING (device, port))"""


def totals(service: Service, grid: Grid, device: str | None) -> Answer:
    relation = port_rows(service, grid, {"device": device})
    source, frames = "samples", {}
    if relation.query("SELECT 1 FROM samples WHERE speed_gbps IS NULL AND tx_bytes IS NOT NULL LIMIT 1").height:
        source, frames = WITH_CABLED_SPEED, {"cabled": cabled_ports(service, grid.span.end)}
    moments = relation.query(_moments_sql(source, "time, device" if has_queues(relation) else "time"), **frames)
    grid = relation.grid
    rows = moments.group_by(grid.bucket()).agg(pl.col(*TOTALS, "mean_utilisation").mean(), pl.col(PEAKS).max())
    return Answer(with_gaps(rows, grid), relation.source, grid.seconds)


def _moments_sql(source: str, keys: str) -> str:
    """One row for each time. A device may report a counter for its ports, their queues or both, and it counts once."""
    used = f"{RATES['tx_gbps']} / nullif(seconds * speed_gbps, 0)"
    rates = ", ".join(f"sum({RATES[name]} / nullif(seconds, 0)) AS {name}" for name in TOTALS)
    once = ", ".join(f"coalesce(sum({n}) FILTER (whole), sum({n})) AS {n}" for n in (*TOTALS, "used", "ports"))
    sums = ", ".join(f"sum({name}) AS {name}" for name in TOTALS)
    peaks = ", ".join(f"max({name}) AS {name}" for name in PEAKS)
    return f""", parts AS (
            SELECT {keys}, queue IS NULL AS whole, {rates}, sum({used}) AS used, nullif(count({used}), 0) AS ports,
                max({used}) AS utilisation, max({RATES["paused_share"]} / nullif(seconds, 0)) AS paused_share,
                {QUEUE_PEAK} AS queue_peak_bytes
            FROM {source} GROUP BY ALL
        ), devices AS (SELECT {keys}, {once}, {peaks} FROM parts GROUP BY ALL)
        SELECT time, {sums}, {peaks}, sum(used) / sum(ports) AS mean_utilisation FROM devices GROUP BY ALL"""
