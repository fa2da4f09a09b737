"""The arguments and flags that several commands share."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

if TYPE_CHECKING:
    from tailwatch.config import Settings
    from tailwatch_pipelines.history import Span

DEFAULT_URL = "http://127.0.0.1:8480"

_URL_HELP = f"A running service, such as {DEFAULT_URL}."
_PATHS = typer.Argument(metavar="PATH...", help="Files, folders or globs; `-` is standard input.", show_default=False)
Paths = Annotated[list[str], _PATHS]
OptionalPaths = Annotated[list[str] | None, _PATHS]
Json = Annotated[bool, typer.Option("--json", help="Print JSON, and nothing else, on standard output.")]
Config = Annotated[Path | None, typer.Option("--config", envvar="TAILWATCH_CONFIG", help="A TOML file of settings.")]
Job = Annotated[str | None, typer.Option("--job", help="The job, where the input names none.")]
Device = Annotated[str | None, typer.Option("--device", help="The switch or host, where the input names none.")]
Data = Annotated[Path | None, typer.Option("--data", help="The store's folder.")]
Url = Annotated[str, typer.Option("--url", envvar="TAILWATCH_URL", help=_URL_HELP)]
OptionalUrl = Annotated[str | None, typer.Option("--url", help=_URL_HELP)]
From = Annotated[str | None, typer.Option("--from", help="The first time to include: ISO 8601 or epoch.")]
To = Annotated[str | None, typer.Option("--to", help="The last time to include.")]
Host = Annotated[str | None, typer.Option(help="The address to listen on.", show_default="127.0.0.1")]
Port = Annotated[int | None, typer.Option(help="The port to listen on.", show_default="8480")]
Html = Annotated[Path | None, typer.Option("--html", help="Also write the result as one self-contained page.")]
Kafka = Annotated[str | None, typer.Option("--kafka", metavar="SERVERS", help="Kafka bootstrap servers.")]
Topics = Annotated[list[str] | None, typer.Option("--topic", help="The topics to read.", show_default="telemetry")]
Archive = Annotated[
    str | None, typer.Option("--archive", metavar="URL", help="The archive: a shared folder, or s3://bucket/prefix.")
]
Prometheus = Annotated[
    str | None,
    typer.Option("--prometheus", metavar="URL", help="Read history from Prometheus, VictoriaMetrics, Thanos or Mimir."),
]
Executor = Annotated[
    Literal["local", "ray"] | None,
    typer.Option("--executor", help="Where the analyses' heavy steps run.", show_default="local"),
]


def settings(config: Path | None, **given: Any) -> "Settings":
    """Imported late, as `span` is too: both need polars, which `--help` should not wait for."""
    from tailwatch.config import load_settings

    return load_settings(config, **given)


def span(start: str | None, end: str | None) -> "Span":
    from tailwatch.spans import span_between

    return span_between(start, end)


def topic_names(given: list[str] | None, following: list[str]) -> list[str] | None:
    """`--topic a b`, `--topic a,b` and `--topic a --topic b` are the same."""
    if following and not given:
        raise typer.BadParameter(f"unexpected argument {following[0]!r}")
    return [name for word in [*(given or []), *following] for name in word.split(",") if name] or None


def service_url(given: str | None) -> str:
    return given or os.environ.get("TAILWATCH_URL") or DEFAULT_URL
