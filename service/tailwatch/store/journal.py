"""Which minutes of data time have received rows, so that an analysis can redo just those."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta

import polars as pl
from pydantic import BaseModel

from tailwatch.store.database import Database, Session
from tailwatch.store.state import State
from tailwatch_pipelines.history import ALWAYS, EARLIEST, Span, merge_spans
from tailwatch_pipelines.records import RECORDS, SAMPLE_RECORDS, RecordName, Records

MINUTE = timedelta(minutes=1)
_PLACES, _NAMING = "journal/", "identity/basis"
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


class Place(BaseModel):
    """How far a reader has come."""

    serial: int = 0
    watermark: datetime = EARLIEST


class Journal:
    def __init__(self, database: Database, state: State) -> None:
        self._database = database
        self._state = state
        self._places = {
            key.removeprefix(_PLACES): Place.model_validate_json(value) for key, value in state.under(_PLACES).items()
        }
        with database.reading() as session:
            logged = session.value("SELECT max(serial) FROM journal") or 0
        # The last commit that brought rows. It moves only after that commit is on disk.
        self.serial: int = max(logged, *(place.serial for place in self._places.values()), 0)
        # Minutes that are logged, and that no reader has yet set out to read, need no second entry.
        self._logged: set[tuple[RecordName, int | None]] = set()
        # For each record and hour of data time, the last commit that added to it, and when that was.
        self.touched: dict[tuple[RecordName, datetime], tuple[int, datetime]] = {}

    @contextmanager
    def logging(self, news: Records, now: datetime) -> Iterator[Session]:
        """The transaction that stores `news`. The caller holds the write lock."""
        minutes = {(name, minute) for name, rows in news.items() for minute in _minutes(name, rows)}
        with self._database.writing() as session:
            yield session
            if unlogged := list(minutes - self._logged):
                session.run(
                    "INSERT INTO journal SELECT ?, unnest(?), to_timestamp(unnest(?::BIGINT[]) * 60), ?",
                    self.serial + 1, *map(list, zip(*unlogged, strict=True)), now,
                )  # fmt: skip
        self._logged |= minutes
        self.serial += bool(minutes)
        for name, hour in {
            (name, minute // 60) for name, minute in minutes if name in SAMPLE_RECORDS and minute is not None
        }:
            self.touched[name, _EPOCH + timedelta(hours=hour)] = self.serial, now

    @contextmanager
    def logging_segments(self, now: datetime) -> Iterator[Session]:
        """A transaction after which every minute of every sealed file is news. The caller holds the write lock."""
        with self._database.writing() as session:
            yield session
            session.run(
                """INSERT INTO journal SELECT DISTINCT ?, record, minute, ? FROM (SELECT record,
                    unnest(generate_series(date_trunc('minute', first), last, INTERVAL 1 MINUTE)) AS minute
                    FROM segments)""",
                self.serial + 1, now,
            )  # fmt: skip
        self.serial += 1

    def renaming(self, basis: bytes, now: datetime) -> None:
        """Rules for names change every join as new cabling does, so all cabling is news when `basis` differs."""
        with self._database.write_lock:
            if self._state.get(_NAMING) not in (None, basis):
                with self._database.writing() as session:
                    session.run("INSERT INTO journal VALUES (?, 'links', NULL, ?)", self.serial + 1, now)
                self.serial += 1
            self._state.put(_NAMING, basis)

    def goal(self, watermark: Callable[[], datetime | None]) -> Place:
        """The place that a reader reaches by reading all that is stored now."""
        with self._database.write_lock:
            self._logged.clear()
            return Place(serial=self.serial, watermark=watermark() or EARLIEST)

    def place(self, reader: str) -> Place:
        return self._places.get(reader, Place())

    def changed(self, reader: str, goal: Place) -> dict[RecordName, list[Span]]:
        """What lies between a reader's place and `goal`. Samples past the watermark wait until it reaches them."""
        place = self.place(reader)
        if place == goal:
            return {}
        overtaken = place.watermark - MINUTE if goal.watermark > place.watermark else ALWAYS.end
        with self._database.reading() as session:
            entries = session.run(
                """SELECT DISTINCT record, minute FROM journal WHERE serial <= $1 AND CASE
                    WHEN list_contains($2, record) THEN minute <= $3 AND (serial > $4 OR minute > $5)
                    ELSE serial > $4 END""",
                goal.serial, list(SAMPLE_RECORDS), goal.watermark, place.serial, overtaken,
            )  # fmt: skip
        spans: dict[RecordName, list[Span]] = {}
        for record, minute in entries:
            spans.setdefault(record, []).append(Span(minute, minute + MINUTE) if minute else ALWAYS)
        return {record: merge_spans(minutes) for record, minutes in spans.items()}

    def advance(self, reader: str, place: Place) -> None:
        if place != self.place(reader):
            self._state.put(_PLACES + reader, place.model_dump_json().encode())
            self._places[reader] = place

    def slowest(self, readers: list[str]) -> Place:
        places = [self.place(reader) for reader in readers]
        return Place(serial=min(p.serial for p in places), watermark=min(p.watermark for p in places))

    def unread_hours(self, place: Place) -> set[tuple[str, datetime]]:
        with self._database.reading() as session:
            sql = "SELECT DISTINCT record, date_trunc('hour', minute) FROM journal WHERE serial > ?"
            return {(record, hour) for record, hour in session.run(sql, place.serial)}

    def prune(self, place: Place, arrived_before: datetime) -> None:
        """Forget what every reader has seen, and minutes of the future that the watermark never reached."""
        with self._database.writing() as session:
            session.run(
                "DELETE FROM journal WHERE serial <= ? AND (minute IS NULL OR minute <= ? OR arrived < ?)",
                place.serial, place.watermark - MINUTE, arrived_before,
            )  # fmt: skip


def _minutes(record: RecordName, rows: pl.DataFrame) -> list[int | None]:
    """Since 1970. None stands for rows without a time."""
    minutes: list[int | None] = (rows[RECORDS[record].time_column].to_physical() // 60_000_000).unique().to_list()
    return minutes
