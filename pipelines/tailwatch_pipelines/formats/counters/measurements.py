"""Points as Telegraf has them: a measurement, tags and fields. A measurement may be one of the records."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from tailwatch_pipelines.formats.base import Context, Decoded, Reject
from tailwatch_pipelines.formats.cells import LINE, parse_rows
from tailwatch_pipelines.formats.counters.lookup import Flags, Integers, Memo, hashes_of, mixed
from tailwatch_pipelines.formats.counters.samples import BAD_TIME, NO_TIME, Keys, Locate, Pairs, Samples, microseconds
from tailwatch_pipelines.records import PORT_METRICS, RECORDS, TEXT, TIME, Record

_RECORD_HASHES = hashes_of(pl.Series(list(RECORDS)))
_OF_RECORDS = Memo(max_size=100_000)


@dataclass
class Points:
    """Samples that are named by their field alone, and the measurement of each."""

    samples: Samples
    measurements: Keys

    def where(self, keep: Flags) -> "Points":
        return Points(self.samples.where(keep), self.measurements.at(keep.nonzero()[0]))

    def then(self, other: "Points") -> "Points":
        return Points(self.samples.then(other.samples), self.measurements.then(other.measurements))


def split_points(
    points: Points, read_tags: Callable[[str], Pairs], locate: Locate, context: Context
) -> tuple[Samples, list[Decoded]]:
    """The samples to look up by name, as measurement/field, and the rows of the points that are records."""
    samples, measurements = points.samples, points.measurements

    def fetch(rows: Integers) -> list[str]:
        return [
            f"{one}/{other}" for one, other in zip(measurements.fetch(rows), samples.names.fetch(rows), strict=True)
        ]

    named = replace(samples, names=Keys(mixed(measurements.hashes, samples.names.hashes), fetch))
    parts: list[Decoded] = []
    is_record = np.zeros(len(samples), np.bool_)
    # Points of `ports` that hold only metrics are most of all input, so they take the counters' faster path.
    of_records = _OF_RECORDS.answers(named.names.hashes, lambda rows: np.array(list(map(_of_record, fetch(rows)))))
    if not of_records.any():
        return named, parts
    for record, record_hash in zip(RECORDS.values(), _RECORD_HASHES, strict=True):
        mine = measurements.hashes == record_hash
        if record.name == "ports":
            unusual = mine & (of_records > 0)
            mine = np.isin(samples.message, samples.message[unusual]) if unusual.any() else unusual
        if mine.any():
            parts.append(_record_rows(record, samples.where(mine), read_tags, locate, context))
            is_record |= mine
    return named.where(~is_record), parts


def _of_record(name: str) -> int:
    measurement, _, field = name.partition("/")
    return int(measurement in RECORDS and not (measurement == "ports" and field in PORT_METRICS))


def _record_rows(
    record: Record, samples: Samples, read_tags: Callable[[str], Pairs], locate: Locate, context: Context
) -> Decoded:
    messages, first, row_of = np.unique(samples.message, return_index=True, return_inverse=True)
    columns = _tag_columns(record, samples.labels.at(first), read_tags)
    texts = pl.Series(dtype=TEXT) if samples.values.text is None else samples.values.text
    _, examples, field_of = np.unique(samples.names.hashes, return_index=True, return_inverse=True)
    fields = samples.names.fetch(examples)
    for number, field in enumerate(fields):
        if field in record.schema:
            mine = (field_of == number).nonzero()[0]
            column = columns.get(field, texts.clear(len(messages)))
            columns[field] = column.clone().scatter(row_of[mine], texts[pl.Series(mine)])
    time_us = samples.time_us[first]
    # A link without a time holds always.
    stamp = (time_us == NO_TIME) & (record.name != "links")
    times = pl.Series(np.where(stamp, microseconds(context.now), time_us)).replace(NO_TIME, None)
    if (stated := columns.get(record.time_column)) is not None:
        stamp &= stated.is_null().to_numpy()
        columns[record.time_column] = stated.fill_null(_spelled(times))
    else:
        columns[record.time_column] = _spelled(times) if BAD_TIME in time_us else times.cast(TIME)
    frame = pl.DataFrame(columns | {LINE: pl.Series(messages + 1)})
    exact = replace(context, read=context.read.model_copy(update={"decimal": "point"}), line_offset=0)
    decoded = parse_rows(record, frame, exact)
    decoded.rejects = [_relocated(reject, locate, context) for reject in decoded.rejects]
    decoded.stamped |= bool(stamp.any())
    for field, count in zip(fields, np.bincount(field_of).tolist(), strict=True):
        if field in record.schema:
            decoded.understood[f"{record.name}/{field}"] = field
        else:
            decoded.skip(f"{record.name}/{field[:60]} is not a column of {record.name}", count)
    return decoded


def _spelled(times_us: pl.Series) -> pl.Series:
    return times_us.cast(TIME).cast(TEXT).set((times_us == BAD_TIME).fill_null(False), "out of range")


def _relocated(reject: Reject, locate: Locate, context: Context) -> Reject:
    line, raw = locate((reject.line or 1) - 1)
    return replace(reject, line=line and line + context.line_offset, raw=raw)


def _tag_columns(record: Record, labels: Keys, read_tags: Callable[[str], Pairs]) -> dict[str, pl.Series]:
    _, examples, set_of = np.unique(labels.hashes, return_index=True, return_inverse=True)
    tag_sets = [_tags_or_none(text, read_tags) for text in labels.fetch(examples)]
    rows = pl.Series(set_of)
    return {
        name: pl.Series([tags.get(name) for tags in tag_sets], dtype=TEXT)[rows]
        for name in record.schema
        if any(name in tags for tags in tag_sets)
    }


def _tags_or_none(text: str, read_tags: Callable[[str], Pairs]) -> dict[str, str]:
    try:
        return dict(read_tags(text))
    except ValueError:
        return {}
