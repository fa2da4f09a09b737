from pathlib import Path
from typing import get_args

import pytest

from tailwatch.demo.simulator import Fault
from tailwatch_pipelines.incidents.results import Cause
from tailwatch_pipelines.incidents.runbooks import RUNBOOKS, runbooks_markdown
from tests.incidents.clusters import at, feed, simulate
from tests.support.service import client_of, open_service


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    faults = Fault("pfc_storm", 120, 240, host=2), Fault("straggler", 300, host=3)
    with open_service(tmp_path_factory.mktemp("routes"), incidents={"gpu_hour_price": 36}) as service:
        feed(service, simulate(*faults, seconds=400)[1])
        with client_of(service) as opened:
            yield opened


def items(client, route, **params):
    return client.get(f"/api/v1/{route}", params=params).raise_for_status().json()["items"]


def test_incidents_come_newest_first_a_page_at_a_time(client):
    first = client.get("/api/v1/incidents?limit=1").json()
    second = client.get("/api/v1/incidents", params={"cursor": first["next"]}).json()
    assert [page["items"][0]["cause"] for page in (first, second)] == ["straggler", "pfc_storm"]
    assert second["next"] is None


@pytest.mark.parametrize(
    "filters", [{"cause": "pfc_storm"}, {"device": "node02"}, {"state": "ended"}, {"to": at(250).isoformat()}]
)
def test_incident_filters(client, filters):
    assert [one["cause"] for one in items(client, "incidents", **filters)] == ["pfc_storm"]


def test_an_incident_an_event_and_a_runbook_by_id(client):
    incident, (event,) = items(client, "incidents")[0], items(client, "events", harmful=True, kind="pause_storm")
    assert client.get(f"/api/v1/incidents/{incident['id']}").json() == incident
    assert client.get(f"/api/v1/events/{event['id']}").json()["device"] == "node02"
    assert client.get(incident["runbook"]).json()["cause"] == "straggler"
    assert [client.get(f"/api/v1/{route}/none").status_code for route in ("incidents", "events")] == [404, 404]


def test_a_jobs_events_are_those_on_its_gpus_and_paths(client):
    assert [one["device"] for one in items(client, "events", job="job-0", kind="pause_storm")] == ["node02"]
    assert items(client, "events", job="job-1", device="node02") == []
    assert "was not found" in client.get("/api/v1/events?job=none").json()["detail"]


def test_events_sort_and_count(client):
    page = client.get("/api/v1/events?sort=oldest&count=true&device=NODE02").json()
    starts = [one["start"] for one in page["items"]]
    assert starts == sorted(starts) and page["total"] == len(starts) > 0
    harmful, harmless = (items(client, "events", harmful=harmful) for harmful in (True, False))
    assert harmful and harmless and len(harmful + harmless) == len(items(client, "events"))


def test_idle_periods_add_up_to_the_incidents_and_have_a_price(client):
    def lost(**period):
        return sum(one["lost_gpu_seconds"] for one in items(client, "idle", **period))

    early, late = lost(to=at(180).isoformat()), lost(**{"from": at(180).isoformat()})
    assert 0 < early < late
    assert early + late == pytest.approx(sum(one["lost_gpu_seconds"] for one in items(client, "incidents")), abs=0.5)
    (loss,) = items(client, "idle", cause="straggler")
    assert (loss["job"], loss["device"]) == ("job-1", "node03")
    assert loss["cost"] == pytest.approx(loss["lost_gpu_seconds"] / 100, abs=0.01)


def test_every_cause_has_a_runbook_and_the_page_is_in_step():
    assert list(RUNBOOKS) == list(get_args(Cause))
    assert (Path(__file__).parents[2] / "docs/runbooks.md").read_text() == runbooks_markdown()
