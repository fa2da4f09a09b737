"""What each job did, in buckets of a few seconds: the summary from which its pace is read."""

import polars as pl

from tailwatch_pipelines.records import FLAG, INTEGER, REAL, TEXT, TIME

BUCKET_SECONDS = 5
STEP = "step"
# No sum of durations this long overflows, and no real one is longer.
LONGEST_US = 1e12

# One row for each bucket, job and kind of call: a timing's name, or a collective's operation, size and rank count.
ACTIVITY_SCHEMA = {
    "time": TIME,
    "job": TEXT,
    "name": TEXT,
    # The power of two nearest to its bytes, and null for a timing.
    "size": INTEGER,
    "nranks": INTEGER,
    "calls": INTEGER,
    "ranks_seen": INTEGER,
    # Time that overlaps on one rank counts once.
    "total_us": INTEGER,
    "p99_us": REAL,
    "first_entered": TIME,
    "last_finished": TIME,
    # One rank's latest call. The same rank is picked in every bucket, so that steps are timed by one clock.
    "witness": INTEGER,
    "comm": TEXT,
    "seq": INTEGER,
    "finished": TIME,
    "work": REAL,
    # Its job may change when a placement arrives.
    "job_guessed": FLAG,
}
COLLECTIVE_COLUMNS = (
    "time", "job", "op", "bytes", "nranks", "comm", "seq", "host", "gpu", "rank", "duration_us", "run", "time_guessed",
    "job_guessed",
)  # fmt: skip
TIMING_COLUMNS = ("time", "job", "name", "seq", "host", "rank", "duration_us", "work", "job_guessed")


def in_production() -> pl.Expr:
    """Not a benchmark's row, nor one whose time says only when it was written."""
    return pl.col("run").is_null() & ~pl.col("time_guessed").fill_null(False)


def size_bin() -> pl.Expr:
    return pl.col("bytes").fill_null(1).clip(1).log(2).round().cast(INTEGER).alias("size")


def worker_id() -> pl.Expr:
    """A number for each process. A rank is numbered within its communicator, so it is the last resort."""
    rank = pl.when(pl.col("host").is_null() | pl.col("gpu").is_null()).then("rank")
    return (pl.col("host").hash(1) ^ pl.col("gpu").hash(2) ^ rank.hash(3)).reinterpret(signed=True).alias("worker")


def with_own_time(calls: pl.LazyFrame, *within: str | pl.Expr) -> pl.LazyFrame:
    """Add `finished`, and `own_us`: the part of each call that no earlier call of its `worker` covers. A rank's Send
    and Recv lines of one all-to-all run at once, and so may its communicators."""
    # Whole microseconds add up to the same sum in any order of rows.
    duration = pl.col("duration_us").clip(0, LONGEST_US).ceil().cast(INTEGER)
    entered, finished = pl.col("time").to_physical(), pl.col("finished").to_physical()
    covered = pl.when(pl.col("host").is_not_null() | pl.col("rank").is_not_null()).then(
        finished.cum_max().shift().over("worker", *within)
    )
    return (
        calls.with_columns(finished=(entered + duration).cast(TIME))
        .sort("time", "finished")
        .with_columns(own_us=(finished - pl.max_horizontal(entered, covered)).clip(0))
    )


def collective_activity(collectives: pl.DataFrame) -> pl.DataFrame:
    calls = collectives.lazy().filter(in_production()).with_columns(size_bin(), worker_id(), name="op", work=None)
    calls = with_own_time(calls, "job", pl.col("time").dt.truncate("1m"))
    return _by_bucket(calls, pl.col("worker") ^ pl.col("comm").hash(4).reinterpret(signed=True))


def timing_activity(timings: pl.DataFrame) -> pl.DataFrame:
    duration = pl.col("duration_us").clip(0, LONGEST_US).ceil().cast(INTEGER)
    rows = timings.lazy().with_columns(gpu=None, size=None, nranks=None, comm=None, own_us=duration)
    rows = rows.with_columns(worker_id(), finished=(pl.col("time").to_physical() + duration).cast(TIME))
    return _by_bucket(rows.sort("time", "finished"), pl.col("worker"))


def _by_bucket(calls: pl.LazyFrame, witness: pl.Expr) -> pl.DataFrame:
    witnessed = pl.col("witness") == pl.col("witness").min()
    buckets = (
        calls.with_columns(witness=witness, bucket=pl.col("time").dt.truncate(f"{BUCKET_SECONDS}s"))
        .cast({name: ACTIVITY_SCHEMA[name] for name in ("size", "nranks", "comm", "work")})
        .group_by("bucket", "job", "name", "size", "nranks")
        .agg(
            pl.col("comm", "seq", "finished").filter(witnessed).last(),
            pl.col("witness").min(),
            pl.col("work", "job_guessed").max(),
            calls=pl.len(),
            ranks_seen=pl.col("worker").n_unique(),
            total_us=pl.col("own_us").sum(),
            p99_us=pl.col("duration_us").quantile(0.99, "higher"),
            first_entered=pl.col("time").min(),
            last_finished=pl.col("finished").max(),
        )
    )
    return buckets.rename({"bucket": "time"}).select(pl.col(n).cast(t) for n, t in ACTIVITY_SCHEMA.items()).collect()
