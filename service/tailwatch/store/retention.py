"""Drops what is past its time or its budget. Age counts from arrival, so no source's clock expires anything."""

import shutil
from datetime import datetime, timedelta

import structlog

from tailwatch.store import segments
from tailwatch.store.state import write_state
from tailwatch.store.store import EXPIRED_THROUGH, Store

log = structlog.get_logger(__name__)

# Longer than a query may take, so that a reader never finds its file gone.
SWEEP_AFTER = timedelta(minutes=5)


class Retention:
    """Runs in the thread that seals, so it never sees a file that is still being written."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._unlisted_since: dict[str, datetime] = {}

    def expire(self) -> None:
        """Files only leave the list here. `sweep` deletes them."""
        store, now = self._store, self._store.clock()
        raw_limit = now - timedelta(days=store.options.raw_days)
        results_age = timedelta(days=store.options.results_days)
        self._drop_segments(raw_limit)
        with store.database.writing() as session:
            session.run("DELETE FROM rejects WHERE written < ?", raw_limit)
            session.run("DELETE FROM documents WHERE written < ?", raw_limit)
        store.results.expire(now - results_age)
        store.summaries.expire(results_age)
        with store.database.reading() as session:
            oldest = session.value("SELECT min(sealed) FROM segments") or now
        # A source is needed while any of its rows is stored, and a row is sealed well within a day of its arrival.
        store.sources.forget(min(raw_limit, oldest) - timedelta(days=1))

    def _drop_segments(self, raw_limit: datetime) -> None:
        store = self._store
        excess = store.disk_bytes() - store.options.max_disk_gb * 1e9
        with store.database.reading() as session:
            oldest_first = session.run("SELECT path, bytes, sealed FROM segments ORDER BY sealed, first")
        doomed = []
        for path, size, sealed in oldest_first:
            if sealed >= raw_limit and excess <= 0:
                break
            doomed.append((path, sealed))
            excess -= size
        if not doomed:
            return
        through = doomed[-1][1]
        if through >= raw_limit:
            log.warning("dropping samples early to stay under store.max_disk_gb", arrived_up_to=through.isoformat())
        with store.database.writing() as session:
            session.run("DELETE FROM segments WHERE path IN (SELECT unnest(?))", [path for path, _ in doomed])
            write_state(session, {EXPIRED_THROUGH: through.isoformat().encode()})

    def sweep(self) -> None:
        store, now = self._store, self._store.clock()
        with store.database.reading() as session:
            listed = {path for (path,) in session.run("SELECT path FROM segments")}
        unlisted = {name for name in store.shelf.names(segments.FOLDER) if name.endswith(".parquet")} - listed
        self._unlisted_since = {path: self._unlisted_since.get(path, now) for path in unlisted}
        urgent = shutil.disk_usage(store.folder).free < store.options.min_free_mb * 2**20
        store.shelf.delete(
            [path for path, since in self._unlisted_since.items() if urgent or now - since >= SWEEP_AFTER]
        )
