from typing import Annotated

import typer

from tailwatch.cli import flags

app = typer.Typer()


@app.command()
def change(
    kind: Annotated[str, typer.Argument(help="Such as firmware, nccl, driver, routing or config.", show_default=False)],
    scope: Annotated[str, typer.Option(help="Device, host or job names or globs, separated by spaces.")] = "*",
    was: Annotated[str | None, typer.Option("--from", help="The version or value before.")] = None,
    now: Annotated[str | None, typer.Option("--to", help="The version or value after.")] = None,
    note: Annotated[str | None, typer.Option(help="Anything else, such as a ticket.")] = None,
    time: Annotated[
        str | None, typer.Option(help="When it took effect: ISO 8601 or epoch.", show_default="now")
    ] = None,
    url: flags.Url = flags.DEFAULT_URL,
    as_json: flags.Json = False,
) -> None:
    """Record a change, and print its id for `tailwatch gate`.

    Example: `tailwatch change firmware --scope 'gpu-a0[1-8]' --from 28.39.2048 --to 28.42.1000`
    """
    from tailwatch.cli.output import print_json, say
    from tailwatch.client import Client

    body = {"time": time, "kind": kind, "scope": scope, "from": was, "to": now, "note": note}
    recorded = Client(url).post("/api/v1/changes", body)
    if as_json:
        print_json(recorded)
    else:
        say(recorded["id"])
