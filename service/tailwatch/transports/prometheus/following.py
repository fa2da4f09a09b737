"""The service's task: read a Prometheus' recent past, and then what is new."""

import asyncio
from datetime import datetime, timedelta

import structlog
from pydantic import BaseModel

from tailwatch.errors import OverloadedError
from tailwatch.options import MIB
from tailwatch.service import Service
from tailwatch.transports.prometheus.api import Api, RefusedError, UnavailableError
from tailwatch.transports.prometheus.gaps import Gap, merged
from tailwatch.transports.prometheus.history import Reader, Slice
from tailwatch.transports.prometheus.selectors import discover
from tailwatch_pipelines.formats.counters.prometheus_api import decode_answers
from tailwatch_pipelines.history import Span

log = structlog.get_logger(__name__)

MAX_GAPS_LISTED = 50


class Place(BaseModel):
    """Saved in the transaction of the rows that it stands for."""

    # Everything before it has been read, but for the gaps.
    reached: datetime
    # The latest ones. They are not asked for again.
    gaps: list[Gap] = []


async def follow(service: Service) -> None:
    """An outage shows in the status route, and what it hid is read afterwards."""
    options = service.settings.prometheus
    async with Api(options, service.settings.limits.body_mb * MIB) as api:
        follower = Follower(service, api)
        service.transports["prometheus"] = follower.figures
        while True:
            await follower.catch_up()
            await asyncio.sleep(options.poll_seconds)


class Follower:
    def __init__(self, service: Service, api: Api) -> None:
        options = service.settings.prometheus
        self._service, self._api = service, api
        self._key = f"prometheus/{api.address} {options.tenant or ''}"
        saved = service.store.state.get(self._key)
        first = Place(reached=service.clock() - timedelta(hours=options.backfill_hours))
        self._place = Place.model_validate_json(saved) if saved else first
        self._problem: str | None = None

    def figures(self) -> dict[str, object]:
        lag = max((self._service.clock() - self._place.reached).total_seconds(), 0)
        return {"url": self._api.address, "problem": self._problem, "lag_seconds": lag, **self._place.model_dump()}

    async def catch_up(self) -> None:
        try:
            problem = await self._read_to(self._service.clock())
        except (UnavailableError, RefusedError, OverloadedError) as error:
            problem = str(error)
        if problem and problem != self._problem:
            log.warning("Prometheus cannot be followed", reason=problem)
        elif self._problem and not problem:
            log.info("Prometheus is followed again", url=self._api.address)
        self._problem = problem

    async def _read_to(self, now: datetime) -> str | None:
        settings = self._service.settings
        span = Span(min(self._place.reached, now) - timedelta(seconds=settings.prometheus.overlap_seconds), now)
        selectors, gaps = await discover(self._api, settings, span)
        if not selectors:
            # The place stays, since a server that is starting may not show its past yet.
            return f"{self._api.address} holds no known metric since {span.start:%F %T} UTC"
        async for piece in Reader(self._api).slices(selectors, span):
            await self._store(piece, merged([*self._place.gaps, *gaps, *piece.gaps])[-MAX_GAPS_LISTED:])
        return None

    async def _store(self, piece: Slice, gaps: list[Gap]) -> None:
        ingestor, place = self._service.ingestor, Place(reached=piece.span.end, gaps=gaps)
        context = ingestor.context(self._api.address)
        batch, _ = await ingestor.decoding(lambda: ingestor.prepare(piece.answers, context, decode_answers))
        batch.state[self._key] = place.model_dump_json().encode()
        await ingestor.commit(batch)
        known = {(gap.start, gap.reason) for gap in self._place.gaps}
        for gap in gaps:
            if (gap.start, gap.reason) not in known:
                log.warning("Prometheus left a gap", gap=str(gap))
        self._place = place
