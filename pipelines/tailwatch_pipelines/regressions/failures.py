"""Work that failed or fell silent after a change. It leaves no durations, so what survived cannot speak for it."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from datetime import datetime, timedelta
from itertools import pairwise
from typing import Literal, NamedTuple

import polars as pl
from scipy.special import bdtrc

from tailwatch_pipelines.history import LATEST, MINUTE, Span, merge_spans
from tailwatch_pipelines.incidents.results import Death
from tailwatch_pipelines.job_states import FAILURES, HOST_FAILURES
from tailwatch_pipelines.regressions.fleet import Cohort
from tailwatch_pipelines.regressions.judge import Finding
from tailwatch_pipelines.seen import Seen
from tailwatch_pipelines.wording import listed

# Each is held against its own earlier rate: scripts that often fail excuse no lost host.
Kind = Literal["hardware", "unknown"]
STATES: dict[str, Kind] = {state: "hardware" if state in HOST_FAILURES else "unknown" for state in FAILURES}
# Failures are ordinary if their earlier rate would bring as many at least this often.
ORDINARY_CHANCE = 0.1
# A job may be silent for this long, or for this many times its longest earlier rest.
PATIENCE, MISSED_RESTS = timedelta(minutes=5), 3


class Work(NamedTuple):
    """A stretch of a job. With a `failure`, that is how it ended."""

    cohort: Cohort
    span: Span
    failure: Kind | None = None
    how: str = ""


def work_of(stays: pl.DataFrame, deaths: Iterable[Death], sampled: Sequence[Work]) -> list[Work]:
    """From tenancies, deaths and the cohorts that sent samples. A failure that two of them tell counts once."""
    own: defaultdict[str, list[Work]] = defaultdict(list)
    attempts = stays.group_by("job", "state", "end").agg(pl.col("start").min(), "host").sort("job", "end", "state")
    for job, state, end, start, hosts in attempts.iter_rows():
        own[job].append(Work(Cohort(job, frozenset(hosts)), Span(start, end), STATES.get(state), f"ended as {state}"))
    for one in sampled:
        own[one.cohort.job].append(one)
    died = []
    for death in {(one.job, one.start): one for one in deaths}.values():
        work = own[death.job]
        near = [one for one in work if one.span.start <= death.start <= one.span.end + MINUTE]
        ended = [one for one in near if one.failure and death.ends(one.span)]
        if any(one.failure == "hardware" for one in ended):
            continue
        # A death knows more than an exit code.
        own[death.job] = [one._replace(failure=None) if one in ended else one for one in work]
        if death.blame != "program":
            cohort = Cohort(death.job, frozenset(death.hosts).union(*(one.cohort.hosts for one in near or work)))
            kind: Kind = "unknown" if death.blame == "unknown" else "hardware"
            died.append(Work(cohort, Span(death.start, death.start), kind, death.state))
    return [*(one for work in own.values() for one in work), *died]


def survivors(before: Sequence[tuple[Work, Span]], after: Sequence[tuple[Work, Span]]) -> Seen:
    """The later side's jobs, less those whose failures are not ordinary. Each work comes with its side's time."""
    seconds = _running_seconds(before), _running_seconds(after)
    share = seconds[1] / sum(seconds) if all(seconds) else 0
    missing: dict[str, str] = {}
    for kind in ("unknown", "hardware"):
        old, new = (
            [one for one, side in work if one.failure == kind and side.start <= one.span.end < side.end]
            for work in (before, after)
        )
        # At an unchanged rate, each failure falls on the later side by its share of the running time.
        if new and (not old or bdtrc(len(new) - 1, len(old) + len(new), share) < ORDINARY_CHANCE):
            missing |= {one.cohort.job: one.how + _on(one.cohort.hosts) for one in new}
    ran = {one.cohort.job for one, side in after if one.span.overlaps(side)}
    return Seen.among("jobs", ran | missing.keys(), missing)


def any_failure(stays: pl.DataFrame, deaths: Iterable[Death], since: datetime) -> bool:
    failed = stays.filter(pl.col("state").is_in(FAILURES), pl.col("end") >= since)
    return bool(failed.height) or any(death.start >= since for death in deaths)


def fell_silent(minutes: Sequence[datetime], switched: datetime, until: datetime) -> bool:
    """Whether a job with data in these minutes was heard up to its switch-over, and has been overdue since."""
    rests = max((later - earlier - MINUTE for earlier, later in pairwise(minutes)), default=timedelta())
    last, usual = minutes[-1] + MINUTE, MISSED_RESTS * rests
    overdue = until - last > max(usual, min(PATIENCE, (until - switched) / 2), timedelta())
    return overdue and switched < until and switched - last < max(usual, PATIENCE)


def withheld(findings: Sequence[Finding], jobs: Seen | None, text: Callable[[Seen], str]) -> list[Finding]:
    """Nothing passes beside failed or silent `jobs`."""
    if jobs is None or jobs.whole:
        return list(findings)
    said = [text(jobs)]
    return [*(one.withheld(said) for one in findings), Finding("inconclusive", [], said, seen=[jobs])]


def so_far(stays: pl.DataFrame, latest: datetime) -> pl.DataFrame:
    """A job that still runs has no running time beyond the data, which matters where a side has no end."""
    end = pl.col("end")
    return stays.with_columns(
        end=pl.when(end == LATEST).then(pl.max_horizontal("start", pl.lit(latest))).otherwise(end)
    )


def failed_text(jobs: Seen) -> str:
    return f"Work in the scope failed after the change, more often than before it: {_names(jobs)}."


def silent_text(jobs: Seen) -> str:
    return f"Work in the scope fell silent after the change, though it still holds its hosts: {_names(jobs)}."


def _names(jobs: Seen) -> str:
    more = jobs.expected - jobs.seen - len(named := jobs.missing[:3])
    return "; ".join([*(f"job {one}" for one in named), *[f"and {more:,} more"] * bool(more)])


def _on(hosts: frozenset[str]) -> str:
    return f" on {listed(hosts)}" if hosts else ""


def _running_seconds(work: Sequence[tuple[Work, Span]]) -> float:
    spans = defaultdict(list)
    for one, side in work:
        if part := one.span.within(side):
            spans[one.cohort.job].append(part)
    return sum((s.end - s.start for own in spans.values() for s in merge_spans(own)), timedelta()).total_seconds()
