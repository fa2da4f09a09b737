"""`tailwatch job`: why one job was slow, or died."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Annotated
from urllib.parse import quote

import typer

from tailwatch.cli import flags
from tailwatch.cli.output import say, show
from tailwatch.cli.source import Source
from tailwatch_pipelines.wording import duration_text, moment

if TYPE_CHECKING:
    from tailwatch_pipelines.reports.job.results import JobReport

STYLES = {"healthy": "bold green", "unknown": "bold yellow"}


def job(
    id: Annotated[str, typer.Argument(metavar="ID", help="The job's id or name; of an array, one task: 8812_3.")],
    paths: flags.OptionalPaths = None,
    prometheus: flags.Prometheus = None,
    url: flags.OptionalUrl = None,
    attempt: Annotated[
        int | None,
        typer.Option(min=1, help="Which run of a requeued job.", show_default="the latest whose steps are known"),
    ] = None,
    start: flags.From = None,
    end: flags.To = None,
    timezone: Annotated[
        str | None,
        typer.Option(metavar="ZONE", help="Of the log's and sacct's times, such as Europe/Berlin.", show_default="UTC"),
    ] = None,
    html: flags.Html = None,
    config: flags.Config = None,
    as_json: flags.Json = False,
) -> None:
    """Say whether a job was slow, hung or failed, whether it was the network, which part, and what it cost.

    With `--prometheus` it reads the counters of the job's own hosts, switches and time, within `--from` and `--to` if
    they are given. With neither files nor that, it asks a running service.

    Example: `tailwatch job 8812 slurm-8812.out sacct.txt --prometheus http://prometheus:9090`
    """
    if url and (paths or prometheus):
        raise typer.BadParameter("give either --url of a running service, or PATH... and --prometheus URL to read")
    if (start or end) and not prometheus:
        raise typer.BadParameter("--from and --to need --prometheus URL")
    from tailwatch.cli.job_sources import report_from
    from tailwatch.offline import scratch_service
    from tailwatch.web.report import write_report
    from tailwatch_pipelines.incidents.losses import Price
    from tailwatch_pipelines.reports.job.results import JobReport

    if paths or prometheus:
        period = flags.span(start, end) if prometheus else None
        settings = flags.settings(config, prometheus={"url": prometheus}, read={"timezone": timezone})
        with scratch_service(settings) as service:
            report = report_from(service, id, attempt, paths or [], period)
            if html:
                price = Price.of(service.settings.incidents)
                write_report(html, report.incidents, history=service.history(), job=report, **dict(price))
    else:
        source = Source(None, url, config)
        report = source.served(JobReport, f"/api/v1/jobs/{quote(id, safe='')}", attempt=attempt)
        if html:
            write_report(html, report.incidents, job=report, **dict(source.served(Price, "/api/v1/price")))
    show(report, as_json, _print_report)


def _print_report(report: "JobReport") -> None:
    from tailwatch_pipelines.incidents.runbooks import RUNBOOKS

    say(report.summary, STYLES.get(report.state, "bold red"))
    say(report.description)
    _section("Timeline (UTC)", (f"{entry.time:%Y-%m-%d %H:%M:%S}  {entry.summary}" for entry in report.timeline))
    _section("Ruled out", report.ruled_out)
    _section("Could not be seen", (f"{gap.message}. {gap.fix}" for gap in report.not_seen))
    checks = [check for incident in report.incidents[:1] for check in RUNBOOKS[incident.cause].check]
    _section("Next", [report.next_step] if report.next_step else checks)
    _section("Restarts", (f"{moment(one.resumed)}, after {duration_text(one.seconds)}" for one in report.restarts))
    _section("Verdicts", (f"{moment(one.time)}  {one.summary}" for one in report.verdicts))
    others = [one for one in report.attempts if one.attempt != report.attempt]
    _section("Other runs under this id", (f"--attempt {one.attempt}, from {moment(one.start)}" for one in others))


def _section(title: str, lines: Iterable[str]) -> None:
    for index, line in enumerate(lines):
        if not index:
            say(f"\n{title}", "bold")
        say(f"  {line}")
