"""Lost GPU time over any period, by job, cause and device."""

from collections import defaultdict
from collections.abc import Iterable

from pydantic import BaseModel

from tailwatch_pipelines.history import Span
from tailwatch_pipelines.incidents.results import Cause, Incident, Interval
from tailwatch_pipelines.incidents.thresholds import IncidentThresholds
from tailwatch_pipelines.wording import CURRENCY, cost_text


class Loss(BaseModel):
    job: str
    cause: Cause
    # The incident's origin. Null where it has none.
    device: str | None
    lost_gpu_seconds: float
    lost_gpu_hours: float
    # Null without a price for a GPU-hour.
    cost: float | None


class Price(BaseModel):
    gpu_hour_price: float | None
    currency: str = CURRENCY

    @classmethod
    def of(cls, settings: IncidentThresholds) -> "Price":
        return cls(gpu_hour_price=settings.gpu_hour_price, currency=settings.currency)

    def text(self, gpu_seconds: float) -> str:
        return cost_text(gpu_seconds, self.gpu_hour_price, self.currency)


def losses(incidents: Iterable[Incident], span: Span, gpu_hour_price: float | None) -> list[Loss]:
    """The largest first. An interval that lies partly in `span` counts in proportion, so periods add up."""
    totals: defaultdict[tuple[str, Cause, str | None], float] = defaultdict(float)
    for incident in incidents:
        device = next((culprit.device for culprit in incident.culprits if culprit.role == "origin"), None)
        for interval in intervals_of(incident):
            if share := share_within(Span(interval.start, interval.end), span):
                totals[interval.job, incident.cause, device] += share * interval.lost_gpu_seconds
    return [
        Loss(
            job=job,
            cause=cause,
            device=device,
            lost_gpu_seconds=round(seconds, 1),
            lost_gpu_hours=round(seconds / 3600, 4),
            cost=None if gpu_hour_price is None else round(seconds / 3600 * gpu_hour_price, 2),
        )
        for (job, cause, device), seconds in sorted(totals.items(), key=lambda item: (-item[1], str(item[0])))
    ]


def intervals_of(incident: Incident) -> list[Interval]:
    """An earlier release stored incidents without intervals. Each of their jobs gets one."""
    if incident.intervals:
        return incident.intervals
    start, end = incident.start, incident.end or incident.last_seen or incident.start
    costs = incident.lost_gpu_seconds_by_job.items()
    return [Interval(job=job, start=start, end=end, lost_gpu_seconds=seconds) for job, seconds in costs]


def share_within(lasted: Span, span: Span) -> float:
    if lasted.seconds <= 0:
        return float(span.start <= lasted.start < span.end)
    return max(Span(max(lasted.start, span.start), min(lasted.end, span.end)).seconds, 0) / lasted.seconds
