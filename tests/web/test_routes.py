from datetime import timedelta

import polars as pl
import pytest

from tailwatch.web import picture
from tailwatch.web.picture import MOST_IN_A_TIER, fabric_picture
from tailwatch_pipelines.fabric.cabling import cabling_at
from tailwatch_pipelines.fabric.model import Fabric
from tailwatch_pipelines.incidents.results import Culprit, Hop, Incident
from tailwatch_pipelines.records import LINKS
from tests.support.service import SetClock, client_of, open_service


def test_the_shell_is_open_and_strict_but_a_picture_needs_the_token(tmp_path):
    with open_service(tmp_path, token="secret") as service, client_of(service) as client:
        policy = client.get("/").headers["content-security-policy"]
        assert "default-src 'none'; script-src 'self';" in policy
        assert "unsafe" not in policy
        script = client.get("/static/app.js")
        assert script.headers["content-type"].startswith("text/javascript")
        assert client.get("/static/app.js", headers={"If-None-Match": script.headers["etag"]}).status_code == 304
        assert {client.get(f"/static/{name}").status_code for name in ("..%2Freport.py", "%2E%2E", "x.js")} == {404}
        assert client.get("/api/v1/incidents/x/picture").status_code == 401


def clos(leaves, hosts_a_leaf, spines):
    down = [
        (f"leaf{leaf}", f"swp{n}", f"node{leaf}-{n}", "mlx5_0") for leaf in range(leaves) for n in range(hosts_a_leaf)
    ]
    up = [(f"leaf{leaf}", f"swp9{n}", f"spine{n}", f"swp{leaf}") for leaf in range(leaves) for n in range(spines)]
    links = LINKS.conform(pl.DataFrame(down + up, ["a_device", "a_port", "b_device", "b_port"], orient="row"))
    return Fabric(cabling_at(links, SetClock()()))


def incident_at(*culprits, path=()):
    fields = {"jobs": ["llm"], "slowdown": 2, "lost_gpu_seconds": 1, "cause": "pfc_storm", "confidence": 1}
    return Incident(id="i", start=SetClock()(), end=None, culprits=culprits, path=path, **fields)


def test_a_large_fabric_is_cut_down_to_the_way_from_the_origin_to_its_victims():
    link = {"device": "node37-5", "port": "mlx5_0", "peer_device": "leaf37", "peer_port": "swp5"}
    incident = incident_at(Culprit(**link), Culprit(device="leaf37", port="swp5", role="victim"), path=[Hop(**link)])
    drawn = fabric_picture(incident, clos(40, 16, 2), slowed=["node37-5", "node21-9"])
    assert drawn.omitted == {0: 640 - MOST_IN_A_TIER, 1: 40 - MOST_IN_A_TIER}
    assert {(cable.source, cable.target, cable.role) for cable in drawn.cables if cable.role != "other"} == {
        ("node37-5", "leaf37", "origin"),
        *(("leaf37", spine, "on_path") for spine in ("spine0", "spine1")),
        *((spine, "leaf21", "on_path") for spine in ("spine0", "spine1")),
        ("leaf21", "node21-9", "on_path"),
    }


@pytest.mark.parametrize("culprit", [Culprit(device="node0-0", rank=3), Culprit(device="uncabled", port="p")])
def test_no_path_is_drawn_for_a_fault_inside_a_host_or_outside_the_cabling(culprit):
    drawn = fabric_picture(incident_at(culprit), clos(2, 3, 2), slowed=["node0-0", "node1-1"])
    assert {cable.role for cable in drawn.cables} == {"other"}


@pytest.mark.parametrize("most_rows", [picture.MOST_ROWS, 800])
def test_the_tail_rises_with_the_incident_also_when_only_some_rows_are_read(cluster, monkeypatch, most_rows):
    monkeypatch.setattr(picture, "MOST_ROWS", most_rows)
    monkeypatch.setattr(picture, "MOST_POINTS", 20)
    monkeypatch.setattr(picture, "ROWS_A_POINT", 5)
    storm = cluster.store.results.overlapping("incidents", Incident)[0]
    tail, margin = picture.picture_of(storm, cluster.history()).tail[0], timedelta(seconds=15)
    points = [(time, value) for time, value in zip(tail.times, tail.values, strict=True) if value]
    before = [value for time, value in points if time < storm.start - margin]
    during = [value for time, value in points if storm.start + margin < time < storm.end - margin]
    assert min(during) > 1.5 * max(before)
