"""The jobs in a service's store, and one job's report. Routes and commands both come through here."""

import re
from collections.abc import Iterator, Sequence
from datetime import timedelta

import polars as pl

from tailwatch.monitor.events import EVENTS
from tailwatch.monitor.incidents import DIAGNOSES, INCIDENTS, SUMMARIES
from tailwatch.monitor.progress import PROGRESS
from tailwatch.monitor.rollups import PORT_ROLLUPS
from tailwatch.monitor.verdicts.plans import REGRESSIONS
from tailwatch.service import Service
from tailwatch.store.digests import Digests
from tailwatch_pipelines.conditions.telemetry import Job, Telemetry
from tailwatch_pipelines.errors import InputError
from tailwatch_pipelines.history import HOUR, INSTANT, MINUTE, Span, floor_to, hull
from tailwatch_pipelines.incidents.evidence import meets
from tailwatch_pipelines.incidents.results import Diagnosis, Event, Incident
from tailwatch_pipelines.incidents.review import telemetry_of
from tailwatch_pipelines.records import REAL, SAMPLE_RECORDS, TEXT
from tailwatch_pipelines.regressions.results import Regression
from tailwatch_pipelines.reports.job.attempts import PROGRESS_SCHEMA, attempts_of
from tailwatch_pipelines.reports.job.judgement import GLIMPSE, Findings
from tailwatch_pipelines.reports.job.report import job_report
from tailwatch_pipelines.reports.job.results import Attempt, JobReport, JobVerdict
from tailwatch_pipelines.reports.job.visibility import LINK_SIGNALS, slower_text, steps_seen
from tailwatch_pipelines.reports.results import Gap
from tailwatch_pipelines.signals.jobs import ACTIVITY_SCHEMA
from tailwatch_pipelines.signals.pace import RESTART_SECONDS, Activity, by_job
from tailwatch_pipelines.wording import closest, duration_text, listed

MOST_NAMED = 8
_STORE = "the service's store"
_STALLS = Digests(
    DIAGNOSES, Diagnosis, lambda one: one.kind in ("stall", "death") and (one.job, one.start, one.last_seen + INSTANT)
)


class NoSuchJobError(InputError):
    pass


def attempts(service: Service, name: str | None = None) -> list[Attempt]:
    """Of one job or of all, oldest first."""
    stays = service.history().tenancies()
    sql = """SELECT job, min(first_entered) AS start, max(last_finished) AS "end" FROM {summary}
        WHERE job = coalesce(?, job) GROUP BY job, epoch_us(time) // 60000000"""
    found = [service.store.summaries.query(summary.name, sql, [name]) for summary in SUMMARIES]
    served = 'SELECT job, start, "end" FROM {summary} WHERE job = coalesce(?, job)'
    found.append(service.store.summaries.query(PROGRESS["latencies"].name, served, [name]))
    progress = [pl.DataFrame(schema=PROGRESS_SCHEMA), *(rows for rows in found if rows is not None)]
    # A job that hangs makes no progress, and one that died may have left nothing else.
    stalls = [one for one in _STALLS.of(service.store.results) if one and name in (None, one[0])]
    progress.append(pl.DataFrame(stalls, PROGRESS_SCHEMA, orient="row"))
    return attempts_of(stays if name is None else stays.filter(job=name), pl.concat(progress, how="vertical_relaxed"))


def known_attempts(service: Service, name: str, source: str = _STORE) -> list[Attempt]:
    """`source` says where the store's rows came from, for the message about a job that is not there."""
    if not (own := attempts(service, name)):
        raise NoSuchJobError(_not_found(service, name, source))
    return own


def chosen(own: list[Attempt], number: int | None) -> Attempt:
    """Unless a number is given, the latest whose steps are known: a log that was given is the one asked about."""
    if number is None:
        return max(own, key=lambda one: (one.timed, one.attempt))
    if not 1 <= number <= len(own):
        raise NoSuchJobError(f"job {own[0].job} has no attempt {number}; its last is {len(own)}")
    return own[number - 1]


def placed(service: Service, attempt: Attempt) -> Job:
    return Job(_telemetry(service, attempt), attempt.job, Span(attempt.start, attempt.start + GLIMPSE), attempt.span)


def devices_of(service: Service, attempt: Attempt) -> set[str] | None:
    """Its hosts, and the switches that its traffic may cross. None where any device may concern it."""
    job = placed(service, attempt)
    is_alone = len(job.hosts) == 1 and job.stays.height
    return job.near if is_alone or (len(job.hosts) > 1 and job.hosts <= job.fabric.hosts) else None


def events_met(service: Service, name: str) -> Iterator[Event]:
    """Those on a job's GPUs and paths, in any of its attempts."""
    for attempt in known_attempts(service, name):
        job = placed(service, attempt)
        yield from (one for one in service.store.results.overlapping(EVENTS, Event, attempt.span) if meets(one, job))


def report_of(
    service: Service,
    name: str,
    number: int | None = None,
    source: str = _STORE,
    unread: Sequence[Gap] = (),
) -> JobReport:
    own = known_attempts(service, name, source)
    attempt, store, limits = chosen(own, number), service.store, service.settings.incidents
    telemetry = _telemetry(service, attempt)
    span, incidents, activity = _judged(service, attempt)
    found = Findings(
        incidents=incidents,
        diagnoses=store.results.overlapping(DIAGNOSES, Diagnosis, span),
        events=store.results.overlapping(EVENTS, Event, span),
        activity=activity,
        observed=_observed(service, span),
        unread=unread,
        now=service.clock(),
        verdicts=[*_verdicts_on(name, store.results.overlapping(REGRESSIONS, Regression, span.widened(HOUR)))],
    )
    return job_report(attempt, own, span, found, telemetry, limits)


