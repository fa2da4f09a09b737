"""Incidents with their cost and runbooks, and the events on ports and GPUs."""

from typing import Annotated, Literal

from fastapi import APIRouter, Query
from pydantic import BaseModel

from tailwatch.api.dependencies import NOT_FOUND, Page, ServiceDep, SortingDep, SpanDep, or_404
from tailwatch.api.parameters import one_of
from tailwatch.jobs import events_met
from tailwatch.listing import EVENT_DIGESTS, INCIDENT_DIGESTS, at_place, facets, matching
from tailwatch.monitor.events import EVENT_KINDS, EVENTS
from tailwatch.monitor.incidents import INCIDENTS
from tailwatch_pipelines.incidents.losses import Loss, losses
from tailwatch_pipelines.incidents.results import Cause, Event, Incident
from tailwatch_pipelines.incidents.runbooks import RUNBOOKS, Runbook

router = APIRouter(tags=["incidents"])


@router.get("/api/v1/incidents")
def incidents(
    service: ServiceDep,
    span: SpanDep,
    paging: SortingDep,
    job: str | None = None,
    cause: Cause | None = None,
    device: Annotated[str | None, Query(description="A switch or host among the culprits.")] = None,
    state: Literal["open", "ended"] | None = None,
    port: Annotated[str | None, Query(description="A culprit's port, or the one at its cable's other end.")] = None,
) -> Page[Incident]:
    """The incidents that were under way at some time between `from` and `to`."""
    entries = (one.entry for one in INCIDENT_DIGESTS.of(service.store.results))
    wanted = facets(job=job, cause=cause, state=state) + at_place(device, port)
    return paging.stored(service, INCIDENTS, Incident, matching(entries, span, wanted))


@router.get("/api/v1/incidents/{id}", responses=NOT_FOUND)
def incident(id: str, service: ServiceDep) -> Incident:
    """An incident keeps its id while late data revises it."""
    return or_404(
        service.store.results.get(INCIDENTS, Incident, id),
        "no such incident: it may have been withdrawn, or joined to another",
    )


class Losses(BaseModel):
    items: list[Loss]


@router.get("/api/v1/idle")
def idle(
    service: ServiceDep, span: SpanDep, job: str | None = None, cause: Cause | None = None, device: str | None = None
) -> Losses:
    """GPU time lost above the baseline, by job, cause and origin, the largest first. An incident that lies partly
    between `from` and `to` counts in proportion. `cost` needs the setting `incidents.gpu_hour_price`."""
    incidents = (one.incident for one in INCIDENT_DIGESTS.of(service.store.results))
    found = losses(incidents, span, service.settings.incidents.gpu_hour_price)
    return Losses(
        items=[
            one
            for one in found
            if job in (None, one.job) and cause in (None, one.cause) and device in (None, one.device)
        ]
    )


@router.get("/api/v1/runbooks")
def runbooks() -> Page[Runbook]:
    return Page(items=list(RUNBOOKS.values()), next=None)


@router.get("/api/v1/runbooks/{cause}")
def runbook(cause: Cause) -> Runbook:
    """The next check, and how to drain, mend and verify. An incident's `runbook` is this route."""
    return RUNBOOKS[cause]


@router.get("/api/v1/events")
def events(
    service: ServiceDep,
    span: SpanDep,
    paging: SortingDep,
    kind: Annotated[str | None, one_of(EVENT_KINDS)] = None,
    device: str | None = None,
    port: str | None = None,
    harmful: bool | None = None,
    state: Literal["open", "ended"] | None = None,
    job: Annotated[str | None, Query(description="Only those on its GPUs and paths while it ran.")] = None,
) -> Page[Event]:
    """The events that were under way at some time between `from` and `to`."""
    harm = None if harmful is None else "harmful" if harmful else "harmless"
    wanted = facets(cause=kind, state=(state, harm)) + at_place(device, port)
    entries = matching(EVENT_DIGESTS.of(service.store.results), span, wanted)
    if job:
        met = {event.id for event in events_met(service, job)}
        entries = [one for one in entries if one.id in met]
    return paging.stored(service, EVENTS, Event, entries)


@router.get("/api/v1/events/{id}", responses=NOT_FOUND)
def event(id: str, service: ServiceDep) -> Event:
    return or_404(service.store.results.get(EVENTS, Event, id), "no such event")
