"""The series routes, on small inputs whose answers are known."""

from datetime import UTC, datetime, timedelta

import numpy as np
import polars as pl
import pytest

from tailwatch.monitor import rollups
from tailwatch.series import fabric, reuse, sampling
from tailwatch.series.grid import Grid
from tailwatch_pipelines.history import Span
from tailwatch_pipelines.incidents.results import Culprit, Event, Incident
from tests.support.service import SetClock, client_of, open_service, store_records

START = datetime(2026, 3, 1, tzinfo=UTC)
GBPS = 125_000_000
# Few points make buckets of a minute or more, which the rollups answer.
RAW, ROLLUPS = {"points": 400}, {"points": 10}
both_sources = pytest.mark.parametrize(("source", "detail"), [("raw", RAW), ("rollups", ROLLUPS)])


def at(seconds):
    return START + timedelta(seconds=seconds)


class Series:
    def __init__(self, service):
        self.service, self.client = service, client_of(service)

    def store(self, **records):
        store_records(
            self.service, {name: pl.DataFrame(rows, infer_schema_length=None) for name, rows in records.items()}
        )
        self.service.monitor.catch_up(only=["derive"])

    def ask(self, route, start=0, end=479, **params):
        span = {"from": at(start).isoformat(), "to": at(end).isoformat()}
        return self.client.get(f"/api/v1/series/{route}", params=span | params).raise_for_status().json()

    def rows(self, route, *span, **params):
        return self.ask(route, *span, **params)["rows"]

    def values(self, route, column, *span, **params):
        return [row[column] for row in self.rows(route, *span, **params)]


@pytest.fixture
def series(tmp_path, monkeypatch):
    monkeypatch.setattr(reuse, "COSTLY_SECONDS", 1e9)
    with open_service(tmp_path, SetClock()) as service:
        yield Series(service)


def collectives(durations=(1_000, 3_000), job="a", seconds=range(480), **more):
    return [
        {"time": at(second), "job": job, "op": "AllReduce", "bytes": 2**20, "comm": "c", "seq": second, "rank": rank}
        | {"nranks": len(durations), "duration_us": float(duration)}
        | more
        for second in seconds
        for rank, duration in enumerate(durations)
    ]


def port(device, name, seconds=range(-10, 480, 10), gauges=None, queue=None, **rates):
    """Counters that rise at the given rates."""
    place = {"device": device, "port": name, "queue": queue, **(gauges or {})}
    return [{"time": at(t), **place, **{key: int((t + 10) * rate) for key, rate in rates.items()}} for t in seconds]


def link(a, b, **more):
    return dict(zip(("a_device", "a_port", "b_device", "b_port"), (*a.split(), *b.split()), strict=True)) | more


def incident(id, start, end, cause="pfc_storm", lost=None, **more):
    lost = lost or {"a": 3_600.0}
    return Incident(
        id=id, start=at(start), end=end and at(end), jobs=list(lost), slowdown=1.5, lost_gpu_seconds=sum(lost.values()),
        lost_gpu_seconds_by_job=lost, cause=cause, confidence=0.9, culprits=[Culprit(device="n1", port="p")], **more,
    )  # fmt: skip


@pytest.mark.parametrize("seconds", [0.001, 59, 3_600, 86_399, 400 * 86_400, 3_000 * 365 * 86_400])
@pytest.mark.parametrize("points", [10, 400])
def test_no_range_has_more_buckets_than_asked_for(seconds, points):
    grid = Grid.over(Span(at(7.5), at(7.5 + seconds)), points)
    assert 1 <= len(grid.starts()) <= points
    assert grid.starts()[0] <= at(7.5) and grid.starts()[-1] + grid.width >= at(7.5 + seconds)


