"""OpenTelemetry metrics, as protobuf or as JSON."""

import re
from collections.abc import Iterable
from typing import Any

import msgspec
from google.protobuf import json_format
from google.protobuf.message import DecodeError
from opentelemetry.proto.common.v1.common_pb2 import KeyValue
from opentelemetry.proto.metrics.v1.metrics_pb2 import (
    AGGREGATION_TEMPORALITY_DELTA,
    DATA_POINT_FLAGS_NO_RECORDED_VALUE_MASK,
    Metric,
    MetricsData,
)

from tailwatch_pipelines.errors import InputError
from tailwatch_pipelines.formats.base import Context, Decoded, Format
from tailwatch_pipelines.formats.counters.json_stream import json_start, one_document_a_line
from tailwatch_pipelines.formats.counters.json_values import JSON_LABELS
from tailwatch_pipelines.formats.counters.readings import read_samples
from tailwatch_pipelines.formats.counters.samples import SampleList, epoch_us, labels_text

# Resource metrics, and in them a resource or a scope's metrics.
_PROTOBUF_START = re.compile(rb"\n[\x80-\xff]{0,4}[\x00-\x7f][\n\x12][\x80-\xff]{0,4}[\x00-\x7f][\n\x12]")
_PLAIN_KINDS = ("string_value", "int_value", "double_value", "bool_value")


def decode_otlp(body: bytes, context: Context, is_json: bool) -> Decoded:
    """Decode an export request that is already decompressed."""
    decoded, found, number = Decoded(format=(OTLP_JSON if is_json else OTLP).name), SampleList(), 0
    for resource in _parsed(body, context, is_json).resource_metrics:
        shared = _attributes(resource.resource.attributes)
        for scope in resource.scope_metrics:
            for metric in scope.metrics:
                number = _add_points(found, metric, shared, number, decoded)
    return read_samples(found.finish(), JSON_LABELS, lambda point: (None, b""), context, decoded)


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


def _attributes(attributes: Iterable[KeyValue]) -> dict[str, object]:
    return {
        pair.key: getattr(value, kind)
        for pair in attributes
        if (kind := (value := pair.value).WhichOneof("value")) and kind in _PLAIN_KINDS
    }


def _add_points(found: SampleList, metric: Metric, shared: dict[str, object], number: int, decoded: Decoded) -> int:
    """Points are numbered from `number` on. Returns the next free number."""
    name, kind = metric.name, metric.WhichOneof("data")
    points = getattr(metric, kind).data_points if kind else ()
    if kind not in ("gauge", "sum"):
        decoded.skip(f"{name[:200]} is a distribution, and only gauges and sums are read", len(points))
    elif metric.sum.aggregation_temporality == AGGREGATION_TEMPORALITY_DELTA:
        decoded.skip(f"{name[:200]} is a delta sum; have the sender export cumulative sums", len(points))
    else:
        for position, point in enumerate(points, number):
            held = point.WhichOneof("value")
            value = getattr(point, held) if held and not point.flags & DATA_POINT_FLAGS_NO_RECORDED_VALUE_MASK else ""
            labels = labels_text(shared | _attributes(point.attributes))
            found.add(name, labels, epoch_us(point.time_unix_nano), str(value), position)
    return number + len(points)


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
