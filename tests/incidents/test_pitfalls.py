"""Mistakes that people have made in attributing slowdowns and idle time."""

import json

import numpy as np
import polars as pl
import pytest
from typer.testing import CliRunner

import tailwatch
from tailwatch.cli.main import app
from tailwatch.demo.simulator import Fault
from tests.incidents.clusters import (
    at,
    during,
    feed,
    gpu,
    incidents_of,
    links,
    origin,
    port,
    ring,
    seconds_of,
    simulate,
    stack,
)
from tests.support.shared import SHARED, needs_shared

HOSTS = ["a", "b", "c", "d"]
STAR = links(*((host, "mlx5_0", "leaf", f"to-{host}") for host in HOSTS))
SLOW = during(120, 240, 0.5, 0.2)


def storm(**nic):
    """Host c pauses the leaf, which then pauses host a for even longer."""
    return stack(
        port("c", "mlx5_0", 300, pause_tx_us=during(120, 240, 3e5), pause_rx_us=0, **nic),
        port("leaf", "to-c", 300, pause_rx_us=during(120, 240, 3e5), pause_tx_us=0),
        port("leaf", "to-a", 300, pause_tx_us=during(130, 240, 4e5), pause_rx_us=0),
        port("a", "mlx5_0", 300, pause_rx_us=during(130, 240, 4e5), pause_tx_us=0),
    )


def test_the_origin_sends_the_pauses_and_the_most_paused_port_is_a_victim():
    (incident,) = incidents_of({"collectives": ring(HOSTS, 300, transfer=SLOW), "ports": storm(), "links": STAR})
    assert (incident.cause, origin(incident), incident.culprits[0].rank) == ("pfc_storm", ("c", "mlx5_0"), 2)
    assert {one.device for one in incident.culprits if one.role == "victim"} == {"leaf", "a"}


def test_priority_rows_beside_whole_port_rows_count_once_and_name_the_priority():
    third = port("c", "mlx5_0", 300, queue="3", pause_tx_us=during(120, 240, 3e5))
    ports = stack(storm(), third, port("c", "mlx5_0", 300, queue="0", pause_tx_us=0))
    (incident,) = incidents_of({"collectives": ring(HOSTS, 300, transfer=SLOW), "ports": ports, "links": STAR})
    assert incident.culprits[0].queue == "3"
    assert float(incident.evidence[0].summary.split(" for ")[1].split("%")[0]) == pytest.approx(30, abs=4)


def test_saturated_and_absent_counters_clear_nothing():
    stuck = port("leaf", "to-c", 300, tx_bytes=1e9).with_columns(xmit_wait=pl.lit(2**32 - 1, pl.UInt64))
    (incident,) = incidents_of({"collectives": ring(HOSTS, 300, transfer=SLOW), "ports": stuck, "links": STAR})
    assert incident.cause == "unexplained"
    assert "leaf to-c" in incident.not_checked[0]
    assert {"pfc_storm", "link_errors"} <= {note.split(":")[0] for note in incident.not_checked}
    assert not any(note.startswith(("pfc_storm", "link_errors")) for note in incident.ruled_out)


def test_two_gpus_that_share_a_nic_name_the_host_and_both_nics():
    groups = [
        ring(HOSTS, 130, comm=str(n), gpu=n, transfer=lambda _, n=n: 0.4 if n in (2, 3) else 0.2) for n in range(8)
    ]
    load = {("b", 2): 2, ("b", 3): 0}
    ports = [port(host, f"mlx5_{n}", 130, tx_bytes=5e9 * load.get((host, n), 1)) for host in HOSTS for n in range(8)]
    cabling = links(*((host, f"mlx5_{n}", f"rail{n}", host) for host in HOSTS for n in range(8)))
    (incident,) = incidents_of({"collectives": stack(*groups), "ports": stack(*ports), "links": cabling})
    assert [(one.device, one.port) for one in incident.culprits[:2]] == [("b", "mlx5_2"), ("b", "mlx5_3")]


def test_slow_pairs_accuse_the_host_that_they_share_and_leave_open_what_they_cannot_tell():
    speeds = {"AB": 49.4, "CD": 88.4, "EF": 49.3, "DA": 49.3, "GB": 86.8}
    pairs = [ring(list(pair), 130, comm=pair, transfer=lambda _, s=speed: 10 / s) for pair, speed in speeds.items()]
    (incident,) = incidents_of({"collectives": stack(*pairs)})
    assert [(one.device, one.role) for one in incident.culprits] == [
        ("A", "origin"),
        ("E", "suspect"),
        ("F", "suspect"),
    ]


