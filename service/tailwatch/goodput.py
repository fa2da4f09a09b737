"""A period's goodput, from what a service's store keeps beyond its samples."""

from collections.abc import Sequence
from datetime import datetime, timedelta

import polars as pl

from tailwatch.monitor.feedback import corrected_incidents
from tailwatch.monitor.progress import MARGIN, last_at_work, seen_at_work
from tailwatch.monitor.rollups import GPU_STATES
from tailwatch.monitor.verdicts.plans import REGRESSIONS
from tailwatch.service import Service
from tailwatch.store.store import Store
from tailwatch_pipelines.errors import InputError
from tailwatch_pipelines.history import ALWAYS, EARLIEST, HOUR, INSTANT, LATEST, MINUTE, Span
from tailwatch_pipelines.incidents.results import Incident
from tailwatch_pipelines.records import INTEGER, TEXT
from tailwatch_pipelines.regressions.results import Regression
from tailwatch_pipelines.reports.goodput.report import Usage, goodput_report, period_before
from tailwatch_pipelines.reports.goodput.results import Goodput
from tailwatch_pipelines.seen import Seen
from tailwatch_pipelines.signals.progress import SILENCE
from tailwatch_pipelines.wording import listed, moment

USUAL_PERIOD = timedelta(days=30)
MOST_JOBS = 1000


def goodput_of(service: Service, asked: Span = ALWAYS, most_jobs: int = MOST_JOBS) -> Goodput:
    """With no end, the period ends with the newest data. With no start, it lasts USUAL_PERIOD."""
    store, history, latest = service.store, service.history(), _latest(service.store)
    end = latest + INSTANT if asked.end == LATEST else asked.end
    span = Span(end - USUAL_PERIOD if asked.start == EARLIEST else asked.start, end)
    if span.start >= span.end:
        raise InputError(f"`from` is after the newest data, which is of {moment(latest)}")
    both = Span(period_before(span).start, span.end).widened(MARGIN, MARGIN)

    stays = history.tenancies(both).with_columns(pl.col("end").clip(upper_bound=latest))
    work = history.renamed(seen_at_work(store, both).rename({"host": "device"})).rename({"device": "host"})
    usage = Usage(
        stays.filter(pl.col("end") > pl.col("start")), work, _sizes(service, both), corrected_incidents(store, both)
    )
    report = goodput_report(usage, span, service.settings.incidents.gpu_hour_price, most_jobs)
    report.currency = service.settings.incidents.currency
    if report.jobs and span.start < latest < span.end - SILENCE:
        seen, expected = (round((until - span.start) / MINUTE) for until in (latest, span.end))
        report.seen.append(Seen(what="minutes of the period", seen=seen, expected=expected))
        report.notes.append(f"The data ends at {moment(latest)}. The rest of the period is not counted.")
    if regressed := _uncharged(store, span, usage.incidents):
        report.notes.append(
            f"A regression slowed {listed(regressed)} without an incident, so that loss counts as productive. Its "
            "verdict gives its size."
        )
    return report


def _uncharged(store: Store, span: Span, incidents: Sequence[Incident]) -> set[str]:
    """The jobs that a change or shift of this period slowed, with no incident from about then."""
    return {
        job
        for verdict in store.results.overlapping(REGRESSIONS, Regression, span)
        for group in verdict.groups
        if group.verdict == verdict.verdict == "regression"
        for job in group.jobs
        if not any(job in one.jobs and abs(one.start - verdict.time) < HOUR for one in incidents)
    }


def _latest(store: Store) -> datetime:
    """The watermark goes when the samples expire. A scheduler may give a running job's time limit as its end."""
    now, placed = store.clock(), store.read("placements")
    scheduled = placed.select(pl.col(name).filter(pl.col(name) <= now).max() for name in ("start", "end")).row(0)
    return max(filter(None, [store.watermark() or last_at_work(store), *scheduled]), default=now)


def _sizes(service: Service, span: Span) -> pl.DataFrame:
    sql = "SELECT DISTINCT device, gpu FROM {summary} WHERE time >= ? AND time < ?"
    gpus = service.store.summaries.query(GPU_STATES, sql, [span.start, span.end])
    if gpus is None:
        return pl.DataFrame(schema={"host": TEXT, "size": INTEGER})
    return service.history().renamed(gpus).group_by(host="device").agg(size=pl.col("gpu").n_unique().cast(INTEGER))
