"""The page's lists on a store of 10,000 made-up incidents, with their alerts, 100,000 events and 1,000 jobs.

Each incident holds three series of 120 points. A new process opens the store and asks each route five times. The first
question of a kind reads every item of it. `lists=INCIDENTS,JOBS` takes other counts.
"""

import os
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from datetime import timedelta
from multiprocessing import get_context

import polars as pl

from benchmarks.measure import memory_mib, require, row, table
from tailwatch.alerts.incidents import incident_alerts
from tailwatch_pipelines.incidents.results import Event, Evidence, Series
from tests.support.service import SetClock, client_of, open_service, store_records
from tests.web.fleet import incident

RUNS, LIMIT_SECONDS, HOSTS, EVENTS_EACH = 5, 1, 256, 10
ROUTES = (
    "incidents?sort=urgent",
    "incidents?sort=oldest",
    "incidents?sort=cost&device=leaf3",
    "incidents?job=job7",
    "alerts?sort=urgent",
    "alerts?job=job7",
    "events?sort=urgent",
    "events?job=job7",
    "jobs?sort=cost",
    "jobs?device=node9&state=slow",
)


def run(folder, counts="10000,1000"):
    with open_service(folder, SetClock()) as service:
        fill(service, *map(int, counts.split(",")))
    table("route", "first, s", "median, s", "median CPU, s", "peak MiB")
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        slowest = pool.submit(_ask, folder).result()
    require(slowest < LIMIT_SECONDS, f"a list took {slowest:.1f} s")


def fill(service, incidents, jobs):
    starts = [service.clock() - timedelta(minutes=30 * (jobs - job) + 600) for job in range(jobs)]
    stays = [
        (f"job{job}", f"node{(8 * job + n) % HOSTS}", start, start + timedelta(hours=10))
        for job, start in enumerate(starts)
        for n in range(8)
    ]
    store_records(service, {"placements": pl.DataFrame(stays, ["job", "host", "start", "end"], orient="row")})
    for first in range(0, incidents, 500):
        batch = [_incident(n, n % jobs, starts[n % jobs]) for n in range(first, min(first + 500, incidents))]
        service.store.results.put("incidents", batch)
        service.store.results.put("alerts", incident_alerts(batch, [], ()))
        service.store.results.put("events", [_event(one, n) for one in batch for n in range(EVENTS_EACH)])


def _event(incident, number):
    place = {"device": f"node{(8 * int(incident.jobs[0].removeprefix('job')) + number) % HOSTS}", "port": "mlx5_0"}
    times = {"start": incident.start, "end": incident.end}
    return Event(id=f"{incident.id}-{number}", kind="drops", summary="made up", **place, **times)


def _incident(number, job, began):
    start = began + timedelta(seconds=3 * number)
    times = [start + timedelta(seconds=n) for n in range(120)]
    series = Series(name="pause", kind="network", unit="share", times=times, values=[n / 7 for n in range(120)])
    one = incident(f"i{number}", f"job{job}", start, times[-1], number * 37 % 9973, device=f"leaf{number % 32}")
    return one.model_copy(update={"evidence": [Evidence(summary="made up", series=[series] * 3)]})


def _ask(folder):
    medians = []
    with open_service(folder, SetClock()) as service, client_of(service) as client:
        for route in (*(f"{route}&limit=25&count=true" for route in ROUTES), "search?q=job7", "idle", "series/outlook"):
            walls, cpus = [], []
            for _ in range(RUNS):
                wall, cpu = time.perf_counter(), time.process_time()
                answer = client.get(f"/api/v1/{route}").json()
                require(answer.get("items") or answer.get("rows"), f"{route} is empty")
                walls.append(time.perf_counter() - wall)
                cpus.append(time.process_time() - cpu)
            medians.append(statistics.median(walls))
            figures = (f"{value:.2f}" for value in (walls[0], medians[-1], statistics.median(cpus)))
            row(f"`{route.partition('&limit')[0]}`", *figures, f"{memory_mib(os.getpid()):,.0f}")
    return max(medians)
