"""What goes wrong around Kafka, on the real broker."""

import asyncio
import json
import threading
from datetime import datetime

import pytest
from aiokafka import AIOKafkaProducer

from tailwatch.options import KafkaOptions
from tailwatch.store.store import Store
from tailwatch.transports.kafka.consumer import Consumer
from tailwatch.transports.kafka.reader import Reader
from tailwatch_pipelines.formats import registry
from tests.support.programs import wait_for
from tests.transports.telemetry import (
    QUICK,
    consuming,
    event,
    events,
    numbers,
    progress,
    rejects,
    wait_for_messages,
)

pytestmark = pytest.mark.xdist_group("kafka")


def failing(client):
    return client.get("/readyz").json()["failing"]


def losses(service):
    return [json.loads(note) for note in service.store.state.under("kafka/lost/").values()]


def test_a_broker_that_restarts_and_one_that_is_absent_at_start(kafka, tmp_path):
    topic = kafka.create_topic(partitions=2)
    kafka.produce(topic, events(0, 40))
    with consuming(tmp_path / "running", kafka, topic) as running:
        wait_for_messages(running, 40)
        kafka.stop()
        with consuming(tmp_path / "starting", kafka, topic) as starting:
            try:
                for client in (running, starting):
                    assert wait_for(lambda client=client: failing(client)) == ["kafka"]
                    assert kafka.servers in progress(client)["problem"]
                    assert progress(client)["lag"] is None
                    assert client.get("/healthz").status_code == 200
            finally:
                kafka.start()
            kafka.produce(topic, events(40, 80))
            for client in (running, starting):
                wait_for_messages(client, 80)
                assert numbers(client.service) == list(range(80))
                wait_for(lambda client=client: not failing(client))


def test_two_services_with_their_own_stores_each_get_everything(kafka, tmp_path):
    topic = kafka.create_topic(partitions=4)
    with consuming(tmp_path / "a", kafka, topic) as first:
        kafka.produce(topic, events(0, 100))
        with consuming(tmp_path / "b", kafka, topic) as second:
            kafka.produce(topic, events(100, 200))
            for client in (first, second):
                wait_for_messages(client, 200)
                assert numbers(client.service) == list(range(200))


class SharedSink:
    def __init__(self):
        self.places, self.values = {}, []

    async def positions(self, partitions):
        await asyncio.sleep(0.05)
        return {partition: self.places[partition] for partition in partitions if partition in self.places}

    async def commit(self, fetched):
        assert fetched.before == {key: self.places[key] for key in fetched.after if key in self.places}
        await asyncio.sleep(0.05)
        self.values += [message.value for message in fetched.messages]
        self.places |= fetched.after


def test_a_group_hands_partitions_over_without_loss_or_repeat(kafka):
    topic, sink, sent = kafka.create_topic(partitions=4), SharedSink(), []
    options = KafkaOptions(servers=kafka.servers, topics=[topic], **QUICK)
    first, second = (Consumer(options, sink, lambda problem: None, group=topic) for _ in range(2))

    async def produce_until(producer, condition):
        async with asyncio.timeout(90):
            while not condition():
                sent.append(event(len(sent)))
                await producer.send_and_wait(topic, sent[-1], partition=len(sent) % 4)
                await asyncio.sleep(0.01)

    async def rebalance():
        async with AIOKafkaProducer(bootstrap_servers=kafka.servers) as producer, asyncio.TaskGroup() as tasks:
            leaving = tasks.create_task(first.run())
            await produce_until(producer, lambda: first.progress.messages)
            staying = tasks.create_task(second.run())
            await produce_until(producer, lambda: second.progress.messages > 20)
            assert len(first.progress.partitions) == len(second.progress.partitions) == 2
            leaving.cancel()
            await produce_until(producer, lambda: len(second.progress.partitions) == 4)
            await asyncio.to_thread(wait_for, lambda: len(sink.values) >= len(sent))
            staying.cancel()

    asyncio.run(rebalance())
    assert sorted(sink.values) == sorted(sent)


def test_new_partitions_are_read_from_their_start(kafka, tmp_path):
    topic = kafka.create_topic()
    kafka.produce(topic, events(0, 10))
    with consuming(tmp_path, kafka, topic) as client:
        wait_for_messages(client, 10)
        kafka.grow_topic(topic, 3)
        kafka.produce(topic, events(10, 30), partition=2)
        wait_for_messages(client, 30)
        assert numbers(client.service) == list(range(30))


