"""What a job's collectives usually take: learnt shape by shape from its healthy past."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from tailwatch_pipelines.incidents.pace import BUCKET_SECONDS

Floats = NDArray[np.float64]
# By shape: buckets seen, rows, their total duration, and rows times their 99th percentile.
Sums = dict[str, tuple[float, float, float, float]]

# The past is kept as this many blocks, which double in length as the job ages, to about six hours in all.
BLOCKS = 32
LONGEST_BLOCK_SECONDS = BUCKET_SECONDS * 128
MOST_SHAPES = 256
# A shape is judged once it was seen in this many buckets, and is refitted at every bucket until three times as many.
LEAST_SIGHTINGS = 8
# A bucket with more than this share of its time in unknown shapes is a new mix, and is not judged.
NEW_MIX_SHARE = 0.25
LEAST_NOISE = 0.01
# A young job's first blocks are a warm-up when they are this many times slower than the rest.
WARM_UP_RATIO = 1.3
WARM_UP_BLOCK_SECONDS = BUCKET_SECONDS * 8
# Blocks further from the median than both of these are left out: an absolute share, and robust deviations.
OUTLIER_SHARE, OUTLIER_SIGMAS = 0.15, 4.0
MOST_OUTLIERS_SHARE = 0.125
MAD_TO_SIGMA = 1.4826


@dataclass(slots=True)
class Reading:
    """One bucket against the baseline."""

    time: float
    sums: Sums
    observed_us: float
    expected_us: float
    # Mean and tail together, as a multiple of the usual.
    ratio: float
    # Its work as a share of a usual bucket's. The variance of `ratio` is noise squared over this.
    weight: float
    rows: float
    # How many buckets the baseline of its shapes rests on.
    sightings: float


@dataclass(slots=True)
class Baseline:
    blocks: list[Sums] = field(default_factory=list)
    block_seconds: float = BUCKET_SECONDS
    block_time: float | None = None
    recent: list[Sums] = field(default_factory=list)
    # By shape: sightings, mean duration, 99th percentile.
    usual: dict[str, tuple[float, float, float]] = field(default_factory=dict)
    usual_bucket_us: float = 1.0
    noise: float = LEAST_NOISE

    def read(self, time: float, sums: Sums, tail_weight: float) -> Reading | None:
        """None while the bucket's shapes are not known yet."""
        observed = expected = tail = unknown = rows = uncertainty = 0.0
        for shape, (_, count, total_us, tail_us) in sums.items():
            if usual := self.usual.get(shape):
                due = count * usual[1]
                observed += total_us
                expected += due
                tail += tail_us * usual[1] / usual[2]
                rows += count
                uncertainty += due / usual[0]
            else:
                unknown += total_us
        if not expected or unknown > NEW_MIX_SHARE * (observed + unknown):
            return None
        ratio = ((1 - tail_weight) * observed + tail_weight * tail) / expected
        weight = min(expected / self.usual_bucket_us, 2.0)
        return Reading(time, sums, observed, expected, ratio, weight, rows, expected / uncertainty)

    def learn(self, time: float, sums: Sums, tail_weight: float, *, sightings: float = 0) -> None:
        """Add a healthy bucket."""
        length = self.block_seconds
        begins_block = self.block_time is None or time // length != self.block_time // length
        if begins_block:
            self._make_room()
            self.blocks.append({})
        self.block_time = time
        self.blocks[-1] = _added(self.blocks[-1], sums)
        self.recent = [*self.recent[1 - BLOCKS :], sums]
        if begins_block or sightings < 3 * LEAST_SIGHTINGS:
            self._fit(tail_weight)

    def learn_while_slow(self, sums: Sums, ratio: float) -> None:
        """Take shapes that first appear during a slowdown to be as slowed as the rest. Known shapes stay frozen."""
        new = {
            shape: (seen, count, total_us / ratio, tail_us / ratio)
            for shape, (seen, count, total_us, tail_us) in sums.items()
            if shape not in self.usual
        }
        self.blocks[-1] = block = _added(self.blocks[-1], new)
        for shape in new:
            seen, count, total_us, tail_us = block[shape]
            if seen >= LEAST_SIGHTINGS and total_us and tail_us:
                self.usual[shape] = (seen, total_us / count, tail_us / count)

    def _make_room(self) -> None:
        if len(self.blocks) < BLOCKS:
            return
        if self.block_seconds < LONGEST_BLOCK_SECONDS:
            self.block_seconds *= 2
            self.blocks = [_added(*self.blocks[index : index + 2]) for index in range(0, BLOCKS, 2)]
        else:
            del self.blocks[0]

    def _fit(self, tail_weight: float) -> None:
        shapes = sorted({shape for block in self.blocks for shape in block})
        sums = np.array([[block.get(shape, (0, 0, 0, 0)) for shape in shapes] for block in self.blocks], np.float64)
        ratios = _block_ratios(sums)
        first = _end_of_warm_up(ratios) if self.block_seconds <= WARM_UP_BLOCK_SECONDS else 0
        if first:
            del self.blocks[:first]
            self.recent = self.recent[-int(sums[first:, :, 0].max(axis=1).sum()) :]
            sums, ratios = sums[first:], ratios[first:]
        seen, count, total_us, tail_us = sums[_inliers(ratios)].sum(axis=0).T
        known = np.flatnonzero((seen >= LEAST_SIGHTINGS) & (total_us > 0) & (tail_us > 0))
        known = known[np.argsort(-total_us[known], kind="stable")[:MOST_SHAPES]]
        self.usual = {
            shapes[i]: (float(seen[i]), float(total_us[i] / count[i]), float(tail_us[i] / count[i])) for i in known
        }
        self._fit_noise(tail_weight)

    def _fit_noise(self, tail_weight: float) -> None:
        readings = [reading for sums in self.recent if (reading := self.read(0, sums, tail_weight))]
        if len(readings) < LEAST_SIGHTINGS // 2:
            return
        expected, ratios = np.array([(reading.expected_us, reading.ratio) for reading in readings]).T
        self.usual_bucket_us = float(expected.mean())
        residuals = (ratios - np.median(ratios)) * np.sqrt(expected / self.usual_bucket_us)
        limit = _usual_distance(np.abs(residuals)) + LEAST_NOISE
        clipped = np.clip(residuals, -limit, limit)
        # Neighbouring buckets move together, or make up for each other. Runs of three show which.
        variance = (clipped.var() + np.convolve(clipped, np.ones(3), "valid").var() / 3) / 2
        # A spread measured on a few buckets is too often too small.
        self.noise = max(LEAST_NOISE, float(np.sqrt(variance)) * (1 + 3 / len(readings)))


