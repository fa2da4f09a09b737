"""Input that was set aside."""

from datetime import datetime

from fastapi import APIRouter, HTTPException, Response
from pydantic import BaseModel

from tailwatch.api.dependencies import Page, PagingDep, Problem, ServiceDep
from tailwatch.ingest.batching import Receipt
from tailwatch.ingest.loading import replay_rejects

router = APIRouter(prefix="/api/v1/rejects", tags=["ingest"])


class RejectedInput(BaseModel):
    id: str
    time: datetime
    source: str
    line: int | None
    reason: str
    rows: int
    preview: str


@router.get("")
def rejects(service: ServiceDep, paging: PagingDep) -> Page[RejectedInput]:
    """What was set aside, and why."""
    found, following = service.store.rejects.page(paging.cursor, paging.limit)
    items = [
        RejectedInput(**vars(reject), time=reject.written, preview=reject.raw.decode(errors="replace"))
        for reject in found
    ]
    return Page(items=items, next=following)


@router.get("/{id}/raw", response_class=Response, responses={404: {"model": Problem}})
def raw_reject(id: str, service: ServiceDep) -> Response:
    """The input itself, with any header that it needs, to be corrected and sent again."""
    if reject := service.store.rejects.get(id):
        return Response(
            reject.raw, media_type="application/octet-stream", headers={"X-Content-Type-Options": "nosniff"}
        )
    raise HTTPException(404, "there is no such reject")


@router.post("/replay")
def replay(service: ServiceDep) -> Receipt:
    """Read every reject again with the present settings, and store what is now readable."""
    return replay_rejects(service.ingestor, service.store.rejects)