@pytest.mark.parametrize("new_messages", [5, 60], ids=["shorter", "longer"])
def test_a_topic_re_created_while_stopped_is_read_from_its_start(kafka, tmp_path, new_messages):
    topic = kafka.create_topic()
    kafka.produce(topic, events(0, 20))
    with consuming(tmp_path, kafka, topic) as client:
        wait_for_messages(client, 20)
    kafka.delete_topic(topic)
    kafka.produce(kafka.create_topic(topic), events(20, 20 + new_messages))
    with consuming(tmp_path, kafka, topic) as client:
        wait_for_messages(client, new_messages)
        assert numbers(client.service) == list(range(20 + new_messages))
        assert losses(client.service) == []


def test_a_topic_re_created_while_running_is_read_from_its_start(kafka, tmp_path):
    topic = kafka.create_topic()
    kafka.produce(topic, events(0, 5))
    with consuming(tmp_path, kafka, topic, options={"refresh_seconds": 2}) as client:
        wait_for_messages(client, 5)
        kafka.delete_topic(topic)
        kafka.produce(kafka.create_topic(topic), events(5, 60))
        wait_for(lambda: numbers(client.service) == list(range(60)))
        kafka.delete_topic(topic)
        assert wait_for(lambda: progress(client)["absent_topics"]) == {topic: "does not exist yet"}
        kafka.produce(kafka.create_topic(topic, partitions=2), events(60, 70))
        wait_for(lambda: numbers(client.service) == list(range(70)))
        assert losses(client.service) == []


def test_messages_lost_to_retention_are_counted_once_and_alerted(kafka, tmp_path):
    topic = kafka.create_topic(partitions=2)
    kafka.produce(topic, events(0, 10), partition=0)
    with consuming(tmp_path, kafka, topic) as client:
        wait_for_messages(client, 10)
        wait_for(lambda: client.service.store.state.get(f"kafka/position/{topic}/1"))
    kafka.produce(topic, events(10, 50), partition=0)
    kafka.produce(topic, events(50, 57), partition=1)
    kafka.expire(topic, before=35, partition=0)
    kafka.expire(topic, before=7, partition=1)
    with consuming(tmp_path, kafka, topic) as client:
        wait_for_messages(client, 15)
        assert progress(client)["lost_messages"] == 32
        assert numbers(client.service) == [*range(10), *range(35, 50)]
    with consuming(tmp_path, kafka, topic) as client:
        wait_for_messages(client, 0)
        assert progress(client)["lost_messages"] == 32
        client.service.monitor.catch_up()
        assert "expired before they were read" in client.get("/api/v1/alerts").text
        notes = sorted(losses(client.service), key=lambda note: note["partition"])
        assert all(datetime.fromisoformat(note.pop("time")).tzinfo for note in notes)
        assert notes == [
            {"topic": topic, "partition": 0, "messages": 25},
            {"topic": topic, "partition": 1, "messages": 7},
        ]


def test_what_expired_before_the_first_start_is_no_loss(kafka, tmp_path):
    topic = kafka.create_topic()
    kafka.produce(topic, events(0, 30))
    kafka.expire(topic, before=20)
    with consuming(tmp_path, kafka, topic) as client:
        wait_for_messages(client, 10)
        assert losses(client.service) == []


def test_transactions_leave_gaps_that_are_neither_loss_nor_lag(kafka, tmp_path):
    topic = kafka.create_topic()

    async def produce():
        async with AIOKafkaProducer(bootstrap_servers=kafka.servers, transactional_id=topic) as producer:
            for start in range(0, 40, 10):
                await producer.begin_transaction()
                await asyncio.gather(*[await producer.send(topic, value) for value in events(start, start + 10)])
                await (producer.abort_transaction() if start % 20 else producer.commit_transaction())

    asyncio.run(produce())
    with consuming(tmp_path, kafka, topic) as client:
        wait_for(lambda: [partition["offset"] for partition in progress(client)["partitions"]] == [44])
        wait_for_messages(client, 20)
        assert numbers(client.service) == [*range(10), *range(20, 30)]
        assert losses(client.service) == []


