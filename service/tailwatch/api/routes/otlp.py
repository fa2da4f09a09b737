"""OpenTelemetry metrics over HTTP."""

from dataclasses import replace
from functools import partial
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse
from google.protobuf.json_format import MessageToDict
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import (
    ExportMetricsPartialSuccess,
    ExportMetricsServiceResponse,
)

from tailwatch.api import receiving
from tailwatch.api.dependencies import ServiceDep
from tailwatch.api.limits import telemetry_body
from tailwatch.api.routes.ingest import Name
from tailwatch_pipelines.errors import InputError
from tailwatch_pipelines.formats.base import Context, Decoded
from tailwatch_pipelines.formats.compression import decompress
from tailwatch_pipelines.formats.counters.otlp import decode_otlp
from tailwatch_pipelines.formats.text import check_nesting

router = APIRouter(tags=["ingest"])

PROTOBUF, JSON = "application/x-protobuf", "application/json"
# gRPC's codes: invalid argument, resource exhausted, unimplemented, unavailable.
RPC_CODES = {400: 3, 413: 8, 415: 12, 503: 14}
_EITHER: dict[str, Any] = {"content": {JSON: {"schema": {"type": "object"}}, PROTOBUF: {}}}


@router.post(
    "/v1/metrics", responses=dict.fromkeys((200, *RPC_CODES), _EITHER), openapi_extra=receiving.body_of(PROTOBUF, JSON)
)
async def export_metrics(request: Request, service: ServiceDep, job: Name = None, device: Name = None) -> Response:
    """Answers in the request's content type. Where some points are bad, the 200 holds a `partialSuccess`."""
    media_type = receiving.content_type(request)[0]
    is_json = media_type == JSON
    try:
        if media_type not in (PROTOBUF, "application/protobuf", JSON):
            raise receiving.UnsupportedError(f"send {PROTOBUF} or {JSON}")
        receiving.check_encoding(request, receiving.COMMON_ENCODINGS)
        body = await telemetry_body(request, service)
        context = service.ingestor.context("request", job=job, device=device)
        receipt = await service.ingestor.ingest(body, context, partial(_decode, is_json=is_json))
        if receipt.format is None:
            raise InputError(receiving.why_rejected(receipt))
    except receiving.REFUSALS as error:
        return _refusal(error, is_json)
    answer = ExportMetricsServiceResponse()
    if receipt.rejected:
        answer.partial_success.rejected_data_points = receipt.rejected
        answer.partial_success.error_message = receiving.why_rejected(receipt)
    return JSONResponse(MessageToDict(answer)) if is_json else Response(answer.SerializeToString(), media_type=PROTOBUF)


def _decode(body: bytes, context: Context, is_json: bool) -> Decoded:
    request = decompress(body, context.source, context.limits)
    if is_json:
        check_nesting(request, context.source, context.limits)
    decoded = decode_otlp(request, context, is_json)
    if decoded.rejects and not decoded.rejects[0].raw:
        # A point cannot be replayed by itself, so the first keeps the request.
        decoded.rejects[0] = replace(decoded.rejects[0], raw=request)
    return decoded


def _refusal(error: Exception, is_json: bool) -> Response:
    """The body is a `google.rpc.Status`."""
    status, headers = receiving.status_and_headers(error)
    if is_json:
        return JSONResponse({"code": RPC_CODES[status], "message": str(error)}, status, headers)
    # On the wire it is the same as this message, a number and a text, and needs no further package.
    body = ExportMetricsPartialSuccess(rejected_data_points=RPC_CODES[status], error_message=str(error))
    return Response(body.SerializeToString(), status, headers, PROTOBUF)
