"""Query parameters, and values of them, that a route does not know. They are named, or refused on request."""

import json
from collections.abc import Collection, Iterator, Mapping, Sequence
from difflib import get_close_matches
from itertools import islice
from typing import Annotated, Any
from urllib.parse import quote

from fastapi import HTTPException, Query, Request
from fastapi.dependencies.models import Dependant
from starlette.datastructures import MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

HEADER, FIELD = "Tailwatch-Warning", "unknown_parameters"
MOST_NAMED, LONGEST_NAME = 10, 60
# What other programs send as a matter of course, by the start of the path: Grafana's range, and InfluxDB's settings.
CUSTOMARY = {
    ("/api/v1/series/",): {"from", "to"},
    ("/write", "/query", "/ping", "/api/v2/"): {"db", "rp", "u", "p", "q", "consistency", "org", "orgID", "bucket"},
}


def one_of(values: Sequence[str]) -> Any:
    """A filter by one of these. Another value matches nothing, which would pass for good news if it were not named."""
    return Query(examples=list(values))


async def check_parameters(request: Request, strict: Annotated[bool, Query(include_in_schema=False)] = False) -> None:
    if not request.query_params:
        return
    route = request.scope["route"]
    customary = (name for paths, names in CUSTOMARY.items() if route.path.startswith(paths) for name in names)
    taken = dict.fromkeys(["strict", *customary]) | dict(_taken(route.dependant))
    unknown = list(islice(_unknown(request.query_params, taken), MOST_NAMED))
    if unknown and strict:
        raise HTTPException(422, _sentence(unknown))
    request.scope[FIELD] = unknown


def _unknown(given: Mapping[str, str], taken: Mapping[str, list[str] | None]) -> Iterator[dict[str, str | None]]:
    for name, value in given.items():
        if name not in taken:
            yield {"name": name[:LONGEST_NAME], "nearest": _nearest(name[:LONGEST_NAME], taken)}
        elif value and (values := taken[name]) and value.casefold() not in values:
            yield {"name": name, "value": value[:LONGEST_NAME], "nearest": _nearest(value[:LONGEST_NAME], values)}


def _taken(dependant: Dependant) -> Iterator[tuple[str, list[str] | None]]:
    """Each parameter, with the values of `one_of`."""
    yield from ((parameter.alias, parameter.field_info.examples) for parameter in dependant.query_params)
    for inner in dependant.dependencies:
        yield from _taken(inner)


def _nearest(name: str, taken: Collection[str]) -> str | None:
    """One that was cut short, as `form` of `format`, is nearer than one that merely shares its letters, as `from`."""
    begun = [whole for whole in taken if name and whole.startswith(name.lower())]
    return next(iter(sorted(begun, key=len) or get_close_matches(name.lower(), taken, 1)), None)


def _sentence(unknown: list[dict[str, str | None]]) -> str:
    """Names are percent-encoded, so that any of them is safe in a header."""
    return "; ".join(
        f"unknown {one['name'] if 'value' in one else 'parameter'} '{quote(one.get('value', one['name']) or '')}'"
        + f" (did you mean {one['nearest']}?)" * bool(one["nearest"])
        for one in unknown
    )


class UnknownParameters:
    """Names them in a header and, where the answer is a JSON object, in a field of it."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        start: Message = {}

        async def naming(message: Message) -> None:
            nonlocal start
            if message["type"] == "http.response.start" and scope.get(FIELD):
                start = message
                return
            if start:
                headers, body = MutableHeaders(scope=start), message.get("body", b"")
                headers[HEADER] = _sentence(scope[FIELD])
                is_ours = scope["path"].startswith("/api/v1/") and "content-disposition" not in headers
                is_object = headers.get("content-type") == "application/json" and body.startswith(b'{"')
                if is_ours and is_object and not message.get("more_body"):
                    message["body"] = f'{{"{FIELD}":{json.dumps(scope[FIELD])},'.encode() + body[1:]
                    headers["content-length"] = str(len(message["body"]))
                await send(start)
                start = {}
            await send(message)

        await self._app(scope, receive, naming if scope.get("query_string") else send)
