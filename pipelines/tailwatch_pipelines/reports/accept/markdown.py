"""The acceptance report as a Markdown document, to keep or to hand to a vendor."""

import re
from collections.abc import Iterable, Sequence

from tailwatch_pipelines.reports.accept.results import AcceptanceReport
from tailwatch_pipelines.wording import figure, period_text, size_text


def _text(value: object) -> str:
    """Names come from other people's systems, and stay text. An underscore inside a word is no markup."""
    text = figure(value) if value is None or isinstance(value, float) else " ".join(str(value).split())
    return re.sub(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", "".join(filter(str.isprintable, text)))


def _table(title: str, columns: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [f"| {' | '.join(map(_text, row))} |" for row in rows]
    head = [f"## {title}", "", f"| {' | '.join(columns)} |", "|" + "---|" * len(columns)]
    return "\n".join(head + lines) if lines else ""


def as_markdown(report: AcceptanceReport, version: str) -> str:
    parts = [
        f"# Acceptance report: {report.verdict}",
        f"Period: {period_text(report.start, report.end)}. Written by Tailwatch {version}.",
        *(f"Note: {_text(note)}" for note in report.notes),
        _table(
            "Criteria",
            ["Verdict", "Section", "Subject", "Criterion", "Limit", "Measured", "Detail"],
            ((o.verdict, o.section, o.subject, o.criterion, o.limit, o.value, o.detail) for o in report.outcomes),
        ),
        _table(
            "Groups in the sweep",
            ["Operation", "Nodes"],
            ((sweep.op, ", ".join(group)) for sweep in report.sweeps for group in sweep.groups),
        ),
        _table(
            "Versions and settings",
            ["Key", "Value", "Devices"],
            ((v.key, v.value, ", ".join(v.devices)) for v in report.versions),
        )
        or "No versions were reported.",
        _table(
            "Placement",
            ["Job", "Hosts", "Leaves"],
            ((p.job, ", ".join(p.hosts), ", ".join(p.leaves)) for p in report.placements),
        ),
        _table(
            "Sizes",
            ["Job", "Operation", "Size", "Ranks", "Count", "p50 us", "p95 us", "p99 us", "Jitter", "Bus GB/s"],
            (
                (
                    s.job,
                    s.op,
                    s.bytes and size_text(s.bytes),
                    s.nranks,
                    s.count,
                    s.p50_us,
                    s.p95_us,
                    s.p99_us,
                    s.jitter,
                    s.busbw_gbs,
                )
                for s in report.sizes
            ),
        ),
    ]
    return "\n\n".join(filter(None, parts)) + "\n"
