"""The service for tests: in this process, or as the real command."""

import os
import sys
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from pathlib import Path

import httpx
from fastapi.testclient import TestClient

from tailwatch.api.app import create_app
from tailwatch.clock import utc_now
from tailwatch.config import Settings
from tailwatch.service import Service
from tailwatch.store.batch import Batch
from tailwatch_pipelines.records import RECORDS
from tests.support.programs import free_port, running, wait_for

TAILWATCH = Path(sys.executable).with_name("tailwatch")


class SetClock:
    """A wall clock that moves only when told to."""

    def __init__(self, now=datetime(2026, 12, 1, tzinfo=UTC)):
        self.now = now

    def __call__(self):
        return self.now

    def advance(self, **duration):
        self.now += timedelta(**duration)


def open_service(folder, clock=utc_now, **settings):
    """Nothing runs in the background: call `service.monitor.catch_up()` to analyse."""
    return Service(Settings(data=folder, **settings), clock)


def kill(service):
    """As SIGKILL does, it loses whatever is only in memory."""
    service.ingestor.close()
    service.store.database.close()


def client_of(service, tasks=None):
    return TestClient(create_app(service, tasks))


def store_records(service, records):
    service.store.append([Batch({name: RECORDS[name].conform(rows) for name, rows in records.items()})])


@contextmanager
def serving(folder, *flags, env=None, port=None, **options):
    """A real `tailwatch serve`, as an httpx client with the process as `.process`. Its log is `folder/serve.log`."""
    port = port or free_port()
    folder.mkdir(parents=True, exist_ok=True)
    command = [TAILWATCH, "serve", "--data", folder / "data", "--port", port, *flags]
    with (
        running(command, folder / "serve.log", port, env=os.environ | (env or {}), **options) as process,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=120) as client,
    ):
        if token := (env or {}).get("TAILWATCH_TOKEN"):
            client.headers["Authorization"] = f"Bearer {token}"
        client.get("/healthz").raise_for_status()
        client.process = process
        yield client


def wait_until_analysed(client):
    wait_for(lambda: client.get("/api/v1/status").json()["lag"]["unanalysed_commits"] == 0)
