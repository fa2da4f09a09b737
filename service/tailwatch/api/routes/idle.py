"""GPU time lost to incidents."""

from fastapi import APIRouter
from pydantic import BaseModel

from tailwatch.api.dependencies import ServiceDep, SpanDep
from tailwatch.monitor.incidents import INCIDENTS
from tailwatch_pipelines.incidents.losses import Loss, losses
from tailwatch_pipelines.incidents.results import Cause, Incident

router = APIRouter(tags=["incidents"])


class Losses(BaseModel):
    items: list[Loss]


@router.get("/api/v1/idle")
def idle(
    service: ServiceDep, span: SpanDep, job: str | None = None, cause: Cause | None = None, device: str | None = None
) -> Losses:
    """GPU time lost above the baseline, by job, cause and origin, the largest first. An incident that lies partly
    between `from` and `to` counts in proportion. `cost` needs the setting `incidents.gpu_hour_price`."""
    incidents = service.store.results.overlapping(INCIDENTS, Incident, span)
    found = losses(incidents, span, service.settings.incidents.gpu_hour_price)
    return Losses(
        items=[
            one
            for one in found
            if job in (None, one.job) and cause in (None, one.cause) and device in (None, one.device)
        ]
    )
