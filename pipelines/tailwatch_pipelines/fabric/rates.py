"""Counter increases that survive resets, duplicates, disorder and saturation."""

from collections.abc import Sequence

import polars as pl

from tailwatch_pipelines.records import PORT_COUNTERS, PORT_KEY, REAL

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


def counter_increases(ports: pl.DataFrame, counters: Sequence[str] = PORT_COUNTERS) -> pl.DataFrame:
    """One row a port, queue and time, sorted so. For each reported counter `c` it has:

    `c`, the increase since that counter's previous sample (null for the first, and while it is saturated), and
    `c_seconds`, the time between the two. A fall is a reset, never a wrap: the increase is then the new value,
    a lower bound, and `reset` is true. Samples that share a time count as the last of them.
    """
    reported = [name for name in counters if name in ports.columns and ports[name].null_count() < ports.height]
    samples = ports.select(*PORT_KEY, "time", *reported).sort(*PORT_KEY, "time")
    numbered = samples.with_columns(series=pl.struct(PORT_KEY).rle_id())
    if numbered.select(((pl.col("series").diff() == 0) & (pl.col("time") == pl.col("time").shift())).any()).item():
        numbered = numbered.group_by("series", *PORT_KEY, "time", maintain_order=True).max()
    columns: list[pl.Expr] = []
    resets = [pl.lit(False)]
    for name in reported:
        value = pl.col(name)
        gaps = numbered[name].null_count() > 0

        def previous(column: pl.Expr, value: pl.Expr = value, gaps: bool = gaps) -> pl.Expr:
            return (pl.when(value.is_not_null()).then(column).forward_fill() if gaps else column).shift()

        before = previous(value)
        known = value.is_not_null() & (previous(pl.col("series")) == pl.col("series"))
        if name in SATURATES_AT:
            known &= ~(value.is_in(list(SATURATES_AT[name])) & (value == before))
        fell = known & (value < before)
        increase = pl.when(fell).then(value).when(known).then(value - before)
        seconds = pl.when(known).then((pl.col("time") - previous(pl.col("time"))).dt.total_microseconds() / 1e6)
        columns += [increase.cast(REAL).alias(name), seconds.alias(f"{name}_seconds")]
        resets.append(fell.fill_null(False))
    return numbered.lazy().select(*PORT_KEY, "time", *columns, reset=pl.any_horizontal(resets)).collect()
