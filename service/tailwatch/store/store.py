"""The store's face: rows by record and time, wherever they lie."""

import shutil
import tempfile
from collections.abc import Generator, Sequence
from contextlib import AbstractContextManager
from datetime import datetime, timedelta
from pathlib import Path

import polars as pl

from tailwatch.clock import Clock, utc_now
from tailwatch.options import StoreOptions
from tailwatch.store import segments
from tailwatch.store.appending import append
from tailwatch.store.batch import Batch
from tailwatch.store.budget import check_rows, rows_allowed
from tailwatch.store.database import Database, Session, in_utc, selection
from tailwatch.store.journal import Journal
from tailwatch.store.layout import migrate
from tailwatch.store.rejects import Rejects
from tailwatch.store.results import Results
from tailwatch.store.shelf import LocalShelf, Shelf
from tailwatch.store.sources import Sources
from tailwatch.store.state import State
from tailwatch.store.summaries import Summaries
from tailwatch_pipelines.history import ALWAYS, EARLIEST, FrameHistory, Span, Where
from tailwatch_pipelines.records import RECORDS, SAMPLE_RECORDS, RecordName, Records, concat_records

EXPIRED_THROUGH = "retention/expired_through"
# Present once the sealed files lie in an archive.
ARCHIVE_CLAIM = "archive/claim"
SCRATCH = "scratch"
STREAM_ROWS = 2**17


