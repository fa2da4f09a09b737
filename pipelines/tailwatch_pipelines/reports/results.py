"""What the audit, bottleneck, inventory and coverage reports say, as the API gives it."""

from datetime import datetime
from typing import Literal

from pydantic import BaseModel

from tailwatch_pipelines.seen import Seen

Check = Literal["rail", "speed", "mtu", "pfc", "drift", "cabling", "oversubscription"]

Bound = Literal["compute", "memory", "input", "communication", "unknown"]


class Finding(BaseModel):
    id: str
    check: Check
    device: str
    port: str | None
    peer_device: str | None = None
    peer_port: str | None = None
    message: str
    fix: str
    # The same for findings that differ only in their place, and that place in a few words.
    title: str = ""
    brief: str = ""
    rack: str | None = None
    cable: str | None = None
    optic: str | None = None
    # Every device concerned, where the finding stands for several.
    devices: list[str] = []
    # When the service first found it.
    start: datetime | None = None


class LeafCapacity(BaseModel):
    """Ratios are of host bandwidth over uplink bandwidth, or of link counts where speeds are unknown.

    A ratio is null where no uplink is left.
    """

    device: str
    host_links: int
    uplinks: int
    host_gbps: float | None
    uplink_gbps: float | None
    oversubscription: float | None
    after_link_failure: float | None
    after_spine_failure: float | None
    worst_spine: str | None


class AuditReport(BaseModel):
    findings: list[Finding]
    leaves: list[LeafCapacity]
    links: int
    switches: int
    hosts: int
    # Management and storage hosts, and adapters without a host name. They are not held to the rails.
    other_hosts: int
    not_checked: list[str]
    # How much of the fabric each check covered.
    seen: list[Seen] = []


class Attachment(BaseModel):
    """One NIC: its GPUs, its switch port and the jobs that use it."""

    host: str
    nic: str
    gpus: list[int]
    switch: str
    port: str
    speed_gbps: float | None
    rail: str | None
    plane: str | None
    rack: str | None
    cable: str | None
    optic: str | None
    jobs: list[str]


class Inventory(BaseModel):
    at: datetime
    items: list[Attachment]
    # How many match, of which `items` holds the first.
    total: int
    note: str | None = None


class DrainedJob(BaseModel):
    job: str
    # "attached": it has NICs on the switch. "transit": its traffic may cross the switch.
    effect: Literal["attached", "transit"]
    hosts: list[str]


class Drain(BaseModel):
    at: datetime
    device: str
    jobs: list[DrainedJob]
    hosts: list[str]
    # The leaves below it, as they would be without it.
    leaves: list[LeafCapacity]
    note: str | None = None


class Gap(BaseModel):
    """Something that is not measured, mapped or in time."""

    kind: str
    device: str | None = None
    message: str
    fix: str
    # Every device concerned, where the gap stands for several.
    devices: list[str] = []


class Sampling(BaseModel):
    """How often some devices report a kind of value, and how often the value is really renewed."""

    record: str
    signal: str
    devices: int
    interval_seconds: float
    refresh_seconds: float | None = None


class Completeness(BaseModel):
    """A job's collective records, against what the gaps in its sequence numbers imply."""

    job: str
    records: int
    expected: int
    share: float


class Coverage(BaseModel):
    start: datetime | None
    end: datetime | None
    gpus: int
    mapped_gpus: int
    devices: int
    sampling: list[Sampling]
    collectives: list[Completeness]
    gaps: list[Gap]
    seen: list[Seen] = []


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
    seen: list[Seen] = []


class BottleneckReport(BaseModel):
    start: datetime | None
    end: datetime | None
    # How many times faster the faster network is.
    faster_network: float
    jobs: list[JobBottleneck]
