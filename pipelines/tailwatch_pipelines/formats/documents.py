"""JSON as it is saved: one document, one a line, or several indented ones in a row."""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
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
_LINES_SAMPLED = 100
_NOT_JSON = "is not valid JSON"
_CONTENT = re.compile(r"[^\s,]")
# An indented document ends with the first line that is not indented. Any other ends with its line.
_BLOCK = re.compile(rb"[ \t]*[\[{][ \t\r\[{]*\n(?:[ \t\r].*\n?|\n)*+(?:[\]}].*)?|.+\n?|\n")


def split_documents(data: bytes, context: Context) -> Iterator[tuple[int, bytes]]:
    """Each document of a stream with its first line. Text that is no JSON comes as it is, for the caller to reject."""
    line = 1
    for match in _BLOCK.finditer(data):
        text = match[0].strip()
        if is_one_document(text):
            yield line, text
        elif text:
            try:
                yield from ((line, document) for _, document in _mended(text, context))
            except (InputError, RecursionError):
                yield line, text
        line += match[0].count(b"\n")


def json_values(data: bytes, context: Context, notes: Decoded) -> Iterator[tuple[int, Any]]:
    """Each top-level value with its first line. Where there is one a line, a broken line is rejected in `notes`."""
    with suppress(ValueError):
        yield 1, msgspec.json.decode(data)
        return
    # Only input with one value a line is ever cut into pieces.
    is_stream = context.line_offset or _is_one_a_line(data.split(b"\n", _LINES_SAMPLED))
    for line, text in split_documents(data, context) if is_stream else _mended(data, context):
        try:
            yield line, msgspec.json.decode(text)
        except ValueError:
            notes.reject(context, line, _NOT_JSON, text)


def read_lines(
    data: bytes, read: Callable[[bytes], pl.DataFrame | None], context: Context, notes: Decoded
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
    whole = [number for number, line in enumerate(lines, 1) if is_one_document(line)]
    broken = [number for number in sorted(set(range(1, len(lines) + 1)) - set(whole)) if lines[number - 1].strip()]
    mended = (text for number in broken for _, text in split_documents(lines[number - 1], context))
    if not whole or any(map(is_one_document, mended)):
        return None
    frame = read(b"\n".join(lines[number - 1] for number in whole))
    if frame is None or frame.height != len(whole):
        return None
    for number in broken:
        notes.reject(context, number, _NOT_JSON, lines[number - 1])
    return frame.with_columns(pl.Series(LINE, whole))


def line_getter(data: bytes) -> Callable[[int], bytes]:
    """Gives a line by its number. The data is split only once a reject asks for one."""
    lines = cache(lambda: data.split(b"\n"))
    return lambda number: lines()[number - 1]


def is_one_document(text: bytes) -> bool:
    try:
        _SYNTAX_ONLY.decode(text)
    except (ValueError, RecursionError):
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
    texts = [text if text.startswith(b"[") else b"[%s]" % text for _, text in _mended(data, context)]
    try:
        return [decoder.decode(item) for text in texts for item in msgspec.json.decode(text, type=list[msgspec.Raw])]
    except ValueError as error:
        raise InputError(f"{context.source}: {error}") from None


def _is_one_a_line(lines: list[bytes]) -> bool:
    sample = [line.strip() for line in lines[:_LINES_SAMPLED] if line.strip()]
    whole = sum(line.startswith((b"{", b"[{")) and line.endswith((b"}", b"}]")) for line in sample)
    return 2 * whole >= len(sample) or (whole > 0 and sample[0].startswith(b"{") and sample[0].endswith(b"}"))


def _mended(data: bytes, context: Context) -> Iterator[tuple[int, bytes]]:
    """Documents that follow each other or have a person's slips, each as strict JSON. Raises InputError.

    The standard library's reader takes NaN and Infinity, and says where one document ends and the next begins.
    """
    text = _SLIPS.sub(lambda match: match[1] or "", data.decode())
    reader, at, line = json.JSONDecoder(parse_constant=str, strict=False), 0, 1
    while found := _CONTENT.search(text, at):
        line += text.count("\n", at, found.start())
        try:
            value, at = reader.raw_decode(text, found.start())
            document = msgspec.json.encode(value)
        except ValueError as error:
            where = getattr(error, "lineno", line) + context.line_offset
            cause = getattr(error, "msg", "a value cannot be represented")
            raise InputError(f"{context.source}, line {where}: not valid JSON: {cause}") from None
        yield line, document
        line += text.count("\n", found.start(), at)
