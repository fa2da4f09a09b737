"""From what a decoder made of some bytes to what the store commits."""

import hashlib
import operator
from collections.abc import Sequence
from datetime import datetime
from fnmatch import fnmatchcase
from typing import Any

import polars as pl
from pydantic import BaseModel, Field

from tailwatch.store.batch import Batch
from tailwatch.store.rejects import to_store
from tailwatch_pipelines.formats import cabling, jobs, native, registry
from tailwatch_pipelines.formats.base import Context, Decoded, Reject
from tailwatch_pipelines.records import TIME, RecordName
from tailwatch_pipelines.wording import counted, listed

MAX_ERRORS_SHOWN = 20
# What these formats say is said once and on purpose; everything else is an exporter repeating itself.
_DOCUMENT_FORMATS = {format.name for family in (native, jobs, cabling) for format in family.FORMATS}


class Receipt(BaseModel):
    """Rows that are on disk, whether from now or from before, and rows that were set aside."""

    accepted: int = 0
    rejected: int = 0
    errors: list[str] = []
    warnings: list[str] = []
    format: str | None = None
    withdrawn: list[dict[str, Any]] = Field(
        [], description="The stored rows that it replaced. Ingest them to put them back.", exclude_if=operator.not_
    )

    def __add__(self, other: "Receipt") -> "Receipt":
        return Receipt(
            accepted=self.accepted + other.accepted,
            rejected=self.rejected + other.rejected,
            errors=(self.errors + other.errors)[:MAX_ERRORS_SHOWN],
            warnings=list(dict.fromkeys(self.warnings + other.warnings))[:MAX_ERRORS_SHOWN],
            format=self.format or other.format,
            withdrawn=self.withdrawn + other.withdrawn,
        )


def batch_of(decoded: Decoded, data: bytes, context: Context, *, known_by_content: bool = True) -> Batch:
    """`known_by_content` is for files and requests. A scrape that reads the same as the last is a new sample."""
    rejects = [to_store(reject, context, decoded.format) for reject in decoded.rejects]
    if decoded.unlisted_rejects:
        rest = Reject(
            context.source,
            None,
            f"{decoded.unlisted_rejects} more bad rows; the whole input is kept",
            _safe(data, context),
        )
        rejects.append(to_store(rest, context, decoded.format, decoded.unlisted_rejects))
    digest = None
    if decoded.stamped and known_by_content:
        digest = hashlib.blake2b(repr((context.job, context.device)).encode() + data, digest_size=16).hexdigest()
    observed = decoded.format not in _DOCUMENT_FORMATS
    return Batch(dict(decoded.records), rejects, digest=digest, observed=observed, source=context.source)


def unreadable(error: Exception, data: bytes, context: Context, format: str | None = None) -> Decoded:
    """Input of which nothing could be read, as one reject."""
    reason = str(error).removeprefix(f"{context.source}: ").removeprefix(f"{context.source}, ")
    return Decoded(format=format or "", rejects=[Reject(context.source, None, reason, _safe(data, context))])


def stamp_on_arrival(batch: Batch, context: Context, devices: Sequence[str]) -> None:
    ports = batch.records.get("ports")
    if ports is None or not devices:
        return
    chosen = [name for name in ports["device"].unique() if any(fnmatchcase(name, glob) for glob in devices)]
    arrival = pl.when(pl.col("device").is_in(chosen)).then(pl.lit(context.now, TIME)).otherwise("time")
    batch.records["ports"] = ports.with_columns(time=arrival)


def receipt_of(batch: Batch, decoded: Decoded) -> Receipt:
    """Call it after the commit, which may have refused rows."""
    shown = batch.rejects[:MAX_ERRORS_SHOWN]
    return Receipt(
        accepted=sum(rows.height for rows in batch.records.values()),
        rejected=sum(reject.rows for reject in batch.rejects),
        errors=[str(Reject(reject.source, reject.line, reject.reason)) for reject in shown],
        warnings=[*map(_replacement, batch.replaced.items()), *decoded.warnings][:MAX_ERRORS_SHOWN],
        format=decoded.format or None,
        withdrawn=[row for record, rows in batch.replaced.items() for row in as_input(record, rows)],
    )


def as_input(record: RecordName, rows: pl.DataFrame) -> list[dict[str, Any]]:
    """Rows as JSON Lines would give them."""
    stated = ({name: cell for name, cell in row.items() if cell is not None} for row in rows.iter_rows(named=True))
    return [{"record": record, **row} for row in stated]


def warn_of_guessed_times(decoded: Decoded, written: datetime | None) -> Decoded:
    """For input whose time nobody gave."""
    if decoded.stamped and "ports" in decoded.records:
        guess = "the time their file was last changed" if written else "their time of arrival"
        decoded.warn(f"counters without times are given {guess}, and their rates rest on it; --time or ?time= sets it")
    return decoded


def _replacement(replaced: tuple[RecordName, pl.DataFrame]) -> str:
    record, rows = replaced
    shown = "{a_device} {a_port} to {b_device} {b_port}" if record == "links" else "{job} on {host}"
    names = listed(shown.format(**row) for row in rows.iter_rows(named=True))
    return f"it replaces {counted(rows.height, record.removesuffix('s'))} stored before: {names}"


def _safe(data: bytes, context: Context) -> bytes:
    return registry.without_secrets(data, context.limits)
