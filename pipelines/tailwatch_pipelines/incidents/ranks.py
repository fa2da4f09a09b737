"""Waiting or transfer? What a job's ranks say about its slowdown. Clocks need not agree.

In a synchronous job every rank's step is equally long, and is either its own work or time in collectives. A network
fault adds the same time in collectives to all of them. A straggler adds it to all but itself.
"""

from dataclasses import dataclass, field

import numpy as np
import polars as pl

from tailwatch_pipelines.fabric.model import Worker
from tailwatch_pipelines.history import Span
from tailwatch_pipelines.incidents.pace import production, size_bin
from tailwatch_pipelines.incidents.thresholds import IncidentThresholds

RANK_COLUMNS = (
    "time", "comm", "seq", "op", "bytes", "nranks", "rank", "host", "gpu", "pid", "duration_us", "run", "time_guessed",
)  # fmt: skip
CLOCK_ROUNDS = 12
SHAPE = ("comm", "op", "size")
# A rank that holds up less of its peers' added time than this is not the reason for it.
LEAST_HELD_SHARE = 0.25
STRAGGLERS_TRANSFER_SHARE = 0.6
# When more of the ranks than this work longer, the work has changed and no rank is to blame.
MOST_STRAGGLERS_SHARE = 0.34


@dataclass(frozen=True)
class Rank:
    host: str | None
    gpu: int | None
    rank: int | None

    def __str__(self) -> str:
        place = " ".join(filter(None, [self.host, None if self.gpu is None else f"GPU {self.gpu}"]))
        return place if self.rank is None else f"rank {self.rank}" + (f" ({place})" if place else "")


@dataclass(frozen=True)
class Straggler:
    who: Rank
    # How much longer its own work took, and its peers waited, over the whole stretch.
    held_us: float
    waited_us: float


@dataclass(frozen=True)
class Group:
    """A communicator, or the whole job where there are only timings."""

    name: str
    workers: frozenset[Worker]
    # Rank-time added to its transfers, and as a share of what they took before. None without collectives.
    added_us: float = 1.0
    rise: float | None = None


@dataclass
class Profile:
    groups: list[Group] = field(default_factory=list)
    stragglers: list[Straggler] = field(default_factory=list)
    # The share of the added time that the network can be responsible for. None where nothing tells.
    network_share: float | None = None
    # The share of the ranks' records that arrived.
    coverage: float = 1.0
    # How often each rank was the last to arrive at a slowed collective, most often first.
    latecomers: list[tuple[Rank, float]] = field(default_factory=list)
    ranks: int = 0


def worker_rows(collectives: pl.DataFrame) -> pl.DataFrame:
    """Number each process in `worker` and each collective in `call`, and give each row its `lead_us`: how much
    longer the collective's other ranks took. Point-to-point rows and rows without `seq` stand alone."""
    process = pl.when(pl.col("host").is_null()).then("rank").otherwise(pl.coalesce("gpu", "pid"))
    alone = pl.when(pl.col("seq").is_null() | (pl.col("op") == "SendRecv")).then(pl.int_range(pl.len()))
    rows = production(collectives).sort("time", "host", "rank", "comm", "seq", "duration_us")
    rows = rows.with_columns(pl.col("comm").fill_null(""), size_bin().fill_null(-1), process=process, alone=alone)
    rows = rows.with_row_index().with_columns(
        worker=pl.col("index").first().over("host", "process"),
        call=pl.col("index").first().over("comm", "op", "seq", "alone"),
    )
    own = pl.col("duration_us")
    rows = rows.with_columns(seen=pl.len().over("call"), sum_us=own.sum().over("call"))
    others = (pl.col("sum_us") - own) / (pl.col("seen") - 1)
    # A collective's ranks fall on the same side of an onset.
    return rows.with_columns(
        lead_us=pl.when(pl.col("seen") > 1).then(others - own),
        # How many ranks the row's collective stands for. A row that names no rank speaks for all of them.
        width=pl.when(pl.col("alone").is_null() | (pl.col("rank").is_null() & pl.col("host").is_null())).then("nranks"),
        entered_us=(pl.col("time") - pl.col("time").first().over("call")).dt.total_microseconds(),
        time=pl.col("time").first().over("call"),
    ).drop("index", "process", "alone", "sum_us")


