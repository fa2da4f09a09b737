"""Cuts a stretch of time so that each piece's rows fit in memory."""

from collections.abc import Iterable, Iterator
from datetime import datetime, timedelta

from tailwatch.monitor.tick import Tick
from tailwatch_pipelines.history import EARLIEST, Span, merge_spans
from tailwatch_pipelines.records import RecordName

INSTANT, MINUTE, HOUR = timedelta(microseconds=1), timedelta(minutes=1), timedelta(hours=1)
ROWS_AT_ONCE = 1_000_000


def floor_to(time: datetime, step: timedelta) -> datetime:
    return time - (time - EARLIEST) % step


def pieces(tick: Tick, record: RecordName, spans: Iterable[Span], *beside: RecordName) -> Iterator[Span]:
    """Whole minutes in order of time, except that the last ends just after the watermark."""
    stack = [Span(span.start, min(span.end, tick.watermark + INSTANT)) for span in merge_spans(spans)][::-1]
    while stack:
        span = stack.pop()
        middle = floor_to(span.start + (span.end - span.start) / 2, MINUTE)
        if middle > span.start and sum(tick.store.count(name, span) for name in (record, *beside)) > ROWS_AT_ONCE:
            stack += [Span(middle, span.end), Span(span.start, middle)]
        elif span.start < span.end:
            yield span


def overlap(span: Span, others: Iterable[Span]) -> bool:
    return any(span.start < other.end and other.start < span.end for other in others)
