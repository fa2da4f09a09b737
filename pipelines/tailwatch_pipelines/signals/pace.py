"""A job's pace: how long its steps took, from its step log or from the rhythm of its collectives.

Times are seconds since the epoch, in arrays, since a job is followed at every turn of the monitor.
"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np
import polars as pl

from tailwatch_pipelines.signals.jobs import BUCKET_SECONDS, STEP
from tailwatch_pipelines.signals.pauses import is_pause
from tailwatch_pipelines.signals.samples import Flags, Integers, Reals, changes

# After this long without a sign of life, a job may have been restarted with other settings.
RESTART_SECONDS = 600
# A step's calls repeat. A rhythm of up to this many calls of one kind is recognised, if it is this steady.
MOST_CALLS_A_STEP, UNSTEADY = 16, 0.15
LEAST_CELLS = 6
# A job has a new mix when kinds of call that it had not made before take this share of its time in collectives.
NEW_MIX_SHARE = 0.1


@dataclass(frozen=True)
class Pace:
    """Cells in order of time, each of one or more whole steps. Planned pauses and outages leave holes."""

    measure: Literal["steps", "collectives", "requests"]
    start: Reals
    end: Reals
    # The mean duration of a step, call or request, in seconds.
    duration: Reals
    # The seconds of the cell that went on such durations. For collectives, those of the average rank.
    busy: Reals
    # Cells compare only within a run. A restart, another batch size or a new mix of collectives begins one.
    run: Integers
    # What is watched for a rise: the duration, and for requests also their tail.
    watched: Reals
    # The seconds that were taken out of a lone spike.
    levelled: Reals = field(default_factory=lambda: np.zeros(0))

    def __post_init__(self) -> None:
        if not len(self.levelled):
            object.__setattr__(self, "levelled", np.zeros(len(self.start)))

    def __len__(self) -> int:
        return len(self.start)

    def __getitem__(self, cells: slice | Flags | Integers) -> "Pace":
        return replace(self, **{name: value[cells] for name, value in vars(self).items() if name != "measure"})


class Activity:
    """One job's rows of ACTIVITY_SCHEMA, as arrays."""

    def __init__(self, columns: dict[str, Reals]) -> None:
        self._columns = columns

    def __getitem__(self, name: str) -> Reals:
        return self._columns[name]

    def __len__(self) -> int:
        return len(self["time"])

    def where(self, rows: Flags | Integers | slice) -> "Activity":
        return Activity({name: values[rows] for name, values in self._columns.items()})


def by_job(activity: pl.DataFrame, pause_names: Collection[str]) -> dict[str, Activity]:
    times = ("time", "first_entered", "last_finished", "finished")
    numbers = activity.sort("job", "time", "name", "size", "nranks").select(
        "job",
        *(pl.col(name).to_physical() / 1e6 for name in times),
        pl.col("calls", "ranks_seen", "seq", "work").cast(pl.Float64),
        witness=pl.col("witness") % 2**40,
        total=pl.col("total_us") / 1e6,
        p99=pl.col("p99_us") / 1e6,
        comm=pl.col("comm").hash() % 2**40,
        name=pl.col("name").hash() % 2**40,
        shape=pl.struct("name", "size", "nranks").hash() % 2**40,
        is_collective=pl.col("size").is_not_null(),
        is_step=pl.col("name").str.to_lowercase() == STEP,
        is_pause=is_pause(names=pause_names),
    )
    whole = Activity({column.name: column.to_numpy() for column in numbers.drop("job").iter_columns()})
    counts, jobs = numbers["job"].rle().struct.unnest().iter_columns()
    ends = np.cumsum(counts.to_numpy())
    return {job: whole.where(slice(end - count, end)) for job, count, end in zip(jobs, counts, ends, strict=True)}


def paces_of(activity: Activity, tail_weight: float) -> list[Pace]:
    """The best first. Steps are what a job loses. Its time in collectives stands in where no log gives them, as it
    shows a small loss sooner. Other timings, such as requests, count where there is nothing else."""
    pauses = activity.where(activity["is_pause"] > 0)
    calls, steps = activity.where(activity["is_collective"] > 0), activity.where(activity["is_step"] > 0)
    logged, rhythm = _logged_steps(steps, pauses), _rhythm(calls)
    if len(logged) >= LEAST_CELLS and (rhythm is None or 2 * len(logged) > len(rhythm)):
        return [_with_mixes(logged, calls) if len(calls) else logged]
    if len(calls):
        cells = _without(_with_mixes(rhythm or _even_cells(calls), calls), pauses)
        return [*([cells] if rhythm else []), *([] if len(logged) >= LEAST_CELLS else [_in_collectives(cells, calls)])]
    others = activity.where((activity["is_pause"] == 0) & (activity["is_step"] == 0))
    if len(logged) or not len(others):
        return [logged]
    names, index = np.unique(others["name"], return_inverse=True)
    commonest = others.where(others["name"] == names[np.bincount(index, others["calls"]).argmax()])
    return [_without(_requests(commonest, tail_weight), pauses)]


