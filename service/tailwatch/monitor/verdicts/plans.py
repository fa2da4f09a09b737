"""What a change's verdict is to be drawn from, worked out without reading any samples."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import cached_property

import polars as pl
from pydantic import BaseModel

from tailwatch.monitor.verdicts import summaries
from tailwatch.monitor.verdicts.evidence import Evidence, Runs
from tailwatch_pipelines.fabric.scopes import unmatched_text
from tailwatch_pipelines.history import INSTANT, Span, hull
from tailwatch_pipelines.regressions import failures, windows
from tailwatch_pipelines.regressions.changes import switch_times
from tailwatch_pipelines.regressions.fleet import Exposure, Fleet
from tailwatch_pipelines.regressions.handover import Handover, handover
from tailwatch_pipelines.regressions.results import Change
from tailwatch_pipelines.regressions.windows import INCIDENT_SLACK, NO_FAULT, Selection, Sides
from tailwatch_pipelines.seen import Seen
from tailwatch_pipelines.wording import moment

REGRESSIONS, WATCHES = "regressions", "verdict_watches"
# A shift lists the nearest few changes within this time.
NEARBY, MAX_NEARBY = timedelta(hours=24), 5
# Only the nearest this many other changes are allowed for, which bounds the work when hundreds are recorded at once.
MAX_OTHERS = 100


class Watch(BaseModel):
    """A change or a suspected shift, followed until its verdict is final.

    From `start` to `end` is the data time on which the verdict depends. It has no end until the verdict is final.
    """

    id: str
    start: datetime
    end: datetime | None = None
    change: Change
    announced: bool = True
    # A hash of all that went into the stored verdict, other than the samples themselves.
    basis: str = ""


@dataclass
class Plan:
    change: Change
    announced: bool
    evidence: Evidence

    @cached_property
    def explained_by_a_fault(self) -> bool:
        """A shift at a fault's start or end, in any job: a fault also speeds up the jobs that it does not slow."""
        shift = Span(self.change.time, self.change.last_switch_over).widened(INCIDENT_SLACK, INCIDENT_SLACK + INSTANT)
        faults = [] if self.announced else [one for one in self.evidence.incidents(shift) if one.cause not in NO_FAULT]
        return any(time and shift.start <= time < shift.end for one in faults for time in (one.start, one.end))

    @cached_property
    def fleet(self) -> Fleet:
        return self.evidence.fleet(
            Span(self._reach(self._undone or self.change).start, self._reach(self.change).end), self.change.time
        )

    @cached_property
    def selection(self) -> Selection:
        before, after, *_ = self._sides
        if not after or not (before := before or hull(self.handover.earlier_runs.values())):
            return Selection()
        selection = self._around(before, after, self.handover.earlier_runs)
        selection.windows = [window for window in selection.windows if window.cohort not in self.handover.interludes]
        return self._cleared(selection)

    @cached_property
    def original(self) -> Selection | None:
        """For a rollback: the same later side, against the time before the change that it undoes."""
        after = self._sides.after
        if not self._undone_sides or not after:
            return None
        if not (before := self._undone_sides.before):
            return Selection()
        selection = self._around(after, after)
        later = [window for window in selection.windows if window.side == "after"]
        selection.windows = later + [
            windows.Window(number, job, windows.role_of(number, self._exposures), "before", before.start, before.end)
            for number, (job, _) in self.fleet.cohorts.items()
        ]
        return self._cleared(selection)

    @cached_property
    def runs(self) -> Runs:
        """Benchmark runs in scope, from the previous change of those hosts to the next."""
        change, runs = self.change, self.evidence.runs(self.depends_on)
        if runs.is_empty() or not self.announced:
            return runs.clear(), runs.clear()
        names, bench = self.fleet.with_runs(runs, self.evidence.run_hosts(runs))
        starts = dict(runs.group_by("run").agg(pl.col("time").min()).iter_rows())
        sides = Span(self.depends_on.start, change.time), Span(change.time, self.depends_on.end)
        # A benchmark warms itself up.
        thresholds = self.evidence.thresholds.model_copy(update={"warmup_seconds": 0})
        exposures = bench.exposures(switch_times(change))
        chosen = windows.around_change(change, bench, exposures, sides, self._others, thresholds).windows
        inside = [w for w in chosen if w.role == "changed" and w.start <= starts[names[w.cohort]] < w.end]
        before, after = ([names[w.cohort] for w in inside if w.side == side] for side in ("before", "after"))
        return runs.filter(pl.col("run").is_in(before)), runs.filter(pl.col("run").is_in(after))

    @cached_property
    def failed(self) -> Seen | None:
        """The jobs in scope, where some failed between the change and the next one, and not as they always did."""
        if not self.announced:
            return None
        change, evidence, first = self.change, self.evidence, self._undone or self.change
        # A rollback is held against the time before the change that it undoes.
        before, after = Span(self._reach(first).start, first.time), Span(change.time, self.depends_on.end)
        if not (work := evidence.work(Span(before.start, after.end), self.fleet, change.time)):
            return None
        fleet = self.fleet.with_cohorts(one.cohort for one in work)
        exposures = fleet.exposures(switch_times(change))
        thresholds = evidence.thresholds.model_copy(update={"warmup_seconds": 0})
        chosen = windows.around_change(change, fleet, exposures, (before, after), self._others, thresholds)
        jobs = failures.survivors(
            [(work[number], before) for number in exposures],
            [(work[w.cohort], Span(exposures[w.cohort].first, w.end)) for w in chosen.changed("after")],
        )
        return None if jobs.whole else jobs

    @cached_property
    def silent(self) -> Seen | None:
        """The jobs in scope, where some are still placed but stopped sending, while others went on."""
        if not self.announced or not (before := self._sides.before) or not (after := self._sides.after):
            return None
        store, since = self.evidence.store, Span(before.start, self._reach(self.change).end)
        ran, own = summaries.cohort_spans(store, since), defaultdict(list)
        for number in ran.keys() & self._exposures.keys():
            own[self.fleet.cohorts[number].job].append(number)
        placed, quiet = self.evidence.still_placed(Span(before.start, after.end)), {}
        for job in sorted(placed.keys() & own.keys()):
            last, switched = max(ran[n].end for n in own[job]), min(self._exposures[n].first for n in own[job])
            is_behind = placed[job] < last < after.end
            if is_behind and failures.fell_silent(summaries.busy_minutes(store, since, own[job]), switched, after.end):
                quiet[job] = f"has sent nothing since {moment(last)}"
        return Seen.among("placed jobs", own, quiet) if quiet else None

    @cached_property
    def notes(self) -> list[str]:
        is_typed = self.announced and self.change.source == "recorded"
        unknown = self.evidence.known_names(self.change.time).unmatched(self.change.scope) if is_typed else []
        return [" ".join([unmatched_text(unknown), *self._data_notes()])] if unknown else self._data_notes()

    def _data_notes(self) -> list[str]:
        before, after, globs = self._sides.before, self._sides.after, switch_times(self.change)
        before = before or hull(self.handover.earlier_runs.values())
        if all(side.height for side in self.runs):
            return []
        if not before and not after:
            return [f"No job in the scope {self.change.scope[:200]} has sent collectives or timings around the change."]
        if not before or not after:
            return [f"There is no data from {'after' if before else 'before'} the change."]
        if "*" not in globs and self.fleet.uncabled(name for glob in globs for name in self.fleet.names.named(glob)):
            return ["The cabling of a switch in the scope is unknown, so every job is taken to cross it."]
        return []

    @cached_property
    def nearby(self) -> list[Change]:
        others = [] if self.announced else self._others
        return [other for other in others if abs(other.time - self.change.time) <= NEARBY][:MAX_NEARBY]

    @cached_property
    def depends_on(self) -> Span:
        """The data time that bears on the verdict. A side that lacks minutes would use any within `reach_hours`."""
        first, sides = self._undone_sides or self._sides, self._sides
        start = self._reach(self._undone or self.change).start
        if first.before and first.before_is_full:
            start = min(span.start for span in (first.before, *self.handover.earlier_runs.values()))
        is_over = sides.after_is_full and not self.handover.awaited
        return Span(start, sides.after.end if sides.after and is_over else self._reach(self.change).end)

    def _reach(self, change: Change) -> Span:
        hours = timedelta(hours=self.evidence.thresholds.reach_hours)
        return Span(change.time, change.last_switch_over).widened(hours, hours)

    @cached_property
    def _undone(self) -> Change | None:
        undone = self.change.rollback_of
        watch = self.evidence.store.results.get(WATCHES, Watch, undone) if undone else None
        return watch.change if watch else None

    @cached_property
    def _exposures(self) -> dict[int, Exposure]:
        return self.fleet.exposures(switch_times(self.change))

    @cached_property
    def handover(self) -> Handover:
        if not self.announced:
            return Handover()
        reach, evidence = self._reach(self.change), self.evidence
        ran = summaries.cohort_spans(evidence.store, reach)
        jobs = {number: self.fleet.cohorts[number].job for number in ran.keys() & self.fleet.cohorts.keys()}
        known = evidence.workloads(set(jobs.values()), reach)
        return handover(self.change, jobs, ran, self._exposures.keys(), known, evidence.thresholds)

    @cached_property
    def _sides(self) -> Sides:
        return self._sides_of(self.change, self.change.last_switch_over, self.handover.interludes)

    @cached_property
    def _undone_sides(self) -> Sides | None:
        return self._sides_of(self._undone, self._undone.time) if self._undone else None

    def _sides_of(self, change: Change, last: datetime, without: Collection[int] = ()) -> Sides:
        minutes = summaries.busy_minutes(self.evidence.store, self._reach(change), self._exposures.keys() - without)
        return windows.sides_of(minutes, change.time, last, self.evidence.thresholds.window_minutes)

    @cached_property
    def _others(self) -> list[Change]:
        """The other announced changes that can matter, nearest first."""
        near = self.depends_on if self.announced else self.depends_on.widened(NEARBY, NEARBY)
        others = [
            watch.change
            for watch in self.evidence.store.results.overlapping(WATCHES, Watch, near)
            if watch.announced and watch.id != self.change.id
            if watch.change.time < near.end and watch.change.last_switch_over >= near.start
        ]
        return sorted(others, key=lambda other: (abs(other.time - self.change.time), other.id))[:MAX_OTHERS]

    def _around(self, before: Span, after: Span, earlier_runs: Mapping[int, Span] | None = None) -> Selection:
        return windows.around_change(
            self.change, self.fleet, self._exposures, (before, after), self._others, self.evidence.thresholds,
            announced=self.announced, earlier_runs=earlier_runs,
        )  # fmt: skip

    def _cleared(self, selection: Selection) -> Selection:
        """Without the windows in which their cohort did not run, and without the time of faults."""
        if not (whole := selection.hull()):
            return selection
        ran = summaries.cohort_spans(self.evidence.store, whole)
        selection.windows = [w for w in selection.windows if w.span.within(ran.get(w.cohort))]
        incidents = self.evidence.incidents(whole)
        windows.without_faults(selection, incidents, self.change if self.announced else None, self.evidence.thresholds)
        if self.announced:
            # A job that has stopped sends nothing, so its incident may begin after the last window.
            later = self.evidence.incidents(Span(self.change.time, self._awaited_until))
            windows.note_ongoing(selection, later, self.change, self.evidence.thresholds)
        return selection

    @property
    def _awaited_until(self) -> datetime:
        window = timedelta(minutes=self.evidence.thresholds.window_minutes)
        after = self._sides.after
        return min(self.depends_on.end, (after.end if after else self.change.last_switch_over) + window)
