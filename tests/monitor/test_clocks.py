from datetime import timedelta

import polars as pl
import pytest

import tailwatch
from tailwatch.monitor.latencies import read_buckets
from tailwatch.reports import coverage_of
from tailwatch.series.outlook import outlook
from tailwatch_pipelines.history import Span
from tailwatch_pipelines.incidents.results import Incident
from tailwatch_pipelines.records import concat_records
from tests.incidents import dead_jobs as dead
from tests.support.rows import at, frame, ports
from tests.support.service import SetClock, open_service, store_records
from tests.support.serving import replica
from tests.support.shared import SHARED, needs_shared

DAY = 86_400


def job(seconds, ahead=lambda host, second: 0, hosts=4, **cells):
    """One collective a second, which each host stamps by its own clock."""
    shape = {"job": "train", "op": "AllReduce", "bytes": 2**20, "comm": "c", "nranks": hosts, "duration_us": 1000.0}
    rows = [
        {"time": at(s + ahead(rank, s)), "seq": s, "rank": rank, "host": f"node{rank}", **shape, **cells}
        for s in seconds
        for rank in range(hosts)
    ]
    return frame("collectives", rows)


def errors(service):
    """Each row's time as the analyses read it, less its true time."""
    rows = service.history().read("collectives")
    return rows.select("host", "seq", error=(pl.col("time") - at(0)).dt.total_seconds() - pl.col("seq"))


@pytest.mark.parametrize("offset", [15, -45, 240, -1200, 1800, -1800])
def test_a_host_is_read_in_true_time_also_after_a_restart(tmp_path, offset):
    with open_service(tmp_path) as service:
        store_records(service, {"collectives": job(range(1500), lambda host, _: offset * (host == 2))})
        service.monitor.catch_up(only=[])
    with open_service(tmp_path) as service:
        assert errors(service)["error"].to_list() == [0] * 6000
        assert service.store.watermark() == at(1499)
        where = {"host": ["node1"]}
        assert service.history().read("collectives", Span(at(60), at(70)), columns=["seq"], where=where).height == 10


def test_a_clock_that_is_ahead_does_not_make_stopped_data_look_fresh(tmp_path):
    with open_service(tmp_path, SetClock(at(900))) as service:
        store_records(service, {"collectives": job(range(601), lambda host, _: 240 * (host == 2))})
        service.monitor.catch_up(only=[])
        assert outlook(service).job_data_age_seconds == 300


def test_a_clock_that_jumps_and_is_mended_is_followed(tmp_path):
    def ahead(host, second):
        return 120 * (host == 1 and 300 <= second < 900)

    clock = SetClock(at(0))
    with open_service(tmp_path, clock) as service:
        for start in range(0, 1500, 60):
            clock.now = at(start + 60)
            store_records(service, {"collectives": job(range(start, start + 60), ahead)})
            service.monitor.catch_up(only=[])
        read = errors(service)
    assert set(read["error"]) == {0}
    # Only the two minutes that were stamped twice over are left out, of either side.
    assert set(range(1500)) - set(read.filter(host="node1")["seq"]) == set(range(780, 1020))


@pytest.mark.parametrize("counters_ahead", [120, 0])
def test_counters_are_moved_only_if_they_share_the_hosts_clock(service, counters_ahead):
    own = ports(range(counters_ahead, 600 + counters_ahead, 10), "node1")
    others = [ports(range(0, 600, 10), f"leaf{number}") for number in range(2)]
    collectives = job(range(600), lambda host, _: 120 * (host == 1))
    store_records(service, {"collectives": collectives, "ports": pl.concat([own, *others])})
    service.monitor.catch_up(only=[])
    times = service.history().read("ports", where={"device": ["node1"]})["time"]
    assert (times.min(), times.max()) == (at(0), at(590))
    (gap,) = [gap for gap in coverage_of(service, live=False).gaps if gap.kind == "clock_offset"]
    assert "node1 has a clock 120 s ahead" in gap.message


@pytest.mark.parametrize(
    "rows",
    [
        pytest.param(job(range(600), lambda host, _: 120 * host, hosts=2), id="two hosts disagree"),
        pytest.param(job(range(600)).remove(pl.col("host") == "node1", pl.col("seq") % 60 > 2), id="records are lost"),
        pytest.param(
            pl.concat([job(range(300)), job(range(300), lambda *_: 400).remove(host="node1")]), id="a restart"
        ),
        pytest.param(
            pl.concat([job(range(600)), job(range(600), lambda *_: 120, hosts=1, host="other")]),
            id="two groups share a name",
        ),
    ],
)
def test_no_clock_is_corrected_on_doubtful_evidence(service, rows):
    store_records(service, {"collectives": rows})
    service.monitor.catch_up(only=[])
    assert service.store.clock_steps == []


