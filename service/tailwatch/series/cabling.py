"""What the cabling says of each port."""

from datetime import datetime

import polars as pl

from tailwatch.service import Service


def cabled_ports(service: Service, at: datetime) -> pl.DataFrame:
    peer = pl.format("{} {}", "peer_device", "peer_port")
    ports = service.history().fabric(at).ports
    return ports.select("device", "port", "cabled_gbps", "is_uplink", peer=peer, nic_rail="rail")
