"""What the cabling says of each port."""

from datetime import datetime

import polars as pl

from tailwatch.series.reuse import shared
from tailwatch.service import Service
from tailwatch_pipelines.fabric.cabling import cabling_at
from tailwatch_pipelines.history import EARLIEST
from tailwatch_pipelines.records import FLAG, REAL, TEXT
from tailwatch_pipelines.reports.layout import Layout

SCHEMA = {"device": TEXT, "port": TEXT, "peer": TEXT, "cabled_gbps": REAL, "nic_rail": TEXT, "is_uplink": FLAG}
# New links or names make a new answer at once, so this only bounds how long an unused one is held.
KEPT_SECONDS = 3_600


def cabled_ports(service: Service, at: datetime) -> pl.DataFrame:
    times = service.store.read("links", columns=["time"])
    last_change = times.filter(pl.col("time") <= at).max().item() or EARLIEST
    return shared(service, _cabled_ports, last_change, len(times), service.store.names().height, seconds=KEPT_SECONDS)


def _cabled_ports(service: Service, at: datetime, *_versions: int) -> pl.DataFrame:
    layout = Layout(cabling_at(service.history().read("links"), at))
    uplinks = {end for switch in layout.switches for end in layout.uplinks(switch)}
    rows = [
        (
            end.device,
            end.port,
            f"{end.peer_device} {end.peer_port}",
            end.speed_gbps,
            end.rail if device in layout.hosts else None,
            end in uplinks,
        )
        for device, ends in layout.ends.items()
        for end in ends
    ]
    return pl.DataFrame(rows, SCHEMA, orient="row")
