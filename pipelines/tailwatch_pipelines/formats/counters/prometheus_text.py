"""Prometheus' text format, and OpenMetrics.

Ordinary lines are cut as columns. The plain parser is the rule, and gets every line that is in any way unusual.
"""

import re

import numpy as np
import polars as pl

from tailwatch_pipelines.formats.base import Context, Decoded, Format
from tailwatch_pipelines.formats.counters.catalog import Dialect
from tailwatch_pipelines.formats.counters.lookup import Flags, Integers, Memo
from tailwatch_pipelines.formats.counters.readings import read_samples
from tailwatch_pipelines.formats.counters.samples import (
    NO_TIME,
    Keys,
    Pairs,
    SampleList,
    Samples,
    Values,
    epoch_us,
    epochs_us,
    filled,
)
from tailwatch_pipelines.formats.counters.spans import Lines, cut, is_digit, positions

_NAME = r"[A-Za-z_:][A-Za-z0-9_:.]*+"
_QUOTED = r'"(?:[^"\\]++|\\.)*+"'
_LABEL = rf"[ \t]*+({_NAME}|{_QUOTED})[ \t]*+=[ \t]*+({_QUOTED})[ \t]*+"
_LABELS = re.compile(rf"(?:{_LABEL}(?:,|$))*+[ \t]*")
# Labels are checked only where the name is of use.
_LINE = re.compile(rf"({_NAME})(?:[ \t]*+\{{(.*)\}}|[ \t])[ \t]*+([^{{}}]++)")
_EXEMPLAR = re.compile(rf'((?:[^"#]++|{_QUOTED})*+)# ?\{{.*')
# A name with unusual characters is quoted, and stands first among the labels.
_QUOTED_NAME = re.compile(rf'^\{{[ \t]*"({_NAME})"[ \t]*(?:,|(?=\}}))')
_READING = re.compile(r"(\S+)(?:[ \t]+(-?[0-9]{1,30}(?:\.[0-9]*)?(?:[eE]\+?[0-9]{1,2})?))?")
_NUMBER = re.compile(r"[+-]?(?:(?:[0-9]++\.?[0-9]*+|\.[0-9]++)(?:e[+-]?[0-9]+)?|inf(?:inity)?|nan)", re.IGNORECASE)
_DCGM_FAILURE = "ERROR - "
_CHECKED_NAMES = Memo(max_size=100_000)


def _read_labels(text: str) -> Pairs:
    if not _LABELS.fullmatch(text):
        raise ValueError('has labels that are not name="value", separated by commas')
    return [(name.strip('"'), _unescaped(value[1:-1])) for name, value in re.findall(_LABEL, text)]


def _unescaped(text: str) -> str:
    return re.sub(r'\\([\\"n])', lambda escape: escape[1].replace("n", "\n"), text) if "\\" in text else text


_DIALECT = Dialect(_read_labels, together=False)


def _detect(head: bytes) -> bool:
    if re.search(rb"^# TYPE \S+ (counter|gauge|untyped|unknown|histogram|summary|info)\b", head, re.MULTILINE):
        return True
    lines = [line for text in head.decode(errors="replace").split("\n", 50)[:50] if (line := text.strip())]
    samples = [_split(line) for line in lines if not line.startswith("#")]
    sound = [match for match in samples if match and _is_reading(match[3]) and _LABELS.fullmatch(match[2] or "")]
    # A word and a number could be anything, so lines without labels count only in plenty.
    bare = sum("_" in match[1] and not match[1].endswith(":") for match in sound)
    return any(match[2] for match in sound) or 2 * bare > len(samples)


def _split(text: str) -> re.Match[str] | None:
    """The name, the labels and the rest."""
    exemplar = _EXEMPLAR.fullmatch(text)
    return _LINE.fullmatch(_QUOTED_NAME.sub(r"\1{", exemplar[1].rstrip(" \t") if exemplar else text))


def _is_reading(text: str) -> bool:
    return bool((reading := _READING.fullmatch(text)) and _NUMBER.fullmatch(reading[1]))


def decode_prometheus_text(data: bytes, context: Context, fast: bool = True) -> Decoded:
    decoded, lines = Decoded(), Lines(data)
    samples, left = _cut_ordinary(lines) if fast else (None, np.arange(len(lines.ends)))
    found = SampleList()
    for number in left.tolist():
        if fault := _parse_plainly(lines[number].decode().strip(" \t\r"), number, found):
            decoded.reject(context, number + 1, fault, lines[number])
    return read_samples(found.finish(samples), _DIALECT, lines.locate, context, decoded)


