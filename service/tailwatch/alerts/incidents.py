"""One alert for each incident."""

from collections.abc import Collection, Sequence

from tailwatch.alerts.model import Alert
from tailwatch.alerts.wording import abridged, alert_id, cost, listed
from tailwatch_pipelines.history import LATEST
from tailwatch_pipelines.incidents.results import Cause, Culprit, Incident
from tailwatch_pipelines.incidents.runbooks import RUNBOOKS

CAUSE_TITLES: dict[Cause, str] = {
    "pfc_storm": "a PFC storm",
    "congestion": "congestion",
    "ecmp_imbalance": "unbalanced paths",
    "link_errors": "link errors",
    "link_degraded": "a degraded link",
    "link_down": "a dead link",
    "straggler": "a straggler",
    "hang": "a hang",
    "change": "a change",
    "unexplained": "an unexplained cause",
}


def incident_alerts(incidents: Sequence[Incident], known: Sequence[Alert], taken: Collection[str]) -> list[Alert]:
    """`known` holds these incidents' alerts, and those whose incident is gone. Late data can replace an incident
    by another of the same jobs and time: that is the same page, so it keeps the alert. `taken` are ids in use."""
    own = {alert.incident_id: alert.id for alert in known}
    present = {incident.id for incident in incidents}
    spare = [alert for alert in known if alert.incident_id not in present]
    alerts = []
    for incident in incidents:
        id = own.get(incident.id)
        if id is None and (heir := next((alert for alert in spare if _is_about(alert, incident)), None)):
            spare.remove(heir)
            id = heir.id
        if id is None:
            id = alert_id("incident", incident.id)
            id = alert_id("incident", id) if id in taken else id
        alerts.append(_alert(id, incident))
    return alerts


def _is_about(alert: Alert, incident: Incident) -> bool:
    overlaps = alert.start <= (incident.end or LATEST) and incident.start <= (alert.end or LATEST)
    return overlaps and not set(alert.jobs).isdisjoint(incident.jobs)


def _alert(id: str, incident: Incident) -> Alert:
    origins = [culprit for culprit in incident.culprits if culprit.role == "origin" and culprit.device]
    alert = Alert(
        id=id,
        kind="incident",
        state="firing",
        severity="critical",
        start=incident.start,
        title=_title(incident),
        summary=f"{incident.summary.rstrip('.') or _title(incident)}. Cost: {cost(incident.lost_gpu_seconds)}.",
        cause=incident.cause,
        evidence=abridged([evidence.summary for evidence in incident.evidence]),
        runbook=_next_steps(incident.cause),
        incident_id=incident.id,
        jobs=incident.jobs,
        lost_gpu_seconds=incident.lost_gpu_seconds,
        places=[[name for name in (origin.device, origin.peer_device) if name] for origin in origins],
        members=[incident.id],
        last_seen=incident.last_seen or incident.end or incident.start,
    )
    return alert.resolved(incident.end, "The slowdown ended.") if incident.end else alert


def _title(incident: Incident) -> str:
    jobs = listed(incident.jobs)
    where = f" at {_name(incident.culprits[0])}" if incident.culprits and _name(incident.culprits[0]) else ""
    if incident.cause == "hang":
        return f"{jobs} stopped by a hang{where}"
    factor = f" {incident.slowdown:.2f}x" if incident.slowdown else ""
    return f"{jobs} slowed{factor} by {CAUSE_TITLES[incident.cause]}{where}"


def _next_steps(cause: Cause) -> str:
    """Spelled out, as whoever is paged may have neither a browser nor a token to hand."""
    runbook = RUNBOOKS[cause]
    return " ".join([*runbook.check, runbook.drain])


def _name(culprit: Culprit) -> str:
    rank = None if culprit.rank is None else f"rank {culprit.rank}"
    return " ".join(filter(None, [culprit.device, culprit.port, rank]))
