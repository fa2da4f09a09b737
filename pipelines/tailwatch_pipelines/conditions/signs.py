"""Signs: the few minutes of a port or GPU that can begin, prolong or end an event. Each device is treated by itself."""

from collections.abc import Iterator, Mapping
from math import inf
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from tailwatch_pipelines.conditions.rules import Fall, Level, Readings, Rule, Surge, median_over
from tailwatch_pipelines.records import INTEGER, REAL, TEXT, TIME
from tailwatch_pipelines.signals.arrays import NEVER, as_times, frame_of, hashes_of, places_in
from tailwatch_pipelines.signals.ports import priority_of
from tailwatch_pipelines.signals.samples import MINUTE_US, Flags, Integers, Reals, changes

SUBJECT = ("device", "port", "queue", "gpu")
SIGN_SCHEMA = {
    "time": TIME,
    **dict.fromkeys(("device", "port", "queue"), TEXT),
    "gpu": INTEGER,
    "kind": TEXT,
    # The minute's mean, and its worst single reading. For a fall: its last reading, and its lowest.
    "value": REAL,
    "worst": REAL,
    # The siblings' median, or infinity for a minute that counts as the past of a surge but cannot begin one.
    # For a fall: the level that the gauge should have.
    "usual": REAL,
    # When the condition first and last showed. For a fall, `last` is when the gauge last rose.
    "first": TIME,
    "last": TIME,
}
NO_SIGNS = pl.DataFrame(schema=SIGN_SCHEMA)
# The kind of a row that says only that its subject was heard again after a gap, or for the first time.
APPEARED = "appeared"
# A minute with less of it observed cannot show that a condition is over.
WHOLE_MINUTE_SECONDS = 45
# Unless the condition has not shown for longer than this, which outlasts the gap between bursts in every minute.
QUIET_US = 60_000_000
# A few readings of a queue or of marks are too much a matter of chance to begin a surge.
SURGE_SECONDS = 30
# A level is remembered, and an event goes on, down to this share of the floor.
HOLD_SHARE = 0.5
# A surge is remembered, and its event goes on, down to this many times what is usual.
HOLD_RATIO = 1.5
BLANK = {"value": np.nan, "worst": np.nan, "usual": np.nan, "first": NEVER, "last": NEVER}

# A kind, the places of its signs among the minutes, and some of their columns.
Found = tuple[str, Integers, dict[str, NDArray[Any]]]


def find_signs(minutes: Readings, rules: Mapping[str, Rule], start_us: int, earlier: pl.DataFrame) -> pl.DataFrame:
    """Those from the minute at `start_us` on. `earlier` holds the signs of the minute before it."""
    search = _Search(minutes, start_us, earlier)
    found: list[Found] = [(APPEARED, np.flatnonzero(search.wanted & search.whole & ~search.after_whole), {})]
    for rule in rules.values():
        found += search.falls(rule) if isinstance(rule, Fall) else search.levels(rule)
    if not (found := [one for one in found if len(one[1])]):
        return NO_SIGNS
    places = np.concatenate([at for _, at, _ in found])
    columns = {
        name: np.concatenate([own.get(name, np.full(len(at), blank)) for _, at, own in found])
        for name, blank in BLANK.items()
    }
    columns |= {"time": minutes.view.time_us[places]}
    parts = frame_of(
        {name: as_times(values) if SIGN_SCHEMA[name] == TIME else values for name, values in columns.items()}
    ).to_dict()
    parts |= minutes.view.names[minutes.view.series[places]].to_dict()
    parts["kind"] = pl.Series("kind", [name for name, at, _ in found for _ in range(len(at))])
    signs = pl.DataFrame([parts[name] if name in parts else NO_SIGNS[name].clear(len(places)) for name in SIGN_SCHEMA])
    return _without_echoes(signs, rules) if signs["queue"].count() else signs


