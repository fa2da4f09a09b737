"""GPU idle time from each source that can show it, and how closely it followed a network signal.

A GPU that waits in a collective reads 100% utilisation, so `util` is never used for this.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl

from tailwatch_pipelines.fabric.cabling import Port
from tailwatch_pipelines.history import Span
from tailwatch_pipelines.incidents.cases import Trail
from tailwatch_pipelines.incidents.contrast import rate_of
from tailwatch_pipelines.incidents.pace import BUCKET_SECONDS, bucket_of
from tailwatch_pipelines.incidents.queues import whole_ports
from tailwatch_pipelines.incidents.results import Correlation, Evidence, Series

ACTIVITY = {"sm_active": "SM activity", "tensor_active": "tensor activity"}
LONGEST_LAG_SECONDS = 60
LEAST_POINTS = 5
# A lag must improve the coefficient by this much to be believed, since a step correlates well at any small lag.
LAG_PENALTY = 0.01
# Two sources disagree when one shows less than this share of the other's idle time.
AGREEMENT = 0.25
# After the onset, this many of a job's GPUs stand for all of them.
GPUS_TO_FOLLOW = 256


@dataclass(frozen=True)
class Idleness:
    """The share of the time in which a job's GPUs did no useful work, by `time`."""

    name: str
    values: pl.DataFrame
    resolution_seconds: float
    # The fields of its `Trail`.
    recipe: Mapping[str, Any]

    def series(self, job: str) -> Series:
        return series_of(self.values, f"{job}: {self.name}", "gpu", "share")

    def trails(self, job: str) -> list[Trail]:
        return trails_of(self.series(job), **self.recipe)

    def mean(self, span: Span) -> float | None:
        value = self.values.filter(span.holds())["value"].mean()
        return value if isinstance(value, float) else None


def series_of(values: pl.DataFrame, name: str, kind: str, unit: str) -> Series:
    rounded = values.sort("time").select("time", pl.col("value").round_sig_figs(4).fill_nan(None))
    return Series.model_validate(
        {
            "name": name,
            "kind": kind,
            "unit": unit,
            "times": rounded["time"].to_list(),
            "values": rounded["value"].to_list(),
        }
    )


def trails_of(series: Series, **recipe: Any) -> list[Trail]:
    return [Trail(series=series.name, since=time, **recipe) for time in series.times[-1:]]


def waiting_share(rows: pl.DataFrame, ranks: int, spacing_seconds: float) -> Idleness:
    seconds = BUCKET_SECONDS * max(round(spacing_seconds / BUCKET_SECONDS), 1)
    share = pl.col("duration_us").sum() / 1e6 / seconds / max(ranks, 1)
    values = rows.group_by(bucket_of(seconds)).agg(value=share).sort("time")
    return Idleness(
        "time in collectives", values, seconds, {"source": "waiting", "bucket_seconds": seconds, "scale": max(ranks, 1)}
    )


def breakdown_share(steps: pl.DataFrame, spacing_seconds: float) -> Idleness | None:
    timed = steps.drop_nulls("compute_us").filter(pl.col("duration_us") > 0)
    share = 1 - pl.col("compute_us").sum() / pl.col("duration_us").sum()
    values = timed.group_by(bucket_of()).agg(value=share).sort("time")
    return (
        Idleness("time in a step without compute", values, spacing_seconds, {"source": "steps"})
        if timed.height
        else None
    )


