"""Which job held which host and GPU at a given time."""

from datetime import datetime, timedelta

import polars as pl

from tailwatch_pipelines.history import ALWAYS, LATEST, Span
from tailwatch_pipelines.records import FLAG, PLACEMENTS, TIME

# A GPU's job label vouches for a minute beyond its sample, so a job seems to overlap its successor by that much.
HANDOVER = timedelta(minutes=1)
STAY = ("job", "host", "gpu")
# What a series vouches for, again with each sample: a GPU's job, or a pod that is still running.
SAMPLED = pl.col("gpu").is_not_null() | (pl.col("end").is_not_null() & pl.col("state").is_null())
_FACTS = ("gpus", "name", "state", "sampled")
_NONE = PLACEMENTS.empty().select(*STAY, *_FACTS, "start", "end", until="end")
_NO_PLACEMENTS = _NONE.with_columns(polled=pl.lit(None, FLAG))
# Appending leaves a frame in chunks, and each chunk slows every later slice a little.
MOST_CHUNKS = 64


class Tenancies:
    """One row (job, host, gpu, gpus, name, state, sampled, start, end) for each unbroken stay of a real job.

    It always has an end. `sampled` stays true only where nothing but the end of its samples gave it that.

    A job sent first as running and then as finished has that end. An open placement that is not `polled` ends when
    another job is placed on its host or GPU. Rows are kept in the order of their ends, so adding or finding recent
    ones costs the same however long the past is.
    """

    def __init__(self, placements: pl.DataFrame = _NO_PLACEMENTS, stays: pl.DataFrame = _NONE) -> None:
        # In both, `until` is the end with open placements closed, and before any handover.
        self._placements, self._stays = placements, stays

    def during(self, span: Span) -> pl.DataFrame:
        _, later = _split(self._stays, span.start)
        return later.filter(pl.col("start") < span.end, pl.col("end") > span.start).drop("until")

    def extended(self, placements: pl.DataFrame) -> "Tenancies":
        """New placements change nothing that ended before the first of them starts."""
        added = placements.filter(pl.col("run").is_null()).select(*STAY, *_FACTS, "start", "end", "polled")
        if added.is_empty():
            return self
        since: datetime = added.select(pl.col("start").min()).item()
        settled, unsettled = _split(self._placements, since)
        closed = _closed(pl.concat([unsettled.select(added.columns), added]))
        past, ongoing = _split(self._stays, since)
        begun = ongoing.filter(pl.col("start") < since).select(*STAY, *_FACTS, "start", end=pl.lit(since, TIME))
        stays = _unbroken(pl.concat([begun, closed.select(*STAY, *_FACTS, "start", end="until")]))
        stays = stays.rename({"end": "until"})
        _, just_ended = _split(past, since - HANDOVER)
        stays = _handed_over(stays, pl.concat([just_ended.select(stays.columns), stays]))
        return Tenancies(_appended(settled, closed), _appended(past, stays))


def _split(rows: pl.DataFrame, time: datetime) -> tuple[pl.DataFrame, pl.DataFrame]:
    """The rows that ended before `time`, and the rest."""
    index = rows["until"].search_sorted(pl.Series([time], dtype=TIME), side="left").item()
    return rows.slice(0, index), rows.slice(index)


def _appended(earlier: pl.DataFrame, later: pl.DataFrame) -> pl.DataFrame:
    rows = earlier.vstack(later.select(earlier.columns).sort("until"))
    return rows.rechunk() if rows.n_chunks() > MOST_CHUNKS else rows


def _closed(placements: pl.DataFrame) -> pl.DataFrame:
    """One row for each start, with `until`."""
    held = placements.group_by(*STAY, "start").agg(pl.col(*_FACTS, "end", "polled").max())
    if not held["end"].has_nulls():
        return held.with_columns(until=pl.max_horizontal("start", "end"))
    held = held.with_row_index("placement")
    same_gpu = (pl.col("gpu") == pl.col("gpu_next")).fill_null(True)
    successors = (
        held.filter(pl.col("end").is_null(), pl.col("polled").ne_missing(True))
        .join(held, on="host", suffix="_next")
        .filter(pl.col("start_next") > pl.col("start"), pl.col("job") != pl.col("job_next"), same_gpu)
        .group_by("placement")
        .agg(superseded=pl.col("start_next").min())
    )
    until = pl.max_horizontal("start", pl.coalesce("end", "superseded", pl.lit(LATEST)))
    return held.join(successors, on="placement", how="left").with_columns(until=until)


def _handed_over(stays: pl.DataFrame, successors: pl.DataFrame) -> pl.DataFrame:
    """Add `end`: a stay gives way to the first one that starts on its GPU within its last HANDOVER."""
    seat, lapses = pl.col("gpu").fill_null(-1), pl.col("sampled").fill_null(False) & pl.col("state").is_null()
    starts = successors.select("host", seat=seat, successor="start").sort("successor")
    return (
        stays.with_columns(seat=seat, leaving=pl.max_horizontal("start", pl.col("until") - HANDOVER))
        .sort("leaving")
        .join_asof(
            starts,
            left_on="leaving",
            right_on="successor",
            by=["host", "seat"],
            strategy="forward",
            allow_exact_matches=False,
            check_sortedness=False,
        )
        .with_columns(end=pl.min_horizontal("until", "successor"))
        .with_columns(lapses & (pl.col("end") == pl.col("until")))
    )


