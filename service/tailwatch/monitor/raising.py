"""Revises the alerts of the incidents, verdicts and events that changed in one turn."""

from collections.abc import Iterable, Sequence
from datetime import datetime, timedelta

import polars as pl

from tailwatch.alerts.incidents import incident_alerts
from tailwatch.alerts.ledger import ALERTS, INSTANT, Ledger
from tailwatch.alerts.model import Alert
from tailwatch.alerts.ports import End, Surroundings, port_alerts
from tailwatch.alerts.regressions import regression_alert
from tailwatch.alerts.wording import alert_id, linked
from tailwatch.monitor.tick import Tick
from tailwatch.options import Kind
from tailwatch.store.results import Item
from tailwatch_pipelines.history import LATEST, Span, merge_spans
from tailwatch_pipelines.incidents.results import Event, Incident
from tailwatch_pipelines.regressions.results import Regression

# Spans closer than this are read in one query.
QUERY_GAP = timedelta(hours=1)


def record(tick: Tick, drafts: Sequence[Alert], known: Sequence[Alert] = ()) -> None:
    """Store the drafts, and withdraw the known alerts that none of them continues."""
    ledger, kept = Ledger(tick.store), {draft.id for draft in drafts}
    ledger.save([linked(draft, tick.settings) for draft in drafts])
    ledger.withdraw([alert for alert in known if alert.id not in kept and alert.members], tick.watermark)


def revise_incidents(tick: Tick, changed: Sequence[Incident], orphans: Sequence[Alert]) -> None:
    ids = {incident.id for incident in changed}
    nearby = _alerts_in(tick, "incident", map(period, changed))
    moved = Ledger(tick.store).get(alert_id("incident", id) for id in ids).values()
    own = {alert.id: alert for alert in [*nearby, *moved] if alert.incident_id in ids}
    taken = {alert.id for alert in moved if alert.members}
    record(tick, incident_alerts(changed, [*own.values(), *orphans], taken), orphans)


def revise_regressions(
    tick: Tick, changed: Sequence[Regression], orphans: Sequence[Alert], firing: Sequence[Alert]
) -> None:
    lasts = timedelta(days=tick.settings.alerts.regression_days)
    overdue = [alert.start for alert in firing if alert.kind == "regression" and alert.start + lasts <= tick.watermark]
    times = [*(verdict.time for verdict in changed), *overdue]
    # A verdict can undo those before it, and be undone by those after it.
    reach = merge_spans(Span(time - lasts, time + INSTANT) for time in times)
    around = _results_in(tick, "regressions", Regression, (span.widened(timedelta(), lasts) for span in reach))
    verdicts = [verdict for verdict in around if any(span.start <= verdict.time < span.end for span in reach)]
    drafts = [regression_alert(v, around, tick.watermark, lasts) for v in verdicts if v.verdict == "regression"]
    known = Ledger(tick.store).get(alert_id("regression", verdict.id) for verdict in verdicts)
    record(tick, drafts, [*known.values(), *orphans])


def revise_ports(tick: Tick, spans: Iterable[Span], orphans: Sequence[Alert]) -> None:
    """Regroup the harmful events in `spans`, with the rest of the alerts that they are in."""
    options = tick.settings.alerts
    reach = timedelta(seconds=max(options.group_seconds, options.event_hold_seconds))
    spans = [span.widened(reach, reach) for span in spans]
    events = {event.id: event for event in _results_in(tick, "events", Event, spans) if event.harmful}
    known = {alert.id: alert for alert in [*_alerts_in(tick, "port", spans), *orphans]}
    others = {member for alert in known.values() for member in alert.members} - events.keys()
    events |= {event.id: event for event in tick.store.results.among("events", Event, others)}
    if not events and not known:
        return
    during = [period(event).widened(reach, reach) for event in events.values()]
    around = Surroundings(
        incidents=_results_in(tick, "incidents", Incident, during),
        peers=_peers(tick, list(events.values())),
        heard=_heard(tick, {event.device for event in events.values()}),
        watermark=tick.watermark,
        now=tick.now,
        options=options,
    )
    record(tick, port_alerts(list(events.values()), list(known.values()), around), list(known.values()))


def period(item: Incident | Event | Alert) -> Span:
    return Span(item.start, (item.end or LATEST) + INSTANT)


def _results_in(tick: Tick, kind: str, model: type[Item], spans: Iterable[Span]) -> list[Item]:
    found = (
        item for span in merge_spans(spans, QUERY_GAP) for item in tick.store.results.overlapping(kind, model, span)
    )
    return list({vars(item)["id"]: item for item in found}.values())


def _alerts_in(tick: Tick, kind: Kind, spans: Iterable[Span]) -> list[Alert]:
    return [alert for alert in _results_in(tick, ALERTS, Alert, spans) if alert.kind == kind]


def _peers(tick: Tick, events: Sequence[Event]) -> dict[End, End]:
    peers = {
        (event.device, event.port): tick.history.fabric(event.start).peer((event.device, event.port))
        for event in events
        if event.port
    }
    return {port: peer for port, peer in peers.items() if peer}


def _heard(tick: Tick, devices: set[str]) -> dict[str, datetime]:
    """By the names that events use, however the sources spell them."""
    if not devices:
        return {}
    sources = tick.history.renamed(tick.store.sources.frame()).filter(pl.col("device").is_in(list(devices)))
    return dict(sources.group_by("device").agg(pl.col("latest").max()).iter_rows())
