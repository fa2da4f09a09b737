from pathlib import Path
from typing import Annotated

import typer

from tailwatch.cli import flags

app = typer.Typer()


@app.command()
def demo(
    port: Annotated[int | None, typer.Option(help="The port to listen on.", show_default="8480")] = None,
    host: Annotated[str | None, typer.Option(help="The address to listen on.", show_default="127.0.0.1")] = None,
    data: Annotated[Path | None, typer.Option(help="Keep the demo's data here.", show_default="temporary")] = None,
    url: Annotated[str | None, typer.Option(help="Only feed the service that runs there.")] = None,
    kafka: Annotated[str | None, typer.Option(metavar="SERVERS", help="Only feed this Kafka.")] = None,
    topic: Annotated[str, typer.Option(help="The topic for --kafka.")] = "telemetry",
    config: flags.Config = None,
) -> None:
    """Run the service, fed by a simulated cluster with faults and a rollout.

    It starts with a quarter of an hour of history and goes on live, with a new fault every five minutes.

    Example: `tailwatch demo --port 8480`
    """
    from tailwatch.cli import output
    from tailwatch.demo import destinations

    if (url and kafka) or ((url or kafka) and (port or host)):
        raise typer.BadParameter("give one of --url, --kafka, or the demo's own --host and --port")
    with destinations.demo_folder(data) as folder:
        if url or kafka:
            output.say("Feeding a simulated cluster's telemetry. Stop with Ctrl-C.")
            feed = destinations.feed_url(url, folder) if url else destinations.feed_kafka(str(kafka), topic, folder)
            destinations.until_stopped(feed)
            return
        from tailwatch import server
        from tailwatch.config import load_settings

        settings = load_settings(config, data=folder, host=host, port=port)
        output.say(f"A simulated cluster of 48 GPUs is starting at {settings.url}/ (Ctrl-C stops it).")
        server.serve(settings, extra_tasks={"demo": destinations.feed_service})
