"""Merging single values into one row for each place and time."""

from functools import cache
from typing import NamedTuple

import numpy as np
import polars as pl
import pyarrow as pa
from numpy.typing import NDArray

from tailwatch_pipelines.formats.base import Decoded
from tailwatch_pipelines.formats.counters.catalog import Catalog
from tailwatch_pipelines.formats.counters.lookup import Flags, Integers
from tailwatch_pipelines.records import COUNTER, INTEGER, REAL, RECORDS, TIME, RecordName

_ARROW_TYPES = {COUNTER: pa.uint64(), INTEGER: pa.int64(), REAL: pa.float64(), TIME: pa.timestamp("us", "UTC")}
_SPARE_NULLS = 1 << 16
SHARED_TIME_WARNING = (
    "different values of one series share a time, and all are kept. Times may be cut to whole seconds "
    "(in Telegraf, set json_timestamp_units), or the label that tells the series apart is not a known one"
)


class Cells(NamedTuple):
    places: Integers
    time_us: Integers
    meanings: Integers
    bits: NDArray[np.uint64]

    def where(self, keep: Flags | Integers) -> "Cells":
        return Cells(self.places[keep], self.time_us[keep], self.meanings[keep], self.bits[keep])


def wide_rows(record: RecordName, cells: Cells, catalog: Catalog, decoded: Decoded) -> pl.DataFrame:
    """Conformed rows, but for the devices that the labels leave unsaid."""
    metrics, columns = _columns(cells.meanings, catalog)
    rows, examples = _numbered(cells.places, cells.time_us)
    bits, reported = _spread(cells.bits, columns, rows, len(metrics), len(examples))
    if np.count_nonzero(reported) < len(rows):
        kept, turns = _take_turns(cells, rows * len(metrics) + columns, catalog, decoded)
        cells = cells.where(kept)
        rows, examples = _numbered(rows[kept], turns)
        bits, reported = _spread(cells.bits, columns[kept], rows, len(metrics), len(examples))
    schema, height = RECORDS[record].schema, len(examples)
    places = catalog.places[record].frame[pl.Series(cells.places[examples].astype(np.uint32))]
    found = {column.name: column for column in places.get_columns()}
    found["time"] = _series("time", TIME, cells.time_us[examples], None)
    for metric, values, valid in zip(metrics, bits, np.packbits(reported, axis=1, bitorder="little"), strict=True):
        found[metric] = _series(metric, schema[metric], values, valid)
    return pl.DataFrame([found[name] if name in found else _nulls(record, name, height) for name in schema])


def _columns(meanings: Integers, catalog: Catalog) -> tuple[list[str], Integers]:
    counts = np.bincount(meanings)
    metrics: dict[str, int] = {}
    for number in counts.nonzero()[0].tolist():
        counts[number] = metrics.setdefault(catalog.meanings.items[number].rule.metric, len(metrics))
    return list(metrics), counts.take(meanings)


def _numbered(first: Integers, second: Integers) -> tuple[Integers, Integers]:
    """Number the distinct pairs in order of `second`, then `first`. Also gives a position of each."""
    # Most formats send a row's values side by side, so only the first of each run is sorted.
    starts = np.ones(len(first), np.bool_)
    starts[1:] = (first[1:] != first[:-1]) | (second[1:] != second[:-1])
    heads = starts.nonzero()[0]
    first, second = first.take(heads), second.take(heads)
    second = second - second.min()
    width = int(first.max()) + 1
    if int(second.max()) >= 2**62 // width:
        second = np.unique(second, return_inverse=True)[1]
    keys = second * width + first
    order = keys.argsort()
    keys = keys.take(order)
    fresh = np.ones(len(keys), np.bool_)
    fresh[1:] = keys[1:] != keys[:-1]
    numbers = np.empty(len(keys), np.int64)
    numbers[order] = fresh.cumsum() - 1
    return numbers if len(heads) == len(starts) else numbers.take(starts.cumsum() - 1), heads.take(order[fresh])


def _spread(
    values: NDArray[np.uint64], columns: Integers, rows: Integers, width: int, height: int
) -> tuple[NDArray[np.uint64], Flags]:
    bits, reported = np.zeros(width * height, np.uint64), np.zeros(width * height, np.bool_)
    cells = columns * height + rows
    bits[cells] = values
    reported[cells] = True
    return bits.reshape(width, height), reported.reshape(width, height)


def _take_turns(cells: Cells, cell_ids: Integers, catalog: Catalog, decoded: Decoded) -> tuple[Integers, Integers]:
    """Settle values that claim one cell: which are kept, and for each, how many rows further down it goes."""
    ranks = catalog.traits.rank.take(cells.meanings)
    best = np.full(int(cell_ids.max()) + 1, ranks.max())
    np.minimum.at(best, cell_ids, ranks)
    beaten = ranks > best.take(cell_ids)
    for number, count in zip(*np.unique(cells.meanings[beaten], return_counts=True), strict=True):
        meaning = catalog.meanings.items[number]
        decoded.skip(f"{meaning.name} gives way to a better counter of {meaning.rule.metric}", int(count))
    kept = (~beaten).nonzero()[0]
    kept = kept[np.lexsort((cells.bits[kept], cell_ids[kept]))]
    ids, bits = cell_ids[kept], cells.bits[kept]
    kept = kept[np.concatenate(([True], (ids[1:] != ids[:-1]) | (bits[1:] != bits[:-1])))]
    turns = np.arange(len(kept)) - cell_ids[kept].searchsorted(cell_ids[kept])
    if turns.any():
        warn(decoded, SHARED_TIME_WARNING)
    return kept, turns


def _series(name: str, dtype: pl.DataType, bits: NDArray[np.integer], valid: NDArray[np.uint8] | None) -> pl.Series:
    buffers = [None if valid is None else pa.py_buffer(valid), pa.py_buffer(bits)]
    return pl.Series(name, pa.Array.from_buffers(_ARROW_TYPES[dtype], len(bits), buffers))


def _nulls(record: RecordName, name: str, height: int) -> pl.Series:
    spare = _spare_nulls(record, name)
    return spare.slice(0, height) if height <= _SPARE_NULLS else spare.clear(height)


@cache
def _spare_nulls(record: RecordName, name: str) -> pl.Series:
    return pl.Series(name, dtype=RECORDS[record].schema[name]).clear(_SPARE_NULLS)


def warn(decoded: Decoded, warning: str) -> None:
    if warning not in decoded.warnings:
        decoded.warnings.append(warning)
