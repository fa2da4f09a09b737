from datetime import UTC, datetime, timedelta

import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tailwatch_pipelines.errors import InputError
from tailwatch_pipelines.formats.options import ReadOptions
from tailwatch_pipelines.formats.times import parse_time, parse_times
from tests.formats.reading import TEN

BERLIN = ReadOptions(timezone="Europe/Berlin")
SPELLINGS_OF_TEN = [
    "2026-03-14T10:00:00Z", "2026-03-14 10:00:00", "2026-03-14t10:00z", "2026-03-14T15:30:00+05:30",
    "2026-03-14T05:00:00-0500", "2026-03-14 11:00:00+01", "2026-03-14 11:00:00 +0100 CET", "2026-03-14 10:00:00 UTC",
    "2026-03-14T10:00:00.000000400Z", "2026/03/14 10:00:00.000", "20260314T100000Z", "14.03.2026 10:00",
    "14/03/2026 10:00:00", "3/14/2026 10:00 AM", "3/14/26, 10:00", "14 Mar 2026 10:00", "Sat Mar 14 10:00:00 2026",
    "Sat, 14 Mar 2026 10:00:00 GMT", "March 14, 2026 11:00 +01:00", "1773482400", "1773482400000", "1773482400000000",
    "1773482400000000000", "1773482400.0", "1.7734824e9", "1,773,482,400", " 1773482400 ",
    "2026-03-14 11:00:00 UTC+1", "14 Mar 2026 09:00 GMT-01:00", "14.03.2026 10.00.00", "2026-03-14_10:00:00",
    "2026-03-14 10:00:00,000", "14.03.26 10:00", "2026.3.14 10:00 a.m.", "14.03.2026, 10.00",
    "Sat Mar 14 11:00:00 GMT+1 2026", "14 Mar 2026 11 UTC+1",
]  # fmt: skip
NOT_TIMES = [
    "",
    "soon",
    "March",
    "10:00",
    "2026-02-30T00:00:00Z",
    "-5",
    "9999-01-01",
    "1" * 30,
    "1 2 3",
    "2026-03-14 -0500",
    "2026-14-03 10:00",
    "3/14/2026 13:00 PM",
    "14 Mar 2026 10:00 CST",
]


@pytest.mark.parametrize("text", SPELLINGS_OF_TEN)
def test_spellings(text):
    assert parse_time(text) == TEN
    assert parse_times(pl.Series([text, None])).to_list() == [TEN, None]


def test_one_column_may_mix_spellings_units_and_rubbish():
    assert parse_times(pl.Series(SPELLINGS_OF_TEN + NOT_TIMES)).to_list() == [TEN] * len(SPELLINGS_OF_TEN) + [
        None
    ] * len(NOT_TIMES)


@pytest.mark.parametrize("text", NOT_TIMES)
def test_what_is_no_time_is_refused(text):
    with pytest.raises(InputError):
        parse_time(text)


@given(
    st.datetimes(datetime(1974, 1, 1), datetime(2200, 1, 1), timezones=st.just(UTC)),  # noqa: DTZ001
    st.sampled_from(["%Y-%m-%dT%H:%M:%S.%fZ", "%Y-%m-%d %H:%M:%S.%f", "%Y-%m-%dT%H:%M:%S.%f%z", "us", "ns", "s"]),
)
def test_columns_and_single_times_agree_to_the_microsecond(time, layout):
    us = (time - datetime(1970, 1, 1, tzinfo=UTC)) // timedelta(microseconds=1)
    text = {"us": f"{us}", "ns": f"{us}999", "s": f"{us // 10**6}.{us % 10**6:06}"}.get(layout) or time.strftime(layout)
    assert parse_times(pl.Series([text]))[0] == parse_time(text) == time


def test_typed_columns():
    for column in ([1773482400], [1773482400.0], [TEN], [TEN.replace(tzinfo=None)]):
        assert parse_times(pl.Series(column)).to_list() == [TEN]


def test_the_zone_applies_only_to_times_that_name_none():
    assert (
        parse_times(pl.Series(["2026-03-14 11:00:00", "2026-03-14T10:00:00Z", "1773482400"]), BERLIN).to_list()
        == [TEN] * 3
    )


def test_a_local_time_in_a_clock_change_is_not_guessed():
    assert parse_times(pl.Series(["2026-10-25 02:30:00"]), BERLIN).to_list() == [None]
    with pytest.raises(InputError, match="clock change in Europe/Berlin"):
        parse_time("2026-10-25 02:30:00", BERLIN)


def test_another_date_or_the_option_settles_the_order():
    assert parse_times(pl.Series(["01/02/2026", "13/02/2026"]))[0].month == 2
    assert parse_times(pl.Series(["01/02/2026", "01/13/2026"]))[0].month == 1
    assert parse_time("01/02/2026", ReadOptions(date_order="day-first")).month == 2
    with pytest.raises(InputError, match=r"read\.date_order"):
        parse_times(pl.Series(["01/02/2026"]))


@pytest.mark.parametrize("digits", ["20261120", "202611201305", "20261120130509"])
def test_a_date_in_bare_digits_is_no_epoch(digits):
    expected = datetime.strptime(f"{digits:0<14}+0000", "%Y%m%d%H%M%S%z")
    assert [parse_time(digits), *parse_times(pl.Series([digits])), *parse_times(pl.Series([int(digits)]))] == [
        expected
    ] * 3
