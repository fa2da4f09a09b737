from typing import Annotated

import typer

from tailwatch.cli import flags

app = typer.Typer()


@app.command()
def sql(
    query: Annotated[str, typer.Argument(help="One SELECT in DuckDB's SQL. Each record is a table.")],
    start: flags.From = None,
    end: flags.To = None,
    limit: Annotated[int, typer.Option(min=1, max=10_000, help="The most rows to show.")] = 1000,
    url: flags.OptionalUrl = None,
    data: flags.Data = None,
    config: flags.Config = None,
    as_json: flags.Json = False,
) -> None:
    """Query the stored rows. It is read-only and time-limited, and can reach neither files nor the network.

    Example: `tailwatch sql "SELECT device, port, max(drops) FROM ports GROUP BY ALL" --from 2026-11-02`
    """
    from tailwatch.cli.output import print_json, print_table, warn
    from tailwatch.cli.stores import reach
    from tailwatch.service import Service
    from tailwatch.spans import span_between
    from tailwatch.store.sandbox import Answer, run_sql

    span = span_between(start, end)
    with reach(url, data, config) as service:
        if isinstance(service, Service):
            answer = run_sql(service.store, query, span, limit, service.settings.limits.query_seconds)
        else:
            answer = Answer(**service.post("/api/v1/sql", {"sql": query, "limit": limit}, **{"from": start, "to": end}))
    if answer.truncated:
        warn(f"only the first {limit:,} rows are shown (--limit)")
    if as_json:
        print_json(answer)
    else:
        first = zip(answer.columns, answer.rows[0] if answer.rows else (), strict=False)
        print_table(answer.columns, answer.rows, right=[name for name, cell in first if isinstance(cell, int | float)])
