"""Any saved text as UTF-8 with "\\n" line ends, and the limits on its lines and nesting."""

import codecs
import itertools
import math
import re
from collections.abc import Iterable, Iterator
from typing import Any

import charset_normalizer
import numpy as np
from numpy.typing import NDArray

from tailwatch_pipelines.errors import LimitError
from tailwatch_pipelines.formats.base import Limits

_WIDE_ENCODINGS = ["utf_16", "utf_16_le", "utf_16_be", "utf_32"]
_TERMINAL_CODE = re.compile(rb"\x1b\[[0-9;]*[A-Za-z]")
# JSON that was pasted somewhere may begin with a comment or a Markdown fence.
_JSON_START = re.compile(rb"(?:\s*+(?:```|//)[^\n]*+\n){0,3}\s*+[\[{]")
_OPENERS_AS_ONE = bytes.maketrans(b"{", b"[")
_ALL_BUT_OPENERS = bytes(set(range(256)) - set(b"[{\n"))
_BRACKETS_AS_ONE = bytes.maketrans(b"{}", b"[]")
_ALL_BUT_SKELETON = bytes(set(range(256)) - set(b'[{]}"\n'))
_STEP_BYTES = 2**20


def wide_encoding(data: bytes) -> str | None:
    """The UTF-16 or UTF-32 that text is in. Telemetry is mostly ASCII, which is full of zero bytes in both."""
    head = data[: min(len(data), 1_024) // 4 * 4]
    if 4 * head.count(0) <= len(head):
        return None
    match = charset_normalizer.from_bytes(head, cp_isolation=_WIDE_ENCODINGS, threshold=math.inf).best()
    return match.encoding if match and "\0" not in str(match) else None


def narrowed(blocks: Iterator[bytes]) -> Iterator[bytes]:
    """Turn a stream of UTF-16 or UTF-32 into UTF-8, so that it can be cut at line ends. Other bytes pass."""
    first = next(blocks, b"")
    stream: Iterable[bytes] = itertools.chain([first], blocks)
    if encoding := wide_encoding(first):
        stream = (text.encode() for text in codecs.iterdecode(stream, encoding, "replace"))
    yield from stream


def plain_text(data: bytes, encoding: str = "cp1252") -> bytes:
    """UTF-8 without a BOM, colours, no-break spaces or carriage returns. `encoding` is that of lines not in UTF-8."""
    if wide := wide_encoding(data):
        data = data.decode(wide, "replace").encode()
    if not data.isascii():
        # Files that were joined have a BOM at each join.
        data = _as_utf8(data.replace(codecs.BOM_UTF8, b""), encoding).replace("\N{NO-BREAK SPACE}".encode(), b" ")
    if b"\r" in data:
        data = data.replace(b"\r\r\n", b"\n").replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    return _TERMINAL_CODE.sub(b"", data) if b"\x1b" in data else data


def _as_utf8(data: bytes, encoding: str) -> bytes:
    """Not left to charset-normalizer, which takes sound UTF-8 with a minus sign or a progress bar for Windows-1252."""
    try:
        data.decode()
    except UnicodeDecodeError:
        if len(lines := data.splitlines(keepends=True)) > 1:
            return b"".join(_as_utf8(line, encoding) for line in lines)
        return data.decode(encoding, "replace").encode()
    return data


def is_json(head: bytes) -> bool:
    return _JSON_START.match(head) is not None


def check_line_length(data: bytes, source: str, limits: Limits, line_offset: int = 0) -> None:
    start = 0
    while len(data) - start > limits.max_line_bytes:
        end = data.rfind(b"\n", start, start + limits.max_line_bytes + 1)
        if end < 0:
            line = data.count(b"\n", 0, start) + 1 + line_offset
            raise LimitError(f"{source}, line {line}: longer than the limit of {limits.max_line_bytes:,} bytes")
        start = end + 1


def check_nesting(data: bytes, source: str, limits: Limits, line_offset: int = 0) -> None:
    """Refuse a line of JSON that nests too deeply, before a native parser runs out of stack on it.

    Each line counts afresh, so that lines which were cut short do not add up. Parsers that take documents of several
    lines guard themselves.
    """
    if b"[" * (limits.max_nesting + 1) not in data.translate(_OPENERS_AS_ONE, _ALL_BUT_OPENERS):
        return
    if b"\\" in data:
        data = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    skeleton = data.translate(_BRACKETS_AS_ONE, _ALL_BUT_SKELETON).replace(b'""', b"")
    quotes = depth = 0
    for at in range(0, len(skeleton), _STEP_BYTES):
        marks = np.frombuffer(skeleton[at : at + _STEP_BYTES], np.uint8)
        line_start = np.maximum.accumulate(np.where(marks == ord("\n"), np.arange(1, len(marks) + 1), 0))
        quotes_so_far = _sum_along_line(marks == ord('"'), line_start, quotes)
        steps = ((marks == ord("[")).astype(np.int8) - (marks == ord("]"))) * (quotes_so_far % 2 == 0)
        depths = _sum_along_line(steps, line_start, depth)
        if depths.max() > limits.max_nesting:
            line = skeleton.count(b"\n", 0, at + int(depths.argmax())) + 1 + line_offset
            raise LimitError(f"{source}, line {line}: nested deeper than the limit of {limits.max_nesting} levels")
        quotes, depth = int(quotes_so_far[-1]), int(depths[-1])


def _sum_along_line(values: NDArray[Any], line_start: NDArray[np.intp], carried: int) -> NDArray[np.int64]:
    sums = np.concatenate(([-carried], values.cumsum(dtype=np.int64)))
    return np.asarray(sums[1:] - sums[line_start], np.int64)
