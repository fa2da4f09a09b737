"""Sorts messages and dumps by job and by death, and gives them the years and jobs that their files left out."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from datetime import datetime, timedelta

import numpy as np
import polars as pl

from tailwatch_pipelines.fabric.joined import JoinedHistory
from tailwatch_pipelines.formats.failure_patterns import JOB_PHRASES
from tailwatch_pipelines.history import HOUR, INSTANT, LATEST, MINUTE, Span
from tailwatch_pipelines.incidents.deaths.remains import Message, Remains, messages_in
from tailwatch_pipelines.records import ARRIVAL, NO_YEAR, TEXT, WAITING
from tailwatch_pipelines.signals.clocks import ClockStep, stamped_ahead
from tailwatch_pipelines.signals.pace import Activity

# These say where ranks ran, and nothing of a failure.
WHEREABOUTS = ("init", "address")
# A kernel's log has these too. They are looked up by host.
_OF_HOSTS = ("link_down", "nic_fault")
FAILURES = sorted({*(one.kind for one in JOB_PHRASES), "unresponsive", "behind"} - {*WHEREABOUTS, *_OF_HOSTS})
# The scheduler, NCCL's monitor or another rank says these of a host, by a clock of its own.
_TOLD_BY_OTHERS = ("node_failure", "out_of_memory", "task_exit", "unresponsive", "behind", "absent", "unfinished")
# The messages of one death are no further apart than this, as a teardown that hangs is itself timed out.
SAME_DEATH = timedelta(minutes=15)
LONGEST_WAIT_US = 86_400e6

ActivityOf = Callable[[str, Span], Activity | None]
_TIME, _IS_FAILURE = pl.col("time"), ~pl.col("kind").is_in(WHEREABOUTS)
_IS_SELF_STAMPED = (
    ~pl.col("kind").is_in(_TOLD_BY_OTHERS)
    & pl.col("time_guessed").ne_missing(True)
    & pl.col("time_basis").ne_missing(ARRIVAL)
)


def gather(
    history: JoinedHistory, changed: Sequence[Span], activity_of: ActivityOf, clocks: Sequence[ClockStep] = ()
) -> Iterator[Remains]:
    """All the remains of each job that has some near a change, in true time where `clocks` has a host's offset."""
    dumped = history.read("dumps")
    logged = history.read("messages", where={"kind": [*FAILURES, *WHEREABOUTS]}).drop_nulls("time")
    if dumped.is_empty() and logged.filter(_IS_FAILURE).is_empty():
        return
    stays = history.tenancies()
    logged = _dated(logged.with_columns(pl.col("waited_us").clip(0, LONGEST_WAIT_US), sent="time"), stays)
    logged = logged.with_columns(since=_TIME - _duration("waited_us"), until="time")
    dumps = dumped.with_columns(pl.col("timeout_us").clip(0, LONGEST_WAIT_US), kind=pl.lit("dump"), sent="time")
    dumps = _in_the_logs_zone(dumps, logged)
    dumps = dumps.with_columns(since="time", until=_TIME + _duration("timeout_us"))
    rows = _with_jobs(pl.concat([logged, dumps], how="diagonal"), stays)
    near = pl.any_horizontal(span.widened(HOUR, HOUR).holds(name) for span in changed for name in ("time", "sent"))
    for (job,), own in rows.filter((near & _IS_FAILURE).any().over("job")).group_by("job"):
        held = stays.filter(job=job)
        # A rank's host is known only from its run's remains, and which remains are one death only from true times.
        timed = _in_true_time(own, _split(job, own, held, activity_of), clocks) if clocks else own
        yield from (replace(one, clocks=clocks) for one in _split(job, timed, held, activity_of))


def _in_true_time(rows: pl.DataFrame, runs: Iterable[Remains], clocks: Sequence[ClockStep]) -> pl.DataFrame:
    ranks, rank = rows["rank"].drop_nulls().unique(), pl.col("rank")
    placed = [
        pl.when(run.sent.holds("sent")).then(
            rank.replace_strict({one: run.host_of(one) for one in ranks}, default=None, return_dtype=TEXT)
        )
        for run in runs
    ]
    host = pl.when(_IS_SELF_STAMPED).then(pl.coalesce("host", *placed))
    ahead = rows.with_columns(host=host).select(stamped_ahead(clocks, pl.col("host"))).to_series()
    return rows.with_columns(pl.col("time", "entered", "since", "until") - ahead)


def _duration(column: str) -> pl.Expr:
    return pl.duration(microseconds=pl.col(column).fill_nan(0).fill_null(0).cast(pl.Int64))


