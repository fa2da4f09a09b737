"""The devices on which a change hurt. An alert blames them, so that maintenance on them covers it."""

from collections.abc import Iterable, Sequence
from datetime import datetime, timedelta

from tailwatch.monitor.tick import Tick
from tailwatch_pipelines.conditions.changes import changes_for
from tailwatch_pipelines.conditions.telemetry import Job
from tailwatch_pipelines.fabric.scopes import Names
from tailwatch_pipelines.history import INSTANT, MINUTE, Span
from tailwatch_pipelines.incidents.results import Incident
from tailwatch_pipelines.incidents.review import telemetry_of


def changed_devices(tick: Tick, incident: Incident) -> list[str]:
    """Of the change that lies nearest to the incident's start, with its other steps."""
    lead, found = timedelta(seconds=tick.settings.incidents.change_lead_seconds), set()
    for job in _jobs(tick, incident.jobs, incident.start):
        if changes := changes_for(job, job.span.widened(lead, lead)):
            nearest = min(changes, key=lambda one: abs(one.time - incident.start))
            steps = (one for one in changes if (one.kind, one.new) == (nearest.kind, nearest.new))
            found |= _reached(job, [name for step in steps for name in step.scope])
    return sorted(found)


def devices_in_scope(tick: Tick, jobs: Iterable[str], scope: str, time: datetime) -> list[str]:
    return sorted({device for job in _jobs(tick, jobs, time) for device in _reached(job, scope.split(" "))})


def _jobs(tick: Tick, names: Iterable[str], time: datetime) -> list[Job]:
    telemetry, span = telemetry_of(tick.history, tick.watermark, tick.settings.incidents), Span(time, time + MINUTE)
    # A placement says where a job runs, which spares reading its samples on every revision of the alert.
    placed = set(tick.history.tenancies(span)["job"])
    return [Job(telemetry, name, Span(time, time + INSTANT) if name in placed else span, span) for name in names]


def _reached(job: Job, scope: Sequence[str]) -> set[str]:
    """A change to the whole job, or to everything, is taken to be on the job's hosts."""
    named = Names(job.near, [job.name], job.telemetry.history.aliases(job.span)).in_scope(*scope)
    return set(job.hosts) if job.name in named else named & job.near