def _added(first: Sums, second: Sums) -> Sums:
    total = dict(first)
    for shape, more in second.items():
        old = total.get(shape)
        total[shape] = (old[0] + more[0], old[1] + more[1], old[2] + more[2], old[3] + more[3]) if old else more
    return total


def _block_ratios(sums: Floats) -> Floats:
    """Each block's time over what its mix of shapes takes on average."""
    counts, totals = sums[:, :, 1], sums[:, :, 2]
    expected = counts @ (totals.sum(axis=0) / counts.sum(axis=0))
    return np.asarray((totals.sum(axis=1) + 1) / (expected + 1))


def _end_of_warm_up(ratios: Floats) -> int:
    """How many leading blocks to drop: the cut that leaves the best-known mean, if what it drops is far slower."""
    cuts = len(ratios) - LEAST_SIGHTINGS + 1
    if cuts < 2:
        return 0
    left = np.arange(len(ratios), 0, -1)
    mean = np.cumsum(ratios[::-1])[::-1] / left
    variance = np.cumsum(ratios[::-1] ** 2)[::-1] / left - mean**2
    cut = int(np.argmin((variance / left)[:cuts]))
    return cut if cut and np.median(ratios[:cut]) > WARM_UP_RATIO * mean[cut] else 0


def _inliers(ratios: Floats) -> NDArray[np.bool_]:
    middle = np.median(ratios)
    distance = np.abs(ratios - middle)
    return np.asarray(distance <= max(OUTLIER_SHARE * middle, _usual_distance(distance)))


def _usual_distance(distances: Floats) -> float:
    """The furthest that is no outlier. What happens often is part of the job, however far out it lies."""
    ordered = np.sort(distances)
    frequent = ordered[int(len(ordered) * (1 - MOST_OUTLIERS_SHARE) - 1e-9)]
    return float(max(OUTLIER_SIGMAS * MAD_TO_SIGMA * ordered[len(ordered) // 2], frequent))
