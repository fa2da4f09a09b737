"""Counter increases that survive resets, duplicates, disorder and saturation."""

from collections.abc import Sequence
from datetime import datetime

import polars as pl

from tailwatch_pipelines.records import PORT_COUNTERS, PORT_KEY, REAL

# One corrupt frame may count in several of these, so the largest is taken and not their sum.
ERROR_COUNTERS = ("crc_errors", "symbol_errors", "fec_uncorrected", "rx_errors")
# Where only pause frames are counted: one asks for at most 65,535 quanta of 512 bits, and most are called off early.
PAUSED_BITS_PER_FRAME = 65_535 * 512 / 8
USUAL_SPEED_GBPS = 200.0
# RDMA's largest packet, which collectives fill.
PACKET_BYTES = 4096
# Counters may be polled once a minute. Across a longer gap nobody can say when an increase happened.
LONGEST_GAP_SECONDS = 70
# InfiniBand's basic counters stick at their largest value, and say nothing from then on.
SATURATES_AT = {
    "xmit_wait": (2**32 - 1,),
    "symbol_errors": (2**16 - 1,),
    "rx_errors": (2**16 - 1,),
    "drops": (2**16 - 1,),
    "link_flaps": (2**8 - 1,),
    "tx_bytes": (4 * (2**32 - 1),),
    "rx_bytes": (4 * (2**32 - 1),),
}


def reported(frame: pl.DataFrame, names: Sequence[str]) -> list[str]:
    """Those of the columns that the frame has and that hold a value."""
    return [name for name in names if name in frame.columns and frame[name].null_count() < frame.height]


def counter_increases(
    ports: pl.DataFrame,
    counters: Sequence[str] = PORT_COUNTERS,
    *,
    keep: Sequence[str] = (),
    longest_gap: float | None = None,
) -> pl.DataFrame:
    """One row a port, queue and time, sorted so. For each reported counter `c` it has:

    `c`, the increase since that counter's previous sample (null for the first, and while it is saturated), and
    `c_seconds`, the time between the two. A fall is a reset, never a wrap: the increase is then the new value,
    a lower bound, and `reset` is true. `saturated` is true where a counter is stuck at its largest value.
    Samples that share a time count as the highest of them. The reported columns of `keep` are passed through.
    With `longest_gap`, in seconds, a sample after a longer one counts as a first.
    """
    names, kept = reported(ports, counters), reported(ports, keep)
    samples = _in_series(ports.select(*PORT_KEY, "time", *names, *kept))
    columns: list[pl.Expr] = []
    resets, saturations = [pl.lit(False)], [pl.lit(False)]
    for name in names:
        value, sparse = pl.col(name), samples[name].null_count() > 0
        before = _previous(value, value, sparse)
        known = value.is_not_null() & (_previous(pl.col("series"), value, sparse) == pl.col("series"))
        elapsed_us = (pl.col("time") - _previous(pl.col("time"), value, sparse)).dt.total_microseconds()
        if longest_gap:
            known &= elapsed_us <= longest_gap * 1e6
        if name in SATURATES_AT:
            stuck = (known & value.is_in(list(SATURATES_AT[name])) & (value == before)).fill_null(False)
            known &= ~stuck
            saturations.append(stuck)
        fell = known & (value < before)
        increase = pl.when(fell).then(value).when(known).then(value - before)
        columns += [increase.cast(REAL).alias(name), pl.when(known).then(elapsed_us / 1e6).alias(f"{name}_seconds")]
        resets.append(fell.fill_null(False))
    flags = {"reset": pl.any_horizontal(resets), "saturated": pl.any_horizontal(saturations)}
    return samples.lazy().with_columns(*columns, **flags).drop("series").collect()


def devices_lacking_a_past(ports: pl.DataFrame, start: datetime) -> list[str]:
    """Those with a counter whose first sample among these rows is not before `start`."""
    names = reported(ports, PORT_COUNTERS)
    has = pl.sum_horizontal(0, *(pl.col(name).is_not_null() * 2**bit for bit, name in enumerate(names)))
    series = (
        ports.lazy()
        .select(*PORT_KEY, ever=has, before=has * (pl.col("time") < start))
        .group_by(PORT_KEY)
        .agg(pl.col("ever", "before").bitwise_or())
    )
    return series.filter(pl.col("ever") != pl.col("before")).select("device").unique().collect()["device"].to_list()


def _in_series(samples: pl.DataFrame) -> pl.DataFrame:
    """Sorted, with one row a time, and each port and queue numbered in `series`."""
    numbered = samples.sort(*PORT_KEY, "time").with_columns(series=pl.struct(PORT_KEY).rle_id())
    if numbered.select(((pl.col("series").diff() == 0) & (pl.col("time") == pl.col("time").shift())).any()).item():
        return numbered.group_by("series", *PORT_KEY, "time", maintain_order=True).max()
    return numbered


def _previous(column: pl.Expr, counter: pl.Expr, sparse: bool) -> pl.Expr:
    """The column in the last row before this one that reports the counter."""
    return (pl.when(counter.is_not_null()).then(column).forward_fill() if sparse else column).shift()
