"""The goodput report, as the API gives it."""

from datetime import datetime

from pydantic import BaseModel, Field

from tailwatch_pipelines.incidents.results import Cause
from tailwatch_pipelines.seen import Seen
from tailwatch_pipelines.wording import CURRENCY


class Lost(BaseModel):
    lost_gpu_seconds: float
    lost_cost: float | None = Field(description="Null without the setting `incidents.gpu_hour_price`.")


class Totals(Lost):
    """Each allocated second is exactly one of productive, lost and unobserved."""

    allocated_gpu_seconds: float
    productive_gpu_seconds: float
    unobserved_gpu_seconds: float
    goodput: float | None = Field(description="Productive over allocated. Null where nothing was observed.")
    allocated_cost: float | None


class CauseLoss(Lost):
    cause: Cause
    incidents: int


class PartLoss(Lost):
    """`device` is null for the loss that has no culprit."""

    name: str
    device: str | None
    port: str | None
    gpu: int | None
    causes: list[Cause]
    incidents: int


class JobTotals(Totals):
    job: str


class GoodputPeriod(Totals):
    """From `start` up to, but not including, `end`. Each list has the largest loss first."""

    start: datetime
    end: datetime
    jobs: int = Field(description="How many had GPUs. `by_job` may list fewer.")
    by_cause: list[CauseLoss]
    by_part: list[PartLoss]
    by_job: list[JobTotals]


class Goodput(GoodputPeriod):
    previous: GoodputPeriod
    gpu_hour_price: float | None
    currency: str = CURRENCY
    notes: list[str] = Field(description="What the figures lack, and how to supply it.")
    seen: list[Seen] = Field([], description="How much of the time, and how many of the jobs, the figures rest on.")
