"""One query for rows from a rollup and for rows made from raw samples."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import polars as pl

from tailwatch.series.grid import Grid, Source
from tailwatch.store.database import quoted
from tailwatch.store.store import Store
from tailwatch.store.summaries import table_of

Filters = Mapping[str, str | int | None]


@dataclass(frozen=True)
class Relation:
    """Rows in a rollup's columns: a stored rollup's, by its name, or a frame's."""

    store: Store
    rows: str | pl.DataFrame
    grid: Grid
    filters: Filters = field(default_factory=dict)

    @classmethod
    def of_rollup(
        cls, store: Store, name: str, schema: Mapping[str, pl.DataType], grid: Grid, filters: Filters
    ) -> "Relation":
        rows = name if name in store.summaries.names() else pl.DataFrame(schema=dict(schema))
        return cls(store, rows, grid, filters)

    @property
    def source(self) -> Source:
        return "rollups" if isinstance(self.rows, str) else "raw"

    def query(self, sql: str, *params: object, **frames: pl.DataFrame) -> pl.DataFrame:
        """`sql` calls the rows in range `samples`, and the frames by their names. It runs inside the database."""
        filters = given(self.filters)
        if isinstance(self.rows, pl.DataFrame):
            frames["raw_rows"] = self.rows
        table = table_of(self.rows) if isinstance(self.rows, str) else "raw_rows"
        conditions = "".join(f" AND {quoted(column)} = ?" for column in filters)
        samples = f"samples AS NOT MATERIALIZED (FROM {table} WHERE time >= ? AND time < ?{conditions})"
        span = self.grid.whole
        with self.store.database.reading() as session:
            for name, frame in frames.items():
                session.cursor.register(name, frame.to_arrow())
            return session.frame(f"WITH {samples} {sql}", span.start, span.end, *filters.values(), *params)


def given(filters: Filters) -> dict[str, str | int]:
    return {column: value for column, value in filters.items() if value is not None}


def where(filters: Filters) -> dict[str, Any]:
    """The filters as a history takes them."""
    return {column: [value] for column, value in given(filters).items()}
