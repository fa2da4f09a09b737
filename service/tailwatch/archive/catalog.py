"""The archive's account of itself. With the commits after it, it is enough to rebuild a store's rows."""

import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime, timedelta
from functools import partial
from pathlib import Path
from typing import BinaryIO

import msgspec
import polars as pl

from tailwatch.archive.bucket import Bucket, is_archive
from tailwatch.archive.commits import CommitLog, number_of, numbered
from tailwatch.archive.follower import FOLLOWED, HOUR_US, UNSEALED, Follower, Unsealed
from tailwatch.errors import ArchiveError
from tailwatch.store.batch import Batch
from tailwatch.store.recent import INSTANT
from tailwatch.store.store import Store
from tailwatch_pipelines.errors import InputError
from tailwatch_pipelines.history import ALWAYS, LATEST, Span
from tailwatch_pipelines.records import RECORDS, SAMPLE_RECORDS

FOLDER = "catalog"
TABLES_FOLDER = "tables"
DESCRIPTIONS = tuple(name for name in RECORDS if name not in SAMPLE_RECORDS)
TABLES = ("segments", "sources", "documents", "rejects", *DESCRIPTIONS)


class Catalog(msgspec.Struct, frozen=True):
    number: int
    id: str
    # The commits up to this one hold nothing that is not in the sealed files or the tables.
    through: int

    def file(self, table: str) -> str:
        return f"{TABLES_FOLDER}/{self.number:012}-{self.id}-{table}.parquet"


def newest_catalog(bucket: Bucket) -> Catalog | None:
    if not (numbers := list(filter(None, map(number_of, bucket.modified(FOLDER))))):
        return None
    name = numbered(FOLDER, max(numbers))
    try:
        return msgspec.json.decode(bucket.read(name) or b"", type=Catalog)
    except msgspec.DecodeError:
        raise ArchiveError(f"{bucket.url}/{name} cannot be read") from None


def progress_of_sealing(store: Store) -> Unsealed:
    """The first commit that may have rows outside the sealed files, and when it was followed."""
    pending = []
    with store.database.write_lock:
        followed = int(store.state.get(FOLLOWED) or 0)
        for key, mark in store.state.under(UNSEALED).items():
            if _has_unsealed_rows(store, *key.removeprefix(UNSEALED).split("/")):
                pending.append(msgspec.json.decode(mark, type=Unsealed))
            else:
                store.state.delete(key)
    return min(pending, key=lambda mark: mark.commit, default=Unsealed(followed + 1, store.clock()))


def write_tables(store: Store, bucket: Bucket, number: int, unsealed: Unsealed) -> Catalog:
    """The catalog counts only once it is passed to `publish`. No file may be sealed meanwhile."""
    catalog = Catalog(number, uuid.uuid4().hex, unsealed.commit - 1)
    with store.database.writing() as session:
        store.sources.save(session)
    with _scratch(store) as scratch:
        with store.database.snapshot() as session:
            for table in TABLES:
                # A known document is skipped whole, so one whose rows are only in a commit must not be known.
                rows = session.cursor.sql(
                    f"FROM {table}" + (f" WHERE written < '{unsealed.since}'" if table == "documents" else "")
                )
                rows.write_parquet(str(scratch / table), compression="zstd")
        for table in TABLES:
            bucket.write(catalog.file(table), partial(copy_file, scratch / table))
    return catalog


def publish(bucket: Bucket, catalog: Catalog) -> bool:
    """False if another store took the number first."""
    name, data = numbered(FOLDER, catalog.number), msgspec.json.encode(catalog)
    return bucket.create(name, data) or bucket.read(name) == data


def delete_older(bucket: Bucket, catalog: Catalog) -> None:
    """The one before stays, for whoever is reading it."""
    for folder in (FOLDER, TABLES_FOLDER):
        bucket.delete([name for name in bucket.modified(folder) if name < f"{folder}/{catalog.number - 1:012}"])


def adopt(store: Store, bucket: Bucket, catalog: Catalog, span: Span = ALWAYS) -> None:
    """Replace the store's samples with the catalog's sealed files that touch `span`, and have them analysed."""
    store.write_unwritten()
    with _scratch(store) as scratch, store.database.write_lock:
        for table in TABLES:
            if (data := bucket.read(catalog.file(table))) is None:
                raise ArchiveError(f"{bucket.url}/{catalog.file(table)} is missing")
            (scratch / table).write_bytes(data)
        described = {name: RECORDS[name].conform(pl.read_parquet(scratch / name, glob=False)) for name in DESCRIPTIONS}
        store.append([Batch(described)])
        store.sources.absorb(_sources(scratch / "sources", span.end))
        with store.journal.logging_segments(store.clock()) as session:
            for table in ("segments", "documents", *SAMPLE_RECORDS):
                session.run(f"DELETE FROM {table}")
            for table, condition, values in (
                ("segments", "first < ? AND last >= ?", (span.end, span.start)),
                ("documents", "true", ()),
                ("rejects", "id NOT IN (SELECT id FROM rejects)", ()),
            ):
                sql = f"INSERT INTO {table} BY NAME FROM read_parquet(?) WHERE {condition}"
                session.run(sql, str(scratch / table), *values)
            store.state.write(session, {FOLLOWED: b"%d" % catalog.through}, deleted=store.state.under(UNSEALED))
            store.sources.save(session)
        store.reload_samples()


def copy_file(path: Path, target: BinaryIO) -> None:
    with path.open("rb") as source:
        shutil.copyfileobj(source, target)


def _has_unsealed_rows(store: Store, record: str, hours_since_1970: str) -> bool:
    sql = f"SELECT 1 FROM {record} WHERE time >= make_timestamptz(?) AND time < make_timestamptz(?) LIMIT 1"
    start_us = int(hours_since_1970) * HOUR_US
    with store.database.snapshot() as session:
        return bool(session.run(sql, start_us, start_us + HOUR_US))


def _sources(path: Path, end: datetime) -> pl.DataFrame:
    """No later than `end`, or the watermark would pass the last row and every job would seem to hang."""
    sources = pl.read_parquet(path, glob=False)
    if end == LATEST:
        return sources
    return sources.with_columns(pl.col("latest", "latest_believed").clip(upper_bound=end - INSTANT))


@contextmanager
def _scratch(store: Store) -> Iterator[Path]:
    folder = store.scratch_folder()
    try:
        yield folder
    finally:
        shutil.rmtree(folder)


def load_history(store: Store, bucket: Bucket, span: Span) -> None:
    """Give a temporary store an archive's rows in the whole hours of `span`. Nothing is written to the archive."""
    if not is_archive(bucket):
        raise InputError(f"{bucket.url} holds no archive")
    hours = Span(_hour_of(span.start), _hour_of(span.end - INSTANT) + timedelta(hours=1))
    if catalog := newest_catalog(bucket):
        adopt(store, bucket, catalog, hours)
    follower, (newest, _) = Follower(store, bucket, hours), CommitLog(bucket).newest()
    while follower.follow() and follower.followed < newest:
        continue
    latest = newest_catalog(bucket)
    if follower.followed < newest or (latest and latest.through > (catalog.through if catalog else 0)):
        raise ArchiveError(f"{bucket.url} was compacted while its newest files were being read; try again")


def _hour_of(time: datetime) -> datetime:
    return time.replace(minute=0, second=0, microsecond=0)
