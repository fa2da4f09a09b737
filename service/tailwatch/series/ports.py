"""The worst ports, and one port in detail."""

from collections.abc import Mapping
from typing import Literal

import polars as pl

from tailwatch.series.cabling import cabled_ports
from tailwatch.series.grid import Answer, Grid, with_gaps
from tailwatch.series.port_rows import QUEUE_PEAK, RATES, SHARES, has_queues, port_rows, rate, whole_ports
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
SPEED, PEAK = "max(speed_gbps) AS speed_gbps", f"{QUEUE_PEAK} AS queue_peak_bytes"
FIGURES = ", ".join([*map(rate, RATES), PEAK, SPEED])
RANKING_FIGURES: Mapping[WorstBy, str] = {
    "pause": ", ".join(map(rate, (*SHARES, "pause_frames_per_second", "xmit_wait_per_second"))),
    "utilisation": f"{rate('tx_gbps')}, {SPEED}",
    "queue": PEAK,
    "ecn": rate("ecn_per_second"),
    "drops": rate("drops_per_second"),
    "errors": rate("errors_per_second"),
}
USUAL_LIMIT = 20


def worst(service: Service, span: Span, device: str | None, port: str | None, by: WorstBy, limit: int) -> Answer:
    """Ports that report nothing of the kind are left out."""
    relation = port_rows(service, Grid.whole_range(span), {"device": device, "port": port})
    cabled = cabled_ports(service, span.end)
    # Every port is read for the figures that rank it, and only the worst for all of theirs.
    ranked = _ranked(_by_port(relation, RANKING_FIGURES[by]), cabled, by)
    top = ranked.head(limit).select("device", "port")
    details = _by_port(relation, FIGURES, "SEMI JOIN top USING (device, port)", top=top)
    rows = _ranked(details, cabled, by).join(
        cabled.select("device", "port", "peer"), on=["device", "port"], how="left", maintain_order="left"
    )
    return Answer(rows, relation.source, None, ranked.height > limit)


def one_port(service: Service, grid: Grid, device: str | None, port: str | None, by: WorstBy) -> Answer:
    """Without both names, the worst port that fits what is given."""
    if device is None or port is None:
        rankings = (
            shared(service, worst, grid.span, device, port, key, USUAL_LIMIT).rows for key in (by, "utilisation")
        )
        found = next((rows for rows in rankings if rows.height), None)
        if found is None:
            return Answer(pl.DataFrame())
        device, port = found["device"][0], found["port"][0]
    relation = port_rows(service, grid, {"device": device, "port": port})
    queues = relation.query(f"SELECT {relation.grid.bucket_sql} AS time, queue, {FIGURES} FROM samples GROUP BY ALL")
    rows = whole_ports(queues, ["time"]).with_columns(device=pl.lit(device), port=pl.lit(port))
    rows = _with_utilisation(rows, cabled_ports(service, grid.span.end)).with_columns(series=pl.lit(f"{device} {port}"))
    return Answer(with_gaps(rows, relation.grid), relation.source, relation.grid.seconds)


def _by_port(relation: Relation, figures: str, only: str = "", **frames: pl.DataFrame) -> pl.DataFrame:
    if not has_queues(relation):
        return relation.query(f"SELECT device, port, {figures} FROM samples {only} GROUP BY ALL", **frames)
    queues = relation.query(f"SELECT device, port, queue, {figures} FROM samples {only} GROUP BY ALL", **frames)
    return whole_ports(queues, ["device", "port"])


def _with_utilisation(rows: pl.DataFrame, cabled: pl.DataFrame) -> pl.DataFrame:
    speeds = rows.join(cabled.select("device", "port", "cabled_gbps"), on=["device", "port"], how="left")
    speed = pl.coalesce("speed_gbps", "cabled_gbps")
    return speeds.with_columns(speed, utilisation=pl.when(speed > 0).then(pl.col("tx_gbps") / speed))


def _ranked(rows: pl.DataFrame, cabled: pl.DataFrame, by: WorstBy) -> pl.DataFrame:
    keys = RANKED_BY[by]
    if "speed_gbps" in rows.columns:
        rows = _with_utilisation(rows, cabled)
    if by == "pause":
        rows = rows.with_columns(pause_share=pl.max_horizontal("paused_share", "pausing_share"))
    reported = rows.filter(pl.any_horizontal(pl.col(keys).is_not_null()))
    return reported.sort(*keys, "device", "port", descending=[*(True for _ in keys), False, False], nulls_last=True)