def _dated(rows: pl.DataFrame, stays: pl.DataFrame) -> pl.DataFrame:
    """Move a log without years into the year in which its job ran, and one without times to its job's end."""
    ended, basis = pl.when(pl.col("ended") < LATEST).then("ended"), pl.col("time_basis")
    years = pl.format("{}y", ((ended - _TIME).dt.total_days() / 365.25).round().cast(pl.Int64).clip(-50, 0))
    placed = pl.coalesce(
        pl.when(basis == NO_YEAR).then(_TIME.dt.offset_by(years)),
        pl.when(basis == ARRIVAL, ended < _TIME).then(ended - INSTANT),
        _TIME,
    )
    runs = stays.group_by("job").agg(ended=pl.col("end").max())
    return rows.join(runs, on="job", how="left").with_columns(time=placed).drop("ended")


def _with_jobs(rows: pl.DataFrame, stays: pl.DataFrame) -> pl.DataFrame:
    """A job that is only its folder's name gives way to the one job that held its hosts, or that failed just then."""
    is_guess = pl.col("job_guessed").fill_null(False)
    failures = rows.filter(_IS_FAILURE).drop_nulls("since").sort("since")
    minutes = failures.filter(~is_guess).group_by("job", pl.col("since").dt.truncate("1m"))
    stated = minutes.agg(pl.col("until").max())
    guesses = failures.filter(is_guess, ~pl.col("job").is_in([*stays["job"].unique(), *stated["job"].unique()]))
    burst = (pl.col("since").diff() > SAME_DEATH).fill_null(False).cum_sum().over("job")
    bursts = guesses.group_by("job", burst.alias("burst")).agg(
        pl.col("since").min(), pl.col("until").max(), pl.col("host").drop_nulls().unique()
    )
    renamed = []
    for guess, _, since, until, hosts in bursts.sort("since").rows():
        held = stays.filter(pl.col("start") <= since + MINUTE, pl.col("end") > since)
        failed = stated.filter(pl.col("since") <= until + MINUTE, pl.col("until") >= since - MINUTE)
        on_hosts = held.filter(pl.col("host").is_in(hosts))
        choices = [on_hosts] if hosts and held.height else [failed, held]
        if (name := next((one["job"][0] for one in choices if one["job"].n_unique() == 1), None)) is not None:
            began = min(held.filter(job=name)["start"], default=since)
            is_then = (pl.col("since") <= until) & (pl.col("until") >= min(began, since))
            renamed.append(pl.when(is_guess, pl.col("job") == guess, is_then.fill_null(True)).then(pl.lit(name)))
    return rows.with_columns(job=pl.coalesce(*renamed, "job"), sent_job="job")


def _split(job: str, rows: pl.DataFrame, stays: pl.DataFrame, activity_of: ActivityOf) -> Iterator[Remains]:
    """A long quiet, a new allocation, new processes or new steps lie between two deaths."""
    whereabouts, undated = rows.filter(~_IS_FAILURE), rows.filter(_TIME.is_null())
    timed = rows.filter(_IS_FAILURE).drop_nulls("time").sort("time")
    activity = activity_of(job, Span(timed["time"][0], timed["time"][-1] + INSTANT))
    steps = np.zeros(0) if activity is None else activity["first_entered"][activity["is_pause"] == 0]
    placed, joined = (column.to_physical().to_numpy() / 1e6 for column in (stays["start"], whereabouts["time"]))
    times, since, until = (timed[name].to_physical().to_numpy() / 1e6 for name in ("time", "since", "until"))
    # Logs round their times to the second.
    lives = np.sort(np.concatenate([placed, joined, steps - 1]))
    lived_on = np.searchsorted(lives, since[1:], "left") > np.searchsorted(lives, times[:-1], "right")
    was_quiet = since[1:] - np.maximum.accumulate(until)[:-1] > SAME_DEATH.total_seconds()
    for part in timed.with_columns(death=np.r_[0, np.cumsum(lived_on | was_quiet)]).partition_by("death"):
        span = Span(part["since"].sort()[0], part["time"][-1] + INSTANT)
        held = stays.filter(pl.col("start") < span.end, pl.col("end") > span.start - MINUTE)
        held = held.filter(pl.col("end") >= pl.col("start").max())
        began = held.select(pl.col("start").min() - MINUTE).item()
        yield Remains(
            job,
            {job, *part["sent_job"].unique()},
            span,
            Span(part["sent"].sort()[0], part["sent"].sort()[-1] + INSTANT),
            messages_in(part.filter(pl.col("kind") != "dump")),
            _one_dump_a_rank(part.filter(kind="dump"), undated),
            messages_in(whereabouts.filter(span.end > _TIME, began <= _TIME if began else True)),
            held,
        )


