"""Incidents, events, verdicts, findings and alerts, each kept as one JSON document."""

from collections.abc import Callable, Iterable, Sequence
from datetime import datetime
from typing import TypeVar

import polars as pl
from pydantic import BaseModel

from tailwatch.clock import Clock
from tailwatch.store.cursors import cursor_after, position_of
from tailwatch.store.database import Database
from tailwatch_pipelines.history import ALWAYS, EARLIEST, LATEST, Span
from tailwatch_pipelines.records import TEXT, TIME

Item = TypeVar("Item", bound=BaseModel)

_COLUMNS = {"kind": TEXT, "id": TEXT, "time": TIME, "until": TIME, "body": TEXT, "written": TIME}
_OVERLAPS = "kind = ? AND time < ? AND until >= ?"
# Once the samples behind one of these have expired, no later analysis can judge it, so none may withdraw it.
_OUTLIVE_THEIR_SAMPLES = ("incidents", "events")


class Results:
    def __init__(self, database: Database, clock: Clock, expired_through: Callable[[], datetime]) -> None:
        self._database = database
        self._clock = clock
        self._expired_through = expired_through

    def put(self, kind: str, items: Iterable[BaseModel]) -> None:
        """Store items by their `id`. One that is already stored just so is left alone."""
        now = self._clock()
        rows = [(kind, vars(item)["id"], *_period(item), item.model_dump_json(), now) for item in items]
        if not rows:
            return
        frame = pl.DataFrame(rows, _COLUMNS, orient="row").unique("id", keep="last")
        with self._database.writing() as session:
            among = "FROM results WHERE kind = ? AND id IN (SELECT unnest(?))"
            stored = session.frame(f"SELECT id, body {among}", kind, frame["id"].to_list())
            revised = frame.join(stored, on=["id", "body"], how="anti")
            if revised.height:
                session.run(f"DELETE {among}", kind, revised["id"].to_list())
                session.insert("results", revised)

    def delete(self, kind: str, ids: Iterable[str]) -> None:
        if doomed := list(ids):
            settled = self._expired_through() if kind in _OUTLIVE_THEIR_SAMPLES else EARLIEST
            with self._database.writing() as session:
                sql = "DELETE FROM results WHERE kind = ? AND id IN (SELECT unnest(?)) AND written > ?"
                session.run(sql, kind, doomed, settled)

    def get(self, kind: str, model: type[Item], id: str) -> Item | None:
        with self._database.reading() as session:
            body = session.value("SELECT body FROM results WHERE kind = ? AND id = ?", kind, id)
        return model.model_validate_json(body) if body else None

    def overlapping(self, kind: str, model: type[Item], span: Span = ALWAYS) -> list[Item]:
        """Oldest first. An item that has not ended overlaps everything after its start."""
        with self._database.reading() as session:
            sql = f"SELECT body FROM results WHERE {_OVERLAPS} ORDER BY time, id"
            return [model.model_validate_json(body) for (body,) in session.run(sql, kind, span.end, span.start)]

    def written_since(self, kind: str, model: type[Item], time: datetime) -> list[Item]:
        """The items stored or revised at or after a wall-clock time."""
        with self._database.reading() as session:
            sql = "SELECT body FROM results WHERE kind = ? AND written >= ? ORDER BY time, id"
            return [model.model_validate_json(body) for (body,) in session.run(sql, kind, time)]

    def page(
        self,
        kind: str,
        model: type[Item],
        span: Span = ALWAYS,
        *,
        cursor: str | None = None,
        limit: int = 100,
        keep: Callable[[Item], bool] = lambda item: True,
    ) -> tuple[list[Item], str | None]:
        """Up to `limit` items that `keep` accepts, newest first, and the cursor of the next page if there is one."""
        position = position_of(cursor) if cursor else (LATEST, "")
        found: list[tuple[Item, tuple[datetime, str]]] = []
        step = max(limit + 1, 200)
        sql = f"""SELECT body, time, id FROM results WHERE {_OVERLAPS} AND (time, id) < (?, ?)
            ORDER BY time DESC, id DESC LIMIT {step}"""
        with self._database.reading() as session:
            while len(found) <= limit:
                rows = session.run(sql, kind, span.end, span.start, *position)
                found += [
                    (item, (time, id)) for body, time, id in rows if keep(item := model.model_validate_json(body))
                ]
                if len(rows) < step:
                    break
                position = rows[-1][1], rows[-1][2]
        return [item for item, _ in found[:limit]], cursor_after(*found[limit - 1][1]) if len(found) > limit else None

    def counts(self) -> dict[str, int]:
        with self._database.reading() as session:
            return dict(session.run("SELECT kind, count(*) FROM results GROUP BY kind"))

    def expire(self, before: datetime) -> None:
        """What has not ended stays."""
        with self._database.writing() as session:
            session.run("DELETE FROM results WHERE written < ? AND until < ?", before, LATEST)


def _period(item: BaseModel) -> Sequence[datetime]:
    fields = vars(item)
    start = fields.get("start") or fields.get("time")
    if start is None:
        return EARLIEST, LATEST
    return start, fields.get("end", start) or LATEST
