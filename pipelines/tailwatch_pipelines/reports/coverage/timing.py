"""Gaps in time: coarse or cached sampling, silent sources, dropped collective records, and clocks that disagree."""

import math
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime, timedelta

import polars as pl

from tailwatch_pipelines.records import GPU_RATIOS, PORT_KEY, UNKNOWN_JOB
from tailwatch_pipelines.reports.coverage.devices import gaps_of
from tailwatch_pipelines.reports.results import Completeness, Gap, Sampling
from tailwatch_pipelines.reports.thresholds import ReportThresholds
from tailwatch_pipelines.signals.clocks import FEWEST_COLLECTIVES, ending_together
from tailwatch_pipelines.signals.collectives import COLLECTIVE
from tailwatch_pipelines.wording import counted, duration_text, moment

# For each signal its metrics, of which the first that a series has is looked at.
PORT_SIGNALS = {
    "traffic": ("tx_bytes", "rx_bytes"),
    "pause": ("pause_rx_us", "pause_rx_frames", "xmit_wait"),
    "ECN": ("ecn_marked",),
    "queue": ("queue_peak_bytes", "queue_bytes"),
}
GPU_SIGNALS = {"GPU activity": (*GPU_RATIOS[1:], "power_w", "util")}
# A value is cached when it changes only every so many samples, and then like clockwork.
REPEATS, FEWEST_CHANGES, REGULARITY = 2.5, 3, 1.25
# The least change that is a renewal. An idle port sends LLDP like clockwork, and a periodic job pauses and marks so.
RENEWAL = {"traffic": 1e6, "pause": math.inf, "ECN": math.inf}

# The others end with their job.
CONTINUOUS = ("ports", "gpus")
# Data that was old when it arrived was loaded on purpose, and no more of it is awaited. A restart dates arrivals
# anew, but a stream that was lost is remembered.
AWAITED = pl.col("lost") | (pl.col("last_arrival") - pl.col("last_time") < timedelta(minutes=10))

CLOCK_FIX = "Run chrony or PTP on it, and check that it sends UTC or its offset."
# The default of NCCL_INSPECTOR_DUMP_MIN_SIZE_BYTES.
INSPECTOR_LEAST_BYTES = 8192


def intervals(ports: pl.DataFrame, gpus: pl.DataFrame) -> pl.DataFrame:
    """One row a record, signal and device, with `interval`, `refresh` (null unless slower) and `collided`."""
    return pl.concat(
        [
            *_signals("ports", ports, PORT_KEY, PORT_SIGNALS),
            *_signals(
                "gpus", gpus.rename({"host": "device"}), ("device", "gpu", "uuid", "instance", "job"), GPU_SIGNALS
            ),
        ]
    )


def _signals(
    record: str, rows: pl.DataFrame, key: Sequence[str], signals: Mapping[str, Sequence[str]]
) -> Iterator[pl.DataFrame]:
    metrics = [name for names in signals.values() for name in names]
    ordered = rows.select("device", "time", *metrics, series=pl.struct(key).hash()).sort("series", "time")
    same = pl.col("series") == pl.col("series").shift()
    seconds = pl.when(same).then(pl.col("time").diff().dt.total_microseconds() / 1e6)
    for signal, names in signals.items():
        # Metrics of one port may arrive in separate rows, so only one of them makes a series.
        chosen = pl.coalesce(pl.when(pl.col(n).count().over("series") > 0).then(i) for i, n in enumerate(names))
        value = pl.coalesce(
            pl.when(pl.col("chosen") == i).then(pl.col(n).cast(pl.Float64)) for i, n in enumerate(names)
        )
        samples = (
            ordered.with_columns(chosen=chosen).select("device", "series", "time", value=value).drop_nulls("value")
        )
        samples = samples.with_columns(step=seconds, changed=same & (pl.col("value") != pl.col("value").shift()))
        renewals = (
            samples.filter(same, pl.col("value").diff().abs() > RENEWAL.get(signal, 0))
            .with_columns(gap=seconds)
            .group_by("device")
            .agg(shortest=pl.col("gap").quantile(0.1), usual=pl.col("gap").median(), changes=pl.col("gap").count())
        )
        cached = (
            (pl.col("shortest") >= REPEATS * pl.col("interval"))
            & (pl.col("changes") >= FEWEST_CHANGES)
            & (pl.col("usual") <= REGULARITY * pl.col("shortest"))
        )
        step = pl.col("step")
        yield (
            samples.group_by("device")
            .agg(interval=step.filter(step > 0).median(), collided=((step == 0) & pl.col("changed")).any())
            .join(renewals, on="device", how="left")
            .select(
                "device",
                "interval",
                "collided",
                record=pl.lit(record),
                signal=pl.lit(signal),
                refresh=pl.when(cached).then("usual"),
            )
        )


