"""`tailwatch parts`: what to replace before it fails."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tailwatch.cli import flags
from tailwatch.cli.output import console, say, show, warn
from tailwatch.cli.source import Source
from tailwatch_pipelines.wording import listed, moment

if TYPE_CHECKING:
    from tailwatch.config import Settings
    from tailwatch_pipelines.history import Span
    from tailwatch_pipelines.incidents.losses import Price
    from tailwatch_pipelines.reports.parts.results import Item, Parts

STYLES = {"replace": "bold red", "reset": "bold yellow", "watch": "bold"}
MOST_WATCHED = 20


def parts(
    paths: flags.OptionalPaths = None,
    url: flags.OptionalUrl = None,
    prometheus: flags.Prometheus = None,
    start: flags.From = None,
    end: flags.To = None,
    csv: Annotated[Path | None, typer.Option("--csv", help="Also write the list as CSV, for a ticket.")] = None,
    device: flags.Device = None,
    config: flags.Config = None,
    as_json: flags.Json = False,
) -> None:
    """List the links, optics, NICs, GPUs and hosts to replace, reset or watch, worst first.

    With `--prometheus` it also reads the counters from `--from` to `--to`, or to now. With neither files nor that, it
    asks a running service. It prints the commands that would drain each part's host, and runs none of them.

    Example: `tailwatch parts links.csv sacct.txt --prometheus http://prometheus:9090 --from 2026-12-01`
    """
    if url and (paths or prometheus):
        raise typer.BadParameter("give either --url of a running service, or PATH... and --prometheus URL to read")
    if (prometheus and not start) or ((start or end) and not prometheus):
        raise typer.BadParameter("--prometheus URL and --from TIME need each other")
    from tailwatch_pipelines.incidents.losses import Price
    from tailwatch_pipelines.reports.parts.results import Parts

    if paths or prometheus:
        settings = flags.settings(config, prometheus={"url": prometheus})
        found = _read(paths or [], settings, device, flags.span(start, end) if prometheus else None)
        price = Price.of(settings.incidents)
    else:
        source = Source(None, url, config)
        found, price = source.served(Parts, "/api/v1/parts"), source.served(Price, "/api/v1/price")
    if csv:
        from tailwatch.parts import as_csv

        csv.write_bytes(as_csv(found))
    show(found, as_json, lambda found: _print_parts(found, price))


def _read(paths: list[str], settings: "Settings", device: str | None, period: "Span | None") -> "Parts":
    from tailwatch.offline import loaded, scratch_service, warn_of
    from tailwatch.parts import parts_of

    gaps = []
    with loaded(paths, settings, device=device) if paths else scratch_service(settings) as service:
        if period:
            from tailwatch.transports.prometheus.history import pull

            warn_of(pulled := pull(service, period))
            gaps = pulled.gaps
        with console(stderr=True).status("Analysing"):
            service.monitor.catch_up(only=("derive", "incidents"))
            found = parts_of(service)
    for gap in gaps:
        warn(gap)
    found.not_checked += map(str, gaps)
    return found


def _print_parts(found: "Parts", price: "Price") -> None:
    watched = [item for item in found.items if item.action == "watch"]
    for item in found.items[: len(found.items) - len(watched) + MOST_WATCHED]:
        _print_item(item, price)
    if len(watched) > MOST_WATCHED:
        say(f"... and {len(watched) - MOST_WATCHED:,} more to watch, which --json and --csv list\n")
    if not found.items:
        say("No part shows a fault in what could be checked.\n")
    if found.capacity_left:
        say(f"Draining for every part to replace or reset leaves {found.capacity_left}.\n")
    for repair in found.repairs:
        say(f"repair {repair.outcome}: {repair.kind} {repair.name}", "bold")
        say(f"  {moment(repair.replaced) if repair.replaced else ''}. {repair.summary}\n")
    for text in found.not_checked:
        say(f"Not checked. {text}")


def _print_item(item: "Item", price: "Price") -> None:
    say(f"{item.action}: {item.kind} {item.name}" + (f" ({item.serial})" if item.serial else ""), STYLES[item.action])
    cost = (
        f"{price.text(item.lost_gpu_seconds)}, with any lost work and restart"
        if item.incidents
        else "no incident is put down to it"
    )
    lines = [
        ("why", item.reason),
        ("since", moment(item.since) + (f"; replaced at {moment(item.replaced)}" if item.replaced else "")),
        ("cost", cost),
        ("jobs", f"{listed(item.jobs, 8) or 'none known'} on it now"),
        ("left", item.capacity_left),
        *(("" if index else "run", command) for index, command in enumerate(item.commands)),
    ]
    for label, text in lines:
        say(f"  {label:<7}{text}")
    say()
