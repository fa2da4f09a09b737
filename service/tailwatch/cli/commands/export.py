from pathlib import Path
from typing import Annotated, Literal

import typer

from tailwatch.cli import flags

app = typer.Typer()


@app.command()
def export(
    target: Annotated[Path, typer.Argument(metavar="FOLDER", help="Gets one file a record.")],
    record: Annotated[list[str] | None, typer.Option(help="Only this record. May be repeated.")] = None,
    format: Annotated[Literal["parquet", "csv"], typer.Option(help="Parquet reads back exactly.")] = "parquet",
    start: flags.From = None,
    end: flags.To = None,
    url: flags.OptionalUrl = None,
    data: flags.Data = None,
    config: flags.Config = None,
) -> None:
    """Write stored rows to files. `tailwatch analyze FOLDER` then gives their results on any machine.

    Example: `tailwatch export evidence/ --from 2026-11-02T02:00Z --to 2026-11-02T04:00Z`
    """
    from tailwatch.cli.output import say
    from tailwatch.cli.stores import reach
    from tailwatch.service import Service
    from tailwatch.spans import span_between
    from tailwatch.store import export as files
    from tailwatch_pipelines.records import RECORDS

    if unknown := set(record or ()) - RECORDS.keys():
        raise typer.BadParameter(f"{unknown.pop()!r} is not one of {', '.join(RECORDS)}", param_hint="--record")
    span = span_between(start, end)
    paths = {name: target / f"{name}.{format}" for name in RECORDS if not record or name in record}
    if taken := [path for path in paths.values() if path.exists()]:
        raise typer.BadParameter(f"{taken[0]} exists already")
    with reach(url, data, config) as service:
        target.mkdir(parents=True, exist_ok=True)
        for name, path in paths.items():
            partial = path.with_name(f".{path.name}.partial")
            if isinstance(service, Service):
                rows = files.export(service.store, name, span, format, partial)
            else:
                params = {"format": format, "from": start, "to": end}
                rows = int(service.download(f"/api/v1/export/{name}", partial, **params)["X-Rows"])
            if rows or record:
                say(f"{rows:>14,} rows  {partial.replace(path)}")
            else:
                partial.unlink()
                say(f"{rows:>14,} rows  {name}")
