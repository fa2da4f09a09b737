"""An episode with its diagnosis, as it is kept between turns of the monitor."""

from datetime import datetime, timedelta
from typing import Literal

from pydantic import BaseModel

from tailwatch_pipelines.fabric.cabling import Port
from tailwatch_pipelines.fabric.model import Worker
from tailwatch_pipelines.history import Span
from tailwatch_pipelines.incidents.episodes import Episode, moment
from tailwatch_pipelines.incidents.pace import BUCKET_SECONDS
from tailwatch_pipelines.incidents.results import Cause, Correlation, Culprit, Evidence, Hop
from tailwatch_pipelines.incidents.thresholds import IncidentThresholds

# An onset may be placed this much too late, so the healthy stretch ends earlier.
ONSET_DOUBT_SECONDS = 10
# Jobs that slow down together get the same windows, and share the work on the counters.
WINDOW_GRID_SECONDS = 10
LEAST_WINDOW_SECONDS = 30
STEPS_TO_COMPARE = 6
DRIFT_SECONDS = 1800


class Trail(BaseModel):
    """How a series of the evidence goes on after the stretch that was examined."""

    series: str
    # The time of its last point in that stretch.
    since: datetime
    source: Literal["slowness", "waiting", "steps", "activity", "port"]
    bucket_seconds: float = BUCKET_SECONDS
    # What its values are a share of: the ranks that report, or the GPUs' usual activity.
    scale: float = 1.0
    column: str = ""
    port: Port | None = None
    workers: list[Worker] = []


class Finding(BaseModel):
    cause: Cause
    # Findings of different jobs with the same key are one fault.
    key: str
    confidence: float
    headline: str
    # Its part of the episode's cost.
    share: float = 1.0
    culprits: list[Culprit] = []
    path: list[Hop] = []
    evidence: list[Evidence] = []
    correlation: Correlation | None = None
    # The switches that it disturbs.
    reach: list[str] = []
    trails: list[Trail] = []


class Diagnosis(BaseModel):
    findings: list[Finding] = []
    evidence: list[Evidence] = []
    trails: list[Trail] = []
    ruled_out: list[str] = []
    not_checked: list[str] = []
    # The job's first-hop switches, and its GPUs (0 if unknown) and reporting ranks.
    leaves: list[str] = []
    gpus: int = 0
    ranks: int = 0
    # The share of its ranks' collective records that arrived.
    coverage: float = 1.0
    # False where the time went into the hosts, so that no network fault can be the reason.
    network_possible: bool = True
    # Its only reason is a neighbour that started, or changed its mix.
    crowded: bool = False
    # For an opening: the GPU-seconds that it loses each second, and how much longer its collectives take.
    loss_rate: float = 0.0
    slowdown: float | None = None


class Case(BaseModel):
    id: str
    start: datetime
    # Until when it can matter to an incident.
    end: datetime | None
    episode: Episode
    diagnosis: Diagnosis
    # Wall-clock time. Once the samples of that time have expired, the diagnosis is final.
    diagnosed: datetime
    # Whether the watermark has passed the stretch that is examined.
    complete: bool
    # When its silent job was seen to be gone, and how far that has been looked for.
    released: datetime | None = None
    watched_until: datetime | None = None
    # How far the series of its evidence have been carried on.
    traced_until: datetime | None = None

    @property
    def can_be_reported(self) -> bool:
        return bool(self.diagnosis.findings) or self.episode.kind == "slowdown"


def windows(episode: Episode, limits: IncidentThresholds) -> tuple[Span, Span]:
    """The healthy stretch before an episode, and the stretch of it that is examined. Neither grows with it."""
    length = max(limits.evidence_seconds, STEPS_TO_COMPARE * episode.spacing_seconds)
    healthy_end = _on_grid(episode.healthy_until - ONSET_DOUBT_SECONDS)
    before = Span(moment(healthy_end - length), moment(healthy_end))
    if episode.kind == "stall":
        return before, Span(moment(episode.start), moment(episode.noticed))
    start = _on_grid(episode.start + WINDOW_GRID_SECONDS / 2)
    if episode.kind == "opening":
        # Its first buckets are left to the warm-up.
        start, length = episode.noticed, max(2 * LEAST_WINDOW_SECONDS, STEPS_TO_COMPARE * episode.spacing_seconds)
    least = start + max(LEAST_WINDOW_SECONDS, STEPS_TO_COMPARE / 2 * episode.spacing_seconds)
    ends = [max(time, least) for time in (episode.end, episode.worsened) if time]
    return before, Span(moment(start), moment(min([start + length, *ends])))


def long_before(episode: Episode, limits: IncidentThresholds) -> Span | None:
    """An earlier healthy stretch. A fault that crept in was already there just before its slowdown showed."""
    before = windows(episode, limits)[0]
    start = _on_grid(max(before.start.timestamp() - DRIFT_SECONDS, episode.first_seen))
    earlier = Span(moment(start), moment(start + before.seconds))
    return earlier if earlier.end <= before.start else None


def examined(episode: Episode, limits: IncidentThresholds) -> list[Span]:
    """Rows that arrive in these stretches can change the diagnosis."""
    before, during = windows(episode, limits)
    margin = timedelta(seconds=limits.evidence_seconds)
    if episode.kind == "opening":
        return [during.widened(margin, timedelta(seconds=ONSET_DOUBT_SECONDS))]
    healthy = filter(None, (before, long_before(episode, limits)))
    return [span.widened(margin, margin / 3) for span in (*healthy, during)]


def _on_grid(time: float) -> float:
    return time // WINDOW_GRID_SECONDS * WINDOW_GRID_SECONDS
