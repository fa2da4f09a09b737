"""One slowdown, split among its causes."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from tailwatch_pipelines.conditions.registry import find_conditions
from tailwatch_pipelines.conditions.replicas import Replicas
from tailwatch_pipelines.conditions.surroundings import Surroundings
from tailwatch_pipelines.conditions.telemetry import Job, Telemetry, moment, span_of
from tailwatch_pipelines.history import Span
from tailwatch_pipelines.incidents import evidence
from tailwatch_pipelines.incidents.agreement import Term
from tailwatch_pipelines.incidents.checks import add_checks, gpus_seen, links_seen, ranks_seen
from tailwatch_pipelines.incidents.fit import Fit
from tailwatch_pipelines.incidents.results import Diagnosis, Explanation, Interval
from tailwatch_pipelines.incidents.slowdowns import Slowdown, best_stretch, scale_of, stretches
from tailwatch_pipelines.incidents.thresholds import METHOD, IncidentThresholds
from tailwatch_pipelines.signals.jobs import BUCKET_SECONDS
from tailwatch_pipelines.signals.pace import UNSTEADY
from tailwatch_pipelines.signals.samples import Flags, Integers, Reals, changes
from tailwatch_pipelines.signals.tracks import mean_around, mean_of, median_of

# Cells are merged until there are no more than this, and until each holds a sample of the counters.
MOST_CELLS = 400


@dataclass(frozen=True)
class Context:
    limits: IncidentThresholds
    telemetry: Telemetry
    # Whether a job that shares switches with this one started, or took up a new mix, at about that time.
    has_newcomer: Callable[[Job, float], bool]
    make_job: Callable[[Telemetry, str, Span, Span], Job] = Job


def diagnose(slowdown: Slowdown, context: Context, earlier: Diagnosis | None) -> list[Diagnosis]:
    """`earlier` is what slowed the job just before this part, or from its start. It takes what is left over."""
    return list(_Diagnoser(slowdown, context, earlier).diagnoses())


class _Diagnoser:
    def __init__(self, slowdown: Slowdown, context: Context, earlier: Diagnosis | None) -> None:
        self.slowdown, self.context, self.limits, self.earlier = slowdown, context, context.limits, earlier
        cells, self.loss = slowdown.cells, slowdown.loss
        whole, core = span_of(cells.start[0], cells.end[-1]), span_of(slowdown.start, slowdown.end)
        self.job = context.make_job(context.telemetry, slowdown.job, whole, core)
        self.in_core = np.zeros(len(cells), np.bool_)
        self.in_core[slowdown.core] = True
        # The loss that goes on all through, where there is no healthy time to compare with.
        self.floor = 0.0
        self.merged, self.around, self.noise = self._surroundings()

    def _surroundings(self) -> tuple[Integers, Surroundings, float]:
        cells, telemetry = self.slowdown.cells, self.context.telemetry
        periods = [telemetry.port_tracks(self.job.ports, name).period for name in ("tx_bytes", "paused", "pausing")]
        periods.append(telemetry.gpu_tracks(self.job.gpu_samples, "util").period)
        width = max(*periods, BUCKET_SECONDS, (cells.end[-1] - cells.start[0]) / MOST_CELLS)
        first = changes(((cells.start + cells.end) / 2 - self.slowdown.start) // round(width))
        merged, starts = np.cumsum(first) - 1, np.flatnonzero(first)
        seconds = cells.end - cells.start
        loss = np.bincount(merged, self.loss * seconds) / np.bincount(merged, seconds)
        healthy = np.bincount(merged, self.slowdown.slow) == 0
        if healthy.sum() < min(3, len(loss) / 4):
            # With no healthy time at hand, only what comes on top of the least loss can be told.
            healthy = loss <= np.percentile(loss, 25)
            loss, self.floor = loss - loss[healthy].mean(), max(loss[healthy].mean(), 0) if self.earlier else 0
        healthy[loss.argmax()] = False
        exposure = float(np.median(cells.busy / seconds))
        noise = self.slowdown.noise * min(exposure, 1) / np.sqrt(len(cells) / len(loss))
        # A job born amid stalls has only known them, but its fastest cells show how steady it can be.
        noise = min(noise, max(3 * float(np.diff(np.percentile(loss, [5, 30]))[0]), METHOD.least_noise))
        calm = np.abs(np.diff(loss))[healthy[1:] & healthy[:-1]]
        noise = max(noise, float(np.median(calm)) / 0.95 if len(calm) > 4 and self.slowdown.core.start > 3 else 0)
        start, end = cells.start[starts], np.maximum.reduceat(cells.end, starts)
        return merged, Surroundings(telemetry, self.job, start, end, loss, healthy), noise

    def diagnoses(self) -> Iterator[Diagnosis]:
        fit, banned = None, set()
        conditions = find_conditions(self.around) if self.around.healthy.any() else []
        reached = [condition.key for condition in conditions if condition.is_change]
        if self.slowdown.cells.measure == "collectives" and self.slowdown.noise > UNSTEADY:
            # The cells are not whole steps, so ranks differ in them merely by where in a step they are.
            conditions = [condition for condition in conditions if not condition.ranks or condition.slows_compute]
        while fit is None or (banned := {id(term.condition) for term in fit.terms if self._is_contradicted(term, fit)}):
            conditions = [condition for condition in conditions if id(condition) not in banned]
            fit = Fit(self.around, self.noise, conditions)
        named = [term for term in fit.terms if term.confidence >= METHOD.least_confidence]
        weights = np.array([self._weights(term) for term in named]).reshape(-1, len(self.loss))
        explained = weights.sum(axis=0) > 0
        # A loss that reaches well beyond the named conditions is one of its own. One within them is their true shape.
        unnamed = [
            one[self.merged] for one in (fit.background, *(term.loss for term in fit.terms if term not in named))
        ]
        other = self.floor + sum(one for one in unnamed if one[~explained].sum() > one.sum() / 5)
        shares = weights / np.maximum(weights.sum(axis=0) + other, 1e-12)
        for term, share in zip(named, shares, strict=True):
            for spans in self._visits(stretches(self.slowdown.cells, share > 0)):
                if not self._is_sharing(term, share, spans):
                    explanation = evidence.of_term(term, self.around)
                    yield self._diagnosis(explanation, share, spans, fit, self._is_clear(term, share, spans))
        yield from self._leftover((1 - shares.sum(axis=0)) * self.in_core, explained, fit, reached)

    def _visits(self, spans: list[slice]) -> Iterator[list[slice]]:
        """The spans that are close enough to be one incident."""
        cells, flags = self.slowdown.cells, np.zeros(len(self.loss), np.bool_)
        for span in spans:
            flags[span] = True
        for whole in stretches(cells, flags, self.limits.same_incident_seconds):
            yield [span for span in spans if whole.start <= span.start < whole.stop]

    def _weights(self, term: Term) -> Reals:
        """By cell, the term's loss where the job was slow. Counters lag, so the job's own steps set the edges."""
        padded = np.pad(term.loss, 1)
        reach = np.maximum(padded[1:-1], np.maximum(padded[2:], padded[:-2]))[self.merged] * self.in_core
        seconds = self.slowdown.cells.end - self.slowdown.cells.start
        weights, fitted = np.zeros(len(reach)), term.loss[self.merged]
        for stretch in stretches(self.slowdown.cells, reach > term.size / 20):
            best = best_stretch(((self.loss - np.maximum(reach / 3, term.size / 20)) * seconds)[stretch], stretch.start)
            if self.loss[best] @ seconds[best] > reach[best] @ seconds[best] / 4:
                weights[best] = np.maximum(fitted[best], reach[best] / 4)
        return weights

    def _is_contradicted(self, term: Term, fit: Fit) -> bool:
        """A fault makes GPUs wait, and one in the network makes transfers slow."""
        if (
            not term.condition.slows_compute
            and self._share_in(self.around.gpu_waiting, term, fit) < METHOD.least_waiting
        ):
            return True
        return bool(term.condition.ports) and self._share_in(self._transfers(), term, fit) < METHOD.least_waiting / 2

    def _transfers(self) -> Reals | None:
        """The added time in transfers, on the rank that has most of it. Sparse records cannot tell."""
        times = self.around.rank_times
        if times.recorded < 0.5:
            return None
        return np.asarray(times.in_transfers[np.nan_to_num(mean_of(times.in_transfers, ~self.around.healthy)).argmax()])

    def _share_in(self, series: Reals | None, term: Term, fit: Fit) -> float:
        """How much of the term's loss shows in another series, at most. 1 if that is unknown."""
        known = ~np.isnan(series) if series is not None else np.zeros(0, np.bool_)
        if series is None or term.present[known].sum() < 2:
            return 1
        losses = np.column_stack([*(one.loss for one in fit.terms), fit.background, np.ones(len(known))])[known]
        shares = np.linalg.lstsq(losses, series[known])[0]
        error = (series[known] - losses @ shares).std() / max(term.loss[known].std() * np.sqrt(known.sum()), 1e-9)
        return float(shares[fit.terms.index(term)] + 2 * error)

    def _rise(self, share: Reals, spans: list[slice]) -> float:
        """By how much this share slows the job. A gradual fault is judged by its second half."""
        cells = np.concatenate([np.arange(span.start, span.stop) for span in spans])
        rise = ((self.slowdown.cells.watched / self.slowdown.usual - 1) * share)[cells]
        return float(max(rise.mean(), rise[len(rise) // 2 :].mean() if len(rise) > 12 else 0))

    def _is_clear(self, term: Term, share: Reals, spans: list[slice]) -> bool:
        """Large and long enough to be an incident, by the part of the loss that the term itself explains."""
        cells, own = self.slowdown.cells, np.r_[tuple(spans)]
        seconds = (cells.end - cells.start)[own]
        fitted = min(
            1.25 * float(term.loss[self.merged[own]] @ seconds) / max(float((self.loss * share)[own] @ seconds), 1e-9),
            1.0,
        )
        # The less sure its cause, the more it must be like one that has none.
        least = float(
            np.interp(term.confidence, [0.6, 0.8], [self.limits.least_unexplained_rise, self.limits.least_rise])
        )
        least, rise = least * scale_of(cells), self._rise(share, spans) * fitted
        if term.condition.is_change and cells.measure == "collectives":
            # Neighbours move a job's collectives by as much, and a change has no symptom to tell it from them.
            least = self.limits.least_crowding_rise
        least_seconds = (
            self.limits.least_unexplained_seconds if term.condition.is_change else self.limits.sustained_seconds
        )
        if own[0] < 3 and not self.earlier and (term.condition.may_be_echo or term.condition.ranks):
            least_seconds = METHOD.warm_up_seconds
        if rise < least or seconds.sum() < least_seconds:
            return False
        if not term.condition.ranks:
            return bool(rise * np.sqrt(len(own)) >= self.limits.rise_sigmas * self.slowdown.noise)
        # Any rank is late now and then, as when it collects garbage or its experts are in demand. That moves the
        # job's steps too, so the agreement proves less, and the loss must stand out from how they usually wander.
        late = seconds[(term.joined[self.merged] & (self.loss > term.size / 3))[own]]
        calm = (cells.watched / self.slowdown.usual)[self.slowdown.calm]
        noise = max(self.slowdown.noise, mean_around(calm, 5).std() * np.sqrt(5) if len(calm) > 10 else 0)
        return bool(
            len(late) >= (METHOD.straggler_cells if late.sum() < METHOD.recurring_seconds else 2)
            and rise * np.sqrt(len(own)) >= self.limits.rise_sigmas * noise * (1 if rise > 2 * least else 2)
        )

    def _is_sharing(self, term: Term, share: Reals, spans: list[slice]) -> bool:
        """Jobs that share links slow each other a little whenever one starts or changes its mix. That is no fault."""
        return term.condition.heat > 0 and self._is_crowding(share, spans)

    def _is_crowding(self, share: Reals, spans: list[slice]) -> bool:
        onset = float(self.slowdown.cells.start[spans[0].start])
        most = self.limits.least_crowding_rise / (1 if self.slowdown.cells.measure == "collectives" else 3)
        return self._rise(share, spans) < most and self.context.has_newcomer(self.job, onset)

    def _leftover(self, share: Reals, explained: Flags, fit: Fit, reached: list[str]) -> Iterator[Diagnosis]:
        slowdown, cells = self.slowdown, self.slowdown.cells
        spans = stretches(cells, slowdown.slow & (share > 0.01))
        if self.earlier and spans and spans[0].start <= slowdown.core.start + 1:
            yield self._diagnosis(self.earlier.explanation, share, spans, None, self.earlier.is_clear)
            return
        found = [span for span in self._unexplained(share, explained) if not self._is_more_work(share, span)]
        for spans in (spans for spans in self._visits(found) if not self._is_crowding(share, spans)):
            during = np.bincount(self.merged[np.r_[tuple(spans)]], minlength=len(self.around.loss)) > 0
            moving = evidence.moving_straggler(self.around, during, self._transfers())
            yield self._diagnosis(moving or evidence.of_doubts(fit.terms, reached), share, spans, fit, is_clear=True)

    def _unexplained(self, share: Reals, explained: Flags) -> Iterator[slice]:
        """Nothing corroborates these, so they must be clearer and longer, and rise above the time just before them."""
        slowdown, cells, limits = self.slowdown, self.slowdown.cells, self.limits
        least = limits.least_crowding_rise if cells.measure == "collectives" else limits.least_unexplained_rise
        rise = (cells.watched / slowdown.usual - 1) * share
        smooth = mean_around(rise, 5)
        for stretch in stretches(cells, (smooth > 0.7 * least) & (share > 0.01), limits.recovery_seconds):
            span = best_stretch(rise[stretch] - max(0.8 * least, np.median(rise[stretch]) / 3), stretch.start)
            before = rise[max(span.start - 20, 0) : span.start]
            seconds = (cells.end - cells.start)[span]
            own = seconds[~explained[span] & (rise[span] > least / 2)]
            if (
                len(before) >= 3
                and len(own) >= METHOD.unexplained_cells
                and seconds.sum() >= limits.least_unexplained_seconds * (1.5 if rise[span].mean() < 2 * least else 1)
                and own.sum() >= min(seconds.sum() / 4, 600)
                and rise[span].mean() - max(np.percentile(before, 25), 0) >= least
                and rise[span].sum() > limits.rise_sigmas * 1.5 * slowdown.noise * np.sqrt(len(seconds))
            ):
                yield span

    def _is_more_work(self, share: Reals, span: slice) -> bool:
        """GPU activity that holds while steps lengthen, at the same clock."""
        if (waiting := self.around.gpu_waiting) is None:
            return False
        waiting = waiting + np.nan_to_num(1 - median_of(self.around.gpu_share("sm_clock_mhz"), 0))
        lost, explained = ((self.loss * part)[span].mean() for part in (share, 1 - share))
        return bool(mean_of(waiting[self.merged[span]]) - explained < METHOD.least_waiting * lost)

    def _diagnosis(
        self, explanation: Explanation, share: Reals, spans: list[slice], fit: Fit | None, is_clear: bool
    ) -> Diagnosis:
        slowdown, cells, gpus = self.slowdown, self.slowdown.cells, self.job.gpu_count
        # A lone spike is no part of what a condition explains. With no cause, nothing tells it from the rest.
        lost = (slowdown.lost + (0 if explanation.key else cells.levelled)) * share
        intervals = [
            Interval(
                job=slowdown.job,
                start=moment(cells.start[span.start]),
                end=moment(cells.end[span.stop - 1]),
                lost_gpu_seconds=round(max(float(lost[span].sum()), 0) * max(gpus, 1), 1),
            )
            for span in spans
        ]
        own = np.r_[tuple(spans)]
        healthy_seconds = (cells.end - cells.start - slowdown.lost - cells.levelled)[own].sum()
        ratio = 1 + lost[own].sum() / healthy_seconds
        during = np.bincount(self.merged[own], minlength=len(self.around.loss)) > 0
        if fit:
            if not isinstance(self.job, Replicas):
                explanation.evidence += evidence.of_loss(slowdown, own, self.around, during)
            add_checks(explanation, self.around, fit, during, self._transfers())
        elif not explanation.seen:
            seen = [one for count in (ranks_seen, gpus_seen, links_seen) for one in count(self.around, during)]
            explanation = explanation.model_copy(update={"seen": seen})
        # A fault that comes and goes is not over until it has stayed away for longer than it did before.
        rests = [cells.start[b.start] - cells.end[a.stop - 1] for a, b in pairwise(spans)]
        quiet = cells.end[-1] - cells.end[spans[-1].stop - 1]
        resting = slowdown.is_latest and quiet < min(2 * max(rests, default=0), self.limits.same_incident_seconds)
        goes_on = resting or (
            slowdown.ongoing and (quiet < self.limits.recovery_seconds or spans[-1].stop > len(cells) - 2)
        )
        return Diagnosis(
            id=f"{slowdown.job}/{intervals[0].start.isoformat()}/{explanation.key}",
            job=slowdown.job,
            start=intervals[0].start,
            end=None if goes_on else intervals[-1].end,
            kind=self.earlier.kind if self.earlier and self.earlier.explanation.key == explanation.key else "slowdown",
            explanation=explanation,
            intervals=intervals,
            slowdown=round(float(ratio), 3),
            gpus=gpus,
            is_clear=is_clear,
            examined=(self.job.span.start, self.job.span.end),
            baseline=slowdown.baseline,
        )
