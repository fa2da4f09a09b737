import gzip
import io
import json
import re
import subprocess
import sys
import tarfile
import zipfile

import polars as pl
import pytest

from tailwatch.demo.simulator import Fault
from tailwatch.monitor.feedback import corrected_incidents
from tailwatch_pipelines.errors import InputError
from tailwatch_pipelines.incidents.results import Culprit
from tailwatch_pipelines.records import RECORDS, TEXT
from tests.incidents.clusters import at, feed, incidents_of, origin, simulate
from tests.reports.test_goodput import incident, placed, stay, tailwatch
from tests.support.service import TAILWATCH, client_of, kill, open_service, serving, store_records
from tests.support.shared import SHARED, needs_shared

LINK = Culprit(device="leaf1", port="swp1", peer_device="node1", peer_port="mlx5_0")


def slow(id, start=0, end=100, cause="link_errors", confidence=0.9):
    found = incident("a", start, end, end - start, cause, None if cause == "unexplained" else LINK, id=id)
    return found.model_copy(update={"confidence": confidence})


class Site:
    def __init__(self, service, client):
        self.service, self.client = service, client

    def analysed(self, *incidents):
        results = self.service.store.results
        results.delete("incidents", [one["id"] for one in self.get("incidents")["items"]])
        results.put("incidents", incidents)

    def say(self, id, cause, **found):
        answer = self.client.post(f"/api/v1/incidents/{id}/feedback", json={"cause": cause, **found})
        return answer.raise_for_status().json()

    def get(self, route, **params):
        return self.client.get(f"/api/v1/{route}", params=params).raise_for_status().json()

    def history(self, id):
        return [(one["cause"], one["stands"]) for one in self.get(f"incidents/{id}/feedback")["items"]]

    def lost(self):
        return {one["cause"]: one["lost_gpu_seconds"] for one in self.get("goodput")["by_cause"]}


@pytest.fixture
def site(tmp_path):
    with open_service(tmp_path / "data") as service, client_of(service) as client:
        store_records(service, {"placements": placed([stay("a", "node1", 0, 10_000, gpus=8)])})
        yield Site(service, client)


def test_feedback_corrects_goodput_and_parts_and_keeps_its_history_beside_the_answer(site):
    site.analysed(slow("one"))
    before = site.get("incidents/one")
    site.say("one", "none", by="night shift")
    assert site.lost() == {}
    given = site.say("one", "link_down", device="leaf9", port="swp9", comment="loose")
    assert (given["outcome"], given["answer"]["cause"]) == ("wrong_cause", "link_errors")
    assert site.lost() == {"link_down": 100}
    assert [one["name"] for one in site.get("goodput")["by_part"]] == ["leaf9 swp9"]
    assert [(one["device"], one["lost_gpu_seconds"]) for one in site.get("parts")["items"]] == [("leaf9", 100)]
    assert site.history("one") == [("link_down", True), ("none", False)]
    assert site.get("incidents/one") == before
    first = site.get("feedback", limit=1)
    assert [one["by"] for one in site.get("feedback", cursor=first["next"])["items"]] == ["night shift"]


def test_bad_feedback_is_refused(site):
    site.analysed(slow("one"))
    for body in ({}, {"cause": "gremlins"}, {"cause": "hang", "port": "p"}, {"cause": "hang", "devise": "x"}):
        assert site.client.post("/api/v1/incidents/one/feedback", json=body).status_code == 422
    assert site.client.post("/api/v1/incidents/two/feedback", json={"cause": "none"}).status_code == 404
    assert "give feedback" in site.client.get("/api/v1/incidents/one/case").json()["detail"]
    assert site.history("one") == []
    site.say("one", "link_errors")
    assert "raw_days" in site.client.get("/api/v1/incidents/one/case").json()["detail"]


def test_a_withdrawn_incident_keeps_its_feedback_and_takes_more(site):
    site.analysed(slow("one"))
    site.say("one", "link_errors")
    site.analysed()
    assert site.lost() == {"link_errors": 100}
    site.say("one", "none")
    assert (site.lost(), site.history("one")) == ({}, [("none", True), ("link_errors", False)])


