"""The fabric as a whole, its worst ports, and one port in detail."""

from collections.abc import Mapping
from typing import Literal

import polars as pl

from tailwatch.series.cabling import cabled_ports
from tailwatch.series.grid import Answer, Grid, with_gaps
from tailwatch.series.port_rows import QUEUE_PEAK, RATES, port_rows, rate, whole_ports
from tailwatch.series.relations import Relation
from tailwatch.series.reuse import shared
from tailwatch.service import Service
from tailwatch_pipelines.history import Span

WorstBy = Literal["pause", "utilisation", "queue", "ecn", "drops", "errors"]
# A fabric reports some of these and not others. Ports are ranked by the first, then by the next.
RANKED_BY: Mapping[WorstBy, tuple[str, ...]] = {
    "pause": ("pause_share", "pause_frames_per_second", "xmit_wait_per_second"),
    "utilisation": ("utilisation", "tx_gbps"),
    "queue": ("queue_peak_bytes",),
    "ecn": ("ecn_per_second",),
    "drops": ("drops_per_second",),
    "errors": ("errors_per_second",),
}
TOTALS = ("pause_frames_per_second", "xmit_wait_per_second", "ecn_per_second", "drops_per_second", "errors_per_second")
FIGURES = f"{', '.join(map(rate, RATES))}, {QUEUE_PEAK} AS queue_peak_bytes, max(speed_gbps) AS speed_gbps"
UTILISATION = pl.when(pl.col("speed_gbps") > 0).then(pl.col("tx_gbps") / pl.col("speed_gbps"))


def totals(service: Service, grid: Grid, device: str | None) -> Answer:
    """Counts are added up over all ports. Utilisation, queue and pause are the worst port's."""
    relation = port_rows(service, grid, {"device": device})
    source, frames = "samples", {}
    if relation.query("SELECT 1 FROM samples WHERE speed_gbps IS NULL AND tx_bytes IS NOT NULL LIMIT 1").height:
        frames["cabled"] = cabled_ports(service, grid.span.end).select("device", "port", "cabled_gbps")
        source = """(SELECT * REPLACE (coalesce(speed_gbps, cabled_gbps) AS speed_gbps)
            FROM samples LEFT JOIN cabled USING (device, port))"""
    sums = ", ".join(f"sum({RATES[name]} / nullif(seconds, 0)) AS {name}" for name in TOTALS)
    either = ", ".join(f"coalesce(sum({n}) FILTER (whole), sum({n}) FILTER (NOT whole)) AS {n}" for n in TOTALS)
    used = f"{RATES['tx_gbps']} / nullif(seconds * speed_gbps, 0)"
    # A device may report a counter for its ports, for their queues, or for both, and it must count once.
    per_device = "device, " if relation.query("SELECT 1 FROM samples WHERE queue IS NOT NULL LIMIT 1").height else ""
    moments = relation.query(
        f""", parts AS (
            SELECT time, {per_device}queue IS NULL AS whole, {sums}, max({used}) AS top, sum({used}) AS used,
                count({used}) AS ports, {QUEUE_PEAK} AS peak,
                max({RATES["paused_share"]} / nullif(seconds, 0)) AS paused
            FROM {source} GROUP BY ALL
        ), devices AS (
            SELECT time, {per_device}{either}, max(top) AS top, max(paused) AS paused, max(peak) AS peak,
                coalesce(sum(used) FILTER (whole), sum(used)) AS used,
                coalesce(nullif(sum(ports) FILTER (whole), 0), sum(ports)) AS ports
            FROM parts GROUP BY ALL
        )
        SELECT time, {", ".join(f"sum({name}) AS {name}" for name in TOTALS)}, max(top) AS utilisation,
            sum(used) / nullif(sum(ports), 0) AS mean_utilisation, max(paused) AS paused_share,
            max(peak) AS queue_peak_bytes
        FROM devices GROUP BY ALL""",
        **frames,
    )
    grid = relation.grid
    rows = moments.group_by(grid.bucket()).agg(
        pl.col(*TOTALS, "mean_utilisation").mean(), pl.col("utilisation", "paused_share", "queue_peak_bytes").max()
    )
    return Answer(with_gaps(rows, grid), relation.source, grid.seconds)


def worst(service: Service, span: Span, device: str | None, port: str | None, by: WorstBy, limit: int) -> Answer:
    """Ports that report nothing of the kind are left out."""
    relation = port_rows(service, Grid.whole_range(span), {"device": device, "port": port})
    cabled = cabled_ports(service, span.end)
    needed = {"pause": ("paused_share", "pausing_share", *RANKED_BY["pause"][1:]), "utilisation": ("tx_gbps",)}
    scores = [rate(name) for name in needed.get(by, RANKED_BY[by]) if name in RATES]
    scores += {"queue": [f"{QUEUE_PEAK} AS queue_peak_bytes"], "utilisation": ["max(speed_gbps) AS speed_gbps"]}.get(
        by, []
    )
    ranked = _ranked(_by_port(relation, ", ".join(scores), "samples"), cabled, by)
    top = ranked.head(limit).select("device", "port")
    details = _by_port(relation, FIGURES, "samples SEMI JOIN top USING (device, port)", top=top)
    return Answer(_ranked(details, cabled, by), relation.source, None, ranked.height > limit)


def one_port(service: Service, grid: Grid, device: str | None, port: str | None, by: WorstBy) -> Answer:
    """Without both names, the worst port that fits what is given."""
    if device is None or port is None:
        rankings = (shared(service, worst, grid.span, device, port, key, 1).rows for key in (by, "utilisation"))
        found = next((rows for rows in rankings if rows.height), None)
        if found is None:
            return Answer(pl.DataFrame())
        device, port = found["device"][0], found["port"][0]
    relation = port_rows(service, grid, {"device": device, "port": port})
    queues = relation.query(f"SELECT {relation.grid.bucket_sql} AS time, queue, {FIGURES} FROM samples GROUP BY ALL")
    rows = whole_ports(queues, ["time"]).with_columns(device=pl.lit(device), port=pl.lit(port))
    rows = _with_cabling(rows, cabled_ports(service, grid.span.end)).with_columns(series=pl.lit(f"{device} {port}"))
    return Answer(with_gaps(rows, relation.grid), relation.source, relation.grid.seconds)


def _by_port(relation: Relation, figures: str, source: str, **frames: pl.DataFrame) -> pl.DataFrame:
    queues = relation.query(f"SELECT device, port, queue, {figures} FROM {source} GROUP BY ALL", **frames)
    return whole_ports(queues, ["device", "port"])


def _with_cabling(rows: pl.DataFrame, cabled: pl.DataFrame) -> pl.DataFrame:
    rows = rows.join(cabled, on=["device", "port"], how="left")
    if "speed_gbps" not in rows.columns:
        return rows
    return rows.with_columns(speed_gbps=pl.coalesce("speed_gbps", "cabled_gbps")).with_columns(utilisation=UTILISATION)


def _ranked(rows: pl.DataFrame, cabled: pl.DataFrame, by: WorstBy) -> pl.DataFrame:
    rows, keys = _with_cabling(rows, cabled), RANKED_BY[by]
    if by == "pause":
        rows = rows.with_columns(pause_share=pl.max_horizontal("paused_share", "pausing_share"))
    reported = rows.filter(pl.any_horizontal(pl.col(keys).is_not_null()))
    return reported.sort(*keys, "device", "port", descending=[*(True for _ in keys), False, False], nulls_last=True)
