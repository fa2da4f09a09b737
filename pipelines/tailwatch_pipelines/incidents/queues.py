"""A port's rows as one. A `queue` is a priority (`3`), a further counter of one metric (`rx`), or both (`3/wred`)."""

from collections.abc import Sequence

import polars as pl

# Several priorities can be paused at once, so their times do not add up.
CONCURRENT = ("pause_rx_us", "pause_tx_us")
# Each further counter of these counts other packets than the metric's own does.
DISJOINT = ("drops", "retransmits")
# Counters that may repeat another, and so stand in only where there is no other.
REPEATS = ("fcs", "phy", "global", "driver", "kernel", "estimate", "quanta")
# Marks in this queue were made somewhere upstream, and only received here.
RECEIVED = "rx"
PRIORITY = r"(?i)^((?:uc|mc|tc|cos|q|queue|prio|priority)?[-_ ]?\d+)(?:/|$)"


def priority_of(queue: pl.Expr) -> pl.Expr:
    return queue.str.extract(PRIORITY)


def whole_ports(
    queues: pl.DataFrame, by: Sequence[str], counters: Sequence[str], gauges: Sequence[str]
) -> pl.DataFrame:
    """One row for each value of `by`. A whole-port row already holds its priorities, so they are added up only where
    there is none."""
    queue, part = pl.col("queue"), pl.col("part")
    rows = queues.sort("queue").with_columns(
        part=queue.str.replace(PRIORITY, "").fill_null(""), whole=priority_of(queue).is_null()
    )
    if "ecn_marked" in counters:
        rows = rows.with_columns(pl.when(part != RECEIVED).then("ecn_marked"))

    def together(name: str, values: pl.Expr) -> pl.Expr:
        if name in gauges or name in CONCURRENT:
            return values.min() if name == "rx_power_dbm" else values.max()
        return pl.when(values.count() > 0).then(values.sum())

    def of_priorities(name: str) -> pl.Expr:
        return pl.coalesce(pl.when("whole").then(name).max(), together(name, pl.col(name))).alias(name)

    def of_parts(name: str) -> pl.Expr:
        own = [] if name in DISJOINT else [pl.when(part == "").then(name).max()]
        distinct = together(name, pl.when(~part.is_in(REPEATS)).then(name))
        return pl.coalesce(*own, distinct, pl.col(name).max()).alias(name)

    names = [*counters, *gauges]
    parts = rows.group_by(*by, "part", maintain_order=True).agg(map(of_priorities, names))
    return parts.group_by(by, maintain_order=True).agg(map(of_parts, names))
