"""CSV, TSV and their relatives, as programs write them and as people save them."""

import csv
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import polars as pl

from tailwatch_pipelines.errors import InputError
from tailwatch_pipelines.formats.base import HEAD_BYTES, Context, Decoded, Format, combine
from tailwatch_pipelines.formats.cells import LINE
from tailwatch_pipelines.formats.native.columns import column_names, decode_frame, holds_records, recognise
from tailwatch_pipelines.formats.text import is_json
from tailwatch_pipelines.records import GPU_RATIOS, INTEGER, PORT_COUNTERS, SAMPLE_RECORDS, TEXT

# A space stands for any run of blanks, as in aligned columns.
SEPARATORS = ",\t;| "
_MAX_TITLE_LINES = 50
_MAX_COLUMNS = 2_000

HeaderTest = Callable[[Sequence[str]], bool]

_TOTAL = r"(?i)^\s*(?:(?:grand |sub)?totals?|sum|summe|gesamt|average|mean):?\s*$"
_RULE_OR_FENCE = re.compile(r"[-=+|:_,;\s]*|```\w*|\(\d+ rows?\)")
_UNIT = re.compile(r"[\[(]?(?:[mnuµ]?s|b|bytes|gbps|gb/s|w|mhz|dbm|°?c|%|utc|count|units?|-)?[\])]?", re.I)
# A quote that has not closed after this many lines is a stray one.
_MAX_LINES_IN_A_CELL = 50

# A spreadsheet treats a whole column alike, so its first rows tell.
_ROWS_LOOKED_AT = 200
_MONTH = "(?:Jan|Feb|Mar|Apr|Ma[iy]|Jun|Jul|Aug|Sep|O[ck]t|Nov|De[cz])"
_DAMAGE = (
    (("time", "start", "end", *PORT_COUNTERS), r"^\d(?:[.,]\d{1,5})?E\+[12]\d$", "rounded it to six digits"),
    (("port", "a_port", "b_port"), rf"^\d\d?[-. ]+{_MONTH}$|^{_MONTH}-\d\d$", "taken it for a date"),
)


@dataclass(frozen=True)
class Header:
    names: list[str]
    separator: str
    # Counted from 1.
    line: int
    text: bytes
    # The offset of the first byte after it.
    end: int


def split_cells(line: str, separator: str) -> list[str]:
    """One row's cells. Raises csv.Error on a broken quote."""
    if '"' not in line:
        return line.split(None if separator == " " else separator)
    try:
        return next(csv.reader([line.strip(" ")], delimiter=separator, skipinitialspace=True, strict=True))
    except csv.Error:
        if line.count('"') % 2:
            raise
        # Blanks after a closing quote, as in aligned columns.
        return next(csv.reader([line.strip(" ")], delimiter=separator, skipinitialspace=True))


def find_header(data: bytes, is_header: HeaderTest) -> Header | None:
    """The first line whose cells, as `column_names` spells them, pass the test."""
    end = 0
    for number, line in enumerate(data[:HEAD_BYTES].split(b"\n", _MAX_TITLE_LINES)[:_MAX_TITLE_LINES], 1):
        end += len(line) + 1
        # Line protocol, Prometheus text and JSON are never a header, and this test is cheap.
        if b"=" in line or b"{" in line:
            continue
        text = line.decode(errors="replace")
        for separator in _separators_of(text):
            try:
                titles = split_cells(text, separator)
            except csv.Error:
                continue
            if len(titles) <= _MAX_COLUMNS and is_header(names := column_names(titles)):
                if text.lstrip().startswith("#") and _find_later(data[end:HEAD_BYTES], is_header):
                    break
                return Header(names, separator, number, line, end)
    return None


def _find_later(rest: bytes, is_header: HeaderTest) -> bool:
    """A comment may list the columns above the real header, or be the header itself."""
    uncommented = b"\n".join(
        line for line in rest.split(b"\n")[:_MAX_TITLE_LINES] if not line.lstrip().startswith(b"#")
    )
    return find_header(uncommented, is_header) is not None


def _separators_of(line: str) -> list[str]:
    found = sorted((mark for mark in SEPARATORS[:-1] if mark in line), key=line.count, reverse=True)
    # Words in a sentence must not pass for column names.
    is_bare_names = all(word.isidentifier() for word in line.split()) and set(line.split()).isdisjoint(
        ("and", "of", "the")
    )
    return found or ([" "] if is_bare_names and line.strip() else [])


@dataclass
class Table:
    """Text cells under the names that `column_names` gives, with each row's line in the column LINE."""

    frame: pl.DataFrame
    header: Header
    data: bytes
    # The rejects and skipped lines; it holds no records.
    notes: Decoded = field(default_factory=Decoded)
    # The rows that span several lines, by their first.
    long_rows: dict[int, bytes] = field(default_factory=dict)

    @cached_property
    def _lines(self) -> list[bytes]:
        return self.data.split(b"\n")

    def raw(self, line: int) -> bytes:
        return b"%s\n%s\n" % (self.header.text, self.long_rows.get(line) or self._lines[line - 1])


