"""What routes share: the service, a time range and paging."""

from dataclasses import dataclass
from typing import Annotated, Generic, TypeVar

from fastapi import Depends, Query, Request
from pydantic import BaseModel

from tailwatch.service import Service
from tailwatch.spans import span_between
from tailwatch_pipelines.history import Span

Item = TypeVar("Item")

MAX_PAGE = 10_000


class Page(BaseModel, Generic[Item]):
    """Newest first. Pass `next` as `cursor` to get the following page."""

    items: list[Item]
    next: str | None


class Problem(BaseModel):
    detail: str


@dataclass
class Paging:
    cursor: Annotated[str | None, Query(description="The `next` of the page before.")] = None
    limit: Annotated[int, Query(ge=1, le=MAX_PAGE)] = 100


async def _service(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


async def _span(
    start: Annotated[str | None, Query(alias="from", description="ISO 8601, or epoch s, ms, us or ns.")] = None,
    end: Annotated[str | None, Query(alias="to", description="The same; this instant is included.")] = None,
) -> Span:
    return span_between(start, end)


ServiceDep = Annotated[Service, Depends(_service)]
SpanDep = Annotated[Span, Depends(_span)]
PagingDep = Annotated[Paging, Depends()]
