"""Brings the workers' commits into the store, by the path that all other input takes."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from datetime import datetime

import msgspec
import polars as pl

from tailwatch.archive.bucket import Bucket
from tailwatch.archive.commits import LONGEST_COMMIT, PARALLEL_REQUESTS, Commit, CommitLog, read_part
from tailwatch.errors import OverloadedError
from tailwatch.store.batch import Batch
from tailwatch.store.rejects import to_store
from tailwatch.store.store import Store
from tailwatch_pipelines.formats.base import Context, Reject
from tailwatch_pipelines.history import ALWAYS, Span
from tailwatch_pipelines.records import SAMPLE_RECORDS, RecordName

# The number of the last commit that is in the store.
FOLLOWED = "archive/followed"
# Under it, for each record and hour, the `Unsealed` mark of the first commit whose rows are not yet in a sealed file.
UNSEALED = "archive/unsealed/"
# Commits are stored together up to about this much memory, since a transaction has a fixed cost.
GROUP_BYTES = 128 * 2**20
GROUP_COMMITS = 256
HOUR_US = 3_600_000_000


class Unsealed(msgspec.Struct, frozen=True):
    commit: int
    since: datetime


def unsealed_key(record: RecordName, hours_since_1970: int) -> str:
    return f"{UNSEALED}{record}/{hours_since_1970}"


class Follower:
    """Samples outside `span` are left out."""

    def __init__(self, store: Store, bucket: Bucket, span: Span = ALWAYS) -> None:
        self._store, self._bucket, self._span = store, bucket, span
        self._log = CommitLog(bucket)
        self.followed = int(store.state.get(FOLLOWED) or 0)
        # When a worker made the last commit that has been followed since the start.
        self.last_commit: datetime | None = None

    def follow(self) -> bool:
        """Store the next few commits. Returns whether more may be waiting."""
        batches: list[Batch] = []
        commits: list[Commit] = []
        with ThreadPoolExecutor(PARALLEL_REQUESTS) as pool:
            # Asks for one at first, so that an idle look costs one request.
            count = 1
            while count and len(commits) < GROUP_COMMITS and sum(batch.size_bytes for batch in batches) < GROUP_BYTES:
                first = self.followed + len(commits) + 1
                found = _up_to_gap(list(pool.map(self._log.read, range(first, first + count))))
                batches += [batch for read in pool.map(self._batches, found) for batch in read]
                commits += found
                count = 0 if len(found) < count else min(len(commits), PARALLEL_REQUESTS)
        if commits:
            self._commit(batches, self.followed + len(commits))
            self.last_commit = commits[-1].time
        return count > 0

    def _batches(self, commit: Commit) -> list[Batch]:
        now = self._store.clock()
        # A shared folder may show a new file to another machine a little later.
        may_be_late = now - commit.time < LONGEST_COMMIT
        batches = [read_part(self._bucket, part, now, may_be_late=may_be_late) for part in commit.parts]
        if self._span != ALWAYS:
            for batch in batches:
                for name in batch.records.keys() & SAMPLE_RECORDS:
                    batch.records[name] = batch.records[name].filter(self._span.holds())
        return [*batches, Batch(state=commit.state)]

    def _commit(self, batches: list[Batch], followed: int) -> None:
        store = self._store
        keys = {
            unsealed_key(name, hour)
            for batch in batches
            for name in batch.records.keys() & SAMPLE_RECORDS
            for hour in (batch.records[name]["time"].to_physical() // HOUR_US).unique()
        }
        mark = msgspec.json.encode(Unsealed(self.followed + 1, store.clock()))
        with store.database.write_lock:
            state = dict.fromkeys(keys - store.state.under(UNSEALED).keys(), mark) | {FOLLOWED: b"%d" % followed}
            self._append([*batches, Batch(state=state)])
        self.followed = followed

    def _append(self, batches: Sequence[Batch]) -> None:
        """In order. A row that breaks the commit is found by halving, and set aside."""
        try:
            self._store.append(batches)
        except OverloadedError:
            raise
        except (Exception, pl.exceptions.PanicException) as error:
            if len(batches) > 1:
                pieces = [batches[: len(batches) // 2], batches[len(batches) // 2 :]]
            elif batches[0].records:
                pieces = [[piece] for piece in _smaller(batches[0], error, self._store.clock())]
            else:
                raise
            for piece in pieces:
                self._append(piece)


def _up_to_gap(commits: list[Commit | None]) -> list[Commit]:
    return list(filter(None, commits[: commits.index(None)] if None in commits else commits))


def _smaller(batch: Batch, error: BaseException, now: datetime) -> list[Batch]:
    bare = replace(batch, records={}, rejects=[], digest=None)
    rest = replace(batch, records={})
    if len(batch.records) > 1:
        return [*(replace(bare, records={name: rows}) for name, rows in batch.records.items()), rest]
    ((name, rows),) = batch.records.items()
    if half := rows.height // 2:
        return [*(replace(bare, records={name: piece}) for piece in (rows[:half], rows[half:])), rest]
    reason = f"Tailwatch failed to store it ({type(error).__name__}: {str(error)[:200]})"
    # Without its types, since a value that the store cannot take may not be printable either.
    raw = rows.select(pl.all().to_physical()).write_ndjson().encode()
    return [
        replace(rest, rejects=[*batch.rejects, to_store(Reject(batch.source, None, reason, raw), Context(now), None)])
    ]
