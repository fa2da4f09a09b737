"""What to do about each cause."""

from fastapi import APIRouter

from tailwatch.api.dependencies import Page
from tailwatch_pipelines.incidents.results import Cause
from tailwatch_pipelines.incidents.runbooks import RUNBOOKS, Runbook

router = APIRouter(tags=["incidents"])


@router.get("/api/v1/runbooks")
def runbooks() -> Page[Runbook]:
    return Page(items=list(RUNBOOKS.values()), next=None)


@router.get("/api/v1/runbooks/{cause}")
def runbook(cause: Cause) -> Runbook:
    """The next check, and how to drain, mend and verify. An incident's `runbook` is this route."""
    return RUNBOOKS[cause]
