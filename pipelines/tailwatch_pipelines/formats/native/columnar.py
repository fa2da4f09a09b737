"""The records as Parquet or Arrow. Both can be far larger inside than outside, so they are read batch by batch."""

import io
import re
from collections.abc import Iterator
from typing import IO, Any

import numpy as np
import polars as pl
import zstandard

from tailwatch_pipelines.errors import InputError
from tailwatch_pipelines.formats.base import Context, Decoded, Format, Limits
from tailwatch_pipelines.formats.compression import check_size
from tailwatch_pipelines.formats.native.columns import column_names, decode_frame

_PARQUET, _ARROW_FILE, _ARROW_STREAM = b"PAR1", b"ARROW1", b"\xff\xff\xff\xff"
# How zstd and LZ4 frames begin. In Arrow, the eight bytes before one give its unpacked length.
_COMPRESSED_FRAME = re.compile(rb"\x28\xb5\x2f\xfd|\x04\x22\x4d\x18[\x40-\x7f][\x40\x50\x60\x70]")
_ZSTD_MAGIC, _LZ4_MAGIC = 0xFD2FB528, 0x184D2204
_PLAIN_TYPE = re.compile(
    r"null|bool|u?int\d|float|double|decimal128|(?:large_)?(?:string|binary)|time(?:stamp|64)|date|duration"
)
_BATCH_ROWS = 16_384


def is_columnar(stream: IO[bytes]) -> bool:
    """Look at the start of a seekable stream, and leave it there."""
    start = stream.tell()
    head = stream.read(len(_ARROW_FILE))
    stream.seek(start)
    return head.startswith((_PARQUET, _ARROW_FILE, _ARROW_STREAM))


def batches(stream: IO[bytes], source: str, limits: Limits, size_bytes: int) -> Iterator[bytes]:
    """A Parquet or Arrow file of any length as Arrow streams of about that size."""
    import pyarrow as pa

    def packed(group: list[Any]) -> bytes:
        sink = io.BytesIO()
        with pa.ipc.new_stream(sink, group[0].schema) as writer:
            for batch in group:
                writer.write_batch(batch)
        return sink.getvalue()

    group: list[Any] = []
    group_bytes = 0
    for batch in _record_batches(stream, source, limits):
        batch_bytes = _spelled_out_bytes(batch)
        if group and group_bytes + batch_bytes > size_bytes:
            yield packed(group)
            group, group_bytes = [], 0
        group.append(batch)
        group_bytes += batch_bytes
    if group:
        yield packed(group)


def _record_batches(stream: IO[bytes], source: str, limits: Limits) -> Iterator[Any]:
    """Checked batches of flat columns. Arrow's readers verify damaged input, where polars' own may panic."""
    # Imported here because it takes a tenth of a second, and most input is text.
    import pyarrow as pa

    try:
        for batch in _open(stream, source, limits):
            batch.validate(full=True)
            flat = [at for at, column in enumerate(batch.schema) if _is_plain(column.type)]
            batch = pa.RecordBatch.from_arrays(
                [batch.column(at) for at in flat], [batch.schema.names[at] for at in flat]
            )
            for start in range(0, batch.num_rows, _BATCH_ROWS):
                yield batch.slice(start, _BATCH_ROWS)
    except InputError:
        raise
    except (pa.ArrowException, OSError, ValueError) as error:
        cause = str(error).partition("\n")[0][:200]
        raise InputError(f"{source}: the Parquet or Arrow data is damaged or cut short ({cause})") from None


def _is_plain(dtype: Any) -> bool:
    """Lists, intervals and the like are in no record, and are left out like any unknown column."""
    name = str(getattr(dtype, "value_type", dtype) if hasattr(dtype, "index_type") else dtype)
    return _PLAIN_TYPE.match(name) is not None


