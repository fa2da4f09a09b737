import sys
from pathlib import Path
from typing import Annotated

import typer

from tailwatch.cli import flags

app = typer.Typer()


@app.command()
def changepoints(
    file: Annotated[str, typer.Argument(help="A `time,value` table; `-` is standard input.", show_default=False)],
    min_effect: Annotated[
        float | None,
        typer.Option(min=0, max=100, help="The smallest shift, as a share of the level.", show_default="0.007"),
    ] = None,
    as_json: flags.Json = False,
    config: flags.Config = None,
) -> None:
    """Find the lasting shifts in any series. Spikes are passed over, and the unit does not matter.

    Example: `tailwatch changepoints step-times.csv --min-effect 0.05`
    """
    from tailwatch.cli import output
    from tailwatch.clock import utc_now
    from tailwatch.config import load_settings
    from tailwatch_pipelines.errors import LimitError
    from tailwatch_pipelines.regressions.changepoints import MIN_EFFECT
    from tailwatch_pipelines.regressions.series import change_points, read_series

    context = load_settings(config).context("stdin" if file == "-" else file, utc_now())
    with sys.stdin.buffer if file == "-" else Path(file).open("rb") as stream:
        data = stream.read(context.limits.max_bytes + 1)
    if len(data) > context.limits.max_bytes:
        raise LimitError(f"{context.source}: larger than the limit of {context.limits.max_bytes:,} bytes")
    series = read_series(data, context)
    if not series["value"].count():
        output.warn(f"{context.source} holds no values")
    points = change_points(series, MIN_EFFECT if min_effect is None else min_effect)
    if as_json:
        output.print_json({"changepoints": points})
    elif not points:
        output.say(f"No lasting shift in {series['value'].count():,} values.")
    else:
        columns = ["index", "time (UTC)", "before", "after", "change"]
        rows = (
            [p.index, f"{p.time:%Y-%m-%d %H:%M:%S}", f"{p.before:.6g}", f"{p.after:.6g}", _change(p.before, p.after)]
            for p in points
        )
        output.print_table(columns, rows, right=["index", "before", "after", "change"])


def _change(before: float, after: float) -> str:
    return f"{(after - before) / abs(before):+.1%}" if before else ""
