"""Brings the alerts up to date with the other analyses' results and with the clock.

Each step compares what is stored with what should be, so a turn that a crash cuts short is simply done again.
"""

from collections.abc import Iterable, Sequence
from datetime import datetime, timedelta
from weakref import WeakKeyDictionary

import polars as pl

from tailwatch.alerts import audit, telemetry
from tailwatch.alerts.freshness import Freshness
from tailwatch.alerts.groups import Crowd, Member, regrouped
from tailwatch.alerts.ledger import INSTANT, Ledger, Stamp
from tailwatch.alerts.model import Alert
from tailwatch.alerts.outbox import Outbox
from tailwatch.monitor import raising
from tailwatch.monitor.tick import Tick
from tailwatch.store.results import Item
from tailwatch.store.store import Store
from tailwatch_pipelines.fabric.placement import tenancies
from tailwatch_pipelines.history import EARLIEST, Span
from tailwatch_pipelines.incidents.results import Event, Incident
from tailwatch_pipelines.regressions.results import Regression
from tailwatch_pipelines.reports.results import Finding

CURSOR_KEY = "alerts/read_through"
WATCHED = ("incidents", "events", "regressions", "findings")
# How often the things that only time can change are looked at.
REVIEW = timedelta(seconds=10)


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
        self._stamps: dict[str, Stamp] | None = None
        self._reviewed = EARLIEST
        self._watermark = EARLIEST
        self._streams = telemetry.Streams(tick.store.state, tick.now)
        self._freshness = Freshness()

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
        stamps = {kind: stamp for kind, stamp in ledger.stamps().items() if kind in WATCHED}
        written = {kind for kind, stamp in stamps.items() if stamp.written >= self._cursor}
        recounted = {kind for kind in WATCHED if self._stamps is None or _ids(stamps, kind) != _ids(self._stamps, kind)}
        moved_on = review and tick.watermark != self._watermark
        if written or recounted or review:
            self._revise(tick, ledger, written, recounted, moved_on)
        if written:
            tick.store.state.put(CURSOR_KEY, tick.now.isoformat().encode())
            self._cursor = tick.now
        self._stamps = stamps
        if review:
            self._watermark = tick.watermark

    def _revise(self, tick: Tick, ledger: Ledger, written: set[str], recounted: set[str], moved_on: bool) -> None:
        def changed(kind: str, model: type[Item]) -> list[Item]:
            return tick.store.results.written_since(kind, model, self._cursor) if kind in written else []

        def bereft(alert_kind: str, kind: str) -> list[Alert]:
            return ledger.bereft(alert_kind, kind) if kind in recounted else []

        firing = ledger.firing()
        incidents, orphans = changed("incidents", Incident), bereft("incident", "incidents")
        revised: list[Incident | Alert] = [*incidents, *orphans]
        spans = [
            *(Span(item.start, (item.end or tick.watermark) + INSTANT) for item in revised),
            *(Span(event.start, event.start + INSTANT) for event in changed("events", Event)),
            # A hold runs out, and an event outlasts its incident, without anything being written.
            *(Span(alert.start, alert.start + INSTANT) for alert in firing if alert.kind == "port"),
            *([Span(tick.watermark, tick.watermark + INSTANT)] if moved_on else []),
        ]
        # First, because a crash after withdrawing an incident's alert would forget when that incident was.
        raising.revise_ports(tick, spans, bereft("port", "events"))
        raising.revise_incidents(tick, incidents, orphans)
        raising.revise_regressions(
            tick, changed("regressions", Regression), bereft("regression", "regressions"), firing
        )
        if "findings" in written | recounted:
            findings = tick.store.results.overlapping("findings", Finding)
            members = [audit.finding_member(finding, tick.watermark) for finding in findings]
            _regroup(tick, audit.FINDINGS, members, firing, tick.watermark)

    def _watch_telemetry(self, tick: Tick, firing: Sequence[Alert]) -> None:
        store, options = tick.store, tick.settings.alerts
        sources = store.sources.frame()
        silent = finished = self._streams.falling_silent(sources, tick.now, options)
        if silent.height:
            # Sources go by their names as sent, which the scheduler may spell either way.
            placed = tenancies(pl.concat([store.read("placements"), tick.history.read("placements")]))
            finished = telemetry.finished(silent, sources, placed, timedelta(seconds=options.silent_seconds / 2))
        self._streams.update(store.state, sources, silent, finished, options)
        _regroup(tick, telemetry.SILENT_SOURCES, self._streams.lost(), firing, tick.now)
        _regroup(tick, telemetry.KAFKA_LOSSES, telemetry.kafka_losses(store.state, tick.now), firing, tick.now)


_watches: WeakKeyDictionary[Store, _Watch] = WeakKeyDictionary()


def _analysed(tick: Tick) -> datetime | None:
    """How far incidents have been looked for. That analysis may rest for minutes, and a port's alert waits for it."""
    reached = tick.store.journal.place("incidents").watermark
    return tick.store.watermark() if reached == EARLIEST else reached


def _ids(stamps: dict[str, Stamp], kind: str) -> int | None:
    return stamps[kind].ids if kind in stamps else None


def _regroup(tick: Tick, crowd: Crowd, members: Iterable[Member], firing: Sequence[Alert], now: datetime) -> None:
    window, ledger = timedelta(seconds=tick.settings.alerts.group_seconds), Ledger(tick.store)
    raising.record(
        tick, regrouped(crowd, members, firing, now=now, window=window, exists=lambda id: bool(ledger.get([id])))
    )
