"""Reading a long period in bounded memory: its rows, its ports' increases, and which jobs were on which GPUs."""

from collections.abc import Iterator, Sequence
from datetime import timedelta

import polars as pl

from tailwatch_pipelines.fabric.joined import JoinedHistory
from tailwatch_pipelines.history import History, Span, Where, hull
from tailwatch_pipelines.records import PORT_KEY, RECORDS, SAMPLE_RECORDS, RecordName
from tailwatch_pipelines.signals.ports import counted_once, queue_signals

CELLS_A_STEP = 10_000_000
FIRST_STEP = timedelta(minutes=1)
# A longer step crosses a gap or sparse data. It is probed first, in case dense data begins inside it.
LONGEST_STEP = timedelta(minutes=15)

SEAT = ["job", "host", "gpu"]
_SEATED: tuple[RecordName, ...] = ("collectives", "gpus")


def read_in_steps(
    history: History, record: RecordName, span: Span, columns: Sequence[str], where: Where | None = None
) -> Iterator[pl.DataFrame]:
    """The rows of `span`, oldest first, in frames of about CELLS_A_STEP. The first is always empty."""
    yield RECORDS[record].empty().select(columns)
    if (whole := span.within(history.extent(record))) is None:
        return
    start, step, most_rows = whole.start, FIRST_STEP, CELLS_A_STEP // len(columns)
    while start < whole.end:
        part = Span(start, start + min(step, whole.end - start))
        if step > LONGEST_STEP:
            times = history.read(record, part, columns=["time"], where=where)["time"]
            if times.len() > most_rows:
                start, step = times.sort()[0], FIRST_STEP
                continue
        rows = history.read(record, part, columns=columns, where=where)
        if not rows.is_empty():
            yield rows
        start, step = part.end, max(timedelta(seconds=1), step * min(4.0, most_rows / max(rows.height, 1)))


def data_extent(history: History, span: Span) -> Span | None:
    """The part of `span` in which there are samples."""
    return hull(span.within(history.extent(record)) for record in SAMPLE_RECORDS)


def increases_in_steps(
    history: History, span: Span, counters: Sequence[str], where: Where | None = None
) -> Iterator[pl.DataFrame]:
    """`queue_signals` over a long period, with each packet in one queue. A step goes on from the one before."""
    carried = None
    for ports in read_in_steps(history, "ports", span, ["time", *PORT_KEY, *counters], where):
        samples = ports if carried is None else pl.concat([carried, ports])
        yield counted_once(queue_signals(samples, counters, across_outages=True), counters)
        latest = [
            pl.col("time") == pl.col("time").filter(pl.col(c).is_not_null()).max().over(PORT_KEY) for c in counters
        ]
        carried = samples.with_columns(
            pl.when(last).then(name) for name, last in zip(counters, latest, strict=True)
        ).filter(pl.any_horizontal(pl.col(counters).is_not_null()))


def seats(history: JoinedHistory, span: Span) -> pl.DataFrame:
    """Each (job, host, gpu) that placements or samples show in `span`. `gpu` is null only if none of them says."""
    found = [history.tenancies(span).select(SEAT)]
    for record in _SEATED:
        found += [rows.unique() for rows in read_in_steps(history, record, span, SEAT)]
    known = pl.concat(found).drop_nulls(["job", "host"]).unique()
    return known.filter(pl.col("gpu").is_not_null() | pl.col("gpu").is_null().all().over("job", "host"))
