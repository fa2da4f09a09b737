"""Between frames and numpy without polars' query engine, whose fixed cost is most of the work on a few rows."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa
from numpy.typing import NDArray

Hashes = NDArray[np.uint64]
# Numpy's "not a time", in microseconds.
NEVER = np.iinfo(np.int64).min


def frame_of(columns: Mapping[str, NDArray[Any]]) -> pl.DataFrame:
    """NaN and NEVER become null. Arrays of `datetime64[us]` are in UTC."""
    types = {name: pa.timestamp("us", "UTC") for name, values in columns.items() if values.dtype.kind == "M"}
    arrays = [pa.array(values, types.get(name), from_pandas=True) for name, values in columns.items()]
    return pl.DataFrame(pa.record_batch(arrays, list(columns)))


def as_times(time_us: NDArray[np.int64]) -> NDArray[np.datetime64]:
    return time_us.view("datetime64[us]")


def selected(frame: pl.DataFrame, names: Sequence[str]) -> pl.DataFrame:
    return pl.DataFrame([frame.get_column(name) for name in names])


def hashes_of(frame: pl.DataFrame, key: Sequence[str]) -> Hashes:
    return selected(frame, key).hash_rows().to_numpy()


def numbered(hashes: Hashes) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """A number from 0 for each distinct value: each element's number, and for each number an element that has it."""
    encoded = pa.array(hashes).dictionary_encode()
    numbers, examples = encoded.indices.to_numpy().astype(np.int64), np.zeros(len(encoded.dictionary), np.int64)
    examples[numbers] = np.arange(len(numbers))
    return numbers, examples


def places_in(known: Hashes, wanted: Hashes) -> NDArray[np.int64]:
    """For each of `wanted`, its place in `known`, or -1."""
    numbers, _ = numbered(np.concatenate([known, wanted]))
    places = np.full(len(numbers), -1)
    places[numbers[: len(known)]] = np.arange(len(known))
    return places[numbers[len(known) :]]
