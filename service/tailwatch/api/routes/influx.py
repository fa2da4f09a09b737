"""InfluxDB's write routes, and the two others that its clients call first."""

from collections.abc import Callable
from dataclasses import replace
from typing import Annotated, Any

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import JSONResponse
from pydantic import BaseModel

from tailwatch.api import receiving
from tailwatch.api.dependencies import ServiceDep
from tailwatch.api.limits import telemetry_body
from tailwatch.api.routes.ingest import Name
from tailwatch.service import Service
from tailwatch_pipelines.errors import InputError
from tailwatch_pipelines.formats import registry
from tailwatch_pipelines.formats.base import Context, Decoded
from tailwatch_pipelines.formats.compression import decompress
from tailwatch_pipelines.formats.counters.line_protocol import LINE_PROTOCOL

router = APIRouter(tags=["ingest"])

# Clients choose their protocol by it. 1.8 is the release that has both write routes.
VERSION_HEADER = {"X-Influxdb-Version": "1.8-tailwatch"}
PRECISIONS = {"n": "ns", "ns": "ns", "u": "us", "us": "us", "\N{MICRO SIGN}": "us", "ms": "ms", "s": "s"}
V2_CODES = {400: "invalid", 413: "request too large", 415: "unsupported media type", 503: "unavailable"}
MAX_HEADER_CHARACTERS = 500

Precision = Annotated[str | None, Query(description="`ns`, `us`, `ms` or `s`. Without it, each time's size decides.")]


class ErrorV1(BaseModel):
    error: str


class ErrorV2(BaseModel):
    code: str
    message: str


def _documented(error: type[BaseModel]) -> dict[str, Any]:
    responses = {status: {"model": error} for status in V2_CODES}
    return {"status_code": 204, "responses": responses, "openapi_extra": receiving.body_of("text/plain")}


@router.post("/write", **_documented(ErrorV1))
async def write_v1(
    request: Request, service: ServiceDep, precision: Precision = None, job: Name = None, device: Name = None
) -> Response:
    """InfluxDB 1 line protocol. Where some lines are bad the others are stored, and the 400 says `partial write`."""
    return await _write(request, service, precision, job, device, lambda status, text: ErrorV1(error=text))


@router.post("/api/v2/write", **_documented(ErrorV2))
async def write_v2(
    request: Request, service: ServiceDep, precision: Precision = None, job: Name = None, device: Name = None
) -> Response:
    """The same for InfluxDB 2 senders. Any organisation and bucket will do."""
    return await _write(
        request, service, precision, job, device, lambda status, text: ErrorV2(code=V2_CODES[status], message=text)
    )


@router.get("/ping", status_code=204)
@router.head("/ping", status_code=204, include_in_schema=False)
async def ping() -> Response:
    """InfluxDB clients call this before they write."""
    return Response(status_code=204, headers=VERSION_HEADER)


@router.post("/query", include_in_schema=False)
async def query(request: Request, service: ServiceDep) -> Response:
    """Telegraf creates its database at each start. There is nothing to create, and no other statement is run."""
    asked = request.url.query.encode() + await telemetry_body(request, service)
    if b"q=create" not in asked.lower():
        refusal = "InfluxQL is not supported; see /docs for the routes that are"
        return _error(400, ErrorV1(error=refusal), refusal)
    return JSONResponse({"results": [{"statement_id": 0}]}, headers=VERSION_HEADER)


async def _write(
    request: Request,
    service: Service,
    precision: str | None,
    job: str | None,
    device: str | None,
    shaped: Callable[[int, str], BaseModel],
) -> Response:
    try:
        if precision and precision not in PRECISIONS:
            raise InputError("`precision` is one of ns, us, ms and s")
        receiving.check_encoding(request, receiving.COMMON_ENCODINGS)
        body = await telemetry_body(request, service)
        context = service.ingestor.context("request", job=job, device=device)
        context = replace(context, precision=PRECISIONS.get(precision or ""))
        # A line without a time is a reading taken now, even where it reads the same as the last.
        receipt = await service.ingestor.ingest(body, context, _decode, known_by_content=False)
        if receipt.rejected:
            partial = "partial write: " if receipt.accepted else ""
            raise InputError(f"{partial}unable to parse {receiving.why_rejected(receipt)} dropped={receipt.rejected}")
    except receiving.REFUSALS as error:
        status, headers = receiving.status_and_headers(error)
        return _error(status, shaped(status, str(error)), str(error), headers)
    return Response(status_code=204, headers=VERSION_HEADER)


def _decode(body: bytes, context: Context) -> Decoded:
    lines = decompress(body, context.source, context.limits)
    return registry.decode(lines, context, LINE_PROTOCOL) if lines and not lines.isspace() else Decoded()


def _error(status: int, body: BaseModel, text: str, headers: dict[str, str] | None = None) -> Response:
    # Some clients read the reason from this header alone.
    reason = ascii(text[:MAX_HEADER_CHARACTERS])[1:-1].strip()
    return JSONResponse(body.model_dump(), status, {**VERSION_HEADER, "X-Influxdb-Error": reason, **(headers or {})})
