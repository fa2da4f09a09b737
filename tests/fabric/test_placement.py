import random

import pytest

from tailwatch_pipelines.fabric.identity import IdentityOptions
from tailwatch_pipelines.fabric.join_cache import JoinCache
from tailwatch_pipelines.fabric.joined import JoinedHistory
from tailwatch_pipelines.fabric.placement import Tenancies, joined_up, tenancies
from tailwatch_pipelines.history import Span
from tests.reports.rows import at, history


def random_placements(seed):
    rng = random.Random(seed)
    starts = rng.sample(range(0, 3000, 10), 24)
    return [
        {
            "job": rng.choice("abc"),
            "host": rng.choice(["h1", "h2"]),
            "gpu": rng.choice([0, 0, 1, None]),
            "start": at(start),
            "end": None if rng.random() < 0.15 else at(start + rng.randrange(10, 400, 10)),
        }
        for start in (sorted(starts) if seed % 2 else starts)
    ]


@pytest.mark.parametrize("seed", range(20))
def test_tenancies_do_not_depend_on_how_placements_were_batched(seed):
    placements, cache, span = random_placements(seed), JoinCache(), Span(at(1000), at(2000))
    for count in range(4, 25, 4):
        view = JoinedHistory(history(placements=placements[:count]), IdentityOptions(), cache)
        view.tenancies()

    expected = tenancies(history(placements=placements).read("placements")).rows(named=True)
    assert sorted(view.tenancies().rows(named=True), key=str) == sorted(expected, key=str)
    overlapping = [row for row in expected if span.overlaps(Span(row["start"], row["end"]))]
    assert sorted(view.tenancies(span).rows(named=True), key=str) == sorted(overlapping, key=str)


def test_the_past_is_not_worked_through_again_when_placements_are_added_or_merged(monkeypatch):
    def placed(job, start, end):
        return {"job": job, "host": "h1", "gpu": 0, "start": at(start), "end": at(end)}

    def stays(rows):
        view = JoinedHistory(history(placements=rows), IdentityOptions(), cache)
        return view.tenancies(Span(at(5000), at(6000))).select("job", "start", "end").rows()

    cache, extended, taken = JoinCache(), Tenancies.extended, []
    monkeypatch.setattr(Tenancies, "extended", lambda held, rows: taken.append(rows.height) or extended(held, rows))
    past, scrapes = [placed(f"old{n}", 100 * n, 100 * n + 90) for n in range(30)], [placed("a", 5000, 5060)]
    stays([*past, *scrapes])
    scrapes.append(placed("a", 5030, 5090))
    stays([*past, *scrapes])
    merged = joined_up(history(placements=scrapes).read("placements")).rows(named=True)

    assert stays([*past, placed("b", 5200, 5300), *merged]) == [("a", at(5000), at(5090)), ("b", at(5200), at(5300))]
    assert taken == [31, 1, 2]
