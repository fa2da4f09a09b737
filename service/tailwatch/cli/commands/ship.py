from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tailwatch.cli import flags

if TYPE_CHECKING:
    from tailwatch.transports.shipping.destinations import Destination

app = typer.Typer()


@app.command()
def ship(
    paths: Annotated[list[str], typer.Argument(metavar="PATH...", help="Files, folders or quoted globs.")],
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on with new lines and files.")] = False,
    url: flags.OptionalUrl = None,
    kafka: Annotated[str | None, typer.Option(metavar="SERVERS", help="Kafka bootstrap servers.")] = None,
    topic: Annotated[str | None, typer.Option(help="The topic to write to.", show_default="telemetry")] = None,
    job: flags.Job = None,
    device: flags.Device = None,
    state: Annotated[
        Path | None,
        typer.Option(help="The file that records what was sent.", show_default="with --follow, under ~/.local/state"),
    ] = None,
    interval: Annotated[float, typer.Option(min=0.05, max=3600, help="Seconds between looks at the files.")] = 2,
    config: flags.Config = None,
) -> None:
    """Send Inspector's output and training logs from this host to the service or to Kafka, as they are written.

    Rotation, restarts and outages lose nothing. Of a training log, only the step lines are sent.

    Example: `tailwatch ship '/scratch/nccl-inspector-*' train.log --follow --url http://tailwatch:8480`
    """
    import signal
    from contextlib import suppress

    from tailwatch.cli.output import say, warn
    from tailwatch.transports.shipping.bookmarks import StateFile, default_state_path
    from tailwatch.transports.shipping.finding import find
    from tailwatch.transports.shipping.shipper import Shipper
    from tailwatch_pipelines.errors import InputError

    if bool(url) == bool(kafka) or (topic and not kafka):
        raise typer.BadParameter("give either --url URL, or --kafka SERVERS with an optional --topic")
    for path in paths:
        if not find([path]):
            if not follow:
                raise InputError(f"{path}: no such file, or a folder without files")
            warn(f"{path} has no files yet; waiting for some")
    if follow and not state:
        state = default_state_path(paths, repr((url, kafka, topic, job, device)))
    names = {name: value for name, value in (("job", job), ("device", device)) if value}
    shipper = Shipper(paths, _destination(url, kafka, topic, config, names), StateFile(state) if state else None, warn)
    if follow:
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        with suppress(KeyboardInterrupt):
            shipper.run(follow, interval)
        return
    shipper.run(follow, interval)
    for unread in shipper.passed_over():
        warn(f"passed over {unread}: it has no step lines, JSON lines or rows; `tailwatch ingest` reads other formats")
    say(f"{shipper.sent_bytes:,} bytes sent from {len(shipper.sent_files):,} files")
    if shipper.failures or (shipper.passed_over() and not shipper.sent_bytes and not state):
        raise typer.Exit(2)


def _destination(
    url: str | None, kafka: str | None, topic: str | None, config: Path | None, names: dict[str, str]
) -> "Destination":
    if kafka:
        from tailwatch.transports.shipping.to_kafka import KafkaDestination, kafka_options

        return KafkaDestination(kafka_options(config, kafka, topic), names)
    from tailwatch.transports.shipping.destinations import ServiceDestination

    return ServiceDestination(url or "", names)
