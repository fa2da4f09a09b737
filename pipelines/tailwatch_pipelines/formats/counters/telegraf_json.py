"""Telegraf's JSON: one metric a message, or a batch under `metrics`."""

import re
from functools import partial

import msgspec
import polars as pl

from tailwatch_pipelines.formats.base import Context, Decoded, Format
from tailwatch_pipelines.formats.counters.json_messages import (
    BETWEEN_DOCUMENTS,
    EMPTY,
    JSON_TAGS,
    Time,
    json_start,
    one_document_a_line,
    read_messages,
    read_objects,
    rejecter,
    times_us,
)
from tailwatch_pipelines.formats.counters.measurements import Points, split_points
from tailwatch_pipelines.formats.counters.readings import Reading, read_blocks
from tailwatch_pipelines.formats.counters.samples import Keys, json_labels


class Metric(msgspec.Struct, gc=False, omit_defaults=True):
    name: str = ""
    tags: msgspec.Raw = EMPTY
    fields: msgspec.Raw = EMPTY
    timestamp: Time = None
    metrics: "list[Metric] | None" = None


_DECODER: msgspec.json.Decoder[Metric | list[Metric]] = msgspec.json.Decoder(Metric | list[Metric])


def _detect(head: bytes) -> bool:
    return re.search(rb'"fields"\s*:\s*\{', json_start(head)) is not None


def decode_telegraf_json(data: bytes, context: Context, fast: bool = True) -> Decoded:
    return read_blocks(data, JSON_TAGS, context, partial(_add_block, fast=fast), BETWEEN_DOCUMENTS)


def _add_block(data: bytes, context: Context, reading: Reading, fast: bool) -> None:
    decoded = reading.decoded
    metrics, locate = read_messages(
        data, _DECODER, lambda one: one if isinstance(one, list) else one.metrics or [one], context, decoded
    )
    if not metrics:
        return
    times = times_us([metric.timestamp for metric in metrics], context)
    fields, reject = [metric.fields for metric in metrics], rejecter(locate, context, decoded)
    samples = read_objects([metric.tags for metric in metrics], fields, times, reject, fast)
    for position in [position for position, own in enumerate(fields) if own is EMPTY]:
        reject(position, "has no fields")
    measurements = Keys.of(pl.Series([metric.name for metric in metrics], dtype=pl.String)).at(samples.message)
    samples, records = split_points(Points(samples, measurements), json_labels, locate, context)
    reading.add(samples, locate, context)
    reading.others += records


TELEGRAF_JSON = Format(
    "telegraf-json", "Telegraf's JSON", _detect, decode_telegraf_json, line_by_line=one_document_a_line
)
