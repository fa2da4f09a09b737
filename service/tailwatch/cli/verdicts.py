"""Printing a verdict, and the exit status that goes with it."""

from tailwatch.cli import output
from tailwatch_pipelines.regressions import layout
from tailwatch_pipelines.regressions.results import Outcome, Verdict

EXIT_STATUS: dict[Outcome, int] = {"no_change": 0, "improvement": 0, "regression": 1, "inconclusive": 3}
STYLES: dict[str, str] = {"regression": "bold red", "improvement": "green", "inconclusive": "yellow"}
# On a narrow terminal these columns go, in this order, until the table fits. JSON and Markdown have them all.
DISPENSABLE = ("p95", "can see", "samples", "busbw GB/s", "ranks", "before", "after")
COLUMN_GAP = 3
# A longer table leaves out the groups that did not move.
MOST_ROWS = 50


def print_verdict(verdict: Verdict) -> None:
    output.say(layout.title(verdict), STYLES.get(verdict.verdict, "bold"))
    output.say(verdict.summary)
    telling = [group for group in verdict.groups if group.verdict != "no_change" or len(verdict.groups) <= MOST_ROWS]
    for table in (_fitted(layout.groups_table(telling)), layout.differences_table(verdict)):
        if table.rows:
            output.say()
            style = STYLES if table.columns[-1] == "verdict" else {}
            rows = ([*row[:-1], output.plain(row[-1], style.get(row[-1], ""))] for row in table.rows)
            output.print_table(table.columns, rows, right=layout.NUMBER_COLUMNS if style else ())
    if unchanged := len(verdict.groups) - len(telling):
        output.say(f"{unchanged} unchanged groups are not shown; --markdown has them all.", "dim")
    if remarks := layout.remarks(verdict):
        output.say()
        for remark in remarks:
            output.say(remark)


def print_as_asked(verdict: Verdict, *, as_json: bool, as_markdown: bool) -> None:
    if as_json:
        output.print_json(verdict)
    elif as_markdown:
        print(layout.markdown(verdict), end="")
    else:
        print_verdict(verdict)


def _fitted(table: layout.Table) -> layout.Table:
    columns = zip(table.columns, *table.rows, strict=True)
    widths = {cells[0]: max(map(len, cells)) + COLUMN_GAP for cells in columns}
    for name in DISPENSABLE:
        if sum(widths.values()) - COLUMN_GAP > output.console().width:
            widths.pop(name, None)
    kept = [index for index, name in enumerate(table.columns) if name in widths]
    return layout.Table(list(widths), [[row[index] for index in kept] for row in table.rows])
