"""Brings the jobs' diagnoses up to date. Only what new samples can have changed is judged again."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from datetime import datetime, timedelta

import numpy as np

from tailwatch_pipelines.conditions.telemetry import Job, Telemetry, moment, span_of
from tailwatch_pipelines.fabric.cabling import Port
from tailwatch_pipelines.fabric.joined import JoinedHistory
from tailwatch_pipelines.fabric.placement import given_up
from tailwatch_pipelines.history import MINUTE, Span
from tailwatch_pipelines.incidents import hangs, peers
from tailwatch_pipelines.incidents.diagnosis import Context, diagnose
from tailwatch_pipelines.incidents.results import Baseline, Diagnosis, Explanation, Interval
from tailwatch_pipelines.incidents.slowdowns import Slowdown, find_slowdowns, parts, scale_of
from tailwatch_pipelines.incidents.thresholds import METHOD, IncidentThresholds
from tailwatch_pipelines.signals.pace import LEAST_CELLS, RESTART_SECONDS, Activity, Pace, paces_of
from tailwatch_pipelines.signals.samples import changes

# A job's first two minutes, or eight steps, are compared across its ranks.
START_SECONDS, START_CELLS = 120, 8
# A neighbour's traffic sets in up to this long after its first collective, or before its first logged step.
NEWCOMER_SECONDS = 90
USUAL_SAMPLE_SECONDS = 10


def telemetry_of(
    history: JoinedHistory,
    watermark: datetime,
    limits: IncidentThresholds,
    eventful: Callable[[Span], Sequence[Port]] = lambda span: (),
) -> Telemetry:
    return Telemetry(
        history, watermark, limits.events, limits.xmit_wait_tick_seconds, limits.change_lead_seconds, eventful
    )


class Review:
    def __init__(
        self,
        activity: Mapping[str, tuple[float, Activity]],
        stored: Sequence[Diagnosis],
        changed: Sequence[Span],
        telemetry: Telemetry,
        limits: IncidentThresholds,
    ) -> None:
        """`activity` holds each job's rows since some time. `stored` are the diagnoses of then, and all open ones."""
        self._activity, self._changed, self._telemetry, self._limits = activity, changed, telemetry, limits
        self._stored = stored
        self._paces = {job: paces_of(rows, limits.tail_weight) for job, (_, rows) in activity.items()}
        self._context = Context(limits, telemetry, self._has_newcomer)

    def diagnoses(self) -> list[Diagnosis]:
        """In place of the stored ones."""
        kept = [one for one in self._stored if one.job not in self._activity or not self._is_stale(one)]
        stale = [Span(one.start, one.last_seen) for one in self._stored if self._is_stale(one)]
        starts = {job: list(self._slow_starts(job)) for job in self._activity}
        slowdowns = [one for job in self._activity for one in self._slowdowns(job, starts[job])]
        clear = [one for one in slowdowns if one.peak_rise >= self._limits.least_rise * scale_of(one.cells)]
        due = [
            one
            for one in slowdowns
            if _examined(one).overlaps(*self._changed) or span_of(one.start, one.end).overlaps(*stale)
            if any(one.start < other.end and other.start < one.end for other in clear)
        ]
        silences = [
            (job, silence)
            for job, (_, rows) in self._activity.items()
            for silence in hangs.silences(rows, self._telemetry.watermark.timestamp(), self._limits)
            if any(span.overlaps(*self._changed) for span in [silence.examined, *silence.recovery])
        ]
        if due or silences:
            spans = [*map(_examined, due), *(silence.examined for _, silence in silences)]
            ports = self._telemetry.history.names().height
            self._telemetry.expect(
                spans, timedelta(seconds=METHOD.samples_at_once * USUAL_SAMPLE_SECONDS / (ports or 1))
            )
        stalls = [one for job, silence in silences if (one := hangs.diagnose_silence(job, silence, self._telemetry))]
        found = {one.id: self._brought_to_now(one) for one in [*kept, *stalls]}
        for slowdown in sorted(due, key=lambda one: one.start):
            own = [one for one in found.values() if one.job == slowdown.job]
            core = span_of(slowdown.start + 1, slowdown.end - 1)
            for one in own:
                if one.kind != "stall" and core.overlaps(Span(one.start, one.last_seen)):
                    del found[one.id]
            slowdown = slowdown.without(
                [(one.start.timestamp(), one.last_seen.timestamp()) for one in own if one.kind == "stall"]
            )
            earlier = _earlier(slowdown, [*starts[slowdown.job], *own])
            found |= {one.id: self._brought_to_now(one) for one in diagnose(slowdown, self._context, earlier)}
        return list(found.values())

    def _is_stale(self, diagnosis: Diagnosis) -> bool:
        return Span(*diagnosis.examined).overlaps(*self._changed)

    def _slowdowns(self, job: str, starts: list[Diagnosis]) -> Iterator[Slowdown]:
        since, own = self._activity[job][0], [one for one in self._stored if one.job == job]
        under_way = [
            one for one in own if one.start.timestamp() < since + RESTART_SECONDS and one.last_seen.timestamp() > since
        ]
        known = [one.baseline for one in [*under_way, *starts] if one.baseline]
        for whole in find_slowdowns(job, self._paces[job], self._limits, known, since):
            yield from parts(whole, self._part_seconds(whole))

    def _part_seconds(self, slowdown: Slowdown) -> float:
        """As long as the job's size allows, with a collective a second from each rank and its ports' samples."""
        ranks = self._activity[slowdown.job][1]["ranks_seen"].max()
        return float(np.clip(METHOD.samples_at_once / (2 * ranks), *METHOD.part_seconds))

    def _slow_starts(self, job: str) -> Iterator[Diagnosis]:
        """For each run whose peers show a handicap: its cause, and the baseline that the job would have without it."""
        since, pace = self._activity[job][0], self._paces[job][0]
        for first in np.flatnonzero(changes(pace.run)) if pace.measure != "requests" else ():
            cells = pace[pace.run == pace.run[first]]
            count = max(int(np.searchsorted(cells.end, cells.start[0] + START_SECONDS)) + 1, START_CELLS)
            if cells.start[0] - since < RESTART_SECONDS or len(cells) < count:
                continue
            span = span_of(cells.start[0], cells.end[count - 1])
            if not span.overlaps(*self._changed):
                yield from (
                    one
                    for one in self._stored
                    if (one.job, one.kind) == (job, "slow start") and span.overlaps(Span(one.start, one.last_seen))
                )
            elif found := peers.handicap(job, span, self._telemetry, self._limits):
                yield _slow_start(job, cells[:count], span, *found)

    def _brought_to_now(self, diagnosis: Diagnosis) -> Diagnosis:
        """A silent job's slowdown ends when the job goes on or is seen to be gone, never because its data stopped."""
        stalled, watermark = diagnosis.kind == "stall", self._telemetry.watermark
        if diagnosis.end is not None and not (
            stalled and Span(diagnosis.start, diagnosis.end).overlaps(*self._changed)
        ):
            return diagnosis
        job, since = diagnosis.job, diagnosis.start if stalled else diagnosis.last_seen
        times = hangs.progress(self._activity[job][1]) if job in self._activity else np.array([since.timestamp()])
        if not stalled:
            silent = moment(max(times[-1], since.timestamp()))
            grace = timedelta(seconds=self._limits.hang_seconds)
            # The scheduler may tell of the end before any later sample does.
            left = given_up(self._telemetry.history.tenancies(Span(diagnosis.start, since)).filter(job=job))
            gone = (left is not None and left <= silent + grace) or (
                watermark - silent > grace and hangs.released_at(job, silent, watermark, self._telemetry) is not None
            )
            return diagnosis.model_copy(update={"end": since}) if gone else diagnosis
        resumed = next(map(moment, times[times > since.timestamp() + self._limits.hang_seconds / 2]), None)
        return self._stall_so_far(diagnosis, resumed)

    def _stall_so_far(self, stall: Diagnosis, resumed: datetime | None) -> Diagnosis:
        job, start, telemetry = stall.job, stall.start, self._telemetry
        # `last_seen` may itself be a scrape ahead of its hosts, and must not carry the next turn further.
        heard = hangs.heard_until(job, start, max(start, stall.last_seen - MINUTE), telemetry)
        lost_at = heard + hangs.LOST_AFTER
        resumed = resumed if resumed and resumed <= lost_at else None
        end = hangs.released_at(job, start, resumed or min(telemetry.watermark, lost_at), telemetry) or resumed
        notes = [note for note in stall.explanation.not_checked if note != hangs.UNKNOWN_END]
        if end is None and telemetry.watermark > lost_at:
            end, notes = heard, [*notes, hangs.UNKNOWN_END]
        # Other sources may be a scrape ahead of its hosts.
        seen = end or (telemetry.watermark if telemetry.watermark - heard <= MINUTE else heard)
        lost = (seen - start).total_seconds() * max(stall.gpus, 1)
        interval = Interval(job=job, start=start, end=seen, lost_gpu_seconds=round(lost, 1))
        explanation = stall.explanation.model_copy(update={"not_checked": notes})
        return stall.model_copy(update={"end": end, "intervals": [interval], "explanation": explanation})

    def _has_newcomer(self, job: Job, onset: float) -> bool:
        span = span_of(onset - NEWCOMER_SECONDS, onset + NEWCOMER_SECONDS)
        for name, (pace, *_) in self._paces.items():
            starts = pace.start[changes(pace.run)]
            if (
                name != job.name
                and (
                    np.abs(starts[starts > self._activity[name][0] + RESTART_SECONDS] - onset) < NEWCOMER_SECONDS
                ).any()
            ):
                # With no past at all, every job would pass for new.
                has_past = self._paces[job.name][0].start[0] < starts[np.abs(starts - onset).argmin()] - 3 * LEAST_CELLS
                if has_past and Job(self._telemetry, name, span, span).footprint.leaves & job.footprint.leaves:
                    return True
        return False