def read_table(data: bytes, context: Context, is_header: HeaderTest = holds_records) -> Table:
    """Read the table under the first line that `is_header` accepts. `data` has been through `text.plain_text`.

    Blank, comment, unit and total rows are skipped, and rows of the wrong length are rejected. Empty cells are null.
    """
    header = find_header(data, is_header)
    if header is None:
        raise InputError(f"{context.source}: no header line with the expected columns was found")
    if twice := next((name for name in header.names if name and header.names.count(name) > 1), None):
        raise InputError(f"{context.source}, line {header.line}: the column {twice[:60]} appears twice")
    names = [name or f"column {number}" for number, name in enumerate(header.names, 1)]
    table = Table(pl.DataFrame(), header, data)
    table.notes.skip("lines above the header", 0 if context.line_offset else header.line - 1)
    body = data[header.end :]
    frame = _read_regular(body, names, header)
    if frame is None:
        frame = _read_irregular(body, names, table, context)
    table.frame = _with_percent_signs(_without_non_rows(frame, table), header)
    table.notes.warnings += _spreadsheet_damage(table.frame, context.source)
    return table


def _with_percent_signs(frame: pl.DataFrame, header: Header) -> pl.DataFrame:
    """Under a title such as "Util (%)", 1 is one percent."""
    if b"%" not in header.text:
        return frame
    titles = split_cells(header.text.decode(errors="replace"), header.separator)
    names = [name for name, title in zip(header.names, titles, strict=True) if name in GPU_RATIOS and "%" in title]
    return frame.with_columns(pl.col(names).str.replace(r"([0-9])\s*$", "${1}%"))


def _read_regular(body: bytes, names: list[str], header: Header) -> pl.DataFrame | None:
    """The fast path, for when every line is one row of the right length."""
    body = body.rstrip(b"\n") if body.endswith(b"\n\n") else body
    separator = header.separator
    if separator == " " or not body or (b'"' in body and separator.encode() + b' "' in body):
        return None
    try:
        frame = pl.read_csv(body, has_header=False, separator=separator, schema=dict.fromkeys(names, TEXT))
    except pl.exceptions.PolarsError:
        return None
    separators = body.count(separator.encode())
    if b'"' in body:
        separators -= sum(frame.select(pl.all().str.count_matches(separator, literal=True).sum()).row(0))
        frame = frame.with_columns(pl.all().replace("", None))
    lines = body.count(b"\n") + (not body.endswith(b"\n"))
    if frame.height != lines or separators != lines * (len(names) - 1):
        return None
    return frame.with_columns(pl.int_range(header.line + 1, header.line + 1 + lines).alias(LINE))


def _read_irregular(body: bytes, names: list[str], table: Table, context: Context) -> pl.DataFrame:
    """Without quotes every line stands alone, and only the odd ones need to be looked at one by one."""
    header, lines = table.header, body.decode().split("\n")
    parts = []
    if b'"' not in body and header.separator != " ":
        text = pl.Series(lines, dtype=TEXT)
        is_regular = text.str.count_matches(header.separator, literal=True) == len(names) - 1
        cells = text.filter(is_regular).str.split_exact(header.separator, len(names) - 1).struct.rename_fields(names)
        numbers = is_regular.arg_true().cast(INTEGER) + header.line + 1
        parts.append(cells.struct.unnest().with_columns(numbers.alias(LINE)))
        lines = text.set(is_regular, "").to_list()
    schema = {**dict.fromkeys(names, TEXT), LINE: INTEGER}
    parts.append(pl.DataFrame(list(_odd_rows(lines, table, context)), schema=schema, orient="row"))
    cell = pl.col(TEXT).str.strip_chars()
    return pl.concat(parts).sort(LINE).with_columns(pl.when(cell != "").then(cell))


def _odd_rows(lines: list[str], table: Table, context: Context) -> Iterator[list[str | int]]:
    header, index = table.header, 0
    width = len(header.names)
    # People leave off a row's empty last cells. Samples come from programs, so there a short row is damaged.
    record = recognise(header.names)
    may_be_short = record is not None and record.name not in SAMPLE_RECORDS
    shortest = 2 if may_be_short else max((at + 1 for at, name in enumerate(header.names) if name), default=0)
    while index < len(lines):
        number, text = header.line + 1 + index, lines[index]
        index += 1
        if not text or _RULE_OR_FENCE.fullmatch(text):
            continue
        if text.lstrip().startswith(("#", "//")):
            table.notes.skip("comment lines")
            continue
        cells, extra_lines = _cells_from(lines, index - 1, header.separator)
        if extra_lines:
            table.long_rows[number] = "\n".join(lines[index - 1 : index + extra_lines]).encode()
            index += extra_lines
        if cells and len(cells) >= shortest and not "".join(cells[width:]).strip():
            yield [*cells[:width], *[""] * (width - len(cells)), number]
        elif cells and re.match(_TOTAL, cells[0]):
            table.notes.skip("total rows")
        else:
            reason = f"has {len(cells)} cells, and the header has {width}" if cells else "has a quote that never closes"
            table.notes.reject(context, number, reason, table.raw(number))


