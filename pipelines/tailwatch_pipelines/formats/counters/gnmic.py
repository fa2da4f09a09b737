"""gNMI as gnmic writes it: the `event`, `json` and `protojson` formats, from Kafka or from a terminal."""

import re
from functools import partial
from typing import Any

import msgspec

from tailwatch_pipelines.formats.base import Context, Decoded, Format
from tailwatch_pipelines.formats.counters.gnmi_updates import Notification, Update, add_notification, add_updates
from tailwatch_pipelines.formats.counters.json_stream import (
    BETWEEN_DOCUMENTS,
    Documents,
    json_start,
    one_document_a_line,
)
from tailwatch_pipelines.formats.counters.json_values import EMPTY, JSON_TAGS, Time, read_objects, times_us
from tailwatch_pipelines.formats.counters.readings import Reading, read_blocks
from tailwatch_pipelines.formats.counters.samples import SampleList


class Message(msgspec.Struct, gc=False, omit_defaults=True):
    """Any of the three formats: a topic or a capture may mix them."""

    timestamp: Time = None
    tags: msgspec.Raw = EMPTY
    values: msgspec.Raw = EMPTY
    deletes: list[Any] | None = None
    source: str | None = None
    prefix: str | None = None
    updates: list[Update] | None = None
    update: Notification | None = None
    notification: list[Notification] | None = None


_DECODER: msgspec.json.Decoder[Message | list[Message]] = msgspec.json.Decoder(Message | list[Message])
_EVENT = re.compile(rb'"values"\s*:\s*\{|"deletes"\s*:\s*\[')
_UPDATES = re.compile(rb'"Path"\s*:|"elem"\s*:|^\{\s*"(?:sync-response|syncResponse)"')


def _is_event(head: bytes) -> bool:
    start = json_start(head)
    return bool(_EVENT.search(start)) and b'"tags"' in start


def _is_json(head: bytes) -> bool:
    start = json_start(head)
    return bool(_UPDATES.search(start) or (_EVENT.search(start) and b'"timestamp"' in start))


def decode_gnmic(data: bytes, context: Context, fast: bool = True) -> Decoded:
    return read_blocks(data, JSON_TAGS, context, partial(_add_block, fast=fast), BETWEEN_DOCUMENTS)


def _add_block(data: bytes, context: Context, reading: Reading, fast: bool) -> None:
    decoded = reading.decoded
    documents = Documents(data, _DECODER, context, decoded)
    messages, locate = documents.flattened(
        [batch if isinstance(batch, list) else (batch,) for batch in documents.items]
    )
    if not messages:
        return
    times = times_us([message.timestamp for message in messages], context)
    tags, values = [message.tags for message in messages], [message.values for message in messages]
    samples, faults = read_objects(tags, values, times, fast)
    found = SampleList()
    for position in [position for position, own in enumerate(values) if own is EMPTY]:
        _add_other(found, messages[position], int(times[position]), position, context, decoded)
    for position, reason in faults.items():
        line, raw = locate(position)
        decoded.reject(context, line, reason, raw)
    reading.add(found.finish(samples), locate, context)


def _add_other(
    found: SampleList, message: Message, time: int, position: int, context: Context, decoded: Decoded
) -> None:
    notifications = message.notification or ([message.update] if message.update else [])
    for notification in notifications:
        add_notification(found, notification, position, context)
    if message.updates:
        add_updates(found, message.source, message.prefix, message.updates, time, position)
    if deletes := len(message.deletes or ()) + sum(len(notification.delete) for notification in notifications):
        decoded.skip("a delete, which ends a series", deletes)
    elif not (notifications or message.updates):
        decoded.skip("a message without values, such as a sync response")


GNMIC_EVENT = Format("gnmic-event", "gnmic's event format", _is_event, decode_gnmic, line_by_line=one_document_a_line)
GNMIC_JSON = Format(
    "gnmic-json", "gnmic's json and protojson formats", _is_json, decode_gnmic, line_by_line=one_document_a_line
)
