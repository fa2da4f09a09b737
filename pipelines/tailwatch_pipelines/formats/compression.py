"""Gzip and zstd, known by their first bytes and unpacked only as far as they are read."""

import gzip
import io
import zlib
from collections.abc import Iterator
from typing import IO

import zstandard

from tailwatch_pipelines.errors import InputError, LimitError
from tailwatch_pipelines.formats.base import Limits

BLOCK_BYTES = 2**20
_GZIP, _ZSTD, _ZSTD_SKIPPABLE = b"\x1f\x8b", b"\x28\xb5\x2f\xfd", b"\x50\x2a\x4d\x18"
# A file compressed on disk and again in transit is ordinary; more layers are not.
_MAX_LAYERS = 2
# Zstd expands at most 32,768-fold, so this much input never unpacks to more than 32 MiB at once.
_ZSTD_STEP_BYTES = 2**10


class _BlockReader(io.RawIOBase):
    def __init__(self, blocks: Iterator[bytes]) -> None:
        self._blocks, self._rest = blocks, memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        self._rest = self._rest or memoryview(next(self._blocks, b""))
        size = min(len(buffer), len(self._rest))
        buffer[:size], self._rest = self._rest[:size], self._rest[size:]
        return size


def is_compressed(head: bytes) -> bool:
    return head.startswith((_GZIP, _ZSTD, _ZSTD_SKIPPABLE))


def unpacked_blocks(stream: IO[bytes], source: str, layers: int = _MAX_LAYERS) -> Iterator[bytes]:
    """The stream's content in blocks, none empty. Raises InputError where the compression is damaged or cut short."""
    first = stream.read(BLOCK_BYTES)
    blocks = _blocks(first, stream)
    if not is_compressed(first):
        yield from blocks
        return
    if not layers:
        raise LimitError(f"{source}: compressed more than {_MAX_LAYERS} times over")
    packed = io.BufferedReader(_BlockReader(blocks))
    inner = _gunzip(packed) if first.startswith(_GZIP) else _unzstd(packed)
    try:
        yield from unpacked_blocks(io.BufferedReader(_BlockReader(inner)), source, layers - 1)
    except (EOFError, gzip.BadGzipFile, zlib.error, zstandard.ZstdError) as error:
        raise InputError(f"{source}: the compressed data is damaged or cut short ({error})") from None


def decompress(data: bytes, source: str, limits: Limits) -> bytes:
    """The content of possibly compressed bytes. Raises LimitError as soon as it passes the size limit."""
    if not is_compressed(data):
        check_size(len(data), source, limits)
        return data
    content = io.BytesIO()
    for block in unpacked_blocks(io.BytesIO(data), source):
        check_size(content.tell() + len(block), source, limits)
        content.write(block)
    return content.getvalue()


def check_size(size: int, source: str, limits: Limits) -> None:
    if size > limits.max_bytes:
        raise LimitError(f"{source}: over the limit of {limits.max_bytes:,} bytes, counted after decompression")


def _blocks(first: bytes, stream: IO[bytes]) -> Iterator[bytes]:
    while first:
        yield first
        first = stream.read(BLOCK_BYTES)


def _gunzip(packed: IO[bytes]) -> Iterator[bytes]:
    with gzip.GzipFile(fileobj=packed) as reader:
        while block := reader.read(BLOCK_BYTES):
            yield block


def _unzstd(packed: IO[bytes]) -> Iterator[bytes]:
    """The library's stream reader takes a cut frame for a whole one, so frames are followed here."""
    decompressor = zstandard.ZstdDecompressor()
    frame, rest = None, b""
    while step := rest or packed.read(_ZSTD_STEP_BYTES):
        frame, rest = frame or decompressor.decompressobj(), b""
        if block := frame.decompress(step):
            yield block
        if frame.eof:
            rest, frame = frame.unused_data, None
    if frame:
        raise EOFError("the last frame does not end")
