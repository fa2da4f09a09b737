"""JSON as it is saved: one document, one a line, or several indented ones in a row."""

import json
import re
from collections.abc import Iterator
from typing import Any, TypeVar

import msgspec

from tailwatch_pipelines.errors import InputError
from tailwatch_pipelines.formats.base import Context, Decoded

T = TypeVar("T")

# Outside strings: comments, a Markdown fence, and a comma before a closing bracket.
_SLIPS = re.compile(r'("(?:[^"\\\n]|\\.)*+"?)|//[^\n]*|^[ \t]*(?:#|```)[^\n]*|,(?=\s*+[\]}])', re.M)
_BLANKS = re.compile(r"[\s,]*")


def json_values(data: bytes, context: Context, account: Decoded) -> Iterator[tuple[int, Any]]:
    """Each top-level value with its first line. Where there is one a line, a broken line is rejected in `account`."""
    try:
        yield 1, msgspec.json.decode(data)
        return
    except ValueError:
        pass
    lines = data.split(b"\n")
    if not _is_one_a_line(lines):
        yield from _documents(data, context)
        return
    for number, line in enumerate(lines, 1):
        try:
            yield number, msgspec.json.decode(line)
        except ValueError:
            try:
                yield from [(number, value) for _, value in _documents(line, context)]
            except InputError:
                account.reject(context, number, "is not valid JSON", line)


def json_documents(data: bytes, context: Context, shape: type[T]) -> list[T]:
    """Every document in the bytes, also from within an outer array. Raises InputError where one is broken."""
    try:
        return [msgspec.json.decode(data, type=shape, strict=False)]
    except ValueError:
        values = [value for _, value in _documents(data, context)]
    try:
        flat = [item for value in values for item in (value if isinstance(value, list) else [value])]
        return [msgspec.convert(item, shape, strict=False) for item in flat]
    except ValueError as error:
        raise InputError(f"{context.source}: {error}") from None


def _is_one_a_line(lines: list[bytes]) -> bool:
    sample = [line.strip() for line in lines[:100] if line.strip()]
    whole = sum(line.startswith((b"{", b"[{")) and line.endswith((b"}", b"}]")) for line in sample)
    return 2 * whole >= len(sample) or (whole > 0 and sample[0].startswith(b"{") and sample[0].endswith(b"}"))


def _documents(data: bytes, context: Context) -> Iterator[tuple[int, Any]]:
    """The standard library's reader takes NaN and Infinity, and says where one document ends and the next begins."""
    text = _SLIPS.sub(lambda match: match[1] or "", data.decode())
    reader, at, line = json.JSONDecoder(parse_constant=str), 0, 1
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
