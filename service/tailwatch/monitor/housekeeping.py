"""The chores that keep the store bounded: sealing, folding and retention."""

from datetime import timedelta
from typing import TYPE_CHECKING

from tailwatch.monitor.monitor import Monitor
from tailwatch.monitor.rollups import fold_port_rollups
from tailwatch.store.journal import Place
from tailwatch.store.retention import Retention
from tailwatch.store.sealing import seal_finished
from tailwatch.store.store import Store

if TYPE_CHECKING:
    from tailwatch.archive.owner import ArchiveOwner


class Housekeeping:
    def __init__(self, store: Store, monitor: Monitor, archive: "ArchiveOwner | None" = None) -> None:
        self._store = store
        self._monitor = monitor
        self._archive = archive
        self._retention = Retention(store)
        self._opened = store.clock()

    def run(self) -> None:
        """Retention comes first: on a full disk it is the one chore that can still succeed."""
        store, analysed = self._store, self._monitor.analysed()
        self._retention.expire()
        if self._archive is None:
            self._sweep_and_seal(analysed)
        else:
            self._archive.maintain(lambda: self._sweep_and_seal(analysed))
        with self._monitor.turn:
            fold_port_rollups(store)
            self._retention.merge_placements(analysed)
        store.journal.prune(analysed, store.clock() - timedelta(days=store.options.raw_days))
        with store.database.writing() as session:
            store.sources.save(session)
        store.database.checkpoint()

    def _sweep_and_seal(self, analysed: Place) -> None:
        self._retention.sweep()
        seal_finished(self._store, analysed, self._opened)
