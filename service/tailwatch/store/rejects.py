"""Input that was set aside, kept whole so that it can be replayed after a fix."""

import hashlib
from collections.abc import Sequence
from dataclasses import astuple, dataclass
from datetime import datetime

import polars as pl

from tailwatch.store.cursors import cursor_after, position_of
from tailwatch.store.database import Database, Session
from tailwatch_pipelines.formats.base import Context, Reject
from tailwatch_pipelines.history import LATEST
from tailwatch_pipelines.records import INTEGER, TEXT, TIME

_COLUMNS = {
    "id": TEXT, "written": TIME, "source": TEXT, "line": INTEGER, "reason": TEXT, "rows": INTEGER,
    "job": TEXT, "device": TEXT, "format": TEXT, "raw": pl.Binary(),
}  # fmt: skip
PREVIEW_BYTES = 500


@dataclass(frozen=True)
class StoredReject:
    id: str
    written: datetime
    source: str
    line: int | None
    reason: str
    rows: int
    job: str | None
    device: str | None
    format: str | None
    raw: bytes


def to_store(reject: Reject, context: Context, format: str | None, rows: int = 1) -> StoredReject:
    """The same bad input gets the same id, so sending it twice sets it aside once."""
    identity = repr((reject.reason, reject.line, context.job, context.device)).encode(errors="replace") + reject.raw
    source, reason = (text.encode(errors="replace").decode() for text in (reject.source, reject.reason))
    return StoredReject(
        hashlib.blake2b(identity, digest_size=12).hexdigest(),
        context.now, source, reject.line, reason, rows, context.job, context.device, format or None, reject.raw,
    )  # fmt: skip


def write_rejects(session: Session, rejects: Sequence[StoredReject], now: datetime) -> None:
    if rejects:
        frame = pl.DataFrame([astuple(reject) for reject in rejects], _COLUMNS, orient="row").unique("id")
        known = session.frame("SELECT id FROM rejects WHERE id IN (SELECT unnest(?))", frame["id"].to_list())
        session.insert("rejects", frame.join(known, on="id", how="anti").with_columns(written=pl.lit(now, TIME)))


class Rejects:
    def __init__(self, database: Database) -> None:
        self._database = database

    def count(self) -> int:
        with self._database.snapshot() as session:
            return int(session.value("SELECT coalesce(sum(rows), 0) FROM rejects"))

    def page(self, cursor: str | None, limit: int) -> tuple[list[StoredReject], str | None]:
        """Newest first, with `raw` cut to a preview."""
        with self._database.snapshot() as session:
            rows = session.run(
                f"""SELECT * REPLACE (raw[:{PREVIEW_BYTES}] AS raw) FROM rejects WHERE (written, id) < (?, ?)
                    ORDER BY written DESC, id DESC LIMIT ?""",
                *(position_of(cursor) if cursor else (LATEST, "")), limit + 1,
            )  # fmt: skip
        found = [StoredReject(*row) for row in rows[:limit]]
        return found, cursor_after(found[-1].written, found[-1].id) if len(rows) > limit else None

    def ids(self) -> list[str]:
        with self._database.snapshot() as session:
            return [id for (id,) in session.run("SELECT id FROM rejects ORDER BY written, line, id")]

    def get(self, id: str) -> StoredReject | None:
        with self._database.snapshot() as session:
            rows = session.run("SELECT * FROM rejects WHERE id = ?", id)
        return StoredReject(*rows[0]) if rows else None

    def delete(self, ids: Sequence[str]) -> None:
        with self._database.writing(alone=True) as session:
            session.run("DELETE FROM rejects WHERE id IN (SELECT unnest(?))", list(ids))
