"""Installs the dashboards. The request names no address, so it cannot send the service, or a token, anywhere new."""

from typing import Annotated

from fastapi import APIRouter, HTTPException, Query

from tailwatch.api.dependencies import Problem, ServiceDep
from tailwatch.grafana import provision_configured
from tailwatch_dashboards.provisioning.report import ProvisionError, Report

router = APIRouter(tags=["service"])

FAILURES: dict[int | str, dict[str, object]] = {
    409: {"model": Problem, "description": "No Grafana is configured."},
    502: {"model": Problem, "description": "Grafana could not be provisioned; `detail` says why."},
}


@router.post("/api/v1/provision", responses=FAILURES)
def provision(
    service: ServiceDep,
    dry_run: Annotated[bool, Query(description="Say what would change, and change nothing.")] = False,
    overwrite: Annotated[bool, Query(description="Also replace dashboards that were edited in Grafana.")] = False,
) -> Report:
    """Install the data source, folder and dashboards in the Grafana that the service's settings name."""
    settings = service.settings
    if overwrite:
        settings = settings.model_copy(update={"grafana": settings.grafana.model_copy(update={"overwrite": True})})
    try:
        return provision_configured(settings, dry_run=dry_run)
    except ProvisionError as error:
        raise HTTPException(502 if settings.grafana.url else 409, str(error)) from None
