"""InfluxDB line protocol: Telegraf's measurements, and the records themselves as measurements.

This parser is the rule. `line_columns` takes the ordinary lines off its hands.
"""

import re
from functools import partial

import numpy as np
import polars as pl

from tailwatch_pipelines.formats.base import Context, Decoded, Format
from tailwatch_pipelines.formats.counters.catalog import Dialect
from tailwatch_pipelines.formats.counters.line_columns import BOOLEAN, cut_points
from tailwatch_pipelines.formats.counters.lookup import Integers
from tailwatch_pipelines.formats.counters.measurements import Points, split_points
from tailwatch_pipelines.formats.counters.readings import Reading, read_blocks
from tailwatch_pipelines.formats.counters.samples import (
    BAD_TIME,
    NO_TIME,
    Keys,
    Pairs,
    SampleList,
    epochs_us,
)
from tailwatch_pipelines.formats.counters.spans import Lines, first_lines

_WORD = r"(?:[^\\ ,=]|\\.)++"
_NUMBER = r"[+-]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?"
_VALUE = rf'(?:"(?:[^\\"]|\\.)*+"|[+-]?[0-9]++[iu]|(?>{_NUMBER})|{BOOLEAN}|NaN|[+-]?Inf)(?![^ ,])'
_MEASUREMENT = r"(?:[^\\ ,]|\\.)++"
_TAG = rf",({_WORD})=((?:[^\\ ,]|\\.)*+)"
_FIELD = re.compile(rf"({_WORD})=({_VALUE})")
_HEAD = re.compile(rf"({_MEASUREMENT})((?:,(?:[^\\ ]|\\.)*+)?) +")
_LINE = re.compile(rf"{_HEAD.pattern}({_WORD}={_VALUE}(?:,{_WORD}={_VALUE})*+)(?: +(-?[0-9]{{1,30}}))?")
_TAGS = re.compile(rf"(?:{_TAG})*+")


def _unescaped(text: str) -> str:
    return re.sub(r"\\([ ,=\\])", r"\1", text) if "\\" in text else text


def _read_tags(text: str) -> Pairs:
    if not _TAGS.fullmatch(text):
        raise ValueError("has a tag that is not key=value")
    return [(_unescaped(key), _unescaped(value)) for key, value in re.findall(_TAG, text)]


_DIALECT = Dialect(_read_tags, together=True)


def _detect(head: bytes) -> bool:
    matches = (_LINE.fullmatch(line) for line in first_lines(head) if not line.startswith(("{", "[")))
    return any(match and "{" not in match[1] and _TAGS.fullmatch(match[2]) for match in matches)


def decode_line_protocol(data: bytes, context: Context, fast: bool = True) -> Decoded:
    return read_blocks(data, _DIALECT, context, partial(_add_block, fast=fast))


def _add_block(data: bytes, context: Context, reading: Reading, fast: bool) -> None:
    decoded, lines = reading.decoded, Lines(data)
    points, left = cut_points(lines, context.precision) if fast else (None, np.arange(len(lines.ends)))
    if points is None or len(left):
        plain = _parse_plainly(lines, left, context, decoded)
        points = plain if points is None else points.then(plain)
    samples, records = split_points(points, _read_tags, lines.locate, context)
    reading.add(samples, lines.locate, context)
    reading.others += records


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


LINE_PROTOCOL = Format(
    "line-protocol", "InfluxDB line protocol", _detect, decode_line_protocol, line_by_line=lambda head: True
)
