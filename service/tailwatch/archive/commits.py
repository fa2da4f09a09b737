"""The commit log. Each entry is created only if its number is free, which puts all workers' commits in one order."""

import time
import uuid
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime, timedelta

import msgspec

from tailwatch.archive.bucket import INCOMING, Bucket
from tailwatch.archive.parts import Part, write_parts
from tailwatch.clock import utc_now
from tailwatch.errors import ArchiveError
from tailwatch.offsets import Position
from tailwatch.store.batch import Batch

FOLDER = "commits"
# A file that no commit has named for an hour is deleted, so a writer that has taken this long starts again.
LONGEST_COMMIT = timedelta(minutes=10)
ORPHANED_AFTER = timedelta(hours=1)
# Requests in flight at once. One takes tens of milliseconds on a cloud's S3.
PARALLEL_REQUESTS = 8

# By `topic/partition`.
Positions = Mapping[str, Position]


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
