"""How an analysis asks for rows, without knowing where they are kept."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Protocol

import polars as pl

from tailwatch_pipelines.records import RECORDS, SAMPLE_RECORDS, TEXT, TIME, RecordName

EARLIEST = datetime(1900, 1, 1, tzinfo=UTC)
LATEST = datetime(9000, 1, 1, tzinfo=UTC)
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
INSTANT, MINUTE, HOUR = timedelta(microseconds=1), timedelta(minutes=1), timedelta(hours=1)

# Column name to the values that it may have.
Where = Mapping[str, Sequence[str] | Sequence[int]]


@dataclass(frozen=True, order=True)
class Span:
    """From `start` up to, but not including, `end`."""

    start: datetime = EARLIEST
    end: datetime = LATEST

    @property
    def seconds(self) -> float:
        return (self.end - self.start).total_seconds()

    def widened(self, before: timedelta, after: timedelta = timedelta()) -> "Span":
        return Span(self.start - before, self.end + after)

    def holds(self, column: str = "time") -> pl.Expr:
        # Polars takes a quarter of a millisecond to make a literal of a datetime with a zone.
        start, end = (pl.lit((time - _EPOCH) // timedelta(microseconds=1), TIME) for time in (self.start, self.end))
        return pl.col(column).is_between(start, end, closed="left")

    def overlaps(self, *others: "Span") -> bool:
        return any(self.start < other.end and other.start < self.end for other in others)

    def within(self, other: "Span | None") -> "Span | None":
        """The time that lies in both."""
        if other is None or not self.overlaps(other):
            return None
        return Span(max(self.start, other.start), min(self.end, other.end))

    def without(self, others: Iterable["Span"]) -> list["Span"]:
        """The stretches that lie in none of the others, in order."""
        edges = [EARLIEST, *(time for other in merge_spans(others) for time in (other.start, other.end)), LATEST]
        return list(filter(None, map(self.within, map(Span, edges[::2], edges[1::2]))))


ALWAYS = Span()


def merge_spans(spans: Iterable[Span], gap: timedelta = timedelta()) -> list[Span]:
    """Sort spans, and join those that are at most `gap` apart."""
    merged: list[Span] = []
    for span in sorted(spans):
        if merged and span.start - merged[-1].end <= gap:
            merged[-1] = Span(merged[-1].start, max(merged[-1].end, span.end))
        else:
            merged.append(span)
    return merged


def hull(spans: Iterable[Span | None]) -> Span | None:
    """The shortest span that holds them all."""
    known = list(filter(None, spans))
    return Span(min(span.start for span in known), max(span.end for span in known)) if known else None


def extent_of(times: pl.Series) -> Span | None:
    first, last = times.min(), times.max()
    return Span(first, last + INSTANT) if isinstance(first, datetime) and isinstance(last, datetime) else None


def floor_to(time: datetime, step: timedelta) -> datetime:
    return time - (time - EARLIEST) % step


def matching(where: Where | None) -> list[pl.Expr]:
    return [pl.col(column).is_in(list(values)) for column, values in (where or {}).items()]


class History(Protocol):
    def read(
        self,
        record: RecordName,
        span: Span = ALWAYS,
        *,
        columns: Sequence[str] | None = None,
        where: Where | None = None,
    ) -> pl.DataFrame:
        """Rows whose time is in `span`, or that have none, in no particular order."""

    def extent(self, record: RecordName) -> Span | None:
        """The shortest span that holds every timed row."""

    def names(self) -> pl.DataFrame:
        """Each distinct (record, device, port) among the samples. For a host's records, `port` is null."""


NAMES_SCHEMA = {"record": TEXT, "device": TEXT, "port": TEXT}


def name_columns(record: RecordName) -> list[pl.Expr]:
    """A sample's source, as the columns `device` and `port`."""
    if record == "ports":
        return [pl.col("device"), pl.col("port")]
    return [pl.col("host").alias("device"), pl.lit(None, TEXT).alias("port")]


class FrameHistory:
    """A history of frames held in memory."""

    def __init__(self, records: Mapping[RecordName, pl.DataFrame]) -> None:
        self._frames = {name: record.conform(records.get(name, record.empty())) for name, record in RECORDS.items()}

    def read(
        self,
        record: RecordName,
        span: Span = ALWAYS,
        *,
        columns: Sequence[str] | None = None,
        where: Where | None = None,
    ) -> pl.DataFrame:
        rows, time = self._frames[record], RECORDS[record].time_column
        if where or span != ALWAYS:
            rows = rows.filter(span.holds(time) | pl.col(time).is_null(), *matching(where))
        return rows.select(columns) if columns else rows

    def extent(self, record: RecordName) -> Span | None:
        return extent_of(self._frames[record][RECORDS[record].time_column])

    def names(self) -> pl.DataFrame:
        found = [
            self._frames[record].with_columns(*name_columns(record), record=pl.lit(record)).select(*NAMES_SCHEMA)
            for record in SAMPLE_RECORDS
        ]
        return pl.concat(found).drop_nulls("device").unique()
