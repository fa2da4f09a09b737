from typing import Annotated

import typer

from tailwatch.cli import flags, scale_flags

app = typer.Typer()


@app.command(context_settings={"allow_extra_args": True})
def serve(
    context: typer.Context,
    data: flags.Data = None,
    host: Annotated[str | None, typer.Option(help="The address to listen on.", show_default="127.0.0.1")] = None,
    port: Annotated[int | None, typer.Option(help="The port to listen on.", show_default="8480")] = None,
    config: flags.Config = None,
    kafka: scale_flags.Kafka = None,
    topic: scale_flags.Topics = None,
    archive: scale_flags.Archive = None,
    take_over: Annotated[
        bool, typer.Option("--take-over", help="Become the archive's owner, in place of a store that is gone.")
    ] = False,
    executor: scale_flags.Executor = None,
) -> None:
    """Run the service.

    Example: `tailwatch serve --data /var/lib/tailwatch --kafka broker:9092 --topic telemetry nccl`
    """
    from tailwatch import server
    from tailwatch.config import load_settings

    topics = scale_flags.topic_names(topic, context.args)
    sections = {"kafka": {"servers": kafka, "topics": topics}, "archive": {"url": archive}}
    settings = load_settings(config, data=data, host=host, port=port, executor=executor, **sections)
    if topics and not settings.kafka.servers:
        raise typer.BadParameter("--topic needs --kafka SERVERS")
    if take_over and not settings.archive.url:
        raise typer.BadParameter("--take-over needs --archive URL")
    if kafka and settings.archive.url:
        raise typer.BadParameter("with an archive, give --kafka to `tailwatch worker` instead")
    if settings.archive.url:
        # The workers read Kafka, so that one settings file can serve them all.
        settings.kafka = settings.kafka.model_copy(update={"servers": None})
    server.serve(settings, take_over=take_over)
