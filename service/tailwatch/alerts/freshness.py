"""Tells an alert that is going on now from one in old data, or in a backlog that is still replaying."""

from collections.abc import Sequence
from datetime import datetime, timedelta

from tailwatch.alerts.model import Alert
from tailwatch.options import AlertOptions

# Data this recent needs no second look.
PROMPT_SECONDS = 60
# Data time that runs this much faster than the clock is a replay.
REPLAY_SPEED = 1.5
# The minute with the increase across a gap, a clear minute, and the analysis of both.
CLEARED_WITHIN = timedelta(minutes=3)


class Freshness:
    """Held in memory: after a restart an alert in delayed data merely waits once more."""

    def __init__(self) -> None:
        self._first_looks: dict[str, tuple[datetime, datetime]] = {}
        self._first_seen: dict[str, datetime] = {}

    def going_on(
        self, alerts: Sequence[Alert], now: datetime, watermark: datetime | None, options: AlertOptions
    ) -> list[Alert]:
        """Those of the firing alerts, not yet live, that current data shows."""
        found, looks, first_seen = [], {}, {}
        for alert in alerts:
            seen = now if alert.kind == "telemetry" else alert.last_seen or watermark
            if seen is None or (now - seen).total_seconds() > options.fresh_seconds:
                continue
            first_seen[alert.id] = self._first_seen.get(alert.id, seen)
            if alert.kind == "port" and (watermark or now) < _due(alert, first_seen[alert.id], options):
                continue
            looked, seen_then = looks[alert.id] = self._first_looks.get(alert.id, (now, seen))
            waited = (now - looked).total_seconds()
            if (now - seen).total_seconds() <= PROMPT_SECONDS:
                found.append(alert)
            elif waited >= options.settle_seconds:
                if (seen - seen_then).total_seconds() <= waited * REPLAY_SPEED:
                    found.append(alert)
                looks[alert.id] = now, seen
        self._first_looks, self._first_seen = looks, first_seen
        return found


def _due(alert: Alert, first_seen: datetime, options: AlertOptions) -> datetime:
    """An old event whose data has just come back may be over. Only a link's state shows that in one sample."""
    is_old = (first_seen - alert.start).total_seconds() > options.event_hold_seconds and alert.cause != "link_down"
    return first_seen + CLEARED_WITHIN if is_old else alert.start + timedelta(seconds=options.event_wait_seconds)
