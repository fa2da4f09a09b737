"""A service on a clock that the test moves, with results put straight into its store."""

import json
import threading
from contextlib import contextmanager
from datetime import timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import polars as pl

from tailwatch.alerts.model import Alert
from tailwatch.alerts.outbox import Outbox
from tailwatch_pipelines.incidents.results import Culprit, Event, Evidence, Incident
from tailwatch_pipelines.regressions.results import Change, Group, Period, Regression
from tailwatch_pipelines.reports.results import Finding
from tests.support.service import SetClock, open_service, store_records

LINK = {"a_device": "leaf1", "a_port": "swp1", "b_device": "node1", "b_port": "mlx5_0"}
# Nothing is sent to it: these tests read its queue.
UNUSED_HOOK = {"url": "http://127.0.0.1:9/never-called"}


class Bench:
    def __init__(self, folder, clock=None, **alerts):
        self.folder, self.clock = folder, clock or SetClock()
        self.options = {"webhooks": [UNUSED_HOOK], **alerts}
        self.service = open_service(folder, self.clock, alerts=self.options)

    @property
    def store(self):
        return self.service.store

    def restart(self):
        self.service.close()
        self.service = open_service(self.folder, self.clock, alerts=self.options)

    def ago(self, seconds):
        return self.clock() - timedelta(seconds=seconds)

    def turn(self):
        self.service.monitor.catch_up(["alerts"])
        return self.alerts()

    def put(self, kind, *items):
        self.store.results.put(kind, items)
        return self.turn()

    def hear(self, *devices, record="ports", lag=0):
        rows = {
            "ports": {"device": devices, "port": "p1", "tx_bytes": 1},
            "gpus": {"host": devices, "gpu": 0, "util": 0.5},
            "collectives": {"host": devices, "job": "llm", "op": "AllReduce", "duration_us": 5.0},
        }[record]
        store_records(self.service, {record: pl.DataFrame({**rows, "time": self.ago(lag)})})

    def run(self, seconds, *devices, step=30, **others):
        """Let time pass while `devices` send port counters, and the hosts of `others` that record."""
        for _ in range(seconds // step):
            self.clock.advance(seconds=step)
            for record, names in {"ports": devices, **others}.items():
                if names:
                    self.hear(*names, record=record)
            self.turn()
        return self.alerts()

    def describe(self, record, *rows):
        store_records(self.service, {record: pl.DataFrame(rows)})

    def alerts(self):
        return self.store.results.overlapping("alerts", Alert)

    def notices(self):
        return list(Outbox(self.store).waiting(self.service.settings.alerts.webhooks[0]).values())

    def told(self):
        return [notice.event for notice in self.notices()]

    def incident(self, id="i1", age=90, **fields):
        culprit = Culprit(device="node7", port="mlx5_0", peer_device="leaf2", peer_port="swp7")
        defaults = {
            "start": self.ago(age),
            "end": None,
            "last_seen": self.clock(),
            "jobs": ["llm"],
            "slowdown": 1.8,
            "lost_gpu_seconds": 7200.0,
            "cause": "pfc_storm",
            "confidence": 0.9,
            "summary": "llm slowed up to 1.80 times by a pause storm from node7 mlx5_0",
            "culprits": [culprit],
            "evidence": [Evidence(summary="node7 paused leaf2 for 41% of the time")],
        }
        return Incident(id=id, **defaults | fields)

    def event(self, device, port="swp1", kind="link_down", age=0, **fields):
        defaults = {"id": f"{kind}-{device}-{port}", "start": self.ago(age), "end": None, "harmful": True}
        return Event(kind=kind, device=device, port=port, summary=f"{device} {port}: {kind}", **defaults | fields)

    def verdict(self, id="c1", age=1800, verdict="regression", ratio=1.4, **fields):
        time = self.ago(age)
        group = Group(
            job="llm", op="AllReduce", bytes=2**20, nranks=64, verdict=verdict, p50_ratio=ratio, n_before=9, n_after=9
        )
        defaults = {
            "change": Change(id=id, time=time, kind="nccl", scope="node*", to="2.21"),
            "after": Period(start=time, end=self.clock()),
        }
        return Regression(id=id, time=time, verdict=verdict, replicated=True, groups=[group], **defaults | fields)


def finding(device, check="mtu"):
    return Finding(
        id=f"{check}-{device}", check=check, device=device, port="swp1", message=f"{device} differs", fix="Fix"
    )


@contextmanager
def webhook_server():
    """Records what it accepts in `.bodies`, after answering with each of `.refusals` in turn."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            server.calls += 1
            status, headers = server.refusals.pop(0) if server.refusals else (200, {})
            if status == 200:
                server.bodies.append(body)
            self.send_response(status)
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(self.path.encode())

        def log_message(self, *arguments):
            pass

    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.bodies, server.refusals, server.calls = [], [], 0
    server.url = f"http://127.0.0.1:{server.server_port}/services/s3cr3t"
    threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.02}, daemon=True).start()
    try:
        yield server
    finally:
        server.shutdown()
        server.server_close()
