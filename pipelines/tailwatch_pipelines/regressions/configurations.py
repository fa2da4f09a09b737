"""Benchmark runs that differ on purpose, as their files' names tell, are compared pair by pair and not pooled."""

import re
from collections.abc import Collection, Mapping
from pathlib import PurePath

import polars as pl

from tailwatch_pipelines.regressions.judge import Finding
from tailwatch_pipelines.regressions.runs import judge_runs
from tailwatch_pipelines.regressions.thresholds import RegressionThresholds
from tailwatch_pipelines.regressions.wording import PRECEDENCE

# These tell repeats apart, not configurations: "run2", "rep_3", and bare numbers such as dates and job ids.
_REPEAT = re.compile(
    r"(?<![a-z])(?:repeat|rep|run|try|trial|iter|attempt|job|slurm)[-_ ]?\d+|(?<![\w.])[\d.]+(?![\w.])"
)


def judge_configurations(
    before: pl.DataFrame, after: pl.DataFrame, files: Mapping[str, str], thresholds: RegressionThresholds
) -> Finding | None:
    """None unless both sides ran the same configurations, and several of them the same operation and group size."""
    old, new = (
        side.with_columns(label=pl.col("run").replace_strict(_labels(set(side["run"]), files), return_dtype=pl.String))
        for side in (before, after)
    )
    labels = new["label"].unique().sort().to_list()
    if set(labels) != set(old["label"]) or new.n_unique(["op", "nranks", "label"]) == new.n_unique(["op", "nranks"]):
        return None
    findings = {label: judge_runs(old.filter(label=label), new.filter(label=label), thresholds) for label in labels}
    outcome = next(one for one in PRECEDENCE if any(finding.outcome == one for finding in findings.values()))
    deciding = [finding for finding in findings.values() if finding.outcome == outcome]
    return Finding(
        outcome,
        [group.model_copy(update={"stratum": label}) for label, found in findings.items() for group in found.groups],
        [*(note for finding in deciding for note in finding.notes), "Runs are paired by the names of their files."],
        all(finding.replicated for finding in deciding),
    )


def _labels(runs: Collection[str], files: Mapping[str, str]) -> dict[str, str]:
    """What sets each run's file name apart from the others of its side."""
    names = {run: re.sub(r"[-_]", " ", PurePath(files.get(run, "")).stem.lower()) for run in runs}
    words = {run: _REPEAT.sub(" ", name).split() for run, name in names.items()}
    common = {word for word in next(iter(words.values()), ()) if all(word in own for own in words.values())}
    return {run: " ".join(word for word in own if word not in common) for run, own in words.items()}
