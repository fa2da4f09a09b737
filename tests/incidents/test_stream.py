import random
from datetime import timedelta
from itertools import pairwise

import polars as pl
import pytest

from tailwatch.demo.simulator import Fault
from tailwatch_pipelines.incidents import review
from tests.incidents.clusters import at, events_in, events_of, feed, incidents_of, seconds_of, simulate
from tests.support.service import open_service, store_records


def cut(records, start, end):
    """What was reported between two moments. A collective is reported when it ends."""

    def reported(rows):
        took = (
            pl.col("duration_us").cast(pl.Duration("us")) if "duration_us" in rows.columns else pl.duration(seconds=0)
        )
        return rows.filter((pl.col("time") + took).is_between(at(start), at(end), closed="left"))

    return {name: reported(records[name]) for name in ("collectives", "timings", "gpus", "ports") if name in records}


@pytest.fixture(scope="module")
def records():
    faults = Fault("pfc_storm", 200, 420, host=2, gpu=1), Fault("hang", 520, 640, host=3)
    return simulate(*faults, seconds=760)[1]


@pytest.fixture(scope="module")
def one_pass(records, tmp_path_factory):
    with open_service(tmp_path_factory.mktemp("pass")) as service:
        incidents = feed(service, records)
        assert [incident.cause for incident in incidents] == ["pfc_storm", "hang"]
        return incidents, events_in(service)


@pytest.mark.parametrize("order", ["in order", "shuffled"])
def test_any_batches_with_a_restart_give_what_one_pass_does(records, one_pass, tmp_path, order):
    chance = random.Random(4)
    edges = [0, *sorted(chance.uniform(0, 760) for _ in range(7)), 800]
    batches = [cut(records, start, end) for start, end in pairwise(edges)]
    paperwork = {name: records[name] for name in ("links", "placements")}
    if order == "shuffled":
        chance.shuffle(batches)
    batches.insert(0 if order == "in order" else len(batches), paperwork)
    for half in (batches[:4], batches[4:]):
        with open_service(tmp_path) as service:
            for batch in half:
                incidents = feed(service, batch)
            events = events_in(service)
    unnamed = [[one.model_dump(exclude={"id"}) for one in found] for found in (incidents, one_pass[0])]
    assert unnamed[0] == unnamed[1]
    assert events == one_pass[1]
    assert order == "shuffled" or incidents == one_pass[0]


def test_every_series_goes_on_until_it_shows_the_recovery(one_pass):
    storm, hang = one_pass[0]
    assert {series.kind for one in storm.evidence for series in one.series} == {"network", "collectives", "gpu"}
    for incident in (storm, hang):
        for series in (series for evidence in incident.evidence for series in evidence.series):
            points = pl.DataFrame({"time": series.times, "value": series.values})
            gaps = points["time"].diff().dt.total_seconds()
            assert (gaps.min() > 0, gaps.max() <= 30) == (True, True), series.name
            before, last_minute, after = (
                points.filter(pl.col("time").is_between(start, end))["value"].mean()
                for start, end in [
                    (at(0), incident.start - timedelta(seconds=15)),
                    (incident.end - timedelta(seconds=60), incident.end - timedelta(seconds=10)),
                    (incident.end + timedelta(seconds=10), at(999)),
                ]
            )
            assert abs(after - before) < 0.25 * (last_minute - before), series.name


def test_late_counters_and_cabling_revise_an_incident_under_its_id(records, service):
    early = cut(records, 0, 300)
    (first,) = feed(service, {"collectives": early["collectives"]})
    (second,) = feed(service, {"ports": early["ports"]})
    (third,) = feed(service, {"links": records["links"]})
    assert [one.cause for one in (first, second, third)] == ["unexplained", "pfc_storm", "pfc_storm"]
    assert (second.culprits[0].peer_device, third.culprits[0].peer_device) == (None, "leaf01")
    assert first.id == second.id == third.id


def test_a_late_checkpoint_record_withdraws_its_incident(records, service):
    assert feed(service, {"collectives": cut(records, 0, 480)["collectives"].filter(job="job-0")})
    checkpoint = pl.DataFrame({"time": [at(195)], "job": "job-0", "name": "checkpoint", "duration_us": 230e6})
    assert feed(service, {"timings": checkpoint}) == []


def test_an_incident_ends_when_its_job_is_seen_to_be_gone_and_not_when_data_stops(records, service):
    feed(service, {"collectives": cut(records, 0, 300)["collectives"].filter(job="job-0")})
    (silent,) = feed(service, {"ports": records["ports"]})
    assert silent.end is None
    placements = records["placements"].filter(job="job-0").with_columns(end=at(301))
    (gone,) = feed(service, {"placements": placements})
    assert (gone.id, seconds_of(gone.end)) == (silent.id, pytest.approx(300, abs=3))


def test_a_turn_that_crashed_is_repeated_in_full(records, one_pass, service, monkeypatch):
    def crash(*_):
        raise OSError("the disk is gone")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="disk"):
        patch.setattr(service.store.results, "delete", crash)
        feed(service, records)
    assert feed(service, {}) == one_pass[0]


def test_a_slowdown_of_days_keeps_its_baseline_and_a_turn_judges_only_its_newest_part(service, monkeypatch):
    def steps(start, end, seconds):
        times = [at(time) for time in range(start, end, seconds)]
        return {"timings": pl.DataFrame({"time": times, "job": "train", "name": "step", "duration_us": seconds * 1e6})}

    two_days = 3600 + 2 * 86_400
    feed(service, steps(0, 3600, 40))
    feed(service, steps(3600, two_days, 60))
    replayed, diagnose = [], review.diagnose
    monkeypatch.setattr(review, "diagnose", lambda one, *rest: replayed.append(one) or diagnose(one, *rest))
    (incident,) = feed(service, steps(two_days, two_days + 120, 60))
    assert (seconds_of(incident.start), incident.end, incident.slowdown) == (3600, None, 1.5)
    assert incident.lost_gpu_seconds == pytest.approx(2 * 86_400 / 3, rel=0.01)
    assert 0 < sum(one.end - one.start for one in replayed) <= 2 * 3600 + 120


def test_working_through_large_frames_in_shares_changes_no_result(monkeypatch):
    _, records = simulate(Fault("pfc_storm", 150, 240, host=1))
    whole = incidents_of(records), events_of(records)
    monkeypatch.setattr("tailwatch_pipelines.executor.ROWS_A_SHARE", 300)
    assert whole[0]
    assert (incidents_of(records), events_of(records)) == whole


def test_an_open_incident_of_an_earlier_release_goes_on_under_its_id_or_is_ended(records, one_pass, service):
    """Such a store has samples and incidents, but neither activity nor diagnoses."""
    store_records(service, cut(records, 0, 300) | {name: records[name] for name in ("links", "placements")})
    service.store.journal.advance("incidents", service.store.journal.goal(service.store.watermark))
    old = one_pass[0][0].model_copy(update={"id": "old", "end": None, "last_seen": at(295), "intervals": []})
    service.store.results.put("incidents", [old, old.model_copy(update={"id": "gone", "jobs": ["other"]})])
    found = {one.id: (seconds_of(one.end), bool(one.intervals)) for one in feed(service, cut(records, 300, 330))}
    assert found == {"old": (None, True), "gone": (295, False)}
