"""From a job's pace to its loss: the baseline, lone spikes, and the stretches in which it is slow."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from statistics import median

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tailwatch_pipelines.incidents.results import Baseline
from tailwatch_pipelines.incidents.thresholds import METHOD, IncidentThresholds
from tailwatch_pipelines.signals.pace import LEAST_CELLS, RESTART_SECONDS, Pace
from tailwatch_pipelines.signals.samples import Flags, Reals, changes
from tailwatch_pipelines.signals.tracks import mean_around


@dataclass(frozen=True)
class Slowdown:
    """A stretch in which a job is slow, perhaps on and off, with some healthy cells on each side."""

    job: str
    # Lone spikes are levelled.
    cells: Pace
    usual: Reals
    # The cells from the first slow one to the last, and those among them that are slow.
    core: slice
    slow: Flags
    # The cells outside the core that are no part of another slowdown either.
    calm: Flags
    # Of one healthy cell, as a share of its duration.
    noise: float
    baseline: Baseline
    # Its cells reach the job's newest, and no recovery has been seen in them.
    is_latest: bool = False
    ongoing: bool = False

    @property
    def start(self) -> float:
        return float(self.cells.start[self.core.start])

    @property
    def end(self) -> float:
        return float(self.cells.end[self.core.stop - 1])

    @property
    def lost(self) -> Reals:
        """Seconds, by cell. Chance makes some negative, so that sums are fair."""
        return self.cells.busy * (1 - self.usual / self.cells.duration)

    @property
    def loss(self) -> Reals:
        """The share of each cell's time that was lost."""
        cells = self.cells
        return np.minimum(cells.busy / (cells.end - cells.start), 1) * (1 - self.usual / cells.watched)

    def without(self, stalls: Sequence[tuple[float, float]]) -> "Slowdown":
        """A stall has a diagnosis of its own, so the step that it fell in costs nothing more."""
        cells, stalled = self.cells, np.zeros(len(self.cells), np.bool_)
        for start, end in stalls:
            stalled |= np.minimum(cells.end, end) - np.maximum(cells.start, start) > (end - start) / 2
        duration, watched = (np.where(stalled, self.usual, one) for one in (cells.duration, cells.watched))
        return replace(self, cells=replace(cells, duration=duration, watched=watched))

    @property
    def peak_rise(self) -> float:
        """Of the slowest few cells in a row."""
        return float(mean_around((self.cells.watched / self.usual - 1)[self.core], 5).max())


def scale_of(pace: Pace) -> float:
    """Thresholds are for steps. Collectives are a part of a step, and must slow by more."""
    return METHOD.collective_scale if pace.measure == "collectives" else 1


def find_slowdowns(
    job: str, paces: Sequence[Pace], limits: IncidentThresholds, known: Sequence[Baseline], since: float
) -> list[Slowdown]:
    """In order of time. The paces hold nothing before `since`. `known` are the baselines of slowdowns that were
    under way then, or that the job's peers showed at its start."""
    found = list(_slowdowns(job, paces[0], limits, known, since))
    for other in (one for pace in paces[1:] for one in _slowdowns(job, pace, limits, known, since)):
        same = [one for one in found if one.start < other.end and other.start < one.end]
        lost, other_lost = sum(one.lost[one.core].sum() for one in same), other.lost[other.core].sum()
        plain = any(one.loss[one.slow].mean() > limits.least_rise for one in same) and lost > 0.8 * other_lost
        if not plain and other.loss[other.slow].mean() > METHOD.least_loss:
            found = [*(one for one in found if not any(one is it for it in same)), other]
    return sorted(found, key=lambda one: one.start)


def _slowdowns(
    job: str, pace: Pace, limits: IncidentThresholds, known: Sequence[Baseline], since: float
) -> Iterator[Slowdown]:
    edges = [*np.flatnonzero(changes(pace.run)), len(pace)]
    for first, last in pairwise(edges):
        if last - first < LEAST_CELLS:
            continue
        cells, least_rise = _levelled(pace[first:last], limits), limits.least_rise * scale_of(pace)
        usual, noise = _baseline(cells.start, cells.watched, least_rise, None)
        slow = _slow_cells(cells, usual, noise, limits)
        is_cut = first == 0 and cells.start[0] - since < RESTART_SECONDS
        if not is_cut:
            usual, noise, slow = _with_slow_start(cells, usual, noise, slow, limits)
        earliest = -np.inf if is_cut else cells.start[0] - 1
        seed = next(
            (one for one in known if one.measure == pace.measure and earliest < one.began <= cells.end[0]), None
        )
        if seed and not slow[:LEAST_CELLS].any():
            usual, noise = _baseline(cells.start, cells.watched, least_rise, seed.duration)
            slow = _slow_cells(cells, usual, noise, limits)
        for core in stretches(cells, slow, limits.same_incident_seconds):
            began = seed.began if seed and core.start < LEAST_CELLS else float(cells.start[core.start])
            whole = _with_surroundings(job, cells, usual, noise, slow, core, began)
            recovered = cells.end[-1] - whole.end >= limits.recovery_seconds and len(cells) - core.stop >= 2
            is_latest = bool(whole.cells.end[-1] == pace.end[-1])
            yield replace(whole, is_latest=is_latest, ongoing=is_latest and not recovered)


