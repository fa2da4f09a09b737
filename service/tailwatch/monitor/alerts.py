"""Brings the alerts up to date with the other analyses' results and with the clock.

Each step compares what is stored with what should be, so a turn that a crash cuts short is simply done again.
"""

from collections.abc import Iterable, Sequence
from datetime import datetime, timedelta
from weakref import WeakKeyDictionary

import polars as pl

from tailwatch.alerts import telemetry
from tailwatch.alerts.freshness import Freshness
from tailwatch.alerts.groups import FINDINGS, Grouping, Member, finding_member, regrouped
from tailwatch.alerts.incidents import DEATH_FIRES, incident_alerts
from tailwatch.alerts.ledger import ALERTS, INSTANT, Ledger
from tailwatch.alerts.model import Alert
from tailwatch.alerts.outbox import Outbox
from tailwatch.alerts.ports import End, Surroundings, port_alerts
from tailwatch.alerts.regressions import regression_alert
from tailwatch.alerts.wording import alert_id, linked
from tailwatch.monitor.rollouts import changed_devices, devices_in_scope
from tailwatch.monitor.tick import Tick
from tailwatch.options import Kind
from tailwatch.store.results import Item
from tailwatch.store.store import Store
from tailwatch_pipelines.history import EARLIEST, LATEST, Span, merge_spans
from tailwatch_pipelines.incidents.results import Event, Incident
from tailwatch_pipelines.regressions.results import Regression
from tailwatch_pipelines.reports.results import Finding

CURSOR_KEY = "alerts/read_through"
WATCHED = ("incidents", "events", "regressions", "findings")
# How often the things that only time can change are looked at.
REVIEW = timedelta(seconds=10)
# Spans closer than this are read in one query.
QUERY_GAP = timedelta(hours=1)


def update(tick: Tick) -> None:
    if tick.store not in _watches:
        _watches[tick.store] = _Watch(tick)
    _watches[tick.store].update(tick)


