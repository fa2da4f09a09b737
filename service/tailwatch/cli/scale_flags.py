"""The flags that say where input comes from, where samples are kept and where analyses run."""

from typing import Annotated, Literal

import typer

Kafka = Annotated[str | None, typer.Option("--kafka", metavar="SERVERS", help="Kafka bootstrap servers.")]
Topics = Annotated[list[str] | None, typer.Option("--topic", help="The topics to read.", show_default="telemetry")]
Archive = Annotated[
    str | None, typer.Option("--archive", metavar="URL", help="The archive: a shared folder, or s3://bucket/prefix.")
]
Executor = Annotated[
    Literal["local", "ray"] | None,
    typer.Option("--executor", help="Where the analyses' heavy steps run.", show_default="local"),
]


def topic_names(given: list[str] | None, following: list[str]) -> list[str] | None:
    """`--topic a b`, `--topic a,b` and `--topic a --topic b` are the same."""
    if following and not given:
        raise typer.BadParameter(f"unexpected argument {following[0]!r}")
    return [name for word in [*(given or []), *following] for name in word.split(",") if name] or None
