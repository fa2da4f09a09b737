from typing import TYPE_CHECKING

import typer

from tailwatch.cli import flags, scale_flags

if TYPE_CHECKING:
    from tailwatch.analysis import Analysis
    from tailwatch_pipelines.records import RecordName

app = typer.Typer()

MOST_STOPS = 10


@app.command()
def analyze(
    paths: flags.OptionalPaths = None,
    job: flags.Job = None,
    device: flags.Device = None,
    html: flags.Html = None,
    archive: scale_flags.Archive = None,
    start: flags.From = None,
    end: flags.To = None,
    executor: scale_flags.Executor = None,
    config: flags.Config = None,
    as_json: flags.Json = False,
) -> None:
    """Find the incidents, regressions and events in files, with the service's own analysis and no server.

    With `--archive` it analyses that history again instead, in whole hours from `--from` to `--to`.

    Example: `tailwatch analyze counters/ nccl-inspector-8812/ links.csv --html incident.html`
    """
    if bool(paths) == bool(archive):
        raise typer.BadParameter("give either PATH... or --archive URL")
    if (start or end) and not archive:
        raise typer.BadParameter("--from and --to need --archive URL")
    from tailwatch.analysis import analysis_of, unaccounted_stops
    from tailwatch.cli.output import console, print_json, warn
    from tailwatch.config import load_settings
    from tailwatch.offline import archived, loaded
    from tailwatch.spans import span_between

    settings, span = load_settings(config, executor=executor, archive={"url": archive}), span_between(start, end)
    with loaded(paths, settings, job=job, device=device) if paths else archived(settings, span) as service:
        with console(stderr=True).status("Analysing"):
            analysis = analysis_of(service)
        rows = service.store.row_counts()
        for name, last in unaccounted_stops(service, analysis.incidents)[:MOST_STOPS]:
            warn(f"{name} sent nothing after {last:%H:%M:%S} UTC; without GPU activity a hang looks like an end")
        if html:
            from tailwatch.web.report import write_report

            write_report(html, **dict(analysis), history=service.history())
    if as_json:
        print_json(analysis)
    else:
        _print(analysis, rows)


def _print(analysis: "Analysis", rows: "dict[RecordName, int]") -> None:
    from tailwatch.cli.incidents import print_events, print_incident
    from tailwatch.cli.output import say
    from tailwatch.cli.verdicts import print_verdict

    say(f"Rows read: {', '.join(f'{count:,} {record}' for record, count in rows.items() if count) or 'none'}\n")
    for incident in analysis.incidents:
        print_incident(incident)
    if not analysis.incidents:
        has_jobs = rows["collectives"] or rows["timings"]
        say("No job was slowed.\n" if has_jobs else "Without collectives or step times, no slowdown can be seen.\n")
    for regression in analysis.regressions:
        print_verdict(regression)
        say()
    if analysis.events:
        print_events(analysis.events)
