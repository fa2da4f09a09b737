"""Cutting bytes into columns of text, with no Python object for each piece."""

import re
from collections.abc import Sequence, Sized
from itertools import islice

import numpy as np
import polars as pl
import pyarrow as pa
from numpy.typing import NDArray

from tailwatch_pipelines.formats.counters.lookup import Integers

Bytes = NDArray[np.uint8]

_CONTENT_LINE = re.compile(rb"^[ \t]*+[^#\s].*", re.MULTILINE)
_LINES_TO_DETECT = 12


def valid_utf8(data: bytes) -> bytes:
    """Text pieces are handed to polars unchecked, so the whole must be sound."""
    return data if data.isascii() else data.decode(errors="replace").encode()


def positions(raw: Bytes, character: str) -> Integers:
    return np.equal(raw, ord(character)).nonzero()[0]


def cut(data: bytes, *bounds: Integers, binary: bool = False) -> list[pl.Series]:
    """One column for each pair of starts and ends. Row by row, and from row to row, the bounds must not fall."""
    width, height = len(bounds), len(bounds[0])
    offsets = np.empty(width * height + 1, np.int64)
    for column, bound in enumerate(bounds):
        offsets[column:-1:width] = bound
    offsets[-1] = len(data)
    if offsets[0] < 0 or (offsets[1:] < offsets[:-1]).any():
        raise AssertionError("pieces overlap")
    kind = pa.large_binary() if binary else pa.large_string()
    pieces = pl.Series(pa.Array.from_buffers(kind, width * height, [None, pa.py_buffer(offsets), pa.py_buffer(data)]))
    rows = pl.Series(np.arange(0, width * height, width, dtype=np.uint32))
    return [pieces.slice(column)[rows] for column in range(0, width, 2)]


def ends_of(pieces: Sequence[Sized]) -> Integers:
    """Where each piece ends, once they are joined."""
    return np.fromiter(map(len, pieces), np.int64, len(pieces)).cumsum()


def take(column: pl.Series, rows: NDArray[np.integer]) -> pl.Series:
    # Indexing skips the query engine, which `gather` starts at some 50 microseconds a call.
    return column[pl.Series(rows.astype(np.uint32, copy=False))]


class Lines:
    """The lines of some text, each without its end."""

    def __init__(self, data: bytes) -> None:
        data = valid_utf8(data)
        if b"\r" in data:
            data = data.replace(b"\r\n", b"\n")
        self.data = data if data.endswith(b"\n") else data + b"\n"
        self.raw: Bytes = np.frombuffer(self.data, np.uint8)
        self.ends = positions(self.raw, "\n")
        self.starts: Integers = np.concatenate(([0], self.ends[:-1] + 1))

    def __getitem__(self, line: int) -> bytes:
        return self.data[self.starts[line] : self.ends[line]]

    def locate(self, line: int) -> tuple[int, bytes]:
        return line + 1, self[line]


def first_lines(head: bytes) -> list[str]:
    """Enough lines to know a format by, without comments and blank lines."""
    lines = islice(_CONTENT_LINE.finditer(head), _LINES_TO_DETECT)
    return [line[0].decode(errors="replace").strip() for line in lines]
