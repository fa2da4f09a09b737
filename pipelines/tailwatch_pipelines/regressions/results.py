"""Changes and verdicts, as the API gives them and the store keeps them."""

from datetime import datetime
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

Outcome = Literal["regression", "improvement", "no_change", "inconclusive"]


class Change(BaseModel):
    model_config = ConfigDict(serialize_by_alias=True, validate_by_name=True)

    id: str
    time: datetime
    kind: str
    scope: str
    from_: str | None = Field(default=None, alias="from")
    to: str | None = None
    note: str | None = None


class Group(BaseModel):
    """Like compared with like. Ratios are of durations, after over before."""

    job: str | None
    op: str
    bytes: int | None
    nranks: int | None
    verdict: Outcome
    p50_ratio: float | None
    p50_interval: tuple[float, float] | None = None
    p95_ratio: float | None = None
    p95_interval: tuple[float, float] | None = None
    p99_ratio: float | None = None
    p99_interval: tuple[float, float] | None = None
    n_before: int
    n_after: int
    # Percentile ("p50") to duration in microseconds: enough of them to draw each distribution.
    before_us: dict[str, float] = {}
    after_us: dict[str, float] = {}
    role: Literal["changed", "control"] = "changed"


class Verdict(BaseModel):
    verdict: Outcome
    replicated: bool
    summary: str = ""
    groups: list[Group]
    notes: list[str] = []


class Regression(Verdict):
    """The verdict on one change, or on a lasting shift that nobody announced."""

    id: str
    time: datetime
    change: Change | None
