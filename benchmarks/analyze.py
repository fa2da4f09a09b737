"""The CPU time of `tailwatch analyze` on 97 hours of one job's step times, of which one in ten is logged.
`analyze=PATH` takes your own files instead."""

import os
import resource
import subprocess
from datetime import UTC, datetime

import numpy as np
import polars as pl

from benchmarks.baseline import releases
from benchmarks.measure import row, table
from tests.support.service import TAILWATCH

HOURS, STEP_SECONDS, LOGGED_EVERY = 97, 14.6, 10


def run(folder, path=None):
    if path is None:
        _step_times().write_csv(path := folder / "timings.csv")
    table("release", "CPU seconds", "Tailwatch costs")
    costs = []
    for name, env in releases(folder).items():
        before = _children_seconds()
        subprocess.run([TAILWATCH, "analyze", path, "--json"], env=os.environ | env, check=True, capture_output=True)
        costs.append(_children_seconds() - before)
        row(name, f"{costs[-1]:.1f}", f"{costs[0] / costs[-1]:.3f}x")


def _step_times():
    count = int(HOURS * 3600 / STEP_SECONDS / LOGGED_EVERY)
    steps_us = STEP_SECONDS * 1e6 * np.random.default_rng(0).lognormal(0, 0.01, count)
    elapsed = pl.lit(pl.Series((LOGGED_EVERY * steps_us).cumsum().astype(np.int64))).cast(pl.Duration("us"))
    return pl.DataFrame({"duration_us": steps_us.round(), "seq": LOGGED_EVERY * np.arange(1, count + 1)}).with_columns(
        time=pl.lit(datetime(2026, 1, 1, tzinfo=UTC)) + elapsed, job=pl.lit("llm"), name=pl.lit("step")
    )


def _children_seconds():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime
