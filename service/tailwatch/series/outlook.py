"""Whether a job is slow now. "No" needs current, analysed data from every job that is known to run."""

from datetime import datetime, timedelta
from typing import Literal

import polars as pl
from pydantic import BaseModel, Field

from tailwatch.alerts.ledger import Ledger
from tailwatch.monitor.incidents import INCIDENTS, SUMMARIES
from tailwatch.monitor.latencies import LATENCY_BUCKETS
from tailwatch.series import findings
from tailwatch.service import Service
from tailwatch_pipelines.history import INSTANT, Span, merge_spans
from tailwatch_pipelines.incidents.results import Incident
from tailwatch_pipelines.records import TEXT, TIME, RecordName
from tailwatch_pipelines.seen import Seen, unseen
from tailwatch_pipelines.wording import counted, listed, moment

Reason = Literal["analysis_failing", "analysis_behind", "jobs_unseen", "no_job_data"]

# Data is current for this long, which covers batching and a busy analysis' rest.
CURRENT = timedelta(minutes=5)
# A job that logs rarely is current for this many of its own intervals, as this much of its past shows them.
MISSED_INTERVALS, PAST = 3, timedelta(hours=6)
# A placement that never ended says nothing once its hosts have been silent for this long.
ABANDONED = timedelta(days=1)
_ACTIVITY = {"time": TIME, "job": TEXT, "last_finished": TIME}
# The summary that shows a job's progress, for each record that can.
_PACED: dict[RecordName, str] = {**{one.record: one.name for one in SUMMARIES}, "latencies": LATENCY_BUCKETS}


class Outlook(BaseModel):
    state: Literal["slow", "calm", "unknown"]
    headline: str
    detail: str
    slow_jobs: list[str]
    cannot_tell: dict[Reason, str] = Field(description="Why there may be more than was found. Empty if all was seen.")
    seen: list[Seen]
    job_data_age_seconds: float | None = Field(description="The age of the newest collective, timing or latency.")


def outlook(service: Service, job: str | None = None) -> Outlook:
    now = max(service.clock(), service.store.watermark() or service.clock())
    incidents = findings.incidents_in(service, findings.STILL_OPEN, job)
    expected = {*_placed(service, now), *(name for one in incidents for name in one.jobs)}
    last, current = _progress(service, now, expected)
    # A hung job sends nothing, and its incident says for how long that has been seen.
    slow = {name for one in incidents for name in one.jobs if name in current or _last_seen(one) >= now - CURRENT}
    regressed = (_regressed(service) & current) - slow
    last = {name: _last_seen(one) for one in incidents for name in one.jobs} | last
    running = {job} if job else expected | current
    stopped = {
        name: f"has no data since {moment(last[name])}" if name in last else "reports no progress"
        for name in running - current - slow
    }
    jobs, slow = Seen.among("running jobs", running, stopped), (slow | regressed) & running
    newest = _newest(service, now)
    ended = f"the jobs' data ends at {moment(newest)}" if newest else "no collectives or step timings have arrived"
    behind = analysis_doubts(service, wholly=not current)
    found: dict[Reason, str] = behind | {
        "jobs_unseen": unseen([jobs]),
        "no_job_data": "" if running or behind else ended,
    }
    doubts = {reason: text for reason, text in found.items() if text}
    if job:
        newest = last.get(job)
    return Outlook(
        state="slow" if slow else "unknown" if doubts else "calm",
        headline=_headline(len(slow), jobs, doubts),
        detail=_detail({f"{name} (since a regression)" if name in regressed else name for name in slow}, doubts),
        slow_jobs=sorted(slow),
        cannot_tell=doubts,
        seen=[jobs],
        job_data_age_seconds=max(0.0, (service.clock() - newest).total_seconds()) if newest else None,
    )


