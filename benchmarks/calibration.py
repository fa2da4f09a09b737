"""False alarms and power of the verdict on a change, on simulated latencies, beside a plain Mann-Whitney test.

    .venv/bin/python benchmarks/calibration.py

A rollout is an hour before and an hour after a change, in three groups of ten collectives a second each. The verdict
is asked for as the service asks: on binned ten-second slots, without the warm-up, and again whenever the later side
has grown. A rollout counts as called if any look calls it. Exits 1 if a target is missed.
"""

import argparse
import math
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

import numpy as np
from scipy.signal import lfilter
from scipy.stats import mannwhitneyu

from tailwatch_pipelines.regressions.contrast import Contrast
from tailwatch_pipelines.regressions.judge import judge
from tailwatch_pipelines.regressions.matching import Matched, Pair, Shape
from tailwatch_pipelines.regressions.samples import BIN_WIDTH, SLOT_SECONDS
from tailwatch_pipelines.regressions.sides import Floats, Side
from tailwatch_pipelines.regressions.thresholds import RegressionThresholds
from tailwatch_pipelines.regressions.windows import LOOKS, sides_of

THRESHOLDS = RegressionThresholds()
SIDE_SECONDS = THRESHOLDS.window_minutes * 60
GROUPS = 3
TICK_SECONDS = 30
MAX_BINS = 10_000
# Of log durations: each collective's own noise, and a wander whose correlation time differs from rollout to rollout.
NOISE, WANDER, CORRELATION_SECONDS = 0.10, 0.04, (2, 10, 60)
# This share of the collectives stalls, two in a row on average, for a Pareto-distributed multiple of its time.
STALL_SHARE, STALL_RUN, STALL_INDEX = 0.03, 2, 3.0
MAX_FALSE_ALARMS, MIN_POWER = 0.01, 0.9


@dataclass(frozen=True)
class Outcome:
    # Seconds after the change at which each method first called a regression.
    called_at: int | None
    rank_test_called_at: int | None
    last_verdict: str


def latencies(rng: np.random.Generator, correlation_seconds: float, rate: int) -> list[Floats]:
    """Each group's log durations. Half of the wander is common to the groups, as on one fabric."""
    count, keep = 2 * SIDE_SECONDS * rate, math.exp(-1 / (correlation_seconds * rate))

    def wander() -> Floats:
        return lfilter([math.sqrt(1 - keep**2)], [1, -keep], rng.normal(size=2 * count))[count:]

    def stalls() -> Floats:
        stalled = np.zeros(count, dtype=bool)
        for start in np.flatnonzero(rng.random(count) < STALL_SHARE / STALL_RUN):
            stalled[start : start + rng.geometric(1 / STALL_RUN)] = True
        return stalled * (math.log(1.2) + rng.exponential(1 / STALL_INDEX, count))

    common = wander()
    return [
        math.log(2_000) + WANDER * (common + wander()) / math.sqrt(2) + NOISE * rng.normal(size=count) + stalls()
        for _ in range(GROUPS)
    ]


def with_effect(logs: Floats, effect: str) -> Floats:
    """`median` slows everything by 10%. `p99` stretches what lies above p95 so that p99 rises by half."""
    before, after = np.split(logs, 2)
    if effect == "median":
        after = after + math.log(1.1)
    elif effect == "p99":
        p95, p99 = np.quantile(after, [0.95, 0.99])
        after = after + math.log(1.5) * np.clip((after - p95) / (p99 - p95), 0, 1)
    return np.concatenate([before, after])


def look_times() -> Iterator[int]:
    """The seconds of data after the change that the service judges, tick by tick, each once."""
    change, last = datetime(2030, 1, 1, tzinfo=UTC), 0
    for now in range(TICK_SECONDS, SIDE_SECONDS + 1, TICK_SECONDS):
        minutes = [change + timedelta(minutes=minute) for minute in range(math.ceil(now / 60))]
        after = sides_of(minutes, change, change, THRESHOLDS.window_minutes).after
        if after and (seconds := min(now, int(after.seconds))) > last:
            yield (last := seconds)


