import typer

from tailwatch.cli import flags, scale_flags

app = typer.Typer()


@app.command(context_settings={"allow_extra_args": True})
def worker(
    context: typer.Context,
    kafka: scale_flags.Kafka = None,
    topic: scale_flags.Topics = None,
    archive: scale_flags.Archive = None,
    config: flags.Config = None,
) -> None:
    """Decode a share of the Kafka topics into an archive, for `serve --archive`. Run as many as you need.

    Example: `tailwatch worker --kafka broker:9092 --topic telemetry nccl --archive s3://telemetry/tailwatch`
    """
    from tailwatch.config import load_settings
    from tailwatch.worker import work

    topics = scale_flags.topic_names(topic, context.args)
    work(load_settings(config, kafka={"servers": kafka, "topics": topics}, archive={"url": archive}))
