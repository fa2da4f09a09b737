"""Alerts as server-sent events."""

import asyncio
import signal
import time
from collections.abc import AsyncIterator
from datetime import datetime
from typing import Annotated

from fastapi import APIRouter, Depends, Header, Query
from fastapi.concurrency import run_in_threadpool
from fastapi.sse import EventSourceResponse, ServerSentEvent

from tailwatch.alerts.ledger import ALERTS, Ledger
from tailwatch.alerts.model import Alert
from tailwatch.api.dependencies import ServiceDep
from tailwatch.service import Service
from tailwatch_pipelines.formats.times import parse_time

router = APIRouter(tags=["alerts"])

POLL_SECONDS = 1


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
    follower, began = _Follower(service, since), time.monotonic()
    yield ServerSentEvent(comment="connected")
    while not _is_stopping():
        for event in await run_in_threadpool(follower.news):
            yield event
        if seconds is not None and time.monotonic() - began >= seconds:
            return
        await asyncio.sleep(POLL_SECONDS)


class _Follower:
    def __init__(self, service: Service, since: datetime | None) -> None:
        self._store = service.store
        self._since = since
        self._firing: dict[str, object] = {}

    def news(self) -> list[ServerSentEvent]:
        # Under the lock no write is half done, so none can turn up later with an earlier time.
        with self._store.database.write_lock:
            now = self._store.clock()
        written = self._store.results.written_since(ALERTS, Alert, self._since) if self._since else []
        ledger = Ledger(self._store)
        alerts = {alert.id: alert for alert in [*written, *ledger.firing()]}
        alerts |= ledger.get(self._firing.keys() - alerts.keys())
        events = [("alert", a.model_dump_json()) for a in alerts.values() if self._firing.get(a.id) != _gist(a)]
        events += [("withdrawn", f'{{"id":"{id}"}}') for id in self._firing.keys() - alerts.keys()]
        self._since, self._firing = now, {alert.id: _gist(alert) for alert in alerts.values() if alert.firing}
        return [ServerSentEvent(event=name, raw_data=data, id=now.isoformat()) for name, data in events]


def _gist(alert: Alert) -> object:
    """A cost that creeps up is no news."""
    return alert.model_dump(
        include={"state", "cause", "jobs", "places", "members", "live", "acknowledged", "silenced_by"}
    )


def _is_stopping() -> bool:
    """Uvicorn waits for open responses before it tells the app of a shutdown. Its signal handler knows sooner."""
    server = getattr(signal.getsignal(signal.SIGTERM), "__self__", None)
    return bool(getattr(server, "should_exit", False))
