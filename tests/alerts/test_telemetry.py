import json

import pytest

LEAVES = [f"leaf{number}" for number in range(30)]


def test_sources_that_fall_silent_together_are_one_alert_until_the_last_is_back(bench):
    bench.run(150, "spine1", *LEAVES)
    assert bench.run(150, "spine1") == []
    [alert] = bench.run(90, "spine1")
    assert (alert.kind, alert.title) == ("telemetry", "No telemetry from leaf0, leaf1, leaf2 and 27 more")
    [alert] = bench.run(30, "spine1", *LEAVES[1:])
    assert (alert.state, alert.title) == ("firing", "No telemetry from leaf0")
    [alert] = bench.run(30, "spine1", *LEAVES)
    assert alert.state == "resolved"
    assert bench.told() == ["firing", "resolved"]


def test_losing_every_source_pages_and_a_restart_does_not_resolve_it(bench):
    bench.run(150, "leaf1")
    bench.run(240)
    bench.restart()
    assert [alert.state for alert in bench.run(600, step=120)] == ["firing"]
    assert bench.told() == ["firing"]


def test_the_services_own_downtime_is_not_held_against_its_sources(bench):
    bench.run(150, "leaf1", "leaf2")
    bench.clock.advance(hours=3)
    bench.restart()
    assert bench.turn() == []
    assert [alert.places for alert in bench.run(240, "leaf1")] == [[["leaf2"]]]


@pytest.mark.parametrize("lags", [[0], [50, 40, 30, 20, 10, 0], [86_400 - n for n in range(8)]])
def test_loading_files_is_not_streaming(bench, lags):
    for lag in lags:
        bench.hear("leaf1", lag=lag)
        bench.clock.advance(seconds=10 if lag < 100 else 30)
        bench.turn()
    assert bench.run(1200, step=300) == []


def test_a_slow_poll_is_given_three_of_its_own_periods(bench):
    assert bench.run(1800, "leaf1", step=300) == []
    assert bench.run(900, step=300) == []
    assert len(bench.run(300, step=300)) == 1


@pytest.mark.parametrize("placed", [True, False])
def test_a_finished_jobs_hosts_are_not_lost(bench, placed):
    hosts = ["node1", "node2"]
    if placed:
        bench.describe("placements", *({"job": "llm", "host": host, "start": bench.ago(60)} for host in hosts))
    bench.run(150, "leaf1", collectives=hosts, gpus=hosts)
    assert bench.run(600, "leaf1", step=60) == []


def test_a_host_whose_job_goes_on_without_it_is_lost(bench):
    hosts = ["node1", "node2"]
    bench.describe("placements", *({"job": "llm", "host": host, "start": bench.ago(60)} for host in hosts))
    bench.run(150, collectives=hosts, gpus=[*hosts, "idle3"])
    [alert] = bench.run(240, collectives=["node1"], gpus=["node1"])
    assert sorted(alert.members) == ["collectives/node2", "gpus/idle3", "gpus/node2"]


@pytest.mark.parametrize("sampled", [True, False])
def test_gpu_samples_that_stop_while_they_carry_a_jobs_label_are_lost(bench, sampled):
    stay = {"job": "llm", "host": "node1", "gpu": 0, "start": bench.ago(60), "end": bench.ago(-210)}
    bench.describe("placements", stay | {"sampled": sampled})
    bench.run(150, "leaf1", gpus=["node1"])
    assert [alert.members for alert in bench.run(240, "leaf1")] == [["gpus/node1"]] * sampled


def test_messages_lost_to_kafkas_retention_fire_for_an_hour(bench):
    for partition in range(3):
        note = {"topic": "counters", "partition": partition, "messages": 1200, "time": bench.clock().isoformat()}
        bench.store.state.put(f"kafka/lost/counters/{partition}", json.dumps(note).encode())
    [alert] = bench.turn()
    assert alert.evidence[2] == "1,200 messages of counters partition 2 expired before they were read"
    assert [alert.state for alert in bench.run(7200, step=1800)] == ["resolved"]
    assert bench.told() == ["firing", "resolved"]
