"""The commands that read files: to show them, to load them, or to send them as they grow."""

import asyncio
import json
import os
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tailwatch.cli import flags
from tailwatch.cli.output import print_json, say, warn
from tailwatch.clock import utc_now
from tailwatch_pipelines.errors import InputError

if TYPE_CHECKING:
    from tailwatch.config import Settings
    from tailwatch.ingest.batching import Receipt
    from tailwatch.transports.prometheus.history import Pulled
    from tailwatch.transports.shipping.destinations import Destination
    from tailwatch_pipelines.formats.options import StepPattern
    from tailwatch_pipelines.history import Span


def inspect(
    paths: flags.OptionalPaths = None,
    as_json: flags.Json = False,
    job: flags.Job = None,
    device: flags.Device = None,
    format: Annotated[str | None, typer.Option("--format", help="The format, where it is not detected.")] = None,
    list_formats: Annotated[bool, typer.Option("--formats", help="List the formats, and read nothing.")] = False,
    config: flags.Config = None,
) -> None:
    """Show what would be read from files, in which unit, and what would be skipped and why. Nothing is stored.

    With `--json`, every row is printed on a line of its own, which `tailwatch ingest` reads back.

    Example: `tailwatch inspect all_reduce.log counters/ --device leaf1`
    """
    from tailwatch.cli import inspection

    if list_formats:
        inspection.print_formats(as_json)
        return
    if not paths:
        raise typer.BadParameter("give a file, a folder, or - for standard input", param_hint="PATH")
    context = flags.settings(config).context("input", utc_now(), job=job, device=device)
    inspection.inspect_files(paths, context, format, as_json)


def ingest(
    paths: flags.OptionalPaths = None,
    url: flags.OptionalUrl = None,
    data: flags.Data = None,
    prometheus: flags.Prometheus = None,
    start: flags.From = None,
    end: flags.To = None,
    job: flags.Job = None,
    device: flags.Device = None,
    format: Annotated[str | None, typer.Option(help="Overrules detection.")] = None,
    config: flags.Config = None,
    as_json: flags.Json = False,
    time: Annotated[
        str | None, typer.Option(help="The time of rows that have none.", show_default="when the file was last changed")
    ] = None,
    replaces: Annotated[
        bool, typer.Option("--replace", help="Withdraw the links, and its jobs' placements, that this one file lacks.")
    ] = False,
) -> None:
    """Load files into a running service, or into a stopped one's folder. Loading a file twice changes nothing.

    With `--prometheus` it also loads the counters from `--from` to `--to`, or to now. If some could not be read, the
    rest is stored, the gaps are listed and the exit status is 2.

    Example: `tailwatch ingest logs/ links.csv --url http://127.0.0.1:8480`
    """
    from tailwatch.ingest.batching import Receipt
    from tailwatch.ingest.files import find_files
    from tailwatch.ingest.loading import load_files
    from tailwatch.offline import warn_of
    from tailwatch.service import Service
    from tailwatch.spans import time_given
    from tailwatch.transports.prometheus.history import Pulled, pull

    if bool(url) == bool(data):
        raise typer.BadParameter("give either --url URL or --data DIR")
    if not (paths or prometheus):
        raise typer.BadParameter("give PATH..., --prometheus URL or both")
    if (prometheus and not start) or ((start or end) and not prometheus):
        raise typer.BadParameter("--prometheus URL and --from TIME need each other")
    if replaces and len(find_files(paths or [])) != 1:
        raise typer.BadParameter("--replace takes one file")
    settings = flags.settings(config, data=data, prometheus={"url": prometheus})
    taken = time_given("--time", time) if time else None
    span, receipt, pulled = flags.span(start, end), Receipt(), Pulled()
    if url:
        if paths:
            names = {"job": job, "device": device, "time": time, "replace": "true" if replaces else None}
            receipt = _send(paths, url, settings, names, format)
        if prometheus:
            pulled = _relay(url, settings, span)
    else:
        # So that a mistyped path does not leave an empty store behind.
        find_files(paths or [])
        with Service(settings) as service:
            if paths:
                receipt = load_files(
                    service.ingestor, paths, job=job, device=device, format=format, time=taken, replaces=replaces
                )
            if prometheus:
                pulled = pull(service, span)
    receipt += pulled
    warn_of(receipt)
    for gap in pulled.gaps:
        warn(gap)
    if as_json:
        print_json(Pulled(**dict(receipt), gaps=pulled.gaps) if prometheus else receipt)
    else:
        say(f"{receipt.accepted:,} rows accepted, {receipt.rejected:,} rejected")
        if replaces:
            _print_withdrawn(receipt)
    if pulled.gaps or (receipt.rejected and not receipt.accepted):
        raise typer.Exit(2)