def _slow_start(job: str, cells: Pace, span: Span, explanation: Explanation, share: float) -> Diagnosis:
    baseline = Baseline(
        measure=cells.measure, began=cells.start[0], duration=float(np.median(cells.watched)) * (1 - share)
    )
    return Diagnosis(
        id="",
        job=job,
        start=span.start,
        end=span.start,
        kind="slow start",
        explanation=explanation,
        intervals=[Interval(job=job, start=span.start, end=span.start, lost_gpu_seconds=0)],
        slowdown=None,
        gpus=0,
        is_clear=True,
        examined=(span.start, span.end),
        baseline=baseline,
    )


def _earlier(slowdown: Slowdown, candidates: Iterable[Diagnosis]) -> Diagnosis | None:
    """The diagnosis that reaches up to this part of a slowdown, or that its job began with."""
    reach = timedelta(seconds=3 * float(np.median(slowdown.cells.end - slowdown.cells.start)))
    start = moment(slowdown.start)
    leading = [
        one
        for one in candidates
        if one.baseline and one.start <= start + reach and one.last_seen >= start - reach
        if one.kind == "slow start" or slowdown.baseline.began < slowdown.start - 1
    ]
    return max(leading, key=lambda one: (one.id == "", one.lost_gpu_seconds), default=None)


def _examined(slowdown: Slowdown) -> Span:
    return span_of(slowdown.cells.start[0], slowdown.cells.end[-1])
