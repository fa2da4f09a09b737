"""The commit log. Each entry is created only if its number is free, which puts all workers' commits in one order."""

import io
import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime, timedelta
from functools import partial
from typing import BinaryIO

import msgspec
import polars as pl

from tailwatch.archive.bucket import INCOMING, Bucket
from tailwatch.clock import utc_now
from tailwatch.errors import ArchiveError
from tailwatch.offsets import Position
from tailwatch.store import segments
from tailwatch.store.batch import Batch
from tailwatch.store.rejects import StoredReject, to_store
from tailwatch_pipelines.formats.base import Context, Reject
from tailwatch_pipelines.records import RECORDS, SAMPLE_RECORDS, RecordName, concat_records

FOLDER = "commits"
# A file that no commit has named for an hour is deleted, so a writer that has taken this long starts again.
LONGEST_COMMIT = timedelta(minutes=10)
ORPHANED_AFTER = timedelta(hours=1)
# Requests in flight at once. One takes tens of milliseconds on a cloud's S3.
PARALLEL_REQUESTS = 8

# By `topic/partition`.
Positions = Mapping[str, Position]


class Part(msgspec.Struct, frozen=True, omit_defaults=True):
    """A batch, with the names of files in place of its rows and rejects."""

    records: dict[RecordName, str] = {}
    rejects: str | None = None
    digest: str | None = None
    observed: bool = False

    @property
    def files(self) -> list[str]:
        return [*self.records.values(), *([self.rejects] if self.rejects else [])]


def write_parts(bucket: Bucket, batches: Sequence[Batch]) -> list[Part]:
    """Batches that the store treats alike share their files."""
    alike: dict[tuple[str | None, bool], list[Batch]] = {}
    for batch in batches:
        observed = batch.observed or batch.records.keys() <= set(SAMPLE_RECORDS)
        group = alike.setdefault((batch.digest, observed), [])
        if not (batch.digest and group):
            group.append(batch)
    parts = [_write_part(bucket, group, digest, observed) for (digest, observed), group in alike.items()]
    return [part for part in parts if part.files]


def read_part(bucket: Bucket, part: Part, now: datetime, *, may_be_late: bool) -> Batch:
    """A damaged or lost file becomes a reject, so that it does not hold up all that follows it."""
    batch = Batch(digest=part.digest, observed=part.observed, source="Kafka")
    files: list[tuple[RecordName | None, str | None]] = [*part.records.items(), (None, part.rejects)]
    for record, name in files:
        if name is None:
            continue
        data = bucket.read(name)
        if data is None and may_be_late:
            raise ArchiveError(f"{bucket.url}/{name} is committed, but not there")
        try:
            if record is None:
                batch.rejects += msgspec.json.decode(data or b"", type=list[StoredReject])
            else:
                rows = pl.read_parquet(io.BytesIO(data or b""))
                batch.records[record] = RECORDS[record].conform(rows)
        except (pl.exceptions.PolarsError, pl.exceptions.PanicException, msgspec.DecodeError, OSError):
            reason = f"a worker's file is {'missing' if data is None else 'damaged'}: {name}"
            batch.rejects.append(to_store(Reject(bucket.url, None, reason, data or b""), Context(now), None))
    return batch


def _write_part(bucket: Bucket, batches: Sequence[Batch], digest: str | None, observed: bool) -> Part:
    def written(ending: str, fill: Callable[[BinaryIO], object]) -> str:
        bucket.write(name := f"{INCOMING}/{uuid.uuid4().hex}-{ending}", fill)
        return name

    records = {
        name: written(
            f"{name}.parquet", partial(segments.encode, name, rows) if name in SAMPLE_RECORDS else rows.write_parquet
        )
        for name, rows in concat_records(batch.records for batch in batches).items()
    }
    rejects = [reject for batch in batches for reject in batch.rejects]
    file = written("rejects.json", lambda target: target.write(msgspec.json.encode(rejects))) if rejects else None
    return Part(records, file, digest, observed)


