"""Remote write read as columns: every series of a request takes one step through its bytes at a time.

This knows only what senders ordinarily write. On anything else it raises Unusual, and protobuf parses the request.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import polars as pl
from google.protobuf.message import DecodeError

from tailwatch_pipelines.formats.counters.catalog import Dialect
from tailwatch_pipelines.formats.counters.json_messages import JSON_LABELS
from tailwatch_pipelines.formats.counters.lookup import Hashes, Integers, hashes_of, mixed
from tailwatch_pipelines.formats.counters.samples import Keys, Pairs, Samples, Values, epochs_us, labels_text
from tailwatch_pipelines.formats.counters.spans import cut
from tailwatch_pipelines.formats.counters.wire import Wire
from tailwatch_pipelines.formats.counters.write_request import OUTLINES, Series1

NAME_LABEL = b"__name__"
_NAME_WORD = np.uint64(int.from_bytes(NAME_LABEL, "little"))
# Tags: a field's number, shifted, and its wire type.
_FIELD_1, _FIELD_2, _SYMBOL, _SERIES_2, _VALUE, _TIME = 0x0A, 0x12, 0x22, 0x2A, 0x09, 0x10
_METADATA = 0x2A
# Each step costs the same for one series as for many, so long series are left to protobuf.
_MAX_LABELS, _MAX_SAMPLES = 128, 2_048


class Unusual(Exception):
    pass


def _require(sound: Any) -> None:
    if not sound:
        raise Unusual


def _repeated(wire: Wire, items: Sequence[bytes], tag: int, at: int) -> tuple[Integers, Integers]:
    """The bounds of a repeated field's items, which must stand together from `at` on."""
    lengths = np.fromiter(map(len, items), np.int64, len(items))
    sizes = lengths + 2
    for bits in range(7, int(lengths.max(initial=0)).bit_length(), 7):
        sizes += lengths >= 1 << bits
    ends = sizes.cumsum() + at
    tags_at = ends - sizes
    # Another field in between, or a padded length, would have put some item elsewhere.
    _require(len(ends) and ends[-1] <= wire.size and (wire.raw.take(tags_at) == tag).all())
    starts, stated_ends = wire.field(tags_at)
    _require((stated_ends == ends).all())
    return starts, ends


def _series_by_name(wire: Wire) -> tuple[Integers, Integers] | None:
    """The series' bounds where each begins with its name, as most do. Protobuf is slower to find them."""
    at = (wire.raw == len(NAME_LABEL)).nonzero()[0]
    at = at[(wire.words[at + 1] == _NAME_WORD) & (at >= 5)]
    # Before a name lie the tags and lengths of its label and its series. A series' length takes one byte or two.
    tags_at = at - 5 - (wire.raw.take(at - 5) >= 128)
    starts, ends = wire.field(tags_at)
    # They are the series if they follow each other from the first byte to the last.
    if len(at) and tags_at[0] == 0 and ends[-1] == wire.size and (ends[:-1] == tags_at[1:]).all():
        return (starts, ends) if (wire.raw.take(tags_at) == _FIELD_1).all() else None
    return None


def read_columns(data: memoryview, version: int) -> tuple[Samples, Dialect]:
    wire = Wire(data)
    if version == 1:
        starts, ends = _series_by_name(wire) or _repeated(wire, OUTLINES[1].FromString(data).timeseries, _FIELD_1, 0)
        names, labels, after_labels = _labels_1(wire, starts, ends)
    else:
        outline = OUTLINES[2].FromString(data)
        symbols = _repeated(wire, outline.symbols, _SYMBOL, 0)
        starts, ends = _repeated(wire, outline.timeseries, _SERIES_2, int(symbols[1][-1]))
        names, labels, after_labels = _labels_2(wire, symbols, starts, ends)
    series, values, times_ms, after_samples = _samples(wire, after_labels, ends)
    _skip_rest(wire, after_samples, ends, version)
    if len(series) != len(starts) or (series[1:] <= series[:-1]).any():
        names, labels = names.at(series), labels.at(series)
    samples = Samples(names, labels, epochs_us(times_ms, "ms"), Values.of_reals(values.view(np.float64)), series)
    return samples, _WIRE_LABELS if version == 1 else JSON_LABELS


