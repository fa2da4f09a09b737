import io
from datetime import timedelta

import numpy as np
import polars as pl
from polars.testing import assert_frame_equal

from tailwatch.monitor import rollups
from tailwatch.store import sealing, segments
from tailwatch.store.paging import page_of_rows
from tailwatch.store.segments import encode
from tailwatch_pipelines.histograms import percentiles
from tailwatch_pipelines.history import ALWAYS, Span
from tailwatch_pipelines.incidents.results import Incident
from tests.support.rows import at, collectives, ordered, ports
from tests.support.service import open_service, store_records

THREE_HOURS = range(0, 3 * 3600, 30)


def sealed_files(service):
    return list((service.store.folder / "sealed").glob("*/*.parquet"))


def let_pass(service, clock, **duration):
    service.monitor.catch_up()
    clock.advance(**duration)
    service.housekeeping.run()


def test_finished_hours_are_sealed_and_queries_do_not_notice(service, clock):
    rows = pl.concat([ports(THREE_HOURS), ports(THREE_HOURS, device="leaf2")])
    store_records(service, {"ports": rows})
    let_pass(service, clock, minutes=5)
    assert len(sealed_files(service)) == 2
    assert_frame_equal(ordered(service.store.read("ports")), ordered(rows))
    across = Span(at(7000), at(7400))
    wanted = rows.filter(across.holds(), device="leaf2").select("time", "tx_bytes")
    found = service.store.read("ports", across, columns=wanted.columns, where={"device": ["leaf2"]})
    assert_frame_equal(ordered(found), wanted)
    assert service.store.extent("ports").start == at(0)


def test_an_hour_waits_for_its_analysis_before_it_is_sealed(service, clock):
    store_records(service, {"ports": ports(THREE_HOURS)})
    clock.advance(minutes=5)
    service.housekeeping.run()
    assert not sealed_files(service)


def test_a_full_hour_is_sealed_in_parts(service, monkeypatch):
    monkeypatch.setattr(sealing, "SEGMENT_ROWS", 100)
    rows = pl.concat(ports(range(40), device=f"leaf{n}") for n in range(10))
    store_records(service, {"ports": rows})
    sealing.seal_everything(service.store)
    assert len(sealed_files(service)) > 1
    assert_frame_equal(ordered(service.store.read("ports")), ordered(rows))


def test_a_row_that_arrives_while_its_hour_is_being_sealed_is_not_lost(service, monkeypatch):
    store_records(service, {"ports": ports([0, 1])})
    write = segments.write

    def write_while_a_row_arrives(*arguments):
        store_records(service, {"ports": ports([2])})
        return write(*arguments)

    monkeypatch.setattr(segments, "write", write_while_a_row_arrives)
    sealing.seal_everything(service.store)
    assert service.store.read("ports").sort("time")["tx_bytes"].to_list() == [0, 1000, 2000]


def test_pages_cover_both_tiers_once_even_when_rows_are_sealed_midway(service):
    rows = pl.concat(ports(range(0, 7200, 900), port=f"swp{n}") for n in range(7))
    store_records(service, {"ports": rows})
    pages, cursor = [], None
    while not pages or cursor:
        page, cursor = page_of_rows(service.store, "ports", ALWAYS, {}, cursor, 5)
        pages.append(page)
        if len(pages) == 3:
            sealing.seal_everything(service.store)
    assert pl.concat(pages)["time"].is_sorted(descending=True)
    assert_frame_equal(ordered(pl.concat(pages)), ordered(rows))


def test_samples_last_14_days_from_their_arrival_and_rollups_400(service, clock):
    store_records(service, {"collectives": collectives(range(100), duration_us=5000.0), "ports": ports(range(100))})
    let_pass(service, clock, hours=7)
    let_pass(service, clock, days=13)
    assert service.store.row_counts()["collectives"] == 200
    let_pass(service, clock, days=2)
    let_pass(service, clock, days=380)
    assert service.store.row_counts()["collectives"] == 0
    assert not sealed_files(service)
    assert service.store.names().is_empty()
    kept = service.store.summaries.read(rollups.COLLECTIVE_HISTOGRAMS, rollups.COLLECTIVE_HISTOGRAMS_SCHEMA)
    summary = percentiles(kept, ["job"]).row(0, named=True)
    assert summary["count"] == 100
    assert abs(summary["p99_us"] / 5000 - 1) <= 0.01
    assert service.store.summaries.read(rollups.PORT_ROLLUPS, rollups.PORT_ROLLUPS_SCHEMA)["tx_bytes"].sum() == 99_000
    let_pass(service, clock, days=10)
    assert service.store.summaries.read(rollups.COLLECTIVE_HISTOGRAMS, rollups.COLLECTIVE_HISTOGRAMS_SCHEMA).is_empty()


def test_a_late_row_does_not_erase_what_was_derived_from_expired_samples(service, clock):
    store_records(service, {"collectives": collectives(range(50))})
    service.monitor.catch_up()
    incident = Incident(
        id="old", start=at(0), end=at(40), jobs=["train"], slowdown=2, lost_gpu_seconds=9, cause="hang", confidence=1
    )
    service.store.results.put("incidents", [incident])
    let_pass(service, clock, hours=7)
    let_pass(service, clock, days=15)
    store_records(service, {"collectives": collectives([55])})
    service.monitor.catch_up()
    kept = service.store.summaries.read(rollups.COLLECTIVE_HISTOGRAMS, rollups.COLLECTIVE_HISTOGRAMS_SCHEMA)
    assert kept["count"].sum() == 51
    assert service.store.results.get("incidents", Incident, "old") == incident


def test_a_clock_years_ahead_expires_nothing(service, clock):
    ahead = ports([0], device="lost-in-time").with_columns(time=pl.lit(clock() + timedelta(days=3650)))
    store_records(service, {"ports": pl.concat([ports(THREE_HOURS), ahead])})
    let_pass(service, clock, days=1)
    let_pass(service, clock, days=1)
    assert service.store.row_counts()["ports"] == len(THREE_HOURS) + 1


def test_over_the_disk_budget_the_samples_that_came_first_go_first(tmp_path, clock):
    with open_service(tmp_path, clock) as service:
        for device in ("first", "second"):
            store_records(service, {"ports": ports(range(1000), device=device)})
            let_pass(service, clock, hours=7)
        one_byte_too_few = (service.store.disk_bytes() - 1) / 1e9
        service.store.options = service.store.options.model_copy(update={"max_disk_gb": one_byte_too_few})
        service.housekeeping.run()
        assert service.store.read("ports")["device"].unique().to_list() == ["second"]


def test_one_counter_a_row_is_sealed_nearly_as_small_as_whole_rows():
    names = ["tx_bytes", "rx_bytes", "drops", "ecn_marked", "crc_errors", "link_flaps", "retransmits"]
    random = np.random.default_rng(0)
    whole = ports(range(20_000)).with_columns(
        pl.Series(name, random.integers(0, 1000, 20_000).cumsum(), pl.UInt64) for name in names
    )
    apart = [
        whole.select("time", "device", "port", name).with_columns(pl.col("time") + timedelta(milliseconds=n))
        for n, name in enumerate(names)
    ]
    files = io.BytesIO(), io.BytesIO()
    for rows, file in zip((whole, pl.concat([whole.clear(), *apart], how="diagonal")), files, strict=True):
        encode("ports", rows, file)
    assert files[1].tell() < 1.1 * files[0].tell()
