"""Streams of JSON messages with a time, tags and values, as gnmic and Telegraf write them to Kafka or a terminal."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from itertools import chain
from typing import TypeVar

import msgspec
import numpy as np
import polars as pl

from tailwatch_pipelines.errors import InputError
from tailwatch_pipelines.formats.base import Context, Decoded
from tailwatch_pipelines.formats.counters.catalog import Dialect
from tailwatch_pipelines.formats.counters.lookup import Flags, Integers
from tailwatch_pipelines.formats.counters.samples import (
    BAD_TIME,
    NO_TIME,
    Keys,
    Locate,
    SampleList,
    Samples,
    Values,
    epoch_us,
    epochs_us,
    json_labels,
    labels_text,
    microseconds,
)
from tailwatch_pipelines.formats.counters.spans import Bytes, cut, ends_of, positions, valid_utf8
from tailwatch_pipelines.formats.documents import is_one_document, split_documents
from tailwatch_pipelines.formats.times import parse_time

Document = TypeVar("Document")
Message = TypeVar("Message")

# A long stream may be cut here, since this occurs inside no valid document.
BETWEEN_DOCUMENTS = re.compile(rb"[}\]]\n(?=[\[{])")
_OPENING = re.compile(rb"^[\[{]", re.MULTILINE)
_LOG_LINE = re.compile(rb"(?:[\w$#%>~-][^\"{}]*|\d{4}/\d\d/\d\d .*|[^\"]*[$#] gnmic .*)")

JSON_TAGS = Dialect(json_labels, together=True)
JSON_LABELS = Dialect(json_labels, together=False)
EMPTY = msgspec.Raw(b"{}")
Time = int | float | str | None
# Sets aside the message at a position, for a reason.
Rejecter = Callable[[int, str], None]

# Members that identify an entry of a YANG list, or the port of a record such as LANZ's.
_KEYS = ("name", "interface-id", "index", "priority", "queue-number", "intfName", "trafficClass")


def one_document_a_line(head: bytes) -> bool:
    return is_one_document(head.lstrip().partition(b"\n")[0])


def json_start(head: bytes) -> bytes:
    """The head from its first document on, past a prompt or log lines. Empty if there is none."""
    stripped = head.lstrip()
    if stripped.startswith((b"{", b"[")):
        return stripped
    opening = _OPENING.search(head, 0, 4096)
    return head[opening.start() :] if opening else b""


def read_messages(
    data: bytes,
    decoder: msgspec.json.Decoder[Document],
    messages_of: Callable[[Document], Sequence[Message]],
    context: Context,
    decoded: Decoded,
) -> tuple[list[Message], Locate]:
    """The messages of all documents, and a way to find one's line. A bad document is rejected, and the rest kept."""
    data, lines = valid_utf8(data), []
    try:
        documents = decoder.decode_lines(data)
    except (msgspec.DecodeError, RecursionError):
        documents = []
        for line, text in split_documents(data, context):
            try:
                documents.append(decoder.decode(text))
                lines.append(line)
            except (msgspec.DecodeError, RecursionError) as error:
                if _LOG_LINE.fullmatch(text) and b"\n{\n" in b"\n" + data[:4096]:
                    decoded.skip("a terminal's log line")
                else:
                    decoded.reject(context, line, f"not a readable message: {str(error)[:200]}", text)
    batches = list(map(messages_of, documents))
    messages = list(chain.from_iterable(batches))

    @cache
    def message_lines() -> Sequence[int | None]:
        starts = lines or [line for line, _ in split_documents(data, context)]
        if len(starts) != len(batches):
            return [None] * len(messages)
        return [line for line, batch in zip(starts, batches, strict=True) for _ in batch]

    return messages, lambda position: (message_lines()[position], msgspec.json.encode(messages[position]))


def time_us(time: Time, context: Context) -> int:
    if not isinstance(time, str):
        return NO_TIME if time is None else epoch_us(time)
    try:
        return microseconds(parse_time(time, context.read))
    except InputError:
        return BAD_TIME


def times_us(times: list[Time], context: Context) -> Integers:
    if set(map(type, times)) == {int}:
        with suppress(OverflowError):
            return epochs_us(np.array(times, np.int64))
    return np.array([time_us(time, context) for time in times], np.int64)


def rejecter(locate: Locate, context: Context, decoded: Decoded) -> Rejecter:
    def reject(position: int, reason: str) -> None:
        line, raw = locate(position)
        decoded.reject(context, line, reason, raw)

    return reject


