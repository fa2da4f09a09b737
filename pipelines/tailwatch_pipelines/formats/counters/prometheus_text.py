"""Prometheus' text format, and OpenMetrics.

Ordinary lines are cut as columns. The plain parser is the rule, and gets every line that is in any way unusual.
"""

import re
from functools import partial

import numpy as np

from tailwatch_pipelines.formats.base import Context, Decoded, Format
from tailwatch_pipelines.formats.counters.catalog import Dialect
from tailwatch_pipelines.formats.counters.lookup import Flags, Integers, Memo
from tailwatch_pipelines.formats.counters.readings import Reading, read_blocks
from tailwatch_pipelines.formats.counters.samples import (
    NO_TIME,
    Keys,
    Pairs,
    SampleList,
    Samples,
    Values,
    epoch_us,
    epochs_us,
    read_epochs,
)
from tailwatch_pipelines.formats.counters.spans import Bytes, Lines, cut, first_lines, positions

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
_TYPE = re.compile(rb"^# TYPE \S+ (counter|gauge|untyped|unknown|histogram|summary|info)\b", re.MULTILINE)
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
    if b"# TYPE " in head[:4096] and _TYPE.search(head):
        return True
    samples = [_split(line) for line in first_lines(head)]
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
    return read_blocks(data, _DIALECT, context, partial(_add_block, fast=fast))


def _add_block(data: bytes, context: Context, reading: Reading, fast: bool) -> None:
    decoded, lines = reading.decoded, Lines(data)
    samples, left = cut_samples(lines) if fast else (None, np.arange(len(lines.ends)))
    found = SampleList()
    for number in left.tolist():
        if fault := _parse_plainly(lines[number].decode().strip(" \t\r"), number, found):
            decoded.reject(context, number + 1, fault, lines[number])
    reading.add(found.finish(samples), lines.locate, context)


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


def cut_samples(lines: Lines) -> tuple[Samples | None, Integers]:
    """The samples of the ordinary lines, and the numbers of the other lines but for comments."""
    raw = lines.raw
    left = (raw.take(lines.starts) != ord("#")) & (lines.ends > lines.starts)
    if not len(numbers := left.nonzero()[0]):
        return None, numbers
    starts, ends = lines.starts.take(numbers), lines.ends.take(numbers)
    spaces = positions(raw, " ")
    series_ends, value_ends = _last_spaces(raw, spaces, starts, ends)
    name_ends = _first_within(positions(raw, "{"), starts, series_ends)
    labelled = name_ends < series_ends
    sound = (raw.take(series_ends) == ord(" ")) & (labelled == (raw.take(series_ends - 1) == ord("}")))
    label_starts, time_starts = name_ends + labelled, np.minimum(value_ends + 1, ends)
    names, labels, texts, times = cut(
        lines.data, starts, name_ends, label_starts, np.maximum(series_ends - 1, label_starts),
        np.minimum(series_ends + 1, value_ends), value_ends, time_starts, ends,
    )  # fmt: skip
    values, name_keys = Values.of_text(texts), Keys.of(names)
    sound &= np.isfinite(values.real) & _sound_names(name_keys)
    time_us = np.full(len(numbers), NO_TIME)
    if (timed := value_ends < ends).any():
        epochs, whole = read_epochs(times, raw.take(time_starts), ends - time_starts)
        sound &= whole | ~timed
        time_us = epochs_us(epochs)
    if b"#" in lines.data:
        marks = positions(raw, "#")
        exemplars = marks[(raw.take(marks + 1) == ord("{")) | (raw.take(marks + 2, mode="clip") == ord("{"))]
        sound &= _first_within(exemplars, starts, ends) == ends
    left[numbers] = ~sound
    return Samples(name_keys, Keys.of(labels), time_us, values, numbers).where(sound), left.nonzero()[0]


def _last_spaces(raw: Bytes, spaces: Integers, starts: Integers, ends: Integers) -> tuple[Integers, Integers]:
    """Where each line's series ends, and where its value does. Labels may hold spaces, so they count from the end."""
    if len(spaces) == 2 * len(starts) and ((starts < spaces[0::2]) & (spaces[1::2] < ends)).all():
        previous, last = spaces[0::2], spaces[1::2]
    else:
        spaces = np.concatenate(([-1, -1], spaces))
        following = spaces.searchsorted(ends)
        previous, last = spaces.take(following - 2), spaces.take(following - 1)
        last = np.where(last < starts, ends, last)
    untimed = (previous < starts) | (raw.take(last - 1) == ord("}"))
    return (np.where(untimed, last, previous), np.where(untimed, ends, last)) if untimed.any() else (previous, last)


def _first_within(marks: Integers, starts: Integers, ends: Integers) -> Integers:
    """The first mark in each span, or else the span's end."""
    if len(marks) == len(starts) and ((starts <= marks) & (marks < ends)).all():
        return marks
    return np.minimum(np.append(marks, ends[-1]).take(marks.searchsorted(starts)), ends)


def _sound_names(names: Keys) -> Flags:
    def check(rows: Integers) -> Integers:
        return np.array([re.fullmatch(_NAME, name) is not None for name in names.fetch(rows)], np.int64)

    return _CHECKED_NAMES.answers(names.hashes, check).astype(np.bool_)


PROMETHEUS_TEXT = Format(
    "prometheus", "Prometheus' text format", _detect, decode_prometheus_text, line_by_line=lambda head: True
)