def summarised(measured: pl.DataFrame) -> list[Sampling]:
    rounded = measured.drop_nulls("interval").select(
        "record",
        "signal",
        interval_seconds=pl.col("interval").round_sig_figs(2),
        refresh_seconds=pl.col("refresh").round_sig_figs(2),
    )
    tallied = rounded.group_by(rounded.columns).len("devices").sort(rounded.columns)
    return [Sampling(**row) for row in tallied.iter_rows(named=True)]


def sampling_gaps(measured: pl.DataFrame, thresholds: ReportThresholds) -> list[Gap]:
    def worst(rows: pl.DataFrame, column: str) -> Iterator[tuple[str, str, float, float]]:
        return rows.sort(column, "signal").select("device", "signal", column, every="interval").iter_rows()

    coarse = {
        device: f"samples {signal} data every {seconds:.3g} s, so nothing briefer can be timed"
        for device, signal, seconds, _ in worst(
            measured.filter(pl.col("interval") > thresholds.coarse_seconds * REGULARITY), "interval"
        )
    }
    cached = {
        device: f"renews {signal} data only every {seconds:.3g} s though it is sampled every {every:.3g} s: "
        f"the resolution is {seconds:.3g} s, and values lag by up to as much"
        for device, signal, seconds, every in worst(measured.drop_nulls("refresh"), "refresh")
    }
    collided = dict.fromkeys(measured.filter("collided")["device"], "sends different values with the same time")
    renew = "Shorten the source's own polling: dcgm-exporter's --collect-interval, or SONiC's counterpoll intervals."
    return [
        *gaps_of("coarse_sampling", coarse, "Scrape or subscribe every 10 s or faster.", thresholds),
        *gaps_of("slow_refresh", cached, renew, thresholds),
        *gaps_of(
            "shared_timestamps", collided, 'Send finer times; in Telegraf, json_timestamp_units = "1ms".', thresholds
        ),
    ]


