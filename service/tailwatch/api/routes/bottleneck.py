"""Is the network the bottleneck at all?"""

from fastapi import APIRouter

from tailwatch.api.dependencies import ServiceDep, SpanDep
from tailwatch.reports import period_or_recent
from tailwatch_pipelines.reports.bottleneck.report import bottlenecks
from tailwatch_pipelines.reports.bottleneck.results import BottleneckReport

router = APIRouter(tags=["reports"])


@router.get("/api/v1/bottleneck")
def bottleneck(service: ServiceDep, span: SpanDep, job: str | None = None) -> BottleneckReport:
    """What bounds each job, and what a faster network could gain. Without a period, the latest data is used."""
    return bottlenecks(service.history(), period_or_recent(service, span), service.settings.reports, job)
