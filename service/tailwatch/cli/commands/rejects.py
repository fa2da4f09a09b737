from typing import Annotated

import typer

from tailwatch.cli import flags

app = typer.Typer()


@app.command()
def rejects(
    replay: Annotated[bool, typer.Option("--replay", help="Read them again, and store what is now readable.")] = False,
    limit: Annotated[int, typer.Option(min=1, max=10_000, help="The most to list.")] = 50,
    url: flags.Url = flags.DEFAULT_URL,
    as_json: flags.Json = False,
) -> None:
    """List the input that the service set aside, or replay it after a fix.

    Example: `tailwatch rejects --replay`
    """
    from tailwatch.cli.output import print_json, print_table, say
    from tailwatch.client import Client

    with Client(url) as client:
        answer = client.post("/api/v1/rejects/replay") if replay else client.get("/api/v1/rejects", limit=limit)
    if as_json:
        print_json(answer)
    elif replay:
        say(f"{answer['accepted']:,} rows are now stored; {answer['rejected']:,} are still rejected")
    elif not answer["items"]:
        say("Nothing has been rejected.")
    else:
        columns = ("time", "source", "line", "reason", "id")
        print_table(columns, ([item[name] for name in columns] for item in answer["items"]), right=["line"])
        if answer["next"]:
            say(f"These are the latest {limit}; --limit shows more.")
