"""One attempt of a job, judged from the incidents that slowed it and from how much of it could be seen."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from itertools import chain

import polars as pl

from tailwatch_pipelines.conditions.telemetry import Job, Telemetry, span_of
from tailwatch_pipelines.history import MINUTE, Span, hull
from tailwatch_pipelines.incidents.checks import CHECKS, NO_GPU_COUNT, cleared_by_all, subject_of
from tailwatch_pipelines.incidents.evidence import meets
from tailwatch_pipelines.incidents.losses import Price, losses, share_within
from tailwatch_pipelines.incidents.results import Culprit, Death, Diagnosis, Event, Incident
from tailwatch_pipelines.incidents.runbooks import RUNBOOKS
from tailwatch_pipelines.incidents.slowdowns import Slowdown
from tailwatch_pipelines.incidents.thresholds import IncidentThresholds
from tailwatch_pipelines.reports.job import visibility
from tailwatch_pipelines.reports.job.endings import ENDINGS, NO_REMAINS, Ending
from tailwatch_pipelines.reports.job.results import Answer, Attempt, JobVerdict, State
from tailwatch_pipelines.reports.results import Gap
from tailwatch_pipelines.signals.pace import Activity
from tailwatch_pipelines.wording import counted, duration_text

NETWORK_CAUSES = frozenset(check.cause for check in CHECKS)
# Slower steps that no incident accounts for leave the answer open once they cost this share of the job's time.
DOUBTFUL_SHARE = 0.01
# The job's ranks and GPUs are counted in this much of its samples.
GLIMPSE = 2 * MINUTE
SAVE_FIRST = "Before anything is killed, save its ranks' stacks (`py-spy dump`) and the flight recorder's dumps."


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
    # By the wall clock, which the data may be far behind.
    now: datetime | None = None


class Judge:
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
        self.slow_times = [span for one in own for span in self.times_of(one)]
        self.steps = visibility.steps_seen(self.name, span, found.activity, self.slow_times, limits)
        first = (self.steps.seen or span).start
        self.job = Job(telemetry, self.name, Span(first, first + GLIMPSE), span)
        sizes = [
            one.gpus for one in found.diagnoses if one.death and one.incident in self.costs and one.job == self.name
        ]
        self.job.gpu_count = max([self.job.gpu_count, *sizes])
        # Where nothing gave the job's size at a diagnosis's time, that counted one GPU.
        for part in found.diagnoses:
            if part.job == self.name and not part.gpus and part.incident in self.costs:
                seconds = sum(it.lost_gpu_seconds * share_within(Span(it.start, it.end), span) for it in part.intervals)
                self.costs[part.incident] += seconds * max(self.job.gpu_count - 1, 0)
        self.lost = round(sum(self.costs.values()), 1)
        self.links, lacking = self.job.links, visibility.blind_links(self.job, found.observed, span)
        self.minutes, self.gpus = self.steps.minutes(span), self.job.gpus_seen(self.job.gpus)
        self.network_seen = visibility.network_seen(self.job, lacking)
        gaps = visibility.network_gaps(self.job, lacking, has_counters=bool(found.observed.height))
        self.network_gaps = [*found.unread, *gaps]
        self.events = [event for event in found.events if event.harmful and meets(event, self.job)]
        self.deaths = sorted((it for one in own for it in one.deaths if self._is_own(it)), key=lambda it: it.start)
        self.ended_as = ended_as(self.job.stays)
        self.last_step = (self.steps.seen or span).end
        self.foremost = self._foremost(sorted(own, key=lambda one: -self.costs[one.id]))
        rest = sorted((one for one in own if one not in self.foremost), key=lambda one: -self.costs[one.id])
        self.incidents = [*self.foremost, *rest]

    def _foremost(self, incidents: list[Incident]) -> list[Incident]:
        """What killed or stopped the job, or else what still slows it. A fault that was over by then is not why."""
        if self.ending or self.last_death:
            return [one for one in incidents if self.last_death in one.deaths]
        still = [one for one in incidents if self.attempt.end is None and self.is_lasting(one)]
        return [one for one in incidents if self._is_stall(one)] or still or incidents

    def _is_stall(self, incident: Incident) -> bool:
        own = (one for one in self.found.diagnoses if (one.job, one.incident) == (self.name, incident.id))
        return incident.cause == "hang" or any(one.kind == "stall" for one in own)

    def is_lasting(self, incident: Incident) -> bool:
        """No healthy step was seen after it."""
        return (self.last_step - self.times_of(incident)[-1].end).total_seconds() < self.limits.recovery_seconds

    @cached_property
    def slowdown_now(self) -> float | None:
        """Of a job that has not ended."""
        lasting = {one.id for one in self.foremost if self.attempt.end is None and self.is_lasting(one)}
        own = [one for one in self.found.diagnoses if one.job == self.name and one.incident in lasting]
        return max(own, key=lambda one: one.last_seen).slowdown if own else None

    @cached_property
    def allocation(self) -> Span | None:
        return hull(map(Span, self.job.stays["start"], self.job.stays["end"]))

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
        for stall in (one for one in self.incidents if self.state == "hung" and one.slowdown is None):
            if stall.cause != "hang":
                return f"Restart the job. {RUNBOOKS[stall.cause].drain}"
            culprit = origin(stall)
            return f"{SAVE_FIRST} Then cancel the job, and restart it from its checkpoint" + (
                f" without {culprit.device}." if culprit else "."
            )
        return None

    def times_of(self, incident: Incident) -> list[Span]:
        own = [Span(one.start, one.end) for one in incident.intervals if one.job == self.name]
        whole = Span(incident.start, incident.end or self.span.end)
        return list(filter(None, map(self.span.within, own))) or [self.span.within(whole) or whole]

    @cached_property
    def unaccounted(self) -> list[Slowdown]:
        """Diagnosis lets these pass: they look like more work, or like a neighbour's share of a link."""
        return self.steps.slower_outside(self.slow_times)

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
        elif event := self._beside_slower_steps():
            message = f"it {visibility.slower_text(self.unaccounted)}, and meanwhile {event.summary}"
            fix = "That is too little to accuse. Look at whether it comes back."
            doubts.append(Gap(kind="slower_steps", device=event.device, message=message, fix=fix))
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

    def _beside_slower_steps(self) -> Event | None:
        slower = [span_of(one.start, one.end) for one in self.unaccounted]
        meanwhile = (one for one in self.found.events if Span(one.start, one.end or self.span.end).overlaps(*slower))
        return next((one for one in meanwhile if meets(one, self.job)), None)

    @cached_property
    def state(self) -> State:
        if self.ending or self.last_death:
            return self.last_death.state if self.last_death else "failed"
        if any(map(self._is_stall, self.incidents)):
            return "hung"
        return "slow" if self.incidents else "unknown" if self.doubts else "healthy"

    @cached_property
    def network(self) -> Answer:
        return self._network_in(self.incidents)

    @cached_property
    def foremost_network(self) -> Answer:
        return self._network_in(self.foremost)

    def _network_in(self, incidents: Sequence[Incident]) -> Answer:
        deaths = (death for one in incidents for death in one.deaths if self._is_own(death))
        if any(one.cause in NETWORK_CAUSES for one in incidents) or any(one.network == "yes" for one in deaths):
            return "yes"
        if not self.links and not self.network_gaps:
            return "no"
        is_cleared = all(map(self._clears_network, incidents))
        if (last := self.last_death or self.ending) and is_cleared:
            return last.network
        if self.doubts or (self.network_gaps and not incidents):
            return "unknown"
        return "no" if is_cleared else "unknown"

    def _clears_network(self, incident: Incident) -> bool:
        """Transfers kept their speed, or a host is to blame while the fabric was watched. A change may be either's."""
        if any(note.startswith("the network:") for note in incident.ruled_out):
            return True
        if incident.deaths:
            return all(one.network == "no" for one in incident.deaths)
        return incident.cause in ("straggler", "hang") and origin(incident) is not None and not self.network_gaps

    def cost_text(self, gpu_seconds: float) -> str:
        return Price.of(self.limits).text(gpu_seconds) if self.job.gpu_count else duration_text(gpu_seconds)

    def ruled_out(self) -> list[str]:
        """A cause is ruled out only if it is for every incident."""
        witnesses = [one.ruled_out for one in self.incidents]
        shared = cleared_by_all(chain(*witnesses), witnesses)
        notes = {note if subject_of(note) == "coincidence" else subject_of(note): note for note in shared}
        if not self.links and not self.network_gaps:
            notes["the network"] = "the network: it ran on one host, so its collectives crossed no link"
        elif self.state == "healthy" and self.network == "no":
            notes["the network"] = f"the network: its {counted(len(self.links), 'link')} were watched, and cost nothing"
        if self.state == "healthy":
            notes["pace"] = "a lasting slowdown: apart from lone long steps and restarts, it kept its own pace"
        return list(notes.values())

    def misdated(self, attempts: Sequence[Attempt]) -> Iterator[Gap]:
        """Steps with no placement, beside a placement with no steps, are mostly one run by two clocks."""
        fix = (
            "If the log and the scheduler keep different time zones, print sacct's times in the log's (TZ=ZONE sacct) "
            "and give that as `--timezone`; or give a log whose lines have dates."
        )
        for other in [one for one in attempts if not one.timed][-1:] if self.job.stays.is_empty() else ():
            apart = duration_text(abs((other.start - self.attempt.start).total_seconds()))
            message = f"its steps lie outside its allocation, which began {apart} from them"
            yield Gap(kind="no_overlap", message=message, fix=fix)
        # GPUs' labels may begin late or end early. A scheduler's word does not.
        scheduled = self.job.stays.filter(pl.col("gpu").is_null()).height
        outside = (
            self.steps.seen.without([self.allocation]) if scheduled and self.allocation and self.steps.seen else []
        )
        if (seconds := sum(one.seconds for one in outside)) > visibility.LONGEST_HOLE_SECONDS:
            message = f"{duration_text(seconds)} of its steps lie outside its allocation, as by a wrong time zone"
            yield Gap(kind="no_overlap", message=message, fix=fix)

    def unheard(self) -> Iterator[Gap]:
        """Files and a stopped feed say nothing of now."""
        silent = ((self.found.now or self.span.end) - self.span.end).total_seconds()
        if self.attempt.end is None and self.state in ("healthy", "slow") and silent > visibility.LONGEST_HOLE_SECONDS:
            message = f"it has not ended, and nothing is known of it for the last {duration_text(silent)}: it may hang"
            fix = "Give a fresh log and sacct output, and its counters up to now."
            yield Gap(kind="stale", message=message, fix=fix)

    def not_seen(self) -> list[Gap]:
        gaps = [
            *([NO_REMAINS] if self.ending else []),
            *self.doubts,
            *visibility.late_counters(self.job, self.found.observed, self.span),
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


def ended_as(stays: pl.DataFrame) -> str:
    states = stays.sort("end")["state"].drop_nulls()
    return str(states[-1]).partition(" ")[0] if len(states) else ""


def origin(incident: Incident) -> Culprit | None:
    return next((culprit for culprit in incident.culprits if culprit.role == "origin"), None)


def cause_text(incident: Incident) -> str:
    """Such as "a PFC storm from node07 mlx5_0"."""
    if incident.cause == "unexplained":
        return "an unexplained slowdown"
    return incident.summary.partition(" by ")[2] or RUNBOOKS[incident.cause].title.lower()