def tenancies(placements: pl.DataFrame) -> pl.DataFrame:
    """All at once. An analysis asks its history instead, which keeps them."""
    return Tenancies().extended(placements).during(ALWAYS)


def given_up(stays: pl.DataFrame) -> datetime | None:
    """When the last of a job's stays ends. None if only samples vouch for them, since those may merely have stopped."""
    return None if stays["sampled"].all() else stays.select(pl.col("end").max()).item()


def departed(running: pl.DataFrame, listed: pl.DataFrame) -> pl.DataFrame:
    """The running placements that a scheduler's later list lacks."""
    return running.join(listed, on=["job", "host", "start"], how="anti")


def joined_up(placements: pl.DataFrame) -> pl.DataFrame:
    """The same tenancies in fewer rows: a job's overlapping placements on one GPU become one."""
    # An open placement is closed by a row with the same start, so those must keep their starts.
    is_joinable = SAMPLED & pl.col("run").is_null() & ~pl.col("end").is_null().any().over(STAY)
    return pl.concat([placements.filter(~is_joinable), _unbroken(placements.filter(is_joinable))], how="diagonal")


def _unbroken(held: pl.DataFrame) -> pl.DataFrame:
    """One row for each stretch of overlapping placements, which all have an end."""
    after_a_gap = (pl.col("start") > pl.col("end").cum_max().shift()).fill_null(True)
    visits = held.sort("start").with_columns(visit=after_a_gap.cum_sum().over(STAY))
    last = pl.col("state", "sampled").sort_by("end", "state").last()
    stays = visits.group_by(*STAY, "visit").agg(pl.col("start").min(), pl.col("gpus", "name", "end").max(), last)
    return stays.drop("visit")


def with_placements(rows: pl.DataFrame, held: pl.DataFrame) -> pl.DataFrame:
    """Fill `job` where `job_guessed`, and `gpu` where the job has one GPU on the host. Doubt fills nothing.

    `rows` has time, host, gpu, job and job_guessed. Rows between the same two starts or ends get the same answer,
    so the work follows the number of ranks, not of rows.
    """
    edges = pl.concat([held["start"], held["end"]]).unique().sort()
    keys = ["host", "gpu", "job", "job_guessed", "period"]
    rows = rows.with_columns(period=edges.search_sorted(rows["time"], side="right"))
    cases = rows.group_by(keys).agg(pl.col("time").first()).with_row_index("case")
    own, guessed = pl.col("job_held").eq_missing(pl.col("job")), pl.col("job_guessed").fill_null(False)
    candidates = (
        cases.join(held, on="host", suffix="_held")
        .filter(
            pl.col("time") >= pl.col("start"),
            pl.col("time") < pl.col("end"),
            (pl.col("gpu") == pl.col("gpu_held")).fill_null(True),
            own | guessed,
        )
        .filter(own | ~own.any().over("case"))
        # A job that is known to hold this very GPU beats one that is only known to be on the host.
        .with_columns(exact=(pl.col("gpu") == pl.col("gpu_held")).fill_null(False))
        .filter(pl.col("exact") == pl.col("exact").max().over("case"))
    )
    answers = (
        candidates.group_by("case")
        .agg(
            pl.col(keys).first(),
            jobs=pl.col("job_held").n_unique(),
            placed_job=pl.col("job_held").first(),
            held_gpus=pl.col("gpu_held").drop_nulls().unique().sort(),
        )
        .filter(pl.col("jobs") == 1)
        .select(
            *keys,
            "placed_job",
            only_gpu=pl.when(pl.col("held_gpus").list.len() == 1).then(pl.col("held_gpus").list.first()),
        )
    )
    return (
        rows.join(answers, on=keys, how="left", nulls_equal=True, maintain_order="left")
        .with_columns(
            job=pl.coalesce("placed_job", "job"),
            gpu=pl.coalesce("gpu", "only_gpu"),
            job_guessed=pl.when(pl.col("placed_job").is_null()).then("job_guessed"),
        )
        .drop("period", "placed_job", "only_gpu")
    )


def with_gpus_in_rank_order(rows: pl.DataFrame, held: pl.DataFrame) -> pl.DataFrame:
    """Give a host's ranks its GPUs in order, from a communicator that spans them all; others follow by process id."""
    job_host, communicator = ["job", "host"], ["job", "host", "comm"]
    gpus = held.drop_nulls("gpu").select(*job_host, ordered_gpu="gpu").unique()
    gpus = gpus.with_columns(place=pl.col("ordered_gpu").rank("dense").over(job_host), of=pl.len().over(job_host))
    rank = [*communicator, "rank", "pid"]
    ranks = rows.select(rank).drop_nulls(["host", "rank"]).unique()
    ranks = ranks.with_columns(
        place=pl.col("rank").rank("dense").over(communicator), of=pl.col("rank").n_unique().over(communicator)
    ).join(gpus, on=[*job_host, "place", "of"], how="left")
    by_process = pl.when(pl.col("pid").is_not_null() & (pl.col("ordered_gpu").drop_nulls().n_unique() == 1)).then(
        pl.col("ordered_gpu").max()
    )
    ranks = ranks.select(*rank, ordered_gpu=pl.coalesce("ordered_gpu", by_process.over(*job_host, "pid")))
    return (
        rows.join(ranks, on=rank, how="left", nulls_equal=True, maintain_order="left")
        .with_columns(gpu=pl.coalesce("gpu", "ordered_gpu"))
        .drop("ordered_gpu")
    )
