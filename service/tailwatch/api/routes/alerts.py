"""Alerts: listing, acknowledging, silencing and streaming them."""

import asyncio
import signal
import time
import uuid
from collections.abc import AsyncIterator
from datetime import datetime, timedelta
from typing import Annotated

from fastapi import APIRouter, Depends, Header, Query
from fastapi.concurrency import run_in_threadpool
from fastapi.sse import EventSourceResponse, ServerSentEvent
from pydantic import BaseModel, ConfigDict, Field

from tailwatch.alerts.ledger import ALERTS, SILENCES, Ledger
from tailwatch.alerts.model import Acknowledgement, Alert, Matchers, Silence, SilenceState, State
from tailwatch.api.dependencies import NOT_FOUND, Page, ServiceDep, SortingDep, SpanDep, or_404
from tailwatch.listing import ALERT_DIGESTS, SILENCE_DIGESTS, facets, matching, silence_entries
from tailwatch.monitor.verdicts.evidence import Evidence
from tailwatch.options import Kind
from tailwatch.service import Service
from tailwatch_pipelines.errors import InputError
from tailwatch_pipelines.fabric.scopes import Names
from tailwatch_pipelines.formats.times import parse_time
from tailwatch_pipelines.wording import natural

router = APIRouter(tags=["alerts"])
# Every silence ends, so that a forgotten one cannot hide faults for good.
LONGEST = timedelta(days=366)
POLL_SECONDS = 1


class Remark(BaseModel):
    model_config = ConfigDict(extra="forbid")

    by: str | None = Field(default=None, max_length=200)
    comment: str | None = Field(default=None, max_length=2000)


@router.get("/api/v1/alerts")
def list_alerts(
    service: ServiceDep,
    span: SpanDep,
    paging: SortingDep,
    state: Annotated[State | None, Query()] = None,
    kind: Annotated[Kind | None, Query()] = None,
    incident_id: str | None = None,
    job: str | None = None,
    device: Annotated[str | None, Query(description="A host or switch that it blames.")] = None,
    cause: str | None = None,
) -> Page[Alert]:
    """Firing and resolved alerts, those of old data included."""
    wanted = facets(state=state, kind=kind, incident=incident_id, job=job, device=device, cause=cause)
    return paging.stored(service, ALERTS, Alert, matching(ALERT_DIGESTS.of(service.store.results), span, wanted))


@router.get("/api/v1/alerts/{id}", responses=NOT_FOUND)
def get_alert(service: ServiceDep, id: str) -> Alert:
    """One alert."""
    return or_404(service.store.results.get(ALERTS, Alert, id), "there is no such alert")


@router.post("/api/v1/alerts/{id}/acknowledge", responses=NOT_FOUND)
def acknowledge(service: ServiceDep, id: str, remark: Remark | None = None) -> Alert:
    """Say that someone is on it. It keeps firing, but nobody is reminded of it. Earlier notes are kept."""
    said = remark or Remark()
    acknowledgement = Acknowledgement(time=service.clock(), by=said.by, comment=said.comment)
    return or_404(Ledger(service.store).acknowledge(id, acknowledgement), "there is no such alert")


@router.delete("/api/v1/alerts/{id}/acknowledge", responses=NOT_FOUND)
def unacknowledge(service: ServiceDep, id: str) -> Alert:
    """Take an acknowledgement back."""
    return or_404(Ledger(service.store).acknowledge(id, None), "there is no such alert")


class NewSilence(Remark, Matchers):
    start: str | int | float | None = None
    """ISO 8601, or epoch s, ms, us or ns. By default now."""
    end: str | int | float | None = None
    """The same. Give this or `hours`."""
    hours: float | None = Field(default=None, gt=0, le=LONGEST / timedelta(hours=1))


@router.get("/api/v1/silences")
def list_silences(
    service: ServiceDep,
    span: SpanDep,
    paging: SortingDep,
    active: bool = False,
    state: Annotated[SilenceState | None, Query()] = None,
    job: Annotated[str | None, Query(description="One that it names, or that its alert does.")] = None,
    device: Annotated[str | None, Query(description="The same, for a host or switch.")] = None,
    cause: Annotated[str | None, Query(description="Its alert's cause, or one of its `kinds`.")] = None,
) -> Page[Silence]:
    """Past, present and planned silences. With `active`, only those that have yet to end."""
    now, results = service.clock(), service.store.results
    silences = {one.id: one for one in SILENCE_DIGESTS.of(results) if not active or one.end > now}
    entries = silence_entries(silences.values(), ALERT_DIGESTS.of(results), now, job, device)
    found = matching(entries, span, facets(state=state, job=job, device=device, cause=cause))
    return paging.page(
        found, lambda ids: [silences[id].model_copy(update={"state": silences[id].state_at(now)}) for id in ids]
    )


