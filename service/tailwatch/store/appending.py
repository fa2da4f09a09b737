"""The one path by which rows enter the store."""

import shutil
from collections.abc import Sequence
from datetime import datetime, timedelta
from typing import TYPE_CHECKING

import polars as pl

from tailwatch.errors import OverloadedError
from tailwatch.store.batch import Batch
from tailwatch.store.rejects import StoredReject, to_store, write_rejects
from tailwatch.store.state import write_state
from tailwatch_pipelines.duplicates import SUBJECTS, changed_rows, new_rows
from tailwatch_pipelines.formats.base import Context, Reject
from tailwatch_pipelines.history import Span, name_columns
from tailwatch_pipelines.records import RECORDS, SAMPLE_RECORDS, RecordName, Records, concat_records

if TYPE_CHECKING:
    from tailwatch.store.store import Store

# Possible repeats further apart than this are looked up separately, so one stray time does not reread days.
LOOKUP_GAP = timedelta(minutes=10)


def append(store: "Store", batches: Sequence[Batch]) -> None:
    """Commit batches in one transaction, leaving out what is already stored.

    Rows past the limit on series move from their batch's `records` to its `rejects`.
    """
    _check_room(store)
    now = store.clock()
    with store.database.write_lock:
        unseen = _unseen(store, batches)
        names = _admit_names(store, unseen, now)
        incoming = concat_records(_without_unchanged(store, batch) for batch in unseen)
        news = {name: new_rows(RECORDS[name], rows, _neighbours(store, name, rows)) for name, rows in incoming.items()}
        news = {name: rows for name, rows in news.items() if rows.height}
        # Before the commit, because a source's latest time may be too high but never too low.
        for name in incoming.keys() & SAMPLE_RECORDS:
            store.sources.heard(name, incoming[name], now)
        with store.database.writing() as session:
            for name, rows in news.items():
                session.insert(name, rows.select(store.table_columns[name]))
            session.insert("names", names)
            store.journal.log(session, news, now)
            write_rejects(session, [reject for batch in batches for reject in batch.rejects], now)
            write_state(session, {key: value for batch in batches for key, value in batch.state.items()})
            if digests := [batch.digest for batch in unseen if batch.digest]:
                session.run("INSERT INTO documents SELECT unnest(?), ?", digests, now)
        store.sources.add_names(names)
        store.committed(news, now)


def _check_room(store: "Store") -> None:
    free_mb = shutil.disk_usage(store.folder).free // 2**20
    if free_mb < store.options.min_free_mb:
        raise OverloadedError(f"the disk has {free_mb} MB free, under store.min_free_mb; free some space")


def _unseen(store: "Store", batches: Sequence[Batch]) -> list[Batch]:
    digests = [batch.digest for batch in batches if batch.digest]
    if not digests:
        return list(batches)
    with store.database.reading() as session:
        sql = "SELECT digest FROM documents WHERE digest IN (SELECT unnest(?))"
        seen = {digest for (digest,) in session.run(sql, digests)}
    unseen = []
    for batch in batches:
        if batch.digest not in seen:
            unseen.append(batch)
        if batch.digest:
            seen.add(batch.digest)
    return unseen


def _admit_names(store: "Store", batches: Sequence[Batch], now: datetime) -> pl.DataFrame:
    samples = concat_records(batch.records for batch in batches)
    found = [store.sources.unknown_names(name, samples[name]) for name in SAMPLE_RECORDS if name in samples]
    names = pl.concat([store.sources.names.clear(), *found])
    room = max(store.options.max_series - store.sources.names.height, 0)
    if names.height > room:
        for batch in batches:
            for name in batch.records.keys() & SAMPLE_RECORDS:
                _refuse(batch, name, names.slice(room).filter(record=name), now)
    return names.head(room)


def _refuse(batch: Batch, record: RecordName, names: pl.DataFrame, now: datetime) -> None:
    rows = batch.records[record]
    marked = names.select("device", "port", refused=True)
    own = rows.select(name_columns(record))
    refused = own.join(marked, on=["device", "port"], how="left", nulls_equal=True, maintain_order="left")["refused"]
    if count := refused.count():
        batch.records = batch.records | {record: rows.filter(refused.is_null())}
        batch.rejects.append(_over_limit(batch, rows.filter(refused), count, now))


def _over_limit(batch: Batch, rows: pl.DataFrame, count: int, now: datetime) -> StoredReject:
    reason = f"{count} rows name new ports or hosts past store.max_series; check the sender's labels, or raise it"
    return to_store(Reject(batch.source, None, reason, rows.write_ndjson().encode()), Context(now), None, count)


def _without_unchanged(store: "Store", batch: Batch) -> Records:
    return {
        name: changed_rows(RECORDS[name], rows, store.read(name)) if batch.observed and name in SUBJECTS else rows
        for name, rows in batch.records.items()
    }


def _neighbours(store: "Store", record: RecordName, rows: pl.DataFrame) -> pl.DataFrame:
    """The stored rows that some of `rows` might repeat."""
    if record not in SAMPLE_RECORDS:
        return store.read(record)
    doubtful = store.sources.not_later(record, rows)
    if doubtful.is_empty():
        return doubtful
    owner = "device" if record == "ports" else "host"
    time = pl.col("time")
    runs = doubtful.select("time", owner).sort("time").group_by((time.diff() > LOOKUP_GAP).fill_null(False).cum_sum())
    found = []
    for _, run in runs:
        span = Span(run["time"][0], run["time"][-1] + timedelta(microseconds=1))
        where = None if run[owner].has_nulls() else {owner: run[owner].unique().to_list()}
        found.append(store.read_at(record, span, run["time"].unique(), where))
    return pl.concat(found)
