"""What each port is for."""

import polars as pl

from tailwatch_pipelines.fabric.topology import NIC_NAME, Topology
from tailwatch_pipelines.records import FLAG


def port_roles(topology: Topology, ports: pl.DataFrame) -> pl.DataFrame:
    """By device and port: `is_cabled`, `cabled_gbps`, `is_nic`, `is_uplink` and `serves_gpus`.

    Without cabling, a port is a NIC if its device runs jobs or its name says so.
    """
    tiers = pl.DataFrame(list(topology.tiers.items()), {"device": pl.String, "tier": pl.Int64}, orient="row")
    cabling = topology.cabling.select("device", "port", "peer_device", "gpu", cabled_gbps="speed_gbps")
    known = (
        ports.select("device", "port")
        .join(cabling, on=["device", "port"], how="left")
        .join(tiers, on="device", how="left")
        .join(tiers.rename({"device": "peer_device", "tier": "peer_tier"}), on="peer_device", how="left")
    )
    is_cabled, tier = pl.col("peer_device").is_not_null(), pl.col("tier")
    is_nic = pl.coalesce(tier == 0, pl.col("port").str.contains(f"^{NIC_NAME.pattern}"))
    some_named = pl.col("gpu").is_not_null().any().over("device")
    return known.select(
        "device",
        "port",
        "cabled_gbps",
        is_cabled=is_cabled,
        is_nic=is_nic,
        is_uplink=((tier > 0) & (pl.col("peer_tier") > tier)).cast(FLAG).fill_null(False),
        serves_gpus=is_nic & is_cabled & (pl.col("gpu").is_not_null() | ~some_named),
    )
