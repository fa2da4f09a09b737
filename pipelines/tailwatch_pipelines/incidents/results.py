"""Events and incidents, as the API gives them and the store keeps them."""

from datetime import datetime, timedelta
from typing import Literal

from pydantic import BaseModel

from tailwatch_pipelines.conditions.events import Event as Event
from tailwatch_pipelines.conditions.surroundings import Cause as Cause
from tailwatch_pipelines.history import Span
from tailwatch_pipelines.seen import Seen

# Whose fault a death was. A rank that stopped on a host with no sign of a fault is `unknown`.
Blame = Literal["gpu", "host", "network", "program", "unknown"]
Action = Literal["restart", "reset", "drain", "fix_code"]


class Culprit(BaseModel):
    device: str | None
    port: str | None = None
    rank: int | None = None
    peer_device: str | None = None
    peer_port: str | None = None
    queue: str | None = None
    host: str | None = None
    gpu: int | None = None
    role: Literal["origin", "suspect", "victim"] = "origin"


class Series(BaseModel):
    """The numbers behind a piece of evidence. They are kept with the incident, so they outlive the raw data."""

    name: str
    kind: Literal["collectives", "network", "gpu"]
    unit: str
    times: list[datetime]
    values: list[float | None]


class Evidence(BaseModel):
    summary: str
    series: list[Series] = []


class Hop(BaseModel):
    """One link on the way from the origin to a victim."""

    device: str
    port: str
    peer_device: str
    peer_port: str


class Correlation(BaseModel):
    """How closely the culprit's signal and the GPUs' idle time moved together."""

    coefficient: float
    lag_seconds: float
    signal: str
    # The coarser of the two sources' sampling periods. The lag is no finer than this.
    resolution_seconds: float | None = None


class Interval(BaseModel):
    """A time in which one job was slow. While that lasts, `end` is the latest data that showed it."""

    job: str
    start: datetime
    end: datetime
    lost_gpu_seconds: float


class Moment(BaseModel):
    """One thing that happened as a job died."""

    time: datetime
    device: str | None = None
    summary: str


class Death(BaseModel):
    """How a job's run ended in a hang or a crash. The stall itself is the incident's cost."""

    job: str
    # When it stopped making progress, and when it was over, as far as is known.
    start: datetime
    end: datetime
    state: Literal["failed", "hung"]
    blame: Blame
    network: Literal["yes", "no", "unknown"]
    action: Action
    next_step: str
    hosts: list[str] = []
    # The work between the last checkpoint and `start`, and the time from `end` to the next step. Null where unknown.
    lost_work_seconds: float | None = None
    lost_work_gpu_seconds: float | None = None
    restart_seconds: float | None = None
    restart_gpu_seconds: float | None = None
    timeline: list[Moment] = []
    # False where its log has no times, so that it is dated when it was read.
    is_dated: bool = True

    def ends(self, attempt: Span) -> bool:
        """The attempt did not go on after it."""
        return self.restart_seconds is None or self.end + timedelta(seconds=self.restart_seconds) >= attempt.end


class Incident(BaseModel):
    """A sustained slowdown of one or more jobs, or a job's death, with one cause."""

    id: str
    start: datetime
    end: datetime | None
    jobs: list[str]
    slowdown: float | None
    lost_gpu_seconds: float
    lost_gpu_seconds_by_job: dict[str, float] = {}
    # A fault that comes and goes has many.
    intervals: list[Interval] = []
    # The jobs whose GPU count nothing gives. Their part of the cost is in seconds of the whole job.
    gpus_unknown: list[str] = []
    cause: Cause
    confidence: float
    summary: str = ""
    culprits: list[Culprit] = []
    path: list[Hop] = []
    evidence: list[Evidence] = []
    ruled_out: list[str] = []
    not_checked: list[str] = []
    correlation: Correlation | None = None
    # The latest data that showed the slowdown.
    last_seen: datetime | None = None
    runbook: str | None = None
    deaths: list[Death] = []
    # Of each job's ranks, GPUs and links, those that sent data while it lasted.
    seen: list[Seen] = []


class Explanation(BaseModel):
    """What slowed a job, as far as the data shows."""

    cause: Cause = "unexplained"
    # The same for every job that it slows. Null if it is unexplained.
    key: str | None = None
    # The keys of what may be the cause, but is not sure enough to name.
    doubts: list[str] = []
    confidence: float = 0
    headline: str = ""
    culprits: list[Culprit] = []
    path: list[Hop] = []
    evidence: list[Evidence] = []
    correlation: Correlation | None = None
    ruled_out: list[str] = []
    not_checked: list[str] = []
    seen: list[Seen] = []
    # Where there is no cause: the keys of the changes that reached the job then. None where that is not known.
    changes: list[str] | None = None


class Baseline(BaseModel):
    """When a slowdown began, and the healthy duration, in seconds, that it is measured against."""

    measure: str
    began: float
    duration: float


class Diagnosis(BaseModel):
    """One job's loss to one cause. An incident is made of those that share a culprit."""

    id: str
    job: str
    start: datetime
    end: datetime | None
    # A stall is a time without any progress. A slow start is judged against the job's other ranks, not its past.
    kind: Literal["slowdown", "stall", "slow start", "death"]
    explanation: Explanation
    intervals: list[Interval]
    slowdown: float | None
    # 0 if nothing says.
    gpus: int
    # Worth an incident by itself. Otherwise it only joins one.
    is_clear: bool
    # New samples between these times can change it.
    examined: tuple[datetime, datetime]
    baseline: Baseline | None = None
    incident: str | None = None
    death: Death | None = None

    @property
    def last_seen(self) -> datetime:
        return self.intervals[-1].end

    @property
    def lost_gpu_seconds(self) -> float:
        return sum(interval.lost_gpu_seconds for interval in self.intervals)