def unseen_steps(service: Service, attempt: Attempt) -> str | None:
    """Why a slowdown of this attempt might not have shown, as its report judges that."""
    if not attempt.timed:
        return "has no step times"
    span, incidents, activity = _judged(service, attempt)
    # A model that is served has latencies instead, and a death may have left nothing else.
    if activity is None:
        return None
    diagnosed = [Span(one.start, one.end or span.end) for one in incidents if attempt.job in one.jobs]
    steps = steps_seen(attempt.job, span, activity, diagnosed, service.settings.incidents)
    if not steps.gaps:
        slower = steps.slower_outside(diagnosed)
        return f"{slower_text(slower)}, with no cause found" if slower else None
    return f"lacks {duration_text(steps.unseen_seconds)} of steps" if steps.unseen_seconds else "has too few steps"


def _judged(service: Service, attempt: Attempt) -> tuple[Span, list[Incident], Activity | None]:
    """The part of an attempt that the data can speak for, any job's incidents meanwhile, and its progress."""
    store, name, pauses = service.store, attempt.job, service.settings.incidents.pause_names
    span = Span(attempt.start, max(attempt.end or store.watermark() or attempt.start, attempt.start + INSTANT))
    # A job may be older than the telemetry. A log alone that begins late may merely be cut short.
    collected = hull(map(store.extent, SAMPLE_RECORDS)) if store.extent("ports") or store.extent("gpus") else None
    incidents = store.results.overlapping(INCIDENTS, Incident, span)
    if collected:
        # Incidents outlive their samples.
        known = min([collected.start, *(one.start for one in incidents if name in one.jobs)])
        if span.start + timedelta(seconds=RESTART_SECONDS) < known < span.end:
            span = Span(known, span.end)
    # A step that began before its allocation, by the log's clock, still belongs to it.
    rows = [store.summaries.read(one.name, ACTIVITY_SCHEMA, span.widened(MINUTE), {"job": [name]}) for one in SUMMARIES]
    activity = pl.concat(rows).filter(pl.col("last_finished") > span.start)
    return span, incidents, by_job(activity, pauses)[name] if activity.height else None


def _verdicts_on(name: str, verdicts: Sequence[Regression]) -> Iterator[JobVerdict]:
    """A change may slow one job and spare another, so each is by the job's own groups."""
    for verdict in verdicts:
        own = {group.verdict for group in verdict.groups if name in (group.job, *group.jobs)}
        outcome = next((one for one in ("regression", "inconclusive", "improvement", "no_change") if one in own), None)
        if outcome:
            what = f"{verdict.change.kind} changed" if verdict.change else "its pace shifted unannounced"
            told = verdict.summary if outcome == verdict.verdict else f"{outcome.replace('_', ' ')} for this job"
            yield JobVerdict(id=verdict.id, time=verdict.time, verdict=outcome, summary=f"{what}: {told}")


def _telemetry(service: Service, attempt: Attempt) -> Telemetry:
    return telemetry_of(service.history(), service.store.watermark() or attempt.start, service.settings.incidents)


def _observed(service: Service, span: Span) -> pl.DataFrame:
    """For each port, the seconds in which it reported each of LINK_SIGNALS. Old rollups are by the hour."""
    seen = ", ".join(
        f'max(coalesce(seconds, 60 * minutes)) FILTER (coalesce({", ".join(metrics)}) IS NOT NULL) AS "{signal}"'
        for signal, metrics in LINK_SIGNALS.items()
    )
    sums = ", ".join(f'sum("{signal}") AS "{signal}"' for signal in LINK_SIGNALS)
    sql = f"""SELECT device, port, {sums} FROM (SELECT device, port, {seen} FROM {{summary}}
        WHERE time >= ? AND time < ? AND (minutes = 60 OR time >= ?) GROUP BY device, port, time) GROUP BY ALL"""
    times = [floor_to(span.start, HOUR), span.end, floor_to(span.start, MINUTE)]
    if (rows := service.store.summaries.query(PORT_ROLLUPS, sql, times)) is None:
        return pl.DataFrame(schema={"device": TEXT, "port": TEXT, **dict.fromkeys(LINK_SIGNALS, REAL)})
    return service.history().renamed(rows)


def _not_found(service: Service, name: str, source: str) -> str:
    known = list(dict.fromkeys(one.job for one in reversed(attempts(service))))
    if parts := [one for one in known if re.fullmatch(rf"{re.escape(name)}[_+]\d+", one)]:
        return f"job {name} has parts, each with a report of its own: ask for one of {listed(parts, MOST_NAMED)}"
    if inside := [one for one in known if one.endswith(f"/{name}")]:
        return f"job {name} goes by its namespace or folder: ask for {listed(inside, MOST_NAMED)}"
    others = f" Other jobs there: {listed(known, MOST_NAMED, ranked=True)}{closest(name, known) or '.'}"
    return (
        f"job {name} was not found among the placements, GPU labels, step times and collectives of {source}."
        f"{others if known else ''} Its log, or `sacct -P -D -o JobID,Start,End,NodeList,AllocTRES` for it, says when "
        "and where it ran."
    )
