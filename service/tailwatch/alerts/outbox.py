"""The notices that receivers were last sent, and those that wait. Both change in one transaction, so a crash
neither loses a message nor makes a second one."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime, timedelta
from typing import Literal

from pydantic import BaseModel

from tailwatch.alerts.ledger import Ledger
from tailwatch.alerts.model import Alert
from tailwatch.alerts.wording import alert_id
from tailwatch.options import AlertOptions, Webhook
from tailwatch.store.store import Store

SENT, OUTBOX = "alerts/told/", "alerts/outbox/"
# Alertmanager's documentation asks for resolved alerts to be repeated for this long.
RESOLVED_REPEATS = timedelta(minutes=5)
# A cause that is revised back and forth is not worth a message each time.
REVISION_PAUSE = timedelta(minutes=5)

NoticeEvent = Literal["firing", "revised", "reminder", "acknowledged", "resolved"]


class Notice(BaseModel):
    """A webhook's body. A notice that is delivered twice has the same `id`."""

    id: str
    event: NoticeEvent
    time: datetime
    alert: Alert


def queue_of(webhook: Webhook) -> str:
    """The store never holds the URL itself."""
    return f"{OUTBOX}{hashlib.sha256(webhook.address.get_secret_value().encode()).hexdigest()[:16]}/"


class Outbox:
    def __init__(self, store: Store) -> None:
        self._store = store

    def sent(self) -> dict[str, Notice]:
        """The last notice of each alert that is firing, or has only just resolved."""
        notices = map(Notice.model_validate_json, self._store.state.under(SENT).values())
        return {notice.alert.id: notice for notice in notices}

    def announce(self, firing: Sequence[Alert], now: datetime, options: AlertOptions) -> None:
        sent = self.sent()
        alerts = {alert.id: alert for alert in firing}
        alerts |= Ledger(self._store).get(id for id in sent.keys() - alerts.keys() if sent[id].event != "resolved")
        notices = [
            Notice(id=alert_id(alert.kind, alert.id, event, now.isoformat()), event=event, time=now, alert=alert)
            for alert, event in _due_notices(alerts, sent, now, options)
        ]
        if notices:
            self._post(notices, options.webhooks)
        for id in sent.keys() - {notice.alert.id for notice in notices}:
            if sent[id].event == "resolved" and now - sent[id].time > RESOLVED_REPEATS:
                self._store.state.delete(SENT + id)

    def waiting(self, webhook: Webhook) -> dict[str, Notice]:
        """Oldest first, by the key that `remove` takes."""
        queued = self._store.state.under(queue_of(webhook))
        return {key: Notice.model_validate_json(queued[key]) for key in sorted(queued)}

    def remove(self, key: str) -> None:
        self._store.state.delete(key)

    def keep_only(self, webhooks: Sequence[Webhook]) -> None:
        """Drop the queues of webhooks that are no longer configured."""
        for key in self._store.state.under(OUTBOX):
            if not key.startswith(tuple(map(queue_of, webhooks))):
                self.remove(key)

    def _post(self, notices: Sequence[Notice], webhooks: Sequence[Webhook]) -> None:
        last = max((int(key.rpartition("/")[2]) for key in self._store.state.under(OUTBOX)), default=0)
        values = {}
        for serial, notice in enumerate(notices, last + 1):
            body = values[SENT + notice.alert.id] = notice.model_dump_json().encode()
            for webhook in webhooks:
                if notice.alert.kind in webhook.kinds:
                    values[f"{queue_of(webhook)}{serial:012}"] = body
        with self._store.database.writing() as session:
            self._store.state.write(session, values)


def _due_notices(
    alerts: Mapping[str, Alert], sent: Mapping[str, Notice], now: datetime, options: AlertOptions
) -> Iterator[tuple[Alert, NoticeEvent]]:
    open_notices = {id: notice for id, notice in sent.items() if notice.event != "resolved"}
    for id, last in sorted(open_notices.items()):
        alert = alerts.get(id) or last.alert.resolved(now, "Withdrawn.")
        if event := _follow_up(alert, last, now, options):
            yield alert, event
    going_on = [alert for alert in alerts.values() if alert.firing and alert.live]
    # A bad rollout is both an incident and a regression. The incident, which is the critical one, does the paging.
    rolled_out = {job for a in going_on if (a.kind, a.cause) == ("incident", "change") for job in a.jobs}
    for alert in going_on:
        repeats = alert.kind == "regression" and bool(alert.jobs) and rolled_out.issuperset(alert.jobs)
        if alert.id not in open_notices and not (alert.silenced_by or alert.acknowledged or repeats):
            # A fault that comes and goes is one incident, so its return is news of it and no second page.
            yield alert, "revised" if alert.kind == "incident" and alert.id in sent else "firing"


def _follow_up(alert: Alert, last: Notice, now: datetime, options: AlertOptions) -> NoticeEvent | None:
    if not alert.firing:
        return "resolved"
    if alert.acknowledged and not last.alert.acknowledged:
        return "acknowledged"
    if alert.silenced_by:
        return None
    blames_another = (alert.cause, alert.places[:1]) != (last.alert.cause, last.alert.places[:1])
    if alert.kind == "incident" and blames_another and (last.event != "revised" or now - last.time >= REVISION_PAUSE):
        return "revised"
    overdue = now - last.time >= timedelta(hours=options.remind_hours)
    return "reminder" if overdue and alert.severity == "critical" and not alert.acknowledged else None