def test_feedback_follows_an_incident_that_is_renamed_and_split(site):
    site.analysed(slow("one", 0, 200))
    site.say("one", "congestion")
    site.analysed(slow("early", 0, 100), slow("late", 100, 200), slow("other", 500, 550))
    assert site.lost() == {"congestion": 200, "link_errors": 50}
    site.say("late", "none")
    assert site.lost() == {"congestion": 100, "link_errors": 50}
    assert (site.history("early"), site.history("other")) == ([("congestion", True)], [])


def test_joined_incidents_keep_what_was_said_of_each_until_the_whole_is_judged(site):
    early, late = slow("early", 0, 100), slow("late", 200, 250)
    site.analysed(early, late)
    site.say("early", "none")
    site.say("late", "congestion")
    both = {"end": late.end, "intervals": early.intervals + late.intervals, "lost_gpu_seconds": 150}
    site.analysed(early.model_copy(update=both))
    assert site.lost() == {"congestion": 50}
    assert site.history("early") == [("congestion", True), ("none", True)]
    assert "judged differently" in site.client.get("/api/v1/incidents/early/case").json()["detail"]
    site.say("early", "link_errors")
    assert (site.lost(), site.get("accuracy")["overall"]["judged"]) == ({"link_errors": 150}, 1)


def test_feedback_survives_a_backup_a_crash_and_expiry(site, tmp_path):
    site.analysed(slow("one"))
    site.say("one", "congestion")
    with tarfile.open(fileobj=io.BytesIO(site.client.get("/api/v1/backup").content)) as backup:
        backup.extractall(tmp_path / "copy", filter="data")
    restored = open_service(tmp_path / "copy")
    Site(restored, client_of(restored)).say("one", "link_down")
    kill(restored)
    with open_service(tmp_path / "copy") as service, client_of(service) as client:
        service.store.results.expire(at(1e9))
        assert Site(service, client).history("one") == [("link_down", True), ("congestion", False)]


def test_accuracy_by_cause_and_confidence(site):
    said = [
        ("link_errors", 0.95, {"cause": "link_errors"}),
        ("link_errors", 0.95, {"cause": "link_errors", "device": "NODE1", "port": "mlx5_0"}),
        ("link_errors", 0.95, {"cause": "link_errors", "device": "leaf1", "port": "swp2"}),
        ("pfc_storm", 0.6, {"cause": "pfc_storm", "device": "node1"}),
        ("pfc_storm", 0.6, {"cause": "none"}),
        ("unexplained", 0, {"cause": "straggler", "device": "node1"}),
    ]
    incidents = [slow(str(n), 1000 * n, 1000 * n + 100, *one[:2]) for n, one in enumerate(said)]
    site.analysed(*incidents, slow("unjudged", 9000, 9100))
    outcomes = [site.say(n, **found)["outcome"] for n, (_, _, found) in enumerate(said)]
    assert outcomes == ["right", "right", "wrong_culprit", "wrong_culprit", "false_alarm", "explained"]
    found = site.get("accuracy")
    assert (found["incidents"], found["overall"]["judged"], found["overall"]["share_right"]) == (7, 6, 0.4)
    assert found["overall"]["interval"] == [0.118, 0.769]
    shares = {one["name"]: one["share_right"] for one in found["by_cause"] + found["by_confidence"]}
    assert shares == {"link_errors": 0.667, "pfc_storm": 0, "unexplained": None, "0.9 to 1": 0.667, "0.5 to 0.7": 0}
    assert site.get("accuracy", to=at(1500).isoformat())["overall"]["share_right"] == 1


