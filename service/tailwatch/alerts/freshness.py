"""Tells an alert that is going on now from one in old data, or in a backlog that is still replaying."""

from collections.abc import Sequence
from datetime import datetime

from tailwatch.alerts.model import Alert
from tailwatch.options import AlertOptions

# Data this recent needs no second look.
PROMPT_SECONDS = 60
# Data time that runs this much faster than the clock is a replay.
REPLAY_SPEED = 1.5


class Freshness:
    """Held in memory: after a restart an alert in delayed data merely waits once more."""

    def __init__(self) -> None:
        self._first_looks: dict[str, tuple[datetime, datetime]] = {}

    def going_on(
        self, alerts: Sequence[Alert], now: datetime, watermark: datetime | None, options: AlertOptions
    ) -> list[Alert]:
        """Those of the firing alerts, not yet live, that current data shows."""
        found, looks = [], {}
        for alert in alerts:
            seen = now if alert.kind == "telemetry" else alert.last_seen or watermark
            if seen is None or (now - seen).total_seconds() > options.fresh_seconds:
                continue
            if alert.kind == "port" and ((watermark or now) - alert.start).total_seconds() < options.event_wait_seconds:
                continue
            looked, seen_then = looks[alert.id] = self._first_looks.get(alert.id, (now, seen))
            waited = (now - looked).total_seconds()
            if (now - seen).total_seconds() <= PROMPT_SECONDS:
                found.append(alert)
            elif waited >= options.settle_seconds:
                if (seen - seen_then).total_seconds() <= waited * REPLAY_SPEED:
                    found.append(alert)
                looks[alert.id] = now, seen
        self._first_looks = looks
        return found
