"""What Tailwatch cannot see."""

from fastapi import APIRouter

from tailwatch.api.dependencies import ServiceDep
from tailwatch.reports import coverage_of
from tailwatch_pipelines.reports.results import Coverage

router = APIRouter(tags=["reports"])


@router.get("/api/v1/coverage")
def coverage(service: ServiceDep) -> Coverage:
    """What is and is not measured, mapped and in time, each gap with its fix."""
    return coverage_of(service, live=True)
