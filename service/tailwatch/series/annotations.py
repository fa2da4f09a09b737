"""Incidents, events and changes as marks on a time axis. Grafana renders their text as HTML, so it is escaped."""

from collections.abc import Iterator
from datetime import datetime
from html import escape
from typing import Any, Literal

from tailwatch.series import findings
from tailwatch.series.grid import Answer
from tailwatch.service import Service
from tailwatch_pipelines.history import Span
from tailwatch_pipelines.regressions.results import Change

Kind = Literal["incidents", "changes", "events"]


def annotations(service: Service, span: Span, kind: Kind) -> Answer:
    marks = {"incidents": _incidents, "changes": _changes, "events": _events}[kind]
    return findings.table(list(marks(service, span)))


def _mark(time: datetime, end: datetime, title: str, text: str, *tags: str | None) -> dict[str, Any]:
    joined = ",".join(tag.replace(",", " ") for tag in tags if tag)
    return {"time": time, "end": max(time, end), "title": escape(title), "text": escape(text), "tags": joined}


def _open_end(service: Service, span: Span) -> datetime:
    return min(span.end, service.store.watermark() or span.end)


def _incidents(service: Service, span: Span) -> Iterator[dict[str, Any]]:
    latest = _open_end(service, span)
    for row in findings.incidents(service, span, None).rows.iter_rows(named=True):
        title = f"{row['cause']}: {row['jobs']}"
        yield _mark(
            row["start"], row["end"] or latest, title, row["summary"], row["cause"], row["device"], row["state"]
        )


def _events(service: Service, span: Span) -> Iterator[dict[str, Any]]:
    latest = _open_end(service, span)
    for row in findings.events(service, span, None).rows.iter_rows(named=True):
        yield _mark(row["start"], row["end"] or latest, row["kind"], row["summary"], row["kind"], row["device"])


def _changes(service: Service, span: Span) -> Iterator[dict[str, Any]]:
    for change in service.store.results.page("changes", Change, span, limit=findings.MAX_ROWS + 1)[0]:
        text = f"On {'everything' if change.scope == '*' else change.scope}. {change.note or ''}".strip()
        yield _mark(change.time, change.last_switch_over, change.title, text, change.kind, change.source)