def test_a_nic_that_is_slow_from_the_start_holds_its_only_ring_to_its_speed():
    ports = [
        port(host, "mlx5_0", 130, tx_bytes=1e9, gauges={"speed_gbps": lambda _, h=host: 75 if h == "b" else 150})
        for host in HOSTS
    ]
    (incident,) = incidents_of({"collectives": ring(HOSTS, 130), "ports": stack(*ports), "links": STAR})
    assert (incident.cause, origin(incident)) == ("link_degraded", ("b", "mlx5_0"))
    assert incident.slowdown == pytest.approx(1.2 / 1.1, abs=0.005), "half of each 0.2 s transfer, in a step of 1.2 s"


def test_gpus_at_full_utilisation_that_wait_are_all_lost_and_the_idle_one_is_the_suspect():
    gpus = [
        gpu(host, 0, 300, util=during(0, 120 if host == "d" else 999, 1.0, 0.0), tensor_active=during(0, 120, 0.4, 0.0))
        for host in HOSTS
    ]
    (incident,) = incidents_of({"collectives": ring(HOSTS, 120), "gpus": stack(*gpus)})
    assert (incident.cause, incident.culprits[0].rank, incident.end) == ("hang", 3, None)
    assert incident.lost_gpu_seconds == pytest.approx(4 * 180, rel=0.02)


def test_missing_records_are_no_hang_while_the_gpus_compute():
    gpus = [gpu(host, 0, 300, util=lambda _: 1.0, tensor_active=lambda _: 0.4) for host in HOSTS]
    assert incidents_of({"collectives": ring(HOSTS, 120), "gpus": stack(*gpus)}) == []


def test_garbage_collection_on_changing_ranks_accuses_neither_the_network_nor_a_host():
    def late(time, rank):
        return 1.5 * (120 <= time < 240 and rank == np.random.default_rng(int(time)).integers(4))

    marks = stack(*(port("leaf", f"to-{host}", 300, ecn_marked=5e4, tx_bytes=5e9) for host in HOSTS))
    (incident,) = incidents_of({"collectives": ring(HOSTS, 300, late=late), "ports": marks, "links": STAR})
    assert (incident.cause, incident.culprits) == ("straggler", [])
    assert incident.ruled_out[0].startswith("the network")


def test_dropped_records_and_skewed_clocks_change_neither_the_straggler_nor_the_cost():
    whole = ring(HOSTS, 300, late=lambda time, rank: 0.3 * (rank == 1 and 120 <= time < 240))
    skew = pl.col("rank").replace_strict({0: 2, 1: -2, 2: 0, 3: 1}) * pl.duration(seconds=1)
    damaged = whole.sample(fraction=0.7, seed=1).with_columns(pl.col("time") + skew)
    (clean,), (incident,) = incidents_of({"collectives": whole}), incidents_of({"collectives": damaged})
    assert origin(incident) == origin(clean) == ("b", None)
    assert incident.lost_gpu_seconds == pytest.approx(clean.lost_gpu_seconds, rel=0.15)


def test_an_exporter_that_refreshes_every_30_s_gives_that_resolution_and_a_lag():
    def activity(time):
        refreshed = time // 30 * 30
        return (0.5 if 160 <= refreshed < 280 else 0.8) + refreshed * 1e-5

    gpus = stack(*(gpu(host, 0, 300, every=1, sm_active=activity) for host in HOSTS))
    records = {"collectives": ring(HOSTS, 300, transfer=SLOW), "ports": storm(), "links": STAR, "gpus": gpus}
    (incident,) = incidents_of(records)
    assert incident.correlation.resolution_seconds == 30
    assert incident.correlation.lag_seconds == pytest.approx(40, abs=15)
    assert incident.correlation.coefficient > 0.9


def test_the_tail_of_inference_latency_is_an_incident_though_its_middle_stays():
    random = np.random.default_rng(0)
    times = np.sort(random.uniform(0, 360, 36_000))
    stalled = (times >= 150) & (times < 270) & (random.random(len(times)) < 0.025)
    took_us = random.lognormal(np.log(5e4), 0.15, len(times)) * np.where(stalled, 4, 1)
    requests = pl.DataFrame({"time": list(map(at, times)), "job": "chat", "name": "request", "duration_us": took_us})
    (incident,) = incidents_of({"timings": requests})
    assert (incident.jobs, incident.cause) == (["chat"], "unexplained")
    assert (seconds_of(incident.start), seconds_of(incident.end)) == pytest.approx((150, 270), abs=10)
    assert incident.slowdown < 1.1


