"""`tailwatch job`: why one job was slow."""

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated
from urllib.parse import quote

import typer

from tailwatch.cli import flags
from tailwatch.cli.output import console, say, show
from tailwatch.cli.reports import Source
from tailwatch_pipelines.wording import listed, moment

if TYPE_CHECKING:
    from tailwatch.service import Service
    from tailwatch_pipelines.reports.job.results import JobReport

STYLES = {"healthy": "bold green", "unknown": "bold yellow"}


def job(
    id: Annotated[str, typer.Argument(metavar="ID", help="The job's id or name; of an array, one task: 8812_3.")],
    paths: flags.OptionalPaths = None,
    url: flags.OptionalUrl = None,
    attempt: Annotated[
        int | None,
        typer.Option(min=1, help="Which run of a requeued job.", show_default="the latest whose steps are known"),
    ] = None,
    html: flags.Html = None,
    config: flags.Config = None,
    as_json: flags.Json = False,
) -> None:
    """Say whether a job was slow, whether it was the network, which part, and what it cost.

    Example: `tailwatch job 8812 slurm-8812.out sacct.txt counters/ links.csv`
    """
    from tailwatch.jobs import report_of
    from tailwatch.offline import scratch_service
    from tailwatch.web.report import write_report
    from tailwatch_pipelines.reports.job.results import JobReport

    if url and paths:
        raise typer.BadParameter("give either files to read or --url of a running service, not both")
    if paths:
        with scratch_service(flags.settings(config)) as service:
            _load(service, id, paths)
            with console(stderr=True).status("Analysing"):
                service.monitor.catch_up(only=("derive", "incidents"))
                report = report_of(service, id, attempt, listed(paths, ranked=True))
            if html:
                write_report(html, report.incidents, history=service.history(), job=report)
    else:
        route = f"/api/v1/jobs/{quote(id, safe='')}"
        report = Source(None, url, config).served(JobReport, route, attempt=attempt)
        if html:
            write_report(html, report.incidents, job=report)
    show(report, as_json, _print_report)


def _load(service: "Service", name: str, paths: list[str]) -> None:
    """One file of steps that names no job, given by itself and not in a folder, is this job's log."""
    from tailwatch.ingest.files import find_files
    from tailwatch.ingest.loading import load_files
    from tailwatch.offline import warn_of

    find_files(paths)
    logs = [path for path in paths if Path(path).is_file() and _is_unnamed_log(service, path)]
    own = logs if len(logs) == 1 else []
    for files, job in ((own, name), ([path for path in paths if path not in own], None)):
        if files:
            warn_of(load_files(service.ingestor, files, job=job))


def _is_unnamed_log(service: "Service", path: str) -> bool:
    from tailwatch.ingest.files import decode_files

    records = next(decode_files([path], service.ingestor.context(""))).records
    return (
        records.keys() & {"timings", "gpus"} == {"timings"}
        and records["timings"]["job_guessed"].all(ignore_nulls=False) is True
    )


def _print_report(report: "JobReport") -> None:
    from tailwatch_pipelines.incidents.runbooks import RUNBOOKS

    say(report.summary, STYLES.get(report.state, "bold red"))
    say(report.description)
    _section("Timeline (UTC)", (f"{entry.time:%Y-%m-%d %H:%M:%S}  {entry.summary}" for entry in report.timeline))
    _section("Ruled out", report.ruled_out)
    _section("Could not be seen", (f"{gap.message}. {gap.fix}" for gap in report.not_seen))
    _section("Next", (check for incident in report.incidents[:1] for check in RUNBOOKS[incident.cause].check))
    others = [one for one in report.attempts if one.attempt != report.attempt]
    _section("Other runs under this id", (f"--attempt {one.attempt}, from {moment(one.start)}" for one in others))


def _section(title: str, lines: Iterable[str]) -> None:
    for index, line in enumerate(lines):
        if not index:
            say(f"\n{title}", "bold")
        say(f"  {line}")
