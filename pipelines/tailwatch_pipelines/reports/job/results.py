"""A job's report, as the command and the API give it."""

from datetime import datetime
from typing import Literal

from pydantic import BaseModel, Field

from tailwatch_pipelines.history import LATEST, Span
from tailwatch_pipelines.incidents.results import Culprit, Death, Incident
from tailwatch_pipelines.reports.results import Gap
from tailwatch_pipelines.seen import Seen

State = Literal["healthy", "slow", "hung", "failed", "unknown"]
Answer = Literal["yes", "no", "unknown"]
Trouble = Literal["slow", "hung", "failed"]


class Brief(BaseModel):
    """What an attempt's incidents and its scheduler say of it."""

    # Null is less than healthy: only the report checks how much of the job was seen.
    trouble: Trouble | None
    causes: list[str]
    incidents: int
    lost_gpu_seconds: float
    # Its loss is counted as if it had one GPU.
    gpus_unknown: bool


class Attempt(BaseModel):
    """One unbroken run under a job's id. A requeue, or a later job with the same id, is another."""

    job: str
    # From 1, in order of time.
    attempt: int
    start: datetime
    # Null while the scheduler has given no end. With no placement, it is the job's last sign of life.
    end: datetime | None
    # Whether it has step times or collectives.
    timed: bool
    # Only in the list of jobs.
    brief: Brief | None = Field(default=None, exclude_if=lambda brief: brief is None)

    @property
    def span(self) -> Span:
        return Span(self.start, self.end or LATEST)


class Entry(BaseModel):
    """One line of the timeline."""

    time: datetime
    kind: Literal["job", "incident", "event", "change", "failure"]
    device: str | None = None
    summary: str


class Restart(BaseModel):
    """From the last progress of one run under a job's id to the first of the next, or between their allocations."""

    stopped: datetime
    resumed: datetime
    seconds: float


class JobVerdict(BaseModel):
    """What a change, or a shift that nobody announced, did to this job."""

    id: str
    time: datetime
    verdict: str
    summary: str


class JobReport(Attempt):
    summary: str
    # Where and when it ran, in a line.
    description: str
    state: State
    # Whether the fabric cost it time.
    network: Answer
    hosts: list[str]
    gpus: int | None
    # Null where the state is unknown. Where `gpus` is null, it is in seconds of the whole job.
    lost_gpu_seconds: float | None
    # The origin of what killed it or still slows it, or else of its costliest incident.
    culprit: Culprit | None
    # Those first, and then the costliest for this job. Their own figures are for all the jobs that they slowed.
    incidents: list[Incident]
    timeline: list[Entry]
    ruled_out: list[str]
    not_seen: list[Gap]
    # Every run under this id, this one too.
    attempts: list[Attempt]
    # What to do about a job that failed or hung.
    next_step: str | None = None
    # This attempt's, oldest first, each with the work that it lost and its restart.
    deaths: list[Death] = []
    # Of all its attempts.
    restarts: list[Restart] = []
    verdicts: list[JobVerdict] = []
    # How much of its time, links and GPUs had data. `not_seen` has the fixes.
    seen: list[Seen] = []
