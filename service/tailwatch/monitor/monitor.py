"""Gives each analysis its turn. Files and streams both pass through here, so they reach the same results."""

import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import structlog

from tailwatch.config import Settings
from tailwatch.health import Health
from tailwatch.monitor import alerts, audit, events, incidents, rollups
from tailwatch.monitor.tick import Tick
from tailwatch.monitor.verdicts import stage as verdicts
from tailwatch.store.journal import Place
from tailwatch.store.store import Store
from tailwatch_pipelines.executor import Executor
from tailwatch_pipelines.fabric.joined import JoinedHistory

log = structlog.get_logger(__name__)

# However costly an analysis is, its results are never staler than this.
LONGEST_REST_SECONDS = 120
# Longer than the usual 10 s between samples.
LONGEST_GAP_SECONDS = 12


@dataclass(frozen=True)
class Stage:
    name: str
    update: Callable[[Tick], None]
    # The share of the time that it may take while data keeps arriving. A costly turn earns a longer rest.
    share: float
    # It also has work to do when nothing has arrived.
    follows_the_clock: bool = False
    # It reads this analysis's results, so it goes no further in the data than that one has.
    after: str | None = None


ANALYSES = (
    Stage("rollups", rollups.update, share=0.05),
    Stage("incidents", incidents.update, share=0.2),
    Stage("events", events.update, share=0.08),
    Stage("regressions", verdicts.update, share=0.1, after="incidents"),
    Stage("audit", audit.update, share=0.03),
    Stage("alerts", alerts.update, share=0.1, follows_the_clock=True),
)


class Monitor:
    def __init__(
        self,
        store: Store,
        history: Callable[[], JoinedHistory],
        settings: Settings,
        executor: Executor,
        health: Health,
        analyses: Sequence[Stage] = ANALYSES,
    ) -> None:
        self._store = store
        self._history = history
        self._settings = settings
        self._executor = executor
        self._health = health
        self._analyses = analyses
        # Also held by whatever else rewrites the analyses' summaries.
        self.turn = threading.Lock()
        self._has_begun = False
        self._rests_until: dict[str, float] = {}
        self._last_serial, self._last_input = -1, 0.0
        self.last_turn_seconds: dict[str, float] = {}

    def catch_up(self, only: Sequence[str] | None = None) -> None:
        """Bring every result up to date with all that is stored. An analysis's failure is raised."""
        with self.turn:
            goal = self._goal()
            for analysis in self._analyses:
                if only is None or analysis.name in only:
                    self._run(analysis, goal)

    def tick(self) -> None:
        """Run the analyses that have rested. One that fails is reported, and gets the same changes again."""
        with self.turn:
            goal = self._goal()
            paused = self._input_has_paused(goal)
            for analysis in self._analyses:
                rested = time.monotonic() >= self._rests_until.get(analysis.name, 0)
                own_goal = self._reachable(analysis, goal)
                if rested or (paused and self._store.journal.place(analysis.name) != own_goal):
                    self._run_guarded(analysis, own_goal)

    def analysed(self) -> Place:
        """How far the slowest analysis has come."""
        return self._store.journal.slowest([analysis.name for analysis in self._analyses])

    def _goal(self) -> Place:
        store = self._store
        if not self._has_begun:
            store.journal.renaming(
                self._settings.identity.model_dump_json(exclude_defaults=True).encode(), store.clock()
            )
            self._has_begun = True
        return store.journal.goal(store.watermark)

    def _reachable(self, analysis: Stage, goal: Place) -> Place:
        if analysis.after is None or f"analysis {analysis.after}" in self._health.problems():
            return goal
        places = map(self._store.journal.place, (analysis.after, analysis.name))
        return max(places, key=lambda place: place.serial)

    def _input_has_paused(self, goal: Place) -> bool:
        """Once it has, a rest leaves time for nothing. The gap between two bursts of a busy stream is no pause."""
        if goal.serial != self._last_serial:
            self._last_serial, self._last_input = goal.serial, time.monotonic()
            return False
        return time.monotonic() - self._last_input >= min(2 * sum(self.last_turn_seconds.values()), LONGEST_GAP_SECONDS)

    def _run_guarded(self, analysis: Stage, goal: Place) -> None:
        part = f"analysis {analysis.name}"
        try:
            self._run(analysis, goal)
        except (KeyboardInterrupt, SystemExit):
            raise
        except BaseException as error:  # A polars panic is no Exception.
            if self._health.report(part, f"{type(error).__name__}: {error}"):
                log.exception("analysis failed", analysis=analysis.name)
        else:
            self._health.report(part, None)

    def _run(self, analysis: Stage, goal: Place) -> None:
        store = self._store
        changed = store.journal.changed(analysis.name, goal)
        if changed or analysis.follows_the_clock:
            started, now = time.monotonic(), store.clock()
            watermark = now if goal.watermark == Place().watermark else goal.watermark
            try:
                analysis.update(Tick(store, self._history(), self._settings, self._executor, now, watermark, changed))
            finally:
                seconds = self.last_turn_seconds[analysis.name] = time.monotonic() - started
                self._rests_until[analysis.name] = started + min(seconds / analysis.share, LONGEST_REST_SECONDS)
        store.journal.advance(analysis.name, goal)
