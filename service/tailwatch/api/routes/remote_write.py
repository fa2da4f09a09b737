"""Prometheus remote write, 1.0 and 2.0."""

from fastapi import APIRouter, Request, Response
from fastapi.responses import PlainTextResponse

from tailwatch.api import receiving
from tailwatch.api.dependencies import ServiceDep
from tailwatch.api.limits import telemetry_body
from tailwatch.api.routes.ingest import Name
from tailwatch_pipelines.formats.base import Context, Decoded
from tailwatch_pipelines.formats.counters.remote_write import count_and_decode

router = APIRouter(tags=["ingest"])

PROTOBUF = "application/x-protobuf"
VERSIONS = {"prometheus.WriteRequest": 1, "io.prometheus.write.v2.Request": 2}
_AS_TEXT = {"content": {"text/plain": {"schema": {"type": "string"}}}}


@router.post(
    "/api/v1/write",
    status_code=204,
    responses=dict.fromkeys((400, 413, 415, 503), _AS_TEXT),
    openapi_extra=receiving.body_of(PROTOBUF),
)
async def remote_write(request: Request, service: ServiceDep, job: Name = None, device: Name = None) -> Response:
    """Where some samples are bad the others are stored, and the 400 tells the sender not to try again."""
    samples = 0

    def decode(body: bytes, context: Context) -> Decoded:
        nonlocal samples
        samples, decoded = count_and_decode(body, context, version)
        return decoded

    try:
        version = _version(request)
        receiving.check_encoding(request, ("snappy",))
        body = await telemetry_body(request, service)
        receipt = await service.ingestor.ingest(
            body, service.ingestor.context("request", job=job, device=device), decode
        )
    except receiving.REFUSALS as error:
        status, headers = receiving.status_and_headers(error)
        return PlainTextResponse(str(error), status, headers | _written(0))
    if receipt.rejected:
        return PlainTextResponse(receiving.why_rejected(receipt), 400, _written(max(samples - receipt.rejected, 0)))
    # Samples of no use here count as written, or the sender would take them for a failure.
    return Response(status_code=204, headers=_written(samples))


def _version(request: Request) -> int:
    """Only the content type can say: a 2.0 body is a valid 1.0 request that holds nothing."""
    media_type, parameters = receiving.content_type(request)
    version = VERSIONS.get(parameters.get("proto", "prometheus.WriteRequest"))
    if media_type not in ("", PROTOBUF) or version is None:
        raise receiving.UnsupportedError(f"send {PROTOBUF}, with proto= one of {', '.join(VERSIONS)}")
    return version


def _written(samples: int) -> dict[str, str]:
    counts = {"Samples": samples, "Histograms": 0, "Exemplars": 0}
    return {f"X-Prometheus-Remote-Write-{kind}-Written": str(count) for kind, count in counts.items()}
