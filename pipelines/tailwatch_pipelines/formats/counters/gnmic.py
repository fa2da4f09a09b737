"""gNMI as gnmic writes it: the `event`, `json` and `protojson` formats, from Kafka or from a terminal."""

import base64
import re
from functools import lru_cache, partial
from typing import Any

import msgspec

from tailwatch_pipelines.formats.base import Context, Decoded, Format
from tailwatch_pipelines.formats.counters.json_messages import (
    BETWEEN_DOCUMENTS,
    EMPTY,
    JSON_TAGS,
    Time,
    add_tree,
    json_start,
    one_document_a_line,
    read_messages,
    read_objects,
    rejecter,
    time_us,
    times_us,
)
from tailwatch_pipelines.formats.counters.readings import Reading, read_blocks
from tailwatch_pipelines.formats.counters.samples import SampleList

# A key's value may hold slashes, so a path cannot simply be split.
_ELEMENT = re.compile(r"([^/\[]*)((?:\[[^\]]*\])*)/?")
_KEY = re.compile(r"\[([^=\]]*)=([^\]]*)\]")
_MAX_PATH_LENGTH = 2_048


class Update(msgspec.Struct, gc=False):
    path: str = msgspec.field(default="", name="Path")
    values: dict[str, Any] | None = None


class Element(msgspec.Struct, gc=False):
    name: str = ""
    key: dict[str, str] = {}


class Path(msgspec.Struct, gc=False):
    elem: list[Element] = []
    target: str | None = None


class TypedUpdate(msgspec.Struct, gc=False):
    path: Path | None = None
    val: dict[str, Any] = {}


class Notification(msgspec.Struct, gc=False):
    timestamp: Time = None
    prefix: Path | None = None
    update: list[TypedUpdate] = []
    delete: list[Any] = []


def _name_and_tags(elements: list[Element]) -> tuple[str, dict[str, object]]:
    tags: dict[str, object] = {}
    for element in elements:
        name = element.name.rpartition(":")[2]
        tags |= {f"{name}_{key}" if name else key: value for key, value in element.key.items()}
    return "/".join(element.name for element in elements if element.name), tags


@lru_cache(16_384)
def _parsed(path: str) -> tuple[str, dict[str, object]]:
    return _name_and_tags([Element(name, dict(_KEY.findall(keys))) for name, keys in _ELEMENT.findall(path)])


def add_updates(
    found: SampleList, source: str | None, prefix: str | None, updates: list[Update], time: int, message: int
) -> None:
    for update in updates:
        name, tags = _parsed(f"{prefix or ''}/{update.path}"[:_MAX_PATH_LENGTH])
        for value in (update.values or {}).values():
            add_tree(found, name, value, tags | {"source": source}, time, message)


def add_notification(found: SampleList, notification: Notification, message: int, context: Context) -> None:
    prefix = notification.prefix or Path()
    time = time_us(notification.timestamp, context)
    # SONiC puts the database's name where others put the device's.
    target = None if (prefix.target or "").endswith("_DB") else prefix.target
    for update in notification.update:
        name, tags = _name_and_tags(prefix.elem + (update.path or Path()).elem)
        for kind, value in update.val.items():
            add_tree(found, name, _untyped(kind, value), tags | {"source": target}, time, message)


def _untyped(kind: str, value: object) -> object:
    if kind in ("jsonVal", "jsonIetfVal") and isinstance(value, str):
        try:
            return msgspec.json.decode(base64.b64decode(value))
        except (ValueError, RecursionError):
            return value
    if kind == "decimalVal" and isinstance(value, dict):
        return f"{value.get('digits', 0)}e-{value.get('precision', 0)}"
    return value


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
    messages, locate = read_messages(
        data, _DECODER, lambda one: one if isinstance(one, list) else [one], context, decoded
    )
    if not messages:
        return
    times = times_us([message.timestamp for message in messages], context)
    tags, values = [message.tags for message in messages], [message.values for message in messages]
    samples = read_objects(tags, values, times, rejecter(locate, context, decoded), fast)
    found = SampleList()
    for position in [position for position, own in enumerate(values) if own is EMPTY]:
        _add_other(found, messages[position], int(times[position]), position, context, decoded)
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
