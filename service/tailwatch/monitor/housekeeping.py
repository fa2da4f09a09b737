"""The chores that keep the store bounded: sealing, folding and retention."""

from datetime import timedelta

from tailwatch.monitor.monitor import Monitor
from tailwatch.monitor.rollups import fold_port_rollups
from tailwatch.store.retention import Retention
from tailwatch.store.sealing import seal_finished
from tailwatch.store.store import Store


class Housekeeping:
    def __init__(self, store: Store, monitor: Monitor) -> None:
        self._store = store
        self._monitor = monitor
        self._retention = Retention(store)
        self._opened = store.clock()

    def run(self) -> None:
        """Retention comes first: on a full disk it is the one chore that can still succeed."""
        store, analysed = self._store, self._monitor.analysed()
        self._retention.apply()
        seal_finished(store, analysed, self._opened)
        with self._monitor.turn:
            fold_port_rollups(store)
        store.journal.prune(analysed, store.clock() - timedelta(days=store.options.raw_days))
        with store.database.writing() as session:
            store.sources.save(session)
        store.database.checkpoint()
