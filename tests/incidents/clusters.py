"""Simulated and made-up telemetry, analysed by the real monitor on a real store."""

from datetime import UTC, datetime, timedelta

import numpy as np
import polars as pl

from tailwatch.config import Settings
from tailwatch.demo.simulator import Fabric, Scenario, Simulator, steady_jobs
from tailwatch.offline import scratch_service
from tailwatch_pipelines.incidents.results import Event, Incident
from tests.support.service import store_records

START = datetime(2026, 1, 1, tzinfo=UTC)
SMALL = Fabric(hosts=8, gpus_per_host=2)


def at(seconds):
    return START + timedelta(seconds=float(seconds))


def seconds_of(time):
    return time and (time - START).total_seconds()


def simulate(*faults, fabric=SMALL, jobs=None, seconds=300, without=(), **scenario):
    simulator = Simulator(Scenario(fabric, jobs or steady_jobs(fabric), faults=faults, **scenario))
    return simulator, {name: rows for name, rows in simulator.advance(seconds).items() if name not in without}


def feed(service, records):
    store_records(service, {name: rows for name, rows in records.items() if rows.height})
    service.monitor.catch_up(only=["derive", "incidents"])
    return service.store.results.overlapping("incidents", Incident)


def events_in(service):
    return service.store.results.overlapping("events", Event)


def incidents_of(records):
    with scratch_service(Settings()) as service:
        return feed(service, records)


def events_of(records):
    with scratch_service(Settings()) as service:
        feed(service, records)
        return events_in(service)


def origin(incident):
    return incident.culprits[0].device, incident.culprits[0].port


def ring(hosts, seconds, *, comm="0", job="train", transfer=lambda time: 0.2, late=lambda time, rank: 0.0, gpu=0):
    """One all-reduce after each second of compute. `late` delays a rank's entry."""
    random, rows, time = np.random.default_rng(list(comm.encode())), [], 0.0
    while time < seconds:
        entries = [time + 1 + late(time, rank) + random.exponential(0.002) for rank in range(len(hosts))]
        time, seq = max(entries) + transfer(time) * random.lognormal(0, 0.01), len(rows) // len(hosts)
        rows += [(at(one), seq, rank, hosts[rank], (time - one) * 1e6) for rank, one in enumerate(entries)]
    return pl.DataFrame(rows, ["time", "seq", "rank", "host", "duration_us"], orient="row").with_columns(
        job=pl.lit(job), comm=pl.lit(comm), op=pl.lit("AllReduce"), bytes=2**30, nranks=len(hosts), gpu=gpu
    )


def port(device, name, seconds, *, every=10, queue=None, gauges=None, **rates):
    """Each rate is a number a second, or a function of time that gives one. Each gauge is a function of time."""
    times = np.arange(0, seconds + 1, every)
    steps = {key: [(rate(t - every) if callable(rate) else rate) * every for t in times] for key, rate in rates.items()}
    return pl.DataFrame(
        {
            "time": [at(time) for time in times],
            **{key: np.cumsum(values).astype(np.uint64) for key, values in steps.items()},
            **{key: [float(gauge(time)) for time in times] for key, gauge in (gauges or {}).items()},
        }
    ).with_columns(device=pl.lit(device), port=pl.lit(name), queue=pl.lit(queue, pl.String))


def gpu(host, index, seconds, *, every=10, **metrics):
    times = range(0, seconds + 1, every)
    values = {key: [metric(time) for time in times] for key, metric in metrics.items()}
    return pl.DataFrame({"time": [at(time) for time in times], **values}).with_columns(host=pl.lit(host), gpu=index)


def links(*rows):
    return pl.DataFrame(rows, ["a_device", "a_port", "b_device", "b_port"], orient="row")


def stack(*frames):
    return pl.concat(frames, how="diagonal_relaxed")


def during(start, end, value, otherwise=0):
    return lambda time: value if start <= time < end else otherwise