def _levelled(cells: Pace, limits: IncidentThresholds) -> Pace:
    """Level the spikes that stand alone, as an unlabelled checkpoint does. Those that keep coming are a loss."""
    level = np.median(sliding_window_view(np.pad(cells.watched, 2, "reflect"), 5), axis=1)
    # At the newest cell, the reflection would let two spikes pass for a level.
    level[-1] = min(level[-1], np.median(cells.watched[-5:]))
    scatter = np.median(np.abs(sliding_window_view(np.pad(np.diff(cells.watched), (4, 3), "reflect"), 7)), axis=1)
    spikes = np.flatnonzero(
        cells.watched > np.maximum((1 + limits.least_unexplained_rise) * level, level + 3 * scatter)
    )
    size, time = (cells.busy * (1 - level / cells.watched))[spikes], cells.end[spikes]
    company = np.zeros(len(spikes))
    for step in range(1, min(len(spikes), 8)):
        near = time[step:] - time[:-step] < METHOD.recurring_seconds
        company[step:] += near & (3 * size[:-step] > size[step:])
        company[:-step] += near & (3 * size[step:] > size[:-step])
    kept = np.ones(len(cells))
    lone = spikes[company < METHOD.recurring_spikes - 1]
    kept[lone] = (level / cells.watched)[lone]
    duration, busy, watched = (one * kept for one in (cells.duration, cells.busy, cells.watched))
    return replace(cells, duration=duration, busy=busy, watched=watched, levelled=cells.busy - busy)