def _parse_plainly(text: str, number: int, found: SampleList) -> str | None:
    """Add the line's sample, or say what is wrong with it."""
    if not text or text.startswith("#"):
        return None
    line = _split(text)
    if line is None:
        return 'is not a sample, which is name{label="value"} number [time]'
    name, labels = line[1], line[2] or ""
    if line[3].startswith(_DCGM_FAILURE):
        found.add(name, labels, NO_TIME, "NaN", number)
        return None
    reading = _READING.fullmatch(line[3])
    if reading is None or not _NUMBER.fullmatch(reading[1]):
        return f"{line[3][:60]!r} is not a number, or a number and a time"
    time = reading[2] or "0"
    found.add(name, labels, epoch_us(int(time) if time.isdigit() else float(time)), reading[1], number)
    return None


def _cut_ordinary(lines: Lines) -> tuple[Samples | None, Integers]:
    """The samples of the ordinary lines, and the numbers of the other lines but for comments."""
    raw = lines.raw
    lead = raw.take(lines.starts)
    left = (lead != ord("#")) & (lines.ends > lines.starts)
    numbers = left.nonzero()[0]
    if not len(numbers):
        return None, numbers
    starts, ends = lines.starts.take(numbers), lines.ends.take(numbers)
    name_ends, label_starts, label_ends, series_ends = _series_bounds(lines, starts, ends)
    # What follows the series is one space and the value, and maybe one more and the time.
    spaces = np.append(positions(raw, " "), len(raw))
    if (bare := (series_ends < 0).nonzero()[0]).size:
        space = np.minimum(spaces.take(spaces.searchsorted(starts[bare])), ends[bare])
        name_ends[bare] = label_starts[bare] = label_ends[bare] = series_ends[bare] = space
    if len(spaces) == 2 * len(starts) + 1 and (spaces[:-1:2] == series_ends).all():
        value_ends = np.minimum(spaces[1::2], ends)
    else:
        value_ends = np.minimum(spaces.take(spaces.searchsorted(series_ends, "right"), mode="clip"), ends)
    value_starts, time_starts = np.minimum(series_ends + 1, ends), np.minimum(value_ends + 1, ends)
    names, labels, texts, times = cut(
        lines.data, starts, name_ends, label_starts, label_ends, value_starts, value_ends, time_starts, ends
    )
    values, name_keys = Values.of_text(texts), Keys.of(names)
    sound = (raw.take(series_ends) == ord(" ")) & np.isfinite(values.real)
    time_us = np.full(len(numbers), NO_TIME)
    if (timed := value_ends < ends).any():
        epochs, whole = filled(times.cast(pl.Int64, strict=False))
        sound &= ~timed | (whole & is_digit(raw.take(time_starts)) & (ends - time_starts < 30))
        time_us = epochs_us(epochs.astype(np.int64, copy=False))
    sound &= _sound_names(name_keys)
    if b"#" in lines.data:
        marks = positions(raw, "#")
        marks = marks[(raw.take(marks + 1) == ord("{")) | (raw.take(marks + 2, mode="clip") == ord("{"))]
        sound &= marks.searchsorted(starts) == marks.searchsorted(ends)
    left[numbers] = ~sound
    return Samples(name_keys, Keys.of(labels), time_us, values, numbers).where(sound), left.nonzero()[0]


def _series_bounds(lines: Lines, starts: Integers, ends: Integers) -> tuple[Integers, Integers, Integers, Integers]:
    """Where the name ends, the labels start and end, and the series ends. The last is -1 in a line without labels."""
    opens, closes = positions(lines.raw, "{"), positions(lines.raw, "}")
    if (
        not len(opens) == len(closes) == len(starts)
        or not ((starts < opens) & (opens < closes) & (closes < ends)).all()
    ):
        opens, closes = np.append(opens, len(lines.raw)), np.concatenate(([-1], closes))
        opens, closes = opens.take(opens.searchsorted(starts)), closes.take(closes.searchsorted(ends) - 1)
    return opens, opens + 1, closes, np.where(opens < closes, closes + 1, -1)


def _sound_names(names: Keys) -> Flags:
    def check(rows: Integers) -> Integers:
        return np.array([re.fullmatch(_NAME, name) is not None for name in names.fetch(rows)], np.int64)

    return _CHECKED_NAMES.answers(names.hashes, check).astype(np.bool_)


PROMETHEUS_TEXT = Format(
    "prometheus", "Prometheus' text format", _detect, decode_prometheus_text, line_by_line=lambda head: True
)
