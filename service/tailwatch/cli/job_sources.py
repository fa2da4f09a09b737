"""Gathers what concerns one job, from files and from Prometheus, into a scratch service."""

import time
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

import polars as pl

from tailwatch.cli.output import console, warn
from tailwatch.ingest.files import InputFile, decode_files, find_files
from tailwatch.ingest.loading import load_files
from tailwatch.jobs import attempts, chosen, devices_of, report_of
from tailwatch.monitor.incidents import BASELINE
from tailwatch.offline import warn_of
from tailwatch.service import Service
from tailwatch.transports.prometheus.history import Pulled, pull
from tailwatch_pipelines.errors import InputError
from tailwatch_pipelines.formats.jobs.step_logs import slurm_job
from tailwatch_pipelines.formats.options import ReadOptions
from tailwatch_pipelines.formats.pieces import format_of
from tailwatch_pipelines.history import EARLIEST, MINUTE, Span, hull
from tailwatch_pipelines.reports.job.results import JobReport
from tailwatch_pipelines.reports.job.visibility import LOCAL_TIME
from tailwatch_pipelines.reports.results import Gap
from tailwatch_pipelines.wording import listed, period_text

# How far back a job's label is looked for when nothing says when it ran: Prometheus' default retention.
SEARCHED = timedelta(days=15)
# A counter's increase at the job's end is known only from the samples after it.
AFTER = 3 * MINUTE


def report_from(service: Service, name: str, number: int | None, paths: list[str], period: Span | None) -> JobReport:
    """`period` bounds what is read from Prometheus, and is None where there is none to read."""
    if paths and "timezone" not in service.settings.read.model_fields_set and (local := time.localtime()).tm_gmtoff:
        warn(f"times without a zone are read as UTC, but this machine keeps {local.tm_zone}. {LOCAL_TIME}")
    _load(service, name, paths)
    _analyse(service)
    _adopt_remains(service, name, paths)
    sources, pulls = [listed(paths, ranked=True)] if paths else [], []
    if period and service.history().tenancies().filter(job=name).is_empty():
        searched = _search_span(service, name, period)
        pulls.append(pull(service, searched, job=name))
        sources.append(f"Prometheus from {period_text(searched.start, searched.end)}, which --from and --to change")
    if period and (own := attempts(service, name)):
        attempt = chosen(own, number)
        if (devices := devices_of(service, attempt)) is None:
            warn(f"the switches that job {name} crossed are not known, so every device is read from Prometheus")
        pulls.append(pull(service, _within(attempt.span.widened(BASELINE, AFTER), period, name), devices=devices))
        # The GPUs' labels may have shown an earlier attempt.
        number = next(one.attempt for one in attempts(service, name) if one.span.overlaps(attempt.span))
    for pulled in pulls:
        warn_of(pulled)
        for gap in pulled.gaps:
            warn(gap)
    _analyse(service)
    placed = set(service.history().tenancies()["job"])
    if name not in placed and (alike := [job for job in placed if job.endswith(f"/{name}")]):
        warn(f"no placement names job {name}; with its namespace, it may be {listed(alike)}")
    return report_of(service, name, number, " and of ".join(sources), _unread(pulls))


def _analyse(service: Service) -> None:
    with console(stderr=True).status("Analysing"):
        service.monitor.catch_up(only=("derive", "incidents", "regressions"))


def _load(service: Service, name: str, paths: list[str]) -> None:
    """A log that names no job is this job's, if it is the only such file that was given by itself."""
    find_files(paths)
    logs = [path for path in paths if Path(path).is_file() and _is_unnamed_log(service, name, path)]
    own = logs if len(logs) == 1 else []
    for files, job in ((own, name), ([path for path in paths if path not in own], None)):
        if files:
            warn_of(load_files(service.ingestor, files, job=job))


def _adopt_remains(service: Service, name: str, paths: list[str]) -> None:
    """Dumps and failure logs that name no job are this job's, if nothing else tells of another."""
    others = {one.job for one in attempts(service)} - {name}
    rows = pl.concat(service.store.read(record, columns=["job", "job_guessed"]) for record in ("dumps", "messages"))
    guessed = set(rows.filter("job_guessed")["job"])
    if len(others) == 1 and others <= guessed and service.history().tenancies().is_empty():
        read = service.settings.read
        if own := [file.path for file in find_files(paths) if _is_remains(file, read)]:
            load_files(service.ingestor, own, job=name)
            _analyse(service)


def _is_remains(file: InputFile, read: ReadOptions) -> bool:
    with suppress(InputError):
        if file.path.is_file() and not slurm_job(file.source):
            with file.path.open("rb") as stream:
                found = format_of(stream, file.source, read)
            return found is not None and found.name.startswith(("flight-recorder", "failure-log", "nccl-ras"))
    return False


def _is_unnamed_log(service: Service, name: str, path: str) -> bool:
    if slurm_job(path):
        return False
    records = next(decode_files([path], service.ingestor.context("", job=name))).records
    # With several hosts' steps, the placements must say whose they are.
    steps = records.get("timings")
    return steps is not None and steps["host"].n_unique() == 1 and (steps["job"] == name).all()


def _search_span(service: Service, name: str, period: Span) -> Span:
    """Round its log, or else the recent past."""
    if logged := hull(one.span for one in attempts(service, name)):
        return _within(logged.widened(BASELINE, BASELINE), period, name)
    end = min(period.end, service.clock())
    return Span(end - SEARCHED if period.start == EARLIEST else period.start, end)


def _within(span: Span, period: Span, name: str) -> Span:
    if (both := span.within(period)) is None:
        raise InputError(f"job {name} did not run between --from and --to")
    return both


def _unread(pulls: list[Pulled]) -> list[Gap]:
    fix = f"Check that Prometheus holds these hosts for that time and allows the query. {LOCAL_TIME}"
    return [Gap(kind="not_read", message=str(gap), fix=fix) for pulled in pulls for gap in pulled.gaps]
