"""Messages with a time, an object of tags and an object of values, as gnmic and Telegraf write them."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

import msgspec
import numpy as np
import polars as pl

from tailwatch_pipelines.errors import InputError
from tailwatch_pipelines.formats.base import Context
from tailwatch_pipelines.formats.counters.catalog import Dialect
from tailwatch_pipelines.formats.counters.lookup import Flags, Integers
from tailwatch_pipelines.formats.counters.samples import (
    BAD_TIME,
    NO_TIME,
    Keys,
    SampleList,
    Samples,
    Values,
    epoch_us,
    epochs_us,
    json_labels,
    labels_text,
    microseconds,
)
from tailwatch_pipelines.formats.counters.spans import Bytes, cut, ends_of, positions
from tailwatch_pipelines.formats.times import parse_time

JSON_TAGS = Dialect(json_labels, together=True)
JSON_LABELS = Dialect(json_labels, together=False)
EMPTY = msgspec.Raw(b"{}")
Time = int | float | str | None

# Members that identify an entry of a YANG list, or the port of a record such as LANZ's.
_KEYS = ("name", "interface-id", "index", "priority", "queue-number", "intfName", "trafficClass")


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
    tags: Sequence[msgspec.Raw], values: Sequence[msgspec.Raw], times: Integers, fast: bool = True
) -> tuple[Samples, dict[int, str]]:
    """Samples whose `message` is the position in these lists, and the reason for each message that gave none."""
    data = b"".join(values)
    ends = ends_of(values)
    raw = np.frombuffer(data, np.uint8)
    plain = _not_flat(data, raw, ends) if fast else np.ones(len(values), np.bool_)
    found, faults = SampleList(), {}
    for message in plain.nonzero()[0].tolist():
        try:
            own_tags: dict[str, object] = dict(json_labels(bytes(tags[message]).decode()))
            tree = msgspec.json.decode(values[message], type=dict[str, object] | None)
            add_tree(found, "", tree or {}, own_tags, int(times[message]), message)
        except (ValueError, RecursionError) as error:
            faults[message] = f"not a readable message: {str(error)[:200]}"
    flat = (~plain).nonzero()[0]
    if not len(flat):
        return found.finish(), faults
    if plain.any():
        tags, values = [tags[message] for message in flat.tolist()], [values[message] for message in flat.tolist()]
        data, ends = b"".join(values), ends_of(values)
    names, texts, owners = _members(data, ends)
    tag_ends = ends_of(tags)
    (tag_texts,) = cut(b"".join(tags), np.concatenate(([0], tag_ends[:-1])), tag_ends)
    messages = flat.take(owners)
    samples = Samples(Keys.of(names), Keys.of(tag_texts).at(owners), times[messages], Values.of_text(texts), messages)
    return found.finish(samples), faults


def _not_flat(data: bytes, raw: Bytes, ends: Integers) -> Flags:
    """Which of these sound JSON values is other than one level of members, without escapes, as programs space it."""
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
