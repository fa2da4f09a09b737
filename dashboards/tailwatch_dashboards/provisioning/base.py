"""What both ways of provisioning share: the report, the errors, addresses and the data source."""

from dataclasses import dataclass, field
from typing import Literal
from urllib.parse import unquote, urlsplit

from pydantic import BaseModel

from tailwatch_dashboards.queries import INFINITY, Json

Action = Literal["created", "updated", "unchanged", "kept"]

NAME = "Tailwatch"
FOLDER_UID = "tailwatch"


class ProvisionError(Exception):
    """The message names the cause and the fix, and holds no secret."""


class UnreachableError(ProvisionError):
    """Grafana is down or still starting, so a later try may work."""


class Step(BaseModel):
    kind: Literal["data source", "folder", "dashboard", "file"]
    name: str
    # In a dry run, what would happen. "kept" means that it differs from Tailwatch's, and `note` says why it stays.
    action: Action
    note: str | None = None


class Report(BaseModel):
    dry_run: bool
    steps: list[Step] = []
    warnings: list[str] = []


@dataclass(frozen=True)
class Address:
    # Safe to show: no password, no query, and no trailing slash.
    url: str
    login: tuple[str, str] | None = field(repr=False)


def parse_address(text: str, whose: str) -> Address:
    """The text is never quoted in an error, since it may hold a password."""
    problem = ProvisionError(f"{whose} address must look like http://host:port or https://host/sub-path")
    try:
        parts = urlsplit(text.strip())
        _ = parts.port
    except ValueError:
        raise problem from None
    if parts.scheme not in ("http", "https") or not parts.hostname or "@" in parts.path + parts.query + parts.fragment:
        raise problem
    login = (unquote(parts.username), unquote(parts.password or "")) if parts.username else None
    return Address(f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path.rstrip('/')}", login)


def datasource(tailwatch_url: str | None, read_token: str | None) -> Json:
    address = parse_address(tailwatch_url or "", "Tailwatch's")
    if address.login:
        raise ProvisionError("Tailwatch's address must hold no password: every Grafana viewer could read it")
    return {
        **INFINITY,
        "name": NAME,
        "access": "proxy",
        "url": address.url,
        "jsonData": {
            "auth_method": "bearerToken" if read_token else "none",
            "allowedHosts": [address.url],
            # Infinity's own check calls nothing. This route needs the token, so the check proves that too.
            "customHealthCheckEnabled": True,
            "customHealthCheckUrl": f"{address.url}/api/v1/status",
        },
        **({"secureJsonData": {"bearerToken": read_token}} if read_token else {}),
    }
