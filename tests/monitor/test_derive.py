import pickle

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

from tailwatch.monitor import derive, rollups
from tailwatch.monitor.events import SIGNS
from tailwatch_pipelines.conditions.signs import SIGN_SCHEMA
from tailwatch_pipelines.executor import Executor
from tailwatch_pipelines.records import PORT_KEY
from tests.incidents.clusters import at, events_in, links, port
from tests.support.service import open_service, store_records

SECONDS = 2400


def dirty_samples(chance):
    """Ports and GPUs polled at all rates, with bursts, gaps, resets, and metrics that are only sometimes reported."""
    ports, gpus = [], []
    for number, every in enumerate([10, 10, 10, 30, 60, 100, 300]):
        times = np.arange(chance.uniform(0, every), SECONDS, every)
        gap = chance.uniform(0, SECONDS)
        times = times[((times < gap) | (times > gap + chance.uniform(0, 700))) & (chance.random(len(times)) > 0.05)]

        def spells(times=times):
            return np.sin(times / chance.uniform(40, 150) + chance.uniform(0, 6)) > 0.8

        def counter(steps):
            values = np.cumsum(steps).astype(np.int64)
            reset = chance.integers(len(values))
            values[reset:] -= values[reset]
            return values

        moments = pl.DataFrame({"time": list(map(at, times))})
        sometimes = pl.int_range(pl.len()) % 4 == 0
        ports.append(
            moments.with_columns(
                device=pl.lit(f"leaf{number // 4}"),
                port=pl.lit(f"swp{number}"),
                crc_errors=counter(spells() * 50 * every),
                ecn_marked=counter(np.where(spells(), 3e5, 100) * every),
                link_up=1 - spells(),
                speed_gbps=np.where(spells(), 200.0, 400.0),
                drops=pl.when(sometimes).then(pl.Series(counter(spells() * 50 * every))),
            )
        )
        gpus.append(moments.with_columns(host=pl.lit("node"), gpu=number, xid=spells() * 79))
    return {"ports": pl.concat(ports), "gpus": pl.concat(gpus)}


def derived(service):
    summaries = service.store.summaries
    signs = pl.concat(summaries.read(name, SIGN_SCHEMA) for name in SIGNS.values())
    minutes = summaries.read(rollups.PORT_ROLLUPS, rollups.PORT_ROLLUPS_SCHEMA)
    return signs.sort("time", *PORT_KEY, "gpu", "kind"), minutes.sort("time", *PORT_KEY), events_in(service)


def give(service, records):
    store_records(service, {name: rows for name, rows in records.items() if rows.height})
    service.monitor.catch_up(only=["derive"])


@pytest.mark.parametrize(("seed", "late_share"), [(1, 0), (2, 0.02), (3, 0.3)])
def test_any_batching_late_rows_and_a_restart_give_what_one_pass_does(tmp_path, seed, late_share):
    chance, batches = np.random.default_rng(seed), 30
    records = dirty_samples(chance)
    with open_service(tmp_path / "once") as service:
        give(service, records)
        expected = derived(service)
    assert {event.kind for event in expected[2]} >= {"link_errors", "link_down", "speed_lost", "drops", "gpu_xid"}

    edges, turns = np.sort(chance.uniform(0, SECONDS, batches - 1)), {}
    for name, rows in records.items():
        due = np.searchsorted(edges, (rows["time"] - at(0)).dt.total_seconds())
        turns[name] = np.where(chance.random(len(due)) < late_share, chance.integers(due, batches), due)
    for half in np.array_split(range(batches), 2):
        with open_service(tmp_path / "batches") as service:
            for turn in half:
                give(service, {name: rows.filter(turns[name] == turn) for name, rows in records.items()})
            found = derived(service)
    assert_frame_equal(found[0], expected[0])
    assert_frame_equal(found[1], expected[1])
    assert found[2] == expected[2]


