"""InfluxDB line protocol: Telegraf's measurements, and the records themselves as measurements.

Ordinary lines are cut as columns. The plain parser is the rule, and gets every line that is in any way unusual.
"""

import re

import numpy as np
import polars as pl

from tailwatch_pipelines.formats.base import Context, Decoded, Format, combine
from tailwatch_pipelines.formats.counters.catalog import Dialect
from tailwatch_pipelines.formats.counters.lookup import Flags, Integers
from tailwatch_pipelines.formats.counters.measurements import Points, split_points
from tailwatch_pipelines.formats.counters.readings import read_samples
from tailwatch_pipelines.formats.counters.samples import (
    BAD_TIME,
    NO_TIME,
    Keys,
    Pairs,
    SampleList,
    Samples,
    Values,
    epochs_us,
    filled,
)
from tailwatch_pipelines.formats.counters.spans import Lines, cut, is_digit, take

_WORD = r"(?:[^\\ ,=]|\\.)++"
_NUMBER = r"[+-]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?"
_BOOLEAN = "[tTfF]|[Tt]rue|TRUE|[Ff]alse|FALSE"
_VALUE = rf'(?:"(?:[^\\"]|\\.)*+"|[+-]?[0-9]++[iu]|(?>{_NUMBER})|{_BOOLEAN}|NaN|[+-]?Inf)(?![^ ,])'
_MEASUREMENT = r"(?:[^\\ ,]|\\.)++"
_TAG = rf",({_WORD})=((?:[^\\ ,]|\\.)*+)"
_FIELD = re.compile(rf"({_WORD})=({_VALUE})")
_HEAD = re.compile(rf"({_MEASUREMENT})((?:,(?:[^\\ ]|\\.)*+)?) +")
_LINE = re.compile(rf"{_HEAD.pattern}({_WORD}={_VALUE}(?:,{_WORD}={_VALUE})*+)(?: +(-?[0-9]{{1,30}}))?")
_TAGS = re.compile(rf"(?:{_TAG})*+")
_SPACE, _COMMA, _EQUALS, _QUOTE, _BACKSLASH = b' ,="\\'


def _unescaped(text: str) -> str:
    return re.sub(r"\\([ ,=\\])", r"\1", text) if "\\" in text else text


def _read_tags(text: str) -> Pairs:
    if not _TAGS.fullmatch(text):
        raise ValueError("has a tag that is not key=value")
    return [(_unescaped(key), _unescaped(value)) for key, value in re.findall(_TAG, text)]


_DIALECT = Dialect(_read_tags, together=True)


def _detect(head: bytes) -> bool:
    lines = (line.strip() for line in head.decode(errors="replace").split("\n", 50)[:50])
    matches = (_LINE.fullmatch(line) for line in lines if not line.startswith(("#", "{", "[")))
    return any(match and "{" not in match[1] and _TAGS.fullmatch(match[2]) for match in matches)


def decode_line_protocol(data: bytes, context: Context, fast: bool = True) -> Decoded:
    decoded, lines = Decoded(), Lines(data)
    points, left = _cut_ordinary(lines, context) if fast else (None, np.arange(len(lines.ends)))
    if points is None or len(left):
        plain = _parse_plainly(lines, left, context, decoded)
        points = plain if points is None else points.then(plain)
    samples, records = split_points(points, _read_tags, lines.locate, context)
    read_samples(samples, _DIALECT, lines.locate, context, decoded)
    return combine([decoded, *records]) if records else decoded


def _parse_plainly(lines: Lines, numbers: Integers, context: Context, decoded: Decoded) -> Points:
    found, measurements = SampleList(), []
    for number in numbers.tolist():
        text = lines[number].decode().strip(" \t\r")
        if not text or text.startswith("#"):
            continue
        match = _LINE.fullmatch(text)
        if match is None:
            decoded.reject(context, number + 1, _fault(text), lines[number])
            continue
        time_us = NO_TIME
        if match[4]:
            epoch = int(match[4])
            time_us = int(epochs_us(np.array([epoch]), context.precision)[0]) if abs(epoch) < 2**63 else BAD_TIME
        for field, value in _FIELD.findall(match[3]):
            found.add(_unescaped(field), match[2], time_us, _bare(value), number)
            measurements.append(_unescaped(match[1]))
    return Points(found.finish(), Keys.of(pl.Series(measurements, dtype=pl.String)))


def _bare(value: str) -> str:
    if value.startswith('"'):
        return re.sub(r'\\(["\\])', r"\1", value[1:-1])
    return value[:-1] if value[-1] in "iu" else value


def _fault(text: str) -> str:
    head = _HEAD.match(text)
    if head is None:
        return "has no fields; a line is measurement,tag=value field=value time"
    position = head.end()
    while field := _FIELD.match(text, position):
        position = field.end() + 1
        if text[field.end() : position] != ",":
            return f"{text[position : position + 60]!r} is not a time in whole s, ms, us or ns"
    return f"{text[position : position + 60]!r} is not field=value, with a number, a quoted string or a boolean"


