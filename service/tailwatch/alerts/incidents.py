"""One alert for each incident."""

from collections.abc import Collection, Sequence
from datetime import datetime, timedelta

from tailwatch.alerts.model import Alert
from tailwatch.alerts.wording import abridged, alert_id
from tailwatch_pipelines.history import LATEST
from tailwatch_pipelines.incidents.results import Cause, Incident
from tailwatch_pipelines.incidents.runbooks import RUNBOOKS
from tailwatch_pipelines.wording import CURRENCY, cost_text, listed

# A death is over when it is known, so its alert fires until the job runs again, or for this long.
DEATH_FIRES = timedelta(minutes=30)


def incident_alerts(
    incidents: Sequence[Incident],
    known: Sequence[Alert],
    taken: Collection[str],
    now: datetime = LATEST,
    gpu_hour_price: float | None = None,
    currency: str = CURRENCY,
) -> list[Alert]:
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
        alerts.append(_alert(id, incident, now, cost_text(incident.lost_gpu_seconds, gpu_hour_price, currency)))
    return alerts


def _is_about(alert: Alert, incident: Incident) -> bool:
    overlaps = alert.start <= (incident.end or LATEST) and incident.start <= (alert.end or LATEST)
    return overlaps and not set(alert.jobs).isdisjoint(incident.jobs)


def _alert(id: str, incident: Incident, now: datetime, cost: str) -> Alert:
    origins = [culprit for culprit in incident.culprits if culprit.role == "origin" and culprit.device]
    confidence = f" Confidence in the cause: {incident.confidence:.0%}." if incident.confidence else ""
    uncounted = f", with one GPU counted for {listed(incident.gpus_unknown)}, whose size is unknown" * bool(
        incident.gpus_unknown
    )
    deaths = incident.deaths
    is_plain_exit = incident.cause == "crash" and all(death.blame == "unknown" for death in deaths)
    alert = Alert(
        id=id,
        kind="incident",
        state="firing",
        # A job's own error is its owner's to mend.
        severity="warning" if deaths and (deaths[-1].blame == "program" or is_plain_exit) else "critical",
        start=incident.start,
        title=incident.summary or f"{listed(incident.jobs)}: {incident.cause}",
        summary=f"It has cost {cost}{uncounted}.{confidence}",
        cause=incident.cause,
        evidence=abridged([evidence.summary for evidence in incident.evidence]),
        runbook=deaths[-1].next_step if deaths else _next_steps(incident.cause),
        incident_id=incident.id,
        jobs=incident.jobs,
        lost_gpu_seconds=incident.lost_gpu_seconds,
        places=[[name for name in (origin.device, origin.peer_device) if name] for origin in origins],
        members=[incident.id],
        last_seen=incident.last_seen or incident.end or incident.start,
    )
    if not incident.end:
        return alert
    if not deaths:
        return alert.resolved(incident.end, "The slowdown ended.")
    if all(death.restart_seconds is not None for death in deaths):
        return alert.resolved(incident.end, "The job runs again.")
    is_news = deaths[-1].is_dated and now < incident.end + DEATH_FIRES
    return alert if is_news else alert.resolved(incident.end, "The job has stopped. No restart was seen.")


def _next_steps(cause: Cause) -> str:
    """Spelled out, as whoever is paged may have neither a browser nor a token to hand."""
    runbook = RUNBOOKS[cause]
    return " ".join([*runbook.check, runbook.drain])
