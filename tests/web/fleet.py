"""What the `fleet` service holds. The dead job and the experiment are analysed; the other results are made up."""

from datetime import timedelta

import polars as pl

from tailwatch_pipelines.incidents.results import Culprit, Incident, Interval
from tests.incidents import dead_jobs as dead
from tests.support.service import client_of, store_records
from tests.web.browsing import MARKUP

PRICE = {"gpu_hour_price": 40, "currency": "EUR"}
DEAD_JOB, SICK_HOST = f"ml/dead{MARKUP}", f"sick{MARKUP}"
ARMS = (f"low{MARKUP}", "high")
JOBS, ENDED = 30, 60


def before(minutes):
    return dead.STOP - timedelta(minutes=minutes)


def job_name(number):
    return f"job{number}{MARKUP}"


def incident(id, job, start, end, lost, cause="link_errors", device="leaf1", port="swp1"):
    return Incident(
        id=id,
        start=start,
        end=end,
        last_seen=end or dead.STOP,
        jobs=[job],
        slowdown=1.5,
        lost_gpu_seconds=lost,
        lost_gpu_seconds_by_job={job: lost},
        intervals=[Interval(job=job, start=start, end=end or dead.STOP, lost_gpu_seconds=lost)],
        cause=cause,
        confidence=0.9,
        culprits=[Culprit(device=device, port=port)],
    )


def fill(service):
    hosts = [f"node{number:02}" for number in range(1, JOBS + 1)]
    stays = [(job_name(n), host, before(3000 - n), before(200), 128) for n, host in enumerate(hosts)]
    stays += [(DEAD_JOB, f"n{n}", before(2.2), before(-10.3), 2) for n in range(4)]
    cables = [(f"leaf{1 + n % 12}", f"swp{1 + n // 12}", host, "mlx5_0") for n, host in enumerate(hosts)]
    gpu = {"host": SICK_HOST, "gpu": 3, "time": [before(301), before(300)], "xid": [0, 79]}
    records = {
        "placements": pl.DataFrame(stays, ["job", "host", "start", "end", "gpus"], orient="row"),
        "links": pl.DataFrame(cables, ["a_device", "a_port", "b_device", "b_port"], orient="row"),
        "gpus": pl.DataFrame(gpu),
    }
    store_records(service, records | _experiment())
    client = client_of(service)
    for body in (dead.INITS + dead.steps() + dead.timeouts([0, 1, 2, 3, 4, 6, 7]), dead.xid("n2", 1, 79)):
        client.post("/api/v1/ingest", params={"job": DEAD_JOB}, content=body).raise_for_status()
    service.monitor.catch_up()
    ended = [
        incident(f"i{n}", job_name(n % JOBS), before(1000 - n), before(999.5 - n), 90 + 60 * (7 * n % ENDED))
        for n in range(ENDED)
    ]
    still_open = [
        incident(f"open{n}", job_name(n), before(2000 + n), None, 90, "pfc_storm", hosts[n], "mlx5_0") for n in (1, 2)
    ]
    service.store.results.put("incidents", ended + still_open)
    service.monitor.catch_up(only=["alerts"])


def _experiment():
    """Six runs of four minutes, by turns, in which `high` is a fifth slower."""
    runs = [(before(100 - 4 * run), 1 - run % 2) for run in range(6)]
    changes = [(start, "ecn", "tuned", ARMS[1 - arm], ARMS[arm]) for start, arm in runs]
    steps = [
        (start + timedelta(seconds=n), "tuned", "step", (1 + 0.2 * arm) * (8e5 + 100 * (n * 37 % 101)))
        for start, arm in runs
        for n in range(240)
    ]
    return {
        "changes": pl.DataFrame(changes, ["time", "kind", "scope", "from", "to"], orient="row"),
        "timings": pl.DataFrame(steps, ["time", "job", "name", "duration_us"], orient="row"),
    }
