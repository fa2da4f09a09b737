"""The commands that run the service and its parts, and set Grafana up."""

import os
from pathlib import Path
from typing import Annotated

import typer

from tailwatch.cli import flags
from tailwatch.cli.output import print_json, print_table, say, warn
from tailwatch_pipelines.errors import InputError


def serve(
    context: typer.Context,
    data: flags.Data = None,
    host: flags.Host = None,
    port: flags.Port = None,
    config: flags.Config = None,
    kafka: flags.Kafka = None,
    topic: flags.Topics = None,
    prometheus: flags.Prometheus = None,
    archive: flags.Archive = None,
    take_over: Annotated[
        bool, typer.Option("--take-over", help="Become the archive's owner, in place of a store that is gone.")
    ] = False,
    executor: flags.Executor = None,
) -> None:
    """Run the service.

    With `--prometheus` it reads that server's last hours, and then follows it.

    Example: `tailwatch serve --data /var/lib/tailwatch --kafka broker:9092 --topic telemetry nccl`
    """
    from tailwatch import server

    topics = flags.topic_names(topic, context.args)
    sections = {
        "kafka": {"servers": kafka, "topics": topics},
        "archive": {"url": archive},
        "prometheus": {"url": prometheus},
    }
    settings = flags.settings(config, data=data, host=host, port=port, executor=executor, **sections)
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


def demo(
    port: flags.Port = None,
    host: flags.Host = None,
    data: Annotated[Path | None, typer.Option(help="Keep the demo's data here.", show_default="temporary")] = None,
    url: Annotated[str | None, typer.Option(help="Only feed the service that runs there.")] = None,
    kafka: Annotated[str | None, typer.Option(metavar="SERVERS", help="Only feed this Kafka.")] = None,
    topic: Annotated[str, typer.Option(help="The topic for --kafka.")] = "telemetry",
    config: flags.Config = None,
) -> None:
    """Run the service, fed by a simulated cluster with faults and a rollout.

    It starts with 21 minutes of history and goes on live, with a new fault every five minutes.

    Example: `tailwatch demo --port 8480`
    """
    from tailwatch.demo import feed

    if (url and kafka) or ((url or kafka) and (port or host)):
        raise typer.BadParameter("give one of --url, --kafka, or the demo's own --host and --port")
    with feed.demo_folder(data) as folder:
        if url or kafka:
            say("Feeding a simulated cluster's telemetry. Stop with Ctrl-C.")
            sending = feed.feed_url(url, folder) if url else feed.feed_kafka(str(kafka), topic, folder)
            feed.until_stopped(sending)
            return
        from tailwatch import server

        settings = flags.settings(config, data=folder, host=host, port=port)
        say(f"A simulated cluster of 48 GPUs is starting at {settings.url}/ (Ctrl-C stops it).")
        server.serve(settings, extra_tasks={"demo": feed.feed_service})


def worker(
    context: typer.Context,
    kafka: flags.Kafka = None,
    topic: flags.Topics = None,
    archive: flags.Archive = None,
    config: flags.Config = None,
) -> None:
    """Decode a share of the Kafka topics into an archive, for `serve --archive`. Run as many as you need.

    Example: `tailwatch worker --kafka broker:9092 --topic telemetry nccl --archive s3://telemetry/tailwatch`
    """
    from tailwatch.worker import work

    topics = flags.topic_names(topic, context.args)
    work(flags.settings(config, kafka={"servers": kafka, "topics": topics}, archive={"url": archive}))


def provision(
    grafana: Annotated[str | None, typer.Option(metavar="URL", help="Grafana's address, with any sub-path.")] = None,
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="Write provisioning files here instead.")] = None,
    tailwatch_url: Annotated[
        str | None,
        typer.Option(metavar="URL", help="Where Grafana's server reaches Tailwatch.", show_default=flags.DEFAULT_URL),
    ] = None,
    folder: Annotated[str | None, typer.Option(help="The folder's title.", show_default="Tailwatch")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Say what would change, and change nothing.")] = False,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace dashboards edited in Grafana.")] = False,
    no_datasource: Annotated[bool, typer.Option("--no-datasource", help="Leave the data source out.")] = False,
    no_plugins: Annotated[bool, typer.Option("--no-plugins", help="Only the dashboard for Prometheus.")] = False,
    mounted_at: Annotated[
        str, typer.Option(metavar="PATH", help="With --out: the path at which Grafana finds those files.")
    ] = "/etc/grafana/provisioning",
    config: flags.Config = None,
    json: flags.Json = False,
) -> None:
    """Install the data source, folder and dashboards in Grafana, or write them as files.

    Grafana's token comes from TAILWATCH_GRAFANA__TOKEN or GRAFANA_TOKEN. Grafana is given TAILWATCH_READ_TOKEN.

    Example: `tailwatch provision --grafana https://ops.example/grafana --tailwatch-url http://tailwatch:8480`
    """
    from pydantic import SecretStr

    from tailwatch.grafana import options_of, provision_configured
    from tailwatch_dashboards.provisioning.base import ProvisionError
    from tailwatch_dashboards.provisioning.files import write_files

    given = {
        "url": grafana,
        "tailwatch_url": tailwatch_url,
        "folder": folder,
        "overwrite": overwrite or None,
        "datasource": False if no_datasource else None,
        "plugins": False if no_plugins else None,
    }
    settings = flags.settings(config, grafana=given)
    if (grafana and out) or not (out or settings.grafana.url):
        raise typer.BadParameter("give either --grafana URL or --out DIR")
    if not (settings.grafana.token or settings.grafana.user) and (token := os.environ.get("GRAFANA_TOKEN")):
        settings.grafana = settings.grafana.model_copy(update={"token": SecretStr(token)})
    try:
        if out:
            options = options_of(settings)
            report = write_files(out, options, needs_token=settings.has_tokens, mounted_at=mounted_at, dry_run=dry_run)
        else:
            report = provision_configured(settings, dry_run=dry_run)
    except ProvisionError as error:
        raise InputError(str(error)) from None
    if json:
        print_json(report)
    else:
        steps = [(step.kind, step.name, step.action, step.note) for step in report.steps]
        print_table(["What", "Name", "Would be" if dry_run else "Result", "Note"], steps)
    for warning in report.warnings:
        warn(warning)