class _Watch:
    """What is remembered of one store from turn to turn."""

    def __init__(self, tick: Tick) -> None:
        saved = tick.store.state.get(CURSOR_KEY)
        # Results written before this wall-clock time have their alerts.
        self._cursor = datetime.fromisoformat(saved.decode()) if saved else EARLIEST
        # The versions of each kind of result, and their deletions, that the alerts reflect.
        self._versions: dict[str, int] = {}
        self._deletions: dict[str, int] = {}
        # The version of the sources, if every one of them was streaming at the last review.
        self._all_streaming: int | None = None
        self._reviewed = EARLIEST
        self._watermark = EARLIEST
        self._streams = telemetry.Streams(tick.store.state, tick.now)
        self._freshness = Freshness()
        self._failing_since: dict[str, datetime] = {}

    def update(self, tick: Tick) -> None:
        ledger = Ledger(tick.store)
        if tick.now < self._cursor:  # The clock was set back.
            self._cursor = tick.now - timedelta(hours=1)
        review = abs(tick.now - self._reviewed) >= REVIEW
        self._follow_results(tick, ledger, review)
        if review:
            self._watch_telemetry(tick, ledger.firing())
            self._reviewed = tick.now
        firing = ledger.apply_silences()
        unsent = [alert for alert in firing if not alert.live]
        if live := unsent and self._freshness.going_on(unsent, tick.now, _analysed(tick), tick.settings.alerts):
            ledger.save([alert.model_copy(update={"live": True}) for alert in live])
            firing = ledger.firing()
        Outbox(tick.store).announce(firing, tick.now, tick.settings.alerts)

    def _follow_results(self, tick: Tick, ledger: Ledger, review: bool) -> None:
        results = tick.store.results
        versions, deletions = (
            {kind: count(kind) for kind in WATCHED} for count in (results.version, results.deletions)
        )
        written = {kind for kind in WATCHED if versions[kind] != self._versions.get(kind)}
        thinned = {kind for kind in WATCHED if deletions[kind] != self._deletions.get(kind)}
        moved_on = review and tick.watermark != self._watermark
        if written or review:
            self._revise(tick, ledger, written, thinned, moved_on)
        if written:
            tick.store.state.put(CURSOR_KEY, tick.now.isoformat().encode())
            self._cursor = tick.now
        self._versions, self._deletions = versions, deletions
        if review:
            self._watermark = tick.watermark

    def _revise(self, tick: Tick, ledger: Ledger, written: set[str], thinned: set[str], moved_on: bool) -> None:
        def changed(kind: str, model: type[Item]) -> list[Item]:
            return tick.store.results.written_since(kind, model, self._cursor) if kind in written else []

        def orphaned(alert_kind: str, kind: str) -> list[Alert]:
            return ledger.orphaned(alert_kind, kind) if kind in thinned else []

        firing = ledger.firing()
        incidents, orphans = changed("incidents", Incident), orphaned("incident", "incidents")
        # The alert of a death runs out by the clock.
        due = {one.incident_id for one in firing if one.last_seen and one.last_seen + DEATH_FIRES <= tick.now}
        due -= {one.id for one in incidents}
        incidents += [one for one in tick.store.results.among("incidents", Incident, filter(None, due)) if one.end]
        revised: list[Incident | Alert] = [*incidents, *orphans]
        spans = [
            *(Span(item.start, (item.end or tick.watermark) + INSTANT) for item in revised),
            *(Span(event.start, event.start + INSTANT) for event in changed("events", Event)),
            # A hold runs out, and an event outlasts its incident, without anything being written.
            *(Span(alert.start, alert.start + INSTANT) for alert in firing if alert.kind == "port"),
            *([Span(tick.watermark, tick.watermark + INSTANT)] if moved_on else []),
        ]
        # First, because a crash after withdrawing an incident's alert would forget when that incident was.
        _revise_ports(tick, spans, orphaned("port", "events"))
        _revise_incidents(tick, incidents, orphans)
        _revise_regressions(tick, changed("regressions", Regression), orphaned("regression", "regressions"), firing)
        if "findings" in written:
            findings = tick.store.results.overlapping("findings", Finding)
            members = [finding_member(finding, tick.watermark) for finding in findings]
            _regroup(tick, FINDINGS, members, firing, tick.watermark)

    def _watch_telemetry(self, tick: Tick, firing: Sequence[Alert]) -> None:
        store, options = tick.store, tick.settings.alerts
        version, oldest = store.sources.version, store.sources.oldest_arrival()
        all_heard = oldest is None or (tick.now - oldest).total_seconds() <= options.silent_seconds
        if not (all_heard and version == self._all_streaming):
            sources = store.sources.frame()
            silent = finished = self._streams.falling_silent(sources, tick.now, options)
            if silent.height:
                slack = timedelta(seconds=options.silent_seconds / 2)
                finished = telemetry.finished(silent, sources, _tenancies(tick, silent, sources, slack), slack)
            self._streams.update(store.state, sources, silent, finished, options)
            _regroup(tick, telemetry.SILENT_SOURCES, self._streams.lost(), firing, tick.now)
            self._all_streaming = version if self._streams.all_stream(sources) else None
        _regroup(tick, telemetry.KAFKA_LOSSES, telemetry.kafka_losses(store.state, tick.now), firing, tick.now)
        _regroup(tick, telemetry.STORE_LOSSES, telemetry.store_losses(store.damage.losses()), firing, tick.now)
        self._failing_since = {part: self._failing_since.get(part, tick.now) for part in tick.problems}
        failures = telemetry.failures(tick.problems, self._failing_since, tick.now)
        _regroup(tick, telemetry.FAILURES, failures, firing, tick.now)


_watches: WeakKeyDictionary[Store, _Watch] = WeakKeyDictionary()


def _analysed(tick: Tick) -> datetime | None:
    """How far incidents have been looked for. That analysis may rest for minutes, and a port's alert waits for it."""
    reached = tick.store.journal.place("incidents").watermark
    return tick.store.watermark() if reached == EARLIEST else reached


