"""OTLP's number points as columns: every point of a request takes one step through its fields at a time."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl
from opentelemetry.proto.metrics.v1.metrics_pb2 import DATA_POINT_FLAGS_NO_RECORDED_VALUE_MASK

from tailwatch_pipelines.errors import LimitError
from tailwatch_pipelines.formats.counters.lookup import Hashes, Integers
from tailwatch_pipelines.formats.counters.samples import Values, epochs_us
from tailwatch_pipelines.formats.counters.spans import cut, ends_of
from tailwatch_pipelines.formats.counters.wire import Wire

# Tags: a field's number, shifted, and its wire type.
_START_TIME, _TIME, _DOUBLE, _EXEMPLAR, _INTEGER, _ATTRIBUTE, _FLAGS = 0x11, 0x19, 0x21, 0x2A, 0x31, 0x3A, 0x40
_MAX_REPEATS = 1_024


@dataclass
class NumberPoints:
    time_us: Integers
    values: Values
    # Each point's attributes, still encoded.
    attributes: pl.Series


class _Reader:
    def __init__(self, points: Sequence[bytes]) -> None:
        self.wire, self.ends = Wire(*points), ends_of(points)
        self.at: Integers = np.concatenate(([0], self.ends[:-1]))

    def holding(self, tag: int) -> Integers:
        return np.nonzero((self.wire.raw.take(self.at) == tag) & (self.at < self.ends))[0]

    def fixed(self, tag: int) -> tuple[Hashes, Integers]:
        """An eight-byte field, or 0 where it is absent, and the points that have it."""
        rows, words = self.holding(tag), np.zeros(len(self.at), np.uint64)
        words[rows] = self.wire.words[self.at[rows] + 1]
        self.at[rows] += 9
        return words, rows

    def skip_repeated(self, tag: int) -> None:
        rows = self.holding(tag)
        for _ in range(_MAX_REPEATS):
            if not len(rows):
                return
            self.at[rows] = here = self.wire.field(self.at[rows])[1]
            rows = rows[(self.wire.raw.take(here) == tag) & (here < self.ends[rows])]
        raise LimitError(f"a point has more attributes or exemplars than the limit of {_MAX_REPEATS:,}")


def read_points(points: Sequence[bytes]) -> NumberPoints:
    """Read points as protobuf itself writes them: sound, with known fields only, in the order of their numbers."""
    reader = _Reader(points)
    reader.fixed(_START_TIME)
    times, _ = reader.fixed(_TIME)
    doubles, as_double = reader.fixed(_DOUBLE)
    reader.skip_repeated(_EXEMPLAR)
    whole, as_integer = reader.fixed(_INTEGER)
    attributes_start = reader.at.copy()
    reader.skip_repeated(_ATTRIBUTE)
    flagged = reader.holding(_FLAGS)
    unrecorded = flagged[reader.wire.raw.take(reader.at[flagged] + 1) & DATA_POINT_FLAGS_NO_RECORDED_VALUE_MASK > 0]

    real, exact = np.full(len(points), np.nan), np.zeros(len(points), np.bool_)
    real[as_double], real[as_integer] = doubles.view(np.float64)[as_double], whole.view(np.int64)[as_integer]
    real[unrecorded], exact[as_integer] = np.nan, real[as_integer] >= 0
    (attributes,) = cut(reader.wire.data, attributes_start, reader.at, binary=True)
    return NumberPoints(epochs_us(times.view(np.int64)), Values(real, whole, exact), attributes)
