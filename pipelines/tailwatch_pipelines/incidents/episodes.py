"""A stretch of one job's life that needs a diagnosis."""

import math
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Literal

from tailwatch_pipelines.incidents.baseline import Reading
from tailwatch_pipelines.incidents.pace import BUCKET_SECONDS

# A slowdown is a rise over the job's past. A stall is a lack of progress. An opening is the job's first stretch, or
# one after a lasting improvement: it has no past, so its ranks are compared with each other.
Kind = Literal["slowdown", "stall", "opening"]
# Standard errors taken off a rise before it is believed.
DOUBT_SIGMAS = 2.0


def moment(epoch_seconds: float) -> datetime:
    return datetime.fromtimestamp(epoch_seconds, UTC)


@dataclass(slots=True)
class Episode:
    """Times are seconds since the epoch."""

    kind: Kind
    job: str
    source: str
    start: float
    # When the data first showed it. No data after this can take it back.
    noticed: float
    last_seen: float
    end: float | None = None
    # Where the healthy stretch to compare it with ends.
    healthy_until: float = 0.0
    # When its job was first heard of.
    first_seen: float = 0.0
    # The slowdown that was already under way, and the multiple of the baseline at which that held the job.
    parent: str | None = None
    floor: float = 1.0
    # The same by the mean alone, which is what costs time.
    cost_floor: float = 1.0
    # When a further slowdown first began on top of this one.
    worsened: float | None = None
    # The job's usual time between buckets that hold rows, and its rows a second.
    spacing_seconds: float = BUCKET_SECONDS
    rows_per_second: float = 0.0
    # The end of its last bucket that was clearly slow.
    last_slow: float = 0.0
    # Row-time above `cost_floor`, and at it.
    excess_us: float = 0.0
    usual_us: float = 0.0
    weight: float = 0.0
    weighted_ratio: float = 0.0
    # The highest rise over the baseline that chance could not explain.
    assured_rise: float = 0.0

    @property
    def id(self) -> str:
        return f"{self.kind}/{self.start:.0f}/{self.source}/{self.job}"

    @property
    def level(self) -> float:
        """The mean multiple of the baseline."""
        return self.weighted_ratio / self.weight if self.weight else self.floor

    @property
    def cost_level(self) -> float:
        return self.cost_floor * (1 + max(self.excess_us, 0) / self.usual_us) if self.usual_us else self.cost_floor

    def add(self, reading: Reading, noise: float) -> None:
        self.charge(reading, reading.observed_us)
        # One freak bucket costs what it costs, but does not set the level.
        ceiling = 4 * self.level if self.weight else math.inf
        if reading.ratio > (self.floor + self.level) / 2:
            self.last_slow = self.last_seen
        self.weight += reading.weight
        self.weighted_ratio += reading.weight * min(reading.ratio, ceiling)
        error = noise * math.sqrt(1 / self.weight + 1 / reading.sightings)
        if reading.time >= self.noticed:
            self.assured_rise = max(self.assured_rise, self.level - 1 - DOUBT_SIGMAS * error)

    def charge(self, reading: Reading, observed_us: float) -> None:
        self.usual_us += self.cost_floor * reading.expected_us
        self.excess_us += observed_us - self.cost_floor * reading.expected_us
        self.last_seen = reading.time + BUCKET_SECONDS
