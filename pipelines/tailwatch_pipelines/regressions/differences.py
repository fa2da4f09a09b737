"""What else differs between two sides: algorithm, versions, placement, and what the fabric's counters did."""

from collections.abc import Collection, Iterable, Mapping

import polars as pl

from tailwatch_pipelines.regressions.results import Difference
from tailwatch_pipelines.signals.ports import port_signals
from tailwatch_pipelines.wording import figure, listed, size_text

RATE_NAMES = {
    "pause_rx_frames": "pause frames received",
    "pause_rx_us": "microseconds paused",
    "ecn_marked": "ECN marks",
    "retransmits": "retransmissions",
    "drops": "drops",
    "xmit_wait": "transmit waits",
}
# Busy fabrics mark and pause all day, at rates that wander. Only a larger ratio is worth a line.
NOTABLE_RATE_RATIO = 1.5
MAX_LISTED = 6


def algorithm_differences(before: pl.DataFrame, after: pl.DataFrame) -> list[Difference]:
    """From rows of `op`, `bytes`, `nranks` and `algo`: one line for each operation and switch of algorithm."""
    key = ["op", "bytes", "nranks"]
    old, new = (
        side.select(*key, "algo").drop_nulls("algo").unique().group_by(key).agg(pl.col("algo").sort().str.join(", "))
        for side in (before, after)
    )
    switches = (
        old.join(new, on=key, nulls_equal=True)
        .filter(pl.col("algo") != pl.col("algo_right"))
        .group_by("op", "algo", "algo_right")
        .agg(low=pl.col("bytes").min(), high=pl.col("bytes").max())
        .sort("op", "low", "algo", "algo_right")
    )
    return [
        Difference(
            what=f"algorithm of {op} {' to '.join(dict.fromkeys(map(size_text, sizes)))}".strip(), before=was, after=now
        )
        for op, was, now, *sizes in switches.iter_rows()
    ]


def setting_differences(before: pl.DataFrame, after: pl.DataFrame) -> list[Difference]:
    """From rows of `key` and `value`. A key that one side lacks counts only if that side reports any settings."""
    if before.is_empty() or after.is_empty():
        return []
    old, new = (dict(side.group_by("key").agg(pl.col("value").unique()).iter_rows()) for side in (before, after))
    return [
        _difference(key, old.get(key, ()), new.get(key, ()), "not reported")
        for key in sorted(old.keys() | new.keys())
        if set(old.get(key, ())) != set(new.get(key, ()))
    ]


def placement_differences(before: Collection[str], after: Collection[str]) -> list[Difference]:
    old, new = set(before), set(after)
    if not old or not new or old == new:
        return []
    return [_difference(f"hosts ({len(old & new)} in common)", old - new, new - old, "none")]


def _difference(what: str, before: Iterable[str], after: Iterable[str], empty: str) -> Difference:
    return Difference(what=what, before=listed(before, MAX_LISTED) or empty, after=listed(after, MAX_LISTED) or empty)


def counter_rates(ports: pl.DataFrame) -> dict[str, float]:
    """The mean rate a second of each of RATE_NAMES, over the ports that report it."""
    increases = port_signals(ports, list(RATE_NAMES), across_outages=True)
    seconds = {name: float(increases[f"{name}_seconds"].sum()) for name in RATE_NAMES}
    return {name: float(increases[name].sum()) / total for name, total in seconds.items() if total > 0}


def rate_differences(before: Mapping[str, float], after: Mapping[str, float]) -> list[Difference]:
    return [
        Difference(what=f"{title} a port and second", before=figure(before[name]), after=figure(after[name]))
        for name, title in RATE_NAMES.items()
        if name in before and name in after
        if max(before[name], after[name]) > NOTABLE_RATE_RATIO * min(before[name], after[name])
    ]
