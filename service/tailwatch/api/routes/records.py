"""Stored rows."""

from typing import Annotated, Any

from fastapi import APIRouter, HTTPException, Path, Response
from pydantic_core import to_json

from tailwatch.api.dependencies import Page, PagingDep, ServiceDep, SpanDep
from tailwatch.store.paging import page_of_rows
from tailwatch_pipelines.errors import InputError
from tailwatch_pipelines.fabric.joined import JoinedHistory
from tailwatch_pipelines.history import FrameHistory
from tailwatch_pipelines.records import RECORDS, Record

router = APIRouter(tags=["records"])

RecordPath = Annotated[str, Path(json_schema_extra={"enum": list(RECORDS)})]


def record_named(name: str) -> Record:
    for record in RECORDS.values():
        if record.name == name:
            return record
    raise HTTPException(404, f"the records are {', '.join(RECORDS)}")


@router.get("/api/v1/records/{record}", response_model=Page[dict[str, Any]])
def records(
    record: RecordPath,
    service: ServiceDep,
    span: SpanDep,
    paging: PagingDep,
    device: str | None = None,
    port: str | None = None,
    job: str | None = None,
    host: str | None = None,
) -> Response:
    """Rows under the names they were sent with, newest first. A job that no source named comes from placement."""
    chosen = record_named(record)
    filters = {"device": device, "port": port, "job": job, "host": host}
    where = {column: [value] for column, value in filters.items() if value is not None}
    if foreign := where.keys() - chosen.schema.keys():
        raise InputError(f"{record} has no column {foreign.pop()}")
    rows, following = page_of_rows(service.store, chosen.name, span, where, paging.cursor, paging.limit)
    if "job_guessed" in rows.columns and rows["job_guessed"].any():
        placed = FrameHistory({chosen.name: rows, "placements": service.store.read("placements")})
        rows = JoinedHistory(placed, service.settings.identity).read(chosen.name).sort("time", descending=True)
    page = to_json({"items": rows.to_dicts(), "next": following}, inf_nan_mode="null")
    return Response(page, media_type="application/json")
