"""A time range, cut into buckets."""

import math
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from typing import Literal

import polars as pl

from tailwatch.service import Service
from tailwatch.store.store import Store
from tailwatch_pipelines.history import EARLIEST, LATEST, Span
from tailwatch_pipelines.records import TIME, RecordName

MINUTE, HOUR, DAY = 60, 3_600, 86_400
# Each of those from a minute up holds whole minutes, and each from an hour up whole hours, as the rollups do.
WIDTHS_SECONDS = (1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1_800, HOUR, 2 * HOUR, 3 * HOUR, 6 * HOUR, 12 * HOUR)
EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
DEFAULT_RANGE = timedelta(hours=1)
# More raw rows than this take too long for a panel that refreshes, so rollups or samples answer instead.
MAX_RAW_ROWS = 400_000
# More lines than this cannot be told apart.
MAX_SERIES = 20
# A series is drawn as broken where it is silent for this many of its usual steps.
GAP_STEPS = 3

Source = Literal["raw", "rollups", "sampled", "results"]


@dataclass(frozen=True)
class Grid:
    """Buckets start at multiples of their width, so that a refresh does not move them."""

    span: Span
    seconds: int

    @classmethod
    def over(cls, span: Span, points: int) -> "Grid":
        # The two ends may each fall inside a bucket.
        return cls(span, 1).at_least(span.seconds / (points - 2))

    @classmethod
    def whole_range(cls, span: Span) -> "Grid":
        """For one figure over the range. Whole minutes would blur a short range's ends too much."""
        return cls(span, 1 if span.seconds <= 10 * MINUTE else MINUTE)

    def at_least(self, seconds: float) -> "Grid":
        wanted = max(seconds, self.seconds)
        width = next((width for width in WIDTHS_SECONDS if width >= wanted), math.ceil(wanted / DAY) * DAY)
        return replace(self, seconds=width)

    @property
    def width(self) -> timedelta:
        return timedelta(seconds=self.seconds)

    @property
    def whole(self) -> Span:
        """The range from its first bucket's start."""
        return Span(floor(self.span.start, self.seconds), self.span.end)

    def reads_raw(self, store: Store, record: RecordName, most_rows: int = MAX_RAW_ROWS) -> bool:
        """Whether raw rows give more detail than the rollups, at a fair cost, and none of them has expired."""
        if self.seconds >= MINUTE or not 0 < store.count(record, self.whole) <= most_rows:
            return False
        held = store.extent(record) if store.expired_through() != EARLIEST else None
        return held is None or held.start <= self.span.start

    def starts(self) -> list[datetime]:
        whole = self.whole
        return [whole.start + self.width * index for index in range(math.ceil(whole.seconds / self.seconds))]

    def bucket(self) -> pl.Expr:
        return (pl.col("time").dt.epoch("us") // (self.seconds * 10**6) * (self.seconds * 10**6)).cast(TIME)

    @property
    def bucket_sql(self) -> str:
        width_us = self.seconds * 10**6
        return f"make_timestamp(epoch_us(time) // {width_us} * {width_us})"


@dataclass(frozen=True)
class Answer:
    rows: pl.DataFrame
    source: Source = "results"
    bucket_seconds: int | None = None
    # Less important rows or series were left out.
    truncated: bool = False


def floor(time: datetime, seconds: int) -> datetime:
    return time - timedelta(seconds=int(time.timestamp()) % seconds, microseconds=time.microsecond)


def bounded(span: Span, service: Service, start_given: bool) -> Span:
    """An open end is the latest data, and a missing start an hour before the end."""
    end = span.end
    if end == LATEST:
        end = max(service.store.watermark() or service.clock(), span.start) + timedelta(microseconds=1)
    start = span.start if start_given else end - DEFAULT_RANGE
    return Span(max(start, EPOCH), max(end, EPOCH + timedelta(microseconds=1)))


def with_gaps(rows: pl.DataFrame, grid: Grid) -> pl.DataFrame:
    """Sort by time, with an empty row wherever a series fell silent, so that no line is drawn across the silence."""
    keys = ["series"] if "series" in rows.columns else []
    step = pl.col("time").shift(-1) - pl.col("time")
    silent = step > GAP_STEPS * step.quantile(0.5, "lower")
    last_before = rows.sort("time").filter(silent.over(keys) if keys else silent)
    breaks = last_before.select(pl.col("time") + grid.width, *keys)
    return pl.concat([rows, breaks], how="diagonal").sort("time", *keys)
