"""The jobs, and each one's report."""

from typing import Annotated

from fastapi import APIRouter, HTTPException, Query

from tailwatch.api.dependencies import NOT_FOUND, Name, Page, PagingDep, ServiceDep, SpanDep
from tailwatch.jobs import NoSuchJobError, attempts, report_of
from tailwatch.store.cursors import cursor_after, position_of
from tailwatch_pipelines.reports.job.results import Attempt, JobReport

router = APIRouter(tags=["jobs"])


@router.get("/api/v1/jobs")
def jobs(service: ServiceDep, span: SpanDep, paging: PagingDep, job: Name = None) -> Page[Attempt]:
    """The jobs that ran at some time between `from` and `to`. One that was requeued has an item for each attempt."""
    position = position_of(paging.cursor) if paging.cursor else None
    found = [
        one
        for one in reversed(attempts(service, job or None))
        if one.span.overlaps(span) and (position is None or (one.start, one.job) < position)
    ]
    items = found[: paging.limit]
    return Page(items=items, next=cursor_after(items[-1].start, items[-1].job) if len(found) > len(items) else None)


@router.get("/api/v1/jobs/{id:path}", responses=NOT_FOUND)
def job(
    id: str,
    service: ServiceDep,
    attempt: Annotated[int | None, Query(ge=1, description="By default, the latest whose steps are known.")] = None,
) -> JobReport:
    """Whether the job was slow, whether the network was why, what it cost, and what could not be seen."""
    try:
        return report_of(service, id, attempt)
    except NoSuchJobError as error:
        raise HTTPException(404, str(error)) from None