def _open(stream: IO[bytes], source: str, limits: Limits) -> Iterator[Any]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    head = stream.read(len(_ARROW_FILE))
    stream.seek(0)
    # Arrow's own threads need the interpreter to touch a Python file, and can then keep the process from exiting.
    in_this_thread = pa.ipc.IpcReadOptions(use_threads=False)
    if head.startswith(_PARQUET):
        file = pq.ParquetFile(stream, pre_buffer=False)
        for group in range(file.num_row_groups):
            check_size(file.metadata.row_group(group).total_byte_size, source, limits)
        # A long text that every row repeats stays one text.
        texts = [column.path for column in file.schema if column.physical_type == "BYTE_ARRAY"]
        yield from pq.ParquetFile(stream, read_dictionary=texts, pre_buffer=False).iter_batches(
            _BATCH_ROWS, use_threads=False
        )
        return
    if head == _ARROW_FILE:
        reader = pa.ipc.open_file(stream, options=in_this_thread)
        yield from (reader.get_batch(at) for at in range(reader.num_record_batches))
    else:
        yield from pa.ipc.open_stream(stream, options=in_this_thread)


def _spelled_out_bytes(batch: Any) -> int:
    """A batch's size once each dictionary's texts are repeated in its rows."""
    import pyarrow as pa
    import pyarrow.compute as pc

    size = int(max(batch.nbytes, batch.num_rows * max(1, batch.num_columns) * 8))
    for column in batch.columns:
        if pa.types.is_dictionary(column.type) and column.dictionary.type in (
            pa.string(),
            pa.large_string(),
            pa.binary(),
        ):
            size += pc.sum(pc.binary_length(column.dictionary).take(column.indices)).as_py() or 0
    return size


def _unpacked_bytes(arrow: bytes) -> int:
    """What Arrow's compressed buffers say they hold: its reader unpacks a batch whole, whatever the size."""
    words = np.frombuffer(arrow, "<u4", len(arrow) // 4)[::2]
    aligned = 8 * ((words == _ZSTD_MAGIC) | (words == _LZ4_MAGIC)).nonzero()[0]
    starts = (start for start in aligned.tolist() if start and _COMPRESSED_FRAME.match(arrow, start))
    claims = ((start, int.from_bytes(arrow[start - 8 : start], "little")) for start in starts)
    return sum(length for start, length in claims if _is_a_frame(arrow[start : start + 18], length))


def _is_a_frame(header: bytes, length: int) -> bool:
    """A counter's bytes may happen to begin like a zstd frame."""
    if header.startswith(b"\x04"):
        return length < 2**40
    try:
        return zstandard.frame_content_size(header) == length or header[4] == 0
    except zstandard.ZstdError:
        return False


def _decode(data: bytes, context: Context) -> Decoded:
    if not data.startswith(_PARQUET):
        check_size(_unpacked_bytes(data), context.source, context.limits)
    frames, size = [], 0
    for batch in _record_batches(io.BytesIO(data), context.source, context.limits):
        size += _spelled_out_bytes(batch)
        check_size(size, context.source, context.limits)
        names = [name or f"column {at}" for at, name in enumerate(column_names(batch.schema.names), 1)]
        if twice := next((name for name in names if names.count(name) > 1), None):
            raise InputError(f"the column {twice[:60]} appears twice")
        try:
            frames.append(pl.DataFrame(batch.rename_columns(names)))
        except (pl.exceptions.PolarsError, pl.exceptions.PanicException) as error:
            raise InputError(f"a column has a type that cannot be read ({str(error)[:200]})") from None
    return decode_frame(pl.concat(frames, rechunk=True) if frames else pl.DataFrame(), context)


PARQUET = Format("parquet", "The records as Parquet", lambda head: head.startswith(_PARQUET), _decode, binary=True)
ARROW = Format(
    "arrow",
    "The records as an Arrow IPC file or stream",
    lambda head: head.startswith((_ARROW_FILE, _ARROW_STREAM)),
    _decode,
    binary=True,
)
