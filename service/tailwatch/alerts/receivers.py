"""Sending alerts to Alertmanager, to webhooks and to Slack."""

import asyncio
import logging
import ssl
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any
from urllib.parse import urlsplit

import httpx
import structlog
from pydantic import AwareDatetime, BaseModel, SecretStr, TypeAdapter, ValidationError

from tailwatch.alerts.ledger import SILENCES, Ledger
from tailwatch.alerts.model import Alert, Silence
from tailwatch.alerts.outbox import Notice, Outbox
from tailwatch.config import Settings
from tailwatch.options import AlertOptions, Kind, Webhook
from tailwatch.store.store import Store
from tailwatch_pipelines.history import LATEST
from tailwatch_pipelines.wording import moment

log = structlog.get_logger(__name__)

FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS = 1, 60
LONGEST_RETRY_AFTER_SECONDS = 900

ALERT_NAMES: dict[Kind, str] = {
    "incident": "TailwatchIncident",
    "regression": "TailwatchRegression",
    "port": "TailwatchPortEvent",
    "audit": "TailwatchAuditFinding",
    "telemetry": "TailwatchTelemetryLost",
}
HEARTBEAT = "TailwatchHeartbeat"
# The heartbeat lapses after as many missed rounds as Prometheus allows.
HEARTBEAT_ROUNDS = 4
# How long a sent alert stays firing. If it were short, an outage of Tailwatch would look like a recovery.
ALERT_LEASE = timedelta(days=1)
SILENCE_LEASE = timedelta(hours=12)
SECOND = timedelta(seconds=1)

SLACK_HOSTS = ("hooks.slack.com", "hooks.slack-gov.com")
# These refuse the message and not the sender, so repeating it would only block the ones behind it.
REFUSES_MESSAGE = (400, 413, 415, 422)
# Shutdown waits for a round, so a round is short.
ROUND = timedelta(seconds=2)

# Slack refuses the whole message if one text is longer.
HEADER_CHARACTERS, SECTION_CHARACTERS = 150, 2000


class DeliveryError(Exception):
    def __init__(self, reason: str, status: int | None = None, retry_after_seconds: int = 0) -> None:
        super().__init__(reason)
        self.status = status
        self.retry_after_seconds = retry_after_seconds


@dataclass
class ReceiverStatus:
    """A receiver's entry in the status route."""

    delivered: int = 0
    waiting: int = 0
    dropped: int = 0
    last_delivery: datetime | None = None
    problem: str | None = None


class Receiver:
    """An HTTP client that backs off after a failure, and whose errors never hold the URL, which is a secret."""

    def __init__(self, name: str, options: AlertOptions) -> None:
        self.name = name
        self.figures = ReceiverStatus()
        # The library logs every request's URL at a lower level.
        logging.getLogger("httpx").setLevel(logging.WARNING)
        trusted = ssl.create_default_context(cafile=options.ca_file) if options.ca_file else True
        # The library's timeouts are for each read, so an answer that drips would outlast them. A task can be cut off.
        self._client, self._runner = httpx.AsyncClient(timeout=None, verify=trusted), asyncio.Runner()
        self._timeout_seconds = options.timeout_seconds
        self._pause_seconds = 0
        self._resumes: datetime | None = None

    def request(self, method: str, url: str, **arguments: Any) -> httpx.Response:
        """Neither the library's message nor the answer's body is passed on: either may repeat the URL."""
        try:
            exchange = self._client.request(method, url, **arguments)
            response = self._runner.run(asyncio.wait_for(exchange, self._timeout_seconds))
        except (TimeoutError, httpx.HTTPError, httpx.InvalidURL, UnicodeError) as error:
            raise DeliveryError(f"no answer ({type(error).__name__})") from None
        if not response.is_success:
            wait = response.headers.get("retry-after", "")
            seconds = int(wait) if wait.isdecimal() and len(wait) < 10 else 0
            raise DeliveryError(f"it answered {response.status_code}", response.status_code, seconds)
        return response

    def is_backing_off(self, now: datetime) -> bool:
        longest = timedelta(seconds=LONGEST_RETRY_AFTER_SECONDS)
        return self._resumes is not None and now < self._resumes <= now + longest

    def succeeded(self, now: datetime) -> None:
        if self.figures.problem:
            log.info("alerts are delivered again", receiver=self.name)
        self.figures.delivered += 1
        self.figures.last_delivery, self.figures.problem = now, None
        self._pause_seconds, self._resumes = 0, None

    def failed(self, error: DeliveryError, now: datetime) -> None:
        if self.figures.problem != str(error):
            log.warning("alerts cannot be delivered, and will be retried", receiver=self.name, reason=str(error))
        self.figures.problem = str(error)
        self._pause_seconds = min(self._pause_seconds * 2 or FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS)
        wait = max(self._pause_seconds, min(error.retry_after_seconds, LONGEST_RETRY_AFTER_SECONDS))
        self._resumes = now + timedelta(seconds=wait)

    def close(self) -> None:
        with self._runner:
            self._runner.run(self._client.aclose())


