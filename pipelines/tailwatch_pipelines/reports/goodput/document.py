"""The goodput report for people. Text, Markdown and HTML all show the same tables."""

from collections.abc import Mapping, Sequence
from functools import partial
from html import escape
from typing import NamedTuple

from tailwatch_pipelines.reports.goodput.results import Goodput, GoodputPeriod, Lost, Totals
from tailwatch_pipelines.seen import qualified
from tailwatch_pipelines.wording import counted, gpu_hours, markdown_table, markdown_text, money, period_text

MOST_ROWS = 20
_PAGE = """<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>Goodput</title>
<style>
:root {{ color-scheme: light dark; font: 15px/1.5 system-ui, sans-serif; }}
body {{ max-width: 60rem; margin: 2rem auto; padding: 0 1rem; }}
section {{ overflow-x: auto; }}
table {{ border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums; }}
th, td {{ padding: .3rem .6rem; border-bottom: 1px solid #8884; text-align: right; }}
th:first-child, td:first-child {{ text-align: left; overflow-wrap: anywhere; }}
.bar {{ display: flex; height: 1.2rem; margin: .2rem 0 .8rem; print-color-adjust: exact; }}
.productive {{ background: #2a7ab0; }}
.lost {{ background: #d9602a; }}
.unobserved {{ background: repeating-linear-gradient(45deg, #8886 0 4px, #8882 4px 8px); }}
</style>
</head>
<body>
<h1>Goodput</h1>
{body}
</body>
</html>
"""
_SHARES = ("productive", "lost", "unobserved")


class Table(NamedTuple):
    """The first column holds names, and the others numbers."""

    title: str
    columns: list[str]
    rows: list[list[str]]


def headline(report: Goodput) -> str:
    figures = (
        f"{period_text(report.start, report.end)}: {gpu_hours(report.allocated_gpu_seconds)} GPU-hours were "
        f"allocated to {counted(report.jobs, 'job')}{(report.jobs and f', of which {_shares(report)}') or ''}."
    )
    before = period_text(report.previous.start, report.previous.end)
    return f"{qualified(figures, report.seen)} The period before is {before}."


def tables(report: Goodput) -> list[Table]:
    before, priced = report.previous, ["cost"] * (report.gpu_hour_price is not None)
    amount = partial(money, currency=report.currency)

    def beside(title: str, now: Mapping[str, Lost], then: Mapping[str, Lost]) -> Table:
        def hours(period: GoodputPeriod, lost: Lost | None) -> str:
            # A period in which nothing was observed is not one without loss.
            return "-" if period.goodput is None else gpu_hours(lost.lost_gpu_seconds if lost else 0)

        rows = [
            [
                name,
                hours(report, now.get(name)),
                hours(before, then.get(name)),
                *(amount(now[name].lost_cost if name in now else 0) for _ in priced),
            ]
            for name in {**now, **then}
        ]
        return _cut(Table(f"Lost by {title}", [title, "GPU-hours", "before", *priced], rows), len(rows))

    periods = (report, before)
    totals = [
        [f"{kind} GPU-hours", *(gpu_hours(getattr(one, f"{kind}_gpu_seconds")) if one.jobs else "-" for one in periods)]
        for kind in ("allocated", *_SHARES)
    ]
    totals.append(["goodput", *(_percent(one.goodput) for one in periods)])
    totals += [
        [f"cost of {kind} time", *(amount(getattr(one, f"{kind}_cost")) if one.jobs else "-" for one in periods)]
        for kind in ("allocated", "lost")
        if priced
    ]
    jobs = [
        [
            one.job,
            *map(gpu_hours, (one.allocated_gpu_seconds, one.lost_gpu_seconds, one.unobserved_gpu_seconds)),
            _percent(one.goodput),
            *(amount(one.lost_cost) for _ in priced),
        ]
        for one in report.by_job
    ]
    job_columns = ["job", "allocated", "lost", "unobserved", "goodput", *["cost of loss"] * len(priced)]
    found = [
        Table("Totals", ["total", "this period", "before"], totals),
        beside("cause", *({str(one.cause): one for one in period.by_cause} for period in periods)),
        beside("part", *({one.name: one for one in period.by_part} for period in periods)),
        _cut(Table("GPU-hours by job", job_columns, jobs), report.jobs),
    ]
    return [table for table in found if table.rows]


def as_markdown(report: Goodput) -> str:
    parts = ["# Goodput", markdown_text(headline(report))]
    for table in tables(report):
        parts += [f"## {table.title}", markdown_table(table.columns, table.rows, table.columns[1:])]
    return "\n\n".join([*parts, *map(markdown_text, report.notes)]) + "\n"


def as_html(report: Goodput) -> str:
    """One file, with no script and nothing to fetch."""

    def row(tag: str, cells: Sequence[str]) -> str:
        return f"<tr>{''.join(f'<{tag}>{escape(cell)}</{tag}>' for cell in cells)}</tr>"

    parts = [f"<p>{escape(headline(report))}</p>"]
    for label, period in (("This period", report), ("Before", report.previous)):
        if period.allocated_gpu_seconds:
            bars = (
                f'<span class="{kind}" title="{kind}" style="width: {_share(period, kind):.2%}"></span>'
                for kind in _SHARES
            )
            parts.append(f'<div>{label}: {_shares(period)}</div><div class="bar">{"".join(bars)}</div>')
    for table in tables(report):
        rows = "\n".join([row("th", table.columns), *(row("td", cells) for cells in table.rows)])
        parts.append(f"<section><h2>{table.title}</h2><table>\n{rows}\n</table></section>")
    return _PAGE.format(body="\n".join([*parts, *(f"<p>{escape(note)}</p>" for note in report.notes)]))


def _cut(table: Table, count: int) -> Table:
    rows = table.rows[:MOST_ROWS]
    return Table(table.title + (f": the first {len(rows)} of {count:,}" * (count > len(rows))), table.columns, rows)


def _share(totals: Totals, kind: str) -> float:
    return float(getattr(totals, f"{kind}_gpu_seconds") / (totals.allocated_gpu_seconds or 1))


def _shares(totals: Totals) -> str:
    return ", ".join(f"{_percent(_share(totals, kind))} {kind}" for kind in _SHARES)


def _percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.1%}"