def leaves(name: str, value: object, tags: dict[str, object]) -> Iterator[tuple[str, dict[str, object], str]]:
    """The name, tags and text of each plain value in a tree. Keys found on the way become tags, as in gnmic."""
    if isinstance(value, dict):
        element = name.rpartition("/")[2].rpartition(":")[2]
        keys = {key: value[key] for key in _KEYS if isinstance(value.get(key), str | int)}
        if keys:
            tags = tags | {key if key != key.lower() else f"{element}_{key}": text for key, text in keys.items()}
        for key, member in value.items():
            yield from leaves(f"{name}/{key}" if name else key, member, tags)
    elif isinstance(value, list):
        for position, member in enumerate(value):
            yield from leaves(name if isinstance(member, dict) else f"{name}/{position}", member, tags)
    else:
        yield name, tags, value if isinstance(value, str) else msgspec.json.encode(value).decode()


def add_tree(found: SampleList, name: str, value: object, tags: dict[str, object], time: int, message: int) -> None:
    text = labels_text(tags)
    for leaf, own_tags, leaf_value in leaves(name, value, tags):
        found.add(leaf, text if own_tags is tags else labels_text(own_tags), time, leaf_value, message)


def read_objects(
    tags: Sequence[msgspec.Raw], values: Sequence[msgspec.Raw], times: Integers, reject: Rejecter, fast: bool
) -> Samples:
    """Samples whose `message` is the position in these lists."""
    data = b"".join(values)
    ends = ends_of(values)
    raw = np.frombuffer(data, np.uint8)
    plain = _not_flat(data, raw, ends) if fast else np.ones(len(values), np.bool_)
    found = SampleList()
    for message in plain.nonzero()[0].tolist():
        try:
            own_tags: dict[str, object] = dict(json_labels(bytes(tags[message]).decode()))
            tree = msgspec.json.decode(values[message], type=dict[str, object] | None)
            add_tree(found, "", tree or {}, own_tags, int(times[message]), message)
        except (ValueError, RecursionError) as error:
            reject(message, f"not a readable message: {str(error)[:200]}")
    flat = (~plain).nonzero()[0]
    if not len(flat):
        return found.finish()
    if plain.any():
        tags, values = [tags[message] for message in flat.tolist()], [values[message] for message in flat.tolist()]
        data, ends = b"".join(values), ends_of(values)
    names, texts, owners = _members(data, ends)
    tag_ends = ends_of(tags)
    (tag_texts,) = cut(b"".join(tags), np.concatenate(([0], tag_ends[:-1])), tag_ends)
    messages = flat.take(owners)
    samples = Samples(Keys.of(names), Keys.of(tag_texts).at(owners), times[messages], Values.of_text(texts), messages)
    return found.finish(samples)


def _not_flat(data: bytes, raw: Bytes, ends: Integers) -> Flags:
    """Which of these valid JSON values `_members` cannot cut: those with nesting, escapes or unusual spacing."""
    plain: Flags = raw.take(ends - 1) != ord("}")
    for mark in (b"\\", b"[", b"\n", b"\t", b"\r"):
        if mark in data:
            plain[ends.searchsorted(positions(raw, mark.decode()), "right")] = True
    braces = positions(raw, "{")
    if len(braces) != len(ends) or plain.any():
        plain |= np.diff(braces.searchsorted(ends), prepend=0) != 1
    if b" " in data:
        spaces = positions(raw, " ")
        before = raw.take(spaces - 1)
        plain[ends.searchsorted(spaces[(before != ord(":")) & (before != ord(","))], "right")] = True
    return plain


def _members(data: bytes, ends: Integers) -> tuple[pl.Series, pl.Series, Integers]:
    """The keys and values of flat objects, and the object that each belongs to."""
    raw = np.frombuffer(data, np.uint8)
    quotes = positions(raw, '"')
    is_key = (raw.take(quotes[1::2] + 1) == ord(":")).nonzero()[0]
    key_starts, key_ends = quotes[0::2].take(is_key) + 1, quotes[1::2].take(is_key)
    owners = np.repeat(np.arange(len(ends)), np.diff(key_starts.searchsorted(ends), prepend=0))
    starts = key_ends + 2
    starts += raw.take(starts) == ord(" ")
    # A value stops at the comma before the next key, or at its object's closing brace.
    stops = np.full(len(starts), len(data))
    stops[:-1] = key_starts[1:] - 2
    stops[:-1] -= raw.take(stops[:-1]) == ord(" ")
    stops = np.minimum(stops, ends.take(owners) - 1)
    quoted = raw.take(starts) == ord('"')
    names, texts = cut(data, key_starts, key_ends, starts + quoted, stops - quoted)
    return names, texts, owners