def source_gaps(
    sources: pl.DataFrame, measured: pl.DataFrame, now: datetime | None, thresholds: ReportThresholds
) -> list[Gap]:
    """`sources` has record, device, last_time, last_arrival and, where known, whether it is a `lost` stream.

    `now` is None for files, which have no arrival. A service misses only the sources that brought current data.
    """
    time, arrival = pl.col("last_time"), pl.col("last_arrival")

    def seconds(duration: pl.Expr) -> pl.Expr:
        return duration.dt.total_microseconds() / 1e6

    own_pace = measured.group_by("record", "device").agg(pl.col("interval").min())
    patience = (thresholds.silent_intervals * pl.col("interval")).fill_null(0).clip(thresholds.silent_seconds)
    lost = pl.col("lost").any() if "lost" in sources.columns else pl.lit(False).alias("lost")
    rows = (
        sources.group_by("record", "device")
        .agg(time.max(), arrival.max(), lost)
        .join(own_pace, on=["record", "device"], how="left")
        .with_columns(
            ahead=seconds(time - arrival),
            behind=seconds(time.quantile(0.5, "higher").over("record") - time),
            quiet=seconds(pl.lit(now, sources.schema["last_arrival"]) - arrival),
            continuous=pl.col("record").is_in(CONTINUOUS),
        )
        # In a backlog or a file, old times say nothing about a clock.
        .with_columns(
            live=pl.col("quiet").is_not_null() & (pl.col("ahead").quantile(0.5, "higher").over("record") > -patience)
        )
    )
    quiet, behind = (pl.col("quiet") > patience).fill_null(False), pl.col("behind") > patience
    missed = behind if now is None else quiet & AWAITED
    mute = rows.filter("continuous", missed).group_by("device").agg(pl.col("record").sort(), time.max())
    silent = {device: f"has sent no {' or '.join(own)} data since {moment(last)}" for device, own, last in mute.rows()}
    stale = {
        device: f"still sends, but its times are {duration_text(lag)} behind the others'"
        for device, lag in rows.filter("continuous", "live", behind, ~quiet).select("device", "behind").iter_rows()
    }
    early = rows.filter(pl.col("quiet").is_not_null(), pl.col("ahead") > thresholds.clock_offset_seconds)
    ahead = {
        device: f"has a clock at least {duration_text(lead)} ahead of Tailwatch's"
        for device, lead in early.select("device", "ahead").iter_rows()
    }
    restamp = f"If it stamps values with their last change, set gnmic's override-timestamps. Otherwise: {CLOCK_FIX}"
    return [
        *gaps_of(
            "silent_source", silent, "Check the device, its exporter and the collector's path to Tailwatch.", thresholds
        ),
        *gaps_of("stale_timestamps", stale, restamp, thresholds),
        *gaps_of("clock_offset", ahead, CLOCK_FIX, thresholds),
    ]


def completeness(collectives: pl.DataFrame, *, sampling_loses: bool = False) -> list[Completeness]:
    """Some sources number a communicator's collectives, others each operation's; the reading that loses less holds."""
    rank, seq = ["job", "comm", "host", "rank"], pl.col("seq")
    numbered = (
        collectives.filter(seq.is_not_null(), pl.col("op") != "SendRecv").unique([*rank, "op", "seq"]).sort("seq")
    )
    # Sampling at a fixed stride keeps the distribution of durations, but not their sum.
    stride = 1 if sampling_loses else seq.diff().min().clip(1)
    expected = ((seq.max() - seq.min()) / stride).fill_null(0).cast(pl.Int64) + 1
    by_op = numbered.group_by(*rank, "op").agg(by_op=expected).group_by(rank).agg(pl.col("by_op").sum())
    ranks = numbered.group_by(rank).agg(records=pl.len(), by_comm=pl.when(seq.n_unique() == pl.len()).then(expected))
    jobs = (
        ranks.join(by_op, on=rank, nulls_equal=True)
        .group_by("job")
        .agg(pl.col("records").sum(), expected=pl.min_horizontal("by_op", "by_comm").sum())
        .with_columns(share=pl.col("records") / pl.col("expected"))
    )
    return [Completeness(**row) for row in jobs.sort("job").iter_rows(named=True)]


def _lacks_small_collectives(calls: pl.DataFrame, thresholds: ReportThresholds) -> bool:
    """Dropped records differ from rank to rank. These are missing from all, and no record is small."""
    if calls["rank"].n_unique() < 2 or (calls["bytes"] < INSPECTOR_LEAST_BYTES).any():
        return False
    seen = calls.drop_nulls("seq").filter(pl.col("op") != "SendRecv").group_by("comm", "op", "seq").len()
    share = seen.select((pl.col("len") / pl.col("len").max().over("comm")).mean()).item()
    return bool(1 - share <= thresholds.lost_records_share)


