"""The arguments and flags that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

DEFAULT_URL = "http://127.0.0.1:8480"

_PATHS = typer.Argument(metavar="PATH...", help="Files, folders or globs; `-` is standard input.", show_default=False)
Paths = Annotated[list[str], _PATHS]
OptionalPaths = Annotated[list[str] | None, _PATHS]
Json = Annotated[bool, typer.Option("--json", help="Print JSON, and nothing else, on standard output.")]
Config = Annotated[Path | None, typer.Option("--config", envvar="TAILWATCH_CONFIG", help="A TOML file of settings.")]
Job = Annotated[str | None, typer.Option("--job", help="The job, where the input names none.")]
Device = Annotated[str | None, typer.Option("--device", help="The switch or host, where the input names none.")]
Data = Annotated[Path | None, typer.Option("--data", help="The store's folder.")]
Url = Annotated[str, typer.Option("--url", envvar="TAILWATCH_URL", help="The running service.")]
OptionalUrl = Annotated[str | None, typer.Option("--url", help=f"A running service, such as {DEFAULT_URL}.")]
From = Annotated[str | None, typer.Option("--from", help="The first time to include: ISO 8601 or epoch.")]
To = Annotated[str | None, typer.Option("--to", help="The last time to include.")]
Html = Annotated[Path | None, typer.Option("--html", help="Also write the result as one self-contained page.")]
