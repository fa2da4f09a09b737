from typing import TYPE_CHECKING, Annotated

import typer

from tailwatch.cli import flags

if TYPE_CHECKING:
    from tailwatch.config import Settings
    from tailwatch.ingest.batching import Receipt

app = typer.Typer()


@app.command()
def ingest(
    paths: flags.Paths,
    url: flags.OptionalUrl = None,
    data: flags.Data = None,
    job: flags.Job = None,
    device: flags.Device = None,
    format: Annotated[str | None, typer.Option(help="Overrules detection.")] = None,
    config: flags.Config = None,
    as_json: flags.Json = False,
) -> None:
    """Load files into a running service, or into a stopped one's folder. Loading a file twice changes nothing.

    Example: `tailwatch ingest logs/ links.csv --url http://127.0.0.1:8480`
    """
    from tailwatch.cli.output import print_json, say
    from tailwatch.config import load_settings
    from tailwatch.ingest.files import find_files
    from tailwatch.ingest.loading import load_files
    from tailwatch.offline import warn_of
    from tailwatch.service import Service

    if bool(url) == bool(data):
        raise typer.BadParameter("give either --url URL or --data DIR")
    settings = load_settings(config, data=data)
    if url:
        receipt = _send(paths, url, settings, {"job": job, "device": device}, format)
    else:
        # So that a mistyped path does not leave an empty store behind.
        find_files(paths)
        with Service(settings) as service:
            receipt = load_files(service.ingestor, paths, job=job, device=device, format=format)
    warn_of(receipt)
    if as_json:
        print_json(receipt)
    else:
        say(f"{receipt.accepted:,} rows accepted, {receipt.rejected:,} rejected")
    if receipt.rejected and not receipt.accepted:
        raise typer.Exit(2)


def _send(
    paths: list[str], url: str, settings: "Settings", names: dict[str, str | None], format: str | None
) -> "Receipt":
    """The bytes go as they are, so the service keeps what it rejects. Of our settings, `[read]` goes along."""
    from tailwatch.cli.output import warn
    from tailwatch.client import Client
    from tailwatch.ingest.batching import Receipt
    from tailwatch.ingest.files import read_pieces
    from tailwatch_pipelines.errors import InputError

    if settings.counters.model_fields_set:
        warn("[counters] is not sent along; the service reads counters by its own settings")
    if settings.read.model_fields_set:
        names = {**names, "read": settings.read.model_dump_json(exclude_unset=True)}
    total = Receipt()
    rest = "\nThe files before it were sent, and those after it were not." if len(paths) > 1 else ""
    with Client(url, "INGEST") as client:
        for piece in read_pieces(paths, settings.limits.for_decoders, format):
            params = {**names, "name": piece.source, "line_offset": piece.line_offset, "format": piece.format}
            response = client.request("POST", "/api/v1/ingest", params, accept=(400,), content=piece.data)
            answer = client.json_of(response)
            if "accepted" not in answer:
                raise InputError(f"{piece.source}: {answer.get('detail', 'the answer is no receipt')}")
            receipt = Receipt.model_validate(answer)
            if response.is_error and not (piece.in_folder or piece.line_offset):
                raise InputError(f"{receipt.errors[0]}{rest}")
            total += receipt
    return total
