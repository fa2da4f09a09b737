"""The CPU time of a monitor tick after ten more seconds of a healthy 16-GPU cluster, with two hours stored. Then the
same with a million past placements. `tick=plain` leaves those out."""

import json
import os
import pickle
import subprocess
import sys
from statistics import mean, median

import numpy as np
import polars as pl

from benchmarks import wire
from benchmarks.baseline import ROOT, releases
from benchmarks.measure import row, table
from tailwatch.demo.simulator import Sampling

PAST_SECONDS, WARM_UP_TICKS, TICKS = 7200, 12, 30
PLACEMENTS, HOSTS_A_JOB = 1_000_000, 4


def run(folder, only=""):
    simulator = wire.busy_cluster(16, jobs=2, sampling=Sampling(30, 30, timings=False))
    past = simulator.advance(PAST_SECONDS)
    steps = [simulator.advance(10) for _ in range(WARM_UP_TICKS + TICKS)]
    (folder / "records").write_bytes(pickle.dumps((simulator.time_at(PAST_SECONDS), past, steps)))
    trees = releases(folder)
    plain = {name: _replay(folder, name, env) for name, env in trees.items()}
    table("release", "tick, median ms", "mean", "housekeeping, ms a minute", "Tailwatch's tick costs")
    for name, figures in plain.items():
        costs = median(figures["ticks"]), mean(figures["ticks"]), median(figures["housekeeping"])
        row(name, *(f"{1000 * cost:.1f}" for cost in costs), f"{median(plain['Tailwatch']['ticks']) / costs[0]:.3f}x")
    if only == "plain":
        return
    _past_placements(past["placements"], simulator.scenario.start).write_csv(folder / "placements.csv")
    figures = _replay(folder, "placed", trees["Tailwatch"], folder / "placements.csv")
    table("past placements", "CPU s to load and analyse them", "tick, median ms", "against none")
    tick = median(figures["ticks"])
    ratio = tick / median(plain["Tailwatch"]["ticks"])
    row(f"{PLACEMENTS:,}", f"{figures['load']:.1f}", f"{1000 * tick:.1f}", f"{ratio:.2f}x")


def _replay(folder, name, env, *files):
    command = [sys.executable, ROOT / "benchmarks/ticker.py", folder / "records", folder / f"data-{name}", *files]
    figures = json.loads(subprocess.run(command, env=os.environ | env, check=True, stdout=subprocess.PIPE).stdout)
    return figures | {"ticks": figures["ticks"][WARM_UP_TICKS:]}


def _past_placements(current, before):
    """A job of 100 s every two minutes, for about a year, on the hosts of today's jobs."""
    hosts, rows = current["host"].unique().sort(), np.arange(PLACEMENTS)
    start = pl.lit(before) - pl.duration(minutes=2 * (pl.col("job") + 1))
    return pl.DataFrame({"job": rows // HOSTS_A_JOB, "host": hosts[rows % len(hosts)]}).with_columns(
        job=pl.format("past-{}", "job"), start=start, end=start + pl.duration(seconds=100)
    )
