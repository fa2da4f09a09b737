"""Sustained rises in one series of durations, found bucket by bucket.

A bucket is held back while it may belong to a rise or a recovery (a clipped CUSUM each), and only then is it learnt
as healthy or charged to a slowdown. So a baseline never sees a slowdown, however long that lasts. Slowdowns nest: a
second fault is a rise over the level at which the first one holds the job.
"""

import math
from copy import copy
from dataclasses import dataclass, field
from itertools import pairwise

from tailwatch_pipelines.incidents.baseline import Baseline, Reading, Sums
from tailwatch_pipelines.incidents.episodes import Episode
from tailwatch_pipelines.incidents.pace import BUCKET_SECONDS
from tailwatch_pipelines.incidents.thresholds import IncidentThresholds

# Fewer buckets than this are a spike, however long they span.
LEAST_BUCKETS = 4
MOST_HELD = 120
DEEPEST_NESTING = 6
# A job has improved for good after this many buckets at this share of its level.
EASED_BUCKETS, EASED_RATIO = 6, 0.85
# A healthy stretch from longer ago differs in too much else to be compared with.
OLDEST_REFERENCE_SECONDS = 7200
SMOOTHING = 1 / 24


@dataclass(slots=True)
class Run:
    """The last `length` held buckets lean one way, by `total` in all."""

    total: float = 0.0
    length: int = 0

    def add(self, step: float) -> None:
        self.total += step
        self.length += 1
        if self.total <= 0:
            self.total, self.length = 0.0, 0