@both_sources
def test_waiting_transfer_and_bandwidth(series, source, detail):
    series.store(collectives=collectives())
    answer = series.ask("collectives", **detail)
    assert (answer["source"], len(answer["rows"]) * answer["bucket_seconds"]) == (source, 480)
    row = answer["rows"][1]
    assert row["p50_us"] == row["p99_us"] == pytest.approx(2_000, rel=0.01)
    assert (row["count"], row["transfer_us"], row["waiting_us"]) == (answer["bucket_seconds"], 1_000, 1_000)
    assert (row["waiting_share"], row["ranks_in_collectives"]) == pytest.approx((0.5, 0.004))
    assert row["bus_gbs"] == pytest.approx(2**20 / 1e-3 / 1e9)


def test_percentiles_are_merged_and_not_averaged(series):
    durations = np.random.default_rng(0).lognormal(7, np.repeat([0.1, 2.0], 1_800))
    series.store(collectives=[collectives([value], seconds=[second])[0] for second, value in enumerate(durations)])
    row = series.rows("collectives", 0, 8 * 3_600 - 1, **ROLLUPS)[0]
    wanted = np.quantile(durations, [0.5, 0.95, 0.99], method="inverted_cdf")
    assert [row["p50_us"], row["p95_us"], row["p99_us"]] == pytest.approx(wanted, rel=0.011)
    assert (row["waiting_share"], row["waiting_us"]) == (None, None)


@both_sources
def test_names_are_taken_whole_and_as_text(series, source, detail):
    odd = 'it\'s, "odd" {summary} ?'
    series.store(
        collectives=collectives(job=odd) + collectives(job="b", bytes=1_536) + collectives(job="c", bytes=None)
    )
    assert set(series.values("collectives", "series", job=odd, **detail)) == {odd}
    assert set(series.values("collectives", "series", by="size", **detail)) == {"1 MiB", "1536 B", "no size"}
    assert set(series.values("collectives", "series", by="shape", bytes=1_536, **detail)) == {"b AllReduce 1536 B"}
    assert series.values("choices/job", "value") == ["*", "b", "c", odd]
    assert series.values("collective-shapes", "bus_gbs", job="c") == [None]


def test_only_the_heaviest_series_are_given(series):
    series.store(collectives=[row for n in range(1, 26) for row in collectives([n], f"job{n}", seconds=[5])])
    answer = series.ask("collectives")
    assert answer["truncated"]
    assert {row["series"] for row in answer["rows"]} == {f"job{n}" for n in range(6, 26)}


def test_a_silence_breaks_the_line_and_is_never_zero(series):
    series.store(collectives=collectives(seconds=[*range(100), *range(300, 480)]))
    rows = series.rows("collectives")
    assert [row["time"] for row in rows if row["p99_us"] is None] == ["2026-03-01T00:01:40Z"]
    assert 0 not in {row["count"] for row in rows}


def test_dropped_ranks_show_beside_the_percentiles(series):
    series.store(collectives=collectives(nranks=8))
    assert series.values("collective-shapes", "coverage") == [0.25]
    assert set(series.values("reporting", "ranks_reported_share")) == {0.25}


@pytest.mark.parametrize("most_rows", [10_000, 200])
def test_the_late_rank_is_the_one_with_the_shortest_duration(series, monkeypatch, most_rows):
    monkeypatch.setattr(sampling, "MAX_RAW_ROWS", most_rows)
    series.store(collectives=collectives([5_000, 1_000, 5_000]))
    answer = series.ask("ranks")
    assert answer["source"] == ("raw" if most_rows > 1_440 else "sampled")
    late = {(row["series"], row["late_us"]) for row in answer["rows"]}
    assert late == {("a rank 0", 0), ("a rank 1", 4_000), ("a rank 2", 0)}


def test_gpu_idle_time_comes_from_sm_activity_and_the_job_from_its_placement(series):
    gpus = [{"time": at(t), "host": host, "gpu": 0, "util": 1.0, "sm_active": active}
            for t in range(0, 480, 10) for host, active in (("n1", 0.25), ("n2", None))]  # fmt: skip
    series.store(gpus=gpus, placements=[{"job": "a", "host": "n1", "start": at(0)}])
    assert {(row["series"], row["sm_idle"]) for row in series.rows("gpus")} == {("a", 0.75), ("(no job)", None)}


