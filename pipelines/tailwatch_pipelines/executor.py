"""Where a pure function over a frame runs: here, or split by key across a cluster."""

from collections.abc import Callable
from typing import Protocol

import polars as pl

FrameFunction = Callable[[pl.DataFrame], pl.DataFrame]


class Executor(Protocol):
    def by_key(self, function: FrameFunction, frame: pl.DataFrame, key: str) -> pl.DataFrame:
        """Apply a picklable function that treats each value of `key` by itself. Row order is not kept."""


class LocalExecutor:
    def by_key(self, function: FrameFunction, frame: pl.DataFrame, key: str) -> pl.DataFrame:
        return function(frame)
