"""A metric of many ports or GPUs, averaged over any cells of time, whatever the sampling of each."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from tailwatch_pipelines.signals.samples import SHORTEST_OUTAGE, Flags, Integers, Reals, changes

# A cell's mean is unknown unless samples cover this share of it.
LEAST_COVERED = 0.3


class Tracks:
    """Each value holds for a stretch of time. The tracks are laid end to end, so that one interpolation serves all."""

    def __init__(self, track: Integers, start: Reals, end: Reals, values: Reals) -> None:
        """Sorted by track and time."""
        start = np.where(changes(track), start, np.maximum(start, np.roll(end, 1)))
        self._first, self._last = (float(start.min()), float(end.max())) if len(track) else (0.0, 0.0)
        self.period = float(np.median((end - start)[:: max(len(track) // 999, 1)])) if len(track) else 0.0
        self._knots = np.column_stack([self._place(track, start), self._place(track, end)]).ravel()
        self._seconds, self._sums = _so_far(end - start), _so_far((end - start) * values)

    def __bool__(self) -> bool:
        return bool(len(self._knots))

    def means(self, tracks: Integers, start: Reals, end: Reals) -> Reals:
        """One row for each of `tracks` and one column for each cell. Unknown is NaN."""
        if not self:
            return np.full((len(tracks), len(start)), np.nan)
        at = self._place(tracks[:, None], np.column_stack([start, end]).ravel().clip(self._first, self._last))
        seconds, sums = (np.interp(at, self._knots, one) for one in (self._seconds, self._sums))
        seconds, sums = seconds[:, 1::2] - seconds[:, ::2], sums[:, 1::2] - sums[:, ::2]
        return np.asarray(sums / np.where(seconds > LEAST_COVERED * (end - start), seconds, np.nan))

    def _place(self, track: Integers, time: Reals) -> Reals:
        return track * (self._last - self._first + 1) + (time - self._first)


def _so_far(amounts: Reals) -> Reals:
    sums = np.cumsum(amounts)
    return np.column_stack([np.append(0, sums)[:-1], sums]).ravel()


class Signals:
    """Samples of ports or GPUs, as tracks."""

    def __init__(self, rows: pl.DataFrame, key: Sequence[str]) -> None:
        """`rows` are sorted by `key` and time."""
        self.rows = rows
        track = rows.select(pl.struct(key).rle_id().cast(pl.Int64)).to_series()
        self._track, self._time = track.to_numpy(), rows["time"].to_physical().to_numpy() / 1e6
        self.names = rows.select(key)[np.flatnonzero(changes(self._track))]
        self._tracks: dict[str, Tracks] = {}

    def counter(self, name: str, rate: pl.Expr, seconds: pl.Expr) -> Tracks:
        """A rate holds for the `seconds` up to its sample."""
        if name not in self._tracks:
            rates, lengths = (one.to_numpy() for one in self.rows.select(rate=rate, seconds=seconds).iter_columns())
            at = np.flatnonzero(np.isfinite(rates + lengths))
            self._tracks[name] = Tracks(self._track[at], self._time[at] - lengths[at], self._time[at], rates[at])
        return self._tracks[name]

    def gauge(self, name: str, reading: pl.Expr, lead: float = 0.5) -> Tracks:
        """A reading holds for one interval, of which `lead` lies before it: all, for a mean since the last one."""
        if name not in self._tracks:
            values = self.rows.select(reading.cast(pl.Float64)).to_series().to_numpy()
            at = np.flatnonzero(~np.isnan(values))
            track, time = self._track[at], self._time[at]
            gaps = np.where(changes(track), np.nan, np.diff(time, prepend=time[:1]))
            usual = np.median(gaps[gaps > 0]) if (gaps > 0).any() else 1.0
            before = np.where(gaps <= max(SHORTEST_OUTAGE.total_seconds(), 2 * usual), gaps, usual)
            self._tracks[name] = Tracks(
                track, time - lead * before, time + (1 - lead) * np.roll(before, -1), values[at]
            )
        return self._tracks[name]


def mean_of(values: Reals, weights: Reals | Flags | float = 1.0, axis: int = -1) -> Reals:
    """Of the known values, and NaN where there are none."""
    missing = np.isnan(values)
    known = ~missing * weights
    total = known.sum(axis)
    return np.asarray((np.where(missing, 0, values) * known).sum(axis) / np.where(total > 0, total, np.nan))


def median_of(values: Reals, axis: int = -1) -> Reals:
    """The higher median of the known values, and NaN where there are none."""
    if not values.shape[axis]:
        return np.full(values.sum(axis).shape, np.nan)
    if values.ndim == 1:
        known = np.sort(values[~np.isnan(values)])
        return np.asarray(known[len(known) // 2] if len(known) else np.nan)
    middle = np.minimum((~np.isnan(values)).sum(axis, keepdims=True) // 2, values.shape[axis] - 1)
    return np.take_along_axis(np.sort(values, axis), middle, axis).squeeze(axis)


def correlation(values: Reals, other: Reals, weights: Reals | float = 1.0) -> Reals:
    """Pearson's, of each row with `other`, over the cells that both know. It is 0 for a constant."""
    missing = np.isnan(values + other)
    known = ~missing * weights
    known = known / np.maximum(known.sum(-1, keepdims=True), 1e-12)
    a, b = np.where(missing, 0, values), np.where(missing, 0, other)
    a, b = a - (a * known).sum(-1, keepdims=True), b - (b * known).sum(-1, keepdims=True)
    spread = np.sqrt((a * a * known).sum(-1) * (b * b * known).sum(-1))
    return np.asarray((a * b * known).sum(-1) / np.where(spread > 1e-12, spread, np.inf))


def mean_around(values: Reals, width: int) -> Reals:
    sums, at = np.append(0, np.cumsum(values)), np.arange(len(values))
    first, last = np.maximum(at - width // 2, 0), np.minimum(at + width // 2 + 1, len(values))
    return np.asarray((sums[last] - sums[first]) / (last - first))
