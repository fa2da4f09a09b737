"""Cuts a stretch of time so that each piece's rows fit in memory."""

from collections.abc import Iterable, Iterator

from tailwatch.monitor.tick import Tick
from tailwatch_pipelines.history import INSTANT, MINUTE, Span, floor_to, merge_spans
from tailwatch_pipelines.records import RecordName

ROWS_AT_ONCE = 1_000_000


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
