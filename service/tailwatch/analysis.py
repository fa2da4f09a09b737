"""Every result that a service holds, in one object."""

from datetime import datetime, timedelta

from pydantic import BaseModel

from tailwatch.monitor.incidents import COLLECTIVE_ACTIVITY
from tailwatch.service import Service
from tailwatch_pipelines.incidents.results import Event, Incident
from tailwatch_pipelines.regressions.results import Regression

LONG_SILENCE = timedelta(minutes=2)


class Analysis(BaseModel):
    """Each list is newest first, as the API gives it."""

    incidents: list[Incident]
    regressions: list[Regression]
    events: list[Event]


def analysis_of(service: Service) -> Analysis:
    service.monitor.catch_up(only=("derive", "incidents", "regressions"))
    results = service.store.results
    return Analysis(
        incidents=results.overlapping("incidents", Incident)[::-1],
        regressions=results.overlapping("regressions", Regression)[::-1],
        events=results.overlapping("events", Event)[::-1],
    )


def unaccounted_stops(service: Service, incidents: list[Incident]) -> list[tuple[str, datetime]]:
    """Jobs whose collectives end well before the data does, where no GPU activity can tell a hang from an end."""
    store = service.store
    sql = "SELECT job, max(time) AS last FROM {summary} GROUP BY job ORDER BY job"
    lasts, watermark = store.summaries.query(COLLECTIVE_ACTIVITY, sql), store.watermark()
    if lasts is None or watermark is None or store.extent("gpus"):
        return []
    known = {*store.read("placements").drop_nulls("end")["job"], *(j for i in incidents if not i.end for j in i.jobs)}
    return [(job, last) for job, last in lasts.iter_rows() if job not in known and watermark - last > LONG_SILENCE]
