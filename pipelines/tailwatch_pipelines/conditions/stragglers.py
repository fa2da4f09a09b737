"""A rank, GPU or host that works, or idles, while its peers wait for it. Each source that can show it is a witness."""

from collections.abc import Iterator

import numpy as np
import polars as pl

from tailwatch_pipelines.conditions.surroundings import Condition, Rank, Surroundings
from tailwatch_pipelines.signals.jobs import worker_id
from tailwatch_pipelines.signals.samples import Reals
from tailwatch_pipelines.signals.tracks import Tracks, mean_of, median_of

# Of the job's time. A rank that holds its peers up by less is not told from chance.
LEAST_DELAY = 0.015
ACTIVITY = {"sm_active": "SM activity", "tensor_active": "tensor activity", "power_w": "power"}


def find(around: Surroundings) -> Iterator[Condition]:
    for witness in (_computes_longer, _waits_less, _stays_active, _idles):
        yield from witness(around)


def _witness(
    around: Surroundings, ranks: list[Rank], strength: Reals, prior: float, signal: str, what: str, most_loss: float
) -> Iterator[Condition]:
    def complete(row: int, condition: Condition) -> None:
        share = around.contrast(condition.strength, condition.strength)[1]
        condition.summary = f"In {around.job.name}, {ranks[row]} {what.format(share)}"
        condition.prior, condition.signal, condition.most_loss = prior, signal, most_loss

    return around.on_hosts(ranks, strength, LEAST_DELAY, complete)


def _computes_longer(around: Surroundings) -> Iterator[Condition]:
    steps = around.job.steps.filter(pl.col("compute_us").is_not_null(), pl.col("duration_us") > 0)
    steps = steps.with_columns(worker_id()).sort("host", "rank", "time")
    start = steps["time"].to_physical().to_numpy() / 1e6
    end, track = start + steps["duration_us"].to_numpy() / 1e6, steps["worker"].rle_id().to_numpy().astype(np.int64)
    ranks = [Rank(*who) for who in steps.unique("worker", maintain_order=True).select("host", "gpu", "rank").rows()]
    computing = Tracks(track, start, end, (steps["compute_us"] / steps["duration_us"]).to_numpy())
    share = computing.means(np.arange(len(ranks)), around.start, around.end)
    added = share - around.usual(share) * (1 - around.loss)
    what = "computed for {:.0%} of the time more than before, while its peers did not"
    return _witness(around, ranks, added + median_of(-added, 0), 0.96, "added compute", what, 1.6)


def _waits_less(around: Surroundings) -> Iterator[Condition]:
    times = around.rank_times
    ranks = [Rank(*who) for who in times.ranks.select("host", "gpu", "rank").rows()]
    what = "spent {:.0%} of the time on more work of its own, while its peers waited for it in collectives"
    held = times.among_peers - times.in_collectives
    # Where most calls have no record, the wait may lie in those.
    return _witness(around, ranks, held, 0.93 if times.recorded > 0.5 else 0.6, "added own work", what, 1.6)


def _stays_active(around: Surroundings) -> Iterator[Condition]:
    metric = around.activity_metric or "power_w"
    share = around.gpu_share(metric)
    what = f"kept its {ACTIVITY[metric]} {{:.0%}} above that of its peers, which waited"
    gpus, prior = [Rank(*gpu) for gpu in around.job.gpus], 0.9 if around.activity_metric else 0.6
    # Hosts are sampled at different moments, so they differ for one cell whenever the whole job stops or starts.
    over = np.pad(share + median_of(-share, 0), ((0, 0), (1, 1)), "reflect")
    lasting = -median_of(-np.array([over[:, :-2], over[:, 1:-1], over[:, 2:]]), 0)
    return _witness(around, gpus, lasting, prior, f"{ACTIVITY[metric]} over its peers'", what, 1.6)


def _idles(around: Surroundings) -> Iterator[Condition]:
    """A starved host runs no kernel, while its peers' collectives keep them at full utilisation."""
    util, gpus = around.gpu_values("util"), around.job.gpus
    idle = mean_of(util[:, around.healthy])[:, None] - util
    idle += median_of(-idle, 0)
    # Utilisation is read over a moment, so a host's GPUs together say more than one.
    hosts = sorted({host for host, _ in gpus})
    by_host = np.array([mean_of(idle[[host == own for own, _ in gpus]], axis=0) for host in hosts])
    what = "sat idle for {:.0%} of the time while its peers spun in collectives"
    yield from _witness(around, [Rank(host) for host in hosts], by_host, 0.93, "time idle", what, 3)
    yield from _witness(around, [Rank(*gpu) for gpu in gpus], idle, 0.9, "time idle", what, 3)
