"""SIGKILL at random moments under Kafka and HTTP load, while the service analyses, seals and expires."""

import json
import math
import os
import random
import sys
import threading
import time
from contextlib import contextmanager, suppress
from datetime import UTC, datetime, timedelta

import httpx
import polars as pl

from benchmarks import wire
from benchmarks.measure import require, row, table
from tailwatch.demo.simulator import Fabric, Fault, Sampling, Scenario, Simulator, steady_jobs
from tailwatch.store.sealing import seal_everything
from tailwatch_pipelines.incidents.results import Incident
from tailwatch_pipelines.records import concat_records
from tests.support.kafka import Broker
from tests.support.programs import free_port, running, wait_for
from tests.support.rows import ordered, ports
from tests.support.service import SetClock, client_of, open_service, store_records

DATA_START, FIRST_BOOT = datetime(2026, 1, 1, tzinfo=UTC), datetime(2026, 6, 1, tzinfo=UTC)
# Each life of the process starts this much later on its own clock, and gets this many slices of the data.
LIFE, SLICES_A_LIFE = timedelta(hours=12), 4
LONGEST_LIFE_SECONDS = 3.0
RAW_DAYS = 300
FILLER_ROWS = 50


def run(folder, kills="200"):
    broker = Broker(folder)
    try:
        broker.start()
        figures = crash_and_compare(folder, broker, int(kills))
    finally:
        broker.stop()
    table(*figures)
    row(*figures.values())


def crash_and_compare(folder, broker, kills):
    """Exits with a message unless the store ends up just as one that never crashed."""
    slices, topic, chance = _slices(kills), broker.create_topic(partitions=2), random.Random(kills)
    _store_what_will_expire(folder / "data", kills)
    feed, mid_request = _Feed(slices, broker, topic), 0
    for life in range(kills):
        with _alive(folder, broker, topic, life) as (process, client):
            seconds = chance.uniform(0.05, LONGEST_LIFE_SECONDS)
            killer = threading.Timer(seconds, process.kill)
            killer.start()
            try:
                feed.send(client, until=(life + 1) * SLICES_A_LIFE, pause=seconds / SLICES_A_LIFE)
            except httpx.TransportError:
                mid_request += 1
            killer.join()
    records = concat_records(slices)
    with _alive(folder, broker, topic, kills) as (_, client):
        feed.send(client, until=len(slices), pause=0)
        wait_for(lambda: _has_analysed(client, records["ports"].height), 240)
    return {"kills": kills, "with input waiting": mid_request, **_compare(folder, records, kills)}


class _Feed:
    """Ports go through Kafka and the rest over HTTP. Only what was not acknowledged is sent again."""

    def __init__(self, slices, broker, topic):
        self._slices, self._broker, self._topic = slices, broker, topic
        self._produced = self._acknowledged = 0

    def send(self, client, until, pause):
        while self._acknowledged < min(until, len(self._slices)):
            records, started = self._slices[self._acknowledged], time.monotonic()
            if self._produced == self._acknowledged:
                self._broker.produce(self._topic, [wire.line_protocol(p) for p in records["ports"].iter_slices(200)])
                self._produced += 1
            others = (rows.with_columns(record=pl.lit(name)) for name, rows in records.items() if name != "ports")
            body = "".join(rows.write_ndjson() for rows in others)
            time.sleep(max(pause * 0.9 - (time.monotonic() - started), 0))
            client.post("/api/v1/ingest", content=body).raise_for_status()
            self._acknowledged += 1


def _slices(kills):
    fabric, seconds = Fabric.of_size(16), max(2 * 3600, 180 * kills)
    causes = ("pfc_storm", "straggler", "link_degraded")
    faults = [
        Fault(causes[n % 3], start, start + 300, host=n % 4) for n, start in enumerate(range(1500, seconds - 900, 3000))
    ]
    sampling = Sampling(gpus_seconds=None, timings=False)
    simulator = Simulator(Scenario(fabric, steady_jobs(fabric), faults, sampling=sampling, start=DATA_START))
    count = kills * SLICES_A_LIFE + 1
    return [simulator.advance(math.ceil(seconds / count)) for _ in range(count)]


def _store_what_will_expire(data, kills):
    """One sealed file for each life to expire."""
    clock = SetClock()
    with open_service(data, clock) as service:
        for life in range(kills):
            clock.now = FIRST_BOOT - timedelta(days=RAW_DAYS) + life * LIFE + timedelta(minutes=40)
            filler = ports(range(FILLER_ROWS), device="expiring", port=f"p{life}")
            store_records(service, {"ports": filler.with_columns(pl.col("time") - timedelta(days=400))})
            seal_everything(service.store)


@contextmanager
def _alive(folder, broker, topic, life):
    port = free_port()
    settings = {
        "DATA": folder / "data", "PORT": port, "TICK_SECONDS": 0.1, "HOUSEKEEPING_SECONDS": 0.1,
        "STORE__RAW_DAYS": RAW_DAYS, "KAFKA__SERVERS": broker.servers, "KAFKA__TOPICS": json.dumps([topic]),
        "KAFKA__BATCH_SECONDS": 0.05,
    }  # fmt: skip
    env = os.environ | {f"TAILWATCH_{name}": str(value) for name, value in settings.items()}
    command = [sys.executable, "-m", "benchmarks.hurried", (FIRST_BOOT + life * LIFE).isoformat()]
    with (
        running(command, folder / "serve.log", port, env=env) as process,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=120) as client,
    ):
        client.get("/healthz").raise_for_status()
        yield process, client


def _has_analysed(client, port_rows):
    with suppress(httpx.TransportError):
        status = client.get("/api/v1/status").json()
        filler = client.get("/api/v1/records/ports", params={"device": "expiring", "limit": 1}).json()["items"]
        return not filler and status["rows"]["ports"] >= port_rows and not status["lag"]["unanalysed_commits"]


def _compare(folder, records, kills):
    clock = SetClock(FIRST_BOOT + (kills + 1) * LIFE)
    with open_service(folder / "data", clock) as crashed, open_service(folder / "calm", clock) as calm:
        store_records(calm, records)
        for name, rows in records.items():
            require(ordered(crashed.store.read(name)).equals(ordered(rows)), f"{name} differs from what was sent")
        (incidents, alerts), (calm_incidents, calm_alerts) = _results(crashed), _results(calm)
        require(incidents and incidents == calm_incidents, f"the incidents differ: {incidents} {calm_incidents}")
        require(alerts and alerts == calm_alerts, f"the alerts differ: {alerts} {calm_alerts}")
    return {
        "rows, each there once": sum(rows.height for rows in records.values()),
        "files sealed": len(list((folder / "data/sealed").glob("*/2026*.parquet"))),
        "incidents, all equal": len(incidents),
        "alerts, all equal": len(alerts),
    }


def _results(service):
    service.monitor.catch_up()
    incidents = service.store.results.overlapping("incidents", Incident)
    with client_of(service) as client:
        alerts = client.get("/api/v1/alerts", params={"limit": 10_000}).json()["items"]
    starts = {incident.id: incident.start for incident in incidents}
    return (
        [(i.start, i.end, i.cause, i.jobs, i.culprits[:1], round(i.lost_gpu_seconds)) for i in incidents],
        sorted((str(starts.get(alert["incident_id"])), alert["state"]) for alert in alerts if alert.get("incident_id")),
    )