def _cells_from(lines: list[str], index: int, separator: str) -> tuple[list[str], int]:
    """The row that starts at a line, and how many more lines it takes. No cells where its quotes are broken."""
    text = lines[index]
    for extra in range(min(_MAX_LINES_IN_A_CELL, len(lines) - index)):
        if extra:
            text += "\n" + lines[index + extra]
            if '"' not in lines[index + extra]:
                continue
        try:
            if extra:
                return next(csv.reader([text], delimiter=separator, skipinitialspace=True, strict=True)), extra
            return split_cells(text, separator), 0
        except csv.Error as error:
            if "end of data" not in str(error):
                break
    return [], 0


def _without_non_rows(frame: pl.DataFrame, table: Table) -> pl.DataFrame:
    """Drop comments, rules, units, totals and repeated headers. Each has an odd first cell, or comes first."""
    first = frame.to_series()
    title = split_cells(table.header.text.decode(), table.header.separator)[0].strip()
    odd = first.str.contains(rf"{_TOTAL}|^\s*(?:#|//|[-=:]*\s*$)") | (first == title)
    suspects = frame.filter(odd.fill_null(True) | (pl.int_range(pl.len()) == 0))
    dropped = []
    for *cells, line in suspects.filter(_may_be_no_row(frame.columns[0])).iter_rows():
        if reason := _why_no_row([(cell or "").strip() for cell in cells], table.header):
            table.notes.skip(reason)
            dropped.append(line)
    return frame.filter(~pl.col(LINE).is_in(dropped)) if dropped else frame


def _may_be_no_row(first: str) -> pl.Expr:
    """Narrows the suspects, so that a first column that is empty throughout does not send every row to Python."""
    filled = pl.sum_horizontal(pl.col(TEXT).str.contains(r"[^-=:\s]").fill_null(False))
    is_total = pl.coalesce(pl.col(TEXT)).str.contains(_TOTAL)
    return pl.col(first).str.contains(r"\S").fill_null(False) | (filled == 0) | is_total | (pl.int_range(pl.len()) == 0)


def _why_no_row(cells: list[str], header: Header) -> str | None:
    filled = [cell for cell in cells if cell]
    if _RULE_OR_FENCE.fullmatch("".join(filled)):
        return "empty rows"
    if cells[0].startswith(("#", "//")):
        return "comment lines"
    if re.match(_TOTAL, filled[0]) and (header.names[0] == "time" or "" in cells):
        return "total rows"
    if all(_UNIT.fullmatch(cell) for cell in filled):
        return "unit rows"
    return "repeated headers" if column_names(cells) == header.names else None


def table_format(
    name: str, description: str, is_header: HeaderTest, decode: Callable[[bytes, Context], Decoded]
) -> Format:
    """A format that is known by its header, and so can be read in pieces that each repeat it."""

    def header_bytes(head: bytes) -> int | None:
        header = None if is_json(head) and b'":' in head else find_header(head, is_header)
        return header.end if header else None

    return Format(name, description, lambda head: header_bytes(head) is not None, decode, header_bytes=header_bytes)


def _decode(data: bytes, context: Context) -> Decoded:
    table = read_table(data, context)
    decoded = combine([table.notes, decode_frame(table.frame, context, table.raw)])
    decoded.rejects.sort(key=lambda reject: reject.line or 0)
    return decoded


def _spreadsheet_damage(frame: pl.DataFrame, source: str) -> list[str]:
    """Warnings of values that a spreadsheet has changed. They cannot be restored."""
    suspects = {name: (pattern, what) for names, pattern, what in _DAMAGE for name in names if name in frame.columns}
    found = frame.head(_ROWS_LOOKED_AT).select(
        pl.col(name).filter(pl.col(name).str.contains(pattern)).first() for name, (pattern, _) in suspects.items()
    )
    return [
        f"{source}: {cells.name} is {cells[0]!r}, so a spreadsheet may have {suspects[cells.name][1]}; "
        "format the column as text and fill it again"
        for cells in found
        if cells[0] is not None
    ]


FORMAT = table_format("csv", "The records as CSV, TSV or another delimited table", holds_records, _decode)
