"""One aiokafka consumer's life: its partitions, where it is in each, and what it has fetched but not committed."""

import asyncio
from collections.abc import Collection, Mapping
from contextlib import suppress
from operator import attrgetter

import structlog
from aiokafka import AIOKafkaConsumer, ConsumerRebalanceListener, TopicPartition
from aiokafka.errors import KafkaError, NoOffsetForPartitionError, OffsetOutOfRangeError

from tailwatch.offsets import Loss, Partition, Position
from tailwatch.options import KafkaOptions
from tailwatch.transports.kafka.catalog import Topic
from tailwatch.transports.kafka.connection import connection_settings
from tailwatch.transports.kafka.messages import Fetched, PartitionProgress, Sink

log = structlog.get_logger(__name__)

MIB = 2**20
# Messages are unpacked on the event loop, which this many hold up for about 20 ms.
MOST_RECORDS_A_POLL = 5_000
# Until a poll has shown how large the messages are.
FIRST_RECORDS_A_POLL = 16
STOP_SECONDS = 5
_size_of = attrgetter("serialized_value_size")


class OutOfRangeError(Exception):
    """Call `Reader.recover`, once it is certain that the topic is still the same one."""

    def __init__(self, offsets: Mapping[Partition, int]) -> None:
        self.offsets = offsets


