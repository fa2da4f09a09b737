"""Addresses as people type them."""

from dataclasses import dataclass, field
from urllib.parse import unquote, urlsplit

from tailwatch_dashboards.provisioning.report import ProvisionError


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
