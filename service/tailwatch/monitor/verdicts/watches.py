"""Keeps one watch's verdict up to date."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime

import polars as pl

from tailwatch.monitor.pieces import overlap
from tailwatch.monitor.verdicts.evidence import Evidence, rate_spans
from tailwatch.monitor.verdicts.plans import WATCHES, Plan, Watch
from tailwatch_pipelines.history import Span
from tailwatch_pipelines.regressions.changes import stable_id
from tailwatch_pipelines.regressions.results import Period, Regression, Rollback, Verdict
from tailwatch_pipelines.regressions.windows import LOOKS

REGRESSIONS = "regressions"


@dataclass(frozen=True)
class News:
    """The data time in which something arrived."""

    samples: Sequence[Span]
    ports: Sequence[Span]
    # None until a sample has arrived.
    watermark: datetime | None


def follow(watch: Watch, evidence: Evidence, news: News) -> None:
    """The samples are only read if the verdict can have changed."""
    plan, results = Plan(watch.change, watch.announced, evidence), evidence.store.results
    final = news.watermark is not None and news.watermark >= plan.depends_on.end
    read = [span for selection in (plan.selection, plan.original) if selection and (span := selection.hull())]
    basis = _basis(plan, read, final)
    if (
        basis != watch.basis
        or any(overlap(span, news.samples) for span in read)
        or any(overlap(span, news.ports) for span in rate_spans(plan.selection))
    ):
        result = _result(plan, final)
        if watch.announced or result.verdict in ("regression", "improvement"):
            results.put(REGRESSIONS, [result])
        else:
            results.delete(REGRESSIONS, [watch.id])
    update = {"start": plan.depends_on.start, "end": plan.depends_on.end if final else None, "basis": basis}
    if (revised := watch.model_copy(update=update)) != watch:
        results.put(WATCHES, [revised])


def _basis(plan: Plan, read: Sequence[Span], final: bool) -> str:
    # Rows are only ever added, so their number stands for them.
    settings = plan.evidence.settings.filter(pl.col("time") < (read[0].end if read else plan.change.time)).height
    sources = plan.selection, plan.original, [side.height for side in plan.runs], settings
    return stable_id("basis", plan.change, sources, plan.notes, plan.nearby, final, plan.evidence.thresholds)


def _result(plan: Plan, final: bool) -> Regression:
    change, selection, evidence = plan.change, plan.selection, plan.evidence
    changed = {change.kind: change.to or "changed"} if plan.announced else None
    verdict = evidence.weigh(selection, plan.fleet, plan.runs, looks=LOOKS, notes=plan.notes, changed=changed)
    rollback = None
    if plan.original and change.rollback_of:
        against = evidence.weigh(plan.original, plan.fleet, (plan.runs[0].clear(), plan.runs[1].clear()), looks=LOOKS)
        rollback = _rollback(change.rollback_of, against)
        # A rollback that leaves jobs slower than they were at first has failed, however much it helped.
        if rollback.restored is False:
            verdict, selection = against, plan.original
        verdict.summary = f"{verdict.summary} {rollback.summary}"
    if not plan.announced:
        verdict.summary = f"A lasting shift that no recorded change explains. {verdict.summary}"
    return Regression(
        **dict(verdict),
        id=change.id,
        time=change.time,
        change=change if plan.announced else None,
        final=final,
        jobs=sorted({job for group in verdict.groups if group.role == "changed" for job in group.jobs}),
        before=_period(selection.span("before")),
        after=_period(selection.span("after")),
        rollback=rollback,
        nearby_changes=plan.nearby,
    )


def _period(span: Span | None) -> Period | None:
    return Period(start=span.start, end=span.end) if span else None


def _rollback(of: str, against_original: Verdict) -> Rollback:
    restored, summary = {
        "regression": (False, "This rollback has not restored the durations from before the change that it undoes."),
        "inconclusive": (None, "The data does not show yet whether this rollback restored the original durations."),
    }.get(against_original.verdict, (True, "This rollback restored the durations from before the change it undoes."))
    return Rollback(of=of, restored=restored, verdict=against_original.verdict, summary=summary)
