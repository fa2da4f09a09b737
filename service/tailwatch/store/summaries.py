"""Frames that analyses derive from samples, kept by name and time."""

import re
from collections.abc import Sequence
from datetime import datetime, timedelta

import polars as pl

from tailwatch.clock import Clock
from tailwatch.store.budget import check_rows, rows_allowed
from tailwatch.store.database import Database, Schema, quoted, selection
from tailwatch_pipelines.history import ALWAYS, EARLIEST, Span, Where
from tailwatch_pipelines.records import TIME

WRITTEN = "_written"


class Summaries:
    def __init__(self, database: Database, clock: Clock) -> None:
        self._database = database
        self._clock = clock
        with database.reading() as session:
            self._columns: dict[str, list[str]] = {
                name: [row[0] for row in session.run(f"DESCRIBE {quoted(table_of(name))}")]
                for (name,) in session.run("SELECT name FROM summaries")
            }

    def names(self) -> list[str]:
        return sorted(self._columns)

    def replace(
        self,
        name: str,
        span: Span,
        frame: pl.DataFrame,
        keep: timedelta | None = None,
        *,
        written_after: datetime = EARLIEST,
    ) -> None:
        """Swap the rows in `span` for the frame's. They expire after `keep`, or else with the results.

        Rows written no later than `written_after` stay, since the samples behind them are gone.
        """
        frame = frame.with_columns(pl.lit(self._clock(), TIME).alias(WRITTEN)) if frame.width else frame
        if not set(frame.columns) <= set(self._columns.get(name, ())):
            self._create(name, frame.schema, keep)
        if name not in self._columns:
            return
        absent = [pl.lit(None).alias(column) for column in self._columns[name] if column not in frame.columns]
        with self._database.writing() as session:
            sql = f"DELETE FROM {table_of(name)} WHERE time >= ? AND time < ? AND {WRITTEN} > ?"
            session.run(sql, span.start, span.end, written_after)
            if frame.height:
                session.insert(table_of(name), frame.with_columns(absent).select(self._columns[name]))

    def read(self, name: str, schema: Schema, span: Span = ALWAYS, where: Where | None = None) -> pl.DataFrame:
        """The columns of `schema`, which may be fewer than are stored."""
        empty = pl.DataFrame(schema=dict(schema))
        stored = [column for column in schema if column in self._columns.get(name, ())]
        if not stored:
            return empty
        sql, params = selection(table_of(name), stored, span, where)
        with self._database.reading() as session:
            rows = session.frame(f"{sql} LIMIT {rows_allowed() + 1}", *params)
        check_rows(rows.height)
        return pl.concat([empty, rows.cast({column: schema[column] for column in stored})], how="diagonal")

    def query(self, name: str, sql: str, params: Sequence[object] = ()) -> pl.DataFrame | None:
        """Aggregate inside the database: `sql` calls the table `{summary}`. None until something is stored."""
        if name not in self._columns:
            return None
        with self._database.reading() as session:
            return session.frame(sql.replace("{summary}", table_of(name)), *params)

    def expire(self, default: timedelta) -> None:
        with self._database.writing() as session:
            for name, seconds in session.run("SELECT name, keep_seconds FROM summaries"):
                keep = default if seconds is None else timedelta(seconds=seconds)
                session.run(f"DELETE FROM {table_of(name)} WHERE {WRITTEN} < ?", self._clock() - keep)

    def _create(self, name: str, schema: Schema, keep: timedelta | None) -> None:
        with self._database.write_lock:
            with self._database.writing() as session:
                columns = session.ensure_table(table_of(name), schema)
                if name not in self._columns:
                    session.run("INSERT INTO summaries VALUES (?, ?)", name, keep.total_seconds() if keep else None)
            self._columns[name] = columns


def table_of(name: str) -> str:
    if not re.fullmatch(r"[a-z][a-z0-9_]*", name):
        raise ValueError(f"not a summary's name: {name!r}")
    return f"summary_{name}"
