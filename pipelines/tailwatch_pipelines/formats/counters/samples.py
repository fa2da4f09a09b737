"""Samples as a format found them, in columns: a name, a label set, a time and a value each."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import TypeVar

import msgspec
import numpy as np
import polars as pl
from numpy.typing import NDArray

from tailwatch_pipelines.formats.counters.lookup import Flags, Hashes, Integers, hashes_of
from tailwatch_pipelines.formats.counters.spans import Bytes, take

Reals = NDArray[np.float64]
Whole = TypeVar("Whole", np.int64, np.uint64)
Pairs = Iterable[tuple[str, str]]
# Gives the line number and the bytes of a sample's message.
Locate = Callable[[int], tuple[int | None, bytes]]

# In place of a time: the source gave none.
NO_TIME = 0
BAD_TIME = -1
_LAST_TIME_US = 2**63 // 1000
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


@dataclass
class Keys:
    """A column known by its hashes. The texts are fetched only for the rows whose hash is new."""

    hashes: Hashes
    fetch: Callable[[Integers], list[str]]

    @classmethod
    def of(cls, texts: pl.Series) -> "Keys":
        return cls(hashes_of(texts), lambda rows: take(texts, rows).to_list())

    def at(self, rows: Integers) -> "Keys":
        return Keys(self.hashes.take(rows), lambda wanted: self.fetch(rows[wanted]))

    def then(self, other: "Keys") -> "Keys":
        def fetch(rows: Integers) -> list[str]:
            mine = rows < len(self.hashes)
            first, second = iter(self.fetch(rows[mine])), iter(other.fetch(rows[~mine] - len(self.hashes)))
            return [next(first if is_mine else second) for is_mine in mine.tolist()]

        return Keys(np.concatenate((self.hashes, other.hashes)), fetch)


@dataclass
class Values:
    # NaN where the value is no number.
    real: Reals
    # The same without rounding, where `exact`.
    whole: NDArray[np.uint64]
    exact: Flags
    text: pl.Series | None = None

    @classmethod
    def of_reals(cls, real: Reals) -> "Values":
        return cls(real, np.zeros(len(real), np.uint64), np.zeros(len(real), np.bool_))

    @classmethod
    def of_text(cls, text: pl.Series) -> "Values":
        parsed = text.cast(pl.UInt64, strict=False)
        whole, exact = filled(parsed, np.uint64)
        real = whole.astype(np.float64)
        if parsed.null_count():
            others = (~exact).nonzero()[0]
            real[others] = take(text, others).cast(pl.Float64, strict=False).to_numpy()
        return cls(real, whole, exact, text)

    def at(self, rows: Integers) -> "Values":
        text = None if self.text is None else take(self.text, rows)
        return Values(self.real.take(rows), self.whole.take(rows), self.exact.take(rows), text)

    def then(self, other: "Values") -> "Values":
        text = None if self.text is None or other.text is None else pl.concat((self.text, other.text), rechunk=True)
        real, whole = np.concatenate((self.real, other.real)), np.concatenate((self.whole, other.whole))
        return Values(real, whole, np.concatenate((self.exact, other.exact)), text)


@dataclass
class Samples:
    names: Keys
    labels: Keys
    time_us: Integers
    values: Values
    # The line or message that each sample came from, as `Locate` takes it.
    message: Integers

    def __len__(self) -> int:
        return len(self.message)

    def at(self, rows: Integers) -> "Samples":
        names, labels = self.names.at(rows), self.labels.at(rows)
        return Samples(names, labels, self.time_us.take(rows), self.values.at(rows), self.message.take(rows))

    def where(self, keep: Flags) -> "Samples":
        return self if keep.all() else self.at(keep.nonzero()[0])

    def then(self, other: "Samples") -> "Samples":
        return Samples(
            self.names.then(other.names),
            self.labels.then(other.labels),
            np.concatenate((self.time_us, other.time_us)),
            self.values.then(other.values),
            np.concatenate((self.message, other.message)),
        )


class SampleList:
    """Collects samples one at a time: for small formats, and for the lines that a fast path leaves alone."""

    def __init__(self) -> None:
        self._rows: list[tuple[str, str, int, str, int]] = []

    def add(self, name: str, labels: str, time_us: int, value: str, message: int) -> None:
        self._rows.append((name, labels, time_us, value, message))

    def finish(self, after: Samples | None = None) -> Samples:
        if after is not None and not self._rows:
            return after
        names, labels, times, values, messages = zip(*self._rows, strict=True) if self._rows else [()] * 5
        samples = Samples(
            Keys.of(pl.Series(names, dtype=pl.String)),
            Keys.of(pl.Series(labels, dtype=pl.String)),
            np.array(times, np.int64),
            Values.of_text(pl.Series(values, dtype=pl.String)),
            np.array(messages, np.int64),
        )
        return samples if after is None else after.then(samples)


def filled(integers: pl.Series, dtype: type[Whole]) -> tuple[NDArray[Whole], Flags]:
    """A column's numbers with 0 for null, and which of them were there."""
    if not integers.null_count():
        return integers.to_numpy(), np.ones(len(integers), np.bool_)
    # Straight from the buffers, as `fill_null` and `is_null` would each start the query engine.
    array = integers.rechunk().to_arrow()
    mask, numbers = array.buffers()
    rows = slice(array.offset, array.offset + len(array))
    present = np.unpackbits(np.frombuffer(mask, np.uint8), bitorder="little")[rows].view(np.bool_)
    return np.frombuffer(numbers, dtype)[rows] * present, present


