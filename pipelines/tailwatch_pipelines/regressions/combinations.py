"""A slowdown that needs two things together, such as a new image with an old NCCL."""

from collections.abc import Mapping
from dataclasses import replace

import polars as pl

from tailwatch_pipelines.records import CUT_SHORT, OUTCOME
from tailwatch_pipelines.regressions.configurations import judge_configurations
from tailwatch_pipelines.regressions.judge import Finding
from tailwatch_pipelines.regressions.runs import judge_runs
from tailwatch_pipelines.regressions.thresholds import RegressionThresholds

# A setting with more values than this among the runs is a name or a number, not a choice between versions.
MAX_STRATA = 4


def in_force(settings: pl.DataFrame) -> pl.DataFrame:
    """The latest of the rows for each device, port and key."""
    return settings.filter(pl.col("time") == pl.col("time").max().over("device", "port", "key", "run"))


def _sole_values(settings: pl.DataFrame, owner: str) -> pl.DataFrame:
    """(owner, key, value) where all of an owner's devices agree on the key."""
    values = settings.drop_nulls(owner).select(owner, "key", "value").unique()
    return values.filter(pl.len().over(owner, "key") == 1)


def new_values(before: pl.DataFrame, after: pl.DataFrame) -> dict[str, str]:
    """The settings that have one value on the later side, and others on the earlier one."""
    later = in_force(after).select("key", "value").unique().filter(pl.len().over("key") == 1)
    changed = (
        later.filter(pl.col("key") != OUTCOME)
        .join(before, on="key", how="semi")
        .join(in_force(before), on=["key", "value"], how="anti")
    )
    return dict(changed.sort("key").iter_rows())


def with_conditions(finding: Finding, job_hosts: pl.DataFrame, settings: pl.DataFrame) -> Finding:
    """Name the settings that every slowed job's hosts share, and in which every job that was spared differs."""
    verdicts = [(job, g.verdict) for g in finding.groups if g.role == "changed" for job in g.jobs]
    slowed = {job for job, verdict in verdicts if verdict == "regression"}
    spared = {job for job, verdict in verdicts if verdict in ("no_change", "improvement")} - slowed
    if not slowed or not spared:
        return finding
    values = _sole_values(in_force(settings).join(job_hosts, left_on="device", right_on="host"), "job")
    conditions = {}
    for (key,), rows in values.sort("key").partition_by("key", as_dict=True).items():
        of_job = dict(rows.select("job", "value").iter_rows())
        bad, good = ({of_job.get(job) for job in jobs} for jobs in (slowed, spared))
        if len(bad) == 1 and None not in bad | good and not bad & good:
            conditions[str(key)] = str(bad.pop())
    return replace(finding, conditions=conditions)


def judge_crossed_runs(
    before: pl.DataFrame,
    after: pl.DataFrame,
    old_settings: pl.DataFrame,
    new_settings: pl.DataFrame,
    thresholds: RegressionThresholds,
    files: Mapping[str, str] | None = None,
) -> Finding:
    """`judge_runs`, split by a setting or by the names of the runs' `files`. A later run that died cannot pass."""
    finding = (
        _split_by_setting(before, after, old_settings, new_settings, thresholds)
        or judge_configurations(before, after, files or {}, thresholds)
        or judge_runs(before, after, thresholds)
    )
    died = new_settings.filter(key=OUTCOME, value=CUT_SHORT)["run"].unique().sort()
    return finding.withheld([f"{(files or {}).get(run, 'A later run')} stops before its largest size." for run in died])


def _split_by_setting(
    before: pl.DataFrame,
    after: pl.DataFrame,
    old_settings: pl.DataFrame,
    new_settings: pl.DataFrame,
    thresholds: RegressionThresholds,
) -> Finding | None:
    """By a setting whose values all occur on both sides, if only one of them got slower."""
    old, new = (
        _sole_values(settings, "run").join(runs, on="run", how="semi")
        for settings, runs in ((old_settings, before), (new_settings, after))
    )
    for key in new["key"].unique().sort():
        earlier, later = old.filter(key=key), new.filter(key=key)
        values = later["value"].unique().sort().to_list()
        complete = earlier.height == before["run"].n_unique() and later.height == after["run"].n_unique()
        if not complete or not 1 < len(values) <= MAX_STRATA or set(earlier["value"]) != set(values):
            continue
        strata = {
            value: judge_runs(
                before.join(earlier.filter(value=value), on="run", how="semi"),
                after.join(later.filter(value=value), on="run", how="semi"),
                thresholds,
            )
            for value in values
        }
        slowed = [value for value, finding in strata.items() if finding.outcome == "regression"]
        if len(slowed) == 1 and all(finding.groups for finding in strata.values()):
            groups = [
                group.model_copy(update={"stratum": f"{key}={value}"})
                for value, finding in strata.items()
                for group in finding.groups
            ]
            return replace(strata[slowed[0]], groups=groups, conditions={key: slowed[0]})
    return None
