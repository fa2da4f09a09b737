"""The records as JSON Lines, a JSON array, or a page of the API: `{"items": [...]}`."""

import re
from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any

import msgspec
import polars as pl

from tailwatch_pipelines.errors import InputError
from tailwatch_pipelines.formats.base import HEAD_BYTES, Context, Decoded, Format, combine
from tailwatch_pipelines.formats.cells import LINE
from tailwatch_pipelines.formats.documents import json_values, line_getter, read_lines
from tailwatch_pipelines.formats.native.columns import (
    RECORD,
    column_names,
    decode_frame,
    holds_records,
    lacking_columns,
    recognise,
)
from tailwatch_pipelines.records import RECORDS, TEXT

_WRAPPERS = ("items", "rows", "data", "records", *RECORDS)
_STRING = rb'"(?:[^"\\\n]|\\.)*+"'
_ROW_START = re.compile(
    rb'(?:^[ \t]*+(?:\[\s*+)?|"(?:%s)"\s*+:\s*+\[\s*+)\{' % "|".join(_WRAPPERS).encode(), re.M | re.I
)
_TOKEN = re.compile(rb"(%s)(\s*:)?|[\[\]{}\n]" % _STRING)
_ROWS_TRIED = 20
# More distinct keys than this are not columns but data.
_MAX_KEYS = 200


def _leading_keys(head: bytes) -> Iterator[list[str]]:
    """The keys of the first few objects that may be rows. The last of them may be cut short."""
    for _, start in zip(range(_ROWS_TRIED), _ROW_START.finditer(head), strict=False):
        keys, depth = [], 1
        for token in _TOKEN.finditer(head, start.end(), start.end() + 8_192):
            depth += (token[0] in b"[{") - (token[0] in b"]}")
            if depth == 0:
                break
            if token[2] and depth == 1:
                keys.append(token[1][1:-1].decode(errors="replace"))
        yield column_names(keys)


def first_keys(head: bytes) -> list[str]:
    return next(_leading_keys(head), [])


def _detect(head: bytes) -> bool:
    if b'":' not in head and b'" :' not in head:
        return False
    if re.fullmatch(rb'\s*\{\s*"items"\s*:\s*\[\s*\]\s*(?:,\s*"next"\s*:\s*null\s*)?\}\s*', head):
        return True
    if not any(holds_records(names) for names in _leading_keys(head)):
        return False
    # An indented object deep in some other document is not a row.
    opening = re.match(rb'\s*\{\s*\n\s*"', head)
    return not opening or holds_records(first_keys(head)) or any(name in _WRAPPERS for name in first_keys(head))


def _line_by_line(head: bytes) -> bool:
    first = head.lstrip().partition(b"\n")[0].rstrip()
    return first.startswith(b"{") and first.endswith(b"}")


def _decode(data: bytes, context: Context) -> Decoded:
    notes = Decoded()
    frame = read_lines(data, _read_uniform_lines, context, notes)
    if frame is not None:
        parts = [decode_frame(frame, context, line_getter(data))]
    else:
        parts = [decode_frame(rows, context) for rows in _tables(json_values(data, context, notes), context, notes)]
    decoded = combine([notes, *parts])
    decoded.rejects.sort(key=lambda reject: reject.line or 0)
    return decoded


def _read_uniform_lines(data: bytes) -> pl.DataFrame | None:
    """The fast path: one flat object on every line, of one record or each naming its own."""
    sample = data[:HEAD_BYTES].split(b"\n")
    try:
        rows = [msgspec.json.decode(line, type=dict[str, Any]) for line in sample[:-1] or sample]
        keys = list(dict.fromkeys(key for row in rows for key in row))
        names = column_names(keys)
        if len(set(names)) < len(names) or len(names) > _MAX_KEYS or not all(names) or not holds_records(names):
            return None
        frame = pl.read_ndjson(data, schema=dict.fromkeys(keys, TEXT))
    except (msgspec.DecodeError, pl.exceptions.PolarsError):
        return None
    cells = frame.height * frame.width - sum(frame.null_count().row(0))
    if (unseen := data.count(b'":') - cells) and unseen != data.count(b'":null') + data.count(b'": null'):
        return None
    frame.columns = names
    record = recognise(names)
    deciding = [RECORD] if RECORD in names else [name for name in record.required if name in names] if record else []
    if any(frame[name].has_nulls() for name in deciding):
        return None
    return frame


def _tables(values: Iterable[tuple[int | None, Any]], context: Context, notes: Decoded) -> list[pl.DataFrame]:
    """Sort rows by their record, which each row's own keys decide."""

    @cache
    def kind_of(keys: tuple[str, ...]) -> tuple[list[str], str | None]:
        names = column_names(keys)
        record = recognise(names)
        return names, RECORD if RECORD in names else record.name if record else None

    groups: dict[str, list[dict[str, Any]]] = {}
    for line, row in _rows(values):
        names, kind = kind_of(tuple(row)) if isinstance(row, dict) else ([], None)
        if kind is None:
            reason = lacking_columns(names) or "is not a row of any record"
            notes.reject(context, line, reason, msgspec.json.encode(row))
            continue
        cells = {name: _as_text(cell) for name, cell in zip(names, row.values(), strict=True) if name}
        if kind == RECORD and cells[RECORD] is None and (record := recognise(names)):
            cells[RECORD] = record.name
        groups.setdefault(kind, []).append(cells | {LINE: line})
    return [_frame(rows) for rows in groups.values()]


def _rows(values: Iterable[tuple[int | None, Any]]) -> Iterator[tuple[int | None, Any]]:
    for line, value in values:
        lists = [value] if isinstance(value, list) else []
        if isinstance(value, dict):
            lists = [rows for key, rows in value.items() if isinstance(rows, list) and key.lower() in _WRAPPERS]
        if not lists:
            yield line, value
        for rows in lists:
            yield from ((None, row) for row in rows)


def _as_text(cell: object) -> str | None:
    return cell if cell is None or isinstance(cell, str) else msgspec.json.encode(cell).decode()


def _frame(rows: list[dict[str, Any]]) -> pl.DataFrame:
    names = dict.fromkeys(name for row in rows for name in row)
    if len(names) > _MAX_KEYS:
        raise InputError(f"the rows have more than {_MAX_KEYS} different keys")
    return pl.DataFrame(rows, schema={name: pl.Int64() if name == LINE else TEXT for name in names})


FORMAT = Format("json", "The records as JSON or JSON Lines", _detect, _decode, line_by_line=_line_by_line)
