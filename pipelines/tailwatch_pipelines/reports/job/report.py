"""The report of one attempt of a job."""

from tailwatch_pipelines.conditions.telemetry import Telemetry
from tailwatch_pipelines.history import Span
from tailwatch_pipelines.incidents.thresholds import IncidentThresholds
from tailwatch_pipelines.reports.job import sentences
from tailwatch_pipelines.reports.job.endings import restarts
from tailwatch_pipelines.reports.job.judgement import Findings, Judge, origin
from tailwatch_pipelines.reports.job.results import Attempt, JobReport
from tailwatch_pipelines.reports.job.timeline import timeline_of


def job_report(
    attempt: Attempt,
    attempts: list[Attempt],
    span: Span,
    found: Findings,
    telemetry: Telemetry,
    limits: IncidentThresholds,
) -> JobReport:
    """`span` is the attempt's, from where the telemetry begins, and up to the latest data while it runs."""
    judge = Judge(attempt, span, found, telemetry, limits)
    misdated = list(judge.misdated(attempts))
    warnings = [*misdated, *judge.unheard()]
    return JobReport(
        **dict(attempt),
        summary=sentences.summary(judge, attempts, warnings),
        description=sentences.description(judge, len(attempts)),
        state=judge.state,
        network=judge.network,
        hosts=sorted(judge.job.hosts.union(*(one.hosts for one in judge.deaths))),
        gpus=judge.job.gpu_count or None,
        lost_gpu_seconds=None if judge.state == "unknown" else judge.lost,
        culprit=next(filter(None, map(origin, judge.foremost)), None),
        incidents=judge.incidents,
        timeline=timeline_of(judge),
        ruled_out=judge.ruled_out(),
        not_seen=[*warnings, *judge.not_seen()],
        attempts=attempts,
        next_step=judge.next_step(),
        deaths=judge.deaths,
        # One run by two clocks looks like two attempts.
        restarts=restarts([] if misdated else attempts, judge.deaths),
        verdicts=list(found.verdicts),
        seen=[one for one in [judge.minutes, *judge.network_seen, *judge.gpus] if one.expected],
    )