def test_nothing_is_ruled_out_while_some_of_the_jobs_hosts_are_missing_from_the_cabling():
    _, records = simulate(Fault("pfc_storm", 150, 240, host=1), without=("placements", "gpus", "timings"))
    [right] = incidents_of(records)
    host = right.culprits[0].device
    records["collectives"] = records["collectives"].with_columns(pl.col("host").replace(host, "other-name"))
    notes = [(one.ruled_out, one.not_checked) for one in incidents_of(records) if "other-name" in str(one.not_checked)]
    assert notes
    assert not any(note.startswith("pfc_storm") for ruled_out, _ in notes for note in ruled_out)


def test_analyze_warns_of_a_job_that_stops_where_a_hang_cannot_be_told_from_an_end(tmp_path):
    stack(ring(["a", "b"], 100, job="stops"), ring(["c", "d"], 400)).write_parquet(tmp_path / "collectives.parquet")
    said = CliRunner().invoke(app, ["analyze", str(tmp_path)]).stderr
    assert "stops sent nothing after 00:01:40" in said
    assert "train" not in said


@pytest.mark.parametrize(("ratio", "seconds", "incidents"), [(1.15, 55, 0), (1.15, 120, 1), (1.5, 55, 1)])
def test_a_faint_slowdown_with_no_cause_must_last_longer_than_a_clear_one(ratio, seconds, incidents):
    rows = ring(["a", "b"], 400, transfer=during(200, 200 + seconds, 1.2 * ratio - 1, 0.2))
    assert len(incidents_of({"collectives": rows})) == incidents


def test_an_incident_counts_who_sent_data_while_it_lasted_and_silent_links_clear_nothing():
    calls, quiet = ring(HOSTS, 300, transfer=SLOW), {"tx_bytes": 1e9, "crc_errors": 0}
    ports = stack(*(port(host, "mlx5_0", 300, **quiet) for host in HOSTS))
    gpus = stack(*(gpu(host, 0, 300, util=lambda _: 1.0) for host in HOSTS))
    (whole,) = incidents_of({"collectives": calls, "ports": ports, "gpus": gpus, "links": STAR})
    assert [str(one) for one in whole.seen] == [f"4 of 4 {what} of train" for what in ("ranks", "GPUs", "links")]
    assert any(note.startswith("link_errors") for note in whole.ruled_out)

    held = pl.DataFrame({"job": "train", "host": HOSTS, "start": at(0), "gpus": 1})
    left = {"collectives": calls.remove(host="b"), "gpus": gpus.remove(host="c"), "placements": held}
    (part,) = incidents_of({**left, "ports": ports.remove(pl.col("time") > at(100), device="d"), "links": STAR})
    assert part.not_checked[-1] == (
        "it saw only 3 of 4 ranks of train; 3 of 4 GPUs of train (not: c GPU 0); 3 of 4 links of train (not: d mlx5_0)"
    )
    assert (part.cause, part.ruled_out) == (whole.cause, [])


def test_no_incident_is_said_only_of_the_jobs_that_were_seen(tmp_path):
    def analyzed(*flags):
        return CliRunner().invoke(app, ["analyze", str(tmp_path), *flags]).stdout

    ring(HOSTS, 300).write_parquet(tmp_path / "collectives.parquet")
    assert "No incident was found.\n" in analyzed()
    held = {"job": ["train", "mute"], "host": ["a", "e"], "start": at(0), "end": [at(900), at(300)]}
    pl.DataFrame(held).write_csv(tmp_path / "placements.csv")
    STAR.write_csv(tmp_path / "links.csv")
    seen = {one["what"]: one for one in json.loads(analyzed("--json"))["seen"]}
    assert seen["jobs"]["missing"] == ["mute has no step times", "train lacks 9.98 min of steps"]
    assert (seen["cabled ports"]["seen"], seen["cabled ports"]["expected"]) == (0, 8)
    assert "No incident was found. But it saw only 0 of 2 jobs (not: mute has" in analyzed()


def test_what_was_seen_does_not_change_from_tick_to_tick(service):
    simulator, records = simulate(Fault("pfc_storm", 150, 260, host=1), seconds=210)
    told = [feed(service, records), *(feed(service, simulator.advance(30)) for _ in range(5))]
    assert len({str(incident.seen) for (incident,) in told}) == 1
    assert [one.whole for one in told[0][0].seen] == [True] * 3 * len(told[0][0].jobs)


@needs_shared
def test_a_rank_that_finishes_before_a_paused_link_does_not_clear_the_network():
    case = SHARED / "cases" / "rail-pfc_storm-4"
    records = tailwatch.read(*case.glob("*.csv*"))
    link = pl.format("{} {}", "device", "port").is_in(["gpu-b03 mlx5_8", "su2-rail3 swp11"])
    (incident,) = incidents_of({**records, "ports": records["ports"].remove(link)})
    assert incident.cause == "unexplained"
    assert not any(note.startswith("the network") for note in incident.ruled_out)
