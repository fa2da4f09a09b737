"""JSON documents back to back: one a line as Kafka gives them, or indented among log lines as a terminal does."""

import json
import re
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from functools import cache, cached_property
from itertools import accumulate, chain
from typing import Generic, TypeVar

import msgspec

from tailwatch_pipelines.formats.base import Context, Decoded
from tailwatch_pipelines.formats.counters.samples import Locate
from tailwatch_pipelines.formats.counters.spans import valid_utf8

Document = TypeVar("Document")
Message = TypeVar("Message")

# No sound document holds this.
BETWEEN_DOCUMENTS = re.compile(rb"[}\]]\n(?=[\[{])")
_OPENING = re.compile(rb"^[\[{]", re.MULTILINE)
# An indented document ends with the first line that is not indented.
_INDENTED = re.compile(rb"[ \t]*[\[{][ \t\r\[{]*\n(?:[ \t\r].*\n?|\n)*+(?:[\]}].*)?")
_LOG_LINE = re.compile(rb"(?:[\w$#%>~-][^\"{}]*|\d{4}/\d\d/\d\d .*|[^\"]*[$#] gnmic .*)")
_SPACE = re.compile(r"[\s,]*")


def one_document_a_line(head: bytes) -> bool:
    try:
        msgspec.json.decode(head.lstrip().partition(b"\n")[0], type=msgspec.Raw)
    except (msgspec.DecodeError, RecursionError):
        return False
    return True


def json_start(head: bytes) -> bytes:
    """The head from its first document on, past a prompt or log lines. Empty if there is none."""
    stripped = head.lstrip()
    if stripped.startswith((b"{", b"[")):
        return stripped
    opening = _OPENING.search(head, 0, 4096)
    return head[opening.start() :] if opening else b""


class Documents(Generic[Document]):
    """Decodes all at once where it can. A bad document is rejected by itself, and the others are kept."""

    def __init__(
        self, data: bytes, decoder: msgspec.json.Decoder[Document], context: Context, decoded: Decoded
    ) -> None:
        self._data = valid_utf8(data)
        self._sources: list[tuple[int, bytes]] | None = None
        try:
            self.items: list[Document] = decoder.decode_lines(self._data)
        except (msgspec.DecodeError, RecursionError):
            self.items, self._sources = [], []
            for line, text in self._pieces:
                try:
                    self.items.append(decoder.decode(text))
                    self._sources.append((line, text))
                except (msgspec.DecodeError, RecursionError) as error:
                    if _LOG_LINE.fullmatch(text) and b"\n{\n" in b"\n" + self._data[:4096]:
                        decoded.skip("a terminal's log line")
                    else:
                        decoded.reject(context, line, f"not a readable message: {str(error)[:200]}", text)

    @cached_property
    def _pieces(self) -> list[tuple[int, bytes]]:
        return list(_split(self._data))

    def flattened(self, batches: Sequence[Sequence[Message]]) -> tuple[list[Message], Locate]:
        """The messages of all documents, given each document's, and a way to find one of them."""
        messages = list(chain.from_iterable(batches))
        ends = cache(lambda: list(accumulate(map(len, batches))))

        def locate(position: int) -> tuple[int | None, bytes]:
            return self._line(bisect_right(ends(), position)), msgspec.json.encode(messages[position])

        return messages, locate

    def _line(self, index: int) -> int | None:
        sources = self._pieces if self._sources is None else self._sources
        return sources[index][0] if len(sources) == len(self.items) else None


def _split(data: bytes) -> Iterator[tuple[int, bytes]]:
    """Each document, or piece of text that is none, with its first line."""
    position, line = 0, 1
    while position < len(data):
        indented = _INDENTED.match(data, position)
        end = indented.end() if indented else data.find(b"\n", position) + 1 or len(data)
        text = data[position:end]
        if stripped := text.strip():
            yield from ((line, piece) for piece in _unjoined(stripped))
        position, line = end, line + text.count(b"\n")


def _unjoined(text: bytes) -> list[bytes]:
    """Some sinks write messages with nothing between them."""
    if not re.search(rb"[}\]]\s*[{\[]", text):
        return [text]
    string, pieces, position = text.decode(), [], 0
    while position < len(string):
        try:
            end = json.JSONDecoder().raw_decode(string, position)[1]
        except (ValueError, RecursionError):
            end = len(string)
        pieces.append(string[position:end].encode())
        position = space.end() if (space := _SPACE.match(string, end)) else end
    return pieces
