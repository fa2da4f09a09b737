"""Keeps one Alertmanager replica up to date. It gets the present state, not a queue: it forgets alerts when it
restarts, and resolves those that are not repeated."""

from collections.abc import Sequence
from datetime import datetime, timedelta
from typing import Any

from pydantic import AwareDatetime, BaseModel, SecretStr, TypeAdapter, ValidationError

from tailwatch.alerts.ledger import Ledger
from tailwatch.alerts.model import Alert
from tailwatch.alerts.outbox import Notice, Outbox
from tailwatch.alerts.receivers import DeliveryError, Receiver
from tailwatch.config import Settings
from tailwatch.options import Kind
from tailwatch.store.store import Store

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
# An alert outlasts it by far, or a restart or an outage of Tailwatch would read as a recovery.
ALERT_LEASE = timedelta(days=1)
SILENCE_LEASE = timedelta(hours=12)


class _Matcher(BaseModel):
    name: str
    value: str


class _Silence(BaseModel):
    id: str
    createdBy: str
    endsAt: AwareDatetime
    status: dict[str, str]
    matchers: list[_Matcher]


class AlertmanagerSender(Receiver):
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
        if self.is_resting(now):
            return
        told = Outbox(self._store).told()
        current = Ledger(self._store).get(id for id, notice in told.items() if notice.event != "resolved")
        hushed = {id for id, alert in current.items() if alert.firing and (alert.acknowledged or alert.silenced_by)}
        gist = {notice.id for notice in told.values()}, hushed
        if self._sent and self._sent[1] == gist and timedelta() <= now - self._sent[0] < self._round:
            return
        alerts = [self._posted(current.get(id, notice.alert), notice, now) for id, notice in told.items()]
        try:
            self.request("POST", f"{self._api}/alerts", json=[*alerts, *([self._heartbeat(now)] if healthy else [])])
            self._mirror_silences([current[id] for id in sorted(hushed)], now)
        except DeliveryError as error:
            self._sent = None
            self.failed(error, now)
        else:
            self._sent = now, gist
            self.succeeded(now)

    def _labels(self, **own: str) -> dict[str, str]:
        return {**self._settings.alerts.labels, "service": "tailwatch", **own}

    def _posted(self, alert: Alert, notice: Notice, now: datetime) -> dict[str, Any]:
        """The labels are its identity there, so whatever can be revised is an annotation."""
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

    def _mirror_silences(self, hushed: Sequence[Alert], now: datetime) -> None:
        """An alert that it already has cannot be taken back without reading as resolved, so it is silenced there."""
        wanted, covered = {alert.id for alert in hushed}, set()
        for silence in self._own_silences():
            ids = {matcher.value for matcher in silence.matchers if matcher.name == "alert_id"}
            if not ids & wanted:
                self.request("DELETE", f"{self._api}/silence/{silence.id}")
            elif silence.endsAt - now > SILENCE_LEASE / 2:
                covered |= ids
        for alert in (alert for alert in hushed if alert.id not in covered):
            body = {
                "matchers": [{"name": "alert_id", "value": alert.id, "isRegex": False}],
                "startsAt": now.isoformat(),
                "endsAt": (now + SILENCE_LEASE).isoformat(),
                "createdBy": self._author,
                "comment": f"{'Acknowledged' if alert.acknowledged else 'Silenced'} in Tailwatch: {alert.link}",
            }
            self.request("POST", f"{self._api}/silences", json=body)

    def _own_silences(self) -> list[_Silence]:
        try:
            silences = TypeAdapter(list[_Silence]).validate_json(self.request("GET", f"{self._api}/silences").content)
        except ValidationError:
            raise DeliveryError("its answer is not Alertmanager's") from None
        return [s for s in silences if s.createdBy == self._author and s.status.get("state") != "expired"]
