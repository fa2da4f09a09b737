"""Silences and maintenance windows."""

import uuid
from datetime import datetime, timedelta

from fastapi import APIRouter, HTTPException
from pydantic import Field

from tailwatch.alerts.ledger import ALERTS, SILENCES, Ledger
from tailwatch.alerts.model import Alert, Matchers, Silence
from tailwatch.api.dependencies import Page, PagingDep, Problem, ServiceDep, SpanDep
from tailwatch.api.routes.alerts import Remark
from tailwatch_pipelines.errors import InputError
from tailwatch_pipelines.formats.times import parse_time

router = APIRouter(
    prefix="/api/v1/silences", tags=["alerts"], responses={404: {"model": Problem, "description": "No such silence."}}
)

# Every silence ends, so that a forgotten one cannot hide faults for good.
LONGEST = timedelta(days=366)


class NewSilence(Remark, Matchers):
    start: str | int | float | None = None
    """ISO 8601, or epoch s, ms, us or ns. By default now."""
    end: str | int | float | None = None
    """The same. Give this or `hours`."""
    hours: float | None = Field(default=None, gt=0, le=LONGEST / timedelta(hours=1))


@router.get("")
def list_silences(service: ServiceDep, span: SpanDep, paging: PagingDep, active: bool = False) -> Page[Silence]:
    """Past, present and planned silences. With `active`, only those that have yet to end."""
    now = service.clock()
    items, following = service.store.results.page(
        SILENCES, Silence, span, cursor=paging.cursor, limit=paging.limit, keep=lambda s: not active or s.end > now
    )
    return Page(items=items, next=following)


@router.post("", status_code=201)
def add_silence(service: ServiceDep, new: NewSilence) -> Silence:
    """Keep alerts from being sent. They are still listed, and sent if they fire when it ends."""
    if not (new.alert_id or new.kinds or new.devices or new.jobs):
        raise InputError("say what to silence: alert_id, kinds, devices or jobs")
    if new.alert_id and not service.store.results.get(ALERTS, Alert, new.alert_id):
        raise InputError("alert_id: there is no such alert")
    start, end = _period(new, service.clock())
    fields = new.model_dump(exclude={"start", "end", "hours"})
    silence = Silence(id=f"silence-{uuid.uuid4().hex[:12]}", start=start, end=end, **fields)
    service.store.results.put(SILENCES, [silence])
    Ledger(service.store).apply_silences()
    return silence


@router.delete("/{id}")
def end_silence(service: ServiceDep, id: str) -> Silence:
    """End a silence now. It stays in the list."""
    silence, now = service.store.results.get(SILENCES, Silence, id), service.clock()
    if silence is None:
        raise HTTPException(404, "there is no such silence")
    ended = silence.model_copy(update={"start": min(silence.start, now), "end": min(silence.end, now)})
    service.store.results.put(SILENCES, [ended])
    Ledger(service.store).apply_silences()
    return ended


def _period(new: NewSilence, now: datetime) -> tuple[datetime, datetime]:
    if (new.end is None) == (new.hours is None):
        raise InputError("give either end or hours")
    start = now if new.start is None else parse_time(str(new.start))
    if start > now + LONGEST:
        raise InputError(f"a silence may start at most {LONGEST.days} days ahead")
    end = start + timedelta(hours=new.hours) if new.hours else parse_time(str(new.end))
    if end <= max(start, now):
        raise InputError("the end must be after the start, and in the future")
    if end - start > LONGEST:
        raise InputError(f"a silence may last at most {LONGEST.days} days")
    return start, end
