"""Changes: recording one, and listing those recorded or seen in settings."""

from datetime import timedelta
from typing import Annotated

import polars as pl
from anyio import to_thread
from fastapi import APIRouter, Query
from pydantic import BaseModel, ConfigDict, Field, StrictFloat, StrictInt, StringConstraints

from tailwatch.api.dependencies import Page, PagingDep, ServiceDep, SpanDep
from tailwatch.monitor.verdicts.stage import CHANGES
from tailwatch.service import Service
from tailwatch.store.batch import Batch
from tailwatch_pipelines.errors import InputError
from tailwatch_pipelines.formats.times import parse_time
from tailwatch_pipelines.history import Span
from tailwatch_pipelines.records import RECORDS
from tailwatch_pipelines.regressions.changes import find_changes, scope_names
from tailwatch_pipelines.regressions.results import Change

router = APIRouter(tags=["regressions"])

Name = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=256)]
Text = Annotated[str, StringConstraints(strip_whitespace=True, max_length=10_000)]
# Room for every host of a large cluster by name.
Scope = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=500_000)]


class NewChange(BaseModel):
    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)

    time: StrictInt | StrictFloat | Name | None = Field(None, description="ISO 8601 or epoch; now if left out.")
    kind: Name = Field(examples=["firmware"])
    scope: Scope | list[Name] = Field("*", description="`*`, or device, host or job names or globs.")
    from_: Text | None = Field(None, alias="from")
    to: Text | None = None
    note: Text | None = None


@router.get("/api/v1/changes")
def list_changes(
    service: ServiceDep, span: SpanDep, paging: PagingDep, kind: Annotated[str | None, Query()] = None
) -> Page[Change]:
    """Recorded changes as they were sent, and each rollout that was only seen in versions or settings."""
    items, following = service.store.results.page(
        CHANGES,
        Change,
        span,
        cursor=paging.cursor,
        limit=paging.limit,
        keep=lambda change: not kind or change.kind.casefold() == kind.casefold(),
    )
    return Page(items=items, next=following)


@router.post("/api/v1/changes")
async def record_change(new: NewChange, service: ServiceDep) -> Change:
    """Answers once the change is on disk. The same change sent again, with its time, is stored once."""
    scope = new.scope if isinstance(new.scope, str) else " ".join(new.scope)
    if not scope_names(scope):
        raise InputError("`scope` names nothing; use * for the whole fleet")
    try:
        time = service.clock() if new.time is None else parse_time(str(new.time), service.settings.read)
    except InputError as error:
        raise InputError(f"`time`: {error}") from None
    texts = {"from": new.from_ or None, "to": new.to or None, "note": new.note or None}
    row = RECORDS["changes"].conform(pl.DataFrame([{"time": time, "kind": new.kind, "scope": scope, **texts}]))
    batch = Batch({"changes": row}, source="POST /api/v1/changes")
    await service.ingestor.commit(batch)
    if batch.rejects:
        raise InputError(batch.rejects[0].reason)
    return await to_thread.run_sync(_list_at_once, row, service)


def _list_at_once(row: pl.DataFrame, service: Service) -> Change:
    """The monitor will find the same id, and then add what rollout the change belongs to."""
    time = row["time"][0]
    # Read back, because the scope's names are known by their usual spelling.
    stored = service.history().read("changes", Span(time, time + timedelta(microseconds=1)))
    alike = stored.join(row, on=["time", "kind", "from", "to", "note"], how="semi", nulls_equal=True)
    exact = alike.filter(scope=row["scope"][0])
    found = find_changes(exact if exact.height else alike, RECORDS["settings"].empty(), service.settings.regressions)
    results = service.store.results
    listed = [results.get(CHANGES, Change, change.id) for change in found.listed]
    fresh = [change for change, known in zip(found.listed, listed, strict=True) if not known]
    results.put(CHANGES, fresh)
    return next(filter(None, [*fresh, *listed]))
