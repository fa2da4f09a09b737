"""Sealed samples: immutable Parquet files, sorted so that each counter's deltas are small."""

import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from typing import BinaryIO

import polars as pl
import pyarrow.parquet as pq

from tailwatch.store.database import Session
from tailwatch.store.files import FileStore, scan_parquet
from tailwatch_pipelines.history import Span, Where, matching
from tailwatch_pipelines.records import RECORDS, RecordName

FOLDER = "sealed"
SORT_ORDER: dict[RecordName, tuple[str, ...]] = {
    "ports": ("device", "port", "queue", "time"),
    "collectives": ("job", "comm", "op", "seq", "rank", "time"),
    "gpus": ("host", "gpu", "time"),
    "timings": ("job", "name", "time", "rank"),
    "latencies": ("job", "name", "host", "replica", "labels", "le_us", "time"),
}
ROW_GROUP_ROWS = 2**17
UNREADABLE = (pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError)


@dataclass(frozen=True)
class Segment:
    """One row of the table `segments`. A file that is not listed there is not part of the store."""

    path: str
    record: RecordName
    first: datetime
    last: datetime
    rows: int
    bytes: int
    sealed: datetime


def listed(session: Session, record: RecordName, span: Span) -> list[Segment]:
    """The segments that may hold rows of `span`, newest first."""
    sql = "SELECT * FROM segments WHERE record = ? AND first < ? AND last >= ? ORDER BY last DESC, path"
    return [Segment(*row) for row in session.run(sql, record, span.end, span.start)]


def encode(record: RecordName, rows: pl.DataFrame, target: BinaryIO) -> None:
    """Write rows in the sealed layout. Columns that nothing reports are left out."""
    used = [column.name for column in rows if column.null_count() < rows.height]
    # Where each counter comes in a row of its own, like rows must lie together, or the gaps outweigh the data.
    sparse = [name for name in RECORDS[record].metrics if name in used and rows[name].has_nulls()]
    reports = [pl.sum_horizontal(pl.col(name).is_null() * 2**bit for bit, name in enumerate(sparse))] if sparse else []
    keys = [rows[name] for name in SORT_ORDER[record] if name in used]
    # As the numbers of an enum, names sort several times as fast.
    keys = [key.cast(pl.Enum(key.unique().drop_nulls().sort())) if key.dtype == pl.String else key for key in keys]
    order = rows.select(pl.arg_sort_by([*reports, *map(pl.lit, keys)])).to_series()
    rows = rows[used]
    counting = {"time", "seq", *(name for name, dtype in rows.schema.items() if dtype == pl.UInt64)}
    deltas = [name for name in rows.columns if name in counting]
    with pq.ParquetWriter(
        target,
        rows.clear().to_arrow().schema,
        compression="zstd",
        compression_level=6,
        use_dictionary=[name for name in rows.columns if name not in deltas],
        column_encoding=dict.fromkeys(deltas, "DELTA_BINARY_PACKED"),
    ) as writer:
        # A row group at a time, so that no sorted copy of the whole is made.
        for start in range(0, rows.height, ROW_GROUP_ROWS):
            writer.write_table(rows[order.slice(start, ROW_GROUP_ROWS)].to_arrow())


def write(files: FileStore, record: RecordName, rows: pl.DataFrame, now: datetime) -> Segment:
    """The file is durable when this returns, ready to be listed."""
    first, last = rows.select(first=pl.col("time").min(), last=pl.col("time").max()).row(0)
    name = f"{FOLDER}/{record}/{first:%Y%m%dT%H}-{uuid.uuid4().hex}.parquet"
    return Segment(name, record, first, last, rows.height, files.write(name, partial(encode, record, rows)), now)


@contextmanager
def scanning(files: FileStore, segments: Sequence[Segment], span: Span, where: Where | None) -> Iterator[pl.LazyFrame]:
    with files.scanning([segment.path for segment in segments], RECORDS[segments[0].record].schema) as rows:
        yield rows.filter(span.holds(), *matching(where))


def is_damaged(files: FileStore, segment: Segment) -> bool:
    """Fetching and decoding are kept apart, so that an archive's outage raises ArchiveError and condemns nothing."""
    try:
        return scan_parquet(files.whole(segment.path), RECORDS[segment.record].schema).collect().height != segment.rows
    except UNREADABLE:
        return True
