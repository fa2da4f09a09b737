import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tailwatch_pipelines.records import PORTS
from tailwatch_pipelines.signals.ports import PauseRule, port_signals, rate, whole_ports
from tests.incidents.clusters import at


def rows(seconds, queue=None, **metrics):
    names = {"device": "leaf", "port": "swp1", "queue": queue}
    return PORTS.conform(pl.DataFrame({"time": list(map(at, seconds)), **names, **metrics}))


def signals(seconds, **metrics):
    return port_signals(rows(seconds, **metrics))


def test_a_reset_gives_a_lower_bound_and_no_negative_rate_or_spike():
    found = signals(range(4), pause_rx_frames=[9000, 9100, 12, 40])
    assert found["pause_rx_frames"].to_list() == [None, 100, 12, 28]
    assert found["reset"].to_list() == [False, False, True, False]


def test_a_stale_reading_is_no_spike():
    found = signals(range(4), crc_errors=[9000, 9100, 9050, 9110])
    assert found.select("crc_errors", "reset").rows() == [(None, False), (100, False), (None, True), (60, False)]


def test_a_saturated_counter_is_unknown_and_not_zero():
    found = signals(range(4), xmit_wait=[4294967000, *[4294967295] * 3])
    assert found["xmit_wait"].to_list() == [None, 295, None, None]
    assert found["saturated"].to_list() == [False, False, True, True]


@given(st.permutations([1, 2, 2, 3]))
def test_disorder_and_duplicates_change_nothing(seconds):
    found = signals(seconds, drops=[100 * second for second in seconds])
    assert (found["drops"].to_list(), found["reset"].any()) == ([None, 100, 100], False)


def test_a_rate_is_over_the_time_that_really_passed():
    assert signals([0, 0.9], pause_rx_us=[0, 180_000]).select(rate("pause_rx_us")).row(1) == (180_000 / 0.9,)


def test_counters_that_arrive_one_a_row_each_keep_their_own_times():
    found = signals(range(5), drops=[1, None, None, 4, None], tx_bytes=[None, 2**63, None, None, 2**63 + 1])
    assert found.select("drops", "drops_seconds").row(3) == (3, 3)
    assert found.select("tx_bytes", "tx_bytes_seconds").row(4) == (1, 3)


def test_an_increase_across_an_outage_counts_only_towards_totals():
    ports = rows([0, 10, 500, 510], drops=[0, 1, 50, 52])
    assert port_signals(ports).select("drops", "outage").rows() == [(None, False), (1, False), (None, True), (2, False)]
    assert port_signals(ports, across_outages=True)["drops"].to_list() == [None, 1, 49, 2]


def test_a_port_that_is_polled_every_five_minutes_has_no_outages():
    assert signals([0, 300, 601, 900], drops=[0, 1, 2, 3])["drops"].to_list() == [None, 1, 1, 1]


def test_a_dead_links_speed_and_light_say_nothing():
    found = signals(range(3), link_up=[1, 0, 1], speed_gbps=[400, 400, 0], rx_power_dbm=[-1, -9, -40])
    assert found.select("speed_gbps", "rx_power_dbm").rows() == [(400, -1), (None, None), (None, None)]


def test_no_rows_give_every_column():
    assert port_signals(PORTS.empty(), ["drops"]).select("time", "drops", "drops_seconds", "reset").is_empty()


def test_queues_that_are_polled_one_after_another_make_one_sample():
    ports = pl.concat([rows([0, 10, 20], "0", drops=[0, 1, 2]), rows([0.3, 10.3, 20.3], "3", drops=[0, 5, 10])])
    assert port_signals(ports).select(rate("drops")).to_series().to_list() == [None, 0.6, 0.6]


@pytest.mark.parametrize(
    ("metric", "by_queue", "total"),
    [
        ("drops", {None: 10, "3": 7, "0": 3}, 10),
        ("drops", {None: 10, "3": 10, "rx": 4, "3/wred": 2, "0/wred": 1}, 17),
        ("drops", {"3": 7, "0": 3, "rx": 4, "3/rx": 4}, 14),
        ("drops", {None: 10, "UC3": 10, "phy": 10, "kernel": 10, "driver": 10}, 10),
        ("retransmits", {None: 1, "timeout": 5, "adaptive": 2}, 8),
        ("crc_errors", {None: 5, "fcs": 5}, 5),
        ("crc_errors", {"driver": 5, "fcs": 5}, 5),
        ("pause_rx_frames", {"3": 5, "4": 1, "global": 6}, 6),
        ("pause_rx_us", {"3": 5, "4": 2}, 5),
        ("ecn_marked", {"rx": 9}, None),
        ("ecn_marked", {"3": 2, "rx": 9}, 2),
    ],
)
def test_each_packet_counts_once(metric, by_queue, total):
    ports = pl.concat(rows([0, 10], queue, **{metric: [0, count]}) for queue, count in by_queue.items())
    assert whole_ports(ports.filter(time=at(10)), [metric])[metric].to_list() == [total]
    assert port_signals(ports)[metric].to_list() == [None, total]


@pytest.mark.parametrize(
    ("counters", "share"),
    [
        ({"pause_rx_us": [0, 2 * 10**6], "pause_rx_frames": [0, 10**9]}, 0.2),
        ({"pause_rx_frames": [0, 5000]}, 0.05),
        ({"xmit_wait": [0, 10**9]}, 0.4),
        ({"drops": [0, 1]}, None),
    ],
)
def test_the_paused_share_comes_from_the_best_counter(counters, share):
    rule = PauseRule(frame_seconds=1e-4, tick_seconds=4e-9)
    assert signals([0, 10], **counters).select(rule.share("rx")).item(1, 0) == pytest.approx(share)