@router.post("/api/v1/silences", status_code=201)
def add_silence(service: ServiceDep, new: NewSilence) -> Silence:
    """Keep alerts from being sent. They are still listed, and sent if they fire when it ends."""
    if not (new.alert_id or new.kinds or new.devices or new.jobs):
        raise InputError("say what to silence: alert_id, kinds, devices or jobs")
    alert = service.store.results.get(ALERTS, Alert, new.alert_id) if new.alert_id else None
    if new.alert_id and not alert:
        raise InputError("alert_id: there is no such alert")
    start, end = _period(new, service.clock())
    silence = Silence(
        **new.model_dump(exclude={"start", "end", "hours"}),
        id=f"silence-{uuid.uuid4().hex[:12]}",
        start=start,
        end=end,
        alert_title=alert.title if alert else None,
        unmatched=_known_names(service).unmatched(*new.devices, *new.jobs),
    )
    service.store.results.put(SILENCES, [silence])
    Ledger(service.store).apply_silences()
    return silence


class Reach(BaseModel):
    names: list[str] = Field(description="The known devices and jobs that it names.")
    unmatched: list[str] = Field(description="The parts of `devices` and `jobs` that name none.")
    alerts: list[Alert] = Field(description="The firing alerts that it would cover.")


@router.post("/api/v1/silences/preview")
def preview_silence(service: ServiceDep, matchers: Matchers) -> Reach:
    """What a silence with these matchers would cover now. Nothing is stored."""
    known, scopes = _known_names(service), [*matchers.devices, *matchers.jobs]
    return Reach(
        names=sorted(known.in_scope(*scopes), key=natural),
        unmatched=known.unmatched(*scopes),
        alerts=list(filter(matchers.covers, Ledger(service.store).firing())),
    )


def _known_names(service: Service) -> Names:
    evidence = Evidence(service.store, service.history(), service.settings.regressions)
    return evidence.known_names(service.store.watermark() or service.clock(), aliases=False)


@router.delete("/api/v1/silences/{id}", responses=NOT_FOUND)
def end_silence(service: ServiceDep, id: str) -> Silence:
    """End a silence now. It stays in the list."""
    silence, now = or_404(service.store.results.get(SILENCES, Silence, id), "there is no such silence"), service.clock()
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


async def _resumes_from(
    last_event_id: Annotated[str | None, Header(description="Also send what changed since this event.")] = None,
) -> datetime | None:
    return parse_time(last_event_id) if last_event_id else None


@router.get("/api/v1/stream", response_class=EventSourceResponse)
async def stream(
    service: ServiceDep,
    since: Annotated[datetime | None, Depends(_resumes_from)],
    seconds: Annotated[float | None, Query(ge=0, le=86_400, description="End after this long.")] = None,
) -> AsyncIterator[ServerSentEvent]:
    """An `alert` event for each firing alert, then one whenever an alert changes, and a `withdrawn` event with the
    id of a firing one that is no longer listed."""
    subscriber, began = _Subscriber(service, since), time.monotonic()
    yield ServerSentEvent(comment="connected")
    while not _is_stopping():
        for event in await run_in_threadpool(subscriber.updates):
            yield event
        if seconds is not None and time.monotonic() - began >= seconds:
            return
        await asyncio.sleep(POLL_SECONDS)


class _Subscriber:
    def __init__(self, service: Service, since: datetime | None) -> None:
        self._store = service.store
        self._since = since
        self._firing: dict[str, object] = {}

    def updates(self) -> list[ServerSentEvent]:
        # Under the lock no write is half done, so none can turn up later with an earlier time.
        with self._store.database.write_lock:
            now = self._store.clock()
        written = self._store.results.written_since(ALERTS, Alert, self._since) if self._since else []
        ledger = Ledger(self._store)
        alerts = {alert.id: alert for alert in [*written, *ledger.firing()]}
        alerts |= ledger.get(self._firing.keys() - alerts.keys())
        events = [("alert", a.model_dump_json()) for a in alerts.values() if self._firing.get(a.id) != _essentials(a)]
        events += [("withdrawn", f'{{"id":"{id}"}}') for id in self._firing.keys() - alerts.keys()]
        self._since, self._firing = now, {alert.id: _essentials(alert) for alert in alerts.values() if alert.firing}
        return [ServerSentEvent(event=name, raw_data=data, id=now.isoformat()) for name, data in events]


def _essentials(alert: Alert) -> object:
    """The fields whose change is worth an event. The cost, which grows all the time, is not one."""
    return alert.model_dump(
        include={"state", "cause", "jobs", "places", "members", "live", "acknowledged", "silenced_by"}
    )


def _is_stopping() -> bool:
    """Uvicorn waits for open responses before it tells the app of a shutdown. Its signal handler knows sooner."""
    server = getattr(signal.getsignal(signal.SIGTERM), "__self__", None)
    return bool(getattr(server, "should_exit", False))
