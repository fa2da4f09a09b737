from typing import Annotated

import typer

from tailwatch.cli import flags

app = typer.Typer()


@app.command(context_settings={"allow_extra_args": True})
def serve(
    context: typer.Context,
    data: flags.Data = None,
    host: Annotated[str | None, typer.Option(help="The address to listen on.", show_default="127.0.0.1")] = None,
    port: Annotated[int | None, typer.Option(help="The port to listen on.", show_default="8480")] = None,
    config: flags.Config = None,
    kafka: Annotated[str | None, typer.Option(metavar="SERVERS", help="Kafka bootstrap servers.")] = None,
    topic: Annotated[list[str] | None, typer.Option(help="The topics to read.", show_default="telemetry")] = None,
) -> None:
    """Run the service.

    Example: `tailwatch serve --data /var/lib/tailwatch --kafka broker:9092 --topic telemetry nccl`
    """
    from tailwatch import server
    from tailwatch.config import load_settings

    if context.args and not topic:
        raise typer.BadParameter(f"unexpected argument {context.args[0]!r}")
    topics = [name for given in [*(topic or []), *context.args] for name in given.split(",") if name]
    settings = load_settings(
        config, data=data, host=host, port=port, kafka={"servers": kafka, "topics": topics or None}
    )
    if topics and not settings.kafka.servers:
        raise typer.BadParameter("--topic needs --kafka SERVERS")
    server.serve(settings)
