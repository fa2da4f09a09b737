"""From port to GPU to job, and back."""

from datetime import datetime
from typing import Annotated

from fastapi import APIRouter, Depends, Query

from tailwatch.api.dependencies import MAX_PAGE, ServiceDep
from tailwatch.reports import cluster_at
from tailwatch_pipelines.formats.times import parse_time
from tailwatch_pipelines.reports.results import Drain, Inventory

router = APIRouter(tags=["reports"])

MAX_NAME = 500


async def _time(
    at: Annotated[str | None, Query(description="Use the cabling and jobs of this time: ISO 8601 or epoch.")] = None,
) -> datetime | None:
    return parse_time(at) if at else None


At = Annotated[datetime | None, Depends(_time)]


@router.get("/api/v1/inventory")
def inventory(
    service: ServiceDep,
    time: At,
    device: Annotated[str | None, Query(max_length=MAX_NAME, description="A switch or a host.")] = None,
    port: Annotated[str | None, Query(max_length=MAX_NAME, description="Its port or NIC.")] = None,
    gpu: Annotated[int | None, Query(ge=0)] = None,
    job: str | None = None,
    limit: Annotated[int, Query(ge=1, le=MAX_PAGE)] = 1000,
) -> Inventory:
    """Which GPU is behind a port (`device`, `port`), or which port a GPU uses (`device`, `gpu`)."""
    return cluster_at(service, time).find(device or None, port or None, gpu, job or None, limit)


@router.get("/api/v1/inventory/drain")
def drain(service: ServiceDep, time: At, device: Annotated[str, Query(max_length=MAX_NAME)]) -> Drain:
    """The jobs that draining a switch or host would touch. Nothing is drained."""
    return cluster_at(service, time).drain(device)
