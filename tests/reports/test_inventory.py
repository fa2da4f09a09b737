import pytest

from tailwatch_pipelines.errors import InputError
from tailwatch_pipelines.fabric.identity import IdentityOptions
from tailwatch_pipelines.fabric.joined import JoinedHistory
from tailwatch_pipelines.reports.inventory import Cluster
from tests.reports.fabrics import fabric
from tests.reports.rows import at, collective, history, link, setting

PLACEMENTS = [{"job": "wide", "host": host, "start": 0, "end": 100, "gpu": 1} for host in ("gpu-0-0", "gpu-1-0")] + [
    {"job": "narrow", "host": host, "start": 0, "gpu": 2} for host in ("gpu-0-1", "gpu-0-2")
]


def cluster(seconds=50, links=None, **records):
    sent = history(links=links or fabric(declared=True), **{"placements": PLACEMENTS} | records)
    return Cluster(JoinedHistory(sent, IdentityOptions()), at(seconds), at(seconds), IdentityOptions())


def find(cluster, device=None, port=None, gpu=None, job=None):
    return cluster.find(device, port, gpu, job, 100)


def test_from_port_to_gpu_and_back_under_any_spelling():
    [behind] = find(cluster(), "LEAF-0-1.example.com", "SWP0").items
    assert (behind.host, behind.nic, behind.gpus, behind.jobs) == ("gpu-0-0", "mlx5_3", [1], ["wide"])
    assert find(cluster(), "gpu-0-0", gpu=1).items == [behind]
    assert find(cluster(), job="wide").total == 2


def test_one_rail_is_another_nic_on_each_host_and_other_nics_are_left_out():
    schemes = {"a": ("mlx5_0", "mlx5_3", "mlx5_5", "mlx5_8"), "b": ("mlx5_0", "mlx5_1", "mlx5_4", "mlx5_5")}
    links = [link(h, nic, f"rail{r}", f"swp{ord(h)}") for h, nics in schemes.items() for r, nic in enumerate(nics)]
    links += [link("a", "mlx5_1", "storage", "swp1"), link("b", "mlx5_2", "storage", "swp2")]
    nearest = [setting(h, "gpu", r, nic) for h, nics in schemes.items() for r, nic in enumerate(nics)]
    known = cluster(links=links, settings=nearest, placements=[{"job": "j", "host": h, "start": 0} for h in schemes])
    assert [(i.host, i.nic, i.gpus) for i in find(known, "rail1").items] == [("a", "mlx5_3", [1]), ("b", "mlx5_1", [1])]
    assert known.drain("storage").jobs == []


def test_a_gpu_is_never_matched_to_a_nic_by_number():
    answer = find(cluster(links=fabric()), "gpu-0-0", gpu=0)
    assert answer.items == [] and "nvidia-smi topo -m" in answer.note


def test_draining_a_leaf_and_a_spine():
    assert [(j.job, j.effect, j.hosts) for j in cluster().drain("leaf-0-1").jobs] == [("wide", "attached", ["gpu-0-0"])]
    spine = cluster().drain("spine-0")
    assert [(j.job, j.effect) for j in spine.jobs] == [("wide", "transit")]
    assert {leaf.oversubscription for leaf in spine.leaves} == {1.333}


def test_jobs_are_those_of_the_time_asked_for():
    assert cluster(110).drain("leaf-0-1").jobs == []
    sampled = cluster(110, collectives=[collective("gpu-0-3", 105, job="unplaced", gpu=1)])
    assert [job.job for job in sampled.drain("leaf-0-1").jobs] == ["unplaced"]


def test_an_unknown_name_is_an_error_not_an_empty_answer():
    with pytest.raises(InputError, match="did you mean spine-0"):
        cluster().drain("spin-0")
    with pytest.raises(InputError, match="no cable is known on spine-0 swp99"):
        find(cluster(), "spine-0", "swp99")
