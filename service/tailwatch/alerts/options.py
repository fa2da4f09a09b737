"""When an alert is raised, and where it goes."""

import re
from functools import cached_property
from typing import Literal, Self
from urllib.parse import urlsplit

from pydantic import Field, FilePath, NonNegativeFloat, PositiveFloat, SecretStr, field_validator, model_validator

from tailwatch.alerts.model import KINDS, Kind
from tailwatch_pipelines.options import Options

OWN_LABELS = ("alertname", "alert_id", "severity", "service")


class Webhook(Options):
    url: SecretStr | None = None
    """Where notices are posted. It is treated as a secret, since Slack's and most others hold one."""
    url_file: FilePath | None = None
    """A file that holds `url`."""
    format: Literal["json", "slack"] | None = None
    """The body's form. By default `slack` for Slack's own address, and `json` for any other."""
    kinds: tuple[Kind, ...] = KINDS
    """The kinds of alert that it gets."""

    @model_validator(mode="after")
    def _has_one_address(self) -> Self:
        if (self.url is None) == (self.url_file is None):
            raise ValueError("a webhook needs either url or url_file")
        _check_url(self.address)
        return self

    @cached_property
    def address(self) -> SecretStr:
        if self.url_file:
            return SecretStr(self.url_file.read_text(encoding="utf-8-sig", errors="replace").strip())
        return self.url or SecretStr("")


class AlertOptions(Options):
    alertmanagers: list[SecretStr] = []
    """The URL of every Alertmanager replica, never of a load balancer. It may hold `user:password@`."""
    webhooks: list[Webhook] = []
    """Receivers that get a message when an alert fires, is revised, is acknowledged and resolves."""
    labels: dict[str, str] = {}
    """Labels added to every alert for Alertmanager's routes, such as the cluster's name."""
    grafana_url: str | None = None
    """Grafana's address as people's browsers reach it, for the links in alerts. By default `grafana.url`."""
    ca_file: FilePath | None = None
    """Certificate authorities to trust, for receivers with a private certificate."""

    fresh_seconds: PositiveFloat = 600
    """An alert is sent only if data this recent shows it. Collectors and a busy analysis can add minutes."""
    settle_seconds: NonNegativeFloat = 30
    """How long an alert in delayed data waits, to tell a slow collector from a backlog that is still replaying."""
    group_seconds: PositiveFloat = 120
    """Events, findings or silent sources that begin this close together share an alert: two rounds of a slow poll."""
    event_wait_seconds: NonNegativeFloat = 120
    """How long a port's alert waits to be sent, so that the incident that it causes can page in its place."""
    event_hold_seconds: NonNegativeFloat = 300
    """How long a port's alert fires after its last event, so that a flapping link is one alert."""
    silent_seconds: PositiveFloat = 180
    """A source that was streaming is lost after this long, or after three of its own periods if that is longer."""
    regression_days: PositiveFloat = 7
    """Days of data after which a regression that nobody has undone is taken as accepted, and its alert resolves."""

    resend_seconds: PositiveFloat = 60
    """The pause before firing alerts are sent to Alertmanager again. It is Prometheus's own."""
    remind_hours: PositiveFloat = 4
    """The pause before webhooks are reminded of a critical alert that nobody has acknowledged."""
    give_up_hours: PositiveFloat = 24
    """How long a message to a webhook is retried. A later one would only confuse."""
    timeout_seconds: float = Field(default=10, gt=0)
    """The limit on each request to a receiver."""

    @field_validator("alertmanagers")
    @classmethod
    def _are_urls(cls, urls: list[SecretStr]) -> list[SecretStr]:
        for url in urls:
            _check_url(url)
        return urls

    @field_validator("labels")
    @classmethod
    def _are_labels(cls, labels: dict[str, str]) -> dict[str, str]:
        for name in labels:
            if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
                raise ValueError(f"{name!r} is no label name; use letters, digits and underscores")
            if name in OWN_LABELS:
                raise ValueError(f"Tailwatch sets the label {name} itself; choose another name")
        return labels


def _check_url(url: SecretStr) -> None:
    """The message never repeats the URL."""
    text = url.get_secret_value()
    try:
        parts = urlsplit(text)
        valid = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        valid = False
    if not valid or not text.isprintable() or " " in text:
        raise ValueError("the address must be a URL that starts with http:// or https://")
