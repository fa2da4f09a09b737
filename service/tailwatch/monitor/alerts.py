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
from tailwatch.alerts.ledger import INSTANT, Ledger
from tailwatch.alerts.model import Alert
from tailwatch.alerts.outbox import Outbox
from tailwatch.monitor import raising
from tailwatch.monitor.tick import Tick
from tailwatch.store.results import Item
from tailwatch.store.store import Store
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
        # The versions of each kind of result, and their deletions, that the alerts reflect.
        self._versions: dict[str, int] = {}
        self._deletions: dict[str, int] = {}
        # The version of the sources, if every one of them was streaming at the last review.
        self._all_streaming: int | None = None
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
        revised: list[Incident | Alert] = [*incidents, *orphans]
        spans = [
            *(Span(item.start, (item.end or tick.watermark) + INSTANT) for item in revised),
            *(Span(event.start, event.start + INSTANT) for event in changed("events", Event)),
            # A hold runs out, and an event outlasts its incident, without anything being written.
            *(Span(alert.start, alert.start + INSTANT) for alert in firing if alert.kind == "port"),
            *([Span(tick.watermark, tick.watermark + INSTANT)] if moved_on else []),
        ]
        # First, because a crash after withdrawing an incident's alert would forget when that incident was.
        raising.revise_ports(tick, spans, orphaned("port", "events"))
        raising.revise_incidents(tick, incidents, orphans)
        raising.revise_regressions(
            tick, changed("regressions", Regression), orphaned("regression", "regressions"), firing
        )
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
    raising.record(
        tick, regrouped(grouping, members, firing, now=now, window=window, exists=lambda id: bool(ledger.get([id])))
    )
