"""Users' SQL. It runs in a database of its own that is handed rows, and has no way to the store, files or network."""

import re
import threading
from collections.abc import Callable, Generator
from decimal import Decimal
from functools import partial
from typing import Any

import duckdb
import polars as pl
import pyarrow as pa
from pydantic import BaseModel

from tailwatch.store.store import Store
from tailwatch_pipelines.errors import InputError, LimitError
from tailwatch_pipelines.history import ALWAYS, Span
from tailwatch_pipelines.records import RECORDS, SAMPLE_RECORDS

MEMORY_LIMIT = "512MiB"
MAX_RESULT_BYTES = 64 * 2**20
_LOCKED_DOWN = (
    "SET TimeZone = 'UTC'",
    "SET temp_directory = ''",
    "SET enable_external_access = false",
    "SET lock_configuration = true",
)


class Answer(BaseModel):
    columns: list[str]
    rows: list[list[Any]]
    # There were more rows than were asked for.
    truncated: bool


class _Table:
    """Rows that DuckDB can scan any number of times."""

    def __init__(self, empty: pl.DataFrame, frames: Callable[[], Generator[pl.DataFrame]]) -> None:
        self._schema = empty.to_arrow().schema
        self._frames = frames
        self._scans: list[Generator[pl.DataFrame]] = []

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        self._scans.append(frames := self._frames())
        batches = (batch for frame in frames for batch in frame.to_arrow().to_batches())
        return pa.RecordBatchReader.from_batches(self._schema, batches).__arrow_c_stream__(requested_schema)

    def close(self) -> None:
        """A scan that was cut short still holds its snapshot of the store."""
        for scan in self._scans:
            scan.close()


def run_sql(store: Store, sql: str, span: Span, max_rows: int, seconds: float) -> Answer:
    """Run one SELECT over the records' rows in `span`."""
    tables = {
        name: _Table(record.empty(), partial(store.stream, name, span if name in SAMPLE_RECORDS else ALWAYS))
        for name, record in RECORDS.items()
    }
    config: dict[str, str | bool | int | float | list[str]] = {
        "memory_limit": MEMORY_LIMIT,
        "threads": 1,
        "autoinstall_known_extensions": False,
        "autoload_known_extensions": False,
        "python_enable_replacements": False,
    }
    with duckdb.connect(config=config) as sandbox:
        for name, table in tables.items():
            sandbox.register(name, table)
        for statement in _LOCKED_DOWN:
            sandbox.execute(statement)
        timer = threading.Timer(seconds, sandbox.interrupt)
        timer.start()
        try:
            return _select(sandbox, sql, max_rows)
        except (duckdb.Error, pa.ArrowException, OSError, UnicodeError, pl.exceptions.PolarsError) as error:
            if timer.finished.is_set() or isinstance(error, duckdb.InterruptException):
                raise LimitError(f"the query took over {seconds:g} s; narrow it with `from` and `to`") from None
            raise InputError(re.sub(r"\s+", " ", str(error))[:500]) from None
        finally:
            timer.cancel()
            timer.join()
            for table in tables.values():
                table.close()


def _select(sandbox: duckdb.DuckDBPyConnection, sql: str, max_rows: int) -> Answer:
    statements = sandbox.extract_statements(sql)
    if len(statements) != 1 or statements[0].type != duckdb.StatementType.SELECT:
        raise InputError(f"only one SELECT may be run; the tables are {', '.join(RECORDS)}")
    relation = sandbox.sql(sql).limit(max_rows + 1)
    # Whatever JSON has no exact form for goes out as DuckDB would print it.
    plain = re.compile(r"BOOLEAN|U?(TINY|SMALL|BIG|HUGE)INT|U?INTEGER|FLOAT|DOUBLE|DECIMAL\(.*\)|VARCHAR")
    cells = (f"#{n}" if plain.fullmatch(str(kind)) else f"#{n}::VARCHAR" for n, kind in enumerate(relation.types, 1))
    reader = relation.project(", ".join(f"{cell} AS c{n}" for n, cell in enumerate(cells))).to_arrow_reader(256)
    batches, size = [], 0
    for batch in reader:
        batches.append(batch)
        if (size := size + batch.nbytes) > MAX_RESULT_BYTES:
            raise LimitError(f"the result is over {MAX_RESULT_BYTES // 2**20} MB; use `tailwatch export` for bulk")
    rows = [[_number(cell) for cell in row.values()] for batch in batches for row in batch.to_pylist()]
    return Answer(columns=relation.columns, rows=rows[:max_rows], truncated=len(rows) > max_rows)


def _number(cell: object) -> object:
    """A sum of integers comes as a decimal, which JSON would quote."""
    if isinstance(cell, Decimal):
        return int(cell) if cell == cell.to_integral_value() else float(cell)
    return cell
