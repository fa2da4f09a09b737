"""Merging single values into one row for each place and time."""

from collections.abc import Mapping
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import polars as pl
import pyarrow as pa
from numpy.typing import NDArray

from tailwatch_pipelines.formats.base import Decoded
from tailwatch_pipelines.formats.counters.catalog import Catalog
from tailwatch_pipelines.formats.counters.lookup import Flags, Integers, numbered_pairs
from tailwatch_pipelines.formats.counters.places import PLACE_COLUMNS
from tailwatch_pipelines.records import COUNTER, FLAG, INTEGER, REAL, RECORDS, TEXT, TIME, RecordName

_ARROW_TYPES = {
    COUNTER: pa.uint64(),
    INTEGER: pa.int64(),
    REAL: pa.float64(),
    FLAG: pa.bool_(),
    TEXT: pa.large_string(),
    TIME: pa.timestamp("us", "UTC"),
}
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
    """Conformed rows, except that the device is null where the labels name none."""
    metrics, columns = _columns(cells.meanings, catalog)
    rows, examples = numbered_pairs(cells.places, cells.time_us)
    bits, reported = _spread(cells.bits, columns, rows, len(metrics), len(examples))
    if np.count_nonzero(reported) < len(rows):
        kept, extra_rows = _resolve_collisions(cells, rows * len(metrics) + columns, catalog, decoded)
        cells = cells.where(kept)
        rows, examples = numbered_pairs(rows[kept], extra_rows)
        bits, reported = _spread(cells.bits, columns[kept], rows, len(metrics), len(examples))
    cells = cells.where(examples)
    # Column by column, as gathering a whole frame waits for polars' thread pool.
    positions = pl.Series(cells.places.astype(np.uint32))
    places = [column[positions] for column in catalog.places[record].frame]
    valid = np.packbits(reported, axis=1, bitorder="little")
    buffers = {metric: (valid[column], bits[column]) for column, metric in enumerate(metrics)}
    return _frame(record, len(examples), {"time": (None, cells.time_us), **buffers}, places)


def _columns(meanings: Integers, catalog: Catalog) -> tuple[list[str], Integers]:
    counts = np.bincount(meanings)
    metrics: dict[str, int] = {}
    for number in counts.nonzero()[0].tolist():
        counts[number] = metrics.setdefault(catalog.meanings.items[number].rule.metric, len(metrics))
    return list(metrics), counts.take(meanings)


def _spread(
    values: NDArray[np.uint64], columns: Integers, rows: Integers, width: int, height: int
) -> tuple[NDArray[np.uint64], Flags]:
    bits, reported = np.zeros(width * height, np.uint64), np.zeros(width * height, np.bool_)
    cells = columns * height + rows
    bits[cells] = values
    reported[cells] = True
    return bits.reshape(width, height), reported.reshape(width, height)


def _resolve_collisions(
    cells: Cells, cell_ids: Integers, catalog: Catalog, decoded: Decoded
) -> tuple[Integers, Integers]:
    """Where values compete for one cell: those that are kept, and for each the number of the extra row that it gets."""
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
    extra_rows = np.arange(len(kept)) - cell_ids[kept].searchsorted(cell_ids[kept])
    if extra_rows.any():
        decoded.warn(SHARED_TIME_WARNING)
    return kept, extra_rows


def _frame(
    record: RecordName, height: int, buffers: Mapping[str, tuple[Any, Any]], places: list[pl.Series]
) -> pl.DataFrame:
    """Wrap validity bits and values as columns. One struct is half the cost of a Series for each."""
    kind, types = _layout(record)
    nulls: dict[int, pa.Array] = {}

    def column(name: str, arrow_type: pa.DataType) -> pa.Array:
        if name not in buffers:
            if arrow_type.id not in nulls:
                nulls[arrow_type.id] = pa.nulls(height, arrow_type)
            return nulls[arrow_type.id]
        valid, bits = buffers[name]
        return pa.Array.from_buffers(
            arrow_type, height, [None if valid is None else pa.py_buffer(valid), pa.py_buffer(bits)]
        )

    children = [column(name, arrow_type) for name, arrow_type in types.items()]
    frame = pl.Series(pa.Array.from_buffers(kind, height, [None], children=children)).struct.unnest()
    named = dict(zip(PLACE_COLUMNS[record], places, strict=True))
    for position, name in enumerate(RECORDS[record].schema):
        if name in named:
            frame.insert_column(position, named[name])
    return frame


@cache
def _layout(record: RecordName) -> tuple[pa.StructType, dict[str, pa.DataType]]:
    schema = RECORDS[record].schema
    types = {name: _ARROW_TYPES[dtype] for name, dtype in schema.items() if name not in PLACE_COLUMNS[record]}
    return pa.struct(types), types
