from tailwatch_pipelines.fabric.cabling import cabling_at
from tailwatch_pipelines.fabric.topology import Topology
from tailwatch_pipelines.records import LINKS
from tests.incidents.clusters import START, links


def test_traffic_climbs_only_as_far_as_it_must_and_never_between_planes():
    rows = []
    for plane in "ab":
        rows += [(f"h{n}", f"nic-{plane}", f"{plane}-leaf{n // 2}", f"p{n}") for n in range(8)]
        rows += [(f"{plane}-leaf{n}", "up", f"{plane}-spine{n // 2}", f"p{n}") for n in range(4)]
        rows += [(f"{plane}-spine{n}", "up", f"{plane}-core", f"p{n}") for n in range(2)]
    topology = Topology(cabling_at(LINKS.conform(links(*rows)), START), [f"h{n}" for n in range(8)])

    def crossed(*hosts):
        footprint = topology.footprint((host, None) for host in hosts)
        return [topology.crosses(footprint, port) for port in (("h0", "nic-a"), ("a-leaf0", "up"), ("b-spine0", "up"))]

    assert crossed("h0") == [False, False, False]
    assert crossed("h0", "h1") == [True, False, False]
    assert crossed("h0", "h2") == [True, True, False]
    assert crossed("h0", "h7") == [True, True, True]
    assert crossed("h4", "h7") == [False, False, False]