@both_sources
def test_fabric_figures_count_a_port_and_its_queues_once(series, source, detail):
    series.store(
        ports=port(
            "s1", "p1", gauges={"speed_gbps": 100.0}, tx_bytes=80 * GBPS, ecn_marked=30, crc_errors=2, rx_errors=3
        )
        + port("s1", "p1", queue="3", ecn_marked=30, pause_rx_us=250_000)
        + port("s1", "p1", queue="4", ecn_marked=0, pause_rx_us=100_000, pause_tx_us=300_000)
        + port("s2", "p1", tx_bytes=80 * GBPS)
        + port("s2", "p1", queue="3", ecn_marked=5, gauges={"queue_bytes": 900})
        + port("s2", "p1", queue="4", ecn_marked=7),
        links=[link("s1 p1", "s2 p1", speed_gbps=400.0)],
    )
    answer = series.ask("fabric", **detail)
    assert answer["source"] == source
    for row in answer["rows"]:
        del row["time"]
        assert row == pytest.approx(
            dict.fromkeys(("drops_per_second", "pause_frames_per_second", "xmit_wait_per_second"))
            | {"utilisation": 0.8, "mean_utilisation": 0.5, "paused_share": 0.25, "queue_peak_bytes": 900}
            | {"ecn_per_second": 42, "errors_per_second": 3, "pausing_share": 0.3}
        )
    worst = series.rows("worst-ports", 0, 479 if source == "raw" else 3_600, worst_by="ecn")
    assert [(row["device"], row["peer"]) for row in worst] == [("s1", "s2 p1"), ("s2", "s1 p1")]
    assert [(row["ecn_per_second"], row["paused_share"], row["utilisation"]) for row in worst] == [
        pytest.approx((30, 0.25, 0.8)),
        pytest.approx((12, None, 0.2)),
    ]


def test_counters_that_come_one_a_message_give_the_same_rates(series):
    series.store(
        ports=port("s1", "p1", range(-10, 480, 10), drops=4) + port("s1", "p1", range(-7, 480, 10), ecn_marked=9)
    )
    rows = series.rows("port", device="s1", port="p1")
    assert {(row["drops_per_second"], row["ecn_per_second"]) for row in rows} == {(4, 9)}


def test_slow_staggered_samples_widen_the_buckets(series):
    series.store(ports=[row for n in range(3) for row in port(f"s{n}", "p", range(10 * n - 30, 480, 30), drops=0)])
    assert series.ask("fabric")["bucket_seconds"] == 30


def test_worst_ports_rank_infiniband_by_transmit_wait_and_one_port_follows(series):
    series.store(ports=[row for n in range(30) for row in port("s1", f"p{n}", xmit_wait=n)] + port("s2", "p", drops=1))
    assert series.values("worst-ports", "port") == [f"p{n}" for n in range(29, 9, -1)]
    assert series.values("worst-ports", "device", worst_by="drops") == ["s2"]
    assert set(series.values("port", "series")) == {"s1 p29"}


def test_folded_hours_answer_in_hours(series):
    series.store(ports=port("s1", "p1", range(-10, 7_200, 60), drops=2))
    series.service.clock.advance(hours=7)
    rollups.fold_port_rollups(series.service.store)
    answer = series.ask("fabric", 600, 7_199, **ROLLUPS)
    assert (answer["bucket_seconds"], [row["drops_per_second"] for row in answer["rows"]]) == (3_600, [2, 2])