def test_shares_that_travel_to_other_processes_give_the_same(tmp_path, monkeypatch):
    records, local = dirty_samples(np.random.default_rng(4)), Executor.map

    def travelling(self, function, frame, key):
        return pickle.loads(pickle.dumps(local(self, pickle.loads(pickle.dumps(function)), frame, key)))

    with open_service(tmp_path / "whole") as whole, open_service(tmp_path / "shares") as shares:
        give(whole, records)
        monkeypatch.setattr("tailwatch_pipelines.executor.ROWS_A_SHARE", 100)
        monkeypatch.setattr(Executor, "map", travelling)
        give(shares, records)
        assert_frame_equal(derived(shares)[1], derived(whole)[1])
        assert events_in(shares) == events_in(whole) != []


def test_a_port_that_arrives_in_the_middle_of_a_turn_is_judged_by_the_next(service, monkeypatch):
    store_records(service, {"ports": port("leaf", "old", 200, tx_bytes=5e9), "links": links(("leaf", "new", "b", "c"))})
    update, down = derive._Counters.update, port("leaf", "new", 200, tx_bytes=0, gauges={"link_up": lambda _: 0})

    def interrupted(self, changed):
        store_records(service, {"ports": down})
        return update(self, changed)

    monkeypatch.setattr(derive._Counters, "update", interrupted)
    for _ in range(2):
        give(service, {})
    assert [(event.kind, event.port) for event in events_in(service)] == [("link_down", "new")]


def test_events_catch_up_after_a_turn_that_failed(service, monkeypatch):
    rows = port("leaf", "sick", 50, crc_errors=50)
    give(service, {"ports": rows.head(1)})
    with monkeypatch.context() as broken, pytest.raises(ZeroDivisionError):
        broken.setattr(derive.events, "update", lambda *_: 1 / 0)
        give(service, {"ports": rows})
    give(service, {})
    assert [event.kind for event in events_in(service)] == ["link_errors"]


def test_rows_that_report_little_or_nothing_are_no_trouble(service):
    gpus = pl.DataFrame({"time": [at(0), at(10)], "host": "node", "gpu": 0, "temp_c": 50.0})
    give(service, {"ports": port("leaf", "swp1", 10, gauges={"mtu": lambda _: 9000}), "gpus": gpus})
    _, minutes, events = derived(service)
    assert (minutes.select("seconds", "mtu", "drops").rows(), events) == ([(None, 9000, None)], [])


def test_a_steady_stream_is_not_read_again_before_its_open_minute(service, monkeypatch):
    rows = port("leaf", "swp1", 400, tx_bytes=5e9)
    give(service, {"ports": rows.filter(pl.col("time") < at(250))})
    starts, read = [], service.store.read

    def watched(record, *span, **options):
        starts.extend(one.start for one in span if record == "ports")
        return read(record, *span, **options)

    monkeypatch.setattr(service.store, "read", watched)
    for second in (250, 290, 300, 310):
        give(service, {"ports": rows.filter(time=at(second))})
    assert starts == [at(240), at(240), at(240), at(300)]


def test_a_late_alias_renames_the_rollups(tmp_path):
    records = {"ports": port("sw-7", "swp1", 200, tx_bytes=100), "links": links(("sw-7", "swp1", "node", "mlx5_0"))}
    with open_service(tmp_path) as service:
        give(service, records)
    with open_service(tmp_path, identity={"device_patterns": {"sw-(.+)": r"leaf\1"}}) as service:
        give(service, {})
        assert derived(service)[1].group_by("device").agg(pl.sum("tx_bytes")).rows() == [("leaf7", 20_000)]


def test_another_summary_is_one_more_line(service, monkeypatch):
    def highest(rows):
        return rows.group_by(pl.col("time").dt.truncate("1m"), "job").agg(pl.max("duration_us"))

    summary = derive.Summary("longest_steps", "timings", ("time", "job", "duration_us"), highest)
    monkeypatch.setattr(derive, "SUMMARIES", (*derive.SUMMARIES, summary))
    for second, duration_us in [(70, 3.0), (0, 1.0), (10, 2.0)]:
        step = pl.DataFrame({"time": [at(second)], "job": "train", "name": "step", "duration_us": duration_us})
        give(service, {"timings": step})
    kept = service.store.summaries.read("longest_steps", step["time", "duration_us"].schema)
    assert kept.sort("time").rows() == [(at(0), 2), (at(60), 3)]
