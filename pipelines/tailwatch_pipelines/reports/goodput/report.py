"""Puts each allocated GPU-second of a period down as productive, lost or unobserved."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from math import ceil
from typing import Any

import polars as pl

from tailwatch_pipelines.history import Span
from tailwatch_pipelines.incidents.losses import intervals_of
from tailwatch_pipelines.incidents.results import Culprit, Incident
from tailwatch_pipelines.records import INTEGER, REAL, TEXT, TIME
from tailwatch_pipelines.reports.goodput.allocation import allocation, levels, observed, other_names, renamed
from tailwatch_pipelines.reports.goodput.results import CauseLoss, Goodput, GoodputPeriod, JobTotals, PartLoss
from tailwatch_pipelines.seen import Seen
from tailwatch_pipelines.wording import listed

NO_PART = "no part named"
NOTHING_KNOWN = "No placement, step time or collective lies in this period, so nothing is known of it."
# A loss is in GPUs, or is a share of however many the job holds.
_LOSSES_SCHEMA = {"incident": INTEGER, "job": TEXT, "start": TIME, "end": TIME, "lost_gpus": REAL, "lost_share": REAL}
_Loss = tuple[str, datetime, datetime, float, float]
_KINDS = ("allocated", "productive", "lost", "unobserved")
_SECONDS = (pl.col("end") - pl.col("start")).to_physical() / 1e6


@dataclass(frozen=True)
class Usage:
    """What is known of both periods."""

    # Tenancies, none of them open.
    stays: pl.DataFrame
    # When jobs were seen at work: rows of `signals.progress`.
    work: pl.DataFrame
    # (host, size), for the hosts whose GPUs report.
    sizes: pl.DataFrame
    # As feedback corrects them.
    incidents: Sequence[Incident]


def period_before(span: Span) -> Span:
    """As long, or as many calendar months."""
    midnight = {"day": 1, "hour": 0, "minute": 0, "second": 0, "microsecond": 0}
    if all(time == time.replace(**midnight) for time in (span.start, span.end)):  # type: ignore[arg-type]
        first, last = (12 * time.year + time.month - 1 for time in (span.start, span.end))
        year, month = divmod(2 * first - last, 12)
        return Span(span.start.replace(year=year, month=month + 1), span.start)
    return Span(span.start - (span.end - span.start), span.start)


def goodput_report(usage: Usage, span: Span, price: float | None, most_jobs: int) -> Goodput:
    seen = observed(usage.work)
    names = other_names(seen, usage.stays)
    seen = renamed(seen, names)
    losses, setbacks = (renamed(_of_each(usage.incidents, rows), names) for rows in (_losses, _setbacks))
    held = allocation(usage.stays, pl.concat([seen, losses], how="diagonal"), usage.sizes)
    spans = pl.concat([held, seen.select("job", "start", "end", seen=1), losses, setbacks], how="diagonal")
    now, before = (
        _period(_clipped(spans, one), usage.incidents, one, price, most_jobs) for one in (span, period_before(span))
    )
    bases = _bases(now, _clipped(held, span), usage.stays) if now.jobs else []
    notes = [note for part, note in bases if not part.whole] if now.jobs else [NOTHING_KNOWN]
    return Goodput(**dict(now), previous=before, gpu_hour_price=price, notes=notes, seen=[part for part, _ in bases])


def _of_each(incidents: Sequence[Incident], rows: Callable[[Incident], Iterator[_Loss]]) -> pl.DataFrame:
    found = [(index, *row) for index, incident in enumerate(incidents) for row in rows(incident)]
    return pl.DataFrame(found, _LOSSES_SCHEMA, orient="row")


def _setbacks(incident: Incident) -> Iterator[_Loss]:
    """The work since the last checkpoint, and the restart. Neither shows that GPUs were held: it may have queued."""
    for death in incident.deaths:
        yield death.job, death.start - timedelta(seconds=death.lost_work_seconds or 0), death.start, 0, 1
        yield death.job, death.end, death.end + timedelta(seconds=death.restart_seconds or 0), 0, 1


def _losses(incident: Incident) -> Iterator[_Loss]:
    for one in intervals_of(incident):
        if (seconds := (one.end - one.start).total_seconds()) > 0:
            rate = max(one.lost_gpu_seconds, 0) / seconds
            is_share = one.job in incident.gpus_unknown
            yield one.job, one.start, one.end, 0 if is_share else rate, rate if is_share else 0


def _clipped(spans: pl.DataFrame, span: Span) -> pl.DataFrame:
    inside = spans.with_columns(pl.col("start", "end").clip(span.start, span.end))
    return inside.filter(pl.col("end") > pl.col("start"))


def _period(
    spans: pl.DataFrame, incidents: Sequence[Incident], span: Span, price: float | None, most_jobs: int
) -> GoodputPeriod:
    gpus, claimed = pl.col("gpus"), pl.col("lost_gpus") + pl.col("lost_share") * pl.col("gpus")
    # Incidents that together claim more than the job holds share what it holds.
    granted = pl.when(claimed > 0).then((gpus / claimed).clip(0, 1)).otherwise(0) * _SECONDS
    rest = (gpus - claimed).clip(0) * _SECONDS
    pieces = levels(spans, ["gpus", "seen", "lost_gpus", "lost_share"]).select(
        "job",
        at="start",
        allocated=gpus * _SECONDS,
        lost=claimed * granted,
        productive=rest * (pl.col("seen") > 0),
        unobserved=rest * (pl.col("seen") == 0),
        seconds_so_far=granted.cum_sum() - granted,
        gpu_seconds_so_far=(gpus * granted).cum_sum() - gpus * granted,
    )
    losses, so_far = spans.drop_nulls("incident"), pieces.drop(_KINDS)
    losses = losses.join(so_far, left_on=["job", "end"], right_on=["job", "at"])
    losses = losses.join(so_far, left_on=["job", "start"], right_on=["job", "at"], suffix="_before")
    lost = pl.col("lost_gpus") * (pl.col("seconds_so_far") - pl.col("seconds_so_far_before"))
    lost += pl.col("lost_share") * (pl.col("gpu_seconds_so_far") - pl.col("gpu_seconds_so_far_before"))
    by_incident = losses.group_by("incident").agg(lost=lost.sum()).filter(pl.col("lost") > 1e-3).sort("incident")
    costs = [(incidents[index], seconds) for index, seconds in by_incident.iter_rows()]

    jobs = pieces.group_by("job").agg(pl.col(_KINDS).sum()).filter(pl.col("allocated") > 0)
    worst = jobs.sort("lost", "allocated", "job", descending=[True, True, False]).head(most_jobs)
    return GoodputPeriod(
        start=span.start,
        end=span.end,
        jobs=jobs.height,
        by_cause=_by_cause(costs, price),
        by_part=_by_part(costs, price),
        by_job=[JobTotals(job=job, **_totals(*seconds, price=price)) for job, *seconds in worst.iter_rows()],
        **_totals(*jobs.select(pl.col(_KINDS).sum()).row(0), price=price),
    )


def _totals(*seconds: float, price: float | None) -> dict[str, Any]:
    allocated, productive, lost, _ = seconds
    return {
        **{f"{kind}_gpu_seconds": round(value, 1) for kind, value in zip(_KINDS, seconds, strict=True)},
        **_lost(min(lost, allocated), price),
        "goodput": round(productive / allocated, 6) if productive + lost > 0 else None,
        "allocated_cost": _cost(allocated, price),
    }


def _lost(seconds: float, price: float | None) -> dict[str, Any]:
    return {"lost_gpu_seconds": round(seconds, 1), "lost_cost": _cost(seconds, price)}


def _cost(gpu_seconds: float, price: float | None) -> float | None:
    return None if price is None else round(gpu_seconds / 3600 * price, 2)


def _by_cause(costs: Sequence[tuple[Incident, float]], price: float | None) -> list[CauseLoss]:
    found = []
    for cause in sorted({incident.cause for incident, _ in costs}):
        own = [(incident.id, seconds) for incident, seconds in costs if incident.cause == cause]
        found.append(CauseLoss(cause=cause, incidents=len(dict(own)), **_lost(sum(s for _, s in own), price)))
    return sorted(found, key=lambda one: -one.lost_gpu_seconds)


def _by_part(costs: Sequence[tuple[Incident, float]], price: float | None) -> list[PartLoss]:
    """The two ends of a cable are one part, named as its first incident names it."""
    groups: defaultdict[object, list[tuple[Culprit, Incident, float]]] = defaultdict(list)
    for incident, seconds in costs:
        part = next((one for one in incident.culprits if one.role == "origin"), Culprit(device=None))
        ends = frozenset([(part.device, part.port), (part.peer_device or part.device, part.peer_port or part.port)])
        groups[ends if part.port else (part.device, part.gpu)].append((part, incident, seconds))
    found = []
    for own in groups.values():
        part = own[0][0]
        gpu = None if part.port else part.gpu
        found.append(
            PartLoss(
                name=" ".join(filter(None, [part.device, part.port, "" if gpu is None else f"GPU {gpu}"])) or NO_PART,
                device=part.device,
                port=part.port,
                gpu=gpu,
                causes=sorted({incident.cause for _, incident, _ in own}),
                incidents=len({incident.id for _, incident, _ in own}),
                **_lost(sum(seconds for *_, seconds in own), price),
            )
        )
    return sorted(found, key=lambda one: (-one.lost_gpu_seconds, one.name))


def _bases(period: GoodputPeriod, held: pl.DataFrame, stays: pl.DataFrame) -> list[tuple[Seen, str]]:
    """What the figures rest on, each with the note for when some of it is missing."""
    jobs, unplaced = set(held["job"]), set(held.join(stays, on="job", how="anti")["job"])
    guessed, allocated = set(held.filter("guessed")["job"]), ceil(period.allocated_gpu_seconds)
    return [
        (
            Seen(what="GPU-seconds", seen=allocated - ceil(period.unobserved_gpu_seconds), expected=allocated),
            "Unobserved time was allocated to a job that sent no step times, collectives or latencies then. It may "
            "have been starting, idle or working. `tailwatch doctor` says what is missing.",
        ),
        (
            Seen.among("jobs' placements", jobs, unplaced),
            f"No placement names {listed(unplaced)}, so only the time from first to last record counts as allocated.",
        ),
        (
            Seen.among("jobs' GPU counts", jobs, guessed),
            f"Nothing gives the GPU count of {listed(guessed)}, so one GPU a host is counted. Send placements with "
            "`gpus`, such as sacct's AllocTRES.",
        ),
    ]
