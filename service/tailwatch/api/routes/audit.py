"""Is the fabric wired and set up as designed?"""

from fastapi import APIRouter

from tailwatch.api.dependencies import ServiceDep
from tailwatch.reports import live_audit
from tailwatch_pipelines.reports.results import AuditReport

router = APIRouter(tags=["reports"])


@router.get("/api/v1/audit")
def audit(service: ServiceDep) -> AuditReport:
    """The present findings, each with its fix, and each leaf's oversubscription now and after a failure."""
    return live_audit(service)