def _baseline(time: Reals, duration: Reals, least_rise: float, seed: float | None) -> tuple[Reals, Reals]:
    """For each cell, the typical duration of the healthy time before it, and its noise. It follows a drift, drops
    soon after the job speeds up, and stands still while the job is slow."""
    starts = np.flatnonzero(changes(time // METHOD.block_seconds))
    sizes = np.diff(starts, append=len(time))
    levels = np.add.reduceat(duration, starts) / sizes
    # The mean difference between neighbours is 1.13 standard deviations, whatever the level does.
    jumps = np.add.reduceat(np.abs(np.diff(np.log(duration), prepend=np.log(duration[1]))), starts) / sizes / 1.13
    # A sparse log has one block a row, and fewer of them in the same time.
    each = max(float(np.median(np.diff(time[starts[: 2 * LEAST_CELLS]], prepend=time[0]))) / METHOD.block_seconds, 1)
    healthy = deque(
        [seed] * LEAST_CELLS if seed else [], max(round(METHOD.baseline_blocks / each), METHOD.recent_blocks)
    )
    noises: deque[float] = deque(maxlen=METHOD.baseline_blocks)
    usual, noise, found = seed or float(levels[0]), float(np.median(jumps[:LEAST_CELLS] if seed else jumps[0])), []
    for level, jump, size in zip(levels.tolist(), jumps.tolist(), sizes.tolist(), strict=True):
        found.append((usual, noise))
        # One or two blocks say too little to hold a third against them, unless they hold many cells.
        if level < usual * (1 + max(least_rise, 3 * noise / size**0.5)) or len(healthy) * size < LEAST_CELLS:
            healthy.append(level)
            noises.append(jump)
            usual = min(median(healthy), median(list(healthy)[-METHOD.recent_blocks :]))
            noise = sum(sorted(noises)[: len(noises) - len(noises) // 10]) / (len(noises) - len(noises) // 10)
    by_cell = np.repeat(np.array(found), sizes, axis=0)
    return by_cell[:, 0], np.maximum(by_cell[:, 1], METHOD.least_noise)


def _slow_cells(cells: Pace, usual: Reals, noise: Reals, limits: IncidentThresholds) -> Flags:
    """Down to half of `least_rise`, so that a job which a fault only grazes can join another's incident."""
    rise, floor = cells.watched / usual - 1, limits.least_rise * scale_of(cells) / 2
    raised = np.zeros(len(cells), np.bool_)
    for width in (3, 9, 27):
        raised |= mean_around(rise, width) > np.maximum(floor, 3 * noise / width**0.5)
    slow = np.zeros(len(cells), np.bool_)
    for stretch in stretches(cells, raised):
        best = best_stretch(rise[stretch] - floor, stretch.start)
        if (
            (rise[best] > floor).sum() >= 3
            and cells.end[best.stop - 1] - cells.start[best.start] >= limits.sustained_seconds
            and rise[best].sum() > limits.rise_sigmas * np.sqrt(np.square(noise[best]).sum())
        ):
            slow[best] = True
    return slow


def _with_slow_start(
    cells: Pace, usual: Reals, noise: Reals, slow: Flags, limits: IncidentThresholds
) -> tuple[Reals, Reals, Flags]:
    """A job born inside a fault has no healthy past. It shows the fault by speeding up, so it is read backwards."""
    least_rise = limits.least_rise * scale_of(cells)
    early = cells[: int(np.searchsorted(cells.start, cells.start[0] + METHOD.slow_start_seconds))]
    level = mean_around(early.watched, 2 * LEAST_CELLS + 1)
    if len(early) < 2 * LEAST_CELLS or level[:LEAST_CELLS].mean() < (1 + least_rise) * level.min():
        return usual, noise, slow
    # From where it is fastest, since a later slowdown would otherwise set the baseline.
    fast = np.flatnonzero(level < (1 + least_rise) * level.min())
    early = early[: int(fast[-1]) + 1]
    if len(early) < LEAST_CELLS:
        return usual, noise, slow
    later, later_noise = (one[::-1] for one in _baseline(-early.end[::-1], early.watched[::-1], least_rise, None))
    was_slow = _slow_cells(early, later, later_noise, limits)
    for first in stretches(early, was_slow, limits.same_incident_seconds)[:1]:
        if first.start < LEAST_CELLS and (early.watched / later)[first].mean() > 1 + least_rise:
            usual, noise, slow = usual.copy(), noise.copy(), slow.copy()
            upto = slice(first.stop)
            usual[upto], noise[upto], slow[upto] = later[upto], later_noise[upto], was_slow[upto]
    return usual, noise, slow


def _with_surroundings(
    job: str, cells: Pace, usual: Reals, noise: Reals, slow: Flags, core: slice, began: float
) -> Slowdown:
    """Its baseline is drawn anew, from the healthy cells before it to those after it, so that a drift costs nothing."""
    start, end = cells.start[core.start], cells.end[core.stop - 1]
    after_seconds = np.clip((end - start) / 2, METHOD.surroundings_seconds / 5, METHOD.surroundings_seconds / 2)
    first = min(np.searchsorted(cells.start, start - METHOD.surroundings_seconds), core.start - LEAST_CELLS)
    last = max(np.searchsorted(cells.end, end + after_seconds), core.stop + LEAST_CELLS)
    window = slice(max(int(first), 0), min(int(last), len(cells)))
    level, points = float(usual[core.start]), []
    for side in (slice(window.start, core.start), slice(core.stop, window.stop)):
        healthy = cells[side][~slow[side]]
        if len(healthy) >= LEAST_CELLS / 2 and abs(healthy.watched.mean() / level - 1) < METHOD.most_drift:
            points.append((healthy.end.mean(), healthy.watched.mean()))
    drawn = np.interp(cells.end[window], *np.array(points or [(0, level)]).T)
    inside = slice(core.start - window.start, core.stop - window.start)
    own = np.zeros(len(drawn), np.bool_)
    own[inside] = slow[core]
    calm = ~slow[window]
    calm[inside] = False
    baseline = Baseline(measure=cells.measure, began=began, duration=level)
    return Slowdown(job, cells[window], drawn, inside, own, calm, float(noise[core.start]), baseline)


def parts(whole: Slowdown, longest: float) -> Iterator[Slowdown]:
    """Parts are counted from where the slowdown began, so they stay the same while it goes on."""
    cells, core = whole.cells, whole.core
    number = (cells.start[core] - whole.baseline.began).clip(0) // longest
    edges = [*(core.start + np.flatnonzero(changes(number))), core.stop]
    for first, last in pairwise(edges):
        # A large fabric affords short parts only, and no longer surroundings.
        before = min(int(np.searchsorted(cells.start, cells.start[first] - longest / 2)), first - LEAST_CELLS)
        after = max(int(np.searchsorted(cells.end, cells.end[last - 1] + longest / 2)), last + LEAST_CELLS)
        window = slice(max(before, 0), after if last == core.stop else last)
        yield replace(
            whole,
            cells=cells[window],
            usual=whole.usual[window],
            slow=whole.slow[window],
            calm=whole.calm[window],
            core=slice(first - window.start, last - window.start),
            is_latest=whole.is_latest and last == core.stop and window.stop >= len(cells),
            ongoing=whole.ongoing and last == core.stop,
        )


def stretches(cells: Pace, flags: Flags, gap_seconds: float = 0) -> list[slice]:
    """Each run of flagged cells. Runs at most `gap_seconds` apart are one."""
    at = np.flatnonzero(flags)
    apart = (np.diff(at) > 1) & (cells.start[at[1:]] - cells.end[at[:-1]] > gap_seconds)
    return [slice(int(run[0]), int(run[-1]) + 1) for run in np.split(at, np.flatnonzero(apart) + 1) if len(run)]


def best_stretch(values: Reals, offset: int = 0) -> slice:
    """The stretch with the largest sum, and at least one value."""
    sums = np.append(0, np.cumsum(values))
    stop = int((sums[1:] - np.minimum.accumulate(sums[:-1])).argmax()) + 1
    return slice(offset + stop - 1 - int(sums[:stop][::-1].argmin()), offset + stop)
