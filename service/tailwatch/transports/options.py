"""Where input is fetched from."""

import re
from typing import Literal, Self
from urllib.parse import urlsplit

from pydantic import FilePath, PositiveFloat, PositiveInt, SecretStr, field_validator, model_validator

from tailwatch_pipelines.options import Options

_TOPIC = re.compile(r"[A-Za-z0-9._-]{1,249}")
_SERVER = re.compile(r"(?:[\w.-]+|\[[0-9A-Fa-f:.]+\])(?::(?P<port>[0-9]{1,5}))?")


class KafkaOptions(Options):
    servers: str | None = None
    """Bootstrap servers as `host:port`, separated by commas. Without them no broker is used."""
    topics: list[str] = ["telemetry"]
    """The topics to read. The default is gnmic's."""
    tls: bool = False
    """Connect with TLS, trusting the system's authorities. `tls_ca` or `tls_cert` turns it on too."""
    tls_ca: FilePath | None = None
    """A PEM file of the authorities to trust instead."""
    tls_cert: FilePath | None = None
    """A PEM client certificate, for brokers that ask for one."""
    tls_key: FilePath | None = None
    """That certificate's unencrypted PEM key, if it is not in the same file."""
    username: str | None = None
    """Log in with SASL under this name."""
    password: SecretStr | None = None
    """The SASL password. Set it as `TAILWATCH_KAFKA__PASSWORD`, or use `password_file`."""
    password_file: FilePath | None = None
    """A file that holds `password`. It is read again at each reconnection, so it can be rotated."""
    sasl_mechanism: Literal["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512"] = "PLAIN"
    """How to log in. The default is what hosted services take."""
    batch_mb: PositiveInt = 16
    """Messages are decoded and committed together up to this size. A commit's fixed cost vanishes well below it."""
    batch_seconds: PositiveFloat = 0.5
    """The longest that a message waits for others to share its commit. Two commits a second cost a few % of a core."""
    refresh_seconds: PositiveFloat = 2
    """How often to ask for new and re-created topics and partitions, and to retry a broker. It is one small request."""
    silence_seconds: PositiveFloat = 30
    """A partition whose leader has not answered for this long is reported. An election takes a few seconds."""

    @field_validator("servers", mode="before")
    @classmethod
    def _joined(cls, servers: object) -> object:
        return ",".join(map(str, servers)) if isinstance(servers, list) else servers

    @field_validator("servers")
    @classmethod
    def _addresses(cls, servers: str | None) -> str | None:
        addresses = (servers or "").replace(",", " ").split()
        for address in addresses:
            if not (parts := _SERVER.fullmatch(address)) or int(parts["port"] or 0) > 65535:
                raise ValueError("write each server as host:port, without a scheme or a user, such as broker:9092")
        return ",".join(addresses) or None

    @field_validator("topics")
    @classmethod
    def _topic_names(cls, topics: list[str]) -> list[str]:
        if not topics or not all(map(_TOPIC.fullmatch, topics)):
            raise ValueError("name one topic or more, each of letters, digits, `.`, `_` and `-`")
        return list(dict.fromkeys(topics))

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if bool(self.username) != bool(self.password or self.password_file):
            raise ValueError("SASL needs both `username` and one of `password` and `password_file`")
        if self.tls_key and not self.tls_cert:
            raise ValueError("`tls_key` needs `tls_cert`")
        return self


class ScrapeTarget(Options):
    url: str
    """The exporter's page, such as `http://node01:9100/metrics`."""
    device: str | None = None
    """The switch or host, for samples that name none. The default is the URL's host."""
    job: str | None = None
    """The job, for samples that name none."""
    token_file: FilePath | None = None
    """A file that holds a bearer token for this target. It is read at each scrape, so it can be rotated."""

    @field_validator("url")
    @classmethod
    def _web_address(cls, url: str) -> str:
        try:
            parts = urlsplit(url if "://" in url else f"http://{url}")
            is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and url.isprintable()
        except ValueError:
            is_valid = False
        if not is_valid:
            raise ValueError("write it as http://host:port/metrics")
        return parts._replace(path=parts.path or "/metrics").geturl()


class ScrapeOptions(Options):
    targets: list[ScrapeTarget] = []
    """Exporters to read, each a URL or a table."""
    interval_seconds: PositiveFloat = 10
    """The time between scrapes of one target. An incident's cause cannot be timed more finely than this."""
    timeout_seconds: PositiveFloat = 8
    """The time one scrape may take in all. It is under the interval, so that a hung target misses no turn."""
    concurrency: PositiveInt = 64
    """Scrapes in flight at once. It bounds sockets and memory, and leaves room for a rack or two of hung hosts."""
    tls_ca: FilePath | None = None
    """A PEM file of the authorities to trust for `https` targets, instead of the system's."""

    @field_validator("targets", mode="before")
    @classmethod
    def _bare_urls(cls, targets: object) -> object:
        if not isinstance(targets, list):
            return targets
        return [{"url": target} if isinstance(target, str) else target for target in targets]