@pytest.mark.parametrize(("source", "detail"), [("raw", RAW), ("rollups", ROLLUPS), ("sampled", ROLLUPS)])
def test_balance_across_rails_and_uplinks(series, monkeypatch, source, detail):
    monkeypatch.setattr(fabric, "MAX_ROWS", 20 if source == "sampled" else 10**6)
    links = [link(f"node1 mlx5_{n}", f"leaf{n} swp1", rail=str(n)) for n in (0, 1)]
    links += [link(f"leaf{n} swp{9 + up}", f"spine{up} swp{n}") for n in (0, 1) for up in (0, 1)]
    sent = {
        "node1 mlx5_0": 40,
        "node1 mlx5_1": 10,
        "leaf0 swp1": 99,
        "leaf0 swp9": 30,
        "leaf0 swp10": 10,
        "leaf1 swp9": 0,
    }
    series.store(
        links=links, ports=[row for at, gbps in sent.items() for row in port(*at.split(), tx_bytes=gbps * GBPS)]
    )
    rails = series.ask("rails", **detail)
    assert rails["source"] == source
    assert {(row["series"], round(row["tx_gbps"])) for row in rails["rows"]} == {("rail 0", 40), ("rail 1", 10)}
    assert {(row["series"], round(row["busiest_over_mean"], 6)) for row in series.rows("uplinks", **detail)} == {
        ("leaf0", 1.5)
    }


def test_lost_hours_are_those_within_the_range(series):
    series.store(collectives=collectives())
    both = {"a": 3_600.0, "b": 7_200.0}
    found = [incident("1", 100, 300, lost=both), incident("2", 400, None, "straggler", last_seen=at(450))]
    series.service.store.results.put("incidents", found)
    lost = {row["name"]: row["lost_gpu_hours"] for row in series.rows("lost", 200, 479)}
    assert lost == pytest.approx({"pfc_storm": 1.5, "straggler": 1})
    (summary,) = series.rows("summary", job="b")
    assert (summary["open_incidents"], summary["lost_gpu_hours"]) == (0, pytest.approx(2))
    assert series.values("summary", "open_incidents", 0, 50) == [1]
    assert series.values("incidents", "state") == ["open", "ended"]


def test_an_empty_store_does_not_look_healthy(series):
    assert set(series.rows("summary")[0].values()) == {None}


def test_annotations_hold_no_markup_and_an_open_one_ends_at_the_latest_data(series):
    series.store(collectives=collectives())
    series.service.store.results.put("incidents", [incident("1", 100, None, lost={"<b>": 1.0}, summary="<img src=x>")])
    (mark,) = series.rows("annotations/incidents", 0, 3_600)
    assert (mark["title"], mark["text"]) == ("pfc_storm: &lt;b&gt;", "&lt;img src=x&gt;")
    assert mark["end"] == "2026-03-01T00:07:59Z"


def test_events_are_counted_while_they_last(series):
    series.store(collectives=collectives())
    events = [
        Event(id="1", start=at(70), end=at(130), kind="pause", device="s1", summary=""),
        Event(id="2", start=at(10), end=None, kind="pause", device="s2", summary="", harmful=True),
    ]
    series.service.store.results.put("events", events)
    assert series.values("event-counts", "count", **ROLLUPS) == [1, 2, 2, 1, 1, 1, 1, 1]
    assert series.values("events", "id") == ["2", "1"]
    assert series.values("events", "id", device="s1") == ["1"]
    assert series.values("summary", "harmful_events") == [1]


def test_without_a_range_the_last_hour_of_data_is_given(series):
    series.store(collectives=collectives(seconds=[-4_000, 0, 60]))
    assert sum(row["count"] for row in series.client.get("/api/v1/series/collectives").json()["rows"]) == 2
    assert sum(row["count"] for row in series.client.get("/api/v1/series/collectives?from=0").json()["rows"]) == 3


@pytest.mark.parametrize(
    "query", ["bytes=big", "bytes=" + "9" * 30, "points=1", "by=rank", "from=soon", "from=2000000000&to=1000000000"]
)
def test_a_bad_parameter_is_refused(series, query):
    assert series.client.get(f"/api/v1/series/collectives?{query}").status_code in (400, 422)


def test_a_costly_answer_is_shared_and_a_cheap_one_is_not(series, monkeypatch):
    calls = []

    def query(service, argument):
        calls.append(argument)
        return len(calls)

    assert [reuse.shared(series.service, query, "x") for _ in range(2)] == [1, 2]
    monkeypatch.setattr(reuse, "COSTLY_SECONDS", 0)
    assert [reuse.shared(series.service, query, argument) for argument in "xxy"] == [3, 3, 4]
