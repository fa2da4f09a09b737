"""The time and rows that one API request may take from the store."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

import duckdb

from tailwatch_pipelines.errors import LimitError

UNLIMITED_ROWS = 2**31


@dataclass(frozen=True)
class Budget:
    seconds: float
    rows: int
    started: float


_current: ContextVar[Budget | None] = ContextVar("budget", default=None)


@contextmanager
def budget(seconds: float, rows: int) -> Iterator[None]:
    token = _current.set(Budget(seconds, rows, time.monotonic()))
    try:
        yield
    finally:
        _current.reset(token)


def rows_allowed() -> int:
    current = _current.get()
    return current.rows if current else UNLIMITED_ROWS


def check_rows(count: int) -> None:
    if count > rows_allowed():
        raise LimitError(f"the query needs over {rows_allowed():,} rows (limits.query_rows); narrow `from` and `to`")


@contextmanager
def within_budget(cursor: duckdb.DuckDBPyConnection) -> Iterator[None]:
    current = _current.get()
    if current is None:
        yield
        return
    too_slow = LimitError(f"the query took over {current.seconds:g} s (limits.query_seconds); narrow `from` and `to`")
    seconds_left = current.started + current.seconds - time.monotonic()
    if seconds_left <= 0:
        raise too_slow
    timer = threading.Timer(seconds_left, cursor.interrupt)
    timer.start()
    try:
        yield
    except duckdb.InterruptException as error:
        raise too_slow from error
    finally:
        timer.cancel()
        timer.join()
