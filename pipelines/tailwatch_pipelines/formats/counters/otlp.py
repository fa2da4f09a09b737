"""OpenTelemetry metrics, as protobuf or as JSON."""

import re
from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np
import polars as pl
from google.protobuf import json_format
from google.protobuf.message import DecodeError
from opentelemetry.proto.metrics.v1.metrics_pb2 import AGGREGATION_TEMPORALITY_DELTA, MetricsData, NumberDataPoint
from opentelemetry.proto.resource.v1.resource_pb2 import Resource

from tailwatch_pipelines.errors import InputError
from tailwatch_pipelines.formats.base import Context, Decoded, Format
from tailwatch_pipelines.formats.counters.json_stream import json_start, one_document_a_line
from tailwatch_pipelines.formats.counters.json_values import JSON_LABELS
from tailwatch_pipelines.formats.counters.lookup import Integers, hashes_of, mixed
from tailwatch_pipelines.formats.counters.otlp_points import read_points
from tailwatch_pipelines.formats.counters.readings import read_samples
from tailwatch_pipelines.formats.counters.samples import Keys, Samples, labels_text
from tailwatch_pipelines.formats.counters.spans import take
from tailwatch_pipelines.formats.counters.wire import message_classes

# Resource metrics, and in them a resource or a scope's metrics.
_PROTOBUF_START = re.compile(rb"\n[\x80-\xff]{0,4}[\x00-\x7f][\n\x12][\x80-\xff]{0,4}[\x00-\x7f][\n\x12]")
_KINDS = {"gauge": 5, "sum": 7, "histogram": 9, "exponential_histogram": 10, "summary": 11}
_PLAIN_KINDS = ("string_value", "int_value", "double_value", "bool_value")


# The request again, with its attributes and points left unparsed.
_OUTLINE = message_classes(
    {
        "Points": [(1, "data_points", "bytes*"), (2, "aggregation_temporality", "uint32")],
        "Metric": [(1, "name", "bytes"), *((number, kind, "Points") for kind, number in _KINDS.items())],
        "Scope": [(2, "metrics", "Metric*")],
        "Resource": [(1, "resource", "bytes"), (2, "scope_metrics", "Scope*")],
        "Request": [(1, "resource_metrics", "Resource*")],
    }
)["Request"]


def decode_otlp(body: bytes, context: Context, is_json: bool) -> Decoded:
    """Decode an export request that is already decompressed."""
    decoded, request = Decoded(format=(OTLP_JSON if is_json else OTLP).name), _parsed(body, context, is_json)
    request.DiscardUnknownFields()
    points: list[bytes] = []
    resources, names, counts = [], [], []
    for resource in _OUTLINE.FromString(request.SerializeToString()).resource_metrics:
        shared = resource.resource
        for metric in (metric for scope in resource.scope_metrics for metric in scope.metrics):
            if own := _number_points(metric, decoded):
                points += own
                resources.append(shared)
                names.append(metric.name.decode())
                counts.append(len(own))
    if not points:
        return decoded
    metric_of, read = np.arange(len(counts)).repeat(counts), read_points(points)

    def labels(rows: Integers) -> list[str]:
        pairs = zip(metric_of[rows].tolist(), take(read.attributes, rows), strict=True)
        return [
            labels_text(_plain(Resource.FromString(resources[metric])) | _plain(NumberDataPoint.FromString(own)))
            for metric, own in pairs
        ]

    def locate(point: int) -> tuple[None, bytes]:
        return None, _alone(resources[metric_of[point]], names[metric_of[point]], points[point])

    hashes = mixed(hashes_of(pl.Series(resources)).take(metric_of), hashes_of(read.attributes))
    named = Keys.of(pl.Series(names)).at(metric_of)
    samples = Samples(named, Keys(hashes, labels), read.time_us, read.values, np.arange(len(points)))
    return read_samples(samples, JSON_LABELS, locate, context, decoded)


def _parsed(body: bytes, context: Context, is_json: bool) -> MetricsData:
    try:
        if not is_json:
            return MetricsData.FromString(body)
        request = MetricsData()
        # The collector's file exporter writes one request a line.
        for document in msgspec.json.Decoder(dict[str, Any]).decode_lines(body):
            request.MergeFrom(json_format.ParseDict(_as_request(document), MetricsData(), ignore_unknown_fields=True))
        return request
    except (DecodeError, json_format.Error, ValueError, TypeError, OverflowError, RecursionError) as error:
        raise InputError(f"{context.source}: not an OTLP metrics request: {str(error)[:200]}") from None


def _as_request(document: dict[str, Any]) -> dict[str, Any]:
    """Manuals and bug reports show a metric by itself."""
    return {"resourceMetrics": [{"scopeMetrics": [{"metrics": [document]}]}]} if "name" in document else document


def _plain(holder: Resource | NumberDataPoint) -> dict[str, object]:
    return {
        pair.key: getattr(value, kind)
        for pair in holder.attributes
        if (kind := (value := pair.value).WhichOneof("value")) and kind in _PLAIN_KINDS
    }


def _number_points(metric: Any, decoded: Decoded) -> Sequence[bytes]:
    kind = next((kind for kind in _KINDS if metric.HasField(kind)), "gauge")
    points: Sequence[bytes] = getattr(metric, kind).data_points
    if kind not in ("gauge", "sum"):
        why = "is a distribution, and only gauges and sums are read"
    elif metric.sum.aggregation_temporality == AGGREGATION_TEMPORALITY_DELTA:
        why = "is a delta sum; have the sender export cumulative sums"
    else:
        return points
    decoded.skip(f"{metric.name.decode()[:200]} {why}", len(points))
    return ()


def _alone(resource: bytes, name: str, point: bytes) -> bytes:
    request = _OUTLINE()
    scope = request.resource_metrics.add(resource=resource).scope_metrics.add()
    scope.metrics.add(name=name.encode()).gauge.data_points.append(point)
    return bytes(request.SerializeToString())


def _is_protobuf(head: bytes) -> bool:
    return _PROTOBUF_START.match(head) is not None and re.search(rb"[\x00-\x08\x12\x19\x1a]", head[:512]) is not None


def _is_json(head: bytes) -> bool:
    return re.search(rb'"(?:resourceMetrics|resource_metrics|dataPoints)"\s*:', json_start(head)) is not None


OTLP = Format(
    "otlp",
    "OTLP metrics as protobuf",
    _is_protobuf,
    lambda body, context: decode_otlp(body, context, False),
    binary=True,
)
OTLP_JSON = Format(
    "otlp-json",
    "OTLP metrics as JSON",
    _is_json,
    lambda body, context: decode_otlp(body, context, True),
    line_by_line=one_document_a_line,
)
