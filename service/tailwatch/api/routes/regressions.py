"""Verdicts on changes, and on lasting shifts that nobody announced."""

from typing import Annotated

from fastapi import APIRouter, HTTPException, Query
from fastapi.responses import PlainTextResponse

from tailwatch.api.dependencies import Page, PagingDep, Problem, ServiceDep, SpanDep
from tailwatch.monitor.verdicts.stage import CHANGES
from tailwatch.monitor.verdicts.watches import REGRESSIONS
from tailwatch_pipelines.regressions.layout import markdown
from tailwatch_pipelines.regressions.results import Change, Outcome, Regression

router = APIRouter(tags=["regressions"])

UNANNOUNCED = "unannounced"


@router.get("/api/v1/regressions")
def list_regressions(
    service: ServiceDep,
    span: SpanDep,
    paging: PagingDep,
    kind: Annotated[str | None, Query(description=f"The change's kind, or `{UNANNOUNCED}`.")] = None,
    version: Annotated[str | None, Query(description="The version that the change came from or went to.")] = None,
    job: Annotated[str | None, Query(description="A job that the change reached.")] = None,
    verdict: Outcome | None = None,
) -> Page[Regression]:
    """`from` and `to` apply to the time of the change."""

    def keep(item: Regression) -> bool:
        change = item.change
        versions = [change.to, change.from_, *(change.from_ or "").split(", ")] if change else []
        return (
            (not kind or kind.casefold() == (change.kind.casefold() if change else UNANNOUNCED))
            and (not version or version in versions)
            and (not job or job in item.jobs)
            and verdict in (None, item.verdict)
        )

    items, following = service.store.results.page(
        REGRESSIONS, Regression, span, cursor=paging.cursor, limit=paging.limit, keep=keep
    )
    return Page(items=items, next=following)


@router.get("/api/v1/regressions/{id}", responses={404: {"model": Problem}})
def get_regression(id: str, service: ServiceDep) -> Regression:
    """Takes the id of a verdict, or of any step of its change."""
    results = service.store.results
    change = results.get(CHANGES, Change, id)
    if found := results.get(REGRESSIONS, Regression, (change and change.regression_id) or id):
        return found
    if not change:
        raise HTTPException(404, "no change or verdict has this id; GET /api/v1/changes lists them")
    summary = "The change is recorded, and has not been analysed yet."
    return Regression(
        id=change.id,
        time=change.time,
        change=change,
        verdict="inconclusive",
        replicated=False,
        summary=summary,
        groups=[],
    )


@router.get("/api/v1/regressions/{id}/markdown", response_class=PlainTextResponse, responses={404: {"model": Problem}})
def get_regression_as_markdown(id: str, service: ServiceDep) -> PlainTextResponse:
    """The same verdict, for a ticket or a pull request."""
    return PlainTextResponse(markdown(get_regression(id, service)), media_type="text/markdown")
