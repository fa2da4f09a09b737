"""Commands reach a running service through this, since only one process can open the store."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import httpx
from rich.console import Console
from rich.progress import FileSizeColumn, Progress, SpinnerColumn
from tenacity import Retrying, retry_if_result, stop_after_attempt, wait_fixed

from tailwatch_pipelines.errors import InputError

TIMEOUT = httpx.Timeout(300, connect=10)
# How often, and how far apart, a request is repeated while the service pushes back.
RETRIES, RETRY_SECONDS = 60, 2


def token_from_environment(*kinds: str) -> str | None:
    """The full token, or else the first of the lesser `kinds` ("READ", "INGEST") that is set."""
    for name in ("TAILWATCH_TOKEN", *(f"TAILWATCH_{kind}_TOKEN" for kind in kinds)):
        if path := os.environ.get(f"{name}_FILE"):
            return Path(path).read_text(encoding="utf-8-sig").strip()
        if token := os.environ.get(name):
            return token.strip()
    return None


class Client:
    """Any failure is raised as an InputError that says what the service said."""

    def __init__(self, url: str, lesser_token: str = "READ") -> None:
        token = token_from_environment(lesser_token)
        if token and not (token.isascii() and token.isprintable()):
            raise InputError("the token must be printable ASCII")
        try:
            base = httpx.URL(url if "://" in url else f"http://{url}")
        except httpx.InvalidURL as error:
            raise InputError(f"--url: {error}") from None
        self._shown = str(base.copy_with(userinfo=b""))
        self._http = httpx.Client(
            base_url=base, timeout=TIMEOUT, headers={"Authorization": f"Bearer {token}"} if token else {}
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._http.close()

    def get(self, path: str, **params: Any) -> Any:
        return self.json_of(self.request("GET", path, params))

    def post(self, path: str, body: Any = None, **params: Any) -> Any:
        return self.json_of(self.request("POST", path, params, json=body))

    def request(
        self, method: str, path: str, params: dict[str, Any], *, accept: tuple[int, ...] = (), **content: Any
    ) -> httpx.Response:
        """`accept` lists error statuses that the caller handles itself."""
        retrying = Retrying(
            retry=retry_if_result(lambda response: response.status_code == httpx.codes.SERVICE_UNAVAILABLE),
            stop=stop_after_attempt(RETRIES),
            wait=wait_fixed(RETRY_SECONDS),
            retry_error_callback=lambda last: last.outcome and last.outcome.result(),
        )
        with self._explaining():
            response = retrying(self._http.request, method, path, params=_given(params), **content)
        if response.status_code not in accept:
            self._check(response)
        return response

    def download(self, path: str, target: Path, **params: Any) -> httpx.Headers:
        """Save an answer of any size, with progress on a terminal."""
        console = Console(stderr=True)
        progress = Progress(
            SpinnerColumn(), FileSizeColumn(), console=console, transient=True, disable=not console.is_terminal
        )
        with self._explaining(), progress:
            task = progress.add_task("", total=None)
            with self._http.stream("GET", path, params=_given(params), timeout=None) as response:
                self._check(response)
                with target.open("wb") as file:
                    for block in response.iter_bytes():
                        progress.advance(task, file.write(block))
        return response.headers

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except httpx.HTTPError as error:
            raise InputError(f"no answer from {self._shown} ({error}); is `tailwatch serve` running there?") from None

    def _check(self, response: httpx.Response) -> None:
        if not response.is_success:
            response.read()
            try:
                detail = response.json()["detail"]
            except (ValueError, KeyError, TypeError):
                detail = response.text[:200]
            raise InputError(f"{self._shown} answered {response.status_code}: {detail}")

    def json_of(self, response: httpx.Response) -> Any:
        try:
            return response.json()
        except ValueError:
            raise InputError(f"{self._shown} did not answer with JSON; is it Tailwatch, or a login page?") from None


def _given(params: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in params.items() if value is not None}