def read_epochs(texts: pl.Series, first_bytes: Bytes, lengths: Integers) -> tuple[Integers, Flags]:
    """Times as they were written, and which of them are plain digits."""
    epochs, whole = filled(texts.cast(pl.Int64, strict=False), np.int64)
    return epochs, whole & (first_bytes - np.uint8(ord("0")) < 10) & (lengths < 30)


def labels_text(labels: Mapping[str, object]) -> str:
    """Labels as a JSON object, which `json_labels` reads."""
    return msgspec.json.encode(labels).decode()


def json_labels(text: str) -> Pairs:
    try:
        labels = msgspec.json.decode(text, type=dict[str, str | int | float | bool | None] | None)
    except msgspec.DecodeError as error:
        raise ValueError("has tags that are not an object of plain values") from error
    return [(key, str(value)) for key, value in (labels or {}).items() if value is not None]


def microseconds(moment: datetime) -> int:
    return (moment - _EPOCH) // timedelta(microseconds=1)


def epochs_us(epochs: Integers, precision: str | None = None) -> Integers:
    """Microseconds from epoch times. Unless it is stated, the unit follows from each one's magnitude."""
    if precision is None:
        # Nearly always, all are in gNMI's nanoseconds or in Prometheus' milliseconds.
        earliest = epochs.min(initial=2**62)
        if earliest >= 10**17:
            return epochs // 1000
        if earliest >= 10**11 and epochs.max() <= _LAST_TIME_US // 1000:
            return epochs * 1000
        factor = np.where(epochs < 10**11, 10**6, np.where(epochs < 10**14, 1000, 1))
        times = np.where(epochs < 10**17, epochs * factor, epochs // 1000)
        return np.where((epochs < 0) | (times > _LAST_TIME_US), BAD_TIME, times)
    if precision == "ns":
        return np.where(epochs < 0, BAD_TIME, epochs // 1000)
    per_unit = {"us": 1, "ms": 1000, "s": 10**6}[precision]
    times = epochs * per_unit
    times[epochs.view(np.uint64) > _LAST_TIME_US // per_unit] = BAD_TIME
    return times


def epoch_us(epoch: float) -> int:
    """One time, as `epochs_us` reads it, with any fraction kept."""
    if not 0 <= epoch < 2**63:
        return BAD_TIME
    if epoch >= 10**17:
        return int(epoch) // 1000
    time_us = round(epoch * (10**6 if epoch < 10**11 else 1000 if epoch < 10**14 else 1))
    return time_us if time_us <= _LAST_TIME_US else BAD_TIME
