"""What the bottleneck report says, as the API gives it."""

from datetime import datetime
from typing import Literal

from pydantic import BaseModel

Bound = Literal["compute", "memory", "input", "communication", "unknown"]


class Shares(BaseModel):
    """Of the ranks' wall-clock time. Null is not measured."""

    compute: float | None = None
    # In collectives that cross nodes or may do so, with no compute beside them.
    communication: float | None = None
    # In collectives within one node.
    local_communication: float | None = None
    # Nothing on the GPU.
    idle: float | None = None


class Traffic(BaseModel):
    """What the job's NICs sent, in Gb/s for each GPU. The mean and peak leave checkpoints out."""

    mean_gbps: float | None
    peak_gbps: float | None
    peak_to_mean: float | None
    checkpoint_mean_gbps: float | None
    checkpoint_peak_gbps: float | None
    # The NICs' speed.
    capacity_gbps: float | None
    # A peak is a mean over this long.
    resolution_seconds: float


class JobBottleneck(BaseModel):
    job: str
    bound: Bound
    summary: str
    # "trace": measured by a profiler. "estimate": from collectives and GPU activity.
    basis: Literal["trace", "estimate"]
    shares: Shares
    nodes: int | None
    gpus: int | None
    # Of the time in collectives, the part spent waiting for a later rank, which no network shortens.
    waiting_share: float | None
    sm_active: float | None
    dram_active: float | None
    network_matters: bool | None
    # The most that the job could speed up, by Amdahl's law: 1.25 is a quarter faster.
    speedup_faster_network: float | None
    speedup_perfect_network: float | None
    traffic: Traffic | None
    notes: list[str]


class BottleneckReport(BaseModel):
    start: datetime | None
    end: datetime | None
    # How many times faster the faster network is.
    faster_network: float
    jobs: list[JobBottleneck]