def _read_wire_labels(text: str) -> Pairs:
    try:
        labels = Series1.FromString(text.encode("latin-1")).labels
    except DecodeError as error:
        raise ValueError("has labels that are not protobuf") from error
    return [(label.name.decode(errors="replace"), label.value.decode(errors="replace")) for label in labels]


_WIRE_LABELS = Dialect(_read_wire_labels, together=False)


def _labels_1(wire: Wire, starts: Integers, ends: Integers) -> tuple[Keys, Keys, Integers]:
    at, name_at = starts.copy(), np.full(len(starts), -1)
    going, here, limits, unnamed = np.arange(len(starts)), starts, ends, True
    for _ in range(_MAX_LABELS):
        if not (more := (wire.raw.take(here) == _FIELD_1) & (here < limits)).all():
            at[going] = here
            going, here, limits = going[more], here[more], limits[more]
            if not len(going):
                break
        inside, after = wire.field(here)
        _require((after <= limits).all())
        if unnamed:
            is_name = (wire.words[inside + 2] == _NAME_WORD) & (wire.raw.take(inside + 1) == len(NAME_LABEL))
            name_at[going] = np.where(is_name, here, name_at.take(going))
            unnamed = name_at.min() < 0
        here = after
    _require(not len(going) and not unnamed)
    inside, name_ends = wire.field(name_at)
    name_starts, stated_ends = wire.field(inside + 2 + len(NAME_LABEL))
    _require((stated_ends == name_ends).all() and (wire.raw.take(inside) == _FIELD_1).all())
    _require((wire.raw.take(inside + 2 + len(NAME_LABEL)) == _FIELD_2).all())
    names, rest = cut(wire.data, name_starts, name_ends, name_ends, at, binary=True)

    def fetch(rows: Integers) -> list[str]:
        bounds = zip(*(bound[rows].tolist() for bound in (starts, name_at, name_ends, at)), strict=True)
        return [(wire.data[a:b] + wire.data[c:d]).decode("latin-1") for a, b, c, d in bounds]

    hashes = hashes_of(rest)
    # Labels are sorted, so only those in capitals come before the name.
    if (name_at > starts).any():
        (before,) = cut(wire.data, starts, name_at, binary=True)
        hashes = np.where(name_at > starts, mixed(hashes_of(before), hashes), hashes)
    return _text_keys(wire, names, name_starts, name_ends), Keys(hashes, fetch), at


def _text_keys(wire: Wire, texts: pl.Series, starts: Integers, ends: Integers) -> Keys:
    def fetch(rows: Integers) -> list[str]:
        bounds = zip(starts[rows].tolist(), ends[rows].tolist(), strict=True)
        return [wire.data[start:end].decode(errors="replace") for start, end in bounds]

    return Keys(hashes_of(texts), fetch)


def _labels_2(
    wire: Wire, symbol_bounds: tuple[Integers, Integers], starts: Integers, ends: Integers
) -> tuple[Keys, Keys, Integers]:
    symbols = _text_keys(wire, cut(wire.data, *symbol_bounds, binary=True)[0], *symbol_bounds)
    inside, after = wire.field(starts)
    _require(((wire.raw.take(starts) == _FIELD_1) & (inside < after) & (after <= ends)).all())
    references, reference_ends = _packed_varints(wire, inside, after)
    _require(references.max() < len(symbols.hashes) and not (reference_ends & 1).any())
    keys, values, pair_ends = references[0::2], references[1::2], reference_ends >> 1
    pair_starts = np.concatenate(([0], pair_ends[:-1]))
    is_name = (symbol_bounds[1] - symbol_bounds[0] == len(NAME_LABEL)) & (wire.words[symbol_bounds[0]] == _NAME_WORD)
    named = is_name.take(keys).nonzero()[0]
    _require(len(named) == len(starts) and ((pair_starts <= named) & (named < pair_ends)).all())
    pairs = mixed(symbols.hashes.take(keys), symbols.hashes.take(values))
    pairs[named] = 0

    def fetch(rows: Integers) -> list[str]:
        texts, numbers = symbols.fetch(np.arange(len(symbols.hashes))), references.tolist()
        bounds = zip(pair_starts[rows].tolist(), pair_ends[rows].tolist(), named[rows].tolist(), strict=True)
        return [
            labels_text({texts[numbers[2 * at]]: texts[numbers[2 * at + 1]] for at in range(start, end) if at != name})
            for start, end, name in bounds
        ]

    return symbols.at(values.take(named)), Keys(np.add.reduceat(pairs, pair_starts), fetch), after


