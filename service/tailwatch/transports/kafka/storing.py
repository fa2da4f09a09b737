"""The service's store as a consumer's sink: rows and offsets in one transaction."""

import asyncio
from collections.abc import Collection, Mapping, Sequence

import msgspec

from tailwatch.errors import OverloadedError
from tailwatch.offsets import LOST_PREFIX, POSITION_PREFIX, Partition, Position, key_of
from tailwatch.service import Service
from tailwatch.store.batch import Batch
from tailwatch.transports.kafka.consumer import Consumer
from tailwatch.transports.kafka.decoding import MessageDecoder
from tailwatch.transports.kafka.messages import Fetched, Message, Progress
from tailwatch_pipelines.records import SAMPLE_RECORDS, concat_records


async def consume(service: Service) -> None:
    """The background task."""
    consumer = Consumer(service.settings.kafka, StoreSink(service), lambda why: service.health.report("kafka", why))
    notes = await asyncio.to_thread(service.store.state.under, LOST_PREFIX)
    consumer.progress = Progress(lost_messages=sum(msgspec.json.decode(note)["messages"] for note in notes.values()))
    service.transports["kafka"] = lambda: consumer.progress.model_dump()
    await consumer.run()


class StoreSink:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._decoder = MessageDecoder(service.settings)

    async def positions(self, partitions: Collection[Partition]) -> dict[Partition, Position]:
        stored = await asyncio.to_thread(self._service.store.state.under, POSITION_PREFIX)
        found = {partition: stored.get(POSITION_PREFIX + key_of(partition)) for partition in partitions}
        return {partition: msgspec.json.decode(text, type=Position) for partition, text in found.items() if text}

    async def commit(self, fetched: Fetched) -> None:
        state = {POSITION_PREFIX + key_of(one): msgspec.json.encode(place) for one, place in fetched.after.items()}
        state |= dict(loss.note(self._service.clock()) for loss in fetched.losses)
        await self._store(fetched.messages, fetched.size_bytes, state)

    async def _store(self, messages: Sequence[Message], size_bytes: int, state: Mapping[str, bytes]) -> None:
        ingestor, now = self._service.ingestor, self._service.clock()
        with ingestor.holding(size_bytes):
            *apart, last = await ingestor.decoding(lambda: _merged(self._decoder.batches(messages, now), state))
        try:
            for batch in (*apart, last):
                await ingestor.commit(batch)
        except OverloadedError:
            raise
        except Exception as error:
            # Either some message's rows break the commit, or the store is broken and will refuse a reject as well.
            if not messages:
                raise
            if len(messages) == 1:
                await ingestor.commit(_merged([self._decoder.refused(messages[0], error, now)], state)[-1])
                return
            half = len(messages) // 2
            await self._store(messages[:half], size_bytes // 2, {})
            await self._store(messages[half:], size_bytes // 2, state)


def _merged(batches: Sequence[Batch], state: Mapping[str, bytes]) -> list[Batch]:
    """One batch with the offsets, last, and before it the few that the store has to treat by themselves.

    Those are documents: reports known by their content, and cabling, placement or settings said on purpose.
    Stored again after a crash between the commits, they change nothing.
    """
    apart: list[Batch] = []
    together: list[Batch] = []
    for batch in batches:
        describes = not batch.observed and batch.records.keys() - SAMPLE_RECORDS
        (apart if batch.digest or describes else together).append(batch)
    documents = [batch for batch in apart if not batch.digest]
    reports = [batch for batch in apart if batch.digest]
    return [*reports, *([_as_one(documents, {}, False)] if documents else []), _as_one(together, state, True)]


def _as_one(batches: Sequence[Batch], state: Mapping[str, bytes], observed: bool) -> Batch:
    records = concat_records(batch.records for batch in batches)
    rejects = [reject for batch in batches for reject in batch.rejects]
    return Batch(records, rejects, dict(state), observed=observed, source="Kafka")
