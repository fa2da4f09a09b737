"""Batches as files in the archive, and back."""

import io
import uuid
from collections.abc import Callable, Sequence
from datetime import datetime
from functools import partial
from typing import BinaryIO

import msgspec
import polars as pl

from tailwatch.archive.bucket import INCOMING, Bucket
from tailwatch.errors import ArchiveError
from tailwatch.store import segments
from tailwatch.store.batch import Batch
from tailwatch.store.rejects import StoredReject, to_store
from tailwatch_pipelines.formats.base import Context, Reject
from tailwatch_pipelines.records import RECORDS, SAMPLE_RECORDS, RecordName, concat_records


class Part(msgspec.Struct, frozen=True, omit_defaults=True):
    """A batch, with the names of files in place of its rows and rejects."""

    records: dict[RecordName, str] = {}
    rejects: str | None = None
    digest: str | None = None
    observed: bool = False

    @property
    def files(self) -> list[str]:
        return [*self.records.values(), *([self.rejects] if self.rejects else [])]


def write_parts(bucket: Bucket, batches: Sequence[Batch]) -> list[Part]:
    """Batches that the store treats alike share their files."""
    alike: dict[tuple[str | None, bool], list[Batch]] = {}
    for batch in batches:
        observed = batch.observed or batch.records.keys() <= set(SAMPLE_RECORDS)
        group = alike.setdefault((batch.digest, observed), [])
        if not (batch.digest and group):
            group.append(batch)
    parts = [_write_part(bucket, group, digest, observed) for (digest, observed), group in alike.items()]
    return [part for part in parts if part.files]


def read_part(bucket: Bucket, part: Part, now: datetime, *, may_be_late: bool) -> Batch:
    """A damaged or lost file becomes a reject, so that it does not hold up all that follows it."""
    batch = Batch(digest=part.digest, observed=part.observed, source="Kafka")
    files: list[tuple[RecordName | None, str | None]] = [*part.records.items(), (None, part.rejects)]
    for record, name in files:
        if name is None:
            continue
        data = bucket.read(name)
        if data is None and may_be_late:
            raise ArchiveError(f"{bucket.url}/{name} is committed, but not there")
        try:
            if record is None:
                batch.rejects += msgspec.json.decode(data or b"", type=list[StoredReject])
            else:
                rows = pl.read_parquet(io.BytesIO(data or b""))
                batch.records[record] = RECORDS[record].conform(rows)
        except (pl.exceptions.PolarsError, pl.exceptions.PanicException, msgspec.DecodeError, OSError):
            reason = f"a worker's file is {'missing' if data is None else 'damaged'}: {name}"
            batch.rejects.append(to_store(Reject(bucket.url, None, reason, data or b""), Context(now), None))
    return batch


def _write_part(bucket: Bucket, batches: Sequence[Batch], digest: str | None, observed: bool) -> Part:
    def written(ending: str, fill: Callable[[BinaryIO], object]) -> str:
        bucket.write(name := f"{INCOMING}/{uuid.uuid4().hex}-{ending}", fill)
        return name

    records = {
        name: written(
            f"{name}.parquet", partial(segments.encode, name, rows) if name in SAMPLE_RECORDS else rows.write_parquet
        )
        for name, rows in concat_records(batch.records for batch in batches).items()
    }
    rejects = [reject for batch in batches for reject in batch.rejects]
    file = written("rejects.json", lambda target: target.write(msgspec.json.encode(rejects))) if rejects else None
    return Part(records, file, digest, observed)
