"""The store, the way in and the monitor, put together."""

from collections.abc import Callable
from typing import Self

from tailwatch.archive.bucket import open_bucket
from tailwatch.archive.keeper import Keeper
from tailwatch.clock import Clock, utc_now
from tailwatch.config import Settings
from tailwatch.fanout.executor import RayExecutor
from tailwatch.health import Health
from tailwatch.ingest.ingestor import Ingestor
from tailwatch.monitor.housekeeping import Housekeeping
from tailwatch.monitor.monitor import Monitor
from tailwatch.store.store import ARCHIVE_CLAIM, Store
from tailwatch_pipelines.errors import InputError
from tailwatch_pipelines.executor import LocalExecutor
from tailwatch_pipelines.fabric.joined import JoinCache, JoinedHistory


class Service:
    """Does nothing by itself: `tailwatch.server` drives it when serving, and commands call it directly."""

    def __init__(self, settings: Settings, clock: Clock = utc_now, *, temporary: bool = False) -> None:
        self.settings = settings
        self.clock = clock
        self.started = clock()
        self.health = Health()
        self.bucket = open_bucket(settings.archive) if settings.archive.url else None
        self.store = Store(settings.data, settings.store, clock, self.bucket, temporary=temporary)
        try:
            if self.bucket is None and self.store.state.get(ARCHIVE_CLAIM):
                raise InputError(f"{settings.data} keeps its samples in an archive; name it as archive.url")
            self._ray = RayExecutor(settings.ray, self.health) if settings.executor == "ray" else None
        except BaseException:
            self.store.close()
            raise
        self.keeper = Keeper(self.store, self.bucket, self.health) if self.bucket else None
        self._joins = JoinCache()
        self.ingestor = Ingestor(self.store.append, settings, clock)
        self.monitor = Monitor(self.store, self.history, settings, self._ray or LocalExecutor(), self.health)
        self.housekeeping = Housekeeping(self.store, self.monitor, self.keeper)
        # Each running transport's figures, by its name, for the status route.
        self.transports: dict[str, Callable[[], object]] = {}
        if self.keeper:
            self.transports["archive"] = self.keeper.figures
        if self._ray:
            self.transports["ray"] = self._ray.figures

    def history(self) -> JoinedHistory:
        """The stored rows, with names resolved and jobs and GPUs filled in."""
        return JoinedHistory(self.store, self.settings.identity, self._joins)

    def problems(self) -> dict[str, str]:
        writer = self.ingestor.writer.problem
        return self.health.problems() | ({"store": writer} if writer else {})

    def close(self) -> None:
        self.ingestor.close()
        with self.monitor.turn:
            self.store.close()
            if self._ray:
                self._ray.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()
