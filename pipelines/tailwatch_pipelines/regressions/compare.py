"""One verdict on two sets of records."""

from collections.abc import Mapping
from datetime import timedelta

import polars as pl

from tailwatch_pipelines.errors import InputError
from tailwatch_pipelines.fabric.placement import tenancies
from tailwatch_pipelines.histograms import SHORTEST_US
from tailwatch_pipelines.history import ALWAYS, Span, extent_of
from tailwatch_pipelines.records import INTEGER, RECORDS, Records
from tailwatch_pipelines.regressions import differences, failures
from tailwatch_pipelines.regressions.combinations import judge_crossed_runs, new_values, with_conditions
from tailwatch_pipelines.regressions.judge import Finding, judge
from tailwatch_pipelines.regressions.latencies import judge_latencies
from tailwatch_pipelines.regressions.matching import OBSERVATIONS, match
from tailwatch_pipelines.regressions.results import Difference, Verdict
from tailwatch_pipelines.regressions.samples import algorithm, as_ranks, durations
from tailwatch_pipelines.regressions.thresholds import RegressionThresholds
from tailwatch_pipelines.regressions.wording import conclude
from tailwatch_pipelines.regressions.workloads import Workload, describe, sizes_of, with_attempts
from tailwatch_pipelines.signals.latencies import increases
from tailwatch_pipelines.signals.pauses import is_pause
from tailwatch_pipelines.signals.serving import Periods

# Durations from files are exact, not binned.
EXACT = 1e-9


def compare(
    before: Records,
    after: Records,
    thresholds: RegressionThresholds | None = None,
    *,
    files: Mapping[str, str] | None = None,
) -> Verdict:
    """Say whether `after` is slower than `before`. Both may hold benchmark runs, production collectives and timings.

    Groups are matched by operation, size and group size, within a job where its name is on both sides and across
    jobs otherwise. `files` names each benchmark run's file.
    Raises InputError if neither side holds any duration.
    """
    thresholds = thresholds or RegressionThresholds()
    sides = old, new = _complete(before), _complete(after)
    if all(side[name].is_empty() for side in sides for name in ("collectives", "timings", "latencies")):
        raise InputError("neither side holds collectives, timings or latencies, so there are no durations to compare")
    findings: list[Finding] = []
    runs = [side["collectives"].drop_nulls("run") for side in sides]
    if any(side.height for side in runs) or new["settings"]["run"].count():
        findings.append(judge_crossed_runs(runs, [old["settings"], new["settings"]], thresholds, files))
    earlier, later = (_observations(side, thresholds) for side in sides)
    if earlier.height or later.height:
        workloads = _workloads(old, thresholds) | _workloads(new, thresholds)
        matched = match(earlier, later, EXACT, any_job=True, workloads=workloads, thresholds=thresholds)
        finding = judge(matched, thresholds)
        findings.append(with_conditions(finding, _job_hosts(new), new["settings"]))
    if old["latencies"].height or new["latencies"].height:
        served = Periods(*(increases(side["latencies"], timedelta.max, lone_too=True) for side in sides))
        findings.append(judge_latencies(served, thresholds))
    findings = failures.withheld(findings, failures.survivors(*map(_work, sides)), failures.failed_text)
    return conclude(findings, _differences(old, new), changed=new_values(old["settings"], new["settings"]))


def _work(side: Records) -> list[tuple[failures.Work, Span]]:
    """The scheduler's word on how the side's jobs ended."""
    stays = tenancies(side["placements"])
    times = [side[name]["time"] for name in ("collectives", "timings", "latencies")]
    known = extent_of(pl.concat([*times, stays["start"]]))
    return [(one, ALWAYS) for one in failures.work_of(failures.so_far(stays, known.end), (), ())] if known else []


def _complete(records: Records) -> Records:
    return {name: record.conform(records.get(name, record.empty())).unique() for name, record in RECORDS.items()}


def _observations(side: Records, thresholds: RegressionThresholds) -> pl.DataFrame:
    timings = side["timings"].filter(~is_pause(names=thresholds.ignored_timings))
    whole = durations(as_ranks(side["collectives"], timings))
    # A log without times has its rows stamped alike, and then their numbers give the order.
    moments = whole.with_columns(pl.col("seq").fill_null(0)).sort("time", "seq")
    return (
        with_attempts(moments, tenancies(side["placements"]))
        .with_columns(
            slot=pl.struct("time", "seq").rle_id().cast(INTEGER),
            log_us=pl.col("mean_us").clip(SHORTEST_US).log(),
            count=pl.lit(1, INTEGER),
        )
        .select(*OBSERVATIONS, "attempt")
    )


def _workloads(side: Records, thresholds: RegressionThresholds) -> dict[str, Workload]:
    jobs = set(pl.concat([side["collectives"]["job"], side["timings"]["job"]]).unique())
    return describe(jobs, sizes_of(side["timings"]), tenancies(side["placements"]), thresholds.workloads)


def _job_hosts(side: Records) -> pl.DataFrame:
    placed = side["collectives"], side["timings"], side["latencies"], side["placements"]
    return pl.concat(rows.select("job", "host") for rows in placed).drop_nulls().unique()


def _differences(before: Records, after: Records) -> list[Difference]:
    sides = before, after
    return [
        *differences.setting_differences(before["settings"], after["settings"]),
        *differences.algorithm_differences(*(side["collectives"].with_columns(algorithm()) for side in sides)),
        *differences.placement_differences(*(_job_hosts(side)["host"].to_list() for side in sides)),
        *differences.rate_differences(*(differences.counter_rates(side["ports"]) for side in sides)),
    ]
