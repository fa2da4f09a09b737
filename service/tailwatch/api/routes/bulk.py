"""The store's contents in bulk: SQL, exports and backups."""

import shutil
import tarfile
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from fastapi import APIRouter
from fastapi.responses import StreamingResponse
from pydantic import BaseModel, Field

from tailwatch.api.dependencies import MAX_PAGE, ServiceDep, SpanDep
from tailwatch.api.routes.records import RecordPath, record_named
from tailwatch.store.backup import back_up
from tailwatch.store.export import FileFormat, export
from tailwatch.store.sandbox import Answer, run_sql

router = APIRouter(prefix="/api/v1", tags=["records"])

BLOCK_BYTES = 2**20
MEDIA_TYPES = {"csv": "text/csv", "parquet": "application/vnd.apache.parquet"}


class Question(BaseModel):
    sql: str = Field(max_length=100_000, examples=["SELECT device, count(*) FROM ports GROUP BY device"])
    limit: int = Field(default=1000, ge=1, le=MAX_PAGE)


@router.post("/sql")
def sql(question: Question, service: ServiceDep, span: SpanDep) -> Answer:
    """One SELECT over the eight records. It is time-limited, and can reach neither files nor the network."""
    return run_sql(service.store, question.sql, span, question.limit, service.settings.limits.query_seconds)


@router.get("/export/{record}", response_class=StreamingResponse)
def export_record(
    record: RecordPath, service: ServiceDep, span: SpanDep, format: FileFormat = "parquet"
) -> StreamingResponse:
    """A record's rows as one file. The header `X-Rows` says how many."""
    name = record_named(record).name
    path = service.store.scratch_folder() / f"{name}.{format}"
    try:
        rows = export(service.store, name, span, format, path)
        stream = path.open("rb")
    finally:
        # The open file outlives its name, so nothing is left behind however the download ends.
        shutil.rmtree(path.parent)
    headers = {"X-Rows": str(rows), "Content-Disposition": f'attachment; filename="{path.name}"'}
    return StreamingResponse(_blocks(stream), media_type=MEDIA_TYPES[format], headers=headers)


@router.get("/backup", response_class=StreamingResponse)
def backup(service: ServiceDep) -> StreamingResponse:
    """A consistent copy of the whole store, as a tar archive of a folder that `--data` can serve."""
    folder = service.store.scratch_folder()
    try:
        back_up(service.store, folder)
    except BaseException:
        shutil.rmtree(folder)
        raise
    return StreamingResponse(_as_tar(folder), media_type="application/x-tar")


def _blocks(stream: BinaryIO) -> Iterator[bytes]:
    with stream:
        while block := stream.read(BLOCK_BYTES):
            yield block


def _as_tar(folder: Path) -> Iterator[bytes]:
    """Made as it is sent, since the disk may have no room for a second copy of the sealed files."""
    try:
        for path in sorted(filter(Path.is_file, folder.rglob("*"))):
            entry = tarfile.TarInfo(path.relative_to(folder).as_posix())
            entry.size, entry.mtime = path.stat().st_size, int(path.stat().st_mtime)
            yield entry.tobuf()
            yield from _blocks(path.open("rb"))
            yield bytes(-entry.size % tarfile.BLOCKSIZE)
        yield bytes(tarfile.RECORDSIZE)
    finally:
        shutil.rmtree(folder)
