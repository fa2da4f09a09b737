"""Requests to a Prometheus-compatible API: credentials, retries, and what each refusal means."""

import asyncio
import re
import ssl
from collections.abc import Mapping
from pathlib import Path
from typing import Self, TypeVar

import httpx
import msgspec
from pydantic import SecretStr
from tenacity import AsyncRetrying, retry_if_exception_type, stop_after_attempt, wait_random_exponential

from tailwatch.options import PrometheusOptions
from tailwatch.transports.tls import client_context
from tailwatch_pipelines.errors import InputError
from tailwatch_pipelines.formats.counters.prometheus_api import Completeness

# Thanos would otherwise give downsampled data, and it and VictoriaMetrics would leave out a store that is down.
_WHOLE_AND_RAW = {"partial_response": "false", "max_source_resolution": "0", "deny_partial_response": "1"}
_TOO_LARGE = re.compile(
    r"too many samples|query timed out|deadline exceeded|limit .* violated|err-mimir-max-|exceed\w* .*limit"
    r"|limit .*exceeded|-search\.max(?!Concurrent)",
    re.IGNORECASE,
)
_PASSING = (408, 429, 500, 502, 503, 504)
_CREDENTIALS = "check prometheus.token, or prometheus.username and password, and prometheus.tenant"
_PATH = "give the address that comes before /api/v1, with any sub-path"

_Said = TypeVar("_Said", bound=Completeness)


class RefusedError(InputError):
    """The server will not answer this request, however often it is asked."""


class TooLargeError(RefusedError):
    """A shorter span may be answered."""


class UnavailableError(InputError):
    """The server cannot be used now, for any request."""


class _PassingError(UnavailableError):
    """Worth another try."""


class Names(Completeness):
    data: list[str] | None = None


class Api:
    """No message holds the URL's user, password or query, a token, or the text of a refused login."""

    def __init__(self, options: PrometheusOptions, max_bytes: int) -> None:
        if options.url is None:
            raise InputError("name a Prometheus with --prometheus URL or prometheus.url")
        url = httpx.URL(options.url.get_secret_value())
        self.address = str(url.copy_with(userinfo=b"", query=None, fragment=None)).rstrip("/")
        self._options, self._url, self._max_bytes = options, url, max_bytes
        self._turns = asyncio.Semaphore(options.concurrency)
        tenant = dict.fromkeys(("X-Scope-OrgID", "THANOS-TENANT"), options.tenant) if options.tenant else {}
        self._http = httpx.AsyncClient(
            headers={"User-Agent": "tailwatch", **tenant},
            verify=tls_context(options),
            timeout=httpx.Timeout(options.timeout_seconds, connect=min(10, options.timeout_seconds)),
        )

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        await self._http.aclose()

    async def query(self, query: str, time_ms: int) -> tuple[bytes, str]:
        """The answer as it was sent, and why it is incomplete, if it is."""
        body = await self._request("POST", "query", {"query": query, "time": f"{time_ms / 1000:.3f}"})
        return body, self._parsed(body, Completeness).lack

    async def names(self, path: str, params: Mapping[str, str]) -> Names:
        return self._parsed(await self._request("GET", path, params), Names)

    def _parsed(self, body: bytes, kind: type[_Said]) -> _Said:
        try:
            return msgspec.json.decode(body, type=kind)
        except msgspec.DecodeError:
            raise UnavailableError(f"{self.address} did not answer as Prometheus does; {_PATH}") from None

    async def _request(self, method: str, path: str, params: Mapping[str, str]) -> bytes:
        retrying = AsyncRetrying(
            retry=retry_if_exception_type(_PassingError),
            stop=stop_after_attempt(1 + self._options.retries),
            wait=wait_random_exponential(1, 30, min=0.5),
            reraise=True,
        )
        # The turn is kept while waiting, so that a server in trouble gets fewer requests and not more.
        async with self._turns:
            return await retrying(self._attempt, method, path, {**_WHOLE_AND_RAW, **params})

    async def _attempt(self, method: str, path: str, params: dict[str, str]) -> bytes:
        in_url = [*self._url.params.multi_items(), *(params.items() if method == "GET" else ())]
        headers, auth = self._credentials()
        body = bytearray()
        try:
            async with self._http.stream(
                method, f"{self.address}/api/v1/{path}", params=tuple(in_url),
                data=params if method == "POST" else None, headers=headers, auth=auth,
            ) as response:  # fmt: skip
                async for chunk in response.aiter_bytes():
                    body += chunk
                    if len(body) > self._max_bytes:
                        raise TooLargeError(f"the answer is over {self._max_bytes:,} bytes (limits.body_mb)")
        except httpx.LocalProtocolError:
            # Its text would quote the header.
            raise UnavailableError("prometheus.token holds characters that a header cannot") from None
        except httpx.HTTPError as error:
            if "CERTIFICATE_VERIFY_FAILED" in str(error):
                raise UnavailableError(f"{self.address} is not trusted ({error}); set prometheus.tls_ca") from None
            raise _PassingError(f"no answer from {self.address} ({str(error) or type(error).__name__})") from None
        if response.status_code != httpx.codes.OK:
            raise self._refusal(response, bytes(body))
        return bytes(body)

    def _credentials(self) -> tuple[dict[bytes, bytes], tuple[str, str] | None]:
        options = self._options
        if token := _secret(options.token, options.token_file):
            return {b"Authorization": b"Bearer " + token.encode()}, None
        if username := options.username or self._url.username:
            return {}, (username, _secret(options.password, options.password_file) or self._url.password)
        return {}, None

    def _refusal(self, response: httpx.Response, body: bytes) -> InputError:
        status = response.status_code
        answered = f"{self.address} answered {status} {response.reason_phrase}"
        if status in (401, 403):
            return UnavailableError(f"{answered}; {_CREDENTIALS}")
        if status in (404, 405) or status < 400:
            return UnavailableError(f"{answered}; {_PATH}")
        try:
            reason = msgspec.json.decode(body, type=Completeness).error
        except msgspec.DecodeError:
            # A proxy's page, which may quote the request.
            reason = ""
        # VictoriaMetrics quotes the query, at length, before the cause.
        cause = reason.rpartition('": ')[2][:300]
        message = f"{answered}: {cause}" if cause else answered
        if status == 413 or (status != 429 and _TOO_LARGE.search(reason)):
            return TooLargeError(message)
        return _PassingError(message) if status in _PASSING else RefusedError(message)


def tls_context(options: PrometheusOptions) -> ssl.SSLContext:
    return client_context("prometheus", options.tls_ca, options.tls_cert, options.tls_key)


def _secret(value: SecretStr | None, file: Path | None) -> str:
    """A file is read for each request, so that it can be rotated."""
    try:
        return file.read_text("utf-8-sig", "replace").strip() if file else value.get_secret_value() if value else ""
    except OSError as error:
        raise UnavailableError(f"{file}: {error.strerror}") from None
