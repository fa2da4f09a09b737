"""What happened to one attempt of a job, in order of time."""

from collections.abc import Iterator
from datetime import timedelta

from tailwatch_pipelines.conditions.changes import changes_for
from tailwatch_pipelines.conditions.telemetry import moment
from tailwatch_pipelines.fabric.placement import given_up
from tailwatch_pipelines.history import MINUTE
from tailwatch_pipelines.incidents.evidence import change_text
from tailwatch_pipelines.incidents.results import Incident
from tailwatch_pipelines.job_states import COMPLETED, STOPPED
from tailwatch_pipelines.reports.job.judgement import Judge, cause_text, origin
from tailwatch_pipelines.reports.job.results import Entry
from tailwatch_pipelines.reports.job.visibility import slower_text
from tailwatch_pipelines.wording import counted, duration_text, listed

# A storm makes hundreds of events.
MOST_EVENTS = 20


def timeline_of(judge: Judge) -> list[Entry]:
    entries = {(entry.time, entry.summary): entry for entry in _entries(judge)}
    return sorted(entries.values(), key=lambda entry: entry.time)


def _entries(judge: Judge) -> Iterator[Entry]:
    if judge.allocation:
        yield Entry(time=judge.allocation.start, kind="job", summary=f"started on {listed(judge.job.hosts)}")
    if seen := judge.steps.seen and (judge.span.within(judge.steps.seen) or judge.steps.seen):
        usual = judge.steps.usual_seconds
        pace = f"; a step usually takes {duration_text(usual)}" if usual else ""
        yield Entry(time=seen.start, kind="job", summary=f"its first progress is seen{pace}")
        yield Entry(time=seen.end, kind="job", summary="its last progress is seen")
    if judge.allocation and judge.attempt.end:
        how = "finished" if judge.ended_as == COMPLETED else STOPPED.get(judge.ended_as)
        left = "gave up its hosts" if given_up(judge.job.stays) else "is no longer named by any label or pod"
        yield Entry(time=judge.allocation.end, kind="job", summary=f"{how} and {left}" if how else left)
    for incident in (one for one in judge.incidents if not one.deaths):
        yield from _incident_entries(judge, incident)
    for one in judge.unaccounted:
        summary = f"{slower_text([one])}, which was not judged a fault"
        yield Entry(time=moment(one.start), kind="job", summary=summary)
    culprits = {(one.device, one.port) for incident in judge.incidents for one in incident.culprits[:1]}
    ranked = sorted(judge.events, key=lambda one: (bool(one.port), (one.device, one.port) not in culprits, one.start))
    for event in ranked[:MOST_EVENTS]:
        yield Entry(time=event.start, kind="event", device=event.device, summary=event.summary)
    if rest := ranked[MOST_EVENTS:]:
        summary = f"{counted(len(rest), 'more event')} on its paths, at {listed(one.device for one in rest)}"
        yield Entry(time=min(one.start for one in rest), kind="event", summary=summary)
    for change in changes_for(judge.job, judge.span.widened(timedelta(seconds=judge.limits.change_lead_seconds))):
        yield Entry(time=change.time, kind="change", summary=change_text(change))
    for death in judge.deaths:
        yield from (Entry(**dict(one), kind="failure") for one in death.timeline)


def _incident_entries(judge: Judge, incident: Incident) -> Iterator[Entry]:
    times, culprit = judge.times_of(incident), origin(incident)
    device = culprit.device if culprit else None
    evidence = f": {incident.evidence[0].summary}" if incident.evidence else ""
    confidence = f" (confidence {incident.confidence:.0%})" if incident.cause != "unexplained" else ""
    summary = f"{cause_text(incident)} began to cost it time{confidence}{evidence}"
    yield Entry(time=times[0].start, kind="incident", device=device, summary=summary)
    if incident.end and times[-1].end < judge.span.end - MINUTE:
        lasted = duration_text(sum(span.seconds for span in times))
        how = "lasted as long as its steps were seen" if judge.is_lasting(incident) else "was over"
        summary = f"{cause_text(incident)} {how}: in {lasted} it cost {judge.cost_text(judge.costs[incident.id])}"
        yield Entry(time=times[-1].end, kind="incident", device=device, summary=summary)
