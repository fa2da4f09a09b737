from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tailwatch.cli import flags

if TYPE_CHECKING:
    from tailwatch.client import Client

app = typer.Typer()


@app.command()
def backup(
    target: Annotated[Path, typer.Argument(metavar="FOLDER", help="A folder that does not exist yet, or is empty.")],
    url: flags.OptionalUrl = None,
    data: flags.Data = None,
    config: flags.Config = None,
) -> None:
    """Copy the whole store while it serves. To restore, serve the copy: `tailwatch serve --data FOLDER`.

    Example: `tailwatch backup /backups/tailwatch-monday`
    """
    import tempfile

    from tailwatch.cli.output import say
    from tailwatch.cli.stores import reach
    from tailwatch.service import Service
    from tailwatch.store.backup import back_up

    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise typer.BadParameter(f"{target} is not an empty folder")
    target.parent.mkdir(parents=True, exist_ok=True)
    # The copy takes its name only when it is whole, so a broken one is never taken for a backup.
    with reach(url, data, config) as service, tempfile.TemporaryDirectory(dir=target.parent) as scratch:
        partial = Path(scratch, "partial")
        partial.mkdir()
        if isinstance(service, Service):
            back_up(service.store, partial)
        else:
            _download(service, Path(scratch, "backup.tar"), partial)
        partial.replace(target)
    size = sum(path.stat().st_size for path in target.rglob("*") if path.is_file())
    say(f"{size / 1e6:,.1f} MB copied to {target}")


def _download(client: "Client", archive: Path, folder: Path) -> None:
    import tarfile

    from tailwatch_pipelines.errors import InputError

    client.download("/api/v1/backup", archive)
    try:
        with tarfile.open(archive) as opened:
            opened.extractall(folder, filter="data")
    except tarfile.TarError as error:
        raise InputError(f"the service's answer is not a backup: {error}") from None