def test_poison_messages_are_set_aside_and_the_rest_goes_on(kafka, tmp_path, monkeypatch):
    decode, append = registry.decode, Store.append

    def fragile_decode(data, *rest):
        return 1 / 0 if b"crasher" in data else decode(data, *rest)

    def fragile_append(store, batches):
        if any("jammer" in batch.records["ports"]["device"] for batch in batches if "ports" in batch.records):
            raise RuntimeError("the store cannot take this row")
        return append(store, batches)

    monkeypatch.setattr(registry, "decode", fragile_decode)
    monkeypatch.setattr(Store, "append", fragile_append)
    poison = {
        event(90)[:-9]: "not a readable message",
        b"\x00\xff\x00binary": "is binary",
        event(91, "crasher"): "ZeroDivisionError",
        event(92, "jammer"): "the store cannot take this row",
        event(93)[:-2] + b',"deep":' + b"[" * 5000 + b"]" * 5000 + b"}]": "nested deeper than the limit",
    }
    topic = kafka.create_topic()
    kafka.produce(
        topic, [value for pair in zip(events(0, 5), poison, strict=True) for value in pair] + [None, event(5)]
    )
    with consuming(tmp_path, kafka, topic) as client:
        wait_for_messages(client, 12)
        assert numbers(client.service) == list(range(6))
        for offset, reject, (raw, reason) in zip(range(1, 10, 2), rejects(client.service), poison.items(), strict=True):
            assert reject.source == f"topic {topic}, partition 0, offset {offset}"
            assert reason in reject.reason
            assert client.service.store.rejects.get(reject.id).raw == raw
        assert failing(client) == []


def test_a_full_disk_pauses_the_consumer_and_loses_nothing(kafka, tmp_path):
    topic = kafka.create_topic()
    kafka.produce(topic, events(0, 10))
    with consuming(tmp_path, kafka, topic) as client:
        wait_for_messages(client, 10)
        store, roomy = client.service.store, client.service.store.options
        store.options = roomy.model_copy(update={"min_free_mb": 2**40})
        kafka.produce(topic, events(10, 20))
        wait_for(lambda: progress(client)["state"] == "paused")
        kafka.produce(topic, events(20, 100))
        wait_for(lambda: progress(client)["lag"] == 90)
        assert numbers(client.service) == list(range(10))
        store.options = roomy
        wait_for_messages(client, 100)
        assert numbers(client.service) == list(range(100))
        assert rejects(client.service) == []


def test_a_full_queue_pauses_the_consumer(kafka, tmp_path):
    topic = kafka.create_topic()
    with consuming(tmp_path, kafka, topic) as client:
        with client.service.ingestor.holding(2**40):
            kafka.produce(topic, events(0, 10))
            wait_for(lambda: progress(client)["state"] == "paused")
        wait_for_messages(client, 10)


def test_a_dead_consumer_shows_in_readyz_and_is_restarted(kafka, tmp_path, monkeypatch):
    monkeypatch.setattr("tailwatch.supervision.RECOVERED_AFTER_SECONDS", 1)
    topic, append, mended = kafka.create_topic(), Store.append, threading.Event()
    monkeypatch.setattr(Store, "append", lambda *arguments: append(*arguments) if mended.is_set() else 1 / 0)
    kafka.produce(topic, events(0, 10))
    with consuming(tmp_path, kafka, topic) as client:
        assert wait_for(lambda: failing(client)) == ["task kafka"]
        assert numbers(client.service) == []
        mended.set()
        wait_for(lambda: numbers(client.service) == list(range(10)))
        wait_for(lambda: not failing(client))
        assert rejects(client.service) == []


def test_a_consumer_that_stops_fetching_without_a_word_is_replaced(kafka, tmp_path, monkeypatch):
    start, readers = Reader.start, []

    async def start_and_die_once(reader):
        await start(reader)
        readers.append(reader)
        if len(readers) == 1:
            reader._client._fetcher._fetch_task.cancel()

    monkeypatch.setattr(Reader, "start", start_and_die_once)
    topic = kafka.create_topic()
    kafka.produce(topic, events(0, 10))
    with consuming(tmp_path, kafka, topic, options={"silence_seconds": 2, "refresh_seconds": 1}) as client:
        assert "no answer from the leader" in wait_for(lambda: progress(client)["problem"])
        wait_for_messages(client, 10)
        wait_for(lambda: not failing(client))
