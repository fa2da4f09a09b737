"""One alert for each incident."""

from collections.abc import Collection, Sequence

from tailwatch.alerts.model import Alert
from tailwatch.alerts.wording import abridged, alert_id, cost
from tailwatch_pipelines.history import LATEST
from tailwatch_pipelines.incidents.results import Cause, Incident
from tailwatch_pipelines.incidents.runbooks import RUNBOOKS
from tailwatch_pipelines.wording import listed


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
    confidence = f" Confidence in the cause: {incident.confidence:.0%}." if incident.confidence else ""
    uncounted = f", with one GPU counted for {listed(incident.gpus_unknown)}, whose size is unknown" * bool(
        incident.gpus_unknown
    )
    alert = Alert(
        id=id,
        kind="incident",
        state="firing",
        severity="critical",
        start=incident.start,
        title=incident.summary or f"{listed(incident.jobs)}: {incident.cause}",
        summary=f"It has cost {cost(incident.lost_gpu_seconds)}{uncounted}.{confidence}",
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


def _next_steps(cause: Cause) -> str:
    """Spelled out, as whoever is paged may have neither a browser nor a token to hand."""
    runbook = RUNBOOKS[cause]
    return " ".join([*runbook.check, runbook.drain])