class FencedError(Exception):
    """Another worker has moved on in a partition. Nothing was committed."""


class Commit(msgspec.Struct, frozen=True):
    id: str
    time: datetime
    # Of every partition ever read, so that the newest commit is all that a worker needs.
    positions: dict[str, Position]
    parts: list[Part]
    # For `Store.state`.
    state: dict[str, bytes]


class CommitLog:
    """Entries count from 1, without gaps. Every method blocks."""

    def __init__(self, bucket: Bucket) -> None:
        self._bucket = bucket
        self._newest: tuple[int, Positions] = 0, {}

    def read(self, number: int) -> Commit | None:
        data = self._bucket.read(_name(number))
        try:
            return None if data is None else msgspec.json.decode(data, type=Commit)
        except msgspec.DecodeError as error:
            raise ArchiveError(f"{self._bucket.url}/{_name(number)} is damaged: {error}") from None

    def newest(self) -> tuple[int, Positions]:
        """Found by listing, since the number after a remembered one may be free again once the log is trimmed."""
        if later := self._numbers(after=self._newest[0]):
            self._remember(max(later))
        return self._newest

    def append(self, batches: Sequence[Batch], before: Positions, after: Positions) -> None:
        """Commit the batches, and move partitions from `before` to `after`. One that was never read has no `before`."""
        deadline = time.monotonic() + LONGEST_COMMIT.total_seconds()
        parts, id = write_parts(self._bucket, batches), uuid.uuid4().hex
        state = {key: value for batch in batches for key, value in batch.state.items()}
        number, positions = self.newest()
        while all(positions.get(key) == before.get(key) for key in after):
            if time.monotonic() > deadline:
                raise ArchiveError(f"the archive at {self._bucket.url} is too slow to commit to")
            commit = Commit(id, utc_now(), {**positions, **after}, parts, state)
            if self._bucket.create(_name(number + 1), msgspec.json.encode(commit)):
                self._newest = number + 1, commit.positions
                return
            # A request whose answer was lost is sent again, and then finds its own entry.
            if self._remember(number + 1).id == id:
                return
            number, positions = self.newest()
        # These very offsets are in already: an earlier try only seemed to fail, or a rival read the same.
        if not all(positions.get(key) == place for key, place in after.items()):
            raise FencedError(f"another worker has read on in {', '.join(sorted(after))}")

    def trim(self, through: int) -> None:
        """Delete the files of the commits up to this one, and those that no commit will name.

        That entry itself stays, since it may be the one that holds the positions.
        """
        numbers = self._numbers()
        done = [number for number in numbers if number <= through]
        with ThreadPoolExecutor(PARALLEL_REQUESTS) as pool:
            commits = filter(None, pool.map(self.read, done))
            files = {name for commit in commits for part in commit.parts for name in part.files}
        if through in numbers:
            long_ago = numbers[through] - ORPHANED_AFTER
            present = self._bucket.modified(INCOMING)
            self._bucket.delete([name for name, written in present.items() if name in files or written < long_ago])
            self._bucket.delete([_name(number) for number in done if number < through])

    def _numbers(self, after: int = 0) -> dict[int, datetime]:
        found = self._bucket.modified(FOLDER, _name(after))
        return {number: written for name, written in found.items() if (number := number_of(name))}

    def _remember(self, number: int) -> Commit:
        if (commit := self.read(number)) is None:
            raise ArchiveError(f"{self._bucket.url}/{_name(number)} cannot be read yet")
        self._newest = number, commit.positions
        return commit


def numbered(folder: str, number: int) -> str:
    return f"{folder}/{number:012}.json"


def number_of(name: str) -> int | None:
    """None for a file that something else has left there."""
    digits = name.rpartition("/")[2].removesuffix(".json")
    return int(digits) if digits.isdecimal() else None


def _name(number: int) -> str:
    return numbered(FOLDER, number)