class Store:
    """Safe to use from any thread. Every method blocks, and a write is on disk when it returns."""

    def __init__(
        self, folder: Path, options: StoreOptions | None = None, clock: Clock = utc_now, shelf: Shelf | None = None
    ) -> None:
        self.folder, self.options, self.clock = folder, options or StoreOptions(), clock
        self.shelf = shelf or LocalShelf(folder)
        folder.mkdir(parents=True, exist_ok=True)
        self.database = Database(folder, self.options.memory_mb)
        try:
            self.table_columns = migrate(self.database)
        except BaseException:
            self.database.close()
            raise
        shutil.rmtree(folder / SCRATCH, ignore_errors=True)
        self.state = State(self.database)
        self.journal = Journal(self.database, self.state)
        self.sources = Sources(self.database, clock())
        self.results = Results(self.database, clock, self.expired_through)
        self.summaries = Summaries(self.database, clock)
        self.rejects = Rejects(self.database)
        # Cabling, placement, settings and changes are read whole at every turn, so they stay in memory.
        with self.database.reading() as session:
            self._descriptions = FrameHistory(
                {name: session.frame(f"SELECT * FROM {name}") for name in RECORDS if name not in SAMPLE_RECORDS}
            )

    def append(self, batches: Sequence[Batch]) -> None:
        append(self, batches)

    def add_descriptions(self, committed: Records) -> None:
        if added := {name: rows for name, rows in committed.items() if name not in SAMPLE_RECORDS}:
            held = {name: self._descriptions.read(name) for name in RECORDS}
            self._descriptions = FrameHistory({n: rows.rechunk() for n, rows in concat_records([held, added]).items()})

    def replace_descriptions(self, record: RecordName, rows: pl.DataFrame) -> None:
        """Say the same in other rows. The journal does not hear of it."""
        with self.database.write_lock:
            with self.database.writing() as session:
                session.run(f"DELETE FROM {record}")
                session.insert(record, rows[self.table_columns[record]])
            self._descriptions = FrameHistory(
                {name: self._descriptions.read(name) for name in RECORDS} | {record: rows}
            )

    def read(
        self,
        record: RecordName,
        span: Span = ALWAYS,
        *,
        columns: Sequence[str] | None = None,
        where: Where | None = None,
    ) -> pl.DataFrame:
        if record not in SAMPLE_RECORDS:
            return self._descriptions.read(record, span, columns=columns, where=where)
        wanted, most = list(columns or RECORDS[record].schema), rows_allowed() + 1
        sql, params = selection(record, wanted, span, where)
        with self.database.reading() as session:
            rows = session.frame(f"{sql} LIMIT {most}", *params)
            sealed = segments.listed(session, record, span)
        if sealed:
            with self.scanning(sealed, span, where) as older:
                rows = pl.concat([older.select(wanted).head(most).collect(), rows])
        check_rows(rows.height)
        return rows

    def read_at(self, record: RecordName, span: Span, times: pl.Series, where: Where | None) -> pl.DataFrame:
        """The samples at exactly these times, which all lie in `span`."""
        sql, params = selection(record, list(RECORDS[record].schema), span, where)
        with self.database.reading() as session:
            session.cursor.register("wanted", times.alias("time").to_frame().to_arrow())
            rows = session.frame(f"{sql} AND time IN (SELECT time FROM wanted)", *params)
            sealed = segments.listed(session, record, span)
        if sealed:
            with self.scanning(sealed, span, where) as older:
                rows = pl.concat([older.filter(pl.col("time").is_in(times.implode())).collect(), rows])
        return rows

    def stream(self, record: RecordName, span: Span = ALWAYS) -> Generator[pl.DataFrame]:
        """Any number of rows, from one snapshot, in bounded memory."""
        if record not in SAMPLE_RECORDS:
            yield self.read(record, span)
            return
        with self.database.reading() as session:
            for segment in reversed(segments.listed(session, record, span)):
                with self.scanning([segment], span, None) as older:
                    rows = older.collect()
                yield from rows.iter_slices(STREAM_ROWS)
            yield from self.stream_recent(session, record, span)

    def stream_recent(self, session: Session, record: RecordName, span: Span = ALWAYS) -> Generator[pl.DataFrame]:
        """The samples that are not sealed."""
        sql, params = selection(record, list(RECORDS[record].schema), span, None)
        for batch in session.cursor.sql(sql, params=params).to_arrow_reader(STREAM_ROWS):
            yield in_utc(pl.DataFrame(batch))

    def scanning(
        self, sealed: Sequence[segments.Segment], span: Span, where: Where | None
    ) -> AbstractContextManager[pl.LazyFrame]:
        return segments.scanning(self.shelf, sealed, span, where)

    def count(self, record: RecordName, span: Span) -> int:
        """About how many samples lie in `span`, without reading them. Sealed ones are taken as evenly spread."""
        with self.database.reading() as session:
            count = session.value(f"SELECT count(*) FROM {record} WHERE time >= ? AND time < ?", span.start, span.end)
            for segment in segments.listed(session, record, span):
                shared = Span(max(span.start, segment.first), min(span.end, segment.last))
                count += segment.rows * (shared.seconds + 1) / (Span(segment.first, segment.last).seconds + 1)
        return int(count)

    def extent(self, record: RecordName) -> Span | None:
        if record not in SAMPLE_RECORDS:
            return self._descriptions.extent(record)
        with self.database.reading() as session:
            ((first, last),) = session.run(
                f"""SELECT min(first), max(last) FROM (SELECT min(time) AS first, max(time) AS last FROM {record}
                    UNION ALL SELECT first, last FROM segments WHERE record = ?)""",
                record,
            )
        return Span(first, last + timedelta(microseconds=1)) if first else None

    def names(self) -> pl.DataFrame:
        return self.sources.names()

    def watermark(self) -> datetime | None:
        return self.sources.watermark(self.clock())

    def row_counts(self) -> dict[RecordName, int]:
        with self.database.reading() as session:
            sealed = dict(session.run("SELECT record, sum(rows) FROM segments GROUP BY record"))
            return {name: session.value(f"SELECT count(*) FROM {name}") + sealed.get(name, 0) for name in RECORDS}

    def disk_bytes(self) -> int:
        """Blocks in use, since DuckDB reuses the ones it has freed but does not give them back."""
        log = self.database.path.with_name(self.database.path.name + ".wal")
        with self.database.reading() as session:
            used = session.value("SELECT sum(used_blocks * block_size) FROM pragma_database_size()")
            sealed = session.value("SELECT coalesce(sum(bytes), 0) FROM segments")
        try:
            return int(used + sealed + log.stat().st_size)
        except FileNotFoundError:
            return int(used + sealed)

    def expired_through(self) -> datetime:
        """Samples that arrived up to this time may be gone."""
        value = self.state.get(EXPIRED_THROUGH)
        return datetime.fromisoformat(value.decode()) if value else EARLIEST

    def scratch_folder(self) -> Path:
        """A new folder on the store's disk, for the caller to delete. What a crash leaves goes at the next start."""
        (self.folder / SCRATCH).mkdir(exist_ok=True)
        return Path(tempfile.mkdtemp(dir=self.folder / SCRATCH))

    def close(self) -> None:
        try:
            with self.database.writing() as session:
                self.sources.save(session)
        finally:
            self.database.close()
