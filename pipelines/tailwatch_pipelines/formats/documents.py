"""JSON as it is saved: one document, one a line, or several indented ones in a row."""

import json
import re
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import msgspec
import polars as pl

from tailwatch_pipelines.errors import InputError
from tailwatch_pipelines.formats.base import Context, Decoded
from tailwatch_pipelines.formats.cells import LINE

T = TypeVar("T")

# Outside strings: comments, a Markdown fence, and a comma before a closing bracket.
_SLIPS = re.compile(r'("(?:[^"\\\n]|\\.)*+"?)|//[^\n]*|^[ \t]*(?:#|```)[^\n]*|,(?=\s*+[\]}])', re.M)
_SYNTAX_ONLY = msgspec.json.Decoder(msgspec.Raw)
_NOT_JSON = "is not valid JSON"
_BLANKS = re.compile(r"[\s,]*")


def json_values(data: bytes, context: Context, account: Decoded) -> Iterator[tuple[int, Any]]:
    """Each top-level value with its first line. Where there is one a line, a broken line is rejected in `account`."""
    try:
        yield 1, msgspec.json.decode(data)
        return
    except ValueError:
        pass
    lines = data.split(b"\n")
    # Only input with one value a line is ever cut into pieces.
    if not (context.line_offset or _is_one_a_line(lines)):
        yield from _documents(data, context)
        return
    for number, line in enumerate(lines, 1):
        try:
            yield number, msgspec.json.decode(line)
        except ValueError:
            try:
                yield from [(number, value) for _, value in _documents(line, context)]
            except InputError:
                account.reject(context, number, _NOT_JSON, line)


def read_lines(
    data: bytes, read: Callable[[bytes], pl.DataFrame | None], context: Context, account: Decoded
) -> pl.DataFrame | None:
    """Apply a columnar reader of JSON Lines, and add the column LINE. None means that `json_values` has to do it.

    A few broken or blank lines must not send all the others down the slow path, so it is tried again without them.
    """
    frame = read(data)
    if frame is not None and frame.height == data.count(b"\n") + (not data.endswith(b"\n")):
        return frame.with_row_index(LINE, offset=1)
    lines = data.split(b"\n")
    if not _is_one_a_line(lines):
        return None
    whole, broken = [], []
    for number, line in enumerate(lines, 1):
        try:
            _SYNTAX_ONLY.decode(line)
            whole.append(number)
        except ValueError:
            broken += [number] if line.strip() else []
    if not whole or any(_is_mendable(lines[number - 1], context) for number in broken):
        return None
    frame = read(b"\n".join(lines[number - 1] for number in whole))
    if frame is None or frame.height != len(whole):
        return None
    for number in broken:
        account.reject(context, number, _NOT_JSON, lines[number - 1])
    return frame.with_columns(pl.Series(LINE, whole))


def _is_mendable(line: bytes, context: Context) -> bool:
    try:
        list(_documents(line, context))
    except InputError:
        return False
    return True


def json_documents(data: bytes, context: Context, shape: type[T]) -> list[T]:
    """Every document in the bytes, also from within an outer array. Raises InputError where one is broken."""
    decoder = msgspec.json.Decoder(shape, strict=False)
    try:
        return [decoder.decode(data)]
    except ValueError as error:
        # Mending takes ten times the input in memory, and cannot help with these.
        if "truncated" in str(error):
            line = data.count(b"\n") + 1 + context.line_offset
            raise InputError(f"{context.source}, line {line}: not valid JSON: it is cut short") from None
        if isinstance(error, msgspec.ValidationError) and "`$." in str(error):
            raise InputError(f"{context.source}: {error}") from None
    values = [
        item for _, value in _documents(data, context) for item in (value if isinstance(value, list) else [value])
    ]
    try:
        return [decoder.decode(msgspec.json.encode(value)) for value in values]
    except ValueError as error:
        raise InputError(f"{context.source}: {error}") from None


def _is_one_a_line(lines: list[bytes]) -> bool:
    sample = [line.strip() for line in lines[:100] if line.strip()]
    whole = sum(line.startswith((b"{", b"[{")) and line.endswith((b"}", b"}]")) for line in sample)
    return 2 * whole >= len(sample) or (whole > 0 and sample[0].startswith(b"{") and sample[0].endswith(b"}"))


def _documents(data: bytes, context: Context) -> Iterator[tuple[int, Any]]:
    """The standard library's reader takes NaN and Infinity, and says where one document ends and the next begins."""
    text = _SLIPS.sub(lambda match: match[1] or "", data.decode())
    reader, at, line = json.JSONDecoder(parse_constant=str, strict=False), 0, 1
    while (start := _after_blanks(text, at)) < len(text):
        line += text.count("\n", at, start)
        try:
            value, at = reader.raw_decode(text, start)
            msgspec.json.encode(value)  # Refuses half a surrogate pair, which no frame can hold.
        except ValueError as error:
            where = getattr(error, "lineno", line) + context.line_offset
            cause = getattr(error, "msg", "a value cannot be represented")
            raise InputError(f"{context.source}, line {where}: not valid JSON: {cause}") from None
        yield line, value
        line += text.count("\n", start, at)


def _after_blanks(text: str, at: int) -> int:
    blanks = _BLANKS.match(text, at)
    return blanks.end() if blanks else at
