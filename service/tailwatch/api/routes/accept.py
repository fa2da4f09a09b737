"""Does a period meet the limits?"""

from typing import Annotated

from fastapi import APIRouter, Query

from tailwatch.api.dependencies import ServiceDep, SpanDep
from tailwatch.reports import period_or_recent
from tailwatch_pipelines.reports.accept.criteria import parse_criteria
from tailwatch_pipelines.reports.accept.report import accept
from tailwatch_pipelines.reports.accept.results import AcceptanceReport

router = APIRouter(tags=["reports"])


@router.get("/api/v1/accept")
def acceptance(
    service: ServiceDep,
    span: SpanDep,
    criteria: Annotated[str | None, Query(description="The text of a criteria file, in TOML.")] = None,
) -> AcceptanceReport:
    """Judge a period, or else the latest data. Without criteria, only a pairwise benchmark sweep is judged."""
    wanted, settings = parse_criteria(criteria, "`criteria`") if criteria else None, service.settings
    return accept(service.history(), period_or_recent(service, span), wanted, settings.reports, settings.identity)
