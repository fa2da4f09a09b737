import shutil
import threading
from contextlib import contextmanager
from datetime import timedelta
from functools import partial

import polars as pl
import pytest
import uvicorn
from playwright.sync_api import expect, sync_playwright

from tailwatch.api.app import create_app
from tailwatch.demo.simulator import Fabric, Fault, Job, Rollout, Scenario, Simulator
from tests.incidents.clusters import at, during, links, port
from tests.incidents.dead_jobs import STOP
from tests.support.programs import find_program, free_port, wait_for
from tests.support.service import SetClock, open_service, store_records
from tests.support.serving import between, replica
from tests.web.browsing import MARKUP
from tests.web.fleet import PRICE, fill

OFFLINE_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
SECONDS = 600
expect.set_options(timeout=90_000)


@pytest.fixture(scope="package")
def cluster_folder(tmp_path_factory):
    clock, folder = SetClock(), tmp_path_factory.mktemp("cluster")
    jobs = [Job(f"llm{MARKUP}", hosts=(0, 2), compute_seconds=1.0), Job("other", hosts=(1, 3), compute_seconds=1.0)]
    scenario = Scenario(
        Fabric(hosts=4, gpus_per_host=2, hosts_per_leaf=2),
        jobs,
        [Fault("pfc_storm", 150, 220, host=0)],
        [Rollout(360, "median", hosts=(0, 2), new=f"2{MARKUP}")],
        start=clock() - timedelta(seconds=SECONDS),
    )
    devices = pl.col(r"^(host|device|a_device|b_device)$").replace({"node00": f"n{MARKUP}", "leaf00": f"l{MARKUP}"})
    records = {name: rows.with_columns(devices) for name, rows in Simulator(scenario).advance(SECONDS).items()}
    records["changes"] = records["changes"].with_columns(pl.col("scope").str.replace("node00", f"n{MARKUP}"))
    with open_service(folder, clock, incidents=PRICE) as service:
        store_records(service, records)
        service.monitor.catch_up()
    return folder


@pytest.fixture
def cluster(cluster_folder, tmp_path):
    """A copy of a simulated cluster, analysed: a storm that ended, and a bad rollout. Names hold markup."""
    with open_service(shutil.copytree(cluster_folder, tmp_path / "cluster"), SetClock(), incidents=PRICE) as service:
        yield service


@pytest.fixture(scope="package")
def serve():
    @contextmanager
    def served(service):
        port = free_port()
        server = uvicorn.Server(uvicorn.Config(create_app(service), port=port, log_config=None))
        thread = threading.Thread(target=server.run)
        thread.start()
        try:
            wait_for(lambda: server.started)
            yield f"http://127.0.0.1:{port}/"
        finally:
            server.should_exit = True
            thread.join()

    return served


@pytest.fixture
def site(cluster, serve):
    with serve(cluster) as url:
        yield url


def open_fleet(folder):
    return open_service(folder, SetClock(STOP + timedelta(minutes=15)), incidents=PRICE)


@pytest.fixture(scope="package")
def fleet_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fleet")
    with open_fleet(folder) as service:
        fill(service)
    return folder


@pytest.fixture
def fleet(fleet_folder, tmp_path):
    """A copy of a dead job, an experiment, and many made-up jobs and incidents."""
    with open_fleet(shutil.copytree(fleet_folder, tmp_path / "fleet")) as service:
        yield service


@pytest.fixture
def fleet_site(fleet, serve):
    with serve(fleet) as url:
        yield url


@pytest.fixture(scope="module")
def serving_site(tmp_path_factory, serve):
    """A model on two hosts. On one, a pause storm stalls tokens, and later new firmware makes them a fifth slower."""
    clock, host = SetClock(at(2_400)), f"gpu{MARKUP}"
    stalls, slower = between(600, 900, 8, 0.1), between(1_800, 2_400, 1.2)
    served = partial(replica, 2_400, job=f"chat{MARKUP}", start=at(0))
    records = {
        "latencies": pl.concat([served(host=host, token=lambda t: stalls(t) * slower(t)), served(host="gpu2")]),
        "ports": port(host, "mlx5_0", 2_400, every=15, tx_bytes=5e9, pause_tx_us=during(600, 900, 4e5)),
        "links": links(*((name, "mlx5_0", "leaf", f"swp{n}") for n, name in enumerate([host, "gpu2"]))),
        "placements": pl.DataFrame({"job": f"chat{MARKUP}", "host": [host, "gpu2"], "start": at(0), "gpus": 8}),
        "changes": pl.DataFrame({"time": [at(1_800)], "kind": "firmware", "scope": host, "to": f"2{MARKUP}"}),
    }
    with open_service(tmp_path_factory.mktemp("serving"), clock, incidents=PRICE) as service:
        store_records(service, records)
        service.monitor.catch_up()
        with serve(service) as url:
            yield url


# Playwright holds the thread's event loop while it is open, so it must close before other modules' tests.
@pytest.fixture(scope="module")
def browser():
    program = find_program("chromium", "chromium-browser", "google-chrome")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=OFFLINE_FLAGS)


@pytest.fixture
def page(browser):
    """Fails on a script's error, a breach of the security policy, and any request to another origin."""
    faults = []

    def is_own(url):
        return url.startswith(("http://127.0.0.1:", "file:", "data:"))

    with browser.new_context() as context:
        opened = context.new_page()
        opened.set_default_timeout(90_000)
        opened.on("pageerror", lambda error: faults.append(str(error)))
        opened.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
        opened.on("request", lambda request: is_own(request.url) or faults.append(request.url))
        yield opened
    assert faults == []