def marked(record, rows):
    """Every name, and every empty column of text that does not steer the analysis, holds the word `acme`."""
    steering = ("op", "queue", "run", "instance", "origin", "a_kind", "b_kind")
    texts = [name for name, dtype in RECORDS[record].schema.items() if dtype == TEXT and name not in steering]
    rows = RECORDS[record].conform(rows)
    return rows.with_columns(
        pl.col(name).fill_null("").str.replace("^", "acme-")
        for name in texts
        if rows[name].count() or "guid" not in name
        if (record, name) != ("timings", "name")
    )


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """A real service, late data after the feedback, and the commands."""
    folder = tmp_path_factory.mktemp("export")
    records = simulate(Fault("pfc_storm", 120, 240, host=2))[1]
    records["changes"] = pl.DataFrame({"time": [at(-1500)], "kind": "x", "scope": "node0*", "to": "2"})
    records["settings"] = pl.DataFrame({"time": [at(-9000)], "device": "node02", "key": "k", "value": "v"})
    records = {name: marked(name, rows) for name, rows in records.items()}
    is_late = pl.col("time") > at(200)
    late = {name: records[name].filter(is_late) for name in ("collectives", "ports")}
    with open_service(folder / "data") as service, client_of(service) as client:
        (begun,) = feed(service, records | {name: records[name].filter(~is_late) for name in late})
        Site(service, client).say(begun.id, "congestion", by="acme", comment="acme")
        (storm,) = feed(service, late)
        assert [(one.cause, one.end) for one in corrected_incidents(service.store)] == [("congestion", storm.end)]
    with serving(folder) as client:
        url = ("--url", client.base_url)
        given = tailwatch("feedback", storm.id, "--cause", "pfc_storm", "--comment", "acme cable", *url).stdout
        assert re.search("pfc_storm +pfc_storm acme-node02 .* right +acme cable", given)
        assert "wrong cause (replaced)" in tailwatch("feedback", storm.id, *url).stdout
        assert "judged 1 of 1 incident" in tailwatch("accuracy", *url).stdout
        assert "| pfc_storm |" in tailwatch("goodput", "--markdown", *url).stdout
        tailwatch("case", storm.id, "--out", folder / "cases/storm", *url)
        with pytest.raises(InputError, match="not empty"):
            tailwatch("case", storm.id, "--out", folder / "cases/storm", *url)
        client.post(f"/api/v1/incidents/{storm.id}/feedback", json={"cause": "none"})
        harmless = zipfile.ZipFile(io.BytesIO(client.get(f"/api/v1/incidents/{storm.id}/case").content))
        assert json.loads(harmless.read("truth.json"))["cause"] == "none"
    return folder / "cases/storm", storm


def test_no_real_name_is_in_a_case(exported):
    files = {path.name: path.read_bytes() for path in exported[0].iterdir()}
    assert {"counters.csv.gz", "collectives.csv.gz", "links.csv", "changes.csv", "settings.csv"} < files.keys()
    for name, content in files.items():
        text = (gzip.decompress(content) if name.endswith(".gz") else content).decode()
        assert not re.search("acme|node|leaf|spine|mlx|swp|inc-", text), name


def test_a_case_shows_the_same_fault_under_its_new_names(exported):
    case, storm = exported
    truth, records = json.loads((case / "truth.json").read_text()), {}
    for path in case.glob("*.csv*"):
        record = RECORDS[path.name.split(".")[0].replace("counters", "ports")]
        records[record.name] = pl.read_csv(path, schema_overrides=dict(record.schema))
    (found,) = incidents_of(records)
    assert (found.cause, [origin(found)]) == (truth["cause"], [(c["device"], c["port"]) for c in truth["culprits"]])
    assert found.lost_gpu_seconds == pytest.approx(storm.lost_gpu_seconds, rel=0.01)
    assert sorted(job for job, ratio in truth["jobs_slowed"].items() if ratio > 1.1) == found.jobs


@needs_shared
def test_the_scorer_accepts_a_case(exported):
    command = [sys.executable, SHARED / "tools/score", "cases", "--cmd", TAILWATCH, "--data", exported[0].parent]
    done = subprocess.run(command, capture_output=True, text=True)
    assert "wholly right 1/1; false 0" in done.stdout
    assert done.returncode == 0, done.stdout


@pytest.mark.parametrize(
    ("place", "warning"),
    [
        ({"device": "NODE5"}, None),
        ({"device": "leaf1", "port": "swp1"}, None),
        ({"device": "nodde5"}, "no device named nodde5 is known; did you mean node5?"),
        ({"device": "leaf1", "port": "swp11"}, "no port swp11 of leaf1 is known; did you mean swp1?"),
    ],
)
def test_feedback_on_an_unknown_name_is_kept_and_says_so(site, place, warning):
    store_records(site.service, {"placements": placed([stay("b", "node5", 0, 10)])})
    site.analysed(slow("one"))
    given = site.say("one", "link_down", **place)
    assert given["warnings"] == ([f"the feedback is kept, but {warning}"] if warning else [])
    assert [one["device"] for one in site.get("feedback")["items"]] == [place["device"].lower()]
