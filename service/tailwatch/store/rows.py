"""Rows by record and time, wherever they lie: in memory, in DuckDB or in sealed files."""

from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta

import polars as pl

from tailwatch.clock import Clock
from tailwatch.errors import ArchiveError
from tailwatch.store import segments
from tailwatch.store.budget import check_rows, rows_allowed
from tailwatch.store.damage import Damage
from tailwatch.store.database import STREAM_ROWS, Database, Session, selection
from tailwatch.store.files import FileStore
from tailwatch.store.layout import migrate
from tailwatch.store.recent import EPOCH, INSTANT, Recent, micros_of, stacked
from tailwatch.store.sources import Sources
from tailwatch_pipelines.history import ALWAYS, EARLIEST, LATEST, Span, Where, matching, merge_spans
from tailwatch_pipelines.records import RECORDS, SAMPLE_RECORDS, RecordName, Records

HOUR = timedelta(hours=1)
# Of each record's newest samples: about 130 MB.
CELLS_IN_MEMORY = 16_000_000


@dataclass(frozen=True)
class _Samples:
    """What is known of one record's samples without asking the database."""

    recent: Recent
    # When sealed files hold rows, which `recent` lacks.
    sealed: list[Span]
    extent: Span | None

    def split(self, span: Span) -> tuple[Span | None, Span]:
        """The part of a span that must be read from disk, and the rest."""
        ends = [one.end for one in self.sealed if one.start < span.end]
        cut = min(max(span.start, self.recent.start, *ends[-1:]), span.end)
        return Span(span.start, cut) if span.start < cut else None, Span(cut, span.end)


