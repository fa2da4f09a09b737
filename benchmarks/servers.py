"""Tailwatch and its peers as real processes on loopback, behind one face."""

import asyncio
import os
import shutil
import time
from contextlib import contextmanager

import httpx
import polars as pl

from benchmarks.measure import cpu_seconds, folder_bytes, require
from tailwatch.store.sealing import seal_everything
from tailwatch_pipelines.records import PORT_METRICS
from tests.support.programs import free_port, running, wait_for
from tests.support.service import open_service, serving

SENDERS = 4
REMOTE_WRITE_HEADERS = {
    "Content-Encoding": "snappy",
    "Content-Type": "application/x-protobuf",
    "X-Prometheus-Remote-Write-Version": "0.1.0",
}


class Server:
    def __init__(self, name, client, pid, folder):
        self.name, self.client, self.pid, self.folder = name, client, pid, folder

    def cpu_seconds(self):
        return cpu_seconds(self.pid)

    def send(self, protocol, bodies):
        """In order, from a few senders at once, each waiting for its answer."""
        headers = REMOTE_WRITE_HEADERS if protocol == "remote write" else {}
        waiting = iter(bodies)

        async def sender(client):
            for body in waiting:
                while (answer := await client.post(self.routes[protocol], content=body)).status_code == 503:  # noqa: ASYNC110
                    await asyncio.sleep(0.2)
                answer.raise_for_status()

        async def send_all():
            async with httpx.AsyncClient(base_url=self.client.base_url, headers=headers, timeout=300) as client:
                await asyncio.gather(*(sender(client) for _ in range(SENDERS)))

        asyncio.run(send_all())


class Tailwatch(Server):
    routes = {
        "line protocol": "/write",
        "Prometheus text": "/api/v1/ingest",
        "remote write": "/api/v1/write",
        "any": "/api/v1/ingest",
    }

    def status(self):
        return self.client.get("/api/v1/status").raise_for_status().json()

    def settle(self):
        """Until every analysis has seen every row."""
        while (status := self.status())["lag"]["unanalysed_commits"]:
            require(not status["problems"], status["problems"])
            time.sleep(0.5)

    def port_samples(self):
        sql = f"SELECT {' + '.join(f'count({name})' for name in PORT_METRICS)} FROM ports"
        return self.client.post("/api/v1/sql", json={"sql": sql}).raise_for_status().json()["rows"][0][0]

    def sealed_bytes(self):
        """Call it once the server has stopped."""
        with open_service(self.folder / "data") as service:
            seal_everything(service.store)
        return folder_bytes(self.folder / "data/sealed")


class VictoriaMetrics(Server):
    routes = {
        "line protocol": "/write",
        "Prometheus text": "/api/v1/import/prometheus",
        "remote write": "/api/v1/write",
    }

    def settle(self):
        self.client.get("/internal/force_flush").raise_for_status()

    def port_samples(self):
        self.settle()
        return wait_for(lambda: self._metric("vm_rows_added_to_storage_total"))

    def compact(self):
        self.client.get("/internal/force_merge").raise_for_status()
        time.sleep(3)
        wait_for(lambda: not self._metric("vm_active_merges") and not self._metric("vm_active_force_merges"))

    def sealed_bytes(self):
        return sum(folder_bytes(self.folder / "data" / part) for part in ("data", "indexdb"))

    def _metric(self, name):
        lines = pl.Series(self.client.get("/metrics").text.splitlines())
        return int(lines.str.extract(rf"^{name}(?:\{{.*\}})? (\S+)$").cast(pl.Float64).sum())


@contextmanager
def tailwatch(folder, *flags, env=None, name="Tailwatch"):
    with serving(folder, *flags, env=env) as client:
        yield Tailwatch(name, client, client.process.pid, folder)


@contextmanager
def victoria_metrics(folder, program):
    folder.mkdir(parents=True)
    port = free_port()
    flags = [f"-storageDataPath={folder}/data", f"-httpListenAddr=127.0.0.1:{port}", "-retentionPeriod=1y"]
    with (
        running([program, *flags], folder / "log", port) as process,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=300) as client,
    ):
        wait_for(lambda: client.get("/health").is_success)
        yield VictoriaMetrics(os.path.basename(program), client, process.pid, folder)  # noqa: PTH119


def peer_programs():
    """Debian's package, and any further builds that VICTORIA_METRICS names, separated by spaces."""
    programs = [shutil.which("victoria-metrics"), *os.environ.get("VICTORIA_METRICS", "").split()]
    require(any(programs), "install victoria-metrics, or name a build in VICTORIA_METRICS")
    return list(filter(None, programs))
