"""The store, the way in and the monitor, put together."""

from collections.abc import Callable
from contextlib import ExitStack, closing
from typing import TYPE_CHECKING, Self

from tailwatch.clock import Clock, utc_now
from tailwatch.config import Settings
from tailwatch.health import Health
from tailwatch.ingest.ingestor import Ingestor
from tailwatch.monitor.housekeeping import Housekeeping
from tailwatch.monitor.monitor import Monitor
from tailwatch.store.store import ARCHIVE_CLAIM, Store
from tailwatch_pipelines.errors import InputError
from tailwatch_pipelines.executor import Executor
from tailwatch_pipelines.fabric.join_cache import JoinCache
from tailwatch_pipelines.fabric.joined import JoinedHistory

if TYPE_CHECKING:
    from tailwatch.archive.owner import ArchiveOwner


class Service:
    """Does nothing by itself: `tailwatch.server` drives it when serving, and commands call it directly."""

    def __init__(self, settings: Settings, clock: Clock = utc_now, *, temporary: bool = False) -> None:
        self.settings = settings
        self.clock = clock
        self.started = clock()
        self.health = Health()
        # Each running transport's figures, by its name, for the status route.
        self.transports: dict[str, Callable[[], object]] = {}
        self.archive: ArchiveOwner | None = None
        with ExitStack() as opened:
            self.store = self._open_store(opened, temporary)
            executor = self._open_executor(opened)
            self._opened = opened.pop_all()
        self._joins = self.store.withdrawals, JoinCache()
        self.ingestor = Ingestor(self.store.append, settings, clock)
        self.monitor = Monitor(self.store, self.history, settings, executor, self.health)
        self.housekeeping = Housekeeping(self.store, self.monitor, self.archive)

    def _open_store(self, opened: ExitStack, temporary: bool) -> Store:
        """The archive and Ray are imported only where the settings ask for them."""
        settings = self.settings
        if not settings.archive.url:
            store = opened.enter_context(closing(Store(settings.data, settings.store, self.clock, temporary=temporary)))
            if store.state.get(ARCHIVE_CLAIM):
                raise InputError(f"{settings.data} keeps its samples in an archive; name it as archive.url")
            return store
        from tailwatch.archive.bucket import open_bucket
        from tailwatch.archive.owner import ArchiveOwner

        bucket = open_bucket(settings.archive)
        store = Store(settings.data, settings.store, self.clock, bucket, temporary=temporary)
        opened.callback(store.close)
        self.archive = ArchiveOwner(store, bucket, self.health)
        self.transports["archive"] = self.archive.figures
        return store

    def _open_executor(self, opened: ExitStack) -> Executor:
        if self.settings.executor != "ray":
            return Executor()
        from tailwatch.ray_executor import RayExecutor

        executor = opened.enter_context(closing(RayExecutor(self.settings.ray, self.health)))
        self.transports["ray"] = executor.figures
        return executor

    def history(self) -> JoinedHistory:
        """The stored rows, with wrong clocks corrected, names resolved, and jobs and GPUs filled in."""
        if self._joins[0] != self.store.withdrawals:
            self._joins = self.store.withdrawals, JoinCache()
        return JoinedHistory(self.store.in_true_time(), self.settings.identity, self._joins[1])

    def problems(self) -> dict[str, str]:
        own = {"store": self.ingestor.writer.problem, "ingest queue": self.ingestor.problem}
        return self.health.problems() | {part: problem for part, problem in own.items() if problem}

    def close(self) -> None:
        self.ingestor.close()
        with self.monitor.turn:
            self._opened.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()