class _Matcher(BaseModel):
    name: str
    value: str


class _Silence(BaseModel):
    id: str
    createdBy: str
    endsAt: AwareDatetime
    status: dict[str, str]
    matchers: list[_Matcher]

    @property
    def labels(self) -> dict[str, str]:
        return {matcher.name: matcher.value for matcher in self.matchers}


class AlertmanagerSender(Receiver):
    """Sends the present state, not a queue: Alertmanager forgets on a restart, and resolves what is not repeated."""

    def __init__(self, name: str, url: SecretStr, store: Store, settings: Settings) -> None:
        super().__init__(name, settings.alerts)
        root = url.get_secret_value().rstrip("/").removesuffix("/api/v2/alerts").removesuffix("/api/v2")
        self._api = f"{root}/api/v2"
        self._store, self._settings = store, settings
        self._round = timedelta(seconds=settings.alerts.resend_seconds)
        self._author = f"Tailwatch at {settings.url}"
        self._sent: tuple[datetime, object] | None = None

    def send(self, *, healthy: bool = True) -> None:
        """The heartbeat says that alerts are being worked out, so it stops while an analysis is failing."""
        now = self._store.clock()
        if self.is_backing_off(now):
            return
        sent = Outbox(self._store).sent()
        current = Ledger(self._store).get(id for id, notice in sent.items() if notice.event != "resolved")
        muted = {id for id, alert in current.items() if alert.firing and (alert.acknowledged or alert.silenced_by)}
        content = {notice.id for notice in sent.values()}, muted
        if self._sent and self._sent[1] == content and timedelta() <= now - self._sent[0] < self._round:
            return
        alerts = [self._posted(current.get(id, notice.alert), notice, now) for id, notice in sent.items()]
        try:
            try:
                # First, or an Alertmanager that has forgotten them would page. Their failure holds no alert back.
                needless = self._mirror_silences([current[id] for id in sorted(muted)], now)
            finally:
                self.request("POST", f"{self._api}/alerts", json=[*alerts, *[self._heartbeat(now)] * healthy])
            for id in needless:
                self.request("DELETE", f"{self._api}/silence/{id}")
        except DeliveryError as error:
            self._sent = None
            self.failed(error, now)
        else:
            self._sent = now, content
            self.succeeded(now)

    def _labels(self, **own: str) -> dict[str, str]:
        return {**self._settings.alerts.labels, "service": "tailwatch", **own}

    def _posted(self, alert: Alert, notice: Notice, now: datetime) -> dict[str, Any]:
        """Alertmanager identifies an alert by its labels, so whatever can be revised goes in annotations."""
        ends = notice.time if notice.event == "resolved" else now + ALERT_LEASE
        annotations = {
            "summary": alert.title,
            "description": alert.summary,
            "cause": alert.cause,
            "jobs": ", ".join(alert.jobs),
            "evidence": "\n".join(alert.evidence),
            "runbook": alert.runbook,
            "lost_gpu_seconds": None if alert.lost_gpu_seconds is None else f"{alert.lost_gpu_seconds:.0f}",
            "incident_id": alert.incident_id,
            "link": alert.link,
            "dashboard": alert.dashboard,
            "resolution": alert.resolution,
        }
        return {
            "labels": self._labels(alertname=ALERT_NAMES[alert.kind], alert_id=alert.id, severity=alert.severity),
            "annotations": {name: value for name, value in annotations.items() if value},
            "startsAt": min(alert.start, now, ends).isoformat(),
            "endsAt": ends.isoformat(),
            "generatorURL": alert.link,
        }

    def _heartbeat(self, now: datetime) -> dict[str, Any]:
        return {
            "labels": self._labels(alertname=HEARTBEAT, severity="none"),
            "annotations": {"summary": "Always firing while Tailwatch works. Route it to a dead man's switch."},
            "startsAt": now.isoformat(),
            "endsAt": (now + HEARTBEAT_ROUNDS * self._round).isoformat(),
            "generatorURL": f"{self._settings.url}/",
        }

    def _mirror_silences(self, muted: Sequence[Alert], now: datetime) -> list[str]:
        """Silence muted alerts in Alertmanager too: if they were merely no longer sent, they would look resolved.

        Returns the ids of the silences that are no longer needed.
        """
        wanted, covered, needless = {alert.id: self._muted_until(alert, now) for alert in muted}, set(), []
        for silence in self._own_silences():
            id = silence.labels.get("alert_id", "")
            # Alertmanager keeps times to the millisecond.
            if id not in wanted or silence.endsAt > wanted[id] + SECOND:
                needless.append(silence.id)
            elif silence.endsAt > min(wanted[id] - SECOND, now + SILENCE_LEASE / 2):
                covered.add(id)
        for alert in (alert for alert in muted if alert.id not in covered):
            # Another cluster's Tailwatch may give an alert the same id.
            labels = self._labels(alert_id=alert.id)
            body = {
                "matchers": [{"name": name, "value": value, "isRegex": False} for name, value in labels.items()],
                "startsAt": now.isoformat(),
                "endsAt": wanted[alert.id].isoformat(),
                "createdBy": self._author,
                "comment": f"{'Acknowledged' if alert.acknowledged else 'Silenced'} in Tailwatch: {alert.link}",
            }
            self.request("POST", f"{self._api}/silences", json=body)
        return needless

    def _muted_until(self, alert: Alert, now: datetime) -> datetime:
        """No longer than in Tailwatch, which may not be there to end it."""
        ends = [one.end for one in self._store.results.among(SILENCES, Silence, alert.silenced_by)]
        return min(LATEST if alert.acknowledged else max([now + SECOND, *ends]), now + SILENCE_LEASE)

    def _own_silences(self) -> list[_Silence]:
        try:
            silences = TypeAdapter(list[_Silence]).validate_json(self.request("GET", f"{self._api}/silences").content)
        except ValidationError:
            raise DeliveryError("its answer is not Alertmanager's") from None
        return [
            one
            for one in silences
            if one.createdBy == self._author and one.status.get("state") != "expired"
            if all(one.labels.get(name, value) == value for name, value in self._labels().items())
        ]


