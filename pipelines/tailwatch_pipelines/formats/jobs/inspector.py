"""The JSON lines of NCCL's Inspector plugin: one collective of one rank a line."""

import io
import re
from collections.abc import Iterator
from functools import partial
from typing import Any

import msgspec
import polars as pl

from tailwatch_pipelines.formats.base import Context, Decoded, Format, combine
from tailwatch_pipelines.formats.cells import LINE, parse_rows
from tailwatch_pipelines.formats.documents import json_values, line_getter, read_lines
from tailwatch_pipelines.records import COLLECTIVES, INTEGER, REAL, TEXT

_SIGNS = re.compile(rb'"(?:coll_perf|p2p_perf|inspector_output_format_version)"\s*:')
# Inspector gives these sizes per rank.
_PER_RANK_OPS = ("AllGather", "ReduceScatter")
_MAX_BYTES = 2.0**62
_PYTHON_TYPES: dict[pl.DataType, type] = {TEXT: str, INTEGER: int, REAL: float}


def _performance(prefix: str, verbose: bool) -> pl.Struct:
    fields: dict[str, pl.DataType] = {
        prefix: TEXT,
        f"{prefix}_sn": INTEGER,
        f"{prefix}_msg_size_bytes": INTEGER,
        f"{prefix}_exec_time_us": REAL,
        f"{prefix}_algo": TEXT,
        f"{prefix}_proto": TEXT,
    }
    if verbose:
        kernels = pl.List(pl.Struct({"kernel_start_ts": INTEGER}))
        fields["event_trace_ts"] = pl.Struct({f"{prefix}_start_ts": INTEGER, "kernel_events": kernels})
    return pl.Struct(fields)


def _schema(kinds: list[str], verbose: bool) -> dict[str, pl.DataType]:
    return {
        "header": pl.Struct({"id": TEXT, "rank": INTEGER, "n_ranks": INTEGER}),
        "metadata": pl.Struct({"dump_timestamp_us": INTEGER, "hostname": TEXT, "pid": INTEGER}),
        "dump_stats": pl.Struct(dict.fromkeys(("coll_dropped_since_last_dump", "p2p_dropped_since_last_dump"), REAL)),
        **{f"{kind}_perf": _performance(kind, verbose) for kind in kinds},
    }


def _decode(data: bytes, context: Context) -> Decoded:
    # Columns that no line has would still cost time on every line.
    kinds, verbose = ["coll", "p2p"] if b"p2p_perf" in data else ["coll"], b"event_trace_ts" in data
    notes = Decoded()
    lines = read_lines(data, partial(_read_clean, schema=_schema(kinds, verbose)), context, notes)
    is_clean = lines is not None
    if lines is None:
        lines = _read_checked(data, _schema(kinds, verbose), context, notes)
    _count_dropped(lines, notes)
    if lines["header"].has_nulls():
        lines = lines.with_columns(_inherited("header"), _inherited("metadata"))
    parts = [lines.filter(pl.col(f"{kind}_perf").is_not_null()).select(_cells(kind, verbose)) for kind in kinds]
    rows = pl.concat(parts)
    notes.skip("lines without a collective, such as dump_stats and proxy_trace", max(0, lines.height - rows.height))
    if context.device:
        rows = rows.with_columns(pl.col("host").fill_null(context.device))
    raw = line_getter(data) if is_clean else None
    decoded = combine([notes, parse_rows(COLLECTIVES, rows, context, raw)])
    decoded.understood |= {
        "coll_exec_time_us": "duration_us (us)",
        "coll_msg_size_bytes": "bytes (times n_ranks for AllGather and ReduceScatter)",
        "kernel_start_ts" if verbose else "dump_timestamp_us": "time" if verbose else "time (less the duration)",
    }
    if not verbose:
        decoded.warnings.append("times say when lines were written; NCCL_INSPECTOR_DUMP_VERBOSE=1 gives the real ones")
    return decoded


def _read_clean(data: bytes, schema: dict[str, pl.DataType]) -> pl.DataFrame | None:
    try:
        return pl.read_ndjson(data, schema=schema)
    except pl.exceptions.PolarsError:
        return None


def _read_checked(data: bytes, schema: dict[str, pl.DataType], context: Context, notes: Decoded) -> pl.DataFrame:
    """Set aside the lines that are broken, and read the rest as if they had come alone."""
    clean, numbers = io.BytesIO(), []
    for number, value in _objects(data, context, notes):
        try:
            clean.write(msgspec.json.encode(_conformed(value, pl.Struct(schema), "the line") or {}) + b"\n")
            numbers.append(number)
        except ValueError as error:
            notes.reject(context, number, str(error), msgspec.json.encode(value))
    lines = pl.read_ndjson(clean.getvalue(), schema=schema) if numbers else pl.DataFrame(schema=schema)
    return lines.with_columns(pl.Series(LINE, numbers, INTEGER))