def analysis_doubts(service: Service, wholly: bool = False) -> dict[Reason, str]:
    """A stream's newest minutes always wait for the next turn, so they count only if it must be `wholly` analysed."""
    journal, doubts = service.store.journal, dict[Reason, str]()
    if failing := sorted({"analysis derive", f"analysis {INCIDENTS}"} & service.problems().keys()):
        doubts["analysis_failing"] = f"{listed(failing)} {'is' if len(failing) == 1 else 'are'} failing"
    unread = merge_spans(span for record in _PACED for span in journal.unread(journal.place(INCIDENTS), record))
    waiting = [span for span in unread if wholly or span.start + timedelta(minutes=1) < service.clock() - CURRENT]
    if minutes := max(journal.backlog_minutes, round(sum(span.seconds for span in waiting) / 60)):
        doubts["analysis_behind"] = f"it has yet to analyse {counted(minutes, 'minute')} of data"
    return doubts


def _last_seen(incident: Incident) -> datetime:
    return incident.last_seen or incident.start


def _regressed(service: Service) -> set[str]:
    """A change can cost too little, or only in the tail, to open an incident. Its alert fires until it is undone."""
    return {name for alert in Ledger(service.store).firing() if alert.kind == "regression" for name in alert.jobs}


def _placed(service: Service, now: datetime) -> set[str]:
    """The jobs that the scheduler says are running, and that have had time to report."""
    history = service.history()
    stays = history.tenancies(Span(now, now + INSTANT)).filter(pl.col("start") < now - CURRENT)
    if stays.is_empty():
        return set()
    heard = history.renamed(service.store.sources.frame().filter(pl.col("latest") > now - ABANDONED))["device"]
    return set(stays.filter(pl.col("host").is_in(heard.implode()) | (pl.col("start") > now - ABANDONED))["job"])


def _progress(service: Service, now: datetime, expected: set[str]) -> tuple[dict[str, datetime], set[str]]:
    """When each job was last active, and those for which that is current. The past is read only where needed."""

    def read(past: timedelta, names: list[str]) -> pl.DataFrame:
        span, where = Span(now - past, now + CURRENT), {"job": names} if names else None
        rows = pl.concat(service.store.summaries.read(name, _ACTIVITY, span, where) for name in _PACED.values())
        interval = pl.col("time").unique().sort().diff().median()
        return rows.group_by("job").agg(
            last=pl.coalesce("last_finished", "time").max(),
            patience=(MISSED_INTERVALS * interval).clip(CURRENT).fill_null(CURRENT),
        )

    jobs = read(CURRENT, [])
    if (quiet := sorted(expected - set(jobs["job"]))) or jobs.is_empty():
        jobs = pl.concat([jobs, read(PAST, quiet if jobs.height else [])])
    current = jobs.filter(pl.col("last") + pl.col("patience") >= now)["job"]
    return dict(jobs.select("job", "last").iter_rows()), set(current)


def _newest(service: Service, now: datetime) -> datetime | None:
    sources = service.store.sources.in_true_time().filter(pl.col("record").is_in(list(_PACED)))
    believed = pl.when(pl.col("latest") <= now).then("latest").otherwise("latest_believed")
    newest: datetime | None = sources.select(believed.max()).item()
    return newest


def _headline(slow: int, jobs: Seen, doubts: dict[Reason, str]) -> str:
    if slow:
        return f"{counted(slow, 'job')} {'is' if slow == 1 else 'are'} slow now"
    if jobs.seen and doubts.keys() == {"jobs_unseen"}:
        return f"Cannot tell for {jobs.expected - jobs.seen:,} of {jobs.expected:,} jobs; no other is slow"
    return "Cannot tell whether a job is slow" if doubts else "No job is slow now"


def _detail(slow: set[str], doubts: dict[Reason, str]) -> str:
    why = "; ".join(doubts.values())
    if slow:
        return listed(slow, 6) + (f". There may be more: {why}." if why else "")
    return f"{why[0].upper()}{why[1:]}." if why else "The current data shows no sustained slowdown."
