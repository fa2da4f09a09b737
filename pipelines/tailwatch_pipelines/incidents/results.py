"""Events and incidents, as the API gives them and the store keeps them."""

from datetime import datetime
from typing import Literal

from pydantic import BaseModel

from tailwatch_pipelines.conditions.events import Event as Event

Cause = Literal[
    "pfc_storm", "congestion", "ecmp_imbalance", "link_errors", "link_degraded", "link_down",
    "straggler", "hang", "change", "unexplained",
]  # fmt: skip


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


class Incident(BaseModel):
    """A sustained slowdown of one or more jobs, with one cause."""

    id: str
    start: datetime
    end: datetime | None
    jobs: list[str]
    slowdown: float | None
    lost_gpu_seconds: float
    lost_gpu_seconds_by_job: dict[str, float] = {}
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
