import polars as pl
import pytest
from polars.testing import assert_frame_equal

from tailwatch_pipelines.fabric.identity import IdentityOptions
from tailwatch_pipelines.fabric.joined import JoinedHistory
from tailwatch_pipelines.records import RECORDS
from tailwatch_pipelines.signals.ports import queue_signals
from tests.reports.rows import collective, history, link, sample, setting


def view(options=None, **records):
    return JoinedHistory(history(**records), IdentityOptions(**options or {}))


def inspected(host, time, **more):
    return collective(host, time, **{"job": "unknown", "job_guessed": True, **more})


def placed(job, host, start, end=None, **more):
    return {"job": job, "host": host, "start": start, "end": end, **more}


def column(view, record, name, **where):
    return view.read(record, columns=["time", name], where=where).sort("time")[name].to_list()


@pytest.mark.parametrize("record", RECORDS)
def test_consistent_records_are_unchanged(record):
    sent = history(
        ports=[sample("n1", "mlx5_0"), sample("leaf", "Ethernet1")],
        links=[link("n1", "mlx5_0", "leaf", "Ethernet1")],
        collectives=[collective("n1", gpu=0)],
        placements=[placed("other", "n1", 0)],
    )
    assert_frame_equal(JoinedHistory(sent, IdentityOptions()).read(record), sent.read(record))
    assert_frame_equal(view().read(record), RECORDS[record].empty())


def test_filters_find_every_spelling_and_nothing_else():
    ports = [sample("LEAF", "Et1/1", 0), sample("leaf.example.com", "Ethernet1/1", 1), sample("spine", "Et1/1", 2)]
    joined_view = view(ports=ports, links=[link("leaf", "Ethernet1/1", "n1", "mlx5_0")])
    assert joined_view.read("ports", columns=["tx_bytes"], where={"device": ["leaf"]}).shape == (2, 1)
    assert column(joined_view, "ports", "device", port=["Ethernet1/1"]) == ["leaf", "leaf"]


def test_a_changes_scope_uses_the_same_names():
    change = {"time": 0, "kind": "firmware", "scope": "n1.example.com gpu-*"}
    records = {"collectives": [collective("n1.example.com")], "placements": [placed("a", "n1", 0)]}
    assert column(view(changes=[change], **records), "changes", "scope") == ["n1 gpu-*"]


def test_a_nic_and_its_netdev_do_not_mix_their_byte_counts():
    nic = [sample("n1", "mlx5_0", t, tx_bytes=10**9 * (t + 1)) for t in range(3)]
    netdev = [sample("n1", "ens1", t + 0.5, tx_bytes=t, pause_rx_frames=7 * t) for t in range(3)]
    ports = view(ports=nic + netdev, settings=[setting("n1", "netdev", "ens1", "mlx5_0")]).read("ports")
    increases = queue_signals(ports)
    assert increases.select(pl.col("tx_bytes", "pause_rx_frames", "reset").sum()).row(0) == (2e9, 14, 0)


def test_a_renamed_source_continues_its_series():
    ports = [sample("leaf" if t < 2 else "leaf.example.com", "1", t, drops=t) for t in range(4)]
    assert column(view(ports=ports), "ports", "drops") == [0, 1, 2, 3]


def test_a_job_comes_from_the_placement_of_that_moment():
    placements = [placed("a", "N1", 10), placed("a", "N1", 10, 20), placed("b", "n1", 30), placed("c", "n1", 40)]
    rows = [inspected("n1.example.com", t) for t in (5, 10, 20, 35, 45)] + [collective("n1", 50, job="named")]
    joined_view = view(collectives=rows, placements=placements)
    assert column(joined_view, "collectives", "job") == ["unknown", "a", "unknown", "b", "c", "named"]
    assert column(joined_view, "collectives", "job", job=["b", "named"]) == ["b", "named"]
    assert column(joined_view, "collectives", "job", job=["unknown"]) == ["unknown"] * 2


def test_a_shared_host_is_resolved_by_gpu_or_folder_or_not_at_all():
    placements = [placed("a", "n1", 0, 99, gpu=0), placed("b", "n1", 0, 99, gpu=5)]
    rows = [inspected("n1", 1), inspected("n1", 2, gpu=5), inspected("n1", 3, job="a")]
    filled = view(collectives=rows, placements=placements).read("collectives").sort("time")
    assert filled.select("job", "gpu").rows() == [("unknown", None), ("b", 5), ("a", 0)]


def test_gpu_samples_and_timings_get_their_job():
    gpus = [{"time": t, "host": "n1", "gpu": t, "job": job} for t, job in enumerate([None, None, "own"])]
    step = {"time": 1, "host": "n1", "job": "logs", "job_guessed": True, "name": "step", "duration_us": 1.0}
    joined_view = view(gpus=gpus, timings=[step], placements=[placed("a", "n1", 0, gpu=1)])
    assert column(joined_view, "gpus", "job") == [None, "a", "own"]
    assert column(joined_view, "gpus", "gpu", job=["a"]) == [1]
    assert column(joined_view, "timings", "job", job=["a"]) == ["a"]


def test_job_labels_that_overlap_by_their_hold_hand_the_gpu_over():
    labels = [placed("a" if t < 60 else "b", "n1", t, t + 60, gpu=3) for t in range(0, 121, 30)]
    filled = view(placements=labels, collectives=[inspected("n1", t) for t in (10, 70, 900)]).read("collectives")
    assert filled.sort("time").select("job", "gpu").rows() == [("a", 3), ("b", 3), ("unknown", None)]


def test_benchmarks_neither_place_jobs_nor_are_placed():
    placements = [placed("bench", "n1", 0, run="r1"), placed("a", "n2", 0)]
    rows = [inspected("n1", 1), inspected("n2", 2, run="r2")]
    assert column(view(collectives=rows, placements=placements), "collectives", "job") == ["unknown"] * 2


@pytest.mark.parametrize(("in_order", "gpus"), [(False, [None] * 3), (True, [4, 6, 6])])
def test_ranks_take_gpus_in_order_only_when_the_user_says_so(in_order, gpus):
    rows = [
        inspected("n1", 1, comm="world", rank=8, pid=100),
        inspected("n1", 2, comm="world", rank=9, pid=101),
        inspected("n1", 3, comm="data", rank=0, pid=101),
    ]
    placements = [placed("a", "n1", 0, gpu=gpu) for gpu in (4, 6)]
    joined_view = view({"ranks_in_gpu_order": in_order}, collectives=rows, placements=placements)
    assert column(joined_view, "collectives", "gpu") == gpus


def test_a_links_gpu_comes_from_the_hosts_topology_never_from_its_number():
    links = [link("leaf", str(n), "n1", f"mlx5_{n}") for n in range(3)] + [link("n1", "mlx5_3", "leaf", "3", gpu=7)]
    nearest = [setting("n1", "gpu", gpus, nic) for nic, gpus in (("mlx5_0:1", "2"), ("mlx5_1", "0 1"), ("mlx5_3", "4"))]
    filled = view(links=links, settings=nearest).read("links").sort("a_port")
    assert filled["gpu"].to_list() == [2, None, None, 7]
