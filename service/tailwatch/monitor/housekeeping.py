"""The chores that keep the store bounded: sealing, folding and retention."""

from datetime import timedelta

from tailwatch.archive.keeper import Keeper
from tailwatch.monitor.monitor import Monitor
from tailwatch.monitor.rollups import fold_port_rollups
from tailwatch.store.journal import Place
from tailwatch.store.retention import Retention
from tailwatch.store.sealing import seal_finished
from tailwatch.store.store import Store


class Housekeeping:
    def __init__(self, store: Store, monitor: Monitor, keeper: Keeper | None = None) -> None:
        self._store = store
        self._monitor = monitor
        self._keeper = keeper
        self._retention = Retention(store)
        self._opened = store.clock()

    def run(self) -> None:
        """Retention comes first: on a full disk it is the one chore that can still succeed."""
        store, analysed = self._store, self._monitor.analysed()
        self._retention.expire()
        if self._keeper is None:
            self._sweep_and_seal(analysed)
        else:
            with self._keeper.upkeep():
                # Publishing proves that the archive is still ours, and unlists expired files before they go.
                self._keeper.attach()
                self._keeper.publish()
                self._sweep_and_seal(analysed)
                self._keeper.publish()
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
