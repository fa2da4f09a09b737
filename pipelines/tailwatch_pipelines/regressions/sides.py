"""One side of a comparison: log durations in slots of time, with errors that allow for correlated neighbours."""

import math
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from scipy.special import stdtrit

Floats = NDArray[np.float64]
Integers = NDArray[np.int64]

# More blocks give a steadier error, and longer ones contain more of the correlation.
MAX_BLOCKS = 16
# Caps the allowance for correlation between blocks at nine times the variance.
MAX_CORRELATION = 0.8


@dataclass(frozen=True)
class Mean:
    """The mean of a score over a side."""

    value: float
    variance: float
    count: float
    blocks: int


@dataclass(frozen=True)
class Estimate:
    """A logarithm, and the distances from it to the ends of its 95% interval."""

    value: float
    below: float
    above: float

    @property
    def low(self) -> float:
        return self.value - self.below

    @property
    def high(self) -> float:
        return self.value + self.above

    def minus(self, other: "Estimate") -> "Estimate":
        """Each end combines the two errors that push that way, so a lopsided interval stays lopsided."""
        return Estimate(
            self.value - other.value, math.hypot(self.below, other.above), math.hypot(self.above, other.below)
        )

    def __neg__(self) -> "Estimate":
        return Estimate(-self.value, self.above, self.below)


def blocks_of(slots: Integers) -> Integers:
    """Number each row's block. Blocks are runs of equally many slots; empty slots do not count."""
    distinct = np.unique(slots)
    return (np.searchsorted(distinct, slots) * min(MAX_BLOCKS, len(distinct)) // len(distinct)).astype(np.int64)


def block_mean(blocks: Integers, counts: Floats, scores: Floats) -> Mean:
    """A weighted mean whose variance comes from how the blocks differ, widened where neighbours resemble each other."""
    sizes = np.bincount(blocks, counts)
    totals = np.bincount(blocks, counts * scores)
    count, number = float(sizes.sum()), len(sizes)
    value = float(totals.sum() / count)
    residuals = totals - value * sizes
    squares = float(residuals @ residuals)
    if number < 2 or squares <= 0:
        return Mean(value, 0.0, count, number)
    # The sample's lag-one correlation is low by about 1/n.
    correlation = min(max(float(residuals[1:] @ residuals[:-1]) / squares + 1 / number, 0.0), MAX_CORRELATION)
    variance = squares / count**2 * number / (number - 1) * (1 + correlation) / (1 - correlation)
    return Mean(value, variance, count, number)


@dataclass(frozen=True)
class Side:
    """Rows of (slot, log duration, count). A row's samples are spread evenly within `half_width` of its value."""

    slots: Integers
    logs: Floats
    counts: Floats
    half_width: float
    _estimates: dict[float, Estimate] = field(default_factory=dict, init=False, repr=False)

    @cached_property
    def count(self) -> int:
        return int(self.counts.sum())

    @cached_property
    def first_slot(self) -> int:
        return int(self.slots.min())

    @cached_property
    def last_slot(self) -> int:
        return int(self.slots.max())

    @cached_property
    def blocks(self) -> Integers:
        return blocks_of(self.slots)

    @cached_property
    def block_count(self) -> int:
        return int(self.blocks.max()) + 1

    @cached_property
    def _curve(self) -> tuple[Floats, Floats]:
        values = np.unique(self.logs)
        position = np.searchsorted(values, self.logs)
        shares = np.concatenate([[0.0], np.cumsum(np.bincount(position, self.counts)) / self.count])
        edges = np.stack([values - self.half_width, values + self.half_width], axis=1).ravel()
        return np.repeat(shares, 2)[1:-1], edges

    def quantile(self, share: float) -> float:
        return float(np.interp(share, *self._curve))

    def above(self, threshold: float) -> Floats:
        """For each row, the share of its samples that lie above the threshold."""
        return np.clip((self.logs - threshold) / (2 * self.half_width) + 0.5, 0, 1)

    def mean(self, scores: Floats) -> Mean:
        return block_mean(self.blocks, self.counts, scores)

    def within(self, first_slot: int, last_slot: int) -> "Side":
        kept = (self.slots >= first_slot) & (self.slots <= last_slot)
        return Side(self.slots[kept], self.logs[kept], self.counts[kept], self.half_width)

    def estimate(self, share: float) -> Estimate:
        if share not in self._estimates:
            self._estimates[share] = self._estimate(share)
        return self._estimates[share]

    def _estimate(self, share: float) -> Estimate:
        """Woodruff's interval: bound the share of samples above the quantile, and read the bounds off the curve."""
        value, tail = self.quantile(share), 1 - share
        independent = share * tail / self.count
        variance = max(self.mean(self.above(value)).variance, independent)
        critical = float(stdtrit(max(self.block_count - 1, 1), 0.975))
        margin = critical * math.sqrt(variance)
        # Wilson's bound on the outer side, which unlike the plain one stays above zero.
        pull = margin**2 / (share * tail)
        outer = (tail + pull / 2 - math.sqrt(margin**2 + pull**2 / 4)) / (1 + pull)
        low, high = self.quantile(max(share - margin, 0.0)), self._tail_quantile(outer)
        return Estimate(value, max(value - low, 0.0), max(high - value, 0.0))

    def _tail_quantile(self, tail: float) -> float:
        """Past the longest sample, the tail is taken to go on falling as it does beyond p90."""
        if tail * self.count >= 1:
            return self.quantile(1 - tail)
        excess = float(self.counts @ np.maximum(self.logs - self.quantile(0.9), 0)) / (0.1 * self.count)
        return self.quantile(1.0) - excess * math.log(tail * self.count)


def stacked(first: Side, second: Side) -> Side:
    return Side(
        np.concatenate([first.slots, second.slots]),
        np.concatenate([first.logs, second.logs]),
        np.concatenate([first.counts, second.counts]),
        first.half_width,
    )
