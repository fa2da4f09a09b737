"""`tailwatch feedback`, `accuracy` and `case`: what people found, and what follows from it."""

import io
import zipfile
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any
from urllib.parse import quote

import typer

from tailwatch.cli import flags
from tailwatch.cli.output import print_table, say, show, warn
from tailwatch.cli.source import Source
from tailwatch_pipelines.errors import InputError
from tailwatch_pipelines.wording import counted, figure

if TYPE_CHECKING:
    from tailwatch_pipelines.reports.accuracy import Accuracy

IncidentId = Annotated[str, typer.Argument(metavar="INCIDENT", help="The incident's id.", show_default=False)]


def feedback(
    incident: IncidentId,
    cause: Annotated[str | None, typer.Option(help="The cause that was found. `none` means a false alarm.")] = None,
    device: Annotated[str | None, typer.Option(help="The switch or host at fault.")] = None,
    port: Annotated[str | None, typer.Option(help="Its port.")] = None,
    gpu: Annotated[int | None, typer.Option(help="Its GPU.")] = None,
    by: Annotated[str | None, typer.Option(help="Who found it.")] = None,
    comment: Annotated[str | None, typer.Option(help="Anything else worth keeping.")] = None,
    url: flags.Url = flags.DEFAULT_URL,
    as_json: flags.Json = False,
) -> None:
    """Record what an incident turned out to be. Without `--cause`, show what has been recorded.

    Tailwatch's own cause without `--device` confirms its culprit too. Later feedback replaces earlier, which is kept.

    Example: `tailwatch feedback inc-3f2a9c1b7e04 --cause link_errors --device leaf2 --port swp7 --comment "dirty"`
    """
    from tailwatch.client import Client

    found = {"cause": cause, "device": device, "port": port, "gpu": gpu, "by": by, "comment": comment}
    if cause is None and any(value is not None for value in found.values()):
        raise typer.BadParameter("give --cause too; `none` means a false alarm")
    route = _route(incident, "feedback")
    with Client(url) as client:
        answer = client.get(route) if cause is None else client.post(route, found)
    for warning in answer.get("warnings", ()):
        warn(warning)
    show(answer, as_json, _print_feedback)


def accuracy(
    url: flags.Url = flags.DEFAULT_URL, start: flags.From = None, end: flags.To = None, as_json: flags.Json = False
) -> None:
    """Show how often Tailwatch was right here, by cause and confidence, going by people's feedback.

    Example: `tailwatch accuracy --from 2026-11-01`
    """
    from tailwatch_pipelines.reports.accuracy import Accuracy

    found = Source(None, url, None).served(Accuracy, "/api/v1/accuracy", **{"from": start, "to": end})
    show(found, as_json, _print_accuracy)


def case(
    incident: IncidentId,
    out: Annotated[Path, typer.Option("--out", help="A new or empty folder for the files.", show_default=False)],
    start: flags.From = None,
    end: flags.To = None,
    url: flags.Url = flags.DEFAULT_URL,
) -> None:
    """Export an incident that has feedback as a labelled case, with every name replaced.

    It holds the records from 30 minutes before to 10 minutes after, unless `--from` or `--to` say otherwise.

    Example: `tailwatch case inc-3f2a9c1b7e04 --out cases/dirty-fibre`
    """
    from tailwatch.client import Client

    if out.exists() and any(out.iterdir()):
        raise InputError(f"{out} is not empty; a case needs a folder of its own")
    with Client(url) as client:
        packed = client.request("GET", _route(incident, "case"), {"from": start, "to": end}).content
    try:
        with zipfile.ZipFile(io.BytesIO(packed)) as archive:
            archive.extractall(out)
            say(f"Wrote {', '.join(archive.namelist())} to {out}. Names are replaced; times and numbers are real.")
    except zipfile.BadZipFile:
        raise InputError("the answer is not a Tailwatch case; check --url") from None


def _route(incident: str, part: str) -> str:
    return f"/api/v1/incidents/{quote(incident, safe='')}/{part}"


def _print_feedback(answer: dict[str, Any]) -> None:
    def named(cause: str, place: dict[str, Any]) -> str:
        gpu = None if place.get("gpu") is None else f"GPU {place['gpu']}"
        return " ".join(filter(None, [cause, place.get("device"), place.get("port") or gpu]))

    rows = [
        (
            one["given"][:19].replace("T", " "),
            one["by"],
            named(one["cause"], one),
            named(one["answer"]["cause"], next(iter(one["answer"]["culprits"]), {})),
            one["outcome"].replace("_", " ") + ("" if one["stands"] else " (replaced)"),
            one["comment"],
        )
        for one in answer.get("items", [answer])
    ]
    if rows:
        print_table(["given (UTC)", "by", "found", "Tailwatch said", "outcome", "comment"], rows)
    else:
        say("No feedback yet. Give some with --cause.")


def _print_accuracy(found: "Accuracy") -> None:
    say(f"People judged {found.overall.judged:,} of {counted(found.incidents, 'incident')}.")
    counts = ["judged", "right", "wrong_culprit", "wrong_cause", "false_alarm", "explained"]
    numbers = [*(name.replace("_", " ") for name in counts), "share right", "95% interval", "mean confidence"]
    for title, tallies in (("cause", [*found.by_cause, found.overall]), ("confidence", found.by_confidence)):
        rows = [
            (
                one.name,
                *(getattr(one, name) for name in counts),
                "-" if one.share_right is None else f"{one.share_right:.0%}",
                " to ".join(f"{end:.0%}" for end in one.interval or ()) or "-",
                figure(one.mean_confidence, 2),
            )
            for one in tallies
            if one.judged
        ]
        if rows:
            say()
            print_table([title, *numbers], rows, numbers)
