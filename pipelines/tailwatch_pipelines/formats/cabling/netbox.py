"""A cabling plan from NetBox: the cables table's export, or the CSV that its import form takes."""

from collections.abc import Sequence

import polars as pl

from tailwatch_pipelines.errors import InputError
from tailwatch_pipelines.formats.base import Context, Decoded, combine
from tailwatch_pipelines.formats.cells import LINE, parse_rows
from tailwatch_pipelines.formats.native.delimited import read_table, table_format
from tailwatch_pipelines.records import LINKS, TEXT

# The titles of one side's device and port, as `column_names` spells them.
_LAYOUTS = (("side_{}_device", "side_{}_name"), ("device_{}", "termination_{}"), ("side_{}", "termination_{}"))
_EXTRAS = {"label": "cable", "rack_a": "rack"}
_ONLY_IDS = "termination_a_id"


def _titles(names: Sequence[str]) -> dict[str, str] | None:
    for device, port in _LAYOUTS:
        titles = {
            title.format(side): f"{side}_{part}"
            for side in "ab"
            for title, part in ((device, "device"), (port, "port"))
        }
        if titles.keys() <= set(names):
            return titles | {title: name for title, name in _EXTRAS.items() if title in names}
    return None


def _is_header(names: Sequence[str]) -> bool:
    return _ONLY_IDS in names or _titles(names) is not None


def _decode(data: bytes, context: Context) -> Decoded:
    table = read_table(data, context, _is_header)
    titles, frame, notes = _titles(table.header.names), table.frame, table.notes
    if titles is None:
        raise InputError(
            "this NetBox export has only the ids of the cables' ends; export the table with Device A and B"
        )
    kinds = [name for name in ("side_a_type", "side_b_type") if name in frame.columns]
    if kinds:
        is_data = ~pl.any_horizontal(pl.col(kinds).str.contains("(?i)power|console")).fill_null(False)
        notes.skip("power and console cables", frame.filter(~is_data).height)
        frame = frame.filter(is_data)
        if panels := frame.filter(pl.any_horizontal(pl.col(kinds).str.contains("(?i)front|rear"))).height:
            notes.warnings.append(f"{panels} cables end on a patch panel; the export does not say where they go on")
    rows = frame.select(LINE, *(pl.col(title).alias(name) for title, name in titles.items()), origin=pl.lit("planned"))
    notes.understood = titles
    return combine([notes, parse_rows(LINKS, _one_link_a_row(rows), context, table.raw)])


def _one_link_a_row(rows: pl.DataFrame) -> pl.DataFrame:
    """A trunk cable lists its terminations in one cell, in the same order at both ends."""
    ports = ["a_port", "b_port"]
    lists = [pl.col(name).str.split(",") for name in ports]
    is_trunk = lists[0].list.len() == lists[1].list.len()
    split = (
        pl.when(is_trunk).then(items).otherwise(pl.concat_list(name)) for items, name in zip(lists, ports, strict=True)
    )
    return rows.with_columns(split).explode(ports).with_columns(pl.col(ports).cast(TEXT))


FORMAT = table_format("netbox", "NetBox cables as CSV", _is_header, _decode)