def _logged_steps(rows: Activity, pauses: Activity) -> Pace:
    """A row may be the mean of the steps since the row before it, or a sample of them. It stands for them all."""
    rows = rows.where(rows["total"] > 0)
    duration, end = rows["total"] / rows["calls"], np.maximum.accumulate(rows["finished"])
    seen = rows["calls"] / rows["ranks_seen"]
    gap, advance = np.diff(end, prepend=end[:1]), np.diff(rows["seq"], prepend=np.nan)
    # Without step numbers, the usual gap between rows says how many steps lie in it.
    unnumbered = np.round(np.median(gap / duration / seen)) * seen if len(rows) else seen
    steps = np.where(advance > 0, advance, np.where(np.isnan(rows["seq"]), np.maximum(unnumbered, seen), seen))
    busy = np.where(gap > 0, np.minimum(steps * duration, np.maximum(gap, seen * duration)), seen * duration)
    work = np.nan_to_num(rows["work"])
    restarted = (advance < 0) | (gap - busy > RESTART_SECONDS) | changes(work)
    start = np.maximum(end - busy, np.where(gap > 0, end - gap, -np.inf))
    pace = Pace("steps", start, end, duration, busy, np.cumsum(restarted), duration)
    # Some logs stop the clock for a pause, and others count it in the next step.
    counted = _paused_seconds(np.minimum(end - gap, start), end, pauses) - np.maximum(gap - busy, 0)
    return pace[(counted < 0.02 * busy) & ((gap > 0) | (np.arange(len(gap)) == 0))]


def _rhythm(calls: Activity) -> Pace | None:
    """Steps from the call that repeats most steadily on one rank. Its number tells of the records that were lost."""
    calls = calls.where(~np.isnan(calls["seq"]))
    beats = [beat for rows in _streams(calls) if (beat := _beat(rows))]
    # A call that comes every few steps is steadier than one in each, but says less.
    beats.sort(key=lambda beat: -len(beat[1]) * (1 - beat[0] / UNSTEADY / 2))
    kept: list[Pace] = []
    for _, cells in beats:
        for other in kept:
            cells = cells[(cells.end <= other.start[0] + 1e-3) | (cells.start >= other.end[-1] - 1e-3)]
        if len(cells) >= LEAST_CELLS or (len(cells) and not kept):
            kept.append(cells)
    if not kept:
        return None
    arrays = {name: np.concatenate([vars(one)[name] for one in kept]) for name in vars(kept[0]) if name != "measure"}
    whole = Pace("steps", **arrays)[np.argsort(arrays["end"])]
    return replace(whole, run=np.cumsum(changes(whole.run)))


def _streams(calls: Activity) -> Iterator[Activity]:
    """The calls of one operation and communicator on one rank."""
    stream = calls["witness"] + calls["name"]
    order = np.lexsort((calls["finished"], stream))
    for rows in np.split(order, np.flatnonzero(changes(stream[order]))[1:]):
        if len(rows) > LEAST_CELLS:
            yield calls.where(rows)


def _beat(rows: Activity) -> tuple[float, Pace] | None:
    """How unsteady the steps are, and their cells, for the fewest calls a step that give steady ones."""
    for calls_a_step in range(1, MOST_CALLS_A_STEP + 1):
        phase = (rows["seq"] % calls_a_step).astype(np.int64)
        marked = phase == np.bincount(phase).argmax()
        seq, time = rows["seq"][marked], rows["finished"][marked]
        # A call's sizes may fall in several rows of one bucket.
        last = np.append(changes(rows["time"][marked])[1:], True)
        seq, time = seq[last], time[last]
        steps, busy = np.diff(seq) / calls_a_step, np.diff(time)
        restarted = (steps < 0) | (busy > RESTART_SECONDS)
        valid = (steps > 0) & (busy > 0) & ~restarted
        if valid.sum() < LEAST_CELLS:
            return None
        duration = busy[valid] / steps[valid]
        if (unsteady := float(np.median(np.abs(np.diff(np.log(duration)))))) < UNSTEADY:
            run = (rows["witness"][0] + rows["name"][0] + np.cumsum(restarted)[valid]).astype(np.int64)
            return unsteady, Pace("steps", time[:-1][valid], time[1:][valid], duration, busy[valid], run, duration)
    return None


