"""What the consumer hands over, what it needs from whatever keeps it, and how far it has come."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Literal, Protocol

from pydantic import BaseModel

from tailwatch.offsets import Loss, Partition, Position

Headers = tuple[tuple[str, bytes | None], ...]


class Message(Protocol):
    """aiokafka's `ConsumerRecord`, as far as it is used."""

    topic: str
    partition: int
    offset: int
    # Epoch milliseconds; negative or None where the producer gave none.
    timestamp: int | None
    value: bytes | None
    headers: Headers


@dataclass
class Fetched:
    """Everything between two positions of some partitions. Each partition's messages are in order."""

    messages: list[Message] = field(default_factory=list)
    size_bytes: int = 0
    # The positions before it, as the sink gave or was last given them. A sink that several consumers share refuses
    # a commit where they are no longer its own. A partition that was never read has none.
    before: dict[Partition, Position] = field(default_factory=dict)
    after: dict[Partition, Position] = field(default_factory=dict)
    losses: list[Loss] = field(default_factory=list)


class Sink(Protocol):
    async def positions(self, partitions: Collection[Partition]) -> dict[Partition, Position]:
        """Where the last commit left each partition, leaving out those never read."""

    async def commit(self, fetched: Fetched) -> None:
        """Keep the messages and `fetched.after` durably, the positions never before the messages.

        OverloadedError pauses the consumer, which offers the same again. Any other error ends it.
        """


class PartitionProgress(BaseModel):
    topic: str
    partition: int
    # The next offset to store.
    offset: int | None
    # Offsets that the broker holds beyond it; null until the broker has said.
    lag: int | None


class Progress(BaseModel):
    state: Literal["connecting", "reading", "paused", "stopped"] = "connecting"
    problem: str | None = None
    # Over all partitions; null while it is unknown for any of them.
    lag: int | None = None
    # Stored since the consumer started.
    messages: int = 0
    # Deleted by the broker before they were read.
    lost_messages: int = 0
    # Configured topics that are not being read, and why.
    absent_topics: dict[str, str] = {}
    partitions: list[PartitionProgress] = []