def ranks_of(rows: pl.DataFrame) -> dict[int, Rank]:
    """By worker. Its rank is the one in its widest communicator."""
    widest = rows.group_by("worker", "comm").agg(pl.col("host", "gpu", "rank", "nranks").max())
    named = widest.sort("nranks", "comm").unique("worker", keep="last").select("worker", "host", "gpu", "rank")
    return {worker: Rank(*rest) for worker, *rest in named.iter_rows()}


def members_of(rows: pl.DataFrame) -> dict[str, frozenset[Worker]]:
    members = rows.drop_nulls("host").select("comm", "host", "gpu").unique().group_by("comm").agg("host", "gpu")
    return {comm: frozenset(zip(hosts, gpus, strict=True)) for comm, hosts, gpus in members.iter_rows()}


def collective_profile(rows: pl.DataFrame, before: Span, during: Span, limits: IncidentThresholds) -> Profile:
    """`rows` are as `worker_rows` gives them."""
    rows = _on_one_clock(rows, before)
    past, present = rows.filter(before.holds()), rows.filter(during.holds())
    names = ranks_of(rows)
    found = _stragglers(past, present, limits)
    usual = _shapes(past, [])
    shapes = _against(usual, _shapes(present, found["worker"].to_list()))
    # A rank may also wait where nothing is recorded. So it is no straggler if its transfers explain the time.
    own = shapes.join(present.join(found, on="worker", how="semi").select("comm").unique(), on="comm")
    if own.height and own["transfer_added_us"].sum() > STRAGGLERS_TRANSFER_SHARE * float(own["added_us"].sum()):
        found, shapes = found.clear(), _against(usual, _shapes(present, []))
    by_comm = (
        shapes.sort(SHAPE)
        .group_by("comm", maintain_order=True)
        .agg(pl.col("transfer_added_us", "transfer_usual_us").sum())
    )
    members = members_of(rows)
    profile = Profile(
        [
            Group(comm, members.get(comm, frozenset()), added, added / max(usual, 1))
            for comm, added, usual in by_comm.iter_rows()
        ],
        [Straggler(names[worker], held, waited) for worker, held, waited in found.iter_rows()],
        ranks=len(names),
    )
    if shapes.height:
        profile.coverage = min(shapes.select(pl.col("rows").sum() / pl.col("rank_calls").sum()).item(), 1.0)
    joined = shapes.filter(pl.col("joined"))
    if joined["added_us"].sum() > 0:
        profile.network_share = joined.select(pl.col("transfer_added_us").sum() / pl.col("added_us").sum()).item()
        profile.latecomers = [(names[worker], often) for worker, often in _latecomers(present, shapes).iter_rows()]
    return profile


def _against(usual: pl.DataFrame, shapes: pl.DataFrame) -> pl.DataFrame:
    return shapes.join(usual, on=SHAPE, suffix="_before", maintain_order="left").with_columns(
        added_us=(pl.col("mean_us") - pl.col("mean_us_before")) * pl.col("rank_calls"),
        transfer_added_us=(pl.col("transfer_us") - pl.col("transfer_us_before")) * pl.col("rank_calls"),
        transfer_usual_us=pl.col("transfer_us_before") * pl.col("rank_calls"),
    )


def _on_one_clock(rows: pl.DataFrame, healthy: Span) -> pl.DataFrame:
    """Take each worker's clock offset out of `entered_us`. The ranks of a healthy collective finish together, which
    gives the offsets; since any record may be missing, they are fitted in a few rounds."""
    members = rows.with_row_index().with_columns(member=pl.col("index").first().over("comm", "worker"))
    past = members.filter(healthy.holds())
    member, call = past["member"].to_numpy(), past["call"].to_numpy()
    finished_us = (past["entered_us"] + past["duration_us"]).to_numpy()
    offsets, sightings = np.zeros(rows.height), np.maximum(np.bincount(member, minlength=rows.height), 1)
    for _ in range(CLOCK_ROUNDS if past.height else 0):
        together = np.bincount(call, finished_us - offsets[member])[call] / past["seen"].to_numpy()
        offsets = np.bincount(member, finished_us - together, minlength=rows.height) / sightings
    return rows.with_columns(pl.col("entered_us") - offsets[members["member"].to_numpy()])


