"""What a kind of condition declares in order to be listed as an event, and the readings that it is measured from."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from math import inf
from typing import Any, Literal

import numpy as np
import polars as pl
from numpy.typing import NDArray

from tailwatch_pipelines.signals.samples import MINUTE_US, Flags, Integers, Reals, Samples


@dataclass
class Readings:
    """Ports' or GPUs' samples, seen one by one or by the minute. An array has an element for each; NaN is unknown."""

    samples: Samples
    # `samples` again, or their minutes.
    view: Samples
    # A row for each series: its names and, for a port, what `Fabric.roles` says of it.
    subjects: pl.DataFrame
    xmit_wait_tick_seconds: float

    @property
    def by_minute(self) -> bool:
        return self.view is not self.samples

    def unknown(self) -> Reals:
        return np.full(len(self.view.series), np.nan)

    def rate(self, counter: str) -> Reals:
        """A second."""
        if (seconds := self.view.seconds.get(counter)) is None:
            return self.unknown()
        return np.divide(self.view.increases[counter], seconds, out=self.unknown(), where=seconds > 0)

    def count(self, counter: str) -> Reals:
        seconds = self.view.seconds.get(counter)
        return self.unknown() if seconds is None else np.where(seconds > 0, self.view.increases[counter], np.nan)

    def gauge(self, name: str) -> Reals:
        """Always by sample. Pass it on to `mean` or `highest`."""
        return self.samples.gauges[name] if name in self.samples.gauges else np.full(len(self.samples.series), np.nan)

    def mean(self, by_sample: Reals) -> Reals:
        if not self.by_minute:
            return by_sample
        known = ~np.isnan(by_sample)
        counts = self.samples.minute_sums(known)
        sums = self.samples.minute_sums(np.where(known, by_sample, 0))
        return np.divide(sums, counts, out=self.unknown(), where=counts > 0)

    def highest(self, by_sample: Reals) -> Reals:
        return np.fmax.reduceat(by_sample, self.samples.minute_starts) if self.by_minute else by_sample

    def role(self, column: str) -> NDArray[Any]:
        return self.subjects[column].to_numpy()[self.view.series]

    @cached_property
    def devices(self) -> Integers:
        """A number for each device and minute."""
        return self._numbered(self.subjects["device"].rle_id())

    @cached_property
    def siblings(self) -> Integers:
        """A number for each device, queue and minute."""
        if "queue" not in self.subjects.columns or not self.subjects["queue"].count():
            return self.devices
        return self._numbered(self.subjects.select(pl.struct("device", "queue").rank("dense")).to_series())

    def _numbered(self, owners: pl.Series) -> Integers:
        keys = owners.to_numpy().astype(np.int64)[self.view.series] << 32 | self.view.time_us // MINUTE_US % 2**32
        return np.unique(keys, return_inverse=True)[1]


@dataclass(frozen=True)
class Level:
    """An event whenever a minute's value reaches `floor`."""

    # The event's kind. What follows a slash is another way to measure the same kind.
    name: str
    # For samples and minutes alike.
    measure: Callable[[Readings], Reals]
    floor: float
    # Follows the port's name. It may use {value}, {usual} and {against}.
    wording: str
    # From this value over a minute, it is worth an alert by itself.
    harmful_from: float = inf
    # Whether the event quotes the minute's value or its worst single reading.
    quotes: Literal["minute", "worst"] = "worst"
    # The minutes in which the value is only the effect of another port's trouble. Asked only if some are raised.
    excused: Callable[[Readings], Flags] | None = None


@dataclass(frozen=True)
class Surge(Level):
    """It must also stand out from the port's siblings and from its own past."""

    quotes: Literal["minute", "worst"] = "minute"
    # The minutes in which it may begin, given their values.
    matters: Callable[[Readings, Reals], Flags] | None = None
    # For the queue that counts what a NIC received.
    received_wording: str | None = None


@dataclass(frozen=True)
class Fall:
    """A gauge that lies `floor` below its last reading or its expected level. The event lasts until it is back."""

    name: str
    gauge: str
    # From the minutes, and the gauge's last reading in each.
    expected: Callable[[Readings, Reals], Reals]
    floor: float
    wording: str
    harmful_from: float = inf


Rule = Level | Fall
AGAINST = ", {against} on its siblings or before"


def first_known(best: Reals, other: Reals) -> Reals:
    return np.where(np.isnan(best), other, best)


def sum_over(values: Reals | Flags, groups: Integers) -> Reals:
    """For each element, its group's sum."""
    return np.bincount(groups, values).astype(np.float64, copy=False)[groups]


def median_over(values: Reals, groups: Integers, least: int = 1, lower: bool = False) -> Reals:
    """For each element, its group's median, or NaN with fewer than `least` known values."""
    known = np.flatnonzero(~np.isnan(values))
    ranked = np.append(values[known[np.lexsort((values[known], groups[known]))]], np.nan)
    counts = np.bincount(groups[known], minlength=groups.max(initial=0) + 1)
    starts = np.cumsum(counts) - counts
    low, high = ranked[starts + (counts - 1) // 2], ranked[starts + counts // 2]
    return np.where(counts >= least, low if lower else (low + high) / 2, np.nan)[groups]