def record_gaps(collectives: pl.DataFrame, jobs: list[Completeness], thresholds: ReportThresholds) -> Iterator[Gap]:
    for job in jobs:
        if 1 - job.share <= thresholds.lost_records_share:
            continue
        if _lacks_small_collectives(collectives.filter(job=job.job), thresholds):
            yield Gap(
                kind="dropped_records",
                message=f"job {job.job} has {job.share:.0%} of its collective records, and every rank lacks the same; "
                "NCCL Inspector leaves out those under 8 KiB, where the wait for a late rank often falls",
                fix="Set NCCL_INSPECTOR_DUMP_MIN_SIZE_BYTES=0.",
            )
        else:
            yield Gap(
                kind="dropped_records",
                message=f"job {job.job} has {job.records:,} of {job.expected:,} collective records ({job.share:.0%}), "
                "so its p99 may be too low; a missing record is not a hang",
                fix="Have NCCL Inspector dump more often (NCCL_INSPECTOR_DUMP_THREAD_INTERVAL_MICROSECONDS).",
            )
    communicators = collectives.drop_nulls("rank").group_by("job", "comm", "nranks").agg(seen=pl.col("rank").n_unique())
    short = communicators.filter(pl.col("seen") < pl.col("nranks")).sort("nranks", "seen").group_by("job").last()
    for name, _, nranks, seen in short.sort("job").iter_rows():
        message = (
            f"job {name} has records from {seen:,} of a communicator's {nranks:,} ranks, so a late rank may go unnamed"
        )
        yield Gap(kind="missing_ranks", message=message, fix="Ship the logs or traces of every rank.")
    for (name,) in collectives.filter("time_guessed").select("job").unique().sort("job").iter_rows():
        message = f"job {name}'s records say when they were written, not when the collective ran"
        yield Gap(kind="untimed_records", message=message, fix="Set NCCL_INSPECTOR_DUMP_VERBOSE=1.")
    for (name,) in collectives.filter(pl.col("host").is_null()).select("job").unique().sort("job").iter_rows():
        message = f"job {name}'s records name no host, so they cannot be tied to ports"
        yield Gap(kind="unplaced_job", message=message, fix="Load each host's files with --device HOST.")
    if jobless := collectives.filter(job=UNKNOWN_JOB).height:
        message = f"{counted(jobless, 'collective record')} name no job, and no placement covers them"
        yield Gap(kind="unplaced_job", message=message, fix="Load placements (sacct), or give --job or ?job=.")


def clock_offsets(collectives: pl.DataFrame, thresholds: ReportThresholds) -> dict[str, float]:
    """Each host's clock against the others', in seconds, from when its ranks saw the same collectives end."""
    end = pl.col("end")
    ends = (
        ending_together(collectives)
        .group_by(*COLLECTIVE, "host")
        .agg(end.max(), transfer=pl.col("duration_us").min())
        .filter(pl.len().over(COLLECTIVE) > 1)
        .select(
            "host",
            offset=(end - end.quantile(0.5, "lower").over(COLLECTIVE)) / 1e6,
            transfer=pl.col("transfer").min().over(COLLECTIVE) / 1e6,
        )
    )
    offset = pl.col("offset")
    hosts = ends.group_by("host").agg(
        offset.median(),
        pl.col("transfer").median(),
        samples=pl.len(),
        scatter=(offset - offset.median()).abs().median(),
    )
    # Ranks leave a ring up to a transfer apart, and an offset that wanders is no clock's.
    sure = offset.abs() > pl.max_horizontal(thresholds.clock_offset_seconds, "transfer", 4 * pl.col("scatter"))
    return dict(hosts.filter(sure, pl.col("samples") >= FEWEST_COLLECTIVES).select("host", "offset").iter_rows())


def clock_gaps(offsets: dict[str, float], thresholds: ReportThresholds) -> list[Gap]:
    problems = {
        host: f"has a clock {abs(seconds):.3g} s {'ahead of' if seconds > 0 else 'behind'} the other hosts of its job"
        for host, seconds in offsets.items()
    }
    return gaps_of("clock_offset", problems, CLOCK_FIX, thresholds)
