"""One attempt of a job, judged from the incidents that slowed it and from how much of it could be seen."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import timedelta
from functools import cached_property

import polars as pl

from tailwatch_pipelines.conditions.changes import changes_for
from tailwatch_pipelines.conditions.telemetry import Job, Telemetry, moment, span_of
from tailwatch_pipelines.history import MINUTE, Span
from tailwatch_pipelines.incidents.checks import CHECKS, NO_GPU_COUNT
from tailwatch_pipelines.incidents.evidence import change_text, meets
from tailwatch_pipelines.incidents.losses import losses
from tailwatch_pipelines.incidents.results import Culprit, Death, Diagnosis, Event, Incident
from tailwatch_pipelines.incidents.runbooks import RUNBOOKS
from tailwatch_pipelines.incidents.slowdowns import Slowdown
from tailwatch_pipelines.incidents.thresholds import IncidentThresholds
from tailwatch_pipelines.job_states import COMPLETED, STOPPED
from tailwatch_pipelines.reports.job import visibility
from tailwatch_pipelines.reports.job.endings import ENDINGS, NO_REMAINS, Ending, further_costs, restarts
from tailwatch_pipelines.reports.job.results import Answer, Attempt, Entry, JobReport, JobVerdict, State
from tailwatch_pipelines.reports.results import Gap
from tailwatch_pipelines.seen import qualified
from tailwatch_pipelines.signals.pace import Activity
from tailwatch_pipelines.wording import counted, duration_text, figure, listed, period_text

NETWORK_CAUSES = frozenset(check.cause for check in CHECKS)
# A storm makes hundreds of events.
MOST_EVENTS = 20
# Slower steps that no incident accounts for leave the answer open once they cost this share of the job's time.
DOUBTFUL_SHARE = 0.01
# The job's ranks and GPUs are counted in this much of its samples.
GLIMPSE = 2 * MINUTE


@dataclass
class Findings:
    """What is stored for the time of one attempt, about any job."""

    incidents: Sequence[Incident]
    diagnoses: Sequence[Diagnosis]
    events: Sequence[Event]
    # The job's own.
    activity: Activity | None
    # As `visibility.blind_links` takes it.
    observed: pl.DataFrame
    # What a source of counters failed to give.
    unread: Sequence[Gap] = ()
    verdicts: Sequence[JobVerdict] = ()


def job_report(
    attempt: Attempt,
    attempts: list[Attempt],
    span: Span,
    found: Findings,
    telemetry: Telemetry,
    limits: IncidentThresholds,
) -> JobReport:
    """`span` is the attempt's, from where the telemetry begins, and up to the latest data while it runs."""
    judge = _Judge(attempt, span, found, telemetry, limits)
    timeline = {(entry.time, entry.summary): entry for entry in judge.timeline()}
    return JobReport(
        **dict(attempt),
        summary=judge.summary(),
        description=judge.description(len(attempts)),
        state=judge.state,
        network=judge.network,
        hosts=sorted(judge.job.hosts.union(*(one.hosts for one in judge.deaths))),
        gpus=judge.job.gpu_count or None,
        lost_gpu_seconds=None if judge.state == "unknown" else judge.lost,
        culprit=next(filter(None, map(_origin, judge.incidents)), None),
        incidents=judge.incidents,
        timeline=sorted(timeline.values(), key=lambda entry: entry.time),
        ruled_out=judge.ruled_out(),
        not_seen=[*judge.misdated(attempts), *judge.not_seen()],
        attempts=attempts,
        next_step=judge.next_step(),
        deaths=judge.deaths,
        restarts=restarts(attempts, judge.deaths),
        verdicts=list(found.verdicts),
        seen=[one for one in [judge.minutes, *judge.network_seen, *judge.gpus] if one.expected],
    )