class Reader(ConsumerRebalanceListener):  # type: ignore[misc]
    def __init__(self, options: KafkaOptions, topics: Mapping[str, Topic], sink: Sink, group: str | None) -> None:
        self._options, self._topics, self._sink, self._group = options, topics, sink, group
        self._client = AIOKafkaConsumer(
            bootstrap_servers=options.servers,
            group_id=group,
            enable_auto_commit=False,
            # Any other policy jumps over lost messages without a word.
            auto_offset_reset="none",
            isolation_level="read_committed",
            # Both are counted before decompression.
            max_partition_fetch_bytes=2 * MIB,
            fetch_max_bytes=8 * MIB,
            retry_backoff_ms=500,
            **connection_settings(options),
        )
        self._fetched = Fetched()
        self._assigned: set[Partition] = set()
        self._committed: dict[Partition, Position] = {}
        self._ends: dict[Partition, int] = {}
        self._records_a_poll = FIRST_RECORDS_A_POLL
        # Held during a commit, so that a partition is not handed on in the middle of one.
        self._committing = asyncio.Lock()
        self._failure: Exception | None = None
        # Silence is measured in time spent listening, so that a slow sink is not taken for a silent broker.
        self._listened_seconds = 0.0
        self._last_heard: dict[Partition, tuple[object, float]] = {}

    async def start(self) -> None:
        if self._group:
            self._client.subscribe(list(self._topics), listener=self)
            await self._client.start()
            return
        await self._client.start()
        partitions = [TopicPartition(name, n) for name, topic in self._topics.items() for n in topic.partitions]
        self._client.assign(partitions)
        # Asking for a topic's metadata by name would create it again the moment that somebody deletes it.
        self._client._client.set_topics([])
        await self.on_partitions_assigned(partitions)

    async def stop(self) -> None:
        # In a task, since stopping while a broker is down can raise a CancelledError of aiokafka's own.
        stopping = asyncio.ensure_future(self._client.stop())
        await asyncio.wait([stopping], timeout=STOP_SECONDS)
        if stopping.cancel() or stopping.cancelled() or stopping.exception():
            await self._client._client.close()

    async def on_partitions_revoked(self, revoked: Collection[Partition]) -> None:
        async with self._committing:
            self._assigned, self._committed, self._fetched = set(), {}, Fetched()

    async def on_partitions_assigned(self, assigned: Collection[Partition]) -> None:
        self._client.pause(*assigned)
        try:
            self._committed = await self._sink.positions(assigned)
        except Exception as error:
            # aiokafka only logs what a listener raises.
            self._failure = error
            return
        self._assigned, self._fetched, self._last_heard = set(assigned), Fetched(), {}
        for partition in assigned:
            self._client.seek(partition, self._resume_offset(partition))
        self._client.resume(*assigned)

    async def gather(self) -> None:
        """Fetch until a batch is full or `batch_seconds` are over."""
        clock, batch_bytes = asyncio.get_running_loop().time, self._options.batch_mb * MIB
        began = clock()
        while self._fetched.size_bytes < batch_bytes and (left := began + self._options.batch_seconds - clock()) > 0:
            await self._poll(left, batch_bytes)
            # A poll that finds messages waiting never yields to the event loop.
            await asyncio.sleep(0)
        self._listened_seconds += clock() - began

    async def commit(self) -> Fetched:
        """Hand what was gathered to the sink, and return it. If the sink raises, it is kept for another try."""
        async with self._committing:
            fetched = self._fetched
            positions = await self._positions()
            fetched.after = {key: place for key, place in positions.items() if place != self._committed.get(key)}
            fetched.before = {key: self._committed[key] for key in fetched.after if key in self._committed}
            if fetched.after or fetched.messages:
                await self._sink.commit(fetched)
            self._committed |= fetched.after
            self._fetched = Fetched()
            self._ends |= self._known_ends()
        return fetched

    async def recover(self, error: OutOfRangeError) -> None:
        """Go on from the oldest message that there is. Commit first, and again afterwards."""
        beginnings = await self._client.beginning_offsets(list(error.offsets))
        for partition in error.offsets.keys() & self._assigned:
            skipped = beginnings[partition] - error.offsets[partition]
            place = {"topic": partition.topic, "partition": partition.partition, "offset": error.offsets[partition]}
            if skipped <= 0:
                log.warning("a Kafka partition is shorter than it was, and is read again from its start", **place)
            elif partition in self._committed:
                log.warning("Kafka deleted messages before they were read", messages=skipped, **place)
                self._fetched.losses.append(Loss(partition, self._position(partition, beginnings[partition]), skipped))
            self._client.seek(partition, beginnings[partition])

    async def refresh_ends(self) -> None:
        """Keeps the lag true while nothing is fetched."""
        with suppress(KafkaError, TimeoutError):
            async with asyncio.timeout(self._options.refresh_seconds):
                self._ends |= await self._client.end_offsets(list(self._assigned))

    def silent(self) -> list[Partition]:
        """The partitions whose leader has stopped answering. aiokafka would retry them for ever without a word."""
        for partition in self._assigned & self._client.assignment():
            signs = self._client.last_poll_timestamp(partition), self._committed.get(partition)
            if partition not in self._last_heard or self._last_heard[partition][0] != signs:
                self._last_heard[partition] = signs, self._listened_seconds
        long_ago = self._listened_seconds - self._options.silence_seconds
        return sorted(partition for partition, (_, heard) in self._last_heard.items() if heard < long_ago)

    def progress(self) -> list[PartitionProgress]:
        found = []
        for partition in sorted(self._assigned):
            place, end = self._committed.get(partition), self._ends.get(partition)
            offset = place.offset if place else None
            lag = None if end is None else max(end - (offset or 0), 0)
            found.append(PartitionProgress(**partition._asdict(), offset=offset, lag=lag))
        return found

    async def _poll(self, seconds: float, batch_bytes: int) -> None:
        if self._failure:
            raise self._failure
        try:
            polled = await self._client.getmany(timeout_ms=seconds * 1000, max_records=self._records_a_poll)
        except NoOffsetForPartitionError:
            return  # Between an assignment and the seek that follows it.
        except OffsetOutOfRangeError as error:
            raise OutOfRangeError(error.args[0]) from None
        if count := sum(map(len, polled.values())):
            size_bytes = max(sum(sum(map(_size_of, messages)) for messages in polled.values()), count)
            for messages in polled.values():
                self._fetched.messages += messages
            self._fetched.size_bytes += size_bytes
            fitting = count * batch_bytes // (4 * size_bytes) + 1
            self._records_a_poll = min(fitting, 4 * self._records_a_poll, MOST_RECORDS_A_POLL)

    async def _positions(self) -> dict[Partition, Position]:
        """The consumer's own, not the last message's: transaction markers and compaction leave gaps."""
        # An offset of 0 in a partition never read is only a guess until the broker has answered a fetch.
        known = self._known_ends().keys() | (self._committed.keys() & self._client.assignment())
        return {partition: self._position(partition, await self._client.position(partition)) for partition in known}

    def _known_ends(self) -> dict[Partition, int]:
        owned = self._assigned & self._client.assignment()
        ends = {partition: self._client.last_stable_offset(partition) for partition in owned}
        return {partition: end for partition, end in ends.items() if end is not None}

    def _position(self, partition: Partition, offset: int) -> Position:
        return Position(offset, self._topics[partition.topic].id)

    def _resume_offset(self, partition: Partition) -> int:
        stored, topic_id = self._committed.get(partition), self._topics[partition.topic].id
        if stored and stored.topic_id and topic_id and stored.topic_id != topic_id:
            log.warning("a Kafka topic was created anew, and is read from its start", **partition._asdict())
            return 0
        return stored.offset if stored else 0
