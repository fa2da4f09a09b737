import time
from typing import Annotated
from urllib.parse import quote

import typer

from tailwatch.cli import flags
from tailwatch.cli.commands.compare import Markdown

app = typer.Typer()

POLL_SECONDS = 2


@app.command()
def gate(
    change: Annotated[
        str, typer.Argument(help="The change's id, as `tailwatch change` prints it.", show_default=False)
    ],
    url: flags.Url = flags.DEFAULT_URL,
    timeout: Annotated[float, typer.Option(min=0, help="Seconds to wait for an answer; 0 looks once.")] = 3600,
    final: Annotated[bool, typer.Option("--final", help="Pass only once the verdict is final.")] = False,
    as_json: flags.Json = False,
    as_markdown: Markdown = False,
    config: flags.Config = None,
) -> None:
    """Wait until a change is shown to be inside or outside the acceptance envelope, `[regressions.envelope]`.

    Exits 0 inside it, 1 outside it and 3 when the time is up, or the verdict final, and the data cannot tell.

    Example: `tailwatch gate $(tailwatch change firmware --scope 'gpu-a0[1-8]' --to 28.42) && ./upgrade-the-rest`
    """
    from tailwatch.cli import output, verdicts
    from tailwatch.client import Client
    from tailwatch.config import load_settings
    from tailwatch_pipelines.regressions.envelope import accept
    from tailwatch_pipelines.regressions.results import Regression

    if as_json and as_markdown:
        raise typer.BadParameter("choose one of --json and --markdown")
    if not change.strip():
        raise typer.BadParameter("the change's id is empty")
    thresholds, client = load_settings(config).regressions, Client(url)
    deadline, said = time.monotonic() + timeout, ""
    while True:
        verdict = Regression.model_validate(client.get(f"/api/v1/regressions/{quote(change.strip(), safe='')}"))
        outcome = accept(verdict, thresholds)
        if final and not verdict.final and outcome != "regression":
            outcome = "inconclusive"
        if outcome != "inconclusive" or verdict.final or time.monotonic() >= deadline:
            break
        if verdict.summary != said:
            output.console(stderr=True).print(output.plain(f"waiting: {(said := verdict.summary)}"), soft_wrap=True)
        time.sleep(max(min(POLL_SECONDS, deadline - time.monotonic()), 0))
    answer = {"regression": "fail", "inconclusive": "undecided"}.get(outcome, "pass")
    envelope = thresholds.envelope.model_dump()
    if as_json:
        output.print_json({"gate": answer, "envelope": envelope, **verdict.model_dump()})
    else:
        verdicts.print_as_asked(verdict, as_json=False, as_markdown=as_markdown)
        print(f"\nGate: {answer}. The envelope is {', '.join(f'{name} x{most:g}' for name, most in envelope.items())}.")
    raise typer.Exit(verdicts.EXIT_STATUS[outcome])
