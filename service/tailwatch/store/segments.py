"""Sealed samples: immutable Parquet files, sorted so that each counter's deltas are small."""

import os
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import BinaryIO

import polars as pl
import pyarrow.parquet as pq

from tailwatch.store.database import Session
from tailwatch_pipelines.history import Span, Where, matching
from tailwatch_pipelines.records import RECORDS, RecordName

FOLDER = "sealed"
SORT_ORDER: dict[RecordName, tuple[str, ...]] = {
    "ports": ("device", "port", "queue", "time"),
    "collectives": ("job", "comm", "op", "seq", "rank", "time"),
    "gpus": ("host", "gpu", "time"),
    "timings": ("job", "name", "time", "rank"),
}
ROW_GROUP_ROWS = 2**17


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
    rows = rows.sort(SORT_ORDER[record]).select(column.name for column in rows if column.null_count() < rows.height)
    counting = {"time", "seq", *(name for name, dtype in rows.schema.items() if dtype == pl.UInt64)}
    deltas = [name for name in rows.columns if name in counting]
    pq.write_table(
        rows.to_arrow(),
        target,
        row_group_size=ROW_GROUP_ROWS,
        compression="zstd",
        compression_level=6,
        use_dictionary=[name for name in rows.columns if name not in deltas],
        column_encoding=dict.fromkeys(deltas, "DELTA_BINARY_PACKED"),
    )


def write(folder: Path, record: RecordName, rows: pl.DataFrame, now: datetime) -> Segment:
    """The file is on disk when this returns, ready to be listed."""
    first, last = rows.select(first=pl.col("time").min(), last=pl.col("time").max()).row(0)
    name = f"{FOLDER}/{record}/{first:%Y%m%dT%H}-{uuid.uuid4().hex}.parquet"
    path = folder / name
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as target:
        encode(record, rows, target)
        target.flush()
        os.fsync(target.fileno())
    for parent in (path.parent, path.parent.parent, folder):
        _sync_folder(parent)
    return Segment(name, record, first, last, rows.height, path.stat().st_size, now)


def scan(folder: Path, segments: Sequence[Segment], span: Span, where: Where | None) -> pl.LazyFrame:
    schema = dict(RECORDS[segments[0].record].schema)
    paths = [folder / segment.path for segment in segments]
    rows = pl.scan_parquet(paths, schema=schema, missing_columns="insert", extra_columns="ignore", glob=False)
    return rows.filter(span.holds(), *matching(where))


def _sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
