"""Reading a `time,value` table, and its shifts."""

from collections.abc import Sequence
from datetime import datetime

import polars as pl
from pydantic import BaseModel

from tailwatch_pipelines.errors import InputError
from tailwatch_pipelines.formats.base import Context
from tailwatch_pipelines.formats.cells import LINE
from tailwatch_pipelines.formats.compression import decompress
from tailwatch_pipelines.formats.native.delimited import read_table
from tailwatch_pipelines.formats.numbers import parse_numbers
from tailwatch_pipelines.formats.text import plain_text
from tailwatch_pipelines.formats.times import parse_time, parse_times
from tailwatch_pipelines.records import REAL
from tailwatch_pipelines.regressions.changepoints import MIN_EFFECT, find_steps

# The fit takes about ten seconds for this many.
MAX_ROWS = 1_000_000


class ChangePoint(BaseModel):
    # The first row after the shift, from 0, counting rows without a value.
    index: int
    time: datetime
    before: float
    after: float


def read_series(data: bytes, context: Context) -> pl.DataFrame:
    """The columns `time` and `value`, in the file's order. Raises InputError at the first line that is not a row."""
    text = plain_text(decompress(data, context.source, context.limits), context.read.encoding)
    if text.count(b"\n") > MAX_ROWS + 1:
        raise InputError(f"{context.source}: more than the limit of {MAX_ROWS:,} rows; thin the series or cut it up")
    try:
        table = read_table(text, context, _is_header)
    except InputError as error:
        raise InputError(f"{error}; the table needs the columns `time` and `value`") from None
    if table.notes.rejects:
        raise InputError(str(table.notes.rejects[0]))
    cells = table.frame
    name = "value" if "value" in cells.columns else next(c for c in cells.columns if c not in ("time", LINE))
    try:
        numbers, unreadable = parse_numbers(cells, {name: REAL}, context.read.decimal)
        times = parse_times(cells["time"], context.read)
    except InputError as error:
        raise InputError(f"{context.source}: {error}") from None
    if unreadable.width:
        line, cell = cells.filter(unreadable[name]).select(LINE, name).row(0)
        raise InputError(f"{context.source}, line {line}: the value {cell[:60]!r} is not a number")
    for line, cell in cells.filter(times.is_null()).select(LINE, "time").head(1).iter_rows():
        try:
            parse_time(cell or "", context.read)
        except InputError as error:
            raise InputError(f"{context.source}, line {line}: {error}") from None
    return pl.DataFrame({"time": times, "value": numbers[name]})


def _is_header(names: Sequence[str]) -> bool:
    return "time" in names and ("value" in names or len(names) == 2)


def change_points(series: pl.DataFrame, min_effect: float = MIN_EFFECT) -> list[ChangePoint]:
    """The series is searched in order of time, whatever the order of its rows."""
    ordered = series.with_row_index().sort("time", maintain_order=True)
    return [
        ChangePoint(index=ordered["index"][s.index], time=ordered["time"][s.index], before=s.before, after=s.after)
        for s in find_steps(ordered["value"].to_numpy(), min_effect)
    ]
