"""Samples of ports or GPUs as arrays, with the one rule for outages, resets and saturation.

Arrays, because the monitor reduces a few rows every second, and a polars query costs more to plan than to run.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from functools import cached_property

import numpy as np
import polars as pl
from numpy.typing import NDArray

from tailwatch_pipelines.history import INSTANT
from tailwatch_pipelines.signals.arrays import as_times, frame_of, hashes_of, numbered, selected

Reals = NDArray[np.float64]
Integers = NDArray[np.int64]
Flags = NDArray[np.bool_]

MINUTE_US = 60_000_000
# A gap is an outage when it is this many times the interval before it, which allows for jitter and one missed scrape.
OUTAGE_INTERVALS = 2.5
# A shorter gap never is one, since a stream may skip several samples. A longer one than LONGEST_GAP always is.
SHORTEST_OUTAGE, LONGEST_GAP = timedelta(seconds=150), timedelta(seconds=630)
# So an increase depends on the two samples before it, and on nothing older than this.
LOOKBACK = 2 * LONGEST_GAP
# The column in which a tail's rows say how much of their minute was observed, since most of its samples are left out.
OBSERVED = "observed_seconds"
# InfiniBand's basic counters stick at their largest value, and say nothing from then on.
SATURATES_AT = {
    "xmit_wait": 2**32 - 1,
    "symbol_errors": 2**16 - 1,
    "rx_errors": 2**16 - 1,
    "drops": 2**16 - 1,
    "link_flaps": 2**8 - 1,
    "tx_bytes": 4 * (2**32 - 1),
    "rx_bytes": 4 * (2**32 - 1),
}


@dataclass
class Samples:
    """One element for each series and time, sorted so."""

    # The names of each series, sorted. `series` counts its rows.
    names: pl.DataFrame
    series: Integers
    time_us: Integers
    # A counter's increase and the seconds that it covers. Both are 0 where it is unknown.
    increases: dict[str, Reals] = field(default_factory=dict)
    seconds: dict[str, Reals] = field(default_factory=dict)
    # NaN where not reported.
    gauges: dict[str, Reals] = field(default_factory=dict)
    flags: dict[str, Flags] = field(default_factory=dict)
    # The raw rows and each element's place among them; and for each set of counters, the elements that report it.
    source: tuple[pl.DataFrame, Integers] | None = None
    counted_at: list[Integers] = field(default_factory=list)

    @cached_property
    def heard_seconds(self) -> Reals:
        """Since the series' previous sample; 0 for its first, and after an outage."""
        return covered_seconds(self.series, self.time_us)

    @cached_property
    def minute_starts(self) -> Integers:
        """The first element of each series' each minute."""
        return np.flatnonzero(changes(self.series) | changes(self.time_us // MINUTE_US))

    @cached_property
    def minute_of(self) -> Integers:
        """Each element's place in `minute_starts`."""
        return np.repeat(np.arange(len(self.minute_starts)), np.diff(self.minute_starts, append=len(self.series)))

    def minute_sums(self, values: Reals | Flags) -> Reals:
        return np.bincount(self.minute_of, values, len(self.minute_starts)).astype(np.float64, copy=False)

    @cached_property
    def minute_seconds(self) -> Reals:
        """How much of each minute was observed."""
        seconds, of_tail = self.minute_sums(self.heard_seconds), ~np.isnan(self._observed)
        seconds[self.minute_of[of_tail]] = self._observed[of_tail]
        return seconds

    def previous(self, gauge: Reals) -> Reals:
        """At each of a gauge's readings, the one before it. NaN for the first, and after an outage."""
        at, before = np.flatnonzero(~np.isnan(gauge)), np.full(len(gauge), np.nan)
        seconds = self.heard_seconds if len(at) == len(gauge) else covered_seconds(self.series[at], self.time_us[at])
        before[at[1:]] = np.where(seconds[1:] > 0, gauge[at[:-1]], np.nan)
        return before

    def tail(self, end_us: int) -> pl.DataFrame:
        """The raw rows before `end_us`, a whole minute, on which later samples depend: the last two of each metric."""
        assert self.source
        kept, recent = np.zeros(len(self.series), np.bool_), self.time_us >= end_us - LOOKBACK // INSTANT
        for at in self._reported_at:
            at = at[recent[at] & (self.time_us[at] < end_us)]
            series = np.append(self.series[at], [-1, -1])
            kept[at[series[:-2] != series[2:]]] = True
        rows, places = self.source
        observed = pl.Series(OBSERVED, self.minute_seconds[self.minute_of[kept]])
        return rows[places[kept]].with_columns(observed)

    def lacking_a_past(self, start_us: int) -> Integers:
        """The series for which older rows could change the minutes from `start_us` on."""
        found = []
        for at in self._reported_at:
            is_first, time_us = changes(self.series[at]), self.time_us[at]
            # Whether a long gap is an outage depends on the interval before it.
            unsure = np.roll(is_first, 1) & (np.diff(time_us, prepend=0) > SHORTEST_OUTAGE // INSTANT)
            at = at[(is_first | unsure) & (time_us >= start_us - MINUTE_US * (len(at) == len(self.series)))]
            found.append(self.series[at[np.isnan(self._observed[at])]])
        return np.concatenate(found)

    @cached_property
    def _observed(self) -> Reals:
        return self.gauges.get(OBSERVED, np.full(len(self.series), np.nan))

    @cached_property
    def _reported_at(self) -> list[Integers]:
        """Each distinct set of elements in which some metric is reported, and the set of all."""
        gauges = [np.flatnonzero(~np.isnan(values)) for name, values in self.gauges.items() if name != OBSERVED]
        return list({at.tobytes(): at for at in (np.arange(len(self.series)), *self.counted_at, *gauges)}.values())

    def frame(self) -> pl.DataFrame:
        """The names, `time`, each counter `c` with `c_seconds`, the gauges and the flags. Unknown is null."""
        reals = dict(self.gauges)
        for name, seconds in self.seconds.items():
            known = np.where(seconds > 0, 1.0, np.nan)
            reals |= {name: self.increases[name] * known, f"{name}_seconds": seconds * known}
        return self.names[self.series].hstack(frame_of({"time": as_times(self.time_us), **reals, **self.flags}))


def epoch_us(time: datetime) -> int:
    return (time - datetime(1970, 1, 1, tzinfo=UTC)) // INSTANT


def changes(values: NDArray[np.generic]) -> Flags:
    """Where a value differs from the one before it. The first does."""
    changed = np.ones(len(values), np.bool_)
    changed[1:] = values[1:] != values[:-1]
    return changed


def covered_seconds(series: Integers, time_us: Integers, across_outages: bool = False) -> Reals:
    """The time since each sample's predecessor in its series, or 0 where it has none or an outage lies between."""
    gaps = np.full(len(series), np.inf)
    gaps[1:] = np.where(series[1:] == series[:-1], (time_us[1:] - time_us[:-1]) / 1e6, np.inf)
    if across_outages:
        return np.where(gaps < np.inf, gaps, 0)
    longest = np.full(len(series), LONGEST_GAP.total_seconds())
    longest[1:] = np.minimum(np.maximum(OUTAGE_INTERVALS * gaps[:-1], SHORTEST_OUTAGE.total_seconds()), longest[1:])
    return np.where(gaps <= longest, gaps, 0)


def reported(frame: pl.DataFrame, names: Sequence[str]) -> list[str]:
    """Those of the columns that the frame has and that hold a value."""
    filled = {column.name for column in frame.iter_columns() if column.null_count() < frame.height}
    return [name for name in names if name in filled]


def to_samples(
    rows: pl.DataFrame, key: Sequence[str], counters: Sequence[str], gauges: Sequence[str], across_outages: bool = False
) -> Samples:
    """Rows may come in any order, and a sample's metrics in several rows. Of one time's values the highest counts.

    An increase is unknown at a counter's first sample, after an `outage`, and while the counter is `saturated`. Any
    fall is a `reset`, never a wrap, and the increase is then the new value: a lower bound. After a fall by less than
    half it is unknown, since that is more likely a stale reading. An exporter that repeats a cached value looks like
    an idle port and then a busier one. Totals stay right, so judge a minute and not one sample.
    """
    counters, gauges = reported(rows, counters), reported(rows, (*gauges, OBSERVED))
    numbers, examples = numbered(hashes_of(rows, key))
    names = selected(rows, key)[examples].with_row_index().sort(key)
    series = np.argsort(names.drop_in_place("index").to_numpy())[numbers]
    # Numpy sorts 16-bit numbers several times as fast.
    order = np.argsort(series.astype(np.uint16) if names.height <= 2**16 else series, kind="stable")
    series = series[order]
    times = rows["time"].to_physical().to_numpy()
    time_us = times[order]
    if not (changes(series)[1:] | (time_us[1:] > time_us[:-1])).all():
        order = order[np.lexsort((time_us, series))]
        time_us = times[order]
        if not (changes(series) | changes(time_us)).all():
            merged = rows.group_by(*key, "time").max().select(rows.columns)
            return to_samples(merged, key, counters, [name for name in gauges if name != OBSERVED], across_outages)
    samples = Samples(names, series, time_us, source=(rows, order))
    samples.gauges = {name: rows[name].to_numpy().astype(np.float64, copy=False)[order] for name in gauges}
    if counters:
        _add_increases(samples, [rows[name] for name in counters], order, across_outages)
    return samples


def _add_increases(samples: Samples, counters: list[pl.Series], order: Integers, across_outages: bool) -> None:
    flags = samples.flags = {name: np.zeros(len(order), np.bool_) for name in ("outage", "reset", "saturated")}
    # Most counters are reported in the same rows as others, and share their times.
    timings: dict[bytes, tuple[Integers, Integers, Reals]] = {}
    for column in counters:
        # With nulls these are floats, which are exact only so far.
        values, present = column.to_numpy(), None
        if column.has_nulls():
            present = ~np.isnan(values)
            values = values if np.fmax.reduce(values) < 2**53 else column.fill_null(strategy="zero").to_numpy()
        pattern = b"" if present is None else present.tobytes()
        if pattern not in timings:
            at = np.arange(len(order)) if present is None else np.flatnonzero(present[order])
            seconds = np.zeros(len(order))
            seconds[at] = covered_seconds(samples.series[at], samples.time_us[at], across_outages)
            flags["outage"][at] |= (seconds[at] == 0) & ~changes(samples.series[at])
            timings[pattern] = at, order[at], seconds
            samples.counted_at.append(at)
        at, source, seconds = timings[pattern]
        values = values[source]
        now, before, at = values[1:], values[:-1], at[1:]
        increase = np.zeros(len(order))
        increase[at if pattern else slice(1, None)] = now - before
        fell = np.flatnonzero(now < before)
        stuck = np.flatnonzero(now == SATURATES_AT[column.name]) if column.name in SATURATES_AT else fell[:0]
        if len(fell) or len(stuck):
            stuck, seconds = stuck[before[stuck] == now[stuck]], seconds.copy()
            flags["reset"][at[fell]] |= seconds[at[fell]] > 0
            flags["saturated"][at[stuck]] |= seconds[at[stuck]] > 0
            increase[at[fell]] = now[fell]
            seconds[at[stuck]] = seconds[at[fell[now[fell] > before[fell] // 2]]] = 0
        increase *= seconds > 0
        samples.increases[column.name], samples.seconds[column.name] = increase, seconds
