from datetime import timedelta

import polars as pl
import pytest

from tailwatch_pipelines.fabric.cabling import cabling_at
from tailwatch_pipelines.fabric.identity import IdentityOptions
from tailwatch_pipelines.fabric.join_cache import JoinCache
from tailwatch_pipelines.fabric.joined import JoinedHistory
from tailwatch_pipelines.fabric.model import Fabric
from tailwatch_pipelines.history import FrameHistory
from tailwatch_pipelines.records import LINKS
from tests.reports.rows import T0

HOSTS = [f"node{n}" for n in range(8)]
CLOS = [
    *((host, "mlx5_0", f"leaf{n // 2}", f"swp{n}") for n, host in enumerate(HOSTS)),
    *((f"leaf{n}", f"swp3{m}", f"spine{m}", f"swp{n}") for n in range(4) for m in range(2)),
]
TIERS = dict.fromkeys(HOSTS, 0) | {f"leaf{n}": 1 for n in range(4)} | {"spine0": 2, "spine1": 2}


def links(rows):
    return LINKS.conform(pl.DataFrame(rows, ["a_device", "a_port", "b_device", "b_port"], orient="row"))


def fabric_of(rows, *hosts):
    return Fabric(cabling_at(links(rows), T0), *hosts)


@pytest.mark.parametrize("gpu_hosts", [(), HOSTS])
@pytest.mark.parametrize(
    "strays",
    [
        [("ufm01", "mlx5_0", "spine0", "swp60")],
        [("mgmt-a", "eth1", "spine0", "swp60"), ("mgmt-a", "eth2", "spine1", "swp60")],
        [(f"storage{n}", f"mlx5_{m}", f"spine{m}", f"swp5{n}") for n in range(6) for m in range(2)],
        [(f"storage{n}", "mlx5_0", "leaf0", f"swp5{n}") for n in range(6)],
        [("MT4129 ConnectX7 Mellanox Technologies", "mlx5_0", "spine1", "swp60")],
        [("0xb83fd20300a1b2c4", "mlx5_0", "spine0", "swp60")],
    ],
    ids=["manager", "manager on two spines", "storage on spines", "storage on a leaf", "factory name", "guid"],
)
def test_a_host_that_does_not_compute_changes_no_tier(strays, gpu_hosts):
    fabric = fabric_of([*CLOS, *strays], (), gpu_hosts)

    assert {device: fabric.tiers[device] for device in TIERS} == TIERS
    assert all(fabric.is_host(stray[0]) for stray in strays)
    assert fabric.compute_hosts == set(HOSTS)
    assert fabric.siblings(("leaf0", "swp30")) == [("leaf0", "swp31")]


def test_traffic_climbs_only_as_far_as_it_must_and_never_between_planes():
    rows = []
    for plane in "ab":
        rows += [(f"h{n}", f"nic-{plane}", f"{plane}-leaf{n // 2}", f"p{n}") for n in range(8)]
        rows += [(f"{plane}-leaf{n}", "up", f"{plane}-spine{n // 2}", f"p{n}") for n in range(4)]
        rows += [(f"{plane}-spine{n}", "up", f"{plane}-core", f"p{n}") for n in range(2)]
    fabric = fabric_of(rows, [f"h{n}" for n in range(8)])

    def crossed(*hosts):
        footprint = fabric.footprint((host, None) for host in hosts)
        return [fabric.crosses(footprint, port) for port in (("h0", "nic-a"), ("a-leaf0", "up"), ("b-spine0", "up"))]

    assert crossed("h0") == [False, False, False]
    assert crossed("h0", "h1") == [True, False, False]
    assert crossed("h0", "h2") == [True, True, False]
    assert crossed("h0", "h7") == [True, True, True]
    assert crossed("h4", "h7") == [False, False, False]


def test_the_fabric_is_built_again_only_for_new_cabling():
    cache, hour = JoinCache(), timedelta(hours=1)

    def history(rows):
        return JoinedHistory(FrameHistory({"links": rows}), IdentityOptions(), cache)

    first = history(links(CLOS)).fabric(T0)
    assert history(links(CLOS)).fabric(T0 + 2 * hour) is first

    moved = links([("node0", "mlx5_0", "leaf3", "swp9")]).with_columns(time=pl.lit(T0 + hour))
    later = history(pl.concat([links(CLOS), moved]))
    assert later.fabric(T0).peer(("node0", "mlx5_0")) == ("leaf0", "swp0")
    assert later.fabric(T0 + hour).peer(("node0", "mlx5_0")) == ("leaf3", "swp9")
