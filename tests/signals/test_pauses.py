from datetime import UTC, datetime, timedelta

import polars as pl

from tailwatch_pipelines.records import TIMINGS
from tailwatch_pipelines.signals.pauses import planned_pauses


def at(seconds):
    return datetime(2026, 3, 1, tzinfo=UTC) + timedelta(seconds=seconds)


def test_the_ranks_of_a_pause_are_one_pause_however_it_is_spelled():
    rows = [
        ("a", "Warm-up", 0, 5),
        ("a", "step", 5, 1),
        ("a", "checkpoint", 10, 30),
        ("a", "checkpoint", 11, 5),
        ("a", "checkpoint", 20, 25),
        ("b", "EVAL", 12, 3),
        ("b", "request", 20, 1),
    ]
    timings = pl.DataFrame(
        [{"job": job, "name": name, "time": at(start), "duration_us": lasts * 1e6} for job, name, start, lasts in rows]
    )

    assert planned_pauses(timings).rows() == [("a", at(0), at(5)), ("a", at(10), at(45)), ("b", at(12), at(15))]
    assert planned_pauses(timings, ["warm_up"]).rows() == [("a", at(0), at(5))]
    assert planned_pauses(TIMINGS.empty()).is_empty()
