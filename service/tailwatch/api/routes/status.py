"""How the service itself is doing."""

from datetime import datetime
from importlib.metadata import version
from typing import Any

from fastapi import APIRouter, Response
from pydantic import BaseModel

from tailwatch.api.dependencies import ServiceDep
from tailwatch.store.layout import FORMAT_VERSION
from tailwatch.store.sources import Source
from tailwatch_pipelines.records import RecordName

router = APIRouter(tags=["service"])

MAX_SOURCES_LISTED = 200


class Readiness(BaseModel):
    ready: bool
    # The parts that are failing. Why is in the status route, which needs a token.
    failing: list[str] = []


class Lag(BaseModel):
    # From the latest data time to now.
    data_seconds: float | None
    # Commits that the slowest analysis has yet to see; 0 means that every result is up to date.
    unanalysed_commits: int
    queued_bytes: int
    last_turn_seconds: dict[str, float]


class Status(BaseModel):
    version: str
    store_format: int
    started: datetime
    watermark: datetime | None
    rows: dict[RecordName, int]
    results: dict[str, int]
    rejects: int
    disk_bytes: int
    lag: Lag
    source_count: int
    # Those silent for longest come first.
    sources: list[Source]
    transports: dict[str, Any]
    problems: dict[str, str]


@router.get("/healthz")
async def healthz() -> dict[str, str]:
    """The process is up."""
    return {"status": "ok"}


@router.get("/readyz", responses={503: {"model": Readiness}})
async def readyz(service: ServiceDep, response: Response) -> Readiness:
    """503 while the store cannot be written, or a consumer or analysis is failing."""
    failing = sorted(service.problems())
    response.status_code = 503 if failing else 200
    return Readiness(ready=not failing, failing=failing)


@router.get("/api/v1/status")
def status(service: ServiceDep) -> Status:
    """Rows stored, sources, lag and rejects."""
    store, watermark = service.store, service.store.watermark()
    rows = store.row_counts()
    sources = sorted(store.sources.list(), key=lambda source: source.last_arrival)
    return Status(
        version=version("tailwatch"),
        store_format=FORMAT_VERSION,
        started=service.started,
        watermark=watermark,
        rows=rows,
        lag=Lag(
            data_seconds=(service.clock() - watermark).total_seconds() if watermark else None,
            unanalysed_commits=store.journal.serial - service.monitor.analysed().serial,
            queued_bytes=service.ingestor.queued_bytes,
            last_turn_seconds=dict(service.monitor.last_turn_seconds),
        ),
        results=store.results.counts(),
        rejects=store.rejects.count(),
        disk_bytes=store.disk_bytes(),
        source_count=len(sources),
        sources=sources[:MAX_SOURCES_LISTED],
        transports={name: figures() for name, figures in service.transports.items()},
        problems=service.problems(),
    )