def _even_cells(calls: Activity) -> Pace:
    """For collectives with no rhythm: cells wide enough to hold a few bursts of them."""
    times = np.unique(calls["time"])
    width = BUCKET_SECONDS * max(round(np.percentile(np.diff(times, prepend=times[0]), 90) / BUCKET_SECONDS), 1)
    start = np.unique(times // width * width)
    end = np.minimum(start + width, max(calls["last_finished"].max(), start[-1] + 1e-3))
    run = np.cumsum(np.diff(start, prepend=start[0]) > RESTART_SECONDS, dtype=np.int64)
    return Pace("steps", start, end, end - start, end - start, run, end - start)


def _by_shape(cells: Pace, calls: Activity, column: str) -> Reals:
    """The column's sums for each cell (rows) and kind of call (columns)."""
    middle = (calls["first_entered"] + np.minimum(calls["last_finished"], calls["time"] + BUCKET_SECONDS)) / 2
    cell = np.minimum(np.searchsorted(cells.end, middle), len(cells) - 1)
    inside = (cells.start[cell] <= middle) & (middle <= cells.end[cell])
    shapes, shape = np.unique(calls["shape"], return_inverse=True)
    sums = np.bincount(cell * len(shapes) + shape, calls[column] * inside, len(cells) * len(shapes))
    return sums.reshape(len(cells), len(shapes)).astype(np.float64)


def _with_mixes(cells: Pace, calls: Activity) -> Pace:
    """Begin a run wherever the job takes up a new mix of collectives."""
    total = _by_shape(cells, calls, "total")
    first, new_mix = (total > 0).argmax(axis=0), np.zeros(len(cells), np.bool_)
    for cell in np.unique(first[first > first.min() + LEAST_CELLS]):
        after = total[cell : cell + 2 * LEAST_CELLS].sum(axis=0)
        new_mix[cell] = after[first >= cell].sum() > NEW_MIX_SHARE * after.sum()
    return replace(cells, run=np.cumsum(changes(cells.run) | new_mix))


def _in_collectives(cells: Pace, calls: Activity) -> Pace:
    """The mean call, with each kind weighted as it is in the whole run, so that lost records change nothing."""
    if not len(cells):
        return cells
    total, count = _by_shape(cells, calls, "total"), _by_shape(cells, calls, "calls")
    rows = np.arange(len(cells))
    latest = np.maximum.accumulate(np.where(count > 0, rows[:, None], 0), axis=0)
    means = np.take_along_axis(total / np.maximum(count, 1), latest, axis=0)
    so_far = np.cumsum(count, axis=0)
    begun = np.maximum.accumulate(np.where(changes(cells.run), rows, 0))
    weights = so_far - (so_far - count)[begun]
    duration = (weights * means).sum(axis=1) / np.maximum(weights.sum(axis=1), 1)
    busy = np.minimum(total.sum(axis=1) / calls["ranks_seen"].max(), cells.end - cells.start)
    return Pace("collectives", cells.start, cells.end, duration, busy, cells.run, duration)[busy > 0]


def _requests(rows: Activity, tail_weight: float) -> Pace:
    rows = rows.where(rows["total"] > 0)
    start, mean = rows["time"], rows["total"] / rows["calls"]
    tail = rows["p99"] / mean
    usual_tail = np.median(tail[: 4 * LEAST_CELLS]) if len(rows) else 1
    end = np.minimum(np.maximum(start + BUCKET_SECONDS, rows["last_finished"]), np.append(start[1:], np.inf))
    run = np.cumsum(np.diff(start, prepend=start[:1]) > RESTART_SECONDS + mean, dtype=np.int64)
    return Pace("requests", start, end, mean, end - start, run, mean * (tail / usual_tail) ** tail_weight)


def _without(cells: Pace, pauses: Activity) -> Pace:
    return cells[_paused_seconds(cells.start, cells.end, pauses) < 0.02 * (cells.end - cells.start)]


def _paused_seconds(start: Reals, end: Reals, pauses: Activity) -> Reals:
    if not len(pauses):
        return np.zeros(len(start))
    ends = np.maximum.accumulate(pauses["last_finished"])
    starts = np.minimum(np.maximum(pauses["first_entered"], np.append(-np.inf, ends[:-1])), ends)
    knots, paused = np.column_stack([starts, ends]).ravel(), np.cumsum(ends - starts)
    so_far = np.column_stack([paused - (ends - starts), paused]).ravel()
    return np.asarray(np.interp(end, knots, so_far) - np.interp(start, knots, so_far))
