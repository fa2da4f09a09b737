"""Who may do what, decided before a request reaches its route."""

import base64
import binascii
import hmac
import ipaddress
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from tailwatch.config import TOKENS, Settings
from tailwatch_pipelines.errors import InputError

READING_METHODS = ("GET", "HEAD")
# These hold no data.
OPEN_PATHS = ("/", "/healthz", "/readyz", "/docs", "/openapi.json", "/favicon.ico", "/ping")
OPEN_PREFIX = "/static/"
INGEST_PATHS = ("/api/v1/ingest", "/write", "/api/v2/write", "/api/v1/write", "/v1/metrics", "/query")
# Questions that are too long for a URL.
READING_POSTS = ("/api/v1/sql", "/api/v1/compare", "/api/v1/accept")
# Reads that hand out more than telemetry: raw input, and the whole store.
PRIVILEGED_PREFIXES = ("/api/v1/backup", "/api/v1/rejects")


def check_exposure(settings: Settings) -> None:
    if not (_is_loopback(settings.host) or settings.has_tokens or settings.allow_anonymous):
        raise InputError(
            f"{settings.host} can be reached by other machines; set TAILWATCH_TOKEN, "
            "or TAILWATCH_ALLOW_ANONYMOUS=true if something else guards the port"
        )


class AccessControl:
    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self._app = app
        self._settings = settings
        self._tokens = {
            name: token.get_secret_value().encode() for name in TOKENS if (token := getattr(settings, name))
        }
        self._public = urlsplit(settings.url)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._refusal(scope) if scope["type"] == "http" else None
        await (refusal or self._app)(scope, receive, send)

    def _refusal(self, scope: Scope) -> Response | None:
        headers, path = Headers(scope=scope), scope["path"]
        reads = scope["method"] in READING_METHODS
        if not reads and self._is_from_another_site(headers):
            return _refused(403, "another site's page may not write to Tailwatch")
        if reads and (path in OPEN_PATHS or path.startswith(OPEN_PREFIX)):
            return None
        if not self._tokens:
            if self._settings.allow_anonymous or self._is_own_name(headers.get("host", "")):
                return None
            return _refused(403, "this host name is not the service's own; set public_url, or a token")
        offered = _offered_token(headers.get("authorization", ""))
        held = {name for name, token in self._tokens.items() if hmac.compare_digest(token, offered)}
        if not held:
            fault = "this token is not the service's" if offered else "send a token as `Authorization: Bearer ...`"
            return _refused(401, f"{fault}; commands read TAILWATCH_TOKEN")
        if held & {"token", _lesser_token_for(path, reads)}:
            return None
        return _refused(403, "this token may not do that")

    def _is_from_another_site(self, headers: Headers) -> bool:
        if site := headers.get("sec-fetch-site"):
            return site not in ("same-origin", "none")
        origin = headers.get("origin")
        return origin is not None and origin.partition("://")[2] not in (headers.get("host"), self._public.netloc)

    def _is_own_name(self, host_header: str) -> bool:
        """A page can point its own DNS name at loopback, but it cannot own an address or a name without a dot."""
        name = (host_header[1:].partition("]")[0] if host_header[:1] == "[" else host_header.partition(":")[0]).lower()
        return "." not in name or name.endswith(".localhost") or name == self._public.hostname or bool(_address(name))


def _lesser_token_for(path: str, reads: bool) -> str | None:
    if path in INGEST_PATHS:
        return "ingest_token"
    if (reads or path in READING_POSTS) and not path.startswith(PRIVILEGED_PREFIXES):
        return "read_token"
    return None


def _offered_token(authorization: str) -> bytes:
    """InfluxDB 2 senders say `Token`, and InfluxDB 1 senders can only give it as a password."""
    scheme, _, credentials = authorization.partition(" ")
    offered = credentials.strip().encode("latin-1")
    if scheme.lower() == "basic":
        try:
            return base64.b64decode(offered).partition(b":")[2]
        except binascii.Error:
            return b""
    return offered if scheme.lower() in ("bearer", "token") else b""


def _refused(status: int, detail: str) -> Response:
    return JSONResponse({"detail": detail}, status, {"WWW-Authenticate": "Bearer"} if status == 401 else None)


def _address(name: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(name)
    except ValueError:
        return None


def _is_loopback(host: str) -> bool:
    address = _address(host)
    return address.is_loopback if address else host == "localhost"
