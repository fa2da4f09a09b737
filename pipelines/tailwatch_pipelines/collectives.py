"""From one row a rank to one row a collective."""

import polars as pl

from tailwatch_pipelines.histograms import bin_of

# Collectives are alike when these agree. Algorithm and protocol are left out: a switch between them is a finding.
SHAPE = ("job", "op", "bytes", "nranks")
RANK_COLUMNS = ("time", *SHAPE, "comm", "seq", "duration_us", "run")


def whole_collectives(ranks: pl.DataFrame) -> pl.DataFrame:
    """Join the ranks of each collective. The shortest duration is the transfer; the rest is waiting.

    Rows without `seq`, and point-to-point rows (whose numbers are local to a rank), each stand alone.
    """
    alone = pl.col("seq").is_null() | (pl.col("op") == "SendRecv")
    duration = pl.col("duration_us")
    return (
        ranks.group_by("job", "comm", "op", "seq", "run", pl.when(alone).then(pl.int_range(pl.len())).alias("row"))
        .agg(
            pl.col("time").min(),
            pl.col("bytes", "nranks").max(),
            ranks_seen=pl.len().cast(pl.Int64),
            transfer_us=duration.min(),
            mean_us=duration.mean(),
            longest_us=duration.max(),
        )
        .drop("row")
    )


def collective_histograms(whole: pl.DataFrame) -> pl.DataFrame:
    """Per minute and shape: how many collectives had their mean duration in each bin, and their rank-time."""
    ranks = pl.col("ranks_seen")
    return whole.group_by(pl.col("time").dt.truncate("1m"), *SHAPE, bin_of(pl.col("mean_us")).alias("bin")).agg(
        count=pl.len().cast(pl.Int64),
        ranks_seen=ranks.sum(),
        rank_us=(pl.col("mean_us") * ranks).sum(),
        transfer_rank_us=(pl.col("transfer_us") * ranks).sum(),
    )


def timing_histograms(timings: pl.DataFrame) -> pl.DataFrame:
    """Per minute, job and name: how many rows had their duration in each bin."""
    minute, bins = pl.col("time").dt.truncate("1m"), bin_of(pl.col("duration_us")).alias("bin")
    return timings.group_by(minute, "job", "name", bins).agg(count=pl.len().cast(pl.Int64))


def bus_bandwidth_gbs(duration_us: pl.Expr) -> pl.Expr:
    """Bus bandwidth in GB/s as nccl-tests defines it, from the columns `op`, `bytes` and `nranks`."""
    share = (pl.col("nranks") - 1) / pl.col("nranks")
    factor = (
        pl.when(pl.col("op") == "AllReduce")
        .then(2 * share)
        .when(pl.col("op").is_in(["AllGather", "ReduceScatter", "AllToAll"]))
        .then(share)
        .when(pl.col("op") != "Unknown")
        .then(1.0)
    )
    return pl.when(duration_us > 0).then(pl.col("bytes") / duration_us / 1e3 * factor)
