import polars as pl
from hypothesis import given
from hypothesis import strategies as st

from tailwatch_pipelines.fabric.rates import counter_increases, devices_lacking_a_past
from tailwatch_pipelines.records import PORTS
from tests.incidents.clusters import at
from tests.support.rows import frame


def increases(seconds, longest_gap=None, **counters):
    rows = pl.DataFrame({"time": list(map(at, seconds)), "device": "leaf", "port": "swp1", **counters})
    return counter_increases(PORTS.conform(rows), longest_gap=longest_gap)


def test_a_reset_gives_a_lower_bound_and_no_negative_rate_or_spike():
    found = increases(range(4), pause_rx_frames=[9000, 9100, 12, 40])
    assert found["pause_rx_frames"].to_list() == [None, 100, 12, 28]
    assert found["reset"].to_list() == [False, False, True, False]


def test_a_saturated_counter_is_unknown_and_not_zero():
    found = increases(range(4), xmit_wait=[4294967000, *[4294967295] * 3])
    assert found["xmit_wait"].to_list() == [None, 295, None, None]
    assert found["saturated"].to_list() == [False, False, True, True]


@given(st.permutations([1, 2, 2, 3]))
def test_disorder_and_duplicates_change_nothing(seconds):
    found = increases(seconds, drops=[100 * second for second in seconds])
    assert (found["drops"].to_list(), found["reset"].any()) == ([None, 100, 100], False)


def test_a_rate_is_over_the_time_that_really_passed():
    found = increases([0, 0.9], pause_rx_us=[0, 180_000]).row(1, named=True)
    assert found["pause_rx_us"] / 1e6 / found["pause_rx_us_seconds"] == 0.18 / 0.9


def test_counters_that_arrive_one_a_row_each_keep_their_own_times():
    found = increases(range(5), drops=[1, None, None, 4, None], tx_bytes=[None, 2**63, None, None, 2**63 + 1])
    assert found.select("drops", "drops_seconds").row(3) == (3, 3)
    assert found.select("tx_bytes", "tx_bytes_seconds").row(4) == (1, 3)


def test_an_increase_across_too_long_a_gap_is_unknown():
    assert increases([0, 10, 500, 510], 70, drops=[0, 1, 50, 52])["drops"].to_list() == [None, 1, None, 2]


def test_a_device_lacks_a_past_if_any_one_counter_has_no_earlier_sample():
    rows = [
        {"time": at(second), "device": device, "port": "p", **counters}
        for second, device, counters in [
            (0, "steady", {"drops": 1}), (10, "steady", {"drops": 2}), (0, "gone", {"drops": 1}),
            (0, "mixed", {"drops": 1}), (10, "mixed", {"drops": 2, "tx_bytes": 5}), (10, "new", {"drops": 0}),
        ]
    ]  # fmt: skip
    assert sorted(devices_lacking_a_past(frame("ports", rows), at(10))) == ["mixed", "new"]
