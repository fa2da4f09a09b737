"""What the store answers from memory is what it would answer from disk."""

import random

import polars as pl
import pytest
from pydantic import AwareDatetime, BaseModel

from tailwatch.monitor.monitor import Monitor, Stage
from tailwatch.store.sealing import seal_everything
from tailwatch_pipelines.executor import Executor
from tailwatch_pipelines.history import Span, merge_spans
from tailwatch_pipelines.records import INTEGER, TIME
from tests.support.rows import at, ports
from tests.support.service import SetClock, kill, open_service, store_records

SCHEMA = {"time": TIME, "value": INTEGER}


class Item(BaseModel):
    id: str
    start: AwareDatetime
    end: AwareDatetime | None
    text: int = 0


@pytest.fixture(autouse=True)
def _little_memory(monkeypatch):
    monkeypatch.setattr("tailwatch.store.rows.CELLS_IN_MEMORY", 30 * 40)
    monkeypatch.setattr("tailwatch.store.summaries.CELLS_IN_MEMORY", 3 * 40)
    monkeypatch.setattr("tailwatch.store.results.ITEMS_IN_MEMORY", 3)


def some_span(draw, around):
    start = around - draw.choice([0, 5, 20, 200]) - draw.randrange(5)
    return start, start + draw.choice([1, 10, 30, 300])


def monitor_of(service, update):
    stages = [Stage("probe", update, share=1000, urgent=True)]
    return Monitor(service.store, service.history, service.settings, Executor(), service.health, stages)


def test_samples_read_the_same_through_trimming_sealing_and_restarts(tmp_path):
    draw, sent, service = random.Random(0), set(), open_service(tmp_path)
    for step in range(40):
        seconds = [step * 10 - draw.choice([0, 0, 0, 150]) + draw.randrange(10) for _ in range(8)]
        store_records(service, {"ports": ports([second + 200 for second in seconds])})
        sent |= {at(second + 200) for second in seconds}
        if step == 15:
            service.close()
            service = open_service(tmp_path)
        if step == 30:
            seal_everything(service.store)
        span = Span(*map(at, some_span(draw, step * 10 + 200)))
        expected = sorted(time for time in sent if span.start <= time < span.end)
        assert sorted(service.store.read("ports", span)["time"]) == expected
        assert step >= 30 or service.store.count("ports", span) == len(expected)
        assert service.store.extent("ports").start == min(sent)
    service.close()


def test_summaries_read_the_same_whether_deferred_or_not(tmp_path):
    draw, model, service = random.Random(1), {}, open_service(tmp_path)
    for step in range(80):
        start, end = some_span(draw, step * 5) if step % 4 == 0 else (step * 5 - 5, step * 5 + 5)
        rows = dict.fromkeys(draw.sample(range(start, end), min(end - start, 6)), step)
        model = {second: value for second, value in model.items() if not start <= second < end} | rows
        frame = pl.DataFrame({"time": list(map(at, rows)), "value": list(rows.values())}, SCHEMA)
        with service.store.database.deferring():
            service.store.summaries.replace("probe", Span(at(start), at(end)), frame)
        if step % 30 == 29:
            service.close()
            service = open_service(tmp_path)
        first, last = some_span(draw, step * 5)
        found = service.store.summaries.read("probe", SCHEMA, Span(at(first), at(last)))
        assert sorted(found.rows()) == [
            (at(second), model[second]) for second in sorted(model) if first <= second < last
        ]
    assert service.store.summaries.query("probe", "SELECT sum(value) FROM {summary}").item() == sum(model.values())
    service.close()


def test_results_read_the_same_when_only_some_are_in_memory(tmp_path):
    draw, model, clock, written = random.Random(2), {}, SetClock(), {}
    with open_service(tmp_path, clock) as service, service.store.database.deferring():
        results = service.store.results
        for step in range(80):
            clock.advance(seconds=1)
            id, start = str(draw.randrange(15)), draw.randrange(100)
            if draw.random() < 0.2:
                results.delete("probes", [id])
                model.pop(id, None)
            else:
                model[id] = Item(
                    id=id, start=at(start), end=draw.choice([None, at(start + 5), at(start + 9)]), text=step
                )
                written[id] = clock()
                results.put("probes", [model[id]])
            if step % 10 == 9:
                results.expire(at(-(10**9)))
            span, items = (
                Span(at(start), at(start + 10)),
                sorted(model.values(), key=lambda item: (item.start, item.id)),
            )
            overlapping = [item for item in items if item.start < span.end and (item.end or span.end) >= span.start]
            assert results.overlapping("probes", Item, span) == overlapping
            assert results.get("probes", Item, "7") == model.get("7")
            since = draw.choice(list(written.values()) or [clock()])
            assert results.written_since("probes", Item, since) == [item for item in items if written[item.id] >= since]


def test_after_a_kill_an_analysis_gets_again_what_it_had_not_written(tmp_path):
    def summarise(tick):
        for span in tick.changed["ports"]:
            rows = tick.store.read("ports", span).select("time", value=1)
            tick.store.summaries.replace("probe", span, rows.cast(SCHEMA))

    service = open_service(tmp_path)
    for second in range(0, 300, 60):
        store_records(service, {"ports": ports([second])})
        monitor_of(service, summarise).catch_up()
        if second == 60:
            service.store.database.flush()
    kill(service)
    with open_service(tmp_path) as service:
        assert service.store.summaries.read("probe", SCHEMA).height == 2
        monitor_of(service, summarise).catch_up()
        assert service.store.summaries.read("probe", SCHEMA).height == 5


def test_a_new_result_is_on_disk_when_its_turn_ends(tmp_path):
    service, item = open_service(tmp_path), Item(id="a", start=at(0), end=None)
    store_records(service, {"ports": ports([0])})
    monitor_of(service, lambda tick: tick.store.results.put("probes", [item])).catch_up()
    kill(service)
    with open_service(tmp_path) as service:
        assert service.store.results.get("probes", Item, "a") == item


def test_new_data_does_not_wait_for_a_backlog_and_a_kill_loses_none_of_it(tmp_path):
    told, day = [], 86_400
    service = open_service(tmp_path)
    store_records(service, {"ports": ports([*range(0, day, 60), day])})
    monitor = monitor_of(service, lambda tick: told.append(tick.changed["ports"]))
    monitor.tick()
    assert told == [[Span(at(0), at(600)), Span(at(day - 600), at(day + 60))]]
    assert monitor.analysed().serial < service.store.journal.serial
    store_records(service, {"ports": ports([day + 60])})
    monitor.tick()
    assert told[1] == [Span(at(600), at(1800)), Span(at(day), at(day + 120))]
    service.store.journal.prune(monitor.analysed(), service.clock())
    monitor.tick()
    told.pop()
    kill(service)
    with open_service(tmp_path) as service:
        monitor = monitor_of(service, lambda tick: told.append(tick.changed["ports"]))
        for _ in range(12):
            monitor.tick()
        assert monitor.analysed().serial == service.store.journal.serial
    assert merge_spans(span for spans in told for span in spans) == [Span(at(0), at(day + 120))]
