"""Calls to Grafana, with its many ways to fail turned into a cause and a fix."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any
from urllib.parse import urljoin

from grafana_client import GrafanaApi
from grafana_client.client import GrafanaException, GrafanaTimeoutError
from niquests import exceptions as network
from pydantic import SecretStr

from tailwatch_dashboards.options import GrafanaOptions
from tailwatch_dashboards.provisioning.base import ProvisionError, UnreachableError, parse_address

SUB_PATH_HINT = "If Grafana is served under a sub-path, add it to the address, as in https://host/grafana."
PROXY_HINT = "If a login proxy stands before Grafana, use an address that bypasses it, or let /api/ through."
LONGEST_QUOTE = 300


class RefusedError(ProvisionError):
    """Grafana itself answered, with an error."""

    def __init__(self, message: str, status: int, reason: str) -> None:
        super().__init__(message)
        self.status, self.reason = status, reason


class Connection:
    def __init__(self, options: GrafanaOptions, other_secrets: Iterable[str | None] = ()) -> None:
        if not options.url:
            raise ProvisionError("no Grafana is configured: set `url` under [grafana], or TAILWATCH_GRAFANA__URL")
        address = parse_address(options.url, "Grafana's")
        self.url = address.url
        token = _secret(options.token, options.token_file).strip()
        if token and not (token.isascii() and token.isprintable()):
            raise ProvisionError("Grafana's token holds a line break or a character that no token has: copy it again")
        login = (options.user, _secret(options.password, options.password_file)) if options.user else address.login
        self._signed_in = bool(token or login)
        self._secrets = [secret for secret in (token, login[1] if login else None, *other_secrets) if secret]
        self.api = GrafanaApi.from_url(f"{self.url}/", credential=token or login, timeout=options.timeout_seconds)
        # The client drops an IPv6 address's brackets.
        self.api.client.url = f"{self.url}/api"
        # A followed redirect turns a write into a read that seems to succeed.
        self.api.client.s.max_redirects = 0
        if options.ca_file:
            self.api.client.verify = str(options.ca_file)

    def close(self) -> None:
        self.api.client.s.close()

    def call(self, doing: str, request: Callable[..., Any], *arguments: Any) -> Any:
        """Grafana's JSON answer. Errors are not chained, since the client's own may quote a secret."""
        try:
            answer = request(*arguments)
        except GrafanaTimeoutError:
            raise UnreachableError(f"Grafana at {self.url} did not answer in time, when asked to {doing}") from None
        except GrafanaException as error:
            raise self._refusal(doing, error) from None
        except network.TooManyRedirects as error:
            location = error.response.headers.get("location", "") if error.response is not None else ""
            target = self._quote(urljoin(f"{self.url}/", str(location)).partition("?")[0])
            raise ProvisionError(f"{self.url} redirects to {target}. {SUB_PATH_HINT} {PROXY_HINT}") from None
        except network.SSLError:
            raise ProvisionError(
                f"no trusted TLS connection to {self.url}. Check that it serves https, and for a private "
                "certificate set `ca_file` under [grafana]."
            ) from None
        except network.JSONDecodeError:
            answer = None
        except network.RequestException:
            raise UnreachableError(f"cannot reach Grafana at {self.url}: check the address, and that it runs") from None
        if not isinstance(answer, dict | list):
            raise self._not_grafana()
        return answer

    def find(self, doing: str, request: Callable[..., Any], *arguments: Any, absent: Iterable[int] = (404,)) -> Any:
        """Like `call`, but None where Grafana says that there is no such thing."""
        try:
            answer = self.call(doing, request, *arguments)
        except RefusedError as error:
            if error.status in absent:
                return None
            raise
        if isinstance(answer, dict) and not answer.keys() & {"uid", "dashboard"}:
            raise self._not_grafana()
        return answer

    def _not_grafana(self) -> ProvisionError:
        return ProvisionError(f"what answers at {self.url} is not Grafana's API. {PROXY_HINT} {SUB_PATH_HINT}")

    def _refusal(self, doing: str, error: Any) -> ProvisionError:
        status = error.status_code
        from_grafana = isinstance(error.response, dict) and "message" in error.response
        reason = self._quote(str(error.response["message"])) if from_grafana else ""
        if status in (0, 429, 502, 503, 504):
            return UnreachableError(f"Grafana at {self.url} is not ready (status {status})")
        if not from_grafana:
            hint = {401: PROXY_HINT, 403: PROXY_HINT, 404: SUB_PATH_HINT, 405: SUB_PATH_HINT}.get(status, "")
            return ProvisionError(f"{self.url} answered with status {status}, and not as Grafana does. {hint}".strip())
        fixes = {
            401: ("The token or password is wrong or has expired." if self._signed_in else "No token was given.")
            + " Make a service account token in Grafana, and put it in TAILWATCH_GRAFANA__TOKEN.",
            403: "Dashboards need the Editor role. The data source needs Admin; --no-datasource leaves it out.",
            404: SUB_PATH_HINT,
        }
        message = f"Grafana at {self.url} refused to {doing} ({status}: {reason}). {fixes.get(status, '')}"
        return RefusedError(message.strip(), status, reason)

    def _quote(self, text: str) -> str:
        for secret in self._secrets:
            text = text.replace(secret, "***")
        return " ".join("".join(char if char.isprintable() else " " for char in text).split())[:LONGEST_QUOTE]


def _secret(value: SecretStr | None, file: Path | None) -> str:
    if file:
        return file.read_text(encoding="utf-8-sig", errors="replace").strip()
    return value.get_secret_value() if value else ""
