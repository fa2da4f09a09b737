from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tailwatch.cli import flags

if TYPE_CHECKING:
    from tailwatch.service import Service
    from tailwatch_pipelines.reports.accept.results import AcceptanceReport

app = typer.Typer()

EXIT_STATUS = {"pass": 0, "fail": 1, "inconclusive": 3}
STYLES = {"pass": "green", "fail": "red", "inconclusive": "yellow"}
MOST_ROWS = 30


@app.command()
def accept(
    paths: flags.OptionalPaths = None,
    url: flags.OptionalUrl = None,
    criteria: Annotated[
        Path | None,
        typer.Option("--criteria", help="A TOML file of limits. Without one, only a pairwise sweep is judged."),
    ] = None,
    report_path: Annotated[
        Path | None,
        typer.Option("--report", help="Also write the report, with versions, placement and sizes, as Markdown."),
    ] = None,
    start: flags.From = None,
    end: flags.To = None,
    job: flags.Job = None,
    device: flags.Device = None,
    config: flags.Config = None,
    as_json: flags.Json = False,
) -> None:
    """Check a cluster or a period against limits. Exits with 0 on a pass, 1 on a failure, 3 if inconclusive.

    Example: `tailwatch accept burn-in/ --criteria limits.toml --report acceptance.md`
    """
    from tailwatch.cli.output import print_json
    from tailwatch.cli.reporting import Source
    from tailwatch.spans import span_between
    from tailwatch_pipelines.reports.accept import report as acceptance
    from tailwatch_pipelines.reports.accept.criteria import parse_criteria
    from tailwatch_pipelines.reports.accept.markdown import as_markdown
    from tailwatch_pipelines.reports.accept.results import AcceptanceReport

    text, span = _read(criteria) if criteria else None, span_between(start, end)
    wanted = None if text is None else parse_criteria(text, str(criteria))

    def of_files(service: "Service") -> AcceptanceReport:
        return acceptance.accept(service.history(), span, wanted, service.settings.reports, service.settings.identity)

    params = {"from": start, "to": end, "criteria": text}
    report = Source(paths, url, config, job, device).report(AcceptanceReport, of_files, "/api/v1/accept", **params)
    if report_path:
        report_path.write_text(as_markdown(report, version("tailwatch")), encoding="utf-8")
    if as_json:
        print_json(report)
    else:
        _print(report)
    raise typer.Exit(EXIT_STATUS[report.verdict])


def _read(path: Path) -> str:
    from tailwatch_pipelines.reports.accept.criteria import MAX_CHARACTERS

    with path.open("rb") as file:
        raw = file.read(4 * MAX_CHARACTERS + 8)
    if raw[:2] in (b"\xff\xfe", b"\xfe\xff"):
        return raw.decode("utf-16", errors="replace")
    try:
        return raw.decode("utf-8-sig")
    except UnicodeDecodeError:
        return raw.decode("cp1252", errors="replace")


def _print(report: "AcceptanceReport") -> None:
    from tailwatch.cli.output import plain, print_table, say
    from tailwatch_pipelines.reports.wording import figure, period_text

    outcomes = sorted(report.outcomes, key=lambda outcome: ["fail", "inconclusive", "pass"].index(outcome.verdict))
    rows = [
        [plain(o.verdict, STYLES[o.verdict]), o.subject, o.criterion, figure(o.limit), figure(o.value), o.detail]
        for o in outcomes[:MOST_ROWS]
    ]
    if rows:
        print_table(
            ["Verdict", "Subject", "Criterion", "Limit", "Measured", "Detail"], rows, right=["Limit", "Measured"]
        )
        say(
            f"and {len(outcomes) - len(rows):,} more; --json and --report have them all\n"
            if outcomes[MOST_ROWS:]
            else ""
        )
    for sweep in report.sweeps:
        for number, group in enumerate(sweep.groups, 1):
            say(f"{sweep.op} group {number}: {' '.join(group)}")
    for note in report.notes:
        say(note)
    tally = ", ".join(f"{sum(o.verdict == verdict for o in outcomes):,} {verdict}" for verdict in STYLES)
    say(f"Period: {period_text(report.start, report.end)}")
    say(f"Verdict: {report.verdict} ({tally})", f"bold {STYLES[report.verdict]}")
