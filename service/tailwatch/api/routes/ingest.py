"""Telemetry in any supported format."""

from dataclasses import replace
from functools import partial
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response

from tailwatch.api.dependencies import ServiceDep
from tailwatch.api.limits import telemetry_body
from tailwatch.ingest.batching import Receipt
from tailwatch_pipelines.errors import InputError
from tailwatch_pipelines.formats import registry

router = APIRouter(tags=["ingest"])

ANY_BODY = {
    "requestBody": {"content": {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}}
}
Name = Annotated[str | None, Query(max_length=1024)]


@router.post("/api/v1/ingest", openapi_extra=ANY_BODY, responses={400: {"model": Receipt}})
async def ingest(
    request: Request,
    response: Response,
    service: ServiceDep,
    format: Annotated[str | None, Query(description="Overrules detection.")] = None,
    job: Name = None,
    device: Name = None,
    name: Annotated[Name, Query(description="The file's path, for messages and for what its name tells.")] = None,
    line_offset: Annotated[int, Query(ge=0, lt=2**48, description="Lines of that file before this body.")] = 0,
) -> Receipt:
    """Answers 200 once the rows are on disk, and 400 when nothing in the body is readable."""
    known = [candidate.name for candidate in registry.FORMATS]
    if format and format not in known:
        raise InputError(f"`format` is one of {', '.join(known)}")
    body = await telemetry_body(request, service)
    context = replace(service.ingestor.context(name or "request", job=job, device=device), line_offset=line_offset)
    receipt = await service.ingestor.ingest(body, context, partial(registry.decode, format=format or None))
    if receipt.rejected and not receipt.accepted:
        response.status_code = 400
    return receipt