class Rows:
    """Safe to use from any thread. Every method blocks."""

    def __init__(self, database: Database, files: FileStore, clock: Clock, temporary: bool) -> None:
        self.database, self.files, self.clock = database, files, clock
        self.damage = Damage(database.path.parent)
        self._table_columns = migrate(database)
        self.sources = Sources(database, clock())
        # The records whose samples are so far only in memory.
        self._unwritten = set(SAMPLE_RECORDS if temporary else ())
        self._descriptions: Records = {}
        # Counts the times that descriptions went, for caches that expect them only to grow.
        self.withdrawals = 0
        with self.database.snapshot() as session:
            for name in RECORDS.keys() - SAMPLE_RECORDS:
                self._descriptions[name] = RECORDS[name].conform(session.frame(f"FROM {name}"))
        self._samples: dict[RecordName, _Samples] = {}
        self.reload_samples()

    def insert(self, session: Session, record: RecordName, rows: pl.DataFrame) -> None:
        """The caller holds the write lock, and calls `remember` after the commit."""
        if record in self._unwritten:
            recent = self._samples[record].recent
            if recent.cells + rows.height * rows.width <= CELLS_IN_MEMORY:
                return
            rows = recent.read(ALWAYS).vstack(rows)
            session.after_commit.append(lambda: self._unwritten.discard(record))
        session.insert(record, rows[self._table_columns[record]])

    def write_unwritten(self) -> None:
        """Call it before asking the database itself for a temporary store's samples."""
        for record in self._unwritten.copy():
            with self.database.write_lock, self.database.writing(alone=True) as session:
                if record in self._unwritten:
                    session.insert(record, self._samples[record].recent.read(ALWAYS, self._table_columns[record]))
                    self._unwritten.discard(record)

    def remember(self, committed: Records) -> None:
        """Take rows that are now on disk into memory. The caller holds the write lock."""
        for name, rows in committed.items():
            if name not in SAMPLE_RECORDS:
                held = self._descriptions[name].vstack(rows)
                self._descriptions[name] = held.rechunk() if held.n_chunks() > 1 + held.height // 20_000 else held
                continue
            samples, times = self._samples[name], micros_of(rows["time"])
            first, last = EPOCH + int(times.min()) * INSTANT, EPOCH + int(times.max()) * INSTANT
            known = samples.extent or Span(first, last)
            extent = Span(min(known.start, first), max(known.end, last + INSTANT))
            self._samples[name] = _Samples(samples.recent.plus(rows).trimmed(CELLS_IN_MEMORY), samples.sealed, extent)

    def forget(self, withdrawn: Records) -> None:
        """Drop descriptions that are no longer on disk. The caller holds the write lock."""
        for name, rows in withdrawn.items():
            held = self._descriptions[name]
            kept = held.join(rows, on=held.columns, how="anti", nulls_equal=True, maintain_order="left")
            self._descriptions[name] = kept
            self.withdrawals += 1

    def note_sealed(self, record: RecordName, hour: Span) -> None:
        """Some of an hour's rows have moved to a sealed file. The caller holds the write lock."""
        samples = self._samples[record]
        sealed = merge_spans([*samples.sealed, hour])
        self._samples[record] = replace(samples, recent=samples.recent.minus(hour), sealed=sealed)

    def reload_samples(self) -> None:
        """Needed after samples were deleted, or added other than by `append`."""
        with self.database.write_lock, self.database.snapshot() as session:
            latest = self.watermark()
            self.damage.keep_only({path for (path,) in session.run("SELECT path FROM segments")})
            for name in SAMPLE_RECORDS:
                files = session.run("SELECT first, last FROM segments WHERE record = ?", name)
                sealed = merge_spans((Span(first, last + INSTANT) for first, last in files), HOUR)
                ((first, last),) = session.run(f"SELECT min(time), max(time) FROM {name}")
                spans = [*sealed, *([Span(first, last + INSTANT)] if first else [])]
                extent = Span(min(one.start for one in spans), max(one.end for one in spans)) if spans else None
                recent = Recent(RECORDS[name].empty())
                if first:
                    start = (latest or EARLIEST) + INSTANT
                    sql, params = selection(name, recent.empty.columns, Span(start, LATEST), None)
                    recent = Recent(recent.empty, start).plus(session.frame(sql, *params)).trimmed(CELLS_IN_MEMORY)
                self._samples[name] = _Samples(recent, sealed, extent)

    def keep_newest(self, record: RecordName, most: int) -> None:
        """Drop the descriptions that arrived first."""
        with self.database.write_lock:
            if (excess := self._descriptions[record].height - most) > 0:
                with self.database.writing(alone=True) as session:
                    oldest = f"SELECT rowid FROM {record} ORDER BY rowid LIMIT {excess}"
                    session.run(f"DELETE FROM {record} WHERE rowid IN ({oldest})")
                self._descriptions[record] = self._descriptions[record].slice(excess).rechunk()

    def rewrite_placements(self, jobs: Sequence[str], before: datetime, rows: pl.DataFrame) -> None:
        """Replace these jobs' placements that start before a time with fewer rows that mean the same.

        The new rows go first and the others keep their order, so a cache that follows the last row sees it move.
        """
        with self.database.write_lock:
            with self.database.writing(alone=True) as session:
                session.run("DELETE FROM placements WHERE job IN (SELECT unnest(?)) AND start < ?", list(jobs), before)
                self.insert(session, "placements", rows)
            others = self._descriptions["placements"].remove(pl.col("job").is_in(list(jobs)), pl.col("start") < before)
            self._descriptions["placements"] = rows.vstack(others).rechunk()

    def read(
        self,
        record: RecordName,
        span: Span = ALWAYS,
        *,
        columns: Sequence[str] | None = None,
        where: Where | None = None,
    ) -> pl.DataFrame:
        if record not in SAMPLE_RECORDS:
            rows, time = self._descriptions[record], RECORDS[record].time_column
            conditions = [*([] if span == ALWAYS else [span.holds(time) | pl.col(time).is_null()]), *matching(where)]
            rows = rows.filter(conditions) if conditions and rows.height else rows
            return rows[list(columns)] if columns else rows
        return self._read_samples(record, span, list(columns or RECORDS[record].schema), where)

    def read_at(self, record: RecordName, span: Span, times: pl.Series, where: Where | None) -> pl.DataFrame:
        """The samples at exactly these times, which all lie in `span`."""
        return self._read_samples(record, span, list(RECORDS[record].schema), where, times)

    def _read_samples(
        self, record: RecordName, span: Span, columns: list[str], where: Where | None, times: pl.Series | None = None
    ) -> pl.DataFrame:
        samples, most = self._samples[record], rows_allowed() + 1
        on_disk, in_memory = samples.split(span)
        at_times = [] if times is None else [pl.col("time").is_in(times.implode())]
        rows = samples.recent.read(in_memory, list(dict.fromkeys([*columns, *(where or ())])))
        frames = [rows.filter(*matching(where), *at_times)[columns] if where or at_times else rows]
        if on_disk:
            sql, params = selection(record, columns, on_disk, where)
            with self.database.snapshot() as session:
                if times is not None:
                    session.cursor.register("wanted", times.alias("time").to_frame().to_arrow())
                    sql += " AND time IN (SELECT time FROM wanted)"
                frames.insert(0, session.frame(f"{sql} LIMIT {most}", *params))
                sealed = segments.listed(session, record, on_disk)
            if sealed:
                older = self.read_sealed(
                    sealed, on_disk, where, lambda rows: rows.filter(True, *at_times).select(columns).head(most)
                )
                frames.insert(0, older)
        rows = stacked(frames)
        check_rows(rows.height)
        return rows

    def stream(self, record: RecordName, span: Span = ALWAYS) -> Generator[pl.DataFrame]:
        """Any number of rows, from one snapshot, in bounded memory."""
        if record not in SAMPLE_RECORDS:
            yield self.read(record, span)
            return
        self.write_unwritten()
        with self.database.snapshot() as session:
            for segment in reversed(segments.listed(session, record, span)):
                yield from self.read_sealed([segment], span, None, lambda rows: rows).iter_slices(STREAM_ROWS)
            yield from self.stream_recent(session, record, span)

    def stream_recent(self, session: Session, record: RecordName, span: Span = ALWAYS) -> Generator[pl.DataFrame]:
        """The samples that are not sealed."""
        sql, params = selection(record, list(RECORDS[record].schema), span, None)
        yield from session.frames(sql, *params)

    def read_sealed(
        self,
        sealed: Sequence[segments.Segment],
        span: Span,
        where: Where | None,
        query: Callable[[pl.LazyFrame], pl.LazyFrame],
    ) -> pl.DataFrame:
        """A file that turns out to be damaged is set aside, and the others answer."""
        if not (sound := [segment for segment in sealed if segment not in self.damage.segments]):
            return query(RECORDS[sealed[0].record].empty().lazy()).collect()
        try:
            with segments.scanning(self.files, sound, span, where) as rows:
                return query(rows).collect()
        except (*segments.UNREADABLE, ArchiveError):
            if not (damaged := [segment for segment in sound if segments.is_damaged(self.files, segment)]):
                raise
        for segment in damaged:
            self.damage.set_aside(segment, self.clock())
        return self.read_sealed(sealed, span, where, query)

    def count(self, record: RecordName, span: Span) -> int:
        """About how many samples lie in `span`, without reading them. Sealed ones are taken as evenly spread."""
        samples = self._samples[record]
        on_disk, in_memory = samples.split(span)
        count = samples.recent.count(in_memory)
        if on_disk is None:
            return count
        with self.database.snapshot() as session:
            sql = f"SELECT count(*) FROM {record} WHERE time >= ? AND time < ?"
            estimate = session.value(sql, on_disk.start, on_disk.end)
            for segment in segments.listed(session, record, on_disk):
                shared = Span(max(on_disk.start, segment.first), min(on_disk.end, segment.last))
                estimate += segment.rows * (shared.seconds + 1) / (Span(segment.first, segment.last).seconds + 1)
        return count + int(estimate)

    def extent(self, record: RecordName) -> Span | None:
        if record in SAMPLE_RECORDS:
            return self._samples[record].extent
        times = self._descriptions[record][RECORDS[record].time_column]
        first, last = times.min(), times.max()
        return Span(first, last + INSTANT) if isinstance(first, datetime) and isinstance(last, datetime) else None

    def names(self) -> pl.DataFrame:
        return self.sources.names()

    def watermark(self) -> datetime | None:
        return self.sources.watermark(self.clock())

    def row_counts(self) -> dict[RecordName, int]:
        tables = "".join(f" UNION ALL SELECT '{name}', count(*) FROM {name}" for name in SAMPLE_RECORDS)
        sql = f"SELECT record, sum(rows) FROM (SELECT record, rows FROM segments{tables}) GROUP BY record"
        with self.database.snapshot() as session:
            counts = dict(session.run(sql))
        for segment in self.damage.segments.copy():
            counts[segment.record] -= segment.rows
        counts |= {name: self.count(name, ALWAYS) for name in self._unwritten.copy()}
        return {name: counts[name] if name in SAMPLE_RECORDS else self._descriptions[name].height for name in RECORDS}
