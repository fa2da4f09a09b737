"""NVIDIA UFM telemetry as CSV, and as the JSON that its streaming plugin sends. Each has one record a port."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
import numpy as np
import polars as pl

from tailwatch_pipelines.errors import InputError
from tailwatch_pipelines.formats.base import Context, Decoded, Format
from tailwatch_pipelines.formats.cells import LINE
from tailwatch_pipelines.formats.counters.json_messages import JSON_TAGS, json_start, one_document_a_line, read_messages
from tailwatch_pipelines.formats.counters.names import Names
from tailwatch_pipelines.formats.counters.readings import read_samples
from tailwatch_pipelines.formats.counters.samples import BAD_TIME, NO_TIME, Keys, Locate, Samples, Values
from tailwatch_pipelines.formats.counters.spans import valid_utf8
from tailwatch_pipelines.formats.native.delimited import read_table, split_cells, table_format
from tailwatch_pipelines.formats.numbers import parse_numbers
from tailwatch_pipelines.formats.times import parse_times
from tailwatch_pipelines.records import COUNTER, PORT_COUNTERS

_PORTS = ("port_num", "port_number")
_LABELS = (*_PORTS, "node_guid", "port_guid", "source_id", "node_description", "node_desc", "tag")
# Mean packet sizes give the data unit away: an idle port sends only management packets, and no packet exceeds the MTU.
_MANAGEMENT_PACKET_BYTES, _LARGEST_PACKET_BYTES = 288, 4_300


def _read_columns(
    columns: Mapping[str, Sequence[str | None] | pl.Series], locate: Locate, context: Context, decoded: Decoded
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


def _is_header(names: Sequence[str]) -> bool:
    return not {"node_guid", "port_guid"}.isdisjoint(names) and not set(_PORTS).isdisjoint(names)


def decode_ufm_csv(data: bytes, context: Context) -> Decoded:
    table = read_table(valid_utf8(data), context, _is_header)
    # Counters are looked up under UFM's own spelling.
    titles = split_cells(table.header.text.decode(), table.header.separator)
    columns = dict(zip(titles, table.frame.drop(LINE).fill_null(""), strict=True))
    lines = table.frame[LINE]
    return _read_columns(columns, lambda row: (lines[row], table.raw(lines[row])), context, table.notes)


_DECODER: msgspec.json.Decoder[dict[str, Any] | list[dict[str, Any]]] = msgspec.json.Decoder(
    dict[str, Any] | list[dict[str, Any]]
)


def decode_ufm_json(data: bytes, context: Context) -> Decoded:
    decoded = Decoded()
    records, locate = read_messages(data, _DECODER, _records, context, decoded)
    names = dict.fromkeys(name for record in records for name in record)
    if len(names) * len(records) > len(data):
        raise InputError(f"{context.source}: its records have too few members in common to be UFM's")
    columns = {name: [None if (cell := one.get(name)) is None else str(cell) for one in records] for name in names}
    return _read_columns(columns, locate, context, decoded)


def _records(document: dict[str, Any] | list[dict[str, Any]]) -> list[dict[str, Any]]:
    if isinstance(document, list):
        return [record for member in document for record in _records(member)]
    values = document.get("values")
    return [record for record in values if isinstance(record, dict)] if isinstance(values, list) else [document]


def _is_json(head: bytes) -> bool:
    start = json_start(head).lower()
    return bool(re.search(rb'"(?:node|port)_guid"\s*:', start) and re.search(rb'"port_num(?:ber)?"\s*:', start))


UFM_JSON = Format("ufm-json", "UFM's streamed telemetry", _is_json, decode_ufm_json, line_by_line=one_document_a_line)
UFM_CSV = table_format("ufm-csv", "UFM's telemetry as CSV", _is_header, decode_ufm_csv)
