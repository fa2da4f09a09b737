"""How alerts name things, and where they point."""

import hashlib
from collections.abc import Sequence
from datetime import datetime, timedelta
from urllib.parse import quote

from tailwatch.alerts.model import Alert
from tailwatch.config import Settings
from tailwatch.options import Kind
from tailwatch_dashboards.layout import uid

MAX_EVIDENCE = 12
# Enough of the time around an alert to show what normal looks like.
MARGIN = timedelta(minutes=10)
BOARDS: dict[Kind, str] = {"incident": "idle", "regression": "rollouts", "port": "fabric"}


def alert_id(kind: Kind, *parts: object) -> str:
    return f"{kind}-{hashlib.sha256(repr(parts).encode()).hexdigest()[:12]}"


def abridged(lines: Sequence[str]) -> list[str]:
    if len(lines) <= MAX_EVIDENCE:
        return list(lines)
    return [*lines[: MAX_EVIDENCE - 1], f"and {len(lines) - MAX_EVIDENCE + 1:,} more"]


def linked(alert: Alert, settings: Settings) -> Alert:
    """Both links name the range itself, so they show the same thing next week."""
    last = alert.end or alert.last_seen or alert.start
    span = f"from={_epoch_ms(alert.start - MARGIN)}&to={_epoch_ms(last + MARGIN)}"
    view, name = "alerts", alert.id
    if alert.incident_id:
        view, name = "incidents", alert.incident_id
    elif alert.regression_id:
        view, name = "regressions", alert.regression_id
    grafana, board = settings.alerts.grafana_url or settings.grafana.url, BOARDS.get(alert.kind)
    links = {
        "link": f"{settings.url}/#/{view}/{quote(name, safe='')}?{span}",
        "dashboard": f"{_without_login(grafana)}/d/{uid(board)}?{span}" if grafana and board else None,
    }
    return alert.model_copy(update=links)


def _without_login(url: str) -> str:
    scheme, separator, rest = url.rstrip("/").partition("://")
    return scheme + separator + rest.rpartition("@")[2]


def _epoch_ms(time: datetime) -> int:
    return int(time.timestamp()) * 1000