def binned(logs: Floats, rate: int) -> Side:
    """As the service keeps samples: a count for each slot and bin."""
    slots, bins = np.arange(len(logs)) // (rate * SLOT_SECONDS), np.floor(logs / BIN_WIDTH).astype(int)
    cells, counts = np.unique(slots * MAX_BINS + bins, return_counts=True)
    return Side(cells // MAX_BINS, (cells % MAX_BINS + 0.5) * BIN_WIDTH, counts.astype(float), BIN_WIDTH / 2)


def rollout(seed: int, effect: str, affected: int, rate: int) -> Outcome:
    """The effect is on the first `affected` groups."""
    groups = latencies(np.random.default_rng(seed), CORRELATION_SECONDS[seed % len(CORRELATION_SECONDS)], rate)
    groups = [with_effect(logs, effect) if number < affected else logs for number, logs in enumerate(groups)]
    slots, settled = [binned(logs, rate) for logs in groups], SIDE_SECONDS + int(THRESHOLDS.warmup_seconds)
    befores = [whole.within(0, SIDE_SECONDS // SLOT_SECONDS - 1) for whole in slots]
    called_at = rank_test_called_at = None
    verdict = "inconclusive"
    for seconds in look_times():
        end = SIDE_SECONDS + seconds
        if called_at is None:
            afters = [whole.within(settled // SLOT_SECONDS, end // SLOT_SECONDS - 1) for whole in slots]
            pairs = [
                Pair(["job"], ["job"], Shape("AllReduce", size, 8), size, Contrast(*sides))
                for size, sides in enumerate(zip(befores, afters, strict=True))
            ]
            verdict = judge(Matched(pairs, 0, 0.0), THRESHOLDS, looks=LOOKS).outcome
            called_at = seconds if verdict == "regression" else None
        if rank_test_called_at is None:
            samples = ((logs[settled * rate : end * rate], logs[: SIDE_SECONDS * rate]) for logs in groups)
            tests = (mannwhitneyu(*sides, alternative="greater") for sides in samples)
            rank_test_called_at = seconds if any(test.pvalue < 0.01 / GROUPS for test in tests) else None
    return Outcome(called_at, rank_test_called_at, verdict)


def report(title: str, outcomes: list[Outcome]) -> float:
    called = [one.called_at for one in outcomes if one.called_at]
    by_rank = sum(one.rank_test_called_at is not None for one in outcomes)
    passed = sum(one.last_verdict in ("no_change", "improvement") for one in outcomes)
    after = f"{np.median(called) / 60:.0f} min" if called else ""
    count = len(outcomes)
    print(
        f"| {title} | {count:,} | {len(called) / count:.1%} | {after} | {passed / count:.1%} | {by_rank / count:.1%} |"
    )
    return len(called) / count


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--unchanged", type=int, default=1_000, help="rollouts in which nothing differs")
    parser.add_argument("--changed", type=int, default=100, help="rollouts for each kind of slowdown")
    parser.add_argument("--rate", type=int, default=10, help="collectives a second in each group")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    looks = len(list(look_times()))
    print(f"{SIDE_SECONDS * options.rate:,} collectives a side in each of {GROUPS} groups; {looks} looks a rollout\n")
    print("| change | rollouts | called a regression | typically after | passed at the end | Mann-Whitney |")
    print("|---|--:|--:|--:|--:|--:|")
    first = options.seed * 1_000_000
    false_alarms = report("none", [rollout(first + n, "none", 0, options.rate) for n in range(options.unchanged)])
    seeds = range(first + 500_000, first + 500_000 + options.changed)
    power = {
        (effect, affected): report(
            f"{name}, in {where}", [rollout(seed, effect, affected, options.rate) for seed in seeds]
        )
        for effect, name in (("median", "median +10%"), ("p99", "p99 +50%"))
        for affected, where in ((GROUPS, "every group"), (1, "one group"))
    }
    return int(false_alarms > MAX_FALSE_ALARMS or min(power["median", GROUPS], power["p99", GROUPS]) < MIN_POWER)


if __name__ == "__main__":
    sys.exit(main())
