"""Comparisons on request: any two periods, versions or sets of hosts."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Literal

import polars as pl

from tailwatch.monitor.verdicts import summaries
from tailwatch.monitor.verdicts.evidence import Evidence
from tailwatch_pipelines.errors import InputError
from tailwatch_pipelines.fabric.scopes import scope_names, unmatched_text
from tailwatch_pipelines.history import ALWAYS, EARLIEST, Span
from tailwatch_pipelines.regressions import failures
from tailwatch_pipelines.regressions.fleet import Fleet, in_both, running, timelines, wanted_versions
from tailwatch_pipelines.regressions.results import Verdict
from tailwatch_pipelines.regressions.windows import Selection, Window, without_faults
from tailwatch_pipelines.seen import Seen


@dataclass(frozen=True)
class Choice:
    """One side. Every part that is given must hold."""

    span: Span = ALWAYS
    # Names or globs, as in a change's scope.
    hosts: str | None = None
    versions: Sequence[str] = ()


def compare_stored(evidence: Evidence, before: Choice, after: Choice, job: str | None = None) -> Verdict:
    """A cohort's time that both sides would claim, such as a job that spans both sets of hosts, goes to neither."""
    if before == after:
        raise InputError("the two sides are the same; give each its own period, hosts or version")
    hull = Span(min(before.span.start, after.span.start), max(before.span.end, after.span.end))
    fleet = evidence.fleet(hull, after.span.end)
    ran = summaries.cohort_spans(evidence.store, hull)
    old, new = (chosen_spans(choice, job, fleet, evidence) for choice in (before, after))
    shared = {number for number in old.keys() & new.keys() & ran.keys() if in_both(old[number], new[number])}
    if shared and (before.hosts, before.versions) == (after.hosts, after.versions):
        raise InputError("the two periods overlap; end the first before the second begins")
    sides: list[tuple[Literal["before", "after"], dict[int, list[Span]]]] = [("before", old), ("after", new)]
    selection = Selection(
        [
            Window(number, fleet.cohorts[number].job, "changed", side, span.start, span.end)
            for side, chosen in sides
            for number in sorted((chosen.keys() & ran.keys()) - shared)
            for span in in_both(chosen[number], [ran[number]])
        ]
    )
    without_faults(selection, evidence.incidents(hull), None, evidence.thresholds)
    earlier, later = (chosen_runs(choice, job, fleet, evidence) for choice in (before, after))
    runs = earlier.join(later, on="run", how="anti"), later.join(earlier, on="run", how="anti")
    notes = [f"Sets of hosts that belong to both sides, and are left out: {len(shared)}."] if shared else []
    if unknown := fleet.names.unmatched(*filter(None, (before.hosts, after.hosts, job))):
        notes.insert(0, unmatched_text(unknown))
    wanted = _wanted(after, evidence)
    return evidence.weigh(
        selection,
        fleet,
        runs,
        any_job=bool(after.hosts or before.hosts),
        notes=notes,
        changed=wanted,
        failed=_survivors(evidence, (before, after), job, fleet, hull),
    )


def _survivors(evidence: Evidence, sides: tuple[Choice, Choice], job: str | None, fleet: Fleet, hull: Span) -> Seen:
    """Work that failed leaves few samples or none, so it is chosen by its placement."""
    work = evidence.work(hull, fleet, sides[1].span.start)
    # A failure while a new version warms up counts too.
    at_once = replace(evidence, thresholds=evidence.thresholds.model_copy(update={"warmup_seconds": 0}))
    old, new = (chosen_spans(one, job, fleet.with_cohorts(it.cohort for it in work), at_once) for one in sides)
    shared = {number for number in old.keys() & new.keys() if in_both(old[number], new[number])}
    return failures.survivors(
        *([(work[number], span) for number in side.keys() - shared for span in side[number]] for side in (old, new))
    )


def _wanted(choice: Choice, evidence: Evidence) -> dict[str, str]:
    return wanted_versions(choice.versions, evidence.history.read("changes"), evidence.settings)


def _reached(fleet: Fleet, *scopes: str | None) -> set[int]:
    numbers = set(fleet.cohorts)
    for scope in filter(None, scopes):
        numbers &= fleet.exposures(dict.fromkeys(scope_names(scope), EARLIEST)).keys()
    return numbers


def chosen_spans(choice: Choice, job: str | None, fleet: Fleet, evidence: Evidence) -> dict[int, list[Span]]:
    chosen = {number: [choice.span] for number in _reached(fleet, choice.hosts, job)}
    warmup = timedelta(seconds=evidence.thresholds.warmup_seconds)
    for key, value in _wanted(choice, evidence).items():
        lines = timelines(key, evidence.history.read("changes"), evidence.settings, fleet)
        ran_it = running(value, lines, fleet, warmup)
        chosen = {number: in_both(spans, ran_it.get(number, [])) for number, spans in chosen.items()}
    return chosen


def chosen_runs(choice: Choice, job: str | None, fleet: Fleet, evidence: Evidence) -> pl.DataFrame:
    runs = evidence.runs(choice.span)
    names, bench = fleet.with_runs(runs, evidence.run_hosts(runs))
    runs = runs.filter(pl.col("run").is_in([names[number] for number in _reached(bench, choice.hosts, job)]))
    for key, value in _wanted(choice, evidence).items():
        runs = runs.join(evidence.settings.filter(key=key, value=value), on="run", how="semi")
    return runs
