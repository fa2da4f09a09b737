"""NVIDIA UFM telemetry as CSV, and as the JSON that its streaming plugin sends. Each has one record a port."""

import csv
import io
import re
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
import numpy as np
import polars as pl

from tailwatch_pipelines.errors import InputError
from tailwatch_pipelines.formats.base import Context, Decoded, Format
from tailwatch_pipelines.formats.counters.json_stream import Documents, json_start, one_document_a_line
from tailwatch_pipelines.formats.counters.json_values import JSON_TAGS
from tailwatch_pipelines.formats.counters.names import Names
from tailwatch_pipelines.formats.counters.readings import read_samples
from tailwatch_pipelines.formats.counters.samples import BAD_TIME, NO_TIME, Keys, Locate, Samples, Values
from tailwatch_pipelines.formats.counters.spans import valid_utf8
from tailwatch_pipelines.formats.numbers import parse_numbers
from tailwatch_pipelines.formats.times import parse_times
from tailwatch_pipelines.records import COUNTER, PORT_COUNTERS

_PORTS = ("port_num", "port_number")
_LABELS = (*_PORTS, "node_guid", "port_guid", "source_id", "node_description", "node_desc", "tag")
_HEADER = re.compile(
    rb'^(?=.*\b(?:node|port)_guid\b)(?=.*\bport_num)[\w" ]++([,;\t]).*\n', re.IGNORECASE | re.MULTILINE
)
# An idle port carries only management packets, and none is longer than the largest MTU with its headers.
_MANAGEMENT_PACKET_BYTES, _LARGEST_PACKET_BYTES = 288, 4_300


def _read_table(
    columns: Mapping[str, Sequence[str | None]], locate: Locate, context: Context, decoded: Decoded
) -> Decoded:
    named = {name.strip().lower(): name for name in columns}
    table = pl.DataFrame(
        {key: columns[name] for key, name in named.items() if key}, schema=dict.fromkeys(filter(None, named), pl.String)
    )
    table = _with_plain_numbers(table.select(pl.col(pl.String).str.strip_chars()), context)
    counters = [key for key in table.columns if key not in (*_LABELS, "timestamp")]
    labels = [key for key in table.columns if key in _LABELS]
    if table.is_empty() or not counters or not labels:
        decoded.skip("a record without counters, or without a GUID and port", table.height)
        return decoded
    time_us = np.full(table.height, NO_TIME)
    if "timestamp" in table.columns:
        times = parse_times(table["timestamp"], context.read).to_physical().fill_null(BAD_TIME).to_numpy()
        time_us = np.where(table["timestamp"].fill_null("").eq("").to_numpy(), NO_TIME, times)
    label_sets = Keys.of(table.select(pl.struct(labels).struct.json_encode()).to_series())
    names = Keys.of(pl.Series([named[key].strip() for key in counters]))
    texts = pl.concat([table.get_column(key).alias("") for key in counters], rechunk=True)
    column, row = np.divmod(np.arange(len(texts)), table.height)
    samples = Samples(names.at(column), label_sets.at(row), time_us[row], Values.of_text(texts.fill_null("")), row)
    _check_data_unit(table, context, decoded)
    return read_samples(samples.where(texts.is_not_null().to_numpy()), JSON_TAGS, locate, context, decoded)


def _with_plain_numbers(table: pl.DataFrame, context: Context) -> pl.DataFrame:
    """Undo what a spreadsheet does to whole numbers, such as `144,000` and `5.0`."""
    names = Names(context.counters, together=True)
    whole = [key for key in table.columns if key in _PORTS or names.meaning(key).rule.metric in PORT_COUNTERS]
    numbers, _ = parse_numbers(table, dict.fromkeys(whole, COUNTER), context.read.decimal)
    return table.with_columns(column.cast(pl.String).fill_null(table[column.name]) for column in numbers)


