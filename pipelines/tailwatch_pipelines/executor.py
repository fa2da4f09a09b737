"""Where a pure function over a frame runs: here, or split by key across a cluster."""

import heapq
import math
from collections.abc import Callable, Iterator
from typing import TypeVar

import polars as pl

FrameFunction = Callable[[pl.DataFrame], pl.DataFrame]

Result = TypeVar("Result")

# A function needs several times its input, so a larger frame is worked through in shares.
ROWS_A_SHARE = 400_000


class Executor:
    """Runs in this process. The one for Ray overrides `map`."""

    def map(self, function: Callable[[pl.DataFrame], Result], frame: pl.DataFrame, key: str) -> list[Result]:
        """Apply a picklable function that treats each value of `key` by itself. Gives a result for each share."""
        if frame.height <= ROWS_A_SHARE:
            return [function(frame)]
        return [function(share) for share in split_by_key(frame, key, math.ceil(frame.height / ROWS_A_SHARE))]

    def by_key(self, function: FrameFunction, frame: pl.DataFrame, key: str) -> pl.DataFrame:
        """The same, stacked. Row order is not kept."""
        # A function may leave out the columns that its share does not report.
        first, *others = self.map(function, frame, key)
        return pl.concat([first, *others], how="diagonal_relaxed") if others else first


def split_by_key(frame: pl.DataFrame, key: str, count: int) -> Iterator[pl.DataFrame]:
    """At most `count` frames of about equal size. A key's rows stay together, and in their order."""
    sizes = frame.group_by(key).len("rows").sort("rows", key, descending=True)
    loads, shares = [(0, share) for share in range(count)], []
    for rows in sizes["rows"]:
        load, share = loads[0]
        heapq.heapreplace(loads, (load + rows, share))
        shares.append(share)
    assigned = frame[key].replace_strict(sizes[key], pl.Series(shares, dtype=pl.UInt32))
    for share in sorted(set(shares)):
        yield frame.filter(assigned == share)