def _cut_ordinary(lines: Lines, context: Context) -> tuple[Points | None, Integers]:
    """The points of the ordinary lines, and the numbers of the other lines."""
    raw = lines.raw
    spaces, commas, equals = (_unescaped_positions(lines, mark) for mark in (_SPACE, _COMMA, _EQUALS))
    first_space = spaces.searchsorted(lines.starts)
    space_count = np.diff(first_space, append=len(spaces))
    lead = raw.take(lines.starts)
    ordinary = (space_count >= 1) & (space_count <= 2) & (lead >= ord("A")) & (lead != _BACKSLASH)
    if b"\\" in lines.data:
        escapes = (raw == _BACKSLASH).nonzero()[0]
        ordinary[lines.ends.searchsorted(escapes[raw.take(escapes + 1) == _BACKSLASH])] = False
    numbers = ordinary.nonzero()[0]
    if not len(numbers):
        return None, np.arange(len(ordinary))
    starts, ends, first_space = lines.starts[numbers], lines.ends[numbers], first_space[numbers]
    head_ends = spaces.take(first_space)
    fields_ends = np.minimum(spaces.take(first_space + 1, mode="clip"), ends)
    fields_ends[space_count[numbers] == 1] = ends[space_count[numbers] == 1]

    commas = np.append(commas, len(raw))
    name_ends = np.minimum(commas.take(commas.searchsorted(starts)), head_ends)
    names, tags, times = cut(
        lines.data, starts, name_ends, name_ends, head_ends, np.minimum(fields_ends + 1, ends), ends
    )
    epochs, sound = filled(times.cast(pl.Int64, strict=False))
    sound = (sound & is_digit(raw.take(fields_ends + 1, mode="clip")) & (ends - fields_ends < 30)) | (
        fields_ends == ends
    )

    first_comma, first_equals = commas.searchsorted(head_ends), equals.searchsorted(head_ends)
    counts = equals.searchsorted(fields_ends) - first_equals
    sound &= counts == commas.searchsorted(fields_ends) - first_comma + 1
    counts[~sound] = 0
    owners = np.repeat(np.arange(len(numbers)), counts)
    nth = np.arange(len(owners)) - (counts.cumsum() - counts).take(owners)
    key_ends, next_comma = equals.take(first_equals.take(owners) + nth), first_comma.take(owners) + nth
    key_starts = np.maximum(commas.take(next_comma - 1, mode="clip") * (nth > 0), head_ends.take(owners)) + 1
    value_ends = np.minimum(commas.take(next_comma), fields_ends.take(owners))
    if not (in_turn := (key_starts < key_ends) & (key_ends + 1 < value_ends)).all():
        sound[owners[~in_turn]] = False
        keep = sound.take(owners)
        owners, key_starts, key_ends, value_ends = owners[keep], key_starts[keep], key_ends[keep], value_ends[keep]
    keys, values, readable = _cut_fields(lines, key_starts, key_ends, value_ends)
    sound[owners[~readable]] = False

    time_us = epochs_us(epochs.astype(np.int64, copy=False), context.precision).take(owners)
    samples = Samples(_named(keys, lines), Keys.of(tags).at(owners), time_us, values, numbers.take(owners))
    ordinary[numbers] = sound
    points = Points(samples, _named(names, lines).at(owners))
    return points if sound.all() else points.where(sound.take(owners)), (~ordinary).nonzero()[0]


def _unescaped_positions(lines: Lines, mark: int) -> Integers:
    found: Integers = (lines.raw == mark).nonzero()[0]
    return found[lines.raw.take(found - 1) != _BACKSLASH] if b"\\" in lines.data else found


def _named(names: pl.Series, lines: Lines) -> Keys:
    return Keys.of(names.str.replace_all(r"\\([ ,=])", "$1") if b"\\" in lines.data else names)


def _cut_fields(
    lines: Lines, key_starts: Integers, key_ends: Integers, ends: Integers
) -> tuple[pl.Series, Values, Flags]:
    """Keys, values without their quotes or suffix, and which values the plain parser would read the same."""
    starts, last = key_ends + 1, lines.raw.take(ends - 1)
    suffixed = (last == ord("i")) | (last == ord("u"))
    quoted = (last == _QUOTE) & (lines.raw.take(starts) == _QUOTE) & (ends - starts > 1)
    keys, texts = cut(lines.data, key_starts, key_ends, starts + quoted, ends - (suffixed | quoted))
    values = Values.of_text(texts)
    readable = values.exact | (~suffixed & np.isfinite(values.real))
    if len(doubtful := (~readable).nonzero()[0]):
        words = take(texts, doubtful)
        readable[doubtful] = np.select(
            [quoted[doubtful], suffixed[doubtful]],
            [~words.str.contains(r'["\\]').to_numpy(), words.str.contains("^-[0-9]+$").to_numpy()],
            words.str.contains(f"^(?:{_BOOLEAN})$").to_numpy(),
        )
    return keys, values, readable


LINE_PROTOCOL = Format(
    "line-protocol", "InfluxDB line protocol", _detect, decode_line_protocol, line_by_line=lambda head: True
)
