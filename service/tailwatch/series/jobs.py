"""The jobs of a time range, and one job's report and ports."""

from dataclasses import replace
from datetime import datetime

import polars as pl
from pydantic import BaseModel, Field

from tailwatch.jobs import attempts, placed, report_of
from tailwatch.series import findings
from tailwatch.series.grid import Answer, Grid
from tailwatch.series.reuse import shared
from tailwatch.series.rows import Figure
from tailwatch.service import Service
from tailwatch_pipelines.history import Span
from tailwatch_pipelines.reports.job.results import Attempt, JobReport


class JobRow(BaseModel):
    job: str
    attempt: int
    start: datetime
    end: datetime | None
    incidents: int
    from_ms: str = Field(description="With `to_ms`, the time range for a link to it, in epoch milliseconds.")
    to_ms: str


class ReportRow(BaseModel):
    state: str
    network: str = Field(description="Whether the fabric cost it time.")
    lost_gpu_hours: Figure
    summary: str = Field(description="With what to do next, and what could not be seen.")


def listing(service: Service, span: Span, job: str | None) -> Answer:
    """An attempt a row: those with the most incidents first, then the newest."""
    incidents: dict[str, list[datetime]] = {}
    for incident in findings.incidents_in(service, span, job):
        for name in incident.jobs:
            incidents.setdefault(name, []).append(incident.start)
    rows = [
        vars(one)
        | {"incidents": sum(one.start <= start < one.span.end for start in incidents.get(one.job, ()))}
        | _range_of(one, span)
        for one in attempts(service, job)
        if one.span.overlaps(span)
    ]
    return findings.table(sorted(rows, key=lambda row: (row["incidents"], row["start"]), reverse=True))


def report(service: Service, span: Span, job: str | None) -> Answer:
    if (found := _report(service, span, job)) is None:
        return findings.table([])
    unseen = f"Not seen: {'; '.join(gap.message for gap in found.not_seen)}." if found.not_seen else None
    row = {
        "state": found.state,
        "network": found.network,
        # Without its size, a job's loss is not in GPU time.
        "lost_gpu_hours": found.lost_gpu_seconds / 3_600 if found.gpus and found.lost_gpu_seconds is not None else None,
        "summary": " ".join(filter(None, [found.summary, found.next_step, unseen])),
    }
    return findings.table([row])


def timeline(service: Service, span: Span, job: str | None) -> Answer:
    found = _report(service, span, job)
    return findings.table([vars(entry) for entry in found.timeline] if found else [])


def ports_of(service: Service, grid: Grid, job: str | None) -> tuple[Grid, pl.DataFrame | None]:
    """The part of the range in which the job ran, and the `device` and `port` of all that its traffic may cross.
    With no job there is no filter."""
    if job is None:
        return grid, None
    ports = service.history().names().filter(record="ports").select("device", "port").unique()
    if (attempt := _last_attempt(service, grid.span, job)) is None:
        return grid, ports.clear()
    where = placed(service, attempt)

    def is_own(device: str, port: str) -> bool:
        if where.fabric.peer((device, port)) is None:
            return device in where.hosts
        return where.fabric.crosses(where.footprint, (device, port))

    near = ports.filter(pl.col("device").is_in(list(where.near)))
    own = pl.Series([is_own(*port) for port in near.iter_rows()], dtype=pl.Boolean)
    return replace(grid, span=grid.span.within(attempt.span) or grid.span), near.filter(own)


def _last_attempt(service: Service, span: Span, job: str) -> Attempt | None:
    return next((one for one in reversed(attempts(service, job)) if one.span.overlaps(span)), None)


def _report(service: Service, span: Span, job: str | None) -> JobReport | None:
    attempt = _last_attempt(service, span, job) if job else None
    return shared(service, report_of, job, attempt.attempt) if attempt else None


def _range_of(attempt: Attempt, span: Span) -> dict[str, str]:
    """With no margin, which could reach into the next attempt."""
    edges = {"from_ms": attempt.start, "to_ms": attempt.end or span.end}
    return {name: str(int(time.timestamp() * 1_000)) for name, time in edges.items()}
