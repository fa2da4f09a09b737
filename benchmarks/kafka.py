"""Messages per CPU second from real Kafka, beside a bare loop that only fetches and parses with polars."""

import asyncio
import io
import json
import time

import polars as pl
from aiokafka import AIOKafkaConsumer

from benchmarks import servers, wire
from benchmarks.measure import require, row, table
from tests.support.kafka import Broker

LINES_A_MESSAGE = 100


def run(folder, only=""):
    records = wire.busy_cluster(1024).advance(600)
    ports, collectives = records["ports"].sort("time"), records["collectives"].sort("time")
    inspector, few_ports = wire.inspector_lines(collectives), ports.head(60_000)
    bundles = [b"\n".join(inspector[at : at + LINES_A_MESSAGE]) for at in range(0, len(inspector), LINES_A_MESSAGE)]
    loads = {
        "gnmic, one value a message": (wire.gnmic_events(few_ports, True), few_ports.height * len(wire.OPENCONFIG)),
        "gnmic, ten values a message": (wire.gnmic_events(ports, False), ports.height * len(wire.OPENCONFIG)),
        "Inspector, one line a message": (inspector, collectives.height),
        f"Inspector, {LINES_A_MESSAGE} lines a message": (bundles, collectives.height),
    }
    broker = Broker(folder)
    table("input", "bare loop, values per CPU second", "Tailwatch", "share")
    try:
        broker.start()
        for name, (messages, values) in loads.items():
            if only in name:
                topic = broker.create_topic(partitions=2)
                broker.produce(topic, messages, max_batch_size=2**19)
                bare = asyncio.run(_bare_seconds(broker, topic, len(messages)))
                ours = _service_seconds(folder / topic, broker, topic, len(messages), values)
                row(name, f"{values / bare:,.0f}", f"{values / ours:,.0f}", f"{bare / ours:.0%}")
    finally:
        broker.stop()


async def _bare_seconds(broker, topic, count):
    async with AIOKafkaConsumer(topic, bootstrap_servers=broker.servers, auto_offset_reset="earliest") as consumer:
        started = time.process_time()
        while count:
            fetched = await consumer.getmany(timeout_ms=1000)
            if values := [message.value for messages in fetched.values() for message in messages]:
                pl.read_ndjson(io.BytesIO(b"\n".join(values)))
                count -= len(values)
        return time.process_time() - started


def _service_seconds(folder, broker, topic, messages, values):
    env = {"TAILWATCH_KAFKA__SERVERS": broker.servers, "TAILWATCH_KAFKA__TOPICS": json.dumps([topic])}
    with servers.tailwatch(folder, env=env) as server:
        before = server.cpu_seconds()
        while server.status()["transports"].get("kafka", {}).get("messages", 0) < messages:
            time.sleep(1)
        server.settle()
        spent = server.cpu_seconds() - before
        stored = server.port_samples() + server.status()["rows"]["collectives"]
    require(stored == values, f"{stored:,} of {values:,} values were stored")
    return spent
