"""Which cable was where at a given time."""

from datetime import datetime
from typing import NamedTuple

import polars as pl

from tailwatch_pipelines.history import EARLIEST

Port = tuple[str, str]

END_COLUMNS = ("device", "port", "kind", "guid")
PAIR = ["device", "port", "peer_device", "peer_port"]
# Streamed discovery comes a port at a time, so it is never a full list.
_STREAMED = pl.col("origin") == "streamed"
SEEN = (pl.col("origin") == "seen") | _STREAMED


class End(NamedTuple):
    """A cable, seen from one of its ports."""

    device: str
    port: str
    peer_device: str
    peer_port: str
    kind: str | None
    speed_gbps: float | None
    width: int | None
    rail: str | None
    plane: str | None
    gpu: int | None
    cable: str | None
    optic: str | None
    rack: str | None


def both_ends(links: pl.DataFrame) -> pl.DataFrame:
    """Each link twice, once from each end: `device`, `port`, `kind`, `guid` and the same with `peer_`."""
    views = [
        links.rename({f"{near}_{c}": c for c in END_COLUMNS} | {f"{far}_{c}": f"peer_{c}" for c in END_COLUMNS})
        for near, far in (("a", "b"), ("b", "a"))
    ]
    return pl.concat(views, how="diagonal")


def cabling_at(links: pl.DataFrame, time: datetime) -> pl.DataFrame:
    """The links in force at `time`, as `both_ends` gives them, one row a port.

    A link holds until a later one uses either of its ports. Cabling that was seen overrules a plan, which still
    supplies what discovery cannot know, such as the rail, the GPU and the rack. Discovery is stamped when it is read,
    not when the cable went in, so a device's first one also holds before its time, unless a dated link says otherwise.
    """
    seen, dated = SEEN.fill_null(False), pl.col("time").is_not_null()
    later = (pl.col("time") > time).fill_null(False)
    listing = ("a_device", pl.when(_STREAMED).then("a_port"))
    first_discovery = seen & (pl.col("time") == pl.col("time").filter(seen).min().over(listing))
    standing = pl.when(later).then(1).when(seen).then(3).when(dated).then(2).otherwise(0)
    # Of two later discoveries, the earlier is nearer to `time`.
    age = pl.col("time").fill_null(EARLIEST).dt.epoch("us") * pl.when(later).then(-1).otherwise(1)
    ends = both_ends(links.filter(~later | first_discovery).with_row_index("row"))
    ends = ends.sort(standing, age, *PAIR, "row").drop("row").with_row_index("precedence")
    merged = ends.group_by(PAIR).agg(pl.all().drop_nulls().last())
    latest = merged.sort("precedence").unique(["device", "port"], keep="last").drop("precedence")
    return latest.join(latest, left_on=PAIR, right_on=PAIR[2:] + PAIR[:2], how="semi").sort("device", "port")


def recablings(links: pl.DataFrame) -> list[datetime]:
    """When a port's link differs from its last one, in order. Discovery that only repeats itself is no recabling."""
    ends = both_ends(links.drop_nulls("time")).sort("time")
    link = pl.struct(pl.exclude("time")).hash()
    moved = ends.filter(link.ne_missing(link.shift().over("device", "port", "origin")))
    return moved["time"].unique().sort().to_list()


def vanished(links: pl.DataFrame, time: datetime) -> pl.DataFrame:
    """Links that discovery saw once but no longer lists, as PAIR from both ends. `cabling_at` keeps them, because a
    dead link is still where its cable is.

    A later discovery is a full list of a device's links when it repeats more than half of them, and comes from that
    device (the `a` end) or from a sweep of the whole subnet (which gives GUIDs).
    """
    seen = links.filter(SEEN, ~_STREAMED, pl.col("time") <= time).with_columns(reporter="a_device")
    own = (pl.col("device") == pl.col("reporter")) | pl.col("guid").is_not_null()
    ends = both_ends(seen).group_by(PAIR).agg(pl.col("time").max(), reported=pl.col("time").filter(own).max())
    current = (pl.col("time") >= pl.col("reported").max().over("device")).fill_null(True)
    listed = ends.with_columns(current=current).with_columns(
        full=2 * pl.col("current").sum().over("device") > pl.col("port").n_unique().over("device")
    )
    gone = listed.filter("full", ~pl.col("current")).select(PAIR)
    mirrored = gone.select(device="peer_device", port="peer_port", peer_device="device", peer_port="port")
    return pl.concat([gone, mirrored]).unique()


def nic_gpus(settings: pl.DataFrame) -> dict[Port, list[int]]:
    """The GPUs that a host's latest `nvidia-smi topo -m` puts nearest to each NIC; without one, NCCL's choice."""
    is_topology = pl.col("run").is_null()
    latest = (
        settings.filter(pl.col("key") == "gpu", pl.col("port").is_not_null())
        .filter(is_topology | ~is_topology.any().over("device"))
        .sort("time")
        .unique(["device", "port"], keep="last")
        .select("device", "port", pl.col("value").str.extract_all(r"[0-9]{1,9}"))
    )
    return {(device, port): sorted(map(int, gpus)) for device, port, gpus in latest.iter_rows() if gpus}
