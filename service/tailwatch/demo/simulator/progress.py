"""Running totals that can be read between the moments at which they are known."""

import numpy as np

from tailwatch.demo.simulator.wiring import Floats


class Progress:
    """Several totals, each growing evenly from one known time to the next."""

    def __init__(self, start: float, width: int) -> None:
        self._times: Floats = np.array([start - 1.0, start])
        self._totals: Floats = np.zeros((2, width))

    def extend(self, starts: Floats, ends: Floats, amounts: Floats) -> None:
        """Add each row of `amounts` between its start and its end."""
        after = self._totals[-1] + np.cumsum(amounts, axis=0)
        totals = np.stack([after - amounts, after], axis=1).reshape(-1, amounts.shape[1])
        self._times = np.concatenate([self._times, np.stack([starts, ends], axis=1).ravel()])
        self._totals = np.concatenate([self._totals, totals])

    def between(self, starts: Floats, ends: Floats) -> Floats:
        return np.asarray(np.maximum(self._at(ends) - self._at(starts), 0.0))

    def forget_before(self, time: float) -> None:
        first = max(0, int(np.searchsorted(self._times, time)) - 2)
        self._times, self._totals = self._times[first:], self._totals[first:]

    def _at(self, times: Floats) -> Floats:
        position = np.interp(times, self._times, np.arange(len(self._times)))
        index = np.minimum(position.astype(np.int64), len(self._times) - 2)
        before, after = self._totals[index], self._totals[index + 1]
        return np.asarray(before + (after - before) * (position - index)[:, None])
