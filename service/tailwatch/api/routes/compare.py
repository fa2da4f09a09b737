"""A verdict on any two periods, versions or sets of hosts."""

from datetime import timedelta
from typing import Annotated

from fastapi import APIRouter, Query

from tailwatch.api.dependencies import ServiceDep
from tailwatch.monitor.verdicts.evidence import Evidence
from tailwatch.monitor.verdicts.requests import Choice, compare_stored
from tailwatch.spans import span_between
from tailwatch_pipelines.errors import InputError
from tailwatch_pipelines.history import Span
from tailwatch_pipelines.regressions.results import Verdict

router = APIRouter(tags=["regressions"])

Time = Annotated[
    str | None, Query(description="ISO 8601, or epoch s, ms, us or ns. A period stops just before its end.")
]
Names = Annotated[str | None, Query(description="Names or globs, separated by spaces.")]
Versions = Annotated[
    list[str] | None, Query(max_length=8, description="Such as `nccl=2.21.5`. Give several for a combination.")
]


@router.get("/api/v1/compare")
def compare(
    service: ServiceDep,
    before_from: Time = None,
    before_to: Time = None,
    before_hosts: Names = None,
    before_version: Versions = None,
    after_from: Time = None,
    after_to: Time = None,
    after_hosts: Names = None,
    after_version: Versions = None,
    job: Names = None,
) -> Verdict:
    """Each side is whatever meets all of its conditions. Periods may be older than the raw samples."""
    before = _choice("before", before_from, before_to, before_hosts, before_version)
    after = _choice("after", after_from, after_to, after_hosts, after_version)
    return compare_stored(Evidence(service.store, service.history(), service.settings.regressions), before, after, job)


def _choice(side: str, start: str | None, end: str | None, hosts: str | None, versions: list[str] | None) -> Choice:
    try:
        span = span_between(start, end)
    except InputError as error:
        raise InputError(f"{side}: {error}") from None
    # The end is left out, so that one period can end where the other begins.
    period = Span(span.start, span.end - timedelta(microseconds=1)) if end else span
    return Choice(period, hosts or None, tuple(filter(None, versions or ())))