def _print_withdrawn(receipt: "Receipt") -> None:
    from pydantic_core import to_json

    undo = ". To put them back, save these lines as a .jsonl file and ingest it:" * bool(receipt.withdrawn)
    say(f"{len(receipt.withdrawn):,} rows withdrawn{undo}")
    for row in receipt.withdrawn:
        print(to_json(row).decode())


def _relay(url: str, settings: "Settings", span: "Span") -> "Pulled":
    """Prometheus' answers are sent on as they are, like files."""
    from tailwatch.client import Client
    from tailwatch.ingest.batching import Receipt
    from tailwatch.transports.prometheus.history import pull_into
    from tailwatch_pipelines.formats.counters.prometheus_api import PROMETHEUS_API

    with Client(url, "INGEST") as client:

        async def send(answers: bytes, address: str) -> Receipt:
            params = {"name": address, "format": PROMETHEUS_API.name}
            response = await asyncio.to_thread(client.request, "POST", "/api/v1/ingest", params, content=answers)
            return Receipt.model_validate(client.json_of(response))

        return pull_into(send, settings, span)


def _send(
    paths: list[str], url: str, settings: "Settings", names: dict[str, str | None], format: str | None
) -> "Receipt":
    """The files are sent undecoded, so that the service keeps what it rejects. `[read]` is sent with them."""
    from tailwatch.client import Client
    from tailwatch.ingest.batching import Receipt
    from tailwatch.ingest.files import read_pieces

    if settings.counters.model_fields_set:
        warn("[counters] is not sent along; the service reads counters by its own settings")
    if settings.read.model_fields_set:
        names = {**names, "read": settings.read.model_dump_json(exclude_unset=True)}
    total = Receipt()
    rest = "\nThe files before it were sent, and those after it were not." if len(paths) > 1 else ""
    with Client(url, "INGEST") as client:
        for piece in read_pieces(paths, settings.decoding_limits, format, settings.read):
            params = {**names, "name": piece.source, "line_offset": piece.line_offset, "format": piece.format}
            params["guessed_job"] = piece.guessed_job
            params["modified"] = piece.written.isoformat() if piece.written else None
            response = client.request("POST", "/api/v1/ingest", params, accept=(400,), content=piece.data)
            answer = client.json_of(response)
            if "accepted" not in answer:
                raise InputError(f"{piece.source}: {answer.get('detail', 'the answer is no receipt')}")
            receipt = Receipt.model_validate(answer)
            if response.is_error and not (piece.in_folder or piece.line_offset):
                raise InputError(f"{receipt.errors[0]}{rest}")
            total += receipt
    return total


def ship(
    paths: Annotated[list[str], typer.Argument(metavar="PATH...", help="Files, folders or quoted globs.")],
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on with new lines and files.")] = False,
    url: flags.OptionalUrl = None,
    kafka: flags.Kafka = None,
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
    from tailwatch.transports.shipping.bookmarks import StateFile, default_state_path
    from tailwatch.transports.shipping.finding import find
    from tailwatch.transports.shipping.shipper import Shipper
    from tailwatch_pipelines.formats.step_patterns import FRAMEWORKS, own_framework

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
    own = _own_patterns(config)
    if own and url:
        names["read"] = json.dumps({"step_logs": [pattern.model_dump() for pattern in own]})
    frameworks = (*(own_framework(one.name, one.pattern, one.unit) for one in own), *FRAMEWORKS)
    destination = _destination(url, kafka, topic, config, names)
    shipper = Shipper(paths, destination, StateFile(state) if state else None, warn, frameworks)
    if follow:
        with suppress(KeyboardInterrupt):
            shipper.run(follow, interval)
        return
    shipper.run(follow, interval)
    for unread in shipper.passed_over():
        warn(f"passed over {unread}: it has no step lines, JSON lines or rows; `tailwatch ingest` reads other formats")
    say(f"{shipper.sent_bytes:,} bytes sent from {len(shipper.sent_files):,} files")
    if shipper.failures or (shipper.passed_over() and not shipper.sent_bytes and not state):
        raise typer.Exit(2)


def _own_patterns(config: Path | None) -> "tuple[StepPattern, ...]":
    """The settings load the analyses, so they are read only if they hold a pattern."""
    names = {name.upper() for name in os.environ}
    is_set = "TAILWATCH_READ__STEP_LOGS" in names or (
        config and config.is_file() and b"step_logs" in config.read_bytes()
    )
    return flags.settings(config).read.step_logs if is_set else ()


def _destination(
    url: str | None, kafka: str | None, topic: str | None, config: Path | None, names: dict[str, str]
) -> "Destination":
    if kafka:
        from tailwatch.transports.shipping.to_kafka import KafkaDestination, kafka_options

        return KafkaDestination(kafka_options(config, kafka, topic), names)
    from tailwatch.transports.shipping.destinations import ServiceDestination

    return ServiceDestination(url or "", names)
