from typing import TYPE_CHECKING, Annotated, NamedTuple

import typer

from tailwatch.cli import flags

if TYPE_CHECKING:
    from tailwatch.config import Settings
    from tailwatch_pipelines.records import Records

app = typer.Typer()

MAX_REJECTS_SHOWN = 20

Markdown = Annotated[bool, typer.Option("--markdown", help="Print Markdown, for a ticket or a pull request.")]


@app.command()
def compare(
    before: Annotated[str, typer.Argument(help="A file, folder or glob from before the change.", show_default=False)],
    after: Annotated[str, typer.Argument(help="The same from after it.", show_default=False)],
    as_json: flags.Json = False,
    as_markdown: Markdown = False,
    html: flags.Html = None,
    config: flags.Config = None,
    job: flags.Job = None,
    device: flags.Device = None,
) -> None:
    """Say whether AFTER is slower than BEFORE: nccl-tests output, collectives, traces or step logs.

    Exits 0 for no change or an improvement, 1 for a regression and 3 when the data cannot tell.

    Example: `tailwatch compare runs/nccl-2.18/ runs/nccl-2.21/`
    """
    from tailwatch.cli.verdicts import EXIT_STATUS, print_as_asked
    from tailwatch.config import load_settings
    from tailwatch_pipelines.regressions import compare as comparing

    if as_json and as_markdown:
        raise typer.BadParameter("choose one of --json and --markdown")
    if before == after == "-":
        raise typer.BadParameter("only one side can come from standard input")
    settings = load_settings(config)
    old, new = (_read(path, settings, job, device) for path in (before, after))
    verdict = comparing.compare(
        old.records, new.records, settings.regressions, files=old.files | new.files, failures=new.failures
    )
    verdict.notes.append(f"Before: {before}. After: {after}.")
    if html:
        from tailwatch.web.report import write_report

        write_report(html, regressions=[verdict])
    print_as_asked(verdict, as_json=as_json, as_markdown=as_markdown)
    raise typer.Exit(EXIT_STATUS[verdict.verdict])


class _Side(NamedTuple):
    records: "Records"
    # Each benchmark run's file.
    files: dict[str, str]
    failures: list[str]


def _read(path: str, settings: "Settings", job: str | None, device: str | None) -> _Side:
    from tailwatch.cli.output import warn
    from tailwatch.clock import utc_now
    from tailwatch.ingest.files import passing_over, read_pieces
    from tailwatch_pipelines.errors import InputError
    from tailwatch_pipelines.formats.base import FailedRunError, combine

    context = settings.context(path, utc_now(), job=job, device=device)
    parts, failures = [], []
    files: dict[str, str] = {}
    for piece in read_pieces([path], context.limits):
        with passing_over(piece):
            try:
                parts.append(piece.decode(context))
            except FailedRunError as error:
                failures.append(f"{error}.")
                raise
            if (collectives := parts[-1].records.get("collectives")) is not None:
                files |= dict.fromkeys(collectives["run"].drop_nulls().unique(), piece.source)
    decoded = combine(parts)
    for message in [*decoded.warnings, *decoded.rejects[:MAX_REJECTS_SHOWN]]:
        warn(message)
    if decoded.rejected > MAX_REJECTS_SHOWN:
        warn(f"and {decoded.rejected - MAX_REJECTS_SHOWN:,} more bad rows in {path}")
    if not decoded.records.keys() & {"collectives", "timings"}:
        raise InputError(f"{path} holds no collectives or timings, so there are no durations to compare")
    return _Side(decoded.records, files, failures)
