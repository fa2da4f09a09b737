"""Verdicts on changes, and the groups behind one of them."""

from typing import Any, Literal

from tailwatch.series.collectives import size_label
from tailwatch.series.findings import MAX_ROWS, table
from tailwatch.series.grid import Answer
from tailwatch.service import Service
from tailwatch_pipelines.history import Span
from tailwatch_pipelines.regressions.results import Group, Regression

Role = Literal["changed", "control"]

# More bars than this do not fit a panel.
MAX_GROUPS = 40


def newest(service: Service, span: Span) -> tuple[list[Regression], bool]:
    found, more = service.store.results.page("regressions", Regression, span, limit=MAX_ROWS)
    return found, more is not None


def title(verdict: Regression) -> str:
    return verdict.change.title if verdict.change else "an unannounced shift"


def verdicts(service: Service, span: Span) -> Answer:
    found, truncated = newest(service, span)
    return table([_verdict_row(verdict) for verdict in found], truncated)


def groups(service: Service, span: Span, verdict_id: str | None, job: str | None, role: Role | None) -> Answer:
    """Without an id, those of the newest regression in the range, or else of the newest verdict."""
    if verdict_id:
        verdict = service.store.results.get("regressions", Regression, verdict_id)
    else:
        verdict = min(newest(service, span)[0], key=lambda one: one.verdict != "regression", default=None)
    chosen = [
        group
        for group in (verdict.groups if verdict else [])
        if role in (None, group.role) and (job in (None, group.job) or group.role == "control")
    ]
    kept = sorted(chosen, key=_severity, reverse=True)[:MAX_GROUPS]
    kept.sort(key=lambda group: (group.role, group.job or "", group.op, group.bytes or 0, group.nranks or 0))
    return table([_group_row(group) for group in kept], len(chosen) > MAX_GROUPS)


def _severity(group: Group) -> tuple[bool, float]:
    return group.verdict == "regression", max(group.p50_ratio or 0, group.p99_ratio or 0)


def _verdict_row(verdict: Regression) -> dict[str, Any]:
    worst = max((group for group in verdict.groups if group.role == "changed"), key=_severity, default=None)
    return {
        **verdict.model_dump(include={"id", "time", "verdict", "summary"}),
        "change": title(verdict),
        "scope": verdict.change.scope if verdict.change else None,
        "p50_ratio": worst.p50_ratio if worst else None,
        "p99_ratio": worst.p99_ratio if worst else None,
    }


def _group_row(group: Group) -> dict[str, Any]:
    words = [
        "control:" if group.role == "control" else None,
        group.job,
        group.op,
        None if group.bytes is None else size_label(group.bytes),
        f"x{group.nranks}" if group.nranks else None,
    ]
    low, high = group.p99_interval or (None, None)
    sides = {"before": group.before_us, "after": group.after_us}
    fields = {"role", "job", "op", "bytes", "nranks", "verdict", "p50_ratio", "p99_ratio", "n_before", "n_after"}
    return {
        **group.model_dump(include=fields),
        **{f"{name}_{side}_us": durations.get(name) for name in ("p50", "p99") for side, durations in sides.items()},
        "group": " ".join(filter(None, words)),
        "p99_low": low,
        "p99_high": high,
    }