def _check_data_unit(table: pl.DataFrame, context: Context, decoded: Decoded) -> None:
    if not {"portxmitdataextended", "portxmitpktsextended"} <= set(table.columns):
        return
    data, packets = (table[f"portxmit{name}extended"].cast(pl.Float64, strict=False) for name in ("data", "pkts"))
    in_words = context.counters.ufm_data_unit == "words"
    sizes = (data / packets).filter(packets > 1_000)
    if in_words:
        wrong = (4 * sizes > _LARGEST_PACKET_BYTES) | (sizes == _MANAGEMENT_PACKET_BYTES)
    else:
        wrong = 4 * sizes == _MANAGEMENT_PACKET_BYTES
    if wrong.any():
        other = "bytes" if in_words else "words"
        decoded.warnings.append(f"by its packet counts UFM sends data in {other}; set counters.ufm_data_unit to that")


def decode_ufm_csv(data: bytes, context: Context) -> Decoded:
    data, decoded = valid_utf8(data), Decoded()
    header = _HEADER.search(data + b"\n")
    if header is None:
        raise InputError(f"{context.source}: no header row names a GUID column and port_num")
    above, lines = data.count(b"\n", 0, header.start()), data[header.start() :].split(b"\n")
    reader = csv.reader(io.StringIO(data[header.start() :].decode(), newline="\n"), delimiter=header[1].decode())
    rows, numbers = [], []
    try:
        names = next(reader)
        for row in reader:
            if len(row) == len(names) and row != names and any(row):
                rows.append(row)
                numbers.append(reader.line_num)
            elif row != names and "".join(row).strip():
                reason = f"has {len(row)} cells, and the header {len(names)}"
                decoded.reject(context, above + reader.line_num, reason, header[0] + lines[reader.line_num - 1])
    except csv.Error as error:
        raise InputError(f"{context.source}, line {above + reader.line_num + context.line_offset}: {error}") from None
    columns = dict(zip(names, zip(*rows, strict=True), strict=False))
    return _read_table(
        columns, lambda row: (above + numbers[row], header[0] + lines[numbers[row] - 1]), context, decoded
    )


_DECODER: msgspec.json.Decoder[dict[str, Any] | list[dict[str, Any]]] = msgspec.json.Decoder(
    dict[str, Any] | list[dict[str, Any]]
)


def decode_ufm_json(data: bytes, context: Context) -> Decoded:
    decoded = Decoded()
    documents = Documents(data, _DECODER, context, decoded)
    records, locate = documents.flattened([_records(document) for document in documents.items])
    names = dict.fromkeys(name for record in records for name in record)
    if len(names) * len(records) > len(data):
        raise InputError(f"{context.source}: its records have too few members in common to be UFM's")
    columns = {name: [None if (cell := one.get(name)) is None else str(cell) for one in records] for name in names}
    return _read_table(columns, locate, context, decoded)


def _records(document: dict[str, Any] | list[dict[str, Any]]) -> list[dict[str, Any]]:
    if isinstance(document, list):
        return [record for member in document for record in _records(member)]
    values = document.get("values")
    return [record for record in values if isinstance(record, dict)] if isinstance(values, list) else [document]


def _is_json(head: bytes) -> bool:
    start = json_start(head).lower()
    return bool(re.search(rb'"(?:node|port)_guid"\s*:', start) and re.search(rb'"port_num(?:ber)?"\s*:', start))


def _header_bytes(head: bytes) -> int | None:
    header = _HEADER.search(head[:16_384]) if b"_guid" in head[:16_384].lower() else None
    return header.end() if header else None


UFM_JSON = Format("ufm-json", "UFM's streamed telemetry", _is_json, decode_ufm_json, line_by_line=one_document_a_line)
UFM_CSV = Format(
    "ufm-csv",
    "UFM's telemetry as CSV",
    lambda head: bool(_header_bytes(head)),
    decode_ufm_csv,
    header_bytes=_header_bytes,
)
