"""Deaths in the service: the ways in, the one incident and its one alert."""

from datetime import timedelta

import polars as pl
import pytest

from tailwatch.alerts.ledger import ALERTS
from tailwatch.alerts.model import Alert
from tailwatch.cli.job_sources import report_from
from tailwatch.config import Settings
from tailwatch.demo.simulator import Fault
from tailwatch.ingest import many_dumps
from tailwatch.ingest.loading import load_files
from tailwatch.jobs import report_of
from tailwatch.store import retention
from tailwatch.transports.kafka.decoding import MessageDecoder
from tailwatch.transports.shipping.shipper import Shipper
from tailwatch_pipelines.incidents.hangs import UNKNOWN_END
from tailwatch_pipelines.incidents.results import Incident
from tailwatch_pipelines.regressions.results import Group, Regression
from tests.incidents import dead_jobs as dead
from tests.incidents.clusters import at, feed, simulate
from tests.support.service import SetClock, client_of, open_service
from tests.transports.kafka.test_decoding import Message

DONE, WAITS = dead.entry("0", 8, state="completed"), dead.entry("0", 9)
FILES = {
    "slurm-41.out": dead.INITS + dead.steps() + "my password\n" + dead.timeouts([0, 1, 2, 3, 4, 6, 7]),
    "syslog": dead.kernel("n2", 0, "my password") + dead.xid("n2", 1, 79),
    **dead.dumps({rank: [DONE, WAITS][: 1 if rank == 5 else 2] for rank in range(8)}),
}


def results(service):
    service.monitor.catch_up(only=["derive", "incidents", "alerts"])
    return (
        service.store.results.overlapping(kind, model) for kind, model in (("incidents", Incident), (ALERTS, Alert))
    )


class Relay:
    def __init__(self, deliver):
        self.deliver = deliver

    def send(self, data, path, line_offset):
        assert b"password" not in data
        self.deliver(data, str(path))
        return []

    def close(self):
        pass


@pytest.mark.parametrize("way", ["http", "kafka"])
def test_what_is_shipped_is_one_incident_and_one_alert_until_the_job_runs_again(tmp_path, way):
    clock, seen = SetClock(dead.STOP + timedelta(seconds=610)), set()
    with open_service(tmp_path / "data", clock) as service, client_of(service) as client:

        def deliver(data, path):
            if way == "http":
                client.post("/api/v1/ingest", params={"name": path}, content=data).raise_for_status()
            else:
                message = Message(0, data, int(clock().timestamp() * 1000), (("path", path.encode()),))
                service.store.append(list(MessageDecoder(Settings()).batches([message], clock())))
            if path.endswith(("out", "syslog", "rank_7")):
                seen.update(one.id for found in results(service) for one in found)

        Shipper([str(dead.write(tmp_path / "job", FILES))], Relay(deliver), None, pytest.fail).run(False, 0)
        (incident,), (alert,) = results(service)
        assert (incident.jobs, dead.ranks(incident), incident.deaths[0].blame) == (["41"], [5], "gpu")
        assert service.store.read("dumps")["rank"].n_unique() == 8
        assert (alert.state, alert.live, alert.runbook) == ("firing", True, incident.deaths[0].next_step)
        assert seen == {incident.id, alert.id}
        clock.advance(minutes=5 if way == "http" else 31)
        if way == "http":
            deliver(dead.steps(700, 720).encode(), "slurm-41.out")
        (incident,), (alert,) = results(service)
        assert (alert.state, incident.deaths[0].restart_seconds) == ("resolved", 100 if way == "http" else None)


@pytest.fixture(scope="module")
def hung():
    return simulate(Fault("hang", 150, 9999, host=3), seconds=300)[1]