@pytest.mark.parametrize("ahead_for", [10, 600])
def test_the_watermark_returns_once_most_clocks_are_mended(tmp_path, ahead_for):
    clock = SetClock(at(0))
    with open_service(tmp_path, clock) as service:
        for second in range(0, 60 + ahead_for + 20, 10):
            clock.now, stamp = at(second), second + DAY * (60 <= second < 60 + ahead_for)
            store_records(service, {"ports": pl.concat(ports([stamp], f"leaf{number}") for number in range(4))})
        assert service.store.watermark() == clock.now
    with open_service(tmp_path, clock) as service:
        assert service.store.watermark() == clock.now


@needs_shared
@pytest.mark.parametrize(
    ("case", "host", "seconds", "cause", "culprit"),
    [("rail-pfc_storm-1", "gpu-b03", 120, "pfc_storm", "gpu-b04"), ("rail-hang-1", "gpu-a03", 240, "hang", "gpu-b05")],
)
def test_a_wrong_clock_changes_no_live_answer(tmp_path, case, host, seconds, cause, culprit):
    records = concat_records([tailwatch.read(SHARED / "cases" / case)])
    clock = SetClock(records["ports"]["time"].max() + timedelta(seconds=5))
    for name, owner in {"ports": "device", "gpus": "host", "collectives": "host"}.items():
        lead = pl.duration(seconds=seconds * (pl.col(owner) == host))
        records[name] = records[name].with_columns(pl.col("time") + lead)
    with open_service(tmp_path, clock) as service:
        store_records(service, records)
        service.monitor.tick()
        (incident,) = service.store.results.overlapping("incidents", Incident)
    assert (incident.cause, incident.culprits[0].device) == (cause, culprit)


@pytest.mark.parametrize("ahead", [240, -240])
@pytest.mark.parametrize("source", ["log", "dumps"])
def test_a_death_is_read_in_true_time(tmp_path, ahead, source):
    """A GPU of n1 fails at the stop. By n1's clock, its XID, timeouts and dumps are minutes from the others'."""
    stop = (dead.STOP - at(0)).total_seconds()
    calls = job(range(600), lambda host, _: stop - 600 + ahead * (host == 1)).with_columns(
        job=pl.lit("41"), host=pl.col("host").str.replace("node", "n")
    )
    files = {"calls.csv": calls.write_csv(), "sacct": dead.sacct(start=-610), "kernel": dead.xid("n1", ahead, 79)}
    if source == "log":
        files["slurm-41.out"] = dead.timeouts([0, 1, 4, 5, 6, 7]) + dead.timeouts([2], seconds=600 + ahead)
    else:
        waits = dead.entry("0", 9)
        late = waits | {"time_created_ns": waits["time_created_ns"] + ahead * 10**9}
        files |= dead.dumps({rank: [late if rank == 2 else waits] for rank in range(8) if rank != 3})
    (incident,) = dead.incidents_in(dead.write(tmp_path, files))
    (death,) = incident.deaths
    assert (death.blame, incident.culprits[0].device) == ("gpu", "n1")
    assert abs(death.start - dead.STOP) < timedelta(seconds=1)
    assert [one.time for one in death.timeline if "Xid" in one.summary] == [dead.STOP]
    dumped = [str(one) for one in incident.seen if "dumps" in one.what]
    assert dumped == ["7 of 8 ranks' dumps of 41 (not: rank 3)"] * (source == "dumps")


def test_latencies_on_a_wrong_clock_are_summarised_in_true_time(service):
    served = [replica(600, host=f"node{host}", start=at(120 * (host == 1))) for host in range(3)]
    calls = job(range(600), lambda host, _: 120 * (host == 1))
    store_records(service, {"collectives": calls, "latencies": pl.concat(served)})
    service.monitor.catch_up(only=["incidents"])
    rows = read_buckets(service.store, service.history(), Span(at(0), at(900)))
    assert rows.group_by("host").agg(first=pl.min("time"), last=pl.max("time")).drop("host").n_unique() == 1
    assert rows["host"].n_unique() == 3
