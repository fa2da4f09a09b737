"""Every result that a service holds, in one object."""

from pydantic import BaseModel

from tailwatch.service import Service
from tailwatch_pipelines.incidents.results import Event, Incident
from tailwatch_pipelines.regressions.results import Regression


class Analysis(BaseModel):
    """Each list is newest first, as the API gives it."""

    incidents: list[Incident]
    regressions: list[Regression]
    events: list[Event]


def analysis_of(service: Service) -> Analysis:
    service.monitor.catch_up(only=("rollups", "incidents", "regressions"))
    results = service.store.results
    return Analysis(
        incidents=results.overlapping("incidents", Incident)[::-1],
        regressions=results.overlapping("regressions", Regression)[::-1],
        events=results.overlapping("events", Event)[::-1],
    )
