"""Finding a delimited table's header and separator under any titles, comments and blank lines."""

import csv
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tailwatch_pipelines.formats.base import HEAD_BYTES
from tailwatch_pipelines.formats.native.columns import column_names

# A space stands for any run of blanks, as in aligned columns.
SEPARATORS = ",\t;| "
_MAX_TITLE_LINES = 50
_MAX_COLUMNS = 2_000

HeaderTest = Callable[[Sequence[str]], bool]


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
        # Labels and JSON: most lines of the other formats, which must be turned away cheaply.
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
