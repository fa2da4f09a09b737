"""How far each Kafka partition has been read, as the store and the archive keep it."""

from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple

import msgspec

POSITION_PREFIX = "kafka/position/"
# Notes of messages lost to retention, as JSON: topic, partition, messages and time. Alerts are raised from them.
LOST_PREFIX = "kafka/lost/"


class Partition(NamedTuple):
    """Equal to aiokafka's `TopicPartition`."""

    topic: str
    partition: int


@dataclass(frozen=True)
class Position:
    # The next offset to read.
    offset: int
    # Offsets mean nothing in another topic of the same name.
    topic_id: str | None = None


@dataclass(frozen=True)
class Loss:
    """Offsets that the broker deleted before they were read."""

    partition: Partition
    resumed_at: Position
    messages: int

    def note(self, now: datetime) -> tuple[str, bytes]:
        """Its key and value in the store's state."""
        place = f"{key_of(self.partition)}/{self.resumed_at.topic_id or ''}/{self.resumed_at.offset}"
        note = {**self.partition._asdict(), "messages": self.messages, "time": now}
        return LOST_PREFIX + place, msgspec.json.encode(note)


def key_of(partition: Partition) -> str:
    return f"{partition.topic}/{partition.partition}"
