"""Reports on the fabric: coverage, audit, inventory, bottlenecks and acceptance."""

from datetime import datetime
from typing import Annotated, TypeVar

from fastapi import APIRouter, Depends, Query

from tailwatch.api.dependencies import MAX_PAGE, ServiceDep, SpanDep
from tailwatch.jobs import devices_of, known_attempts
from tailwatch.reports import cluster_at, coverage_of, live_audit, period_or_recent
from tailwatch.service import Service
from tailwatch_pipelines.formats.times import parse_time
from tailwatch_pipelines.reports.accept.criteria import parse_criteria
from tailwatch_pipelines.reports.accept.report import accept
from tailwatch_pipelines.reports.accept.results import AcceptanceReport
from tailwatch_pipelines.reports.bottleneck.report import bottlenecks
from tailwatch_pipelines.reports.results import AuditReport, BottleneckReport, Coverage, Drain, Finding, Gap, Inventory

router = APIRouter(tags=["reports"])
MAX_NAME = 500
Row = TypeVar("Row", Gap, Finding)
ForJob = Annotated[str | None, Query(description="List only what concerns its hosts and the switches between them.")]


@router.get("/api/v1/coverage")
def coverage(service: ServiceDep, job: ForJob = None) -> Coverage:
    """What is and is not measured, mapped and in time, each gap with its fix."""
    report = coverage_of(service, live=True)
    return report.model_copy(update={"gaps": _concerning(service, job, report.gaps)})


@router.get("/api/v1/audit")
def audit(service: ServiceDep, job: ForJob = None) -> AuditReport:
    """The present findings, each with its fix, and each leaf's oversubscription now and after a failure."""
    report = live_audit(service)
    return report.model_copy(update={"findings": _concerning(service, job, report.findings)})


def _concerning(service: Service, job: str | None, rows: list[Row]) -> list[Row]:
    """A row that names no device concerns every job."""
    if not job or (near := devices_of(service, known_attempts(service, job)[-1])) is None:
        return rows
    return [row for row in rows if not (named := _devices_named(row)) or named & near]


def _devices_named(row: Gap | Finding) -> set[str]:
    return set(filter(None, [row.device, row.peer_device if isinstance(row, Finding) else None, *row.devices]))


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


@router.get("/api/v1/bottleneck")
def bottleneck(service: ServiceDep, span: SpanDep, job: str | None = None) -> BottleneckReport:
    """What bounds each job, and what a faster network could gain. Without a period, the latest data is used."""
    return bottlenecks(service.history(), period_or_recent(service, span), service.settings.reports, job)


@router.get("/api/v1/accept")
def acceptance(
    service: ServiceDep,
    span: SpanDep,
    criteria: Annotated[str | None, Query(description="The text of a criteria file, in TOML.")] = None,
) -> AcceptanceReport:
    """Judge a period, or else the latest data. Without criteria, only a pairwise benchmark sweep is judged."""
    wanted, settings = parse_criteria(criteria, "`criteria`") if criteria else None, service.settings
    return accept(service.history(), period_or_recent(service, span), wanted, settings.reports, settings.identity)
