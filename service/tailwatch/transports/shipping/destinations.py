"""Where pieces go. `send` returns only once the piece is durable there."""

import gzip
from collections.abc import Mapping
from pathlib import Path
from typing import Protocol

from tailwatch.client import Client
from tailwatch_pipelines.errors import InputError

_ANY_STATUS = tuple(range(300, 600))
_PASSING_STATUSES = (408, 429)


class OutageError(Exception):
    """The destination may take the same piece later."""


class RefusedError(Exception):
    """The destination will not take this piece, though it may take others."""


class Destination(Protocol):
    def send(self, data: bytes, path: Path, line_offset: int) -> list[str]:
        """Returns what the destination has to say about bad rows. InputError means that it will take nothing."""

    def close(self) -> None: ...


class ServiceDestination:
    def __init__(self, url: str, names: Mapping[str, str]) -> None:
        self._client, self._names = Client(url, "INGEST"), names

    def send(self, data: bytes, path: Path, line_offset: int) -> list[str]:
        params = {**self._names, "name": printable(path), "line_offset": line_offset}
        try:
            body = gzip.compress(data, 1, mtime=0)
            response = self._client.request("POST", "/api/v1/ingest", params, accept=_ANY_STATUS, content=body)
        except InputError as error:
            raise OutageError(str(error)) from None
        try:
            answer = dict(response.json())
        except (ValueError, TypeError):
            answer = {}
        # With a receipt, even a 400 means that the piece is kept, among the rejects.
        if "accepted" in answer:
            return list(answer.get("errors", []))
        said = f"the service answered {response.status_code}: {answer.get('detail', 'no receipt; is it Tailwatch?')}"
        if response.is_server_error or response.status_code in _PASSING_STATUSES:
            raise OutageError(said)
        raise RefusedError(said) if response.status_code == 413 else InputError(said)

    def close(self) -> None:
        self._client.__exit__()


def printable(path: Path) -> str:
    """A file's name need not be UTF-8."""
    return str(path).encode(errors="replace").decode()