def _tenancies(tick: Tick, silent: pl.DataFrame, sources: pl.DataFrame, slack: timedelta) -> pl.DataFrame:
    """Those since the first silent source stopped, under each host's name and as its sources spell it."""
    held = tick.history.tenancies(Span(silent.select(pl.col("latest").min()).item() - 2 * slack))
    spellings = tick.history.renamed(sources.select("device", sent="device").unique()).rename({"device": "host"})
    respelled = held.join(spellings.filter(pl.col("host") != pl.col("sent")), on="host")
    return pl.concat([held, respelled.with_columns(host="sent").drop("sent")])


def _regroup(tick: Tick, grouping: Grouping, members: Iterable[Member], firing: Sequence[Alert], now: datetime) -> None:
    window, ledger = timedelta(seconds=tick.settings.alerts.group_seconds), Ledger(tick.store)
    record(tick, regrouped(grouping, members, firing, now=now, window=window, exists=lambda id: bool(ledger.get([id]))))


def record(tick: Tick, drafts: Sequence[Alert], known: Sequence[Alert] = ()) -> None:
    """Store the drafts, and withdraw the known alerts that none of them continues."""
    ledger, kept = Ledger(tick.store), {draft.id for draft in drafts}
    ledger.save([linked(draft, tick.settings) for draft in drafts])
    ledger.withdraw([alert for alert in known if alert.id not in kept and alert.members], tick.watermark)


def _revise_incidents(tick: Tick, changed: Sequence[Incident], orphans: Sequence[Alert]) -> None:
    ids = {incident.id for incident in changed}
    nearby = _alerts_in(tick, "incident", map(period, changed))
    moved = Ledger(tick.store).get(alert_id("incident", id) for id in ids).values()
    own = {alert.id: alert for alert in [*nearby, *moved] if alert.incident_id in ids}
    taken = {alert.id for alert in moved if alert.members}
    limits = tick.settings.incidents
    drafts = incident_alerts(
        changed, [*own.values(), *orphans], taken, tick.now, limits.gpu_hour_price, limits.currency
    )
    for draft, incident in zip(drafts, changed, strict=True):
        if incident.cause == "change" and not draft.places:
            draft.places = [[device] for device in changed_devices(tick, incident)]
    record(tick, drafts, orphans)


def _revise_regressions(
    tick: Tick, changed: Sequence[Regression], orphans: Sequence[Alert], firing: Sequence[Alert]
) -> None:
    lasts = timedelta(days=tick.settings.alerts.regression_days)
    overdue = [alert.start for alert in firing if alert.kind == "regression" and alert.start + lasts <= tick.watermark]
    times = [*(verdict.time for verdict in changed), *overdue]
    # A verdict can undo those before it, and be undone by those after it.
    reach = merge_spans(Span(time - lasts, time + INSTANT) for time in times)
    around = _results_in(tick, "regressions", Regression, (span.widened(timedelta(), lasts) for span in reach))
    verdicts = [verdict for verdict in around if any(span.start <= verdict.time < span.end for span in reach)]
    worse = [verdict for verdict in verdicts if verdict.verdict == "regression"]
    drafts = [regression_alert(verdict, around, tick.watermark, lasts) for verdict in worse]
    for draft, verdict in zip(drafts, worse, strict=True):
        # A scope may be a glob or a job, and maintenance is planned on devices.
        if verdict.change and (devices := devices_in_scope(tick, draft.jobs, verdict.change.scope, verdict.time)):
            draft.places = [[device] for device in devices]
    known = Ledger(tick.store).get(alert_id("regression", verdict.id) for verdict in verdicts)
    record(tick, drafts, [*known.values(), *orphans])


def _revise_ports(tick: Tick, spans: Iterable[Span], orphans: Sequence[Alert]) -> None:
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
        hosts={one.device for one in events.values() if tick.history.fabric(one.start).is_host(one.device)},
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
