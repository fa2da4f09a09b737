"""A table from 64-bit hashes to integers that is read and written a column at a time."""

import secrets
import threading
from collections.abc import Callable

import numpy as np
import polars as pl
from numpy.typing import NDArray

Hashes = NDArray[np.uint64]
Integers = NDArray[np.int64]
Flags = NDArray[np.bool_]

MISSING = -1
# Secret, so that no sender can aim two series at one hash. By chance, two million collide once in nine million runs.
_SEED = secrets.randbits(63)
_ODD = np.uint64(0x9E3779B97F4A7C15)


def hashes_of(texts: pl.Series) -> Hashes:
    # Unlike `Series.hash`, this skips the query engine, which costs 60 microseconds a call.
    return texts.to_frame().hash_rows(_SEED).to_numpy()


def mixed(first: Hashes, second: Hashes) -> Hashes:
    """One hash for a pair; the order matters."""
    both = first * _ODD
    both ^= both >> np.uint64(29)
    both += second
    both *= _ODD
    both ^= both >> np.uint64(32)
    return both


def numbered_pairs(first: Integers, second: Integers) -> tuple[Integers, Integers]:
    """Number the distinct pairs in the order of their last rows, and give those rows. Nothing is sorted."""
    # Most formats send a row's values side by side, so only one of each run is looked at.
    last_of_run = np.ones(len(first), np.bool_)
    last_of_run[:-1] = (first[1:] != first[:-1]) | (second[1:] != second[:-1])
    runs = last_of_run.nonzero()[0]
    if 2 * len(runs) < len(first):
        numbers, examples = numbered_pairs(first.take(runs), second.take(runs))
        return numbers.repeat(np.diff(runs, prepend=-1)), runs.take(examples)
    hashes = mixed(first.view(np.uint64), second.view(np.uint64)).view(np.int64)
    bits = (2 * len(first)).bit_length()
    table, last = np.empty(1 << bits, np.int64), np.empty(len(first), np.int64)
    rows = pending = np.arange(len(first))
    wanted = first, second
    # Each row writes itself into its pair's slot. Those that find another pair there try again by themselves.
    while len(pending):
        slots = hashes & (len(table) - 1)
        table[slots] = pending
        last[pending] = found = table.take(slots)
        lost = ((first.take(found) != wanted[0]) | (second.take(found) != wanted[1])).nonzero()[0]
        pending, hashes, wanted = pending[lost], hashes[lost] >> bits, (wanted[0][lost], wanted[1][lost])
        hashes = hashes * 0x2545F491 + wanted[0] + wanted[1]
    examples = (last == rows).nonzero()[0]
    rows = np.empty_like(rows)
    rows[examples] = np.arange(len(examples))
    return rows.take(last), examples


class Lookup:
    """Open addressing, at most half full. A dict would need a Python object for every sample asked about."""

    def __init__(self) -> None:
        self.size = 0
        self._allocate(1 << 12)

    def _allocate(self, capacity: int) -> None:
        self._keys = np.zeros(capacity, np.int64)
        self._values = np.full(capacity, MISSING, np.int64)

    def answers(self, hashes: Hashes, work_out: Callable[[Integers], Integers]) -> Integers:
        """Look the hashes up, first working out each new one, to zero or more, from the first row that has it."""
        # A line's values share their labels, so only the first of each run is looked up.
        differs = hashes[1:] != hashes[:-1]
        if 4 * np.count_nonzero(differs) < len(differs):
            firsts = np.concatenate(([0], differs.nonzero()[0] + 1))
            answers = self.answers(hashes.take(firsts), lambda rows: work_out(firsts[rows]))
            return answers.repeat(np.diff(firsts, append=len(hashes)))
        found = self._get(hashes)
        if len(found) and found.min() == MISSING:
            rows = (found == MISSING).nonzero()[0]
            _, first, inverse = np.unique(hashes[rows], return_index=True, return_inverse=True)
            order = first.argsort()
            answers = np.empty(len(first), np.int64)
            answers[order] = work_out(rows[first[order]])
            self._put(hashes[rows[first]], answers)
            found[rows] = answers[inverse]
        return found

    def _get(self, hashes: Hashes) -> Integers:
        keys, mask = hashes.view(np.int64), len(self._keys) - 1
        slots = keys & mask
        found = self._values.take(slots)
        pending = ((self._keys.take(slots) != keys) & (found != MISSING)).nonzero()[0]
        slots, keys = slots[pending], keys[pending]
        while len(pending):
            slots = (slots + 1) & mask
            found[pending] = values = self._values.take(slots)
            onward = ((self._keys.take(slots) != keys) & (values != MISSING)).nonzero()[0]
            pending, slots, keys = pending[onward], slots[onward], keys[onward]
        return found

    def _put(self, hashes: Hashes, values: Integers) -> None:
        """Add hashes that are distinct and not yet present."""
        self.size += len(hashes)
        if 2 * self.size > len(self._keys):
            used = self._values != MISSING
            old = self._keys[used], self._values[used]
            self._allocate(1 << (2 * self.size).bit_length())
            self._insert(*old)
        self._insert(hashes.view(np.int64), values)

    def _insert(self, keys: Integers, values: Integers) -> None:
        mask = len(self._keys) - 1
        slots = keys & mask
        while len(keys):
            free = self._values[slots] == MISSING
            self._keys[slots[free]] = keys[free]
            # Where several keys wanted one slot, the one that is there now has won it.
            won = free & (self._keys[slots] == keys)
            self._values[slots[won]] = values[won]
            keys, values, slots = keys[~won], values[~won], (slots[~won] + 1) & mask


class Memo:
    """A Lookup that threads can share, and that starts afresh once it has grown past its size."""

    def __init__(self, max_size: int) -> None:
        self._max_size, self._lookup, self._lock = max_size, Lookup(), threading.Lock()

    def answers(self, hashes: Hashes, work_out: Callable[[Integers], Integers]) -> Integers:
        with self._lock:
            if self._lookup.size > self._max_size:
                self._lookup = Lookup()
            return self._lookup.answers(hashes, work_out)
