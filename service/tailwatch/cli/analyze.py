"""`tailwatch analyze`, and incidents and events for a terminal."""

from collections import Counter
from collections.abc import Sequence
from datetime import datetime
from typing import TYPE_CHECKING

import typer

from tailwatch.cli import flags
from tailwatch.cli.output import console, print_json, print_table, say, warn
from tailwatch.cli.verdicts import print_verdict

if TYPE_CHECKING:
    from tailwatch.analysis import Analysis
    from tailwatch.transports.prometheus.gaps import Gap
    from tailwatch_pipelines.incidents.losses import Price
    from tailwatch_pipelines.incidents.results import Culprit, Event, Incident
    from tailwatch_pipelines.records import RecordName

MOST_STOPS = 10
EVENTS_SHOWN = 10


def analyze(
    paths: flags.OptionalPaths = None,
    job: flags.Job = None,
    device: flags.Device = None,
    html: flags.Html = None,
    archive: flags.Archive = None,
    prometheus: flags.Prometheus = None,
    start: flags.From = None,
    end: flags.To = None,
    executor: flags.Executor = None,
    config: flags.Config = None,
    as_json: flags.Json = False,
) -> None:
    """Find the incidents, regressions and events in files, with the service's own analysis and no server.

    With `--prometheus` it also reads the counters from `--from` to `--to`, or to now.
    With `--archive` it analyses that history again instead, in whole hours from `--from` to `--to`.

    Example: `tailwatch analyze counters/ nccl-inspector-8812/ links.csv --html incident.html`
    """
    if bool(paths or prometheus) == bool(archive):
        raise typer.BadParameter("give either PATH... or --archive URL, or --prometheus URL with or without PATH...")
    if (start or end) and not (archive or prometheus):
        raise typer.BadParameter("--from and --to need --archive URL or --prometheus URL")
    if prometheus and not start:
        raise typer.BadParameter("--prometheus needs --from TIME")
    from tailwatch.analysis import analysis_of, unaccounted_stops
    from tailwatch.offline import archived, loaded, scratch_service, warn_of
    from tailwatch_pipelines.incidents.losses import Price

    settings = flags.settings(config, executor=executor, archive={"url": archive}, prometheus={"url": prometheus})
    span, price = flags.span(start, end), Price.of(settings.incidents)
    gaps: list[Gap] = []
    if paths:
        opened = loaded(paths, settings, job=job, device=device)
    else:
        opened = archived(settings, span) if archive else scratch_service(settings)
    with opened as service:
        if prometheus:
            from tailwatch.transports.prometheus.history import pull

            pulled = pull(service, span)
            warn_of(pulled)
            gaps = pulled.gaps
        with console(stderr=True).status("Analysing"):
            analysis = analysis_of(service)
        rows = service.store.row_counts()
        for name, last in unaccounted_stops(service, analysis.incidents)[:MOST_STOPS]:
            warn(f"{name} sent nothing after {last:%H:%M:%S} UTC; without GPU activity a hang looks like an end")
        if html:
            from tailwatch.web.report import write_report

            write_report(html, **dict(analysis), history=service.history(), **dict(price))
    if as_json:
        print_json({**dict(analysis), "gaps": gaps} if prometheus else analysis)
    else:
        _print_analysis(analysis, rows, price, complete=not gaps)
    for gap in gaps:
        warn(gap)


def _print_analysis(analysis: "Analysis", rows: "dict[RecordName, int]", price: "Price", complete: bool) -> None:
    from tailwatch_pipelines.seen import qualified, unseen

    say(f"Rows read: {', '.join(f'{count:,} {record}' for record, count in rows.items() if count) or 'none'}\n")
    for incident in analysis.incidents:
        _print_incident(incident, price)
    if not analysis.incidents:
        has_jobs = rows["collectives"] or rows["timings"] or rows["latencies"]
        none = "No incident was found." if complete else "No slowdown shows in what was read, but some is missing."
        blind = "Without collectives or step times, no slowdown can be seen."
        say(f"{qualified(none, analysis.seen) if has_jobs else blind}\n")
    elif lack := unseen(analysis.seen):
        say(f"There may be more: {lack}.\n")
    for regression in analysis.regressions:
        print_verdict(regression)
        say()
    if analysis.events:
        _print_events(analysis.events)


def _print_incident(incident: "Incident", price: "Price") -> None:
    from tailwatch_pipelines.incidents.runbooks import RUNBOOKS

    say(f"{incident.cause}: {incident.summary}" if incident.summary else incident.cause, "bold red")
    least = "the GPU count is unknown; for each GPU, " * bool(incident.gpus_unknown)
    lines = [
        ("id", incident.id),
        ("when", _period(incident.start, incident.end)),
        ("jobs", ", ".join(incident.jobs)),
        ("cost", least + price.text(incident.lost_gpu_seconds)),
        *([("confidence", f"{incident.confidence:.0%}")] if incident.confidence else []),
        *(
            (culprit.role, _place(culprit))
            for culprit in incident.culprits
            if culprit.role != "victim" or not incident.deaths
        ),
        *(("evidence", evidence.summary) for evidence in incident.evidence),
        *(("ruled out", text) for text in incident.ruled_out),
        *(("not checked", text) for text in incident.not_checked),
        *(("next", text) for text in [one.next_step for one in incident.deaths] or RUNBOOKS[incident.cause].check),
    ]
    previous = None
    for label, text in lines:
        say(f"  {label if label != previous else '':<12}{text}")
        previous = label
    say()


def _print_events(events: Sequence["Event"]) -> None:
    """A storm makes hundreds, so only the gravest are listed."""
    kinds = Counter(event.kind for event in events).most_common()
    say(f"Events on ports and GPUs: {', '.join(f'{count} {kind}' for kind, count in kinds)}", "bold")
    gravest = sorted(events, key=lambda event: (not event.harmful, event.start))[:EVENTS_SHOWN]
    print_table(("when", "kind", "what"), ((_period(e.start, e.end), e.kind, e.summary) for e in gravest))
    if len(events) > EVENTS_SHOWN:
        say(f"... and {len(events) - EVENTS_SHOWN} more, which --json lists")


def _period(start: datetime, end: datetime | None) -> str:
    if end is None:
        return f"since {start:%Y-%m-%d %H:%M:%S} UTC"
    return f"{start:%Y-%m-%d %H:%M:%S} to {end:{'' if end.date() == start.date() else '%Y-%m-%d '}%H:%M:%S} UTC"


def _place(culprit: "Culprit") -> str:
    ends = [(culprit.device, culprit.port), (culprit.peer_device, culprit.peer_port)]
    link = " <-> ".join(" ".join(filter(None, end)) for end in ends if any(end))
    details = {"priority": culprit.queue, "GPU": culprit.gpu, "rank": culprit.rank}
    return ", ".join(filter(None, [link, *(f"{name} {value}" for name, value in details.items() if value is not None)]))