def _shapes(rows: pl.DataFrame, stragglers: list[int]) -> pl.DataFrame:
    """A collective's transfer runs from its last rank's entry to its last rank's finish. A straggler's record must
    be there for that to be known."""
    took = pl.col("duration_us")
    transfer = (pl.col("entered_us") + took).max() - pl.col("entered_us").max()
    calls = (
        rows.with_columns(late=pl.col("worker").is_in(stragglers))
        .group_by("call", maintain_order=True)
        .agg(
            pl.col(*SHAPE, "seen", "width").first(),
            pl.col("late").any(),
            mean_us=took.mean(),
            transfer_us=transfer,
        )
    )
    return calls.group_by(SHAPE, maintain_order=True).agg(
        pl.col("mean_us").mean(),
        pl.col("transfer_us").filter(pl.col("late") | ~pl.col("late").any()).mean(),
        calls=pl.len(),
        rows=pl.col("seen").sum(),
        rank_calls=pl.len() * pl.max_horizontal(pl.col("width").max(), pl.col("seen").max()),
        joined=pl.col("seen").max() > 1,
    )


def time_in_collectives(rows: pl.DataFrame) -> pl.DataFrame:
    """By worker and shape: its mean duration, the variance of that mean, and how often the shape ran.

    Measuring each rank against the others in the same collective cancels what they share, and dropped records.
    """
    each = rows.group_by(*SHAPE, "worker", maintain_order=True).agg(
        plain_us=pl.col("duration_us").mean(),
        lead_us=pl.col("lead_us").mean(),
        variance=pl.coalesce(
            pl.col("lead_us").var() / pl.col("lead_us").count(), pl.col("duration_us").var() / pl.len()
        ),
        calls=pl.len(),
    )
    workers = pl.len().over(SHAPE)
    led = pl.col("plain_us").mean().over(SHAPE) - pl.col("lead_us") * (workers - 1) / workers
    return each.with_columns(own_us=pl.coalesce(led, "plain_us"), calls=pl.col("calls").max().over(SHAPE))


def against_peers(shapes: pl.DataFrame, per_call_us: pl.Expr, variance: pl.Expr) -> pl.DataFrame:
    """By worker: its total, the mean total of the others in its communicators, and the error of the first."""
    totals = shapes.group_by("worker", maintain_order=True).agg(
        pl.col("comm").unique(maintain_order=True),
        own_us=(per_call_us * pl.col("calls")).sum(),
        error_us=(variance * pl.col("calls").cast(pl.Float64) ** 2).sum().sqrt(),
    )
    others = (pl.col("own_us").sum().over("comm") - pl.col("own_us")) / (pl.len().over("comm") - 1)
    return (
        totals.explode("comm")
        .with_columns(peers_us=others)
        .filter(pl.col("peers_us").is_finite())
        .group_by("worker", maintain_order=True)
        .agg(pl.col("own_us", "error_us").first(), pl.col("peers_us").mean())
        .with_columns(held_us=pl.col("peers_us") - pl.col("own_us"))
    )


def _stragglers(past: pl.DataFrame, present: pl.DataFrame, limits: IncidentThresholds) -> pl.DataFrame:
    shapes = time_in_collectives(present).join(
        time_in_collectives(past), on=[*SHAPE, "worker"], suffix="_before", maintain_order="left"
    )
    variance = pl.col("variance").fill_null(pl.col("own_us") ** 2) + pl.col("variance_before").fill_null(0)
    workers = against_peers(shapes, pl.col("own_us") - pl.col("own_us_before"), variance)
    held, waited = pl.col("held_us"), pl.col("peers_us")
    late = workers.filter(
        held > limits.rise_sigmas * pl.col("error_us"),
        held > LEAST_HELD_SHARE * waited,
        held > limits.straggler_share * held.max(),
        waited > LEAST_HELD_SHARE * waited.max(),
        waited > 0,
    )
    few = late.height <= max(1, MOST_STRAGGLERS_SHARE * workers.height) or _hosts(present, late) == 1
    return late.filter(few).sort("held_us", "worker", descending=True).select("worker", "held_us", "peers_us")


def _hosts(rows: pl.DataFrame, workers: pl.DataFrame) -> int:
    return rows.join(workers, on="worker", how="semi")["host"].drop_nulls().n_unique()


def _latecomers(present: pl.DataFrame, shapes: pl.DataFrame) -> pl.DataFrame:
    usual = shapes.select(*SHAPE, "mean_us_before")
    slowed = present.join(usual, on=SHAPE, maintain_order="left").filter(
        pl.col("lead_us") > pl.col("mean_us_before") / 4
    )
    last = slowed.sort("lead_us", "worker").unique("call", keep="last")
    counts = last.group_by("worker").agg(often=pl.len() / max(last.height, 1))
    return counts.sort("often", "worker", descending=True).head(3)