def inactivity(gpus: pl.DataFrame, before: Span) -> Idleness | None:
    """From SM or tensor activity, against its level before. An exporter repeats its last reading between its own
    samples; repeats are dropped, so the resolution is the exporter's and not the scraper's."""
    for column, label in ACTIVITY.items():
        rows = gpus.drop_nulls(column)
        usual = rows.filter(before.holds())[column].mean()
        # A metric that reads zero while the job computes is broken, not idle.
        if not isinstance(usual, float) or usual < 0.01:
            continue
        fresh = rows.filter((pl.col(column).diff().over("host", "gpu") != 0).fill_null(True))
        gaps = fresh.select(pl.col("time").diff().over("host", "gpu").dt.total_milliseconds().median()).item()
        repeats = fresh.height < rows.height / 2 and gaps is not None and gaps <= LONGEST_LAG_SECONDS * 1e3
        period = rows.select(pl.col("time").diff().over("host", "gpu").dt.total_milliseconds().median()).item()
        seconds = max(round((gaps if repeats else period or 0) / 1e3), BUCKET_SECONDS)
        values = (fresh if repeats else rows).group_by(bucket_of()).agg(value=1 - pl.col(column).mean() / usual)
        named = rows.select("host", "gpu").unique().sort("host", "gpu")
        workers = named.sample(min(named.height, GPUS_TO_FOLLOW), seed=0).rows()
        recipe = {"source": "activity", "column": column, "scale": round(usual, 6), "workers": workers}
        return Idleness(f"{label} lost", values.sort("time"), seconds, recipe)
    return None


def idle_evidence(job: str, sources: list[Idleness], before: Span, during: Span) -> list[Evidence]:
    """One sentence that puts the sources side by side, and says so if they disagree."""
    measured = [
        (one, was, now)
        for one in sources
        if (was := one.mean(before)) is not None
        if (now := one.mean(during)) is not None
    ]
    if not measured:
        return []
    parts = [
        f"{one.name} went from {max(was, 0):.0%} to {now:.0%} (resolution {one.resolution_seconds:.0f} s)"
        for one, was, now in measured
    ]
    gains = [now - was for _, was, now in measured]
    summary = f"GPU idle time of {job}: " + "; ".join(parts)
    if max(gains) > 0.05 and min(gains) < AGREEMENT * max(gains):
        summary += ". These disagree: ranks may wait outside collectives, or compute during them"
    return [Evidence(summary=summary, series=[one.series(job) for one in sources])]


def signal_of(samples: pl.DataFrame | pl.LazyFrame, port: Port, name: str) -> pl.DataFrame:
    """One port's counter or gauge over time. `samples` are as `port_samples` gives them."""
    rows = samples.lazy().filter(device=port[0], port=port[1]).collect()
    if name not in rows.columns:
        return rows.clear().select("time", value=pl.lit(0.0))
    counted = f"{name}_seconds" in rows.columns
    value = rate_of(name) if counted else pl.col(name).min().cast(pl.Float64)
    queues = rows.drop_nulls(name).group_by(bucket_of(), "queue").agg(value)
    whole = whole_ports(queues, ["time"], *(([name], []) if counted else ([], [name])))
    return whole.select("time", value=name).sort("time")


def correlate(signal: pl.DataFrame, idle: Idleness, name: str, *, inverted: bool = False) -> Correlation | None:
    """Pearson's coefficient at the lag that fits best. A positive lag means that the GPUs followed the network."""
    signal = signal.drop_nulls()
    if min(signal.height, idle.values.height) < LEAST_POINTS:
        return None
    times, values = signal["time"].dt.epoch("s").to_numpy(), signal["value"].to_numpy() * (-1 if inverted else 1)
    idle_times, idle_values = idle.values["time"].dt.epoch("s").to_numpy(), idle.values["value"].to_numpy()
    best: tuple[float, float, int] | None = None
    for lag in range(-LONGEST_LAG_SECONDS // 4, LONGEST_LAG_SECONDS + 1, BUCKET_SECONDS):
        shared = (idle_times - lag >= times[0]) & (idle_times - lag <= times[-1])
        network, gpus = np.interp(idle_times[shared] - lag, times, values), idle_values[shared]
        if len(gpus) >= LEAST_POINTS and np.ptp(network) > 0 and np.ptp(gpus) > 0:
            coefficient = float(np.corrcoef(network, gpus)[0, 1])
            fit = (round(coefficient - LAG_PENALTY * abs(lag) / LONGEST_LAG_SECONDS, 6), coefficient, lag)
            best = max(best or fit, fit)
    if best is None:
        return None
    resolution = max(idle.resolution_seconds, float(np.median(np.diff(times))))
    return Correlation(coefficient=round(best[1], 2), lag_seconds=best[2], signal=name, resolution_seconds=resolution)
