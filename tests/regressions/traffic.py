"""Small simulated records, with times in minutes from START."""

from datetime import UTC, datetime, timedelta

import numpy as np
import polars as pl

from tailwatch_pipelines.incidents.results import Culprit, Incident
from tailwatch_pipelines.records import RECORDS, TIME, concat_records
from tailwatch_pipelines.regressions.results import Regression
from tests.support.service import store_records

START = datetime(2026, 11, 1, 12, tzinfo=UTC)
MIB = 2**20
SIZES = [2**power for power in range(10, 28)]


def at(minutes):
    return START + timedelta(minutes=minutes)


def step(minute, ratio, until=np.inf):
    """A slowdown by `ratio` from `minute` on."""
    return lambda minutes, rng: np.where((minutes >= minute) & (minutes < until), ratio, 1.0)


def stalls(minute, share=0.05, ratio=3.0):
    return lambda minutes, rng: np.where((minutes >= minute) & (rng.random(len(minutes)) < share), ratio, 1.0)


def durations(start, end, effects, every, seed, noise):
    rng = np.random.default_rng(seed)
    minutes = np.arange(start * 60, end * 60, every) / 60
    values = 1000 * rng.lognormal(0, noise, len(minutes))
    for effect in effects:
        values *= effect(minutes, rng)
    times = pl.Series(((START.timestamp() + minutes * 60) * 1e6).round().astype(int)).cast(TIME)
    return pl.DataFrame({"time": times, "duration_us": values, "seq": (minutes * 60 / every).round().astype(int)})


def job(name, hosts, start, end, *effects, every=1.0, seed=0, noise=0.03, **columns):
    """One collective every `every` seconds, reported by one rank on each host."""
    ranks = pl.DataFrame({"host": hosts.split()}).with_row_index("rank")
    fixed = {"job": name, "op": "AllReduce", "bytes": 64 * MIB, "nranks": ranks.height, "comm": "0"} | columns
    rows = durations(start, end, effects, every, [seed, *name.encode()], noise).join(ranks, how="cross")
    return records(collectives=rows.with_columns(**{key: pl.lit(value) for key, value in fixed.items()}))


def timings(name, kind, host, start, end, *effects, every=1.0, seed=0):
    rows = durations(start, end, effects, every, [seed, *host.encode()], 0.03)
    return records(timings=rows.with_columns(job=pl.lit(name), name=pl.lit(kind), host=pl.lit(host)))


def run(name, slower=None, minute=0, seed=0, in_place=None, sizes=SIZES, hosts="h1 h2", **versions):
    """A benchmark run. `slower` maps sizes to ratios, and `in_place` does so for that variant if it differs."""
    rng = np.random.default_rng([seed, *name.encode()])
    common = {"time": at(minute), "job": "bench", "op": "AllReduce", "nranks": 16, "run": name}
    rows = [
        common | {"bytes": size, "variant": variant, "duration_us": (20 + size / 1e4) * ratios.get(size, 1) * noise}
        for variant, ratios in ((None, slower or {}), ("in-place", (slower or {}) if in_place is None else in_place))
        for size, noise in zip(sizes, rng.lognormal(0, 0.01, len(sizes)), strict=True)
    ]
    return records(
        collectives=rows,
        placements=[{"job": "bench", "host": host, "start": at(minute), "run": name} for host in hosts.split()],
        settings=[
            {"time": at(minute), "device": host, "key": key, "value": value, "run": name}
            for host in hosts.split()
            for key, value in versions.items()
        ],
    )


def change(minute, scope="*", kind="firmware", was="1", to="2"):
    return records(changes=[{"time": at(minute), "kind": kind, "scope": scope, "from": was, "to": to}])


def setting(minute, devices, key, value):
    return records(settings=[{"time": at(minute), "device": d, "key": key, "value": value} for d in devices.split()])


def links(**attached):
    """Each device with those that it is cabled to. Names that start with `h` are hosts."""
    return records(
        links=[
            {
                "a_device": a,
                "a_port": f"to-{b}",
                "b_device": b,
                "b_port": f"mlx5_{number}" if b.startswith("h") else f"to-{a}",
            }
            for number, (a, others) in enumerate(attached.items())
            for b in others.split()
        ]
    )


def incident(start, end, jobs, cause="link_errors"):
    return Incident(
        id="inc-1", start=at(start), end=end and at(end), jobs=jobs.split(), cause=cause, confidence=0.9,
        slowdown=2.0, lost_gpu_seconds=1.0, culprits=[Culprit(device="leaf1", port="swp1")],
    )  # fmt: skip


def records(**frames):
    return {
        name: RECORDS[name].conform(pl.DataFrame(rows, infer_schema_length=None) if isinstance(rows, list) else rows)
        for name, rows in frames.items()
    }


def together(*parts):
    return concat_records(parts)


def analysed(service, *parts):
    """Store the records and give every verdict, oldest first."""
    store_records(service, together(*parts))
    service.monitor.catch_up(["derive", "regressions"])
    return service.store.results.overlapping("regressions", Regression)