class WebhookSender(Receiver):
    """Empties one webhook's queue, in order. A notice leaves the queue only after it was accepted."""

    def __init__(self, name: str, webhook: Webhook, store: Store, options: AlertOptions) -> None:
        super().__init__(name, options)
        self._webhook = webhook
        self._url = self._webhook.address.get_secret_value()
        self._format = webhook.format or ("slack" if urlsplit(self._url).hostname in SLACK_HOSTS else "json")
        self._outbox, self._clock = Outbox(store), store.clock
        self._give_up_after = timedelta(hours=options.give_up_hours)

    def send(self) -> None:
        began = self._clock()
        if self.is_backing_off(began):
            return
        waiting = self._outbox.waiting(self._webhook)
        self.figures.waiting = len(waiting)
        for key, notice in waiting.items():
            if self._clock() - began > ROUND or not self._deliver(notice):
                return
            self._outbox.remove(key)
            self.figures.waiting -= 1

    def _deliver(self, notice: Notice) -> bool:
        """Says whether the notice can leave the queue: it was delivered, or never will be."""
        if self._clock() - notice.time > self._give_up_after:
            self._drop(notice, "it is older than alerts.give_up_hours")
            return True
        body = slack_message(notice) if self._format == "slack" else notice.model_dump(mode="json")
        try:
            self.request("POST", self._url, json=body, headers={"Idempotency-Key": notice.id})
        except DeliveryError as error:
            if error.status not in REFUSES_MESSAGE:
                self.failed(error, self._clock())
                return False
            self._drop(notice, str(error))
        else:
            self.succeeded(self._clock())
        return True

    def _drop(self, notice: Notice, reason: str) -> None:
        self.figures.dropped += 1
        self.figures.problem = f"a notice was dropped: {reason}"
        log.error("a notice was dropped", receiver=self.name, alert=notice.alert.id, reason=reason)


def slack_message(notice: Notice) -> dict[str, Any]:
    """Text from telemetry or people goes in `plain_text`, which Slack does not read for mentions or links."""
    alert = notice.alert
    headline = f"[{notice.event.upper()}] {alert.title}"
    if notice.event == "acknowledged" and (seen := alert.acknowledged):
        texts = [f"Acknowledged by {seen.by or 'someone'}. {seen.comment or ''}"]
    elif notice.event == "resolved":
        texts = [alert.resolution or "", alert.summary]
    else:
        evidence = "\n".join(f"• {line}" for line in alert.evidence)
        texts = [alert.summary, evidence, f"Next: {alert.runbook}" if alert.runbook else ""]
    period = f"{moment(alert.start)} to {moment(alert.end)}" if alert.end else f"Since {moment(alert.start)}"
    links = [
        f"<{_escaped(url)}|{name}>" for name, url in (("Tailwatch", alert.link), ("Grafana", alert.dashboard)) if url
    ]
    return {
        # What a phone's notification shows. Slack reads its control characters even with formatting off.
        "text": _escaped(_cut(headline, SECTION_CHARACTERS)),
        "mrkdwn": False,
        "blocks": [
            {"type": "header", "text": _plain(headline, HEADER_CHARACTERS)},
            *({"type": "section", "text": _plain(text, SECTION_CHARACTERS)} for text in texts if text.strip()),
            {
                "type": "context",
                "elements": [{"type": "mrkdwn", "text": " · ".join([period, *links]), "verbatim": True}],
            },
        ],
    }


def _plain(text: str, most: int) -> dict[str, Any]:
    escaped = _escaped(text.strip())
    if len(escaped) > most:
        # Never cut inside an escape.
        kept = escaped[: most - 1]
        escaped = (kept[: kept.rindex("&")] if kept.rfind("&") > kept.rfind(";") else kept) + "…"
    return {"type": "plain_text", "text": escaped, "emoji": False}


def _cut(text: str, most: int) -> str:
    return text if len(text) <= most else text[: most - 1] + "…"


def _escaped(text: str) -> str:
    return text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
