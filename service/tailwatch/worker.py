"""`tailwatch worker`: one member of the consumer group, which decodes messages and commits them to the archive."""

import asyncio
import signal
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from typing import TypeVar

import structlog
from tenacity import retry, retry_if_exception_type, wait_fixed

from tailwatch.archive.bucket import Bucket, open_bucket, own_group, prepare
from tailwatch.archive.commits import CommitLog, FencedError, Positions
from tailwatch.clock import utc_now
from tailwatch.config import Settings
from tailwatch.errors import ArchiveError
from tailwatch.logs import configure_logging
from tailwatch.offsets import Partition, Position, key_of
from tailwatch.store.batch import Batch
from tailwatch.transports.kafka.connection import connection_settings
from tailwatch.transports.kafka.consumer import Consumer
from tailwatch.transports.kafka.decoding import MessageDecoder
from tailwatch.transports.kafka.messages import Fetched
from tailwatch_pipelines.errors import InputError

log = structlog.get_logger(__name__)

T = TypeVar("T")


def work(settings: Settings) -> None:
    """Blocks until SIGINT or SIGTERM. What is not committed by then is read again by another worker."""
    if not settings.kafka.servers:
        raise InputError("name the brokers with --kafka, or as kafka.servers in the settings")
    connection_settings(settings.kafka)
    bucket = open_bucket(settings.archive)
    configure_logging(settings.log_level)
    asyncio.run(_until_signalled(settings, bucket))


async def _until_signalled(settings: Settings, bucket: Bucket) -> None:
    consuming = asyncio.create_task(consume(settings, bucket))
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, consuming.cancel)
    with suppress(asyncio.CancelledError):
        await consuming


async def consume(settings: Settings, bucket: Bucket) -> None:
    sink, pause = ArchiveSink(settings, bucket), wait_fixed(settings.kafka.refresh_seconds)

    @retry(retry=retry_if_exception_type(ArchiveError), wait=pause)
    async def open_and_read() -> None:
        group = await sink.open()
        log.info("working", archive=bucket.url, group=group, topics=settings.kafka.topics)
        # It logs its own problems, and a worker has no other place to show them.
        await Consumer(settings.kafka, sink, lambda problem: None, group).run()

    while True:
        try:
            await open_and_read()
        except FencedError as error:
            log.warning("a batch was dropped, and reading resumes at the archive's offsets", reason=str(error))


class ArchiveSink:
    def __init__(self, settings: Settings, bucket: Bucket) -> None:
        self._bucket = bucket
        self._group = settings.archive.group
        self._log = CommitLog(bucket)
        self._decoder = MessageDecoder(settings)
        self._problem: str | None = None

    async def open(self) -> str:
        """Gives the consumer group to join."""
        await self._reaching(lambda: prepare(self._bucket))
        return self._group or await self._reaching(lambda: own_group(self._bucket))

    async def positions(self, partitions: Collection[Partition]) -> dict[Partition, Position]:
        _, positions = await self._reaching(self._log.newest)
        log.info("assigned", partitions=sorted(map(key_of, partitions)))
        return {partition: positions[key_of(partition)] for partition in partitions if key_of(partition) in positions}

    async def commit(self, fetched: Fetched) -> None:
        def decode_and_commit() -> None:
            if self._problem:
                # Decoding is the costly part, so an outage is waited out on something cheap.
                self._log.newest()
            notes = Batch(state=dict(loss.note(utc_now()) for loss in fetched.losses))
            batches = [*self._decoder.batches(fetched.messages, utc_now()), notes]
            self._log.append(batches, _by_key(fetched.before), _by_key(fetched.after))

        await self._reaching(decode_and_commit)

    async def _reaching(self, action: Callable[[], T]) -> T:
        try:
            result = await asyncio.to_thread(action)
        except ArchiveError as error:
            if str(error) != self._problem:
                log.warning("paused, with the messages left in Kafka", reason=str(error))
            self._problem = str(error)
            raise
        if self._problem:
            log.info("the archive can be reached again")
        self._problem = None
        return result


def _by_key(positions: Mapping[Partition, Position]) -> Positions:
    return {key_of(partition): place for partition, place in positions.items()}
