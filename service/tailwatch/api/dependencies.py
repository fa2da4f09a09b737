"""What routes share: the service, a time range and paging."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, Generic, TypeVar

from fastapi import Depends, HTTPException, Query, Request
from pydantic import BaseModel

from tailwatch.service import Service
from tailwatch.spans import span_between
from tailwatch.store.results import Item as Result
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

    def of(
        self, service: Service, kind: str, model: type[Result], span: Span, keep: Callable[[Result], bool]
    ) -> Page[Result]:
        items, cursor = service.store.results.page(kind, model, span, cursor=self.cursor, limit=self.limit, keep=keep)
        return Page(items=items, next=cursor)


NOT_FOUND: dict[int | str, dict[str, Any]] = {404: {"model": Problem}}


def or_404(item: Item | None, detail: str) -> Item:
    if item is None:
        raise HTTPException(404, detail)
    return item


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
