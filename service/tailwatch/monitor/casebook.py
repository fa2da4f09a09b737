"""Keeps each episode with its diagnosis, and diagnoses again only when its evidence changed."""

from dataclasses import replace
from datetime import datetime, timedelta
from functools import lru_cache, partial

from tailwatch.monitor.pace import Stretch, buckets
from tailwatch.monitor.pieces import MINUTE, floor_to, overlap
from tailwatch.monitor.tick import Tick
from tailwatch_pipelines.history import LATEST, Span, merge_spans
from tailwatch_pipelines.incidents.cases import DRIFT_SECONDS, Case, Diagnosis, examined, windows
from tailwatch_pipelines.incidents.course import Course, horizon
from tailwatch_pipelines.incidents.diagnosis import diagnose_slowdown
from tailwatch_pipelines.incidents.episodes import Episode, moment
from tailwatch_pipelines.incidents.following import FORGET_SECONDS
from tailwatch_pipelines.incidents.hangs import diagnose_stall
from tailwatch_pipelines.incidents.peers import diagnose_opening
from tailwatch_pipelines.incidents.release import released_at
from tailwatch_pipelines.incidents.scene import Scene
from tailwatch_pipelines.incidents.slowdowns import OLDEST_REFERENCE_SECONDS
from tailwatch_pipelines.records import SAMPLE_RECORDS

CASES = "incident_cases"
DIAGNOSES = {"slowdown": diagnose_slowdown, "stall": diagnose_stall, "opening": diagnose_opening}
# A case's evidence lies at most this far after it, or this far before.
EVIDENCE_AFTER = timedelta(minutes=5)
EVIDENCE_BEFORE = timedelta(seconds=OLDEST_REFERENCE_SECONDS + DRIFT_SECONDS) + EVIDENCE_AFTER

# A case as it was and as it is. None where it is new, or withdrawn.
Revision = tuple[Case | None, Case | None]