def _packed_varints(wire: Wire, starts: Integers, ends: Integers) -> tuple[Integers, Integers]:
    """The numbers in all these spans, of up to three bytes each, and how many there are up to each span's end."""
    lengths = ends - starts
    totals = lengths.cumsum()
    packed = wire.raw.take(np.repeat(ends - totals, lengths) + np.arange(totals[-1]))
    _require(packed.take(totals - 1).max() < 128)
    lasts = (packed < 128).nonzero()[0]
    numbers, sizes = packed.take(lasts).astype(np.int64), np.diff(lasts, prepend=-1)
    _require(sizes.max() <= 3)
    for back in range(1, sizes.max()):
        longer = (sizes > back).nonzero()[0]
        numbers[longer] = numbers[longer] << 7 | packed.take(lasts[longer] - back) & 127
    return numbers, lasts.searchsorted(totals)


def _samples(wire: Wire, at: Integers, ends: Integers) -> tuple[Integers, Hashes, Integers, Integers]:
    """Each sample's series, value bits and time, and where each series' samples end."""
    at, going = at.copy(), np.arange(len(at))
    rounds: list[tuple[Integers, Integers]] = []
    here, limits = at.copy(), ends
    while True:
        if not (more := (here < limits) & (wire.raw.take(here, mode="clip") == _FIELD_2)).all():
            at[going] = here
            going, here, limits = going[more], here[more], limits[more]
            if not len(going):
                break
        _require(len(rounds) < _MAX_SAMPLES)
        rounds.append((going, here))
        here = here + 2 + wire.raw.take(here + 1)
    _require(rounds and (at <= ends).all())
    series, tags_at = map(np.concatenate, zip(*rounds, strict=True))
    # A value of zero is left out. A time from 1971 to 2109 takes six bytes; version 2 may add a start time after it.
    valued = wire.raw.take(tags_at + 2) == _VALUE
    time_size = wire.raw.take(tags_at + 1) - 9 * valued.astype(np.int64)
    time = wire.words[tags_at + 2 + 9 * valued]
    _require((time & np.uint64(0x0080_8080_8080_80FF) == np.uint64(0x0000_8080_8080_8000 | _TIME)).all())
    _require(((time_size == 7) | ((time_size == 14) & (time >> np.uint64(56) == 0x18))).all())
    return series, wire.words[tags_at + 3] * valued, _six_byte_varints(time.view(np.int64) >> 8), at


def _six_byte_varints(words: Integers) -> Integers:
    pairs = (words & 0x007F_007F_007F) | (words & 0x7F00_7F00_7F00) >> 1
    return (pairs & 0x3FFF) | (pairs >> 2 & 0x3FFF << 14) | (pairs >> 4 & 0x3FFF << 28)


def _skip_rest(wire: Wire, at: Integers, ends: Integers, version: int) -> None:
    """After the samples, version 2 has the series' metadata. Exemplars and histograms are unusual."""
    if (rest := (at < ends).nonzero()[0]).size:
        _require(version == 2 and (wire.raw.take(at[rest]) == _METADATA).all())
        _require((wire.field(at[rest])[1] == ends[rest]).all())
