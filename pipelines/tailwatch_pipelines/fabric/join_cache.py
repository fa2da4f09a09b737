"""What is worked out from names and descriptions, kept from one JoinedHistory of a store to the next."""

from collections.abc import Callable, Sequence
from threading import RLock
from typing import Any, TypeVar, cast

import polars as pl

T = TypeVar("T")


class JoinCache:
    def __init__(self) -> None:
        self._lock = RLock()
        self._kept: dict[str, tuple[Sequence[Any], Any]] = {}

    def get(self, name: str, inputs: Sequence[object], build: Callable[[], T]) -> T:
        """Built again only when an input differs."""
        with self._lock:
            kept = self._kept.get(name)
            value: T = kept[1] if kept and all(map(_same, kept[0], inputs)) else build()
            self._kept[name] = inputs, value
            return value

    def grown(self, name: str, rows: pl.DataFrame, key: object, empty: T, extend: Callable[[T, pl.DataFrame], T]) -> T:
        """A value that takes in only the rows that are new since the last call. It starts again when `key` differs.

        The store may merge rows into fewer that mean the same. Starting again at half keeps the value as small.
        """
        with self._lock:
            (old_key, seen, taken), value = self._kept.get(name, ((None, None, 0), None))
            if seen is None or not _same(old_key, key) or taken > 2 * rows.height:
                seen, taken, value = rows.clear(), 0, empty
            if rows is not seen and (added := _added(seen, rows)).height:
                taken, value = taken + added.height, extend(value, added)
            self._kept[name] = (key, rows, taken), value
            return cast(T, value)


def _added(seen: pl.DataFrame, rows: pl.DataFrame) -> pl.DataFrame:
    """A row is stored once, so if the last one seen is still in its place, the new ones all follow it."""
    if seen.is_empty() or (seen.height <= rows.height and seen.row(-1) == rows.row(seen.height - 1)):
        return rows.slice(seen.height)
    return rows.filter(~rows.hash_rows().is_in(seen.hash_rows().implode()))


def _same(old: object, new: object) -> bool:
    if isinstance(old, pl.DataFrame) and isinstance(new, pl.DataFrame):
        return old is new or old.equals(new)
    return old is new or old == new
