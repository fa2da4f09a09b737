"""Sustained slowdowns of jobs, each with its cause, culprits and cost."""

from typing import Annotated, Literal

from fastapi import APIRouter, HTTPException, Query

from tailwatch.api.dependencies import Page, PagingDep, Problem, ServiceDep, SpanDep
from tailwatch.monitor.incidents import INCIDENTS
from tailwatch_pipelines.incidents.results import Cause, Incident

router = APIRouter(tags=["incidents"])


@router.get("/api/v1/incidents")
def incidents(
    service: ServiceDep,
    span: SpanDep,
    paging: PagingDep,
    job: str | None = None,
    cause: Cause | None = None,
    device: Annotated[str | None, Query(description="A switch or host among the culprits.")] = None,
    state: Literal["open", "ended"] | None = None,
) -> Page[Incident]:
    """The incidents that were under way at some time between `from` and `to`."""

    def keep(incident: Incident) -> bool:
        devices = {name for culprit in incident.culprits for name in (culprit.device, culprit.host)}
        return (
            (job is None or job in incident.jobs)
            and cause in (None, incident.cause)
            and (device is None or device in devices)
            and state in (None, "ended" if incident.end else "open")
        )

    items, following = service.store.results.page(
        INCIDENTS, Incident, span, cursor=paging.cursor, limit=paging.limit, keep=keep
    )
    return Page(items=items, next=following)


@router.get("/api/v1/incidents/{id}", responses={404: {"model": Problem}})
def incident(id: str, service: ServiceDep) -> Incident:
    """An incident keeps its id while late data revises it."""
    if found := service.store.results.get(INCIDENTS, Incident, id):
        return found
    raise HTTPException(404, "no such incident: it may have been withdrawn, or joined to another")
