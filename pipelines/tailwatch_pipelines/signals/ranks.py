"""Where each rank's time went while its job was slow: its own work, waiting, or transfers.

All the ranks of a job lose the same time. Most lose it in collectives. One that does not was busy with its own work,
and the others waited for it, through however many communicators and pipeline stages. This needs no clock agreement,
and a stage that is always heavy makes no difference.
"""

from dataclasses import dataclass

import numpy as np
import polars as pl

from tailwatch_pipelines.signals.collectives import rank_waits
from tailwatch_pipelines.signals.jobs import size_bin, with_own_time, worker_id
from tailwatch_pipelines.signals.samples import Flags, Reals, changes
from tailwatch_pipelines.signals.tracks import median_of


@dataclass(frozen=True)
class RankTimes:
    """One row for each of `ranks` (host, gpu, rank) and one column for each cell: shares of the time, over those in
    the healthy cells. Unknown is NaN."""

    ranks: pl.DataFrame
    in_collectives: Reals
    # The part of that in which every rank had arrived. Where a record is lost or stands alone, an upper bound.
    in_transfers: Reals
    # The same for the typical rank of whichever of its communicators waited most.
    among_peers: Reals
    # The share of the calls that have a record.
    recorded: float


def rank_times(collectives: pl.DataFrame, start: Reals, end: Reals, healthy: Flags) -> RankTimes:
    """A record stands for the lost ones before it, which its number tells of."""
    calls = with_own_time(rank_waits(collectives).lazy().with_columns(worker_id(), size_bin()))
    # In an all-to-all, a rank whose own paths are clear finishes before the others.
    finish_together = pl.col("op") != "AllToAll"
    rows = (
        calls.with_columns(stream=pl.struct("worker", "comm", "op").hash())
        .sort("stream", maintain_order=True)
        .with_columns(
            shape=(pl.col("stream") ^ pl.col("size").hash()).rank("dense"),
            transfer_us=(pl.col("own_us") - pl.col("waiting_us").fill_null(0) * finish_together).clip(0),
            middle=(pl.col("finished").to_physical() - pl.col("own_us") / 2) / 1e6,
        )
        .collect()
    )
    ranks = name_ranks(rows)
    if rows.is_empty():
        nothing = np.empty((0, len(start)))
        return RankTimes(ranks, nothing, nothing, nothing, recorded=0)
    worker = rows["worker"].replace_strict(ranks["worker"], range(ranks.height), return_dtype=pl.Int64).to_numpy()
    middle, shape = rows["middle"].to_numpy(), rows["shape"].to_numpy()
    cell = np.minimum(np.searchsorted(end, middle), len(end) - 1)
    inside = (start[cell] <= middle) & (middle <= end[cell])
    stands_for, usual = _calls_stood_for(rows), inside & healthy[cell]
    place, size = worker * len(end) + cell, ranks.height * len(end)

    def added(column: str) -> Reals:
        seconds = rows[column].to_numpy() / 1e6
        count = np.bincount(shape, usual)
        known = inside & (count[shape] > 0)
        excess = seconds - (np.bincount(shape, seconds * usual) / np.maximum(count, 1))[shape]
        sums = np.where(
            np.bincount(place, known, size) > 0, np.bincount(place, excess * stands_for * known, size), np.nan
        )
        return np.asarray(sums.reshape(ranks.height, len(end)) / (end - start))

    in_collectives = added("own_us")
    among_peers = np.full_like(in_collectives, np.nan)
    for members in pl.DataFrame({"comm": rows["comm"], "row": worker}).unique().group_by("comm").agg("row")["row"]:
        own = members.to_numpy()
        among_peers[own] = np.fmax(among_peers[own], median_of(in_collectives[own], 0))
    return RankTimes(ranks.drop("worker"), in_collectives, added("transfer_us"), among_peers, 1 / stands_for.mean())


def name_ranks(calls: pl.DataFrame) -> pl.DataFrame:
    """Each `worker`'s host, GPU and rank. Its rank is the one in its largest communicator, unless that is another
    GPU's too: where no communicator spans the job, a rank in one is not the rank that the job's logs give."""
    largest = calls.select("worker", "host", "gpu", "rank", "nranks", "comm").unique()
    ranked = largest.sort("nranks", "comm", "rank", nulls_last=False).unique("worker", keep="last")
    is_shared = pl.col("rank").is_duplicated() & pl.col("host").is_not_null() & pl.col("gpu").is_not_null()
    ranked = ranked.with_columns(rank=pl.when(~is_shared).then("rank"))
    return ranked.drop("nranks", "comm").sort("host", "gpu", "rank")


def _calls_stood_for(rows: pl.DataFrame) -> Reals:
    first = changes(rows["stream"].to_numpy())
    gaps = np.diff(rows["seq"].fill_null(0).to_numpy(), prepend=0).clip(0) * ~first
    # Some profilers count all of a communicator's operations together, so that one's numbers move in strides.
    stride = np.gcd.reduceat(gaps, np.flatnonzero(first))[np.cumsum(first) - 1]
    return np.asarray(np.maximum(gaps / np.maximum(stride, 1), 1))