def test_a_death_joins_the_hang_that_was_seen_live(hung, tmp_path):
    with open_service(tmp_path, SetClock(at(305))) as service:
        (live,) = feed(service, hung)
        _, before = results(service)
        timeout = {"time": [at(300)], "job": live.jobs, "kind": "timeout", "text": "timed out", "waited_us": 149e6}
        feed(service, {"messages": pl.DataFrame(timeout)})
        (incident,), after = results(service)
    assert (incident.id, incident.culprits, incident.end) == (live.id, live.culprits, at(300))
    assert incident.lost_gpu_seconds == pytest.approx(live.lost_gpu_seconds, rel=0.1)
    assert [(one.id, one.state) for one in after] == [(one.id, "firing") for one in before]
    assert incident.deaths[0].state == "failed"


@pytest.mark.parametrize(("later", "is_closed"), [(timedelta(minutes=30), False), (timedelta(days=40), True)])
def test_an_old_hang_ends_where_its_data_ends(hung, tmp_path, later, is_closed):
    with open_service(tmp_path, SetClock(at(300) + later)) as service:
        (old,) = feed(service, hung)
        port = hung["ports"].filter(device=old.culprits[0].device).tail(1)
        feed(service, {"ports": port.with_columns(time=at(300) + later)})
        (incident,), alerts = results(service)
    assert incident.lost_gpu_seconds == pytest.approx(old.lost_gpu_seconds, rel=0.1)
    assert (incident.end is not None, UNKNOWN_END in incident.not_checked) == (is_closed, is_closed)
    assert not any(one.live for one in alerts if one.kind == "incident")


def test_a_hangs_cost_does_not_follow_other_sources_from_turn_to_turn(tmp_path):
    with open_service(tmp_path, SetClock(at(1200))) as service:
        feed(service, simulate(Fault("hang", 150, 9999, host=3), seconds=900)[1])
        for seconds in range(930, 1100, 30):
            far = {"time": [at(seconds)], "device": "far", "port": "1", "drops": 0}
            (incident,) = feed(service, {"ports": pl.DataFrame(far)})
    assert incident.end is None and at(880) < incident.last_seen <= at(900)


def test_dumps_alone_are_those_of_the_job_that_is_asked_for(service, tmp_path):
    folder = dead.write(tmp_path / "in", {name: data for name, data in FILES.items() if "rank" in name})
    report = report_from(service, "77", None, [str(folder)], None)
    assert (report.state, report.culprit.rank, report.gpus, report.lost_gpu_seconds) == ("hung", 5, 8, 4800)


def test_only_the_newest_messages_are_kept(tmp_path, monkeypatch):
    monkeypatch.setattr(retention, "MOST_REMAINS", 2)
    with open_service(tmp_path) as service:
        for text in "abc":
            feed(service, {"messages": pl.DataFrame({"job": ["j"], "kind": "xid", "text": text})})
        retention.Retention(service.store).expire()
    with open_service(tmp_path) as service:
        assert service.store.read("messages")["text"].to_list() == ["b", "c"]


def test_other_processes_load_dumps_alike(tmp_path, monkeypatch):
    monkeypatch.setattr(many_dumps, "WORTH_PROCESSES_BYTES", 1000)
    monkeypatch.setattr(many_dumps, "MOST_PROCESSES", 1)
    (incident,) = dead.incidents_in(
        dead.write(tmp_path, {name: data for name, data in FILES.items() if "rank" in name})
    )
    assert (dead.ranks(incident), len(dead.ranks(incident, "victim"))) == ([5], 7)


def test_a_report_lists_what_changes_did_to_its_job(service, tmp_path):
    def verdict(id, job, outcome):
        groups = [
            Group(job=name, op="step", verdict=own, bytes=None, nranks=None, p50_ratio=None, n_before=9, n_after=9)
            for name, own in ((job, outcome), ("other", "regression"))
        ]
        return Regression(id=id, time=dead.STOP, change=None, verdict="regression", replicated=True, groups=groups)

    service.store.results.put("regressions", [verdict("a", "41", "no_change"), verdict("b", "42", "regression")])
    load_files(service.ingestor, [dead.write(tmp_path / "in", {"sacct": dead.sacct()})])
    assert [(one.id, one.verdict) for one in report_of(service, "41").verdicts] == [("a", "no_change")]
