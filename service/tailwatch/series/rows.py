"""What the series routes answer. A null is "not reported", never zero."""

from datetime import datetime
from typing import Generic, Literal, TypeVar

from pydantic import BaseModel, Field

from tailwatch.series.grid import Source

Figure = float | None
Row = TypeVar("Row", bound=BaseModel)


class Rows(BaseModel, Generic[Row]):
    rows: list[Row]
    source: Source = Field(description="`sampled` means that only a part of each bucket was read.")
    bucket_seconds: int | None = Field(description="The width of each point, where the rows are a time series.")
    truncated: bool = Field(description="Less important rows or series were left out.")


class Point(BaseModel):
    time: datetime = Field(description="The bucket's start. Rows are sorted by it.")


class SeriesPoint(Point):
    series: str


class Percentiles(BaseModel):
    count: int | None
    p50_us: Figure
    p95_us: Figure
    p99_us: Figure


class CollectiveFigures(Percentiles):
    bus_gbs: Figure
    transfer_us: Figure
    waiting_us: Figure
    waiting_share: Figure


class CollectivePoint(CollectiveFigures, SeriesPoint):
    ranks_in_collectives: Figure


class Shape(CollectiveFigures):
    job: str
    op: str
    bytes: int | None
    nranks: int | None
    coverage: Figure


class TimingPoint(Percentiles, SeriesPoint):
    pass


class RankPoint(SeriesPoint):
    late_us: Figure


class GpuPoint(SeriesPoint):
    util: Figure
    sm_idle: Figure
    tensor_active: Figure
    lowest_clock_mhz: Figure
    highest_temp_c: Figure


class Strain(BaseModel):
    utilisation: Figure
    queue_peak_bytes: Figure
    paused_share: Figure
    pause_frames_per_second: Figure
    xmit_wait_per_second: Figure
    ecn_per_second: Figure
    drops_per_second: Figure
    errors_per_second: Figure


class FabricPoint(Strain, Point):
    mean_utilisation: Figure
    pausing_share: Figure = None


class PortFigures(Strain):
    tx_gbps: Figure
    rx_gbps: Figure
    speed_gbps: Figure
    pausing_share: Figure
    retransmits_per_second: Figure
    corrections_per_second: Figure = None
    rx_power_dbm: Figure = None


class PortPoint(PortFigures, SeriesPoint):
    pass


class Port(PortFigures):
    device: str
    port: str
    peer: str | None


class RailPoint(SeriesPoint):
    tx_gbps: Figure


class UplinkPoint(SeriesPoint):
    busiest_over_mean: Figure


class CountPoint(SeriesPoint):
    count: int


class Summary(BaseModel):
    open_incidents: int | None
    worst_slowdown: Figure
    lost_gpu_hours: Figure
    regressions: int | None
    harmful_events: int | None
    data_age_seconds: Figure


class Period(BaseModel):
    id: str
    start: datetime
    end: datetime | None
    device: str | None
    port: str | None
    summary: str
    from_ms: str = Field(description="With `to_ms`, the time range for a link to it, in epoch milliseconds.")
    to_ms: str


class IncidentRow(Period):
    state: Literal["open", "ended"]
    cause: str
    jobs: str
    job: str | None = Field(description="The first of them, for a link.")
    slowdown: Figure
    lost_gpu_hours: float
    confidence: float
    correlation: Figure
    lag_seconds: Figure


class EventRow(Period):
    kind: str
    harmful: int = Field(description="1 or 0.")


class Loss(BaseModel):
    name: str
    lost_gpu_hours: float


class Ratios(BaseModel):
    verdict: str
    p50_ratio: Figure
    p99_ratio: Figure


class VerdictRow(Ratios):
    id: str
    time: datetime
    change: str
    scope: str | None
    summary: str


class GroupRow(Ratios):
    group: str
    role: str
    job: str | None
    op: str
    bytes: int | None
    nranks: int | None
    p99_low: Figure
    p99_high: Figure
    p50_before_us: Figure
    p50_after_us: Figure
    p99_before_us: Figure
    p99_after_us: Figure
    n_before: int
    n_after: int


class Annotation(BaseModel):
    time: datetime
    end: datetime
    title: str = Field(description="HTML.")
    text: str = Field(description="HTML.")
    tags: str


class Choice(BaseModel):
    text: str
    value: str


class OwnHealth(BaseModel):
    data_age_seconds: Figure
    unanalysed_commits: int
    queued_bytes: int
    failing_parts: int
    rows: int
    rejected_rows: int
    disk_bytes: int
    disk_budget_share: float
    free_disk_bytes: int


class SourceRow(BaseModel):
    record: str
    device: str
    silent_seconds: float
    lag_seconds: Figure = Field(description="From its newest sample's time to its last arrival.")


class RejectRow(BaseModel):
    source: str
    rows: int
    latest: datetime


class ReportingPoint(Point):
    port_series: int | None
    ranks_reported_share: Figure