class _Search:
    """Arrays have an element for each series and minute. A rule that stays under its floor costs one measurement."""

    def __init__(self, minutes: Readings, start_us: int, earlier: pl.DataFrame) -> None:
        self.minutes, self.samples, view = minutes, minutes.samples, minutes.view
        self.by_sample = Readings(self.samples, self.samples, minutes.subjects, minutes.xmit_wait_tick_seconds)
        self.wanted, self.opening = view.time_us >= start_us, view.time_us == start_us
        self.seconds = self.samples.minute_seconds
        self.until = np.maximum.reduceat(self.samples.time_us, self.samples.minute_starts)
        self.whole: Flags = self.seconds >= WHOLE_MINUTE_SECONDS
        self.follows = ~changes(view.series) & (np.diff(view.time_us, prepend=0) == MINUTE_US)
        self.after_whole = self.follows & np.roll(self.whole, 1)
        # By kind: the series that were raised in the minute before, and when they last showed it.
        self.earlier: dict[str, tuple[Integers, Integers]] = {}
        if earlier.height:
            series = places_in(hashes_of(view.names, view.names.columns), hashes_of(earlier, view.names.columns))
            kinds, last = earlier["kind"].to_numpy(), earlier["last"].to_numpy().view(np.int64)
            raised = (series >= 0) & (earlier["value"].to_numpy() > 0)
            self.earlier = {
                kind: (series[at], last[at]) for kind in set(kinds[raised]) for at in [raised & (kinds == kind)]
            }

    def levels(self, rule: Level) -> Iterator[Found]:
        values = rule.measure(self.minutes)
        raised = self.wanted & (values >= HOLD_SHARE * rule.floor)
        usual = self.minutes.unknown()
        if rule.excused and raised.any():
            raised &= ~rule.excused(self.minutes)
        if isinstance(rule, Surge) and raised.any():
            # The lower median leaves a port out of its own comparison, even where it has only one sibling.
            usual = median_over(values, self.minutes.siblings, least=2, lower=True)
            raised &= ~(values <= HOLD_RATIO * usual) & (self.whole | self.after_whole)
            matters = rule.matters(self.minutes, values) if rule.matters else True
            usual = np.where(matters & (self.seconds >= SURGE_SECONDS), usual, inf)
        at = np.flatnonzero(raised)
        if not len(at) and rule.name not in self.earlier:
            return
        last = np.full(len(values), NEVER)
        if len(at):
            worst, first, last[at] = self._extents(rule.measure(self.by_sample), raised)
            worst = np.where(np.isnan(worst), values[at], worst)
            yield (
                rule.name,
                at,
                {"value": values[at], "worst": worst, "usual": usual[at], "first": first, "last": last[at]},
            )
        # A counter that is absent or stuck clears nothing.
        clear = np.flatnonzero(self._recovered(rule.name, last) & ~raised & ~np.isnan(values))
        yield rule.name, clear, {"value": np.zeros(len(clear))}

    def _extents(self, readings: Reals, raised: Flags) -> tuple[Reals, Integers, Integers]:
        """Each raised minute's worst reading, and from when until when its readings were a quarter of that or more."""
        samples = self.samples
        at = np.flatnonzero(raised[samples.minute_of])
        is_start = changes(samples.minute_of[at])
        starts, worst = np.flatnonzero(is_start), np.fmax.reduceat(readings[at], np.flatnonzero(is_start))
        marked = readings[at] >= worst[np.cumsum(is_start) - 1] / 4
        since = samples.time_us[at - (samples.heard_seconds[at] > 0)]
        first = np.minimum.reduceat(np.where(marked, since, -(NEVER + 1)), starts)
        last = np.maximum.reduceat(np.where(marked, samples.time_us[at], NEVER), starts)
        timed = last > NEVER
        return (
            worst,
            np.where(timed, first, self.minutes.view.time_us[raised]),
            np.where(timed, last, self.until[raised]),
        )

    def _recovered(self, name: str, last: Integers) -> Flags:
        """The minutes that follow a raised one, and were heard for long enough to clear it."""
        showed = np.where(self.follows, np.roll(last, 1), NEVER)
        if name in self.earlier:
            by_series = np.full(self.samples.names.height, NEVER)
            np.put(by_series, *self.earlier[name])
            showed = np.where(self.opening, by_series[self.minutes.view.series], showed)
        quiet: Flags = self.after_whole & (self.seconds > 0) & (self.until - QUIET_US > showed)
        return (showed > NEVER) & (self.whole | quiet)

    def falls(self, rule: Fall) -> Iterator[Found]:
        """The minutes in which the gauge moved, was first heard, or lay below what it should be."""
        samples, readings = self.samples, self.minutes.gauge(rule.gauge)
        at = np.flatnonzero(~np.isnan(readings))
        if not len(at):
            return
        now, before, minute, time = (
            readings[at],
            samples.previous(readings)[at],
            samples.minute_of[at],
            samples.time_us[at],
        )
        starts = np.flatnonzero(changes(minute))
        heard, fell, rose = minute[starts], before - now >= rule.floor, now - before >= rule.floor / 2
        value, worst, was = (self.minutes.unknown() for _ in range(3))
        value[heard], worst[heard] = now[np.append(starts[1:], len(at)) - 1], np.minimum.reduceat(now, starts)
        first, last, new = np.full(len(value), NEVER), np.full(len(value), NEVER), np.zeros(len(value), np.bool_)
        first[heard], new[heard] = time[starts], np.isnan(before[starts])
        first[minute[fell]] = self.until[minute[fell]]
        np.minimum.at(first, minute[fell], time[fell])
        np.maximum.at(last, minute[rose], time[rose])
        np.fmax.at(was, minute[fell], before[fell])
        usual = np.fmax(was, rule.expected(self.minutes, value))
        kept = np.flatnonzero(self.wanted & ((usual - worst >= rule.floor / 2) | new | (last > NEVER)))
        columns: dict[str, NDArray[Any]] = {
            "value": value,
            "worst": worst,
            "usual": usual,
            "first": first,
            "last": last,
        }
        yield rule.name, kept, {name: values[kept] for name, values in columns.items()}


def _without_echoes(signs: pl.DataFrame, rules: Mapping[str, Rule]) -> pl.DataFrame:
    """Where a priority shows a condition, the whole port's row shows the same one again."""
    queue, levels = pl.col("queue"), [name for name, rule in rules.items() if isinstance(rule, Level)]
    shows = (pl.col("value") > 0) & pl.col("kind").is_in(levels) & (priority_of(queue) == queue)
    echo = shows.any().over("time", "device", "port", "kind") & queue.is_null()
    return signs.with_columns(value=pl.when(echo).then(0.0).otherwise("value"))
