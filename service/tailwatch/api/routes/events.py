"""Conditions on ports and GPUs, whether or not a job suffers."""

from typing import Literal

from fastapi import APIRouter, HTTPException

from tailwatch.api.dependencies import Page, PagingDep, Problem, ServiceDep, SpanDep
from tailwatch.monitor.events import EVENTS
from tailwatch_pipelines.incidents.results import Event

router = APIRouter(tags=["events"])


@router.get("/api/v1/events")
def events(
    service: ServiceDep,
    span: SpanDep,
    paging: PagingDep,
    kind: str | None = None,
    device: str | None = None,
    port: str | None = None,
    harmful: bool | None = None,
    state: Literal["open", "ended"] | None = None,
) -> Page[Event]:
    """The events that were under way at some time between `from` and `to`."""

    def keep(event: Event) -> bool:
        return (
            kind in (None, event.kind)
            and device in (None, event.device)
            and port in (None, event.port)
            and harmful in (None, event.harmful)
            and state in (None, "ended" if event.end else "open")
        )

    items, following = service.store.results.page(
        EVENTS, Event, span, cursor=paging.cursor, limit=paging.limit, keep=keep
    )
    return Page(items=items, next=following)


@router.get("/api/v1/events/{id}", responses={404: {"model": Problem}})
def event(id: str, service: ServiceDep) -> Event:
    if found := service.store.results.get(EVENTS, Event, id):
        return found
    raise HTTPException(404, "no such event")
