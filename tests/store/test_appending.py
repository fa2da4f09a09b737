import tempfile
from datetime import timedelta
from pathlib import Path

import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from polars.testing import assert_frame_equal

from tailwatch.store.batch import Batch
from tailwatch.store.sealing import seal_everything
from tailwatch.store.store import Store
from tailwatch_pipelines.fabric.placement import tenancies
from tests.support.rows import at, collectives, frame, ordered, ports
from tests.support.service import open_service, store_records

CELL = st.tuples(st.integers(0, 3), st.sampled_from("ab"), st.sampled_from(["drops", "tx_bytes"]), st.integers(0, 1))


def cells_of(rows):
    long = rows.unpivot(["drops", "tx_bytes"], index=["time", "device"]).drop_nulls("value")
    return set(long.rows())


@settings(max_examples=10)
@given(st.lists(st.tuples(st.lists(CELL, min_size=1, max_size=6), st.booleans()), min_size=1, max_size=4))
def test_any_batching_stores_each_cell_once_whichever_tier_holds_it(steps):
    with tempfile.TemporaryDirectory() as folder:
        store, sent = Store(Path(folder)), set()
        for cells, seal in steps:
            rows = frame("ports", [{"time": at(s), "device": d, "port": "p", name: v} for s, d, name, v in cells])
            store.append([Batch({"ports": rows})])
            sent |= cells_of(rows)
            if seal:
                seal_everything(store)
        stored = store.read("ports")
        store.close()
    assert cells_of(stored) == sent
    assert stored.height == len(sent)


def test_a_wide_row_is_a_repeat_of_the_narrow_rows_that_hold_its_cells(service):
    key = {"time": at(0), "device": "leaf1", "port": "swp1"}
    store_records(service, {"ports": frame("ports", [key | {"drops": 1}, key | {"tx_bytes": 2}])})
    store_records(service, {"ports": frame("ports", [key | {"drops": 1, "tx_bytes": 2}])})
    assert service.store.row_counts()["ports"] == 2


def test_samples_that_share_a_second_but_differ_are_all_kept_whole(service):
    key = {"time": at(0), "device": "leaf1", "port": "swp1", "drops": 0}
    rows = frame("ports", [key | {"tx_bytes": n} for n in range(10)])
    store_records(service, {"ports": rows})
    assert_frame_equal(ordered(service.store.read("ports")), rows)


def test_counters_are_exact_to_64_bits_in_both_tiers(service):
    values = [2**64 - 1, 0, 2**63 + 1, 2**53 + 1]
    rows = ports(range(4)).with_columns(tx_bytes=pl.Series(values, dtype=pl.UInt64))
    store_records(service, {"ports": rows})
    assert service.store.read("ports").sort("time")["tx_bytes"].to_list() == values
    seal_everything(service.store)
    assert service.store.read("ports").sort("time")["tx_bytes"].to_list() == values


def test_repeats_are_recognised_after_sealing_and_a_restart(tmp_path):
    records = {"ports": ports(range(100)), "collectives": collectives(range(100))}
    with open_service(tmp_path) as service:
        store_records(service, records)
        seal_everything(service.store)
    with open_service(tmp_path) as service:
        serial = service.store.journal.serial
        store_records(service, records)
        assert service.store.row_counts()["ports"] == 100
        assert service.store.row_counts()["collectives"] == 200
        assert service.store.journal.serial == serial


def test_a_guessed_job_does_not_make_a_row_new(service):
    for folder in ("logs", "unknown"):
        store_records(service, {"collectives": collectives([0], job=folder).with_columns(job_guessed=True)})
    assert service.store.row_counts()["collectives"] == 2


def test_an_exporters_repeated_settings_are_kept_only_when_they_change(service):
    for second, version in enumerate(["570", "570", "575", "575", "570"]):
        rows = frame("settings", [{"time": at(second), "device": "node1", "key": "driver", "value": version}])
        service.store.append([Batch({"settings": rows}, observed=True)])
    assert service.store.read("settings").sort("time")["value"].to_list() == ["570", "575", "570"]


def test_a_jobs_label_on_every_scrape_is_kept_as_one_placement_a_stay(service):
    def scrape(second, job):
        rows = [{"job": job, "host": "node1", "gpu": 0, "start": at(second), "end": at(second + 60)}]
        service.store.append([Batch({"placements": frame("placements", rows)}, observed=True)])

    for second, job in [(0, "a"), (30, "a"), (60, "a"), (90, "b"), (120, "b"), (400, "a")]:
        scrape(second, job)
    stays = tenancies(service.store.read("placements"))
    service.housekeeping.run()
    assert service.store.row_counts()["placements"] == 6, "the analyses have not seen them yet"
    service.monitor.catch_up()
    service.housekeeping.run()
    scrape(30, "a")
    assert service.store.row_counts()["placements"] == 3
    assert_frame_equal(tenancies(service.store.read("placements")), stays)


def test_merging_placements_hides_none_that_came_just_before_it(service):
    def place(job, host, second):
        rows = [{"job": job, "host": host, "gpu": 0, "start": at(second), "end": at(second + 60)}]
        store_records(service, {"placements": frame("placements", rows)})

    for second in (0, 30):
        place("a", "node1", second)
    service.monitor.catch_up()
    place("a", "node1", 600)
    assert set(service.history().tenancies()["job"]) == {"a"}
    place("b", "node2", 600)
    service.housekeeping.run()
    assert service.store.row_counts()["placements"] == 3
    assert set(service.history().tenancies()["job"]) == {"a", "b"}


def test_rows_and_offsets_commit_together_or_not_at_all(service):
    broken = Batch({"ports": ports([0])}, state={"kafka/t/0": object()})
    with pytest.raises(Exception, match="object"):
        service.store.append([broken])
    assert service.store.row_counts()["ports"] == 0
    service.store.append([Batch({"ports": ports([0])}, state={"kafka/t/0": b"7"})])
    assert (service.store.row_counts()["ports"], service.store.state.get("kafka/t/0")) == (1, b"7")


def test_new_series_past_the_limit_are_set_aside_and_known_ones_go_on(tmp_path):
    with open_service(tmp_path, store={"max_series": 2}) as service:
        batch = Batch({"ports": pl.concat(ports([0], port=name) for name in "abc")})
        service.store.append([batch])
        store_records(service, {"ports": ports([1], port="a")})
        assert sorted(service.store.read("ports")["port"]) == ["a", "a", "b"]
        assert "store.max_series" in batch.rejects[0].reason
        assert b'"port":"c"' in service.store.rejects.get(batch.rejects[0].id).raw


def test_a_clock_years_ahead_does_not_move_the_watermark(service, clock):
    ahead = ports([0], device="lost-in-time").with_columns(time=pl.lit(clock() + timedelta(days=3650)))
    store_records(service, {"ports": pl.concat([ports([5]), ahead])})
    assert service.store.watermark() == at(5)
    store_records(service, {"ports": ports([7], device="leaf2")})
    assert service.store.watermark() == at(7)
    assert service.store.row_counts()["ports"] == 3


def test_when_most_sources_are_ahead_the_services_own_clock_is_doubted(service, clock):
    clock.now = at(-86_400)
    store_records(service, {"ports": pl.concat(ports([5], device=name) for name in "abc")})
    assert service.store.watermark() == at(5)