class _Judge:
    def __init__(
        self, attempt: Attempt, span: Span, found: Findings, telemetry: Telemetry, limits: IncidentThresholds
    ) -> None:
        self.attempt, self.name, self.span, self.found, self.limits = attempt, attempt.job, span, found, limits
        self.costs = {
            one.id: loss.lost_gpu_seconds
            for one in found.incidents
            for loss in losses([one], span, None)
            if loss.job == self.name
        }
        # A crash that ends its job at once costs no stall.
        died = (one for one in found.incidents if any(map(self._is_own, one.deaths)))
        self.costs = {one.id: 0.0 for one in died} | self.costs
        own = [one for one in found.incidents if one.id in self.costs]
        self.incidents = sorted(own, key=lambda one: -self.costs[one.id])
        self.lost = round(sum(self.costs.values()), 1)
        self.slow_times = [span for one in self.incidents for span in self._slow_times(one)]
        self.steps = visibility.steps_seen(self.name, span, found.activity, self.slow_times, limits)
        first = (self.steps.seen or span).start
        self.job = Job(telemetry, self.name, Span(first, first + GLIMPSE), span)
        sizes = [
            one.gpus for one in found.diagnoses if one.death and one.incident in self.costs and one.job == self.name
        ]
        self.job.gpu_count = max([self.job.gpu_count, *sizes])
        self.links, lacking = self.job.links, visibility.blind_links(self.job, found.observed, span)
        self.minutes, self.gpus = self.steps.minutes(span), self.job.gpus_seen(self.job.gpus)
        self.network_seen = visibility.network_seen(self.job, lacking)
        gaps = visibility.network_gaps(self.job, lacking, has_counters=bool(found.observed.height))
        self.network_gaps = [*found.unread, *gaps]
        self.events = [event for event in found.events if event.harmful and meets(event, self.job)]
        self.deaths = sorted((it for one in own for it in one.deaths if self._is_own(it)), key=lambda it: it.start)
        states = self.job.stays.sort("end")["state"].drop_nulls()
        self.ended_as = states[-1].partition(" ")[0] if len(states) else ""

    def _is_own(self, death: Death) -> bool:
        return death.job == self.name and self.span.start <= death.end and death.start < self.span.end

    @cached_property
    def last_death(self) -> Death | None:
        """Unless the attempt went on after it."""
        return next((death for death in self.deaths[-1:] if death.ends(self.span)), None)

    @cached_property
    def ending(self) -> Ending | None:
        return None if self.last_death else ENDINGS.get(self.ended_as)

    def next_step(self) -> str | None:
        if self.ending or self.deaths:
            return (self.ending or self.deaths[-1]).next_step
        causes = (one.cause for one in self.incidents if self.state == "hung" and one.slowdown is None)
        return next((f"Restart the job. {RUNBOOKS[cause].drain}" for cause in causes), None)

    def _slow_times(self, incident: Incident) -> list[Span]:
        own = [Span(one.start, one.end) for one in incident.intervals if one.job == self.name]
        whole = Span(incident.start, incident.end or self.span.end)
        return list(filter(None, map(self.span.within, own))) or [self.span.within(whole) or whole]

    @cached_property
    def unaccounted(self) -> list[Slowdown]:
        """Diagnosis lets these pass: they look like more work, or like a neighbour's share of a link."""
        return [one for one in self.steps.slower if not span_of(one.start, one.end).overlaps(*self.slow_times)]

    @cached_property
    def doubts(self) -> list[Gap]:
        """Why the lack of an incident does not show that the job was well."""
        doubts = list(self.steps.gaps)
        lost = sum(one.lost[one.slow].sum() for one in self.unaccounted)
        # Minutes that are as slow as an incident's rule out "not slow".
        stretches = [one for one in self.unaccounted if one.end - one.start > self.limits.same_incident_seconds]
        plain = any(one.loss[one.core].mean() > self.limits.least_rise for one in stretches)
        if plain or lost > DOUBTFUL_SHARE * self.span.seconds:
            message = f"slower steps cost it {duration_text(lost)}, which may be more work or a shared link"
            fix = "Look in its log for a new batch size or sequence length, and at what else started then."
            doubts.append(Gap(kind="slower_steps", message=message, fix=fix))
        for event in self.events if self.steps.seen else ():
            lasted = self.span.within(Span(event.start, event.end or self.span.end))
            if lasted and lasted.seconds > visibility.SEEN_SHARE * self.span.seconds:
                message = f"it had no time without this to be compared with: {event.summary}"
                fix = "Compare it with a run on other hosts: `tailwatch compare BEFORE AFTER`."
                return [*doubts, Gap(kind="no_baseline", device=event.device, message=message, fix=fix)]
            if event.kind == "gpu_xid" and self.steps.seen and event.start > self.steps.seen.end - GLIMPSE:
                message = f"its steps stop where {event.summary}"
                fix = "Look at the end of its log, and at that host's kernel log."
                return [*doubts, Gap(kind="stopped", device=event.device, message=message, fix=fix)]
        return doubts

    @cached_property
    def state(self) -> State:
        if self.ending or self.last_death:
            return self.last_death.state if self.last_death else "failed"
        stalls = {one.incident for one in self.found.diagnoses if (one.job, one.kind) == (self.name, "stall")}
        if any(one.id in stalls or one.cause == "hang" for one in self.incidents):
            return "hung"
        return "slow" if self.incidents else "unknown" if self.doubts else "healthy"

    @cached_property
    def network(self) -> Answer:
        if any(one.cause in NETWORK_CAUSES for one in self.incidents) or any(it.network == "yes" for it in self.deaths):
            return "yes"
        if not self.links and not self.network_gaps:
            return "no"
        if (last := self.last_death or self.ending) and all(map(self._clears_network, self.incidents)):
            return last.network
        if self.doubts or (self.network_gaps and not self.incidents):
            return "unknown"
        return "no" if all(map(self._clears_network, self.incidents)) else "unknown"

    def _clears_network(self, incident: Incident) -> bool:
        """Transfers kept their speed, or a host is to blame while the fabric was watched. A change may be either's."""
        if any(note.startswith("the network:") for note in incident.ruled_out):
            return True
        if incident.deaths:
            return all(one.network == "no" for one in incident.deaths)
        return incident.cause in ("straggler", "hang") and _origin(incident) is not None and not self.network_gaps

    def summary(self) -> str:
        how = STOPPED.get(self.ended_as)
        # What its good news rests on: the steps for "not slow", and the fabric for "not the network".
        basis = [*[self.minutes] * (self.state == "healthy"), *self.network_seen * (self.network == "no")]
        return qualified(self._finding(), basis) + (f" It {how}." if how else "")

    def _finding(self) -> str:
        since = f"Since its data begins, at {self.span.start:%Y-%m-%d %H:%M} UTC, job {self.name}"
        job = since if self.span.start > self.attempt.start else f"Job {self.name}"
        if self.state == "unknown":
            alone = " It ran on one host, so it was not the network." if self.network == "no" else ""
            return f"Cannot tell whether job {self.name} was slow: {self.doubts[0].message}.{alone}"
        if self.state == "healthy" and self.network == "no":
            return f"{job} was not slow, and lost no time to the network."
        if self.state == "healthy":
            return (
                f"{job} kept its pace, but whether the network held it back all along cannot be told: "
                f"{self.network_gaps[0].message}."
            )
        blamed = {
            "yes": "and it was the network",
            "no": "and it was not the network",
            "unknown": "and whether it was the network cannot be told",
        }[self.network]
        if self.ending and not self.incidents:
            return f"Job {self.name} failed, {blamed}: {self.ending.how}, and too little was left to say more."
        in_network = [one for one in self.incidents if one.cause in NETWORK_CAUSES]
        if in_network and len(in_network) < len(self.incidents):
            blamed = "and it was partly the network"
        costs: defaultdict[str, float] = defaultdict(float)
        for one in self.incidents:
            costs[_cause(one)] += self.costs[one.id]
        causes = listed([f"{cause} cost {self._cost(cost)}" for cause, cost in costs.items()], ranked=True)
        total = f", {self._cost(self.lost)} in all" if len(costs) > 1 else ""
        share = self.lost / max(self.job.gpu_count, 1) / self.span.seconds
        what = self.state if self.state in ("hung", "failed") else "was slow"
        # Dumps alone do not show how long it had run.
        of_all = f" ({figure(100 * share, 2)}% of its time)" if self.steps.seen or self.job.stays.height else ""
        further = [cost for death in self.deaths[-1:] for cost in further_costs(death)]
        also = f" Beside that it lost {', and '.join(further)}." if further else ""
        return f"{job} {what}, {blamed}: {causes}{total}{of_all}.{also}"

    def _cost(self, gpu_seconds: float) -> str:
        return f"{figure(gpu_seconds / 3600)} GPU-hours" if self.job.gpu_count else duration_text(gpu_seconds)

    def description(self, attempts: int) -> str:
        job = self.job
        parts = [
            period_text(self.attempt.start, self.span.end) + ("" if self.attempt.end else ", and no end is known"),
            f"attempt {self.attempt.attempt} of {attempts}" if attempts > 1 else "",
            counted(job.gpu_count, "GPU") if job.gpu_count else "",
            f"on {listed(job.hosts)}" if job.hosts else "",
        ]
        return ", ".join(filter(None, parts))

    def timeline(self) -> Iterator[Entry]:
        if placed := self.job.stays.height:
            yield Entry(time=self.attempt.start, kind="job", summary=f"started on {listed(self.job.hosts)}")
        if seen := self.steps.seen and (self.span.within(self.steps.seen) or self.steps.seen):
            usual = self.steps.usual_seconds
            pace = f"; a step usually takes {duration_text(usual)}" if usual else ""
            yield Entry(time=seen.start, kind="job", summary=f"its first progress is seen{pace}")
            yield Entry(time=seen.end, kind="job", summary="its last progress is seen")
        if placed and self.attempt.end:
            how = "finished" if self.ended_as == COMPLETED else STOPPED.get(self.ended_as)
            yield Entry(
                time=self.attempt.end,
                kind="job",
                summary=f"{how} and gave up its hosts" if how else "gave up its hosts",
            )
        for incident in (one for one in self.incidents if not one.deaths):
            yield from self._incident_entries(incident)
        for one in self.unaccounted:
            rise = (one.cells.watched / one.usual - 1)[one.slow].mean()
            summary = f"ran {rise:.0%} slower for {duration_text(one.end - one.start)}, which was not judged a fault"
            yield Entry(time=moment(one.start), kind="job", summary=summary)
        culprits = {(one.device, one.port) for incident in self.incidents for one in incident.culprits[:1]}
        ranked = sorted(
            self.events, key=lambda one: (bool(one.port), (one.device, one.port) not in culprits, one.start)
        )
        for event in ranked[:MOST_EVENTS]:
            yield Entry(time=event.start, kind="event", device=event.device, summary=event.summary)
        if rest := ranked[MOST_EVENTS:]:
            summary = f"{counted(len(rest), 'more event')} on its paths, at {listed(one.device for one in rest)}"
            yield Entry(time=min(one.start for one in rest), kind="event", summary=summary)
        for change in changes_for(self.job, self.span.widened(timedelta(seconds=self.limits.change_lead_seconds))):
            yield Entry(time=change.time, kind="change", summary=change_text(change))
        for death in self.deaths:
            yield from (Entry(**dict(one), kind="failure") for one in death.timeline)

    def _incident_entries(self, incident: Incident) -> Iterator[Entry]:
        times, origin = self._slow_times(incident), _origin(incident)
        device = origin.device if origin else None
        evidence = f": {incident.evidence[0].summary}" if incident.evidence else ""
        confidence = f" (confidence {incident.confidence:.0%})" if incident.cause != "unexplained" else ""
        summary = f"{_cause(incident)} began to cost it time{confidence}{evidence}"
        yield Entry(time=times[0].start, kind="incident", device=device, summary=summary)
        if incident.end and times[-1].end < self.span.end - MINUTE:
            lasted = duration_text(sum(span.seconds for span in times))
            summary = f"{_cause(incident)} was over, after {lasted} and {self._cost(self.costs[incident.id])}"
            yield Entry(time=times[-1].end, kind="incident", device=device, summary=summary)

    def ruled_out(self) -> list[str]:
        """A cause is ruled out only if it is for every incident."""
        cleared = [{note.partition(":")[0] for note in one.ruled_out} | {"coincidence"} for one in self.incidents]
        notes = {
            note if kind == "coincidence" else kind: note
            for incident in self.incidents
            for note in incident.ruled_out
            for kind in [note.partition(":")[0]]
            if all({kind, "the network"} & kinds for kinds in cleared)
        }
        if not self.links and not self.network_gaps:
            notes["the network"] = "the network: it ran on one host, so its collectives crossed no link"
        elif self.state == "healthy" and self.network == "no":
            notes["the network"] = f"the network: its {counted(len(self.links), 'link')} were watched, and cost nothing"
        if self.state == "healthy":
            notes["pace"] = "a lasting slowdown: apart from lone long steps and restarts, it kept its own pace"
        return list(notes.values())

    def misdated(self, attempts: Sequence[Attempt]) -> Iterator[Gap]:
        """Steps with no placement, beside a placement with no steps, are mostly one run by two clocks."""
        for other in [one for one in attempts if not one.timed][-1:] if self.job.stays.is_empty() else ():
            apart = duration_text(abs((other.start - self.attempt.start).total_seconds()))
            message = f"its steps lie outside its allocation, which began {apart} from them"
            fix = "If they are one run, set `read.timezone` to the log's zone, or give a log whose lines have dates."
            yield Gap(kind="no_overlap", message=message, fix=fix)

    def not_seen(self) -> list[Gap]:
        gaps = [
            *([NO_REMAINS] if self.ending else []),
            *self.doubts,
            *self.network_gaps,
            *visibility.gpu_gaps(self.job, self.gpus),
        ]
        if early := (self.span.start - self.attempt.start).total_seconds():
            message = f"its first {duration_text(early)} lie before the data, and are not judged"
            gaps.insert(0, Gap(kind="before_data", message=message, fix="Give the earlier log and counters too."))
        # An incident's notes repeat these, cause by cause.
        said = {"no_ports": tuple(NETWORK_CAUSES), "no_links": ("no cabling", "the cabling lacks")}
        said |= {"no_gpus": ("no GPU telemetry",), "no_placements": ("the job's hosts", "no GPU telemetry")}
        repeats = (NO_GPU_COUNT.partition("{")[0], *(start for gap in gaps for start in said.get(gap.kind, ())))
        notes = dict.fromkeys(note for one in self.incidents for note in one.not_checked)
        fix = "`tailwatch doctor` says how to collect what is missing."
        return gaps + [Gap(kind="not_checked", message=note, fix=fix) for note in notes if not note.startswith(repeats)]


def _origin(incident: Incident) -> Culprit | None:
    return next((culprit for culprit in incident.culprits if culprit.role == "origin"), None)


def _cause(incident: Incident) -> str:
    """Such as "a PFC storm from node07 mlx5_0"."""
    if incident.cause == "unexplained":
        return "an unexplained slowdown"
    return incident.summary.partition(" by ")[2] or RUNBOOKS[incident.cause].title.lower()
