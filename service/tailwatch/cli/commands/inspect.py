"""`tailwatch inspect`."""

from typing import Annotated

import typer

from tailwatch.cli import flags

app = typer.Typer()


@app.command()
def inspect(
    paths: flags.OptionalPaths = None,
    as_json: flags.Json = False,
    job: flags.Job = None,
    device: flags.Device = None,
    format: Annotated[str | None, typer.Option("--format", help="The format, where it is not detected.")] = None,
    list_formats: Annotated[bool, typer.Option("--formats", help="List the formats, and read nothing.")] = False,
    config: flags.Config = None,
) -> None:
    """Show what would be read from files, in which unit, and what would be skipped and why. Nothing is stored.

    With `--json`, every row is printed on a line of its own, which `tailwatch ingest` reads back.

    Example: `tailwatch inspect all_reduce.log counters/ --device leaf1`
    """
    from datetime import UTC, datetime

    from tailwatch.cli import inspection
    from tailwatch.config import load_settings

    if list_formats:
        inspection.print_formats(as_json)
        return
    if not paths:
        raise typer.BadParameter("give a file, a folder, or - for standard input", param_hint="PATH")
    context = load_settings(config).context("input", datetime.now(UTC), job=job, device=device)
    inspection.inspect_files(paths, context, format, as_json)
