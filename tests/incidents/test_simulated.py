from dataclasses import replace

import polars as pl
import pytest

from tailwatch.demo.simulator import Collective, Fabric, Fault, Job, Rollout, Sampling
from tests.incidents.clusters import SMALL, incidents_of, origin, seconds_of, simulate

RAILS = Fabric(hosts=8, gpus_per_host=4)
FABRICS = {
    "rails": RAILS,
    "three tiers": Fabric(hosts=16, gpus_per_host=2, hosts_per_leaf=2, tiers=3),
    "two planes": replace(SMALL, planes=2),
    "infiniband": replace(SMALL, transport="infiniband"),
}


def fault(cause, start=120, end=240, **where):
    return Fault(cause, start, end, **{"host": 2, "gpu": 1} | where)


@pytest.mark.parametrize(
    ("fabric", "cause", "tier"),
    [
        ("rails", "link_down", 1),
        ("rails", "straggler", 0),
        ("rails", "hang", 0),
        ("three tiers", "pfc_storm", 0),
        ("three tiers", "pfc_storm", 2),
        ("three tiers", "congestion", 2),
        ("two planes", "ecmp_imbalance", 1),
        ("two planes", "link_degraded", 0),
        ("infiniband", "pfc_storm", 0),
        ("infiniband", "congestion", 0),
        ("infiniband", "link_errors", 0),
    ],
)
def test_cause_culprit_time_and_cost(fabric, cause, tier):
    planted = fault(cause, tier=tier)
    simulator, records = simulate(planted, fabric=FABRICS[fabric])
    (incident,) = incidents_of(records)
    assert incident.cause == cause
    assert origin(incident) in simulator.culprits(planted)
    assert seconds_of(incident.start) == pytest.approx(120, abs=10)
    assert seconds_of(incident.end) == pytest.approx(240, abs=10)
    assert incident.lost_gpu_seconds == pytest.approx(sum(simulator.lost_gpu_seconds.values()), rel=0.1)


@pytest.mark.parametrize(("host", "start"), [(3, 120), (4, 120), (4, 200)], ids=["two jobs", "one job", "staggered"])
def test_two_faults_at_once_are_two_incidents_that_share_the_cost(host, start):
    faults = fault("pfc_storm", end=330), fault("straggler", start, 280, host=host, gpu=2)
    simulator, records = simulate(*faults, fabric=RAILS, seconds=380)
    incidents = sorted(incidents_of(records), key=lambda incident: incident.cause)
    assert [(one.cause, origin(one)) for one in incidents] == [
        (one.cause, simulator.culprits(one)[0]) for one in faults
    ]
    assert seconds_of(incidents[1].start) == pytest.approx(start, abs=10)
    lost = sum(simulator.lost_gpu_seconds.values())
    assert sum(one.lost_gpu_seconds for one in incidents) == pytest.approx(lost, rel=0.1)


@pytest.mark.parametrize("cause", ["link_errors", "straggler"])
def test_a_slow_drift_does_not_become_the_baseline(cause):
    planted = fault(cause, 300, 1600, ramp_seconds=1200)
    simulator, records = simulate(planted, seconds=1500, without=["timings", "gpus"])
    (incident,) = incidents_of(records)
    assert (incident.cause, incident.end) == (cause, None)
    assert origin(incident) in simulator.culprits(planted)


@pytest.mark.parametrize("cause", ["straggler", "link_degraded", "pfc_storm"])
def test_slow_from_the_start_until_mended(cause):
    planted = fault(cause, 0, 200)
    simulator, records = simulate(planted, fabric=RAILS, without=["timings"])
    (incident,) = incidents_of(records)
    assert (incident.cause, seconds_of(incident.start)) == (cause, pytest.approx(0, abs=5))
    assert origin(incident) in simulator.culprits(planted)
    assert seconds_of(incident.end) == pytest.approx(200, abs=35)


def test_without_cabling_a_nic_is_named_but_a_switch_port_is_only_a_suspect():
    (storm,) = incidents_of(simulate(fault("pfc_storm"), without=["links"])[1])
    (errors,) = incidents_of(simulate(fault("link_errors"), without=["links"])[1])
    assert (origin(storm), storm.culprits[0].role) == (("node02", "mlx5_1"), "origin")
    assert (errors.cause, errors.culprits[0].role) == ("link_errors", "suspect")
    assert any("no cabling" in note for note in errors.not_checked)


@pytest.mark.parametrize("cause", ["congestion", "straggler"])
def test_step_timings_alone_are_enough(cause):
    simulator, records = simulate(fault(cause), without=["collectives"])
    (incident,) = incidents_of(records)
    assert incident.cause == cause
    assert origin(incident) in simulator.culprits(fault(cause))


def test_counters_once_a_minute():
    _, records = simulate(fault("pfc_storm", 240, 420), seconds=480, sampling=Sampling(60, 30))
    (incident,) = incidents_of(records)
    assert origin(incident) == ("node02", "mlx5_1")
    assert incident.correlation is None, "four samples are too few for a coefficient"


def test_no_cause_is_unexplained_unless_a_change_was_just_recorded():
    (unexplained,) = incidents_of(simulate(fault("unexplained"))[1])
    (changed,) = incidents_of(simulate(rollouts=[Rollout(120, "median")])[1])
    assert (unexplained.cause, unexplained.culprits) == ("unexplained", [])
    assert (changed.cause, changed.jobs) == ("change", ["job-0", "job-1"])


def test_checkpoints_warm_ups_new_mixes_and_finished_jobs_are_no_incidents():
    # On leaves of their own, since a heavier mix truly slows a job that shares its links.
    first, second = Job("first", range(4)), Job("second", range(4, 8))
    jobs = [
        replace(first, warmup_seconds=60, checkpoint_every_steps=80, checkpoint_seconds=90),
        replace(second, later_mixes=((150, (Collective("AllReduce", 40 * 2**30),)),), end=350),
        replace(second, name="next", start=450, warmup_seconds=30),
    ]
    assert incidents_of(simulate(jobs=jobs, seconds=700)[1]) == []


@pytest.mark.parametrize(("gib", "causes"), [(12, []), (200, ["congestion"])])
def test_a_new_neighbour_is_an_incident_only_when_it_takes_far_more_than_a_share(gib, causes):
    heavy = Job("new", range(1, 8, 2), start=200, mix=(Collective("AllReduce", gib * 2**30),))
    _, records = simulate(jobs=[Job("old", range(0, 8, 2)), heavy], seconds=320)
    assert [incident.cause for incident in incidents_of(records)] == causes


def test_benchmark_rows_and_guessed_times_are_not_production():
    _, records = simulate(fault("straggler"), without=["timings", "ports", "gpus"])
    rows = records["collectives"]
    assert incidents_of({"collectives": rows})
    assert incidents_of({"collectives": rows.with_columns(run=pl.lit("nccl-tests"))}) == []
    assert incidents_of({"collectives": rows.with_columns(time_guessed=True)}) == []


@pytest.mark.parametrize("cause", ["pfc_storm", "link_down", "congestion"])
def test_on_a_large_fabric_the_events_say_which_ports_to_read(monkeypatch, cause):
    monkeypatch.setattr("tailwatch_pipelines.conditions.telemetry.SMALL_FABRIC_PORTS", 40)
    planted = fault(cause, 200, 320)
    simulator, records = simulate(planted, fabric=RAILS, seconds=380)
    (incident,) = incidents_of(records)
    assert (incident.cause, origin(incident) in simulator.culprits(planted)) == (cause, True)
    assert any("only devices with events" in note for note in incident.not_checked)
