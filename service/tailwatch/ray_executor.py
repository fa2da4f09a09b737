"""Splits a frame by key and leaves the scheduling, and the retry of a lost node's work, to Ray."""

import logging
import os
import socket
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import polars as pl
import pyarrow as pa
import structlog

from tailwatch.extras import require_scale_extra
from tailwatch.health import Health
from tailwatch.options import RayOptions
from tailwatch_pipelines.errors import InputError
from tailwatch_pipelines.executor import Executor, Result, split_by_key

log = structlog.get_logger(__name__)

PART = "ray"
# After a failure the cluster is left alone for this long, so that not every call waits for it to fail again.
REST_SECONDS = 60
CONNECT_SECONDS = 5


class RayExecutor(Executor):
    """Where the cluster fails, the work is done in place, and /readyz says so."""

    def __init__(self, options: RayOptions, health: Health) -> None:
        require_scale_extra("ray", "--executor ray")
        self._options, self._health = options, health
        self._cleanup = ExitStack()
        self._ray = self._cleanup.enter_context(_connected(options.address))
        self._apply = self._ray.remote(_apply)
        self._rests_until = 0.0
        self.tasks = 0

    def map(self, function: Callable[[pl.DataFrame], Result], frame: pl.DataFrame, key: str) -> list[Result]:
        if frame.height < max(self._options.min_rows, 1) or time.monotonic() < self._rests_until:
            return super().map(function, frame, key)
        try:
            results = self._fan_out(function, frame, key)
        except self._ray.exceptions.RayError as error:
            # A fault of the function's own shows again here, as it would without Ray.
            result = super().map(function, frame, key)
            self._rests_until = time.monotonic() + REST_SECONDS
            problem = f"{type(error).__name__}: {str(error).strip().splitlines()[-1][:300]}"
            if self._health.report(PART, problem):
                log.warning("Ray failed, so analyses run in this process for now", reason=problem)
            return result
        self._health.report(PART, None)
        self.tasks += len(results)
        return results

    def figures(self) -> dict[str, int]:
        """For the status route."""
        return {"tasks": self.tasks}

    def close(self) -> None:
        self._cleanup.close()

    def _fan_out(self, function: Callable[[pl.DataFrame], Result], frame: pl.DataFrame, key: str) -> list[Result]:
        ray = self._ray
        shares = split_by_key(frame, key, max(int(ray.cluster_resources().get("CPU", 1)), 1))
        shared = ray.put(function)
        # Ray copies Arrow's buffers as they are. Pickling a polars frame costs more than summarising it.
        tasks = [self._apply.remote(shared, share.to_arrow()) for share in shares]
        try:
            results: list[Result] = ray.get(tasks, timeout=self._options.timeout_seconds)
        except ray.exceptions.RayError:
            for task in tasks:
                ray.cancel(task)
            raise
        return results


def _apply(function: Callable[[pl.DataFrame], Result], rows: pa.Table) -> Result:
    return function(pl.DataFrame(rows))


@contextmanager
def _connected(address: str | None) -> Iterator[Any]:
    quiet = {"logging_level": logging.ERROR, "log_to_driver": False}
    with tempfile.TemporaryDirectory(prefix="tailwatch-ray-") as home:
        if address:
            _check_listening(address)
        # Ray reads its environment when it is imported, and its processes inherit it.
        with _environment({"RAY_USAGE_STATS_ENABLED": "0"} if address else private_environment(Path(home))):
            import ray

            try:
                ray.init(address, **quiet) if address else ray.init("local", include_dashboard=False, **quiet)
            except (ConnectionError, RuntimeError, ValueError) as error:
                raise InputError(f"Ray cannot be used: {error}") from None
        try:
            yield ray
        finally:
            ray.shutdown()


def private_environment(home: Path) -> dict[str, str]:
    """With it, Ray listens on loopback only and calls no other address."""
    # Even with usage statistics off, a head asks three clouds' metadata services unless this file names a provider.
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    return {
        "HOME": str(home),
        "RAY_USAGE_STATS_ENABLED": "0",
        # A head may still report that they are off.
        "RAY_USAGE_STATS_REPORT_URL": "",
        # A node that finds a TPU asks the metadata service about it.
        "TPU_VISIBLE_CHIPS": "",
        # On Linux too, this makes loopback the node's address.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    }


def _check_listening(address: str) -> None:
    """Ray itself would keep trying for many minutes."""
    host, _, port = address.rpartition(":")
    try:
        socket.create_connection((host.strip("[]"), int(port)), CONNECT_SECONDS).close()
    except (OSError, ValueError, OverflowError) as error:
        raise InputError(f"no Ray head answers at {address} (ray.address, as host:port): {error}") from None


@contextmanager
def _environment(changes: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in changes if name in os.environ}
    os.environ.update(changes)
    try:
        yield
    finally:
        for name in changes:
            del os.environ[name]
        os.environ.update(before)
