"""The compact form in which durations are kept for verdicts, and the hosts behind them.

A cohort is a set of hosts that works together: the communicators of a job that span the same hosts, or one host that
serves requests. It is what a change can touch or leave alone.
"""

import math

import polars as pl

from tailwatch_pipelines.histograms import BIN_RATIO, bin_of
from tailwatch_pipelines.records import FLAG, INTEGER, TEXT, TIME
from tailwatch_pipelines.regressions.matching import size_bucket
from tailwatch_pipelines.signals.collectives import whole_collectives

SLOT_SECONDS = 10
BIN_WIDTH = math.log(BIN_RATIO)
# A job with more cohorts than this in a minute is kept as one, which bounds the summary's size.
MAX_COHORTS = 256

COLLECTIVE_COLUMNS = (
    "time", "job", "op", "bytes", "nranks", "comm", "seq", "rank", "host", "algo", "proto", "duration_us", "run",
    "job_guessed",
)  # fmt: skip
TIMING_COLUMNS = ("time", "job", "name", "seq", "host", "duration_us", "job_guessed")

SAMPLES = {
    "time": TIME, "job": TEXT, "cohort": INTEGER, "op": TEXT, "bytes": INTEGER, "nranks": INTEGER, "algo": TEXT,
    "bin": pl.Int16(), "count": INTEGER,
}  # fmt: skip
# One row a minute and cohort. `hosts` are separated by spaces; `partial` says that they may not be all, and
# `guessed` that a placement may yet give the job another name.
COHORTS = {"time": TIME, "job": TEXT, "cohort": INTEGER, "hosts": TEXT, "partial": FLAG, "guessed": FLAG}

_MINUTE = pl.col("time").dt.truncate("1m").alias("minute")


def algorithm() -> pl.Expr:
    return pl.concat_str("algo", "proto", separator="/", ignore_nulls=True).replace("", None).alias("algo")


def timings_as_ranks(timings: pl.DataFrame) -> pl.DataFrame:
    """Timings in the columns of collectives. The ranks of a step are one sample; any other timing is its host's own."""
    step = pl.col("name") == "step"
    return timings.select(
        "time", "job", "host", "duration_us", "job_guessed",
        op="name",
        seq=pl.when(step).then("seq"),
        comm=pl.when(step).then(pl.lit("step")).otherwise("host " + pl.col("host")),
        **dict.fromkeys(("bytes", "nranks", "rank"), pl.lit(None, INTEGER)),
        **dict.fromkeys(("algo", "proto", "run"), pl.lit(None, TEXT)),
    ).select(COLLECTIVE_COLUMNS)  # fmt: skip


def summarise(ranks: pl.DataFrame) -> pl.DataFrame:
    """From rows of COLLECTIVE_COLUMNS to rows of SAMPLES, followed by rows of COHORTS, which have no `bin`.

    Each job and each minute stands alone, so the result does not depend on how whole minutes are batched.
    """
    ranks = ranks.with_columns(_MINUTE)
    cohorts = _cohorts(ranks)
    numbered = ranks.with_columns(run=pl.col("minute").dt.epoch("s"))
    samples = (
        whole_collectives(numbered)
        .with_columns(_MINUTE)
        .join(cohorts.select("minute", "job", "comm", "cohort"), on=["minute", "job", "comm"], nulls_equal=True)
        .join(_algorithms(ranks), on=["minute", "job", "op", "bytes", "nranks"], how="left", nulls_equal=True)
        .group_by(
            pl.col("time").dt.truncate(f"{SLOT_SECONDS}s"), "job", "cohort", "op", size_bucket(), "nranks",
            bin_of(pl.col("mean_us")).alias("bin"),
        )
        .agg(pl.col("bytes", "algo").max(), count=pl.len().cast(INTEGER))
        .select(*SAMPLES)
    )  # fmt: skip
    members = cohorts.rename({"minute": "time"}).select(*COHORTS).unique(["time", "cohort"])
    return pl.concat([samples, members], how="diagonal")


def split_summary(summary: pl.DataFrame) -> tuple[pl.DataFrame, pl.DataFrame]:
    """The samples and the cohorts in what `summarise` gives."""
    sampled = pl.col("bin").is_not_null()
    return summary.filter(sampled).select(*SAMPLES), summary.filter(~sampled).select(*COHORTS)


def _cohorts(ranks: pl.DataFrame) -> pl.DataFrame:
    hosts = pl.col("host").drop_nulls().unique().sort()
    seen = pl.max_horizontal(pl.col("rank").n_unique(), pl.col("host").n_unique())
    # Often only rank 0 reports, and a step's ranks do not say how many they are.
    own_host = pl.col("comm").first().str.starts_with("host ")
    partial = (seen * 2 <= pl.col("nranks").max()).fill_null(~own_host).fill_null(True)
    comms = ranks.group_by("minute", "job", "comm").agg(
        hosts=hosts.str.join(" "), partial=partial, guessed=pl.col("job_guessed").any()
    )
    crowded = pl.col("hosts").n_unique().over("minute", "job") > MAX_COHORTS
    if comms.select(crowded.any()).item():
        whole_jobs = ranks.group_by("minute", "job").agg(all_hosts=hosts.str.join(" "))
        comms = comms.join(whole_jobs, on=["minute", "job"]).with_columns(
            hosts=pl.when(crowded).then("all_hosts").otherwise("hosts"), partial=crowded | pl.col("partial")
        )
    # The number only links the two summaries, which are written together, so it need not outlast a polars release.
    number = (pl.struct("job", "hosts", "partial").hash() // 2).cast(INTEGER)
    return comms.select(
        "minute", "job", "comm", "hosts", "partial", pl.col("guessed").any().over("minute", "job"), cohort=number
    )


def _algorithms(ranks: pl.DataFrame) -> pl.DataFrame:
    key = ["minute", "job", "op", "bytes", "nranks"]
    named = ranks.filter(pl.col("algo").is_not_null() | pl.col("proto").is_not_null())
    distinct = named.select(*key, "algo", "proto").unique().select(*key, algorithm())
    return distinct.group_by(key).agg(pl.col("algo").sort().str.join(", "))


def observations(samples: pl.DataFrame) -> pl.DataFrame:
    """Rows of SAMPLES as `matching.match` takes them, with a half width of half a bin."""
    return samples.select(
        "job",
        "op",
        "bytes",
        "nranks",
        "count",
        slot=pl.col("time").dt.epoch("s"),
        log_us=(pl.col("bin") + 0.5) * BIN_WIDTH,
    )
