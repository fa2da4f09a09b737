"""Empties one webhook's queue, in order. A notice leaves the queue only after it was accepted."""

from datetime import timedelta
from urllib.parse import urlsplit

import structlog

from tailwatch.alerts.outbox import Notice, Outbox
from tailwatch.alerts.receivers import DeliveryError, Receiver
from tailwatch.alerts.slack import slack_message
from tailwatch.options import AlertOptions, Webhook
from tailwatch.store.store import Store

log = structlog.get_logger(__name__)

SLACK_HOSTS = ("hooks.slack.com", "hooks.slack-gov.com")
# These refuse the message and not the sender, so repeating it would only block the ones behind it.
REFUSES_MESSAGE = (400, 413, 415, 422)
# Shutdown waits for a round, so a round is short.
ROUND = timedelta(seconds=2)


class WebhookSender(Receiver):
    def __init__(self, name: str, webhook: Webhook, store: Store, options: AlertOptions) -> None:
        super().__init__(name, options)
        self._webhook = webhook
        self._url = self._webhook.address.get_secret_value()
        self._format = webhook.format or ("slack" if urlsplit(self._url).hostname in SLACK_HOSTS else "json")
        self._outbox, self._clock = Outbox(store), store.clock
        self._patience = timedelta(hours=options.give_up_hours)

    def send(self) -> None:
        began = self._clock()
        if self.is_resting(began):
            return
        waiting = self._outbox.waiting(self._webhook)
        self.figures.waiting = len(waiting)
        for key, notice in waiting.items():
            if self._clock() - began > ROUND or not self._is_done_with(notice):
                return
            self._outbox.remove(key)
            self.figures.waiting -= 1

    def _is_done_with(self, notice: Notice) -> bool:
        if self._clock() - notice.time > self._patience:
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
