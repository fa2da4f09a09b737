"""Taking back links, placements, changes and settings that were wrong."""

from typing import Any, Literal

import polars as pl
from pydantic import BaseModel, ConfigDict, Field

from tailwatch.ingest.batching import as_input
from tailwatch.monitor.verdicts.stage import CHANGES
from tailwatch.service import Service
from tailwatch.spans import span_between
from tailwatch_pipelines.errors import InputError
from tailwatch_pipelines.fabric.joined import NAMED
from tailwatch_pipelines.history import INSTANT, Span
from tailwatch_pipelines.records import RECORDS, TEXT
from tailwatch_pipelines.regressions.changes import find_changes

Withdrawable = Literal["links", "placements", "changes", "settings"]


class Choice(BaseModel):
    """The rows that match all of these. A name that is misspelled would widen the choice, so it is refused."""

    model_config = ConfigDict(extra="forbid", str_min_length=1, str_max_length=1024)

    device: str | None = Field(None, description="A switch or host. A link is chosen by either end.")
    port: str | None = Field(None, description="A port of that device.")
    job: str | None = None
    id: str | None = Field(None, description="A recorded change's id.")
    start: str | None = Field(None, alias="from", description="ISO 8601, or epoch s, ms, us or ns.")
    end: str | None = Field(None, alias="to", description="The same; this instant is included.")


class Withdrawn(BaseModel):
    withdrawn: int
    rows: list[dict[str, Any]] = Field(description="As they were stored. Ingest them to undo the withdrawal.")


def withdraw(service: Service, record: Withdrawable, choice: Choice) -> Withdrawn:
    if not choice.model_dump(exclude_none=True):
        raise InputError("say which rows: by device, port, job, id, from or to")
    if choice.port and not choice.device:
        raise InputError("a port needs its device")
    fits = {
        "device": record != "changes",
        "port": record in ("links", "settings"),
        "job": record == "placements",
        "id": record == "changes",
    }
    if foreign := [name for name, fit in fits.items() if getattr(choice, name) and not fit]:
        raise InputError(f"{record} cannot be chosen by {foreign[0]}")
    rows = service.store.read(record, where={"job": [choice.job]} if choice.job else None)
    if choice.start or choice.end:
        rows = rows.filter(span_between(choice.start, choice.end).holds(RECORDS[record].time_column))
    if choice.device:
        rows = rows.filter(_at_device(service, record, rows, choice))
    if choice.id:
        rows = _of_change(service, rows, choice.id)
    service.store.withdraw({record: rows})
    if choice.id and rows.height:
        service.store.results.delete(CHANGES, [choice.id])
    return Withdrawn(withdrawn=rows.height, rows=as_input(record, rows))


def _at_device(service: Service, record: Withdrawable, rows: pl.DataFrame, choice: Choice) -> pl.Series:
    """Under the name that was sent, or the one that reports show, in any case."""
    given = {"device": choice.device, "port": choice.port}
    wanted = [pl.col(column).str.to_lowercase() == name.lower() for column, name in given.items() if name]
    chosen, history = pl.repeat(False, rows.height, eager=True), service.history()
    for device, port in NAMED[record].items():
        sent = rows.with_columns(device=device, port=port or pl.lit(None, TEXT))[["device", "port"]]
        for names in (sent, history.renamed(sent)):
            chosen |= names.select(pl.all_horizontal(wanted).fill_null(False)).to_series()
    return chosen


def _of_change(service: Service, rows: pl.DataFrame, id: str) -> pl.DataFrame:
    """An id is made from the scope's usual spelling, which the stored row may lack."""
    history, no_settings, limits = service.history(), RECORDS["settings"].empty(), service.settings.regressions
    listed = find_changes(history.read("changes"), no_settings, limits).listed
    if (change := next((change for change in listed if change.id == id), None)) is None:
        return rows.clear()
    same = {"kind": change.kind, "from": change.from_, "to": change.to, "note": change.note}
    rows = rows.filter(
        Span(change.time, change.time + INSTANT).holds(),
        *(pl.col(name).eq_missing(pl.lit(same[name])) for name in same),
    )
    return rows.filter(history.with_named_scopes(rows)["scope"] == change.scope)
