"""The overview is calm only on current, analysed data from every running job."""

from datetime import timedelta

import polars as pl
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tailwatch.alerts.ledger import ALERTS
from tailwatch.alerts.model import Alert
from tailwatch.series import reuse
from tailwatch_pipelines.incidents.results import Incident
from tests.support.service import SetClock, client_of, open_service, store_records

NOW = SetClock()()


def ago(seconds):
    return NOW - timedelta(seconds=seconds)


@pytest.fixture
def service(tmp_path, monkeypatch):
    monkeypatch.setattr(reuse, "COSTLY_SECONDS", 1e9)
    with open_service(tmp_path, SetClock()) as opened:
        yield opened


def send(service, analyse=True, **records):
    store_records(service, {name: pl.DataFrame(rows) for name, rows in records.items()})
    if analyse:
        service.monitor.catch_up(only=["derive", "incidents"])


def steps(job, first, last, every=10):
    return [
        {"time": ago(t), "job": job, "name": "step", "seq": (9_000 - t) // every, "duration_us": 1e6}
        for t in range(first, last, -every)
    ]


def told(service, **params):
    """The state, the reasons and the row. /metrics must give the same reasons."""
    client = client_of(service)
    [row] = client.get("/api/v1/series/outlook", params=params).json()["rows"]
    [family] = [f for f in text_string_to_metric_families(client.get("/metrics").text) if f.name.endswith("_tell")]
    assert params or {s.labels["reason"] for s in family.samples if s.value} == row["cannot_tell"].keys()
    return row["state"], set(row["cannot_tell"]), row


def open_incident(service, job, last_seen):
    fields = {"slowdown": 2, "lost_gpu_seconds": 1, "cause": "unexplained", "confidence": 0}
    one = Incident(id=job, start=ago(3_900), end=None, jobs=[job], last_seen=ago(last_seen), **fields)
    service.store.results.put("incidents", [one])


FRESH_PORT = [{"time": ago(9), "device": "leaf", "port": "1", "drops": 0}]


def test_a_fresh_port_says_nothing_of_a_job_whose_data_stopped(service):
    assert told(service)[:2] == ("unknown", {"no_job_data"})
    send(service, timings=steps("a", 4_000, 3_590), ports=FRESH_PORT)
    state, reasons, row = told(service)
    assert (state, reasons, row["job_data_age_seconds"]) == ("unknown", {"no_job_data"}, 3_600)
    open_incident(service, "a", 3_600)
    state, reasons, row = told(service)
    assert (state, reasons, row["headline"]) == ("unknown", {"jobs_unseen"}, "Cannot tell whether a job is slow")
    assert "a has no data since 2026-11-30 23:00:01 UTC" in row["detail"]


def test_every_running_job_must_be_seen_but_a_slow_one_is_slow_regardless(service):
    def placed(job, start, end=None):
        return {"job": job, "host": job, "start": ago(start), "end": end and ago(end)}

    others = [placed("ended", 3_000, 900), placed("starting", 60), placed("long ago", 10**7), placed("rare", 8_000)]
    send(service, timings=steps("a", 200, 0) + steps("rare", 8_000, 700, 1_200), placements=others)
    assert told(service)[:2] == ("calm", set())
    send(service, placements=[placed("mute", 3_000, -60)])
    state, _, row = told(service)
    assert (state, row["headline"]) == ("unknown", "Cannot tell for 1 of 3 jobs; no other is slow")
    assert (told(service, job="a")[0], told(service, job="nobody")[0]) == ("calm", "unknown")
    open_incident(service, "hung", 20)
    state, reasons, row = told(service)
    assert (state, reasons, row["slow_jobs"]) == ("slow", {"jobs_unseen"}, ["hung"])


def test_a_running_job_is_slow_until_its_regression_is_undone(service):
    send(service, timings=steps("a", 200, 0) + steps("b", 200, 0) + steps("ended", 4_000, 3_000))
    words = {"title": "", "summary": "", "cause": "nccl"}
    alert = Alert(id="r", kind="regression", state="firing", start=ago(3_500), jobs=["a", "ended"], **words)
    service.store.results.put(ALERTS, [alert])
    state, _, row = told(service)
    assert (state, row["slow_jobs"], row["detail"]) == ("slow", ["a"], "a (since a regression)")
    assert told(service, job="b")[0] == "calm"
    service.store.results.put(ALERTS, [alert.resolved(ago(10), "It was rolled back.")])
    assert told(service)[0] == "calm"


def test_nothing_is_calm_or_lost_while_a_load_waits_or_the_analysis_fails(service):
    def lost():
        return client_of(service).get("/api/v1/series/summary").json()["rows"][0]["lost_gpu_hours"]

    send(service, timings=steps("a", 200, 30), analyse=False)
    assert told(service)[:2] == ("unknown", {"analysis_behind"})
    send(service)
    send(service, timings=steps("a", 30, 0), analyse=False)
    assert (told(service)[0], lost()) == ("calm", 0)
    send(service, timings=steps("b", 3_000, 2_000), analyse=False)
    assert (*told(service)[:2], lost()) == ("unknown", {"analysis_behind"}, None)
    send(service)
    service.health.report("analysis incidents", "broken")
    assert told(service)[:2] == ("unknown", {"analysis_failing"})
