"""Alerts, and acknowledging them."""

from typing import Annotated

from fastapi import APIRouter, HTTPException, Query
from pydantic import BaseModel, ConfigDict, Field

from tailwatch.alerts.ledger import ALERTS, OPEN, Ledger
from tailwatch.alerts.model import Acknowledgement, Alert, State
from tailwatch.api.dependencies import Page, PagingDep, Problem, ServiceDep, SpanDep
from tailwatch.options import Kind

router = APIRouter(
    prefix="/api/v1/alerts", tags=["alerts"], responses={404: {"model": Problem, "description": "No such alert."}}
)


class Remark(BaseModel):
    model_config = ConfigDict(extra="forbid")

    by: str | None = Field(default=None, max_length=200)
    comment: str | None = Field(default=None, max_length=2000)


@router.get("")
def list_alerts(
    service: ServiceDep,
    span: SpanDep,
    paging: PagingDep,
    state: Annotated[State | None, Query()] = None,
    kind: Annotated[Kind | None, Query()] = None,
    incident_id: str | None = None,
) -> Page[Alert]:
    """Firing and resolved alerts, those of old data included."""

    def wanted(alert: Alert) -> bool:
        matches = state in (None, alert.state) and kind in (None, alert.kind)
        return matches and incident_id in (None, alert.incident_id) and alert.start < span.end

    among = OPEN if state == "firing" else span
    items, following = service.store.results.page(
        ALERTS, Alert, among, cursor=paging.cursor, limit=paging.limit, keep=wanted
    )
    return Page(items=items, next=following)


@router.get("/{id}")
def get_alert(service: ServiceDep, id: str) -> Alert:
    """One alert."""
    return _found(service.store.results.get(ALERTS, Alert, id))


@router.post("/{id}/acknowledge")
def acknowledge(service: ServiceDep, id: str, remark: Remark | None = None) -> Alert:
    """Say that someone is on it. It keeps firing, but nobody is reminded of it."""
    said = remark or Remark()
    acknowledgement = Acknowledgement(time=service.clock(), by=said.by, comment=said.comment)
    return _found(Ledger(service.store).acknowledge(id, acknowledgement))


@router.delete("/{id}/acknowledge")
def unacknowledge(service: ServiceDep, id: str) -> Alert:
    """Take an acknowledgement back."""
    return _found(Ledger(service.store).acknowledge(id, None))


def _found(alert: Alert | None) -> Alert:
    if alert is None:
        raise HTTPException(404, "there is no such alert")
    return alert
