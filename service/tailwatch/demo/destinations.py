"""Where the demo's feed goes: into a service in this process, to one over HTTP, or to Kafka."""

import asyncio
import signal
import tempfile
from collections.abc import Coroutine, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from aiokafka import AIOKafkaProducer
from aiokafka.errors import KafkaError
from tenacity import retry, retry_if_exception_type, wait_fixed

from tailwatch.client import Client
from tailwatch.demo.feed import MARKER, batches, claim
from tailwatch.errors import OverloadedError
from tailwatch.service import Service
from tailwatch.store.database import FILE_NAME
from tailwatch_pipelines.errors import InputError

SOURCE = "demo"
RETRY_SECONDS = 1.0
# A row is under 300 bytes, and a broker takes 1 MB unless told otherwise.
KAFKA_ROWS_A_MESSAGE = 3_000


@contextmanager
def demo_folder(data: Path | None) -> Iterator[Path]:
    """`data`, or a temporary folder. Simulated rows are never mixed into a real store."""
    if data is None:
        with tempfile.TemporaryDirectory(prefix="tailwatch-demo-") as temporary:
            claim(Path(temporary))
            yield Path(temporary)
        return
    if (data / FILE_NAME).exists() and not (data / MARKER).exists():
        raise InputError(f"{data} holds a store that is not the demo's; give the demo a folder of its own")
    data.mkdir(parents=True, exist_ok=True)
    claim(data)
    yield data


def until_stopped(feed: Coroutine[None, None, None]) -> None:
    """Run a feed until SIGINT or SIGTERM, both of which end it cleanly."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt):
        asyncio.run(feed)


async def feed_service(service: Service) -> None:
    """The same path as a request to the ingest route takes."""
    is_history = True
    async for messages in batches(service.store.folder, service.clock):
        for message in messages:
            await _ingest(service, message)
        if is_history:
            # The monitor paces itself to leave time for ingest. Here someone is waiting for the first results.
            await asyncio.to_thread(service.monitor.catch_up)
            is_history = False


@retry(retry=retry_if_exception_type(OverloadedError), wait=wait_fixed(RETRY_SECONDS))
async def _ingest(service: Service, message: bytes) -> None:
    await service.ingestor.ingest(message, service.ingestor.context(SOURCE))


async def feed_url(url: str, folder: Path) -> None:
    client = Client(url, "INGEST")
    await asyncio.to_thread(client.get, "/healthz")
    async for messages in batches(folder):
        for message in messages:
            await asyncio.to_thread(client.request, "POST", "/api/v1/ingest", {"name": SOURCE}, content=message)


async def feed_kafka(servers: str, topic: str, folder: Path) -> None:
    producer = AIOKafkaProducer(bootstrap_servers=servers, compression_type="zstd", enable_idempotence=True)
    try:
        await producer.start()
        async for messages in batches(folder, rows_a_message=KAFKA_ROWS_A_MESSAGE):
            for message in messages:
                # One key keeps the messages on one partition, and so in order.
                await producer.send_and_wait(topic, message, key=SOURCE.encode())
    except (KafkaError, ValueError) as error:
        raise InputError(f"cannot send to topic {topic} on Kafka at {servers}: {error}") from None
    finally:
        await producer.stop()
