"""The worst ports, and one port in detail."""

from collections.abc import Mapping
from typing import Literal

import polars as pl

from tailwatch.series.grid import Answer, Grid, with_gaps
from tailwatch.series.port_rows import FIGURES, port_rows
from tailwatch.series.reuse import shared
from tailwatch.service import Service
from tailwatch_pipelines.history import Span

WorstBy = Literal["pause", "utilisation", "queue", "ecn", "drops", "errors"]
# A fabric reports some of these and not others. Ports are ranked by the first, then by the next.
RANKED_BY: Mapping[WorstBy, tuple[str, ...]] = {
    "pause": ("greatest(paused_share, pausing_share)", "pause_frames_per_second", "xmit_wait_per_second"),
    "utilisation": ("utilisation", "tx_gbps"),
    "queue": ("queue_peak_bytes",),
    "ecn": ("ecn_per_second",),
    "drops": ("drops_per_second",),
    "errors": ("errors_per_second",),
}
USUAL_LIMIT = 20


def worst(service: Service, span: Span, device: str | None, port: str | None, by: WorstBy, limit: int) -> Answer:
    """Ports that report nothing of the kind are left out."""
    ports, keys = port_rows(service, Grid.whole_range(span), {"device": device, "port": port}), ", ".join(RANKED_BY[by])
    order = "ORDER BY " + ", ".join([*(f"{key} DESC NULLS LAST" for key in RANKED_BY[by]), "device", "port"])
    # Every port is read for the figures that rank it, and only the worst for all of theirs.
    sql = f"SELECT hash(device, port) FROM ports WHERE coalesce({keys}) IS NOT NULL {order} LIMIT {limit + 1}"
    top = ports.query(sql, [name for name in FIGURES if name in keys], "NULL").to_series()
    only = f"WHERE hash(device, port) IN ({', '.join(map(str, top.head(limit))) or 'NULL'})"
    rows = ports.query(f"SELECT * EXCLUDE time FROM ports {order}", FIGURES, "NULL", only)
    peers = [(peer := ports.fabric.peer(end)) and " ".join(peer) for end in rows["device", "port"].iter_rows()]
    return Answer(rows.hstack([pl.Series("peer", peers, pl.String)]), ports.relation.source, None, len(top) > limit)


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
    ports = port_rows(service, grid, {"device": device, "port": port})
    grid = ports.relation.grid
    rows = ports.query("SELECT *, device || ' ' || port AS series FROM ports", FIGURES, grid.bucket_sql)
    return Answer(with_gaps(rows, grid), ports.relation.source, grid.seconds)
