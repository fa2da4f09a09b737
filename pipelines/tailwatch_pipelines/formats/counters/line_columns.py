"""Line protocol cut as columns. Any line that is not plainly sound is left to the parser in `line_protocol`."""

from typing import NamedTuple

import numpy as np
import polars as pl

from tailwatch_pipelines.formats.counters.lookup import Flags, Integers
from tailwatch_pipelines.formats.counters.measurements import Points
from tailwatch_pipelines.formats.counters.samples import Keys, Samples, Values, epochs_us, read_epochs
from tailwatch_pipelines.formats.counters.spans import Bytes, Lines, cut, positions, take

BOOLEAN = "[tTfF]|[Tt]rue|TRUE|[Ff]alse|FALSE"
_SPACE, _COMMA, _EQUALS, _NEWLINE, _QUOTE, _BACKSLASH = b' ,=\n"\\'


class _Marks(NamedTuple):
    """The separators that are not escaped."""

    at: Integers
    kinds: Bytes


class _Sections(NamedTuple):
    """For some lines, the marks that end the measurement, the tags and the fields."""

    numbers: Integers
    name: Integers
    tags: Integers
    fields: Integers


def cut_points(lines: Lines, precision: str | None) -> tuple[Points | None, Integers]:
    """The points of the ordinary lines, and the numbers of the other lines."""
    marks = _marks(lines)
    sections = _sections(lines, marks)
    left = np.ones(len(lines.ends), np.bool_)
    if not len(numbers := sections.numbers):
        return None, left.nonzero()[0]
    name_ends, ends = marks.at.take(sections.name), lines.ends.take(numbers)
    time_starts = marks.at.take(sections.fields) + 1
    untimed = time_starts > ends
    time_starts -= untimed
    names, tags, times = cut(
        lines.data, lines.starts.take(numbers), name_ends, name_ends, marks.at.take(sections.tags), time_starts, ends
    )
    epochs, sound = read_epochs(times, lines.raw.take(time_starts), ends - time_starts)
    sound |= untimed

    counts = (sections.fields - sections.tags) >> 1
    owners = np.arange(len(numbers)).repeat(counts)
    # After the tags, every second mark is a field's equals sign.
    equals = (sections.tags + 1 - 2 * (counts.cumsum() - counts)).take(owners) + np.arange(0, 2 * len(owners), 2)
    keys, values, readable = _cut_fields(lines, marks, equals)
    sound[owners[~readable]] = False

    left[numbers] = ~sound
    time_us = epochs_us(epochs, precision).take(owners)
    samples = Samples(_unescaped(keys, lines), Keys.of(tags).at(owners), time_us, values, numbers.take(owners))
    points = Points(samples, _unescaped(names, lines).at(owners))
    return points if sound.all() else points.where(sound.take(owners)), left.nonzero()[0]


def _marks(lines: Lines) -> _Marks:
    raw = lines.raw
    is_mark = raw == _COMMA
    for mark in (_EQUALS, _SPACE, _NEWLINE):
        is_mark |= raw == mark
    if b"\\" in lines.data:
        is_mark[1:] &= (raw[:-1] != _BACKSLASH) | (raw[1:] == _NEWLINE)
    at = is_mark.nonzero()[0]
    return _Marks(at, raw.take(at))


def _sections(lines: Lines, marks: _Marks) -> _Sections:
    lasts = positions(marks.kinds, "\n")
    firsts = np.concatenate(([0], lasts[:-1] + 1))
    spaces = np.append(positions(marks.kinds, " "), len(marks.at))
    first_space = spaces.searchsorted(firsts)
    space_count = np.diff(first_space, append=len(spaces) - 1)
    tags = spaces.take(first_space)
    fields = np.minimum(spaces.take(first_space + 1, mode="clip"), lasts)
    lead = lines.raw.take(lines.starts)
    ordinary = (space_count >= 1) & (space_count <= 2) & (lead >= ord("A")) & (lead != _BACKSLASH)
    ordinary &= ((fields - tags) & 1 == 0) & (marks.kinds.take(firsts) != _EQUALS)
    if b"\\" in lines.data:
        # After two backslashes, a separator is one after all.
        escapes = positions(lines.raw, "\\")
        ordinary[lines.ends.searchsorted(escapes[lines.raw.take(escapes + 1) == _BACKSLASH])] = False
    numbers = ordinary.nonzero()[0]
    return _Sections(numbers, firsts.take(numbers), tags.take(numbers), fields.take(numbers))


def _cut_fields(lines: Lines, marks: _Marks, equals: Integers) -> tuple[pl.Series, Values, Flags]:
    """Keys, values without their quotes or suffix, and which fields the plain parser would read the same."""
    following = equals + 1
    key_starts, key_ends, ends = marks.at.take(equals - 1) + 1, marks.at.take(equals), marks.at.take(following)
    starts, last = key_ends + 1, lines.raw.take(ends - 1)
    suffixed = ((last == ord("i")) | (last == ord("u"))) & (starts < ends)
    quoted = last == _QUOTE
    if quoted.any():
        quoted &= (lines.raw.take(starts, mode="clip") == _QUOTE) & (ends - starts > 1)
        starts += quoted
    keys, texts = cut(lines.data, key_starts, key_ends, starts, ends - (suffixed | quoted))
    values = Values.of_text(texts)
    readable = values.exact | (~suffixed & np.isfinite(values.real))
    if len(doubtful := (~readable).nonzero()[0]):
        word = pl.first()
        checks = (
            take(texts, doubtful)
            .to_frame()
            .select(
                string=~word.str.contains(r'["\\]'),
                negative=word.str.contains("^-[0-9]+$"),
                boolean=word.str.contains(f"^(?:{BOOLEAN})$"),
            )
        )
        string, negative, boolean = (check.to_numpy() for check in checks)
        readable[doubtful] = np.select([quoted[doubtful], suffixed[doubtful]], [string, negative], boolean)
    in_turn = (marks.kinds.take(equals) == _EQUALS) & (marks.kinds.take(following) != _EQUALS)
    return keys, values, readable & in_turn & (key_starts < key_ends)


def _unescaped(names: pl.Series, lines: Lines) -> Keys:
    return Keys.of(names.str.replace_all(r"\\([ ,=])", "$1") if b"\\" in lines.data else names)