class Casebook:
    """One turn's work on the cases. Nothing is stored until `save`, so a crash repeats all of it."""

    def __init__(self, tick: Tick, scene: Scene, moved: list[Span]) -> None:
        """`moved` are the stretches whose cabling, placements or pace changed."""
        self._tick, self._limits = tick, tick.settings.incidents
        self._scene, self._pace = scene, lru_cache(8)(partial(buckets, tick))
        self._expired = tick.store.expired_through()
        lead = timedelta(seconds=self._limits.change_lead_seconds)
        samples = [span for record in SAMPLE_RECORDS for span in tick.changed.get(record, [])]
        changes = [span.widened(MINUTE, lead) for span in tick.changed.get("changes", [])]
        self._changed = merge_spans([*samples, *changes, *moved])
        self._stored: dict[str, Case] = {}
        self._episodes: dict[str, Episode | None] = {}
        for span in merge_spans(self._changed, EVIDENCE_BEFORE):
            self._load(span.widened(EVIDENCE_AFTER, EVIDENCE_BEFORE))

    def note(self, stretch: Stretch) -> None:
        """Take a stretch's episodes in place of those that were noticed in it before."""
        for case in self._load(stretch.span):
            if stretch.span.start <= moment(case.episode.noticed) < stretch.span.end and case.diagnosed > self._expired:
                self._episodes.setdefault(case.id, None)
        for episode in stretch.episodes:
            goes_on = episode.end is None and episode.job in stretch.followed
            known = episode.id in self._stored or episode.id in self._episodes
            if not known and moment(episode.noticed) < stretch.span.start:
                if goes_on and episode.kind != "slowdown":
                    continue  # It was examined long ago, and nothing was found.
                if stored := self._tick.store.results.get(CASES, Case, episode.id):
                    self._stored[episode.id] = stored
            later_word = self._stored.get(episode.id) if goes_on and stretch.as_before else None
            self._episodes[episode.id] = later_word.episode if later_word else episode

    def revisions(self) -> list[Revision]:
        episodes = {id: case.episode for id, case in self._stored.items()} | self._episodes
        revised: list[Revision] = []
        for id, episode in sorted(episodes.items(), key=lambda item: item[1].start if item[1] else 0):
            old = self._stored.get(id)
            new = self._revised(old, episode) if episode else None
            if new != old:
                revised.append((old, new))
        return revised

    def save(self, revisions: list[Revision]) -> None:
        self._tick.store.results.put(CASES, [new for _, new in revisions if new])
        self._tick.store.results.delete(CASES, [old.id for old, new in revisions if old and not new])

    def _load(self, span: Span) -> list[Case]:
        cases = self._tick.store.results.overlapping(CASES, Case, span)
        self._stored |= {case.id: case for case in cases}
        return cases

    def _revised(self, old: Case | None, episode: Episode) -> Case:
        watermark, during = self._tick.watermark, windows(episode, self._limits)[1]
        complete = watermark >= during.end
        if old and not self._is_stale(old, episode, complete):
            diagnosis, diagnosed, traced = old.diagnosis, old.diagnosed, old.traced_until
        else:
            # A slowdown is urgent. An opening is examined once, when all its rows are there.
            waits = episode.kind == "opening" and not complete
            diagnosis = Diagnosis() if waits else DIAGNOSES[episode.kind](episode, self._scene)
            diagnosed, traced = self._tick.now, None
        matters = bool(diagnosis.findings) or episode.kind == "slowdown"
        released, watched = self._watch(old, episode) if matters else (None, None)
        if episode.kind == "stall":
            ends = [
                episode.end,
                released.timestamp() if released else None,
                watermark.timestamp() if matters else episode.noticed,
            ]
            episode = replace(episode, last_seen=min(filter(None, ends)))
        end = self._end(episode, released) if matters else during.end if complete else None
        if diagnosed > self._expired and (diagnosis.findings or episode.assured_rise >= self._limits.least_rise):
            diagnosis, traced = self._traced(episode, diagnosis, traced, horizon(episode, end, watermark))
        return Case(
            id=episode.id,
            start=moment(episode.start),
            end=end and max(end, moment(episode.noticed), during.end),
            episode=episode,
            diagnosis=diagnosis,
            diagnosed=diagnosed,
            complete=complete,
            released=released,
            watched_until=watched,
            traced_until=traced,
        )

    def _traced(
        self, episode: Episode, diagnosis: Diagnosis, traced: datetime | None, until: datetime
    ) -> tuple[Diagnosis, datetime]:
        start = moment(episode.start)
        changed = [span.widened(timedelta(), 2 * MINUTE) for span in self._changed]
        resume = min([traced or start, *(span.start for span in changed if span.end > start)])
        if resume >= until and traced == until:
            return diagnosis, until
        return Course(episode, self._scene, self._pace).extend(diagnosis, resume, until), until

    def _is_stale(self, old: Case, episode: Episode, complete: bool) -> bool:
        if old.diagnosed <= self._expired:
            return False
        moved = windows(old.episode, self._limits) != windows(episode, self._limits) or old.complete != complete
        return moved or any(overlap(span, self._changed) for span in examined(episode, self._limits))

    def _watch(self, old: Case | None, episode: Episode) -> tuple[datetime | None, datetime | None]:
        """When the case's job was seen to be gone, if it is silent, and how far that has now been looked for."""
        watermark, stalled = self._tick.watermark, episode.kind == "stall"
        silent_since = moment(episode.start if stalled else episode.last_seen)
        if not stalled and (episode.end or (watermark - silent_since).total_seconds() < self._limits.hang_seconds):
            return None, None
        start = silent_since
        if old and old.watched_until and (stalled or old.episode.last_seen == episode.last_seen):
            unread = Span(silent_since - MINUTE, old.released + MINUTE if old.released else LATEST)
            starts = [span.start for span in self._changed if overlap(span, [unread])]
            if old.released and (not starts or old.diagnosed <= self._expired):
                return old.released, old.watched_until
            start = floor_to(max(min([old.watched_until, *starts]), silent_since), MINUTE)
        released = released_at(episode, self._scene, silent_since, start)
        return released, released or watermark

    def _end(self, episode: Episode, released: datetime | None) -> datetime | None:
        if episode.end:
            return moment(episode.end)
        faint = episode.kind == "slowdown" and episode.assured_rise < self._limits.least_rise
        forgotten = self._tick.watermark.timestamp() - episode.last_seen > FORGET_SECONDS
        return released or (moment(episode.last_seen) if faint and forgotten else None)
