"""How often values are sampled, and how often they are really renewed."""

import math
from collections.abc import Iterator, Mapping, Sequence

import polars as pl

from tailwatch_pipelines.records import GPU_RATIOS, PORT_KEY
from tailwatch_pipelines.reports.coverage.grouping import gaps_of
from tailwatch_pipelines.reports.results import Gap, Sampling
from tailwatch_pipelines.reports.thresholds import ReportThresholds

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
    counted = rounded.group_by(rounded.columns).len("devices").sort(rounded.columns)
    return [Sampling(**row) for row in counted.iter_rows(named=True)]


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