@dataclass(slots=True)
class Track:
    job: str
    source: str
    baseline: Baseline = field(default_factory=Baseline)
    held: list[Reading] = field(default_factory=list)
    rise: Run = field(default_factory=Run)
    recovery: Run = field(default_factory=Run)
    slowdowns: list[Episode] = field(default_factory=list)
    previous: Episode | None = None
    opening: Episode | None = None
    healthy_level: float = 1.0
    eased: list[float] = field(default_factory=list)
    first_time: float | None = None
    last_time: float = 0.0
    buckets: int = 0
    spacing_seconds: float = BUCKET_SECONDS
    rows_per_bucket: float = 0.0

    def feed(self, time: float, sums: Sums, limits: IncidentThresholds, ended: list[Episode]) -> bool:
        """Take the next bucket, and add what it ends to `ended`. False if its shapes are too new to judge."""
        self._note_cadence(time, sums)
        reading = self.baseline.read(time, sums, limits.tail_weight)
        if reading:
            self._weigh(reading, limits, ended)
        elif self.slowdowns:
            self.baseline.learn_while_slow(sums, self.slowdowns[-1].level)
        else:
            self._release(len(self.held), limits, ended)
            self.rise = Run()
            self.baseline.learn(time, sums, limits.tail_weight)
        if self.opening:
            self.opening.last_seen = time + BUCKET_SECONDS
        elif reading and self.first_time is not None:
            self.opening = self._episode_from(self.first_time, time, opening=True)
        return reading is not None

    def start_afresh(self) -> None:
        """The workload changed, so its past says nothing about it."""
        if not self.slowdowns:
            self.baseline, self.held, self.rise, self.healthy_level = Baseline(), [], Run(), 1.0

    def under_way(self) -> list[Episode]:
        """What is open, charged with the buckets that are still held."""
        slowdowns = [copy(episode) for episode in self.slowdowns]
        for reading in self.held if slowdowns else ():
            _charge(slowdowns, reading, self.baseline.noise)
        return [*slowdowns, copy(self.opening)] if self.opening else slowdowns

    def _note_cadence(self, time: float, sums: Sums) -> None:
        share = max(SMOOTHING, 1 / (self.buckets + 1))
        if self.first_time is None:
            self.first_time = time
        else:
            gap = time - self.last_time
            usual = self.buckets == 1 or gap < 20 * self.spacing_seconds
            self.spacing_seconds += max(SMOOTHING, 1 / self.buckets) * (gap - self.spacing_seconds) * usual
        self.rows_per_bucket += share * (sum(one[1] for one in sums.values()) - self.rows_per_bucket)
        self.last_time, self.buckets = time, min(self.buckets + 1, MOST_HELD)

    def _weigh(self, reading: Reading, limits: IncidentThresholds, ended: list[Episode]) -> None:
        self.held.append(reading)
        level, noise = self.slowdowns[-1].level if self.slowdowns else 1.0, self.baseline.noise
        slack, clip = self._slack(limits), self._clip(limits)
        self.rise.add(reading.weight * (min(reading.ratio / level - 1, clip) - slack))
        if self.slowdowns:
            floor = self.slowdowns[-1].floor
            recovered_below = floor + min((level - floor) / 2, floor * max(1.5 * limits.least_rise, noise))
            self.recovery.add(reading.weight * max(-clip, min(recovered_below - reading.ratio, clip)))
        if self._has_risen(level, limits):
            self._begin(level, limits, ended)
        elif self._has_recovered(level, limits):
            self._end(limits, ended)
        else:
            if len(self.held) > MOST_HELD:
                self.rise, self.recovery = Run(), Run()
            self._release(len(self.held) - max(self.rise.length, self.recovery.length), limits, ended)

    def _slack(self, limits: IncidentThresholds) -> float:
        """The rise that counts for nothing. A slowed job is noisier, so a second slowdown needs more."""
        return max(0.7 * limits.least_rise, self.baseline.noise / 2) * (2 if self.slowdowns else 1)

    def _clip(self, limits: IncidentThresholds) -> float:
        return max(4 * limits.least_rise, 3 * self.baseline.noise)

    def _has_risen(self, level: float, limits: IncidentThresholds) -> bool:
        if self.rise.length < LEAST_BUCKETS or len(self.slowdowns) >= DEEPEST_NESTING:
            return False
        run, slack, clip = self.held[-self.rise.length :], self._slack(limits), self._clip(limits)
        weight = sum(reading.weight for reading in run)
        rise = sum(reading.weight * min(reading.ratio / level - 1, 2 * clip) for reading in run) / weight
        # A spike among buckets that are barely slow is still a spike.
        slow = [reading for reading in run if reading.ratio / level - 1 > max(slack, rise / 2)]
        if len(slow) < LEAST_BUCKETS or slow[-1].time - slow[0].time < limits.sustained_seconds:
            return False
        error = self.baseline.noise * math.sqrt(1 / weight + 1 / run[-1].sightings)
        return rise >= max(limits.rise_sigmas * error, 1.25 * slack)

    def _has_recovered(self, level: float, limits: IncidentThresholds) -> bool:
        if self.recovery.length < LEAST_BUCKETS:
            return False
        run = self.held[-self.recovery.length :]
        if run[-1].time - run[0].time < limits.recovery_seconds:
            return False
        weight = sum(reading.weight for reading in run)
        fall = sum(reading.weight * max(level - reading.ratio, 0) for reading in run) / weight
        return fall >= limits.rise_sigmas * self.baseline.noise / math.sqrt(weight)

    def _begin(self, level: float, limits: IncidentThresholds, ended: list[Episode]) -> None:
        run = self.held[-self.rise.length :]
        self._release(len(self.held) - _likeliest_length(run, level), limits, ended)
        episode = self._episode_from(self.held[0].time, self.last_time)
        if self.slowdowns:
            parent = self.slowdowns[-1]
            episode.parent, episode.floor, episode.cost_floor = parent.id, level, parent.cost_level
            parent.worsened = parent.worsened or episode.start
        earlier = self.slowdowns[-1] if self.slowdowns else self.previous
        recent = earlier and episode.start - (earlier.end or episode.start) < limits.evidence_seconds
        if earlier and recent and episode.start - earlier.healthy_until < OLDEST_REFERENCE_SECONDS:
            episode.healthy_until = earlier.healthy_until
        self.slowdowns.append(episode)
        self._release(len(self.held), limits, ended)
        self.rise, self.recovery = Run(), Run()

    def _end(self, limits: IncidentThresholds, ended: list[Episode]) -> None:
        self._release(len(self.held) - self.recovery.length, limits, ended)
        episode, again = self.slowdowns.pop(), self.held
        episode.end = episode.last_seen
        ended.append(episode)
        self.previous, self.held, self.rise, self.recovery = episode, [], Run(), Run()
        for reading in again:
            self._weigh(reading, limits, ended)

    def _release(self, count: int, limits: IncidentThresholds, ended: list[Episode]) -> None:
        released, self.held = self.held[:count], self.held[count:]
        for reading in released:
            if self.slowdowns:
                _charge(self.slowdowns, reading, self.baseline.noise)
            else:
                self.baseline.learn(reading.time, reading.sums, limits.tail_weight, sightings=reading.sightings)
                self._note_easing(reading, ended)

    def _note_easing(self, reading: Reading, ended: list[Episode]) -> None:
        """A lasting improvement ends the opening: whatever held the job back from its start may be mended."""
        if reading.ratio > self.healthy_level * min(EASED_RATIO, 1 - self.baseline.noise):
            self.healthy_level += SMOOTHING * (min(reading.ratio, 1.0) - self.healthy_level)
            self.eased = []
            return
        self.eased.append(reading.time)
        if len(self.eased) >= EASED_BUCKETS and self.opening:
            self.opening.end = self.opening.last_seen = self.eased[0]
            ended.append(self.opening)
            self.opening = self._episode_from(self.eased[0], self.last_time, opening=True)
            self.healthy_level, self.eased = reading.ratio, []

    def _episode_from(self, start: float, noticed: float, *, opening: bool = False) -> Episode:
        return Episode(
            "opening" if opening else "slowdown",
            self.job,
            self.source,
            start,
            noticed,
            last_seen=noticed + BUCKET_SECONDS,
            healthy_until=start,
            first_seen=self.first_time or start,
            spacing_seconds=self.spacing_seconds,
            rows_per_second=self.rows_per_bucket / self.spacing_seconds,
        )


def _charge(slowdowns: list[Episode], reading: Reading, noise: float) -> None:
    """Each slowdown pays for its own layer, so no second is counted twice."""
    for lower, upper in pairwise(slowdowns):
        lower.charge(reading, upper.cost_floor * reading.expected_us)
    slowdowns[-1].add(reading, noise)


def _likeliest_length(run: list[Reading], level: float) -> int:
    """How many of the last buckets belong to the rise. A CUSUM's own start is early when the rise is large."""
    ceiling = sorted(reading.ratio for reading in run)[-2]
    total = weight = 0.0
    best = (0.0, len(run))
    for length, reading in enumerate(reversed(run), 1):
        total += reading.weight * (min(reading.ratio, ceiling) / level - 1)
        weight += reading.weight
        if length >= LEAST_BUCKETS - 1:
            best = max(best, (total / math.sqrt(weight), length))
    return best[1]
