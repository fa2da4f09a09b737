"""Follows each job through its pace. The result depends on the data alone, wherever time is cut into pieces."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import groupby
from operator import itemgetter

import msgspec
import polars as pl

from tailwatch_pipelines.incidents.baseline import LEAST_SIGHTINGS, Sums
from tailwatch_pipelines.incidents.episodes import Episode
from tailwatch_pipelines.incidents.pace import BUCKET_SECONDS, COLLECTIVES, STEP
from tailwatch_pipelines.incidents.slowdowns import Track
from tailwatch_pipelines.incidents.thresholds import IncidentThresholds
from tailwatch_pipelines.records import TEXT

# Only these show that a job moves. A server without requests is not hung.
PROGRESS_SOURCES = (COLLECTIVES, STEP)
GAPS_TO_A_STALL = 3
LONGEST_LEARNT_STALL_SECONDS = 600.0
# A silent job's baseline is dropped after an hour, or after a day if it was last seen slow.
FORGET_SECONDS, FORGET_SLOW_SECONDS = 3600.0, 86_400.0
MOST_SOURCES = 32
FOLLOWED_SCHEMA = {"job": TEXT, "state": pl.Binary(), "episodes": pl.Binary()}


@dataclass(slots=True)
class Bucket:
    time: float
    source: str
    sums: Sums
    last_entered: float
    last_finished: float


@dataclass(slots=True)
class JobState:
    job: str
    tracks: dict[str, Track] = field(default_factory=dict)
    last_time: float = 0.0
    paused_until: float = 0.0
    progressed: float | None = None
    progress_buckets: int = 0
    longest_gap_seconds: float = 0.0

    def feed(self, bucket: Bucket, limits: IncidentThresholds, ended: list[Episode]) -> None:
        self.last_time = bucket.time
        if bucket.source in limits.pause_names:
            self._progress(bucket.last_entered, bucket.last_finished, limits, ended)
            self.paused_until = max(self.paused_until, bucket.last_finished)
            return
        if bucket.source in PROGRESS_SOURCES:
            self._progress(bucket.time, bucket.last_entered, limits, ended)
        if bucket.time < self.paused_until or len({*self.tracks, bucket.source}) > MOST_SOURCES:
            return
        track = self.tracks.get(bucket.source) or self.tracks.setdefault(bucket.source, Track(self.job, bucket.source))
        had_baseline = bool(track.baseline.usual)
        judged = track.feed(bucket.time, bucket.sums, limits, ended)
        if had_baseline and not judged and bucket.source == COLLECTIVES and STEP in self.tracks:
            self.tracks[STEP].start_afresh()

    def under_way(self, now: float, limits: IncidentThresholds) -> list[Episode]:
        stall = self._stall(now, limits)
        episodes = [episode for track in self.tracks.values() for episode in track.under_way()]
        return [*episodes, stall] if stall else episodes

    def is_forgotten(self, now: float) -> bool:
        slow = any(track.slowdowns for track in self.tracks.values())
        return now - max(self.last_time, self.paused_until) > (FORGET_SLOW_SECONDS if slow else FORGET_SECONDS)

    def _progress(self, time: float, until: float, limits: IncidentThresholds, ended: list[Episode]) -> None:
        if stall := self._stall(time, limits):
            stall.end = time
            ended.append(stall)
            # A job that came back by itself may do so again, as after a long checkpoint that it did not announce.
            gap = min(time - stall.start, LONGEST_LEARNT_STALL_SECONDS) / 2
        else:
            gap = time - (self.progressed or time)
        self.longest_gap_seconds = max(self.longest_gap_seconds, gap)
        self.progressed = max(self.progressed or until, until)
        self.progress_buckets = min(self.progress_buckets + 1, LEAST_SIGHTINGS)

    def _stall(self, now: float, limits: IncidentThresholds) -> Episode | None:
        if self.progressed is None or self.progress_buckets < LEAST_SIGHTINGS // 2:
            return None
        patience = max(limits.hang_seconds, GAPS_TO_A_STALL * (self.longest_gap_seconds + BUCKET_SECONDS))
        if now - self.progressed <= patience:
            return None
        source = COLLECTIVES if COLLECTIVES in self.tracks else STEP
        stall = Episode("stall", self.job, source, self.progressed, self.progressed + patience, last_seen=now)
        stall.healthy_until, stall.spacing_seconds = stall.start, self.longest_gap_seconds + BUCKET_SECONDS
        return stall


def follow_jobs(rows: pl.DataFrame, *, until: float, limits: IncidentThresholds) -> pl.DataFrame:
    """Advance each job to `until`. `rows` holds its pace, and its earlier `state` in a row with no time.

    Gives each job's new state (null once it is forgotten) and its episodes: those that ended, and those under way.
    """
    states = {
        job: msgspec.msgpack.decode(state, type=JobState)
        for job, state in rows.drop_nulls("state").select("job", "state").iter_rows()
    }
    episodes: dict[str, list[Episode]] = {job: [] for job in states}
    for job, bucket in _buckets(rows.drop_nulls("time"), limits):
        state, found = states.get(job), episodes.setdefault(job, [])
        if state is None or state.is_forgotten(bucket.time):
            found += state.under_way(bucket.time, limits) if state else []
            state = states[job] = JobState(job)
        state.feed(bucket, limits, found)
    followed = [
        (
            job,
            None if state.is_forgotten(until) else msgspec.msgpack.encode(state),
            msgspec.msgpack.encode(episodes[job] + state.under_way(until, limits)),
        )
        for job, state in states.items()
    ]
    return pl.DataFrame(followed, schema=FOLLOWED_SCHEMA, orient="row")


def episodes_of(followed: pl.DataFrame) -> list[Episode]:
    return [one for packed in followed["episodes"] for one in msgspec.msgpack.decode(packed, type=list[Episode])]


def _buckets(pace: pl.DataFrame, limits: IncidentThresholds) -> Iterator[tuple[str, Bucket]]:
    """In order of time. A pause comes first in its bucket, so that it covers it."""
    ordered = pace.sort("job", "time", ~pl.col("source").is_in(list(limits.pause_names)), "source", "shape").select(
        "job",
        pl.col("time").dt.epoch("us") / 1e6,
        "source",
        "shape",
        pl.col("count", "total_us").cast(pl.Float64),
        pl.col("p99_us") * pl.col("count"),
        pl.col("last_entered", "last_finished").dt.epoch("us") / 1e6,
    )
    for (job, time, source), group in groupby(ordered.iter_rows(), itemgetter(0, 1, 2)):
        rows = list(group)
        sums = {row[3]: (1.0, row[4], row[5], row[6]) for row in rows}
        yield job, Bucket(time, source, sums, max(row[7] for row in rows), max(row[8] for row in rows))
