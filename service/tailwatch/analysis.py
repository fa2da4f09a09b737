"""Every result that a service holds, in one object."""

from datetime import datetime, timedelta

import polars as pl
from pydantic import BaseModel

from tailwatch.jobs import attempts, unseen_steps
from tailwatch.monitor.incidents import COLLECTIVE_ACTIVITY
from tailwatch.service import Service
from tailwatch_pipelines.history import LATEST
from tailwatch_pipelines.incidents.results import Event, Incident
from tailwatch_pipelines.regressions.results import Regression
from tailwatch_pipelines.reports.coverage.members import tallies
from tailwatch_pipelines.seen import Seen

LONG_SILENCE = timedelta(minutes=2)


class Analysis(BaseModel):
    """Each list is newest first, as the API gives it."""

    incidents: list[Incident]
    regressions: list[Regression]
    events: list[Event]
    # The jobs in which a slowdown would have shown, and the ports and hosts on which an event would.
    seen: list[Seen] = []


def analysis_of(service: Service) -> Analysis:
    service.monitor.catch_up(only=("derive", "incidents", "regressions"))
    results = service.store.results
    incidents = results.overlapping("incidents", Incident)[::-1]
    return Analysis(
        incidents=incidents,
        regressions=results.overlapping("regressions", Regression)[::-1],
        events=results.overlapping("events", Event)[::-1],
        seen=[one for one in (_jobs_seen(service, incidents), *_devices_seen(service)) if one.expected],
    )


def _jobs_seen(service: Service, incidents: list[Incident]) -> Seen:
    runs = attempts(service)
    missing = {one.job: why for one in runs if (why := unseen_steps(service, one))}
    missing |= {job: f"falls silent at {last:%H:%M} UTC" for job, last in unaccounted_stops(service, incidents)}
    return Seen.among("jobs", {one.job for one in runs} | missing.keys(), missing)


def _devices_seen(service: Service) -> list[Seen]:
    history = service.history()
    names, fabric = history.names(), history.fabric(service.store.watermark() or LATEST)
    gpus = names.filter(record="gpus").select(host="device")
    return tallies(names.filter(record="ports"), gpus, pl.concat([gpus, history.tenancies().select("host")]), fabric)


def unaccounted_stops(service: Service, incidents: list[Incident]) -> list[tuple[str, datetime]]:
    """Jobs whose collectives end well before the data does, where no GPU activity can tell a hang from an end."""
    store = service.store
    sql = "SELECT job, max(time) AS last FROM {summary} GROUP BY job ORDER BY job"
    lasts, watermark = store.summaries.query(COLLECTIVE_ACTIVITY, sql), store.watermark()
    if lasts is None or watermark is None or store.extent("gpus"):
        return []
    known = {*store.read("placements").drop_nulls("end")["job"], *(j for i in incidents if not i.end for j in i.jobs)}
    return [(job, last) for job, last in lasts.iter_rows() if job not in known and watermark - last > LONG_SILENCE]
