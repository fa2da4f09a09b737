"""gNMI updates whose keys are still in their paths, turned into the names and tags of gnmic's events."""

import base64
import re
from functools import lru_cache
from typing import Any

import msgspec

from tailwatch_pipelines.formats.base import Context
from tailwatch_pipelines.formats.counters.json_values import Time, add_tree, time_us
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