def _one_dump_a_rank(dumps: pl.DataFrame, undated: pl.DataFrame) -> pl.DataFrame:
    """A rank's latest. A dump without entries has no time, and is taken where its counts are nearest to the others'."""
    dumps = dumps.filter(_TIME.max().over("rank") == _TIME)
    if dumps.is_empty():
        return dumps
    others = undated.join(dumps, on="rank", how="anti")
    others = others.join(dumps.group_by("comm").agg(usual=pl.col("seq").max()), on="comm", how="left")
    others = others.sort((pl.col("seq") - pl.col("usual")).abs(), pl.col("state") == "damaged", nulls_last=True)
    return pl.concat([dumps, others.unique(["rank", "comm"], keep="first").drop("usual")], how="diagonal")


def host_messages(
    history: JoinedHistory, remains: Remains, span: Span, onset: datetime, late: Collection[str | None]
) -> list[Message]:
    """What the hosts' kernels and NICs said in a span, or at an unknown time. A log that does not name its host may
    have it in its file's name. One that tells of the job's process, or of a `late` host, whole zones away from the
    `onset` is taken to be in another zone."""
    hosts = remains.hosts
    rows = history.read("messages").filter(~pl.col("kind").is_in([*FAILURES, *WHEREABOUTS]))
    named = {file: _host_in(file, hosts) for file in rows["file"].drop_nulls().unique()}
    in_its_year = _TIME.dt.offset_by(pl.format("{}y", span.start.year - _TIME.dt.year()))
    rows = rows.with_columns(
        host=pl.coalesce("host", pl.col("file").replace_strict(named, default=None, return_dtype=TEXT)),
        time=pl.when(pl.col("time_basis") == NO_YEAR).then(in_its_year).otherwise("time"),
    )
    own_clock = pl.when(_IS_SELF_STAMPED).then("host")
    rows = rows.filter(pl.col("host").is_in(list(hosts))).with_columns(_TIME - stamped_ahead(remains.clocks, own_clock))
    pids = [f"{one.host} {one.pid}" for one in remains.processes.values()]
    is_ours = pl.format("{} {}", "host", "pid").is_in(pids) | pl.col("host").is_in(list(filter(None, late)))
    zones = pl.when(is_ours, pl.col("kind").is_in(["xid", "gpu_lost", "oom_kill"])).then(_zones(_TIME - onset))
    rows = rows.with_columns(
        time=pl.coalesce(_TIME - zones.sort_by(zones.abs(), nulls_last=True).first().over("host"), _TIME)
    )
    return messages_in(rows.filter(span.holds().fill_null(True)))


def logs_of_no_host(history: JoinedHistory, hosts: set[str], span: Span) -> list[str]:
    """The kernel logs that tell of a fault in the span, and whose host is neither in them nor in their names."""
    files = history.read("messages", span).filter(pl.col("host").is_null())["file"].drop_nulls().unique()
    return sorted(file for file in files if not _host_in(file, hosts | history.hosts.known))


def _zones(apart: pl.Expr) -> pl.Expr:
    """The difference of two time zones that explains a difference of times to within a minute, if there is one."""
    halves = (apart.dt.total_seconds() / 1800).round().cast(pl.Int64)
    fits = ((apart.dt.total_seconds() - halves * 1800).abs() <= 60) & (halves.abs() <= 28)
    return pl.when(fits).then(pl.duration(minutes=30 * halves))


def _in_the_logs_zone(dumps: pl.DataFrame, logged: pl.DataFrame) -> pl.DataFrame:
    """A dump's times are UTC, and a log's may be local. The call that timed out is in both, and gives the offset."""
    timeouts = (
        logged.filter(kind="timeout").group_by("seq", pl.col("since").dt.truncate("1m")).agg(began=pl.min("since"))
    )
    calls = (
        dumps.filter(pl.col("state") == WAITING)
        .group_by("job", "seq", pl.col("entered").dt.truncate("1m"))
        .agg(at=pl.min("entered"))
    )
    both = calls.join(timeouts, on="seq").select("job", "at", shift=_zones(pl.col("began") - pl.col("at"))).drop_nulls()
    nearest = both.sort(pl.col("shift").abs()).unique(["job", "at"], keep="first").sort("at")
    dated = dumps.drop_nulls("time").sort("time")
    dated = dated.join_asof(
        nearest,
        left_on="time",
        right_on="at",
        by="job",
        strategy="nearest",
        tolerance=SAME_DEATH,
        check_sortedness=False,
    )
    moved = dated.with_columns(pl.col("time", "entered") + pl.col("shift").fill_null(timedelta()))
    return pl.concat([moved.select(dumps.columns), dumps.filter(_TIME.is_null())])


def _host_in(file: str, hosts: set[str]) -> str | None:
    found = [host for host in hosts if host in file and re.search(rf"(?<![^\W_]){re.escape(host)}(?![^\W_])", file)]
    return max(found, key=len, default=None)
