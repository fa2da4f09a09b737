"""Every attempt of every job, with what its incidents say of it. A report takes too long to make for each."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Literal

import polars as pl

from tailwatch.jobs import attempts
from tailwatch.listing import INCIDENT_DIGESTS, Entry, IncidentDigest, at_place, facets
from tailwatch.service import Service
from tailwatch_pipelines.fabric.scopes import Names
from tailwatch_pipelines.history import LATEST, Span
from tailwatch_pipelines.incidents.losses import share_within
from tailwatch_pipelines.incidents.results import Death, Incident, Interval
from tailwatch_pipelines.job_states import FAILURES
from tailwatch_pipelines.reports.job.results import Attempt, Brief, Trouble

JobState = Literal["running", "ended", "slow", "hung", "failed"]


def listed_jobs(
    service: Service, name: str | None, device: str | None, port: str | None
) -> dict[str, tuple[Entry, Attempt]]:
    """By their entries' ids. With a device, those on it, on a host cabled to it, or slowed by it."""
    incidents: defaultdict[str, list[IncidentDigest]] = defaultdict(list)
    for one in INCIDENT_DIGESTS.of(service.store.results):
        for job in {part.job for part in _parts(one.incident)}:
            incidents[job].append(one)
    stays = service.history().tenancies()
    endings = stays.drop_nulls("state").select("job", "end", "state").unique().sort("end").rows_by_key("job")
    near = stays.filter(pl.col("host").is_in(_hosts_at(service, stays, device, port))) if device else stays.clear()
    visits, blamed = near.select("job", "start", "end").unique().rows_by_key("job"), set(at_place(device, port))
    found = {}
    for attempt in attempts(service, name):
        span = attempt.span
        own = [one for one in incidents[attempt.job] if _touches(one.incident, attempt.job, span)]
        was_there = any(Span(*visit).overlaps(span) for visit in visits.get(attempt.job, ()))
        if not device or was_there or any(blamed.issubset(one.entry.facets) for one in own):
            states = [state for end, state in endings.get(attempt.job, ()) if span.start < end <= span.end]
            brief = _brief(attempt, [one.incident for one in own], states[-1].partition(" ")[0] if states else "")
            entry = _entry(attempt, brief, any(one.entry.until == LATEST for one in own))
            found[entry.id] = entry, attempt.model_copy(update={"brief": brief})
    return found


def _hosts_at(service: Service, stays: pl.DataFrame, device: str, port: str | None) -> list[str]:
    fabric = service.history().fabric(LATEST)
    named = Names({*fabric.ends, *stays["host"].unique()}).named(device)
    ends = (end for name in named & fabric.switches for end in fabric.ends[name] if port in (None, end.port))
    return [*named, *(end.peer_device for end in ends)]


def _parts(incident: Incident) -> list[Interval | Death]:
    return [*incident.intervals, *incident.deaths]


def _touches(incident: Incident, job: str, span: Span) -> bool:
    return any(part.job == job and span.start <= part.end and part.start < span.end for part in _parts(incident))


def _brief(attempt: Attempt, own: Sequence[Incident], ended_as: str) -> Brief:
    intervals = (it for one in own for it in one.intervals if it.job == attempt.job)
    lost = sum(it.lost_gpu_seconds * share_within(Span(it.start, it.end), attempt.span) for it in intervals)
    return Brief(
        trouble=_trouble(attempt, own, ended_as),
        causes=sorted({one.cause for one in own}),
        incidents=len(own),
        lost_gpu_seconds=round(lost, 1),
        gpus_unknown=any(attempt.job in one.gpus_unknown for one in own),
    )


def _trouble(attempt: Attempt, own: Sequence[Incident], ended_as: str) -> Trouble | None:
    deaths = [death for one in own for death in one.deaths if death.job == attempt.job]
    last = max(deaths, key=lambda death: death.start, default=None)
    if last and last.ends(attempt.span):
        return last.state
    if ended_as in FAILURES:
        return "failed"
    return "hung" if any(one.cause == "hang" for one in own) else "slow" if own else None


def _entry(job: Attempt, brief: Brief, is_suffering: bool) -> Entry:
    urgency = 2 * is_suffering + (job.end is None)
    passes = facets(cause=brief.causes, state=("ended" if job.end else "running", brief.trouble))
    return Entry(f"{job.job} {job.attempt}", job.start, job.end or LATEST, passes, urgency, brief.lost_gpu_seconds)
