"""Feeds a sink from Kafka for as long as it runs, through outages and changes to the topics."""

import asyncio
from collections.abc import Callable, Mapping

import structlog
from aiokafka.errors import KafkaError
from tenacity import AsyncRetrying, RetryCallState, retry_if_exception_type, wait_exponential

from tailwatch.errors import OverloadedError
from tailwatch.options import KafkaOptions
from tailwatch.transports.kafka.catalog import DOES_NOT_EXIST, BrokerError, Catalog, Topic
from tailwatch.transports.kafka.messages import Fetched, Progress, Sink
from tailwatch.transports.kafka.reader import OutOfRangeError, Reader

log = structlog.get_logger(__name__)

FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS = 0.1, 5.0


class Consumer:
    """Positions live in the sink, never in Kafka.

    Without a `group` it reads every partition, so two services with stores of their own each get all the data.
    With one, the members share the partitions, and must share the sink too.
    `report` is told what is wrong, and None once nothing is.
    """

    def __init__(
        self, options: KafkaOptions, sink: Sink, report: Callable[[str | None], object], group: str | None = None
    ) -> None:
        self._options, self._sink, self._report, self._group = options, sink, report, group
        self._catalog = Catalog(options)
        # Replaced, never changed, so any thread may read it. Its counts go on from what they are set to.
        self.progress = Progress()

    async def run(self) -> None:
        """Runs until it is cancelled or the sink fails. It may then be run again."""
        try:
            while True:
                try:
                    await self._read_while_unchanged(await self._existing_topics())
                except (BrokerError, KafkaError) as error:
                    self._show(state="connecting", lag=None)
                    self._set_problem(str(error))
                    await asyncio.sleep(self._options.refresh_seconds)
        finally:
            self._catalog.close()
            self._show(state="stopped", lag=None)

    async def _existing_topics(self) -> dict[str, Topic]:
        while not (topics := await self._describe()):
            self._show(state="reading", lag=None, partitions=[])
            self._set_problem(self._unreadable_topics())
            await asyncio.sleep(self._options.refresh_seconds)
        return topics

    async def _describe(self) -> dict[str, Topic]:
        topics = await self._catalog.describe()
        for name, reason in self._catalog.absent.items() - self.progress.absent_topics.items():
            log.warning("a Kafka topic is not being read", topic=name, reason=reason)
        self._show(absent_topics=self._catalog.absent)
        return topics

    async def _read_while_unchanged(self, topics: Mapping[str, Topic]) -> None:
        reader, clock = Reader(self._options, topics, self._sink, self._group), asyncio.get_running_loop().time
        try:
            await reader.start()
            described = clock()
            while True:
                out_of_range = await self._gather_and_commit(reader)
                if out_of_range or clock() - described >= self._options.refresh_seconds:
                    if await self._describe() != topics:
                        return
                    described = clock()
                if out_of_range:
                    await reader.recover(out_of_range)
                self._check_leaders(reader)
        finally:
            await reader.stop()

    async def _gather_and_commit(self, reader: Reader) -> OutOfRangeError | None:
        out_of_range = None
        try:
            await reader.gather()
        except OutOfRangeError as error:
            out_of_range = error
        await self._commit(reader)
        return out_of_range

    async def _commit(self, reader: Reader) -> None:
        """While this waits, nothing is polled, so aiokafka holds one fetch at most and the rest stays in Kafka."""

        async def show_pause(_: RetryCallState) -> None:
            await reader.refresh_ends()
            self._show_partitions(reader, state="paused")

        pauses = wait_exponential(FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS)
        retrying = AsyncRetrying(retry=retry_if_exception_type(OverloadedError), wait=pauses, before_sleep=show_pause)
        fetched: Fetched = await retrying(reader.commit)
        self._show_partitions(
            reader,
            state="reading",
            messages=self.progress.messages + len(fetched.messages),
            lost_messages=self.progress.lost_messages + sum(loss.messages for loss in fetched.losses),
        )

    def _check_leaders(self, reader: Reader) -> None:
        if not (silent := reader.silent()):
            # After a reconnection, a problem is over only once a leader has answered.
            if not self.progress.partitions or any(partition.lag is not None for partition in self.progress.partitions):
                self._set_problem(self._unreadable_topics())
            return
        problem = (
            f"no answer from the leader of {len(silent)} partitions, such as {silent[0].topic} {silent[0].partition}; "
            "check that the brokers are up, and that their advertised.listeners can be reached from here"
        )
        if len(silent) == len(self.progress.partitions):
            raise BrokerError(problem)
        self._set_problem(problem)

    def _unreadable_topics(self) -> str | None:
        """A topic that no collector has written to yet is no fault of the service."""
        absent = self._catalog.absent.items()
        return "; ".join(f"topic {name} {reason}" for name, reason in absent if reason != DOES_NOT_EXIST) or None

    def _set_problem(self, problem: str | None) -> None:
        if problem and problem != self.progress.problem:
            log.warning("Kafka cannot be read", reason=problem)
        elif self.progress.problem and not problem:
            log.info("Kafka can be read again")
        self._show(problem=problem)
        self._report(problem)

    def _show_partitions(self, reader: Reader, **changes: object) -> None:
        partitions = reader.progress()
        lags = [partition.lag for partition in partitions if partition.lag is not None]
        self._show(partitions=partitions, lag=sum(lags) if len(lags) == len(partitions) else None, **changes)

    def _show(self, **changes: object) -> None:
        self.progress = self.progress.model_copy(update=changes)
