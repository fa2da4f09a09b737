"""How far a consumer has come, as the status route shows it."""

from typing import Literal

from pydantic import BaseModel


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