def _objects(data: bytes, context: Context, notes: Decoded) -> Iterator[tuple[int, Any]]:
    for number, value in json_values(data, context, notes):
        yield from ((number, item) for item in (value if isinstance(value, list) else [value]))


def _conformed(value: Any, dtype: Any, name: str) -> Any:
    if value is None:
        return None
    if isinstance(dtype, pl.Struct) and isinstance(value, dict):
        return {key.name: _conformed(value.get(key.name), key.dtype, key.name) for key in dtype.fields}
    if isinstance(dtype, pl.List) and isinstance(value, list):
        return [_conformed(item, dtype.inner, name) for item in value]
    if dtype == TEXT and isinstance(value, int):
        return str(value)
    try:
        cell: object = msgspec.convert(value, _PYTHON_TYPES[dtype], strict=False)
        if isinstance(cell, int) and abs(cell) >= 2**63:
            raise ValueError(cell)
    except (KeyError, ValueError):
        raise ValueError(f"{name} cannot be {str(value)[:60]!r}") from None
    return cell


def _inherited(name: str) -> pl.Expr:
    """From version 4.3 a dump's first line carries the header and metadata for the lines after it."""
    marker = pl.when(pl.col("dump_stats").is_not_null()).then(pl.int_range(pl.len())).forward_fill()
    return pl.when(pl.col(name).is_null()).then(pl.col(name).gather(marker)).otherwise(pl.col(name)).alias(name)


def _count_dropped(lines: pl.DataFrame, notes: Decoded) -> None:
    if dropped := sum(lines["dump_stats"].drop_nulls().struct.unnest().sum().row(0)):
        notes.warnings.append(
            f"Inspector dropped {dropped:,.0f} records before it wrote them; "
            "lower NCCL_INSPECTOR_DUMP_THREAD_INTERVAL_MICROSECONDS"
        )


def _cells(kind: str, verbose: bool) -> list[pl.Expr]:
    header, metadata, performance = (pl.col(name).struct for name in ("header", "metadata", f"{kind}_perf"))
    op = performance[kind].fill_null("Unknown") if kind == "coll" else pl.lit("SendRecv")
    duration, size = performance[f"{kind}_exec_time_us"], performance[f"{kind}_msg_size_bytes"]
    factor = pl.when(op.is_in(_PER_RANK_OPS)).then(header["n_ranks"]).otherwise(1)
    start = pl.lit(None, INTEGER)
    if verbose:
        # The call only enqueues the collective, and the CPU may be far ahead of the GPU.
        trace = performance["event_trace_ts"].struct
        kernel_starts = trace["kernel_events"].list.eval(pl.element().struct["kernel_start_ts"].replace(0, None))
        start = pl.coalesce(kernel_starts.list.min(), trace[f"{kind}_start_ts"].replace(0, None))
    written = metadata["dump_timestamp_us"] - duration.cast(INTEGER, strict=False).fill_null(0).clip(0)
    return [
        pl.col(LINE),
        pl.coalesce(start, written).cast(COLLECTIVES.schema["time"]).alias("time"),
        pl.when(start.is_null()).then(True).alias("time_guessed"),
        op.alias("op"),
        duration.alias("duration_us"),
        pl.when(size.cast(REAL) * factor < _MAX_BYTES).then(size * factor).alias("bytes"),
        performance[f"{kind}_sn"].alias("seq"),
        performance[f"{kind}_algo"].alias("algo"),
        performance[f"{kind}_proto"].alias("proto"),
        header["id"].alias("comm"),
        header["rank"].alias("rank"),
        header["n_ranks"].alias("nranks"),
        metadata["hostname"].alias("host"),
        metadata["pid"].alias("pid"),
    ]


def _line_by_line(head: bytes) -> bool:
    """Whether each line can be read alone, which indented objects and lines that inherit their header cannot."""
    lines = head.strip().split(b"\n")
    return (
        b'"header"' in lines[0]
        and lines[0].rstrip().endswith(b"}")
        and all(b'"header"' in line for line in lines[:-1] or lines if b"_perf" in line)
    )


FORMAT = Format(
    "nccl-inspector",
    "NCCL Inspector's JSON lines",
    lambda head: bool(_SIGNS.search(head)),
    _decode,
    line_by_line=_line_by_line,
)
