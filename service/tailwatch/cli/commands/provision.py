from pathlib import Path
from typing import Annotated

import typer

from tailwatch.cli import flags

app = typer.Typer()


@app.command()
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
    import os

    from pydantic import SecretStr

    from tailwatch.cli import output
    from tailwatch.config import load_settings
    from tailwatch.grafana import options_of, provision_configured
    from tailwatch_dashboards.provisioning.files import write_files
    from tailwatch_dashboards.provisioning.report import ProvisionError
    from tailwatch_pipelines.errors import InputError

    given = {
        "url": grafana,
        "tailwatch_url": tailwatch_url,
        "folder": folder,
        "overwrite": overwrite or None,
        "datasource": False if no_datasource else None,
        "plugins": False if no_plugins else None,
    }
    settings = load_settings(config, grafana=given)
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
        output.print_json(report)
    else:
        steps = [(step.kind, step.name, step.action, step.note) for step in report.steps]
        output.print_table(["What", "Name", "Would be" if dry_run else "Result", "Note"], steps)
    for warning in report.warnings:
        output.warn(warning)
