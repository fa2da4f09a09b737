"""A whole cluster sent at twice real time, with a pause storm in it: ports and GPUs every 10 s, and a collective a
rank and second. Ports come as line protocol, the rest as CSV.
`scale=GPUS` sets the size. Add `,baseline` to run the baseline too, or `,dashboards` to have ten panels refresh."""

import threading
import time
from contextlib import contextmanager
from datetime import datetime

import httpx

from benchmarks import servers, wire
from benchmarks.baseline import releases
from benchmarks.measure import memory_mib, require, row, table
from tailwatch.demo.simulator import Fault

SECONDS, STEP_SECONDS, PACE = 360, 10, 2
STORM = Fault("pfc_storm", start=200, host=5, severity=0.9)
ROWS_A_REQUEST = 25_000
# The panels of the overview and fabric dashboards over the last 15 minutes, refreshed every 10 s of the data's time.
PANELS = ("summary", "incidents", "lost", "collectives", "gpus", "fabric", "worst-ports", "port", "rails", "uplinks")


def run(folder, gpus="16384"):
    gpus, _, wanted = gpus.partition(",")
    steps, rows = _prepared(folder, int(gpus))
    table(
        "release", "speed kept", "CPU s per data s", "answer to a step, s", "peak MiB", "incident", "open after, data s"
    )
    for name, env in releases(folder).items():
        if name == "Tailwatch" or wanted == "baseline":
            with servers.tailwatch(folder / name, env=env) as server:
                row(name, *_play(server, steps, rows, dashboards=wanted == "dashboards"))


def _prepared(folder, gpus):
    """Each step's bodies, on disk, so that making them takes nothing from the server."""
    simulator, steps, rows = wire.busy_cluster(gpus, hours_ago=1, jobs=8, faults=[STORM]), [], {}
    for step in range(SECONDS // STEP_SECONDS):
        steps.append([])
        for record, frame in simulator.advance(STEP_SECONDS).items():
            rows[record] = rows.get(record, 0) + frame.height
            used = frame.select(column.name for column in frame if column.count())
            for part in (frame if record == "ports" else used).iter_slices(ROWS_A_REQUEST):
                path = folder / f"step-{step}-{len(steps[-1])}"
                path.write_bytes(wire.line_protocol(part) if record == "ports" else part.write_csv().encode())
                steps[-1].append(path)
    return steps, rows


def _play(server, steps, rows, dashboards):
    cpu, started, sending, found = server.cpu_seconds(), time.monotonic(), 0.0, None
    with _refreshing(server, dashboards):
        for number, paths in enumerate(steps):
            time.sleep(max(started + number * STEP_SECONDS / PACE - time.monotonic(), 0))
            sending -= time.monotonic()
            server.send("any", (path.read_bytes() for path in paths))
            sending += time.monotonic()
            if not found and server.client.get("/api/v1/incidents").json()["items"]:
                found = time.monotonic()
        kept = min(SECONDS / (time.monotonic() - started), PACE)
    server.settle()
    spent, stored = server.cpu_seconds() - cpu, server.status()["rows"]
    require(all(stored[record] == count for record, count in rows.items()), f"sent {rows}, stored {stored}")
    incidents = server.client.get("/api/v1/incidents").json()["items"]
    late = f"{(found - started) * PACE - STORM.start:.0f}" if found else "after the end"
    return (
        f"{kept:.2f}x",
        f"{spent / SECONDS:.2f}",
        f"{sending / len(steps):.2f}",
        f"{memory_mib(server.pid):,.0f}",
        ", ".join(incident["cause"] for incident in incidents) or "none",
        late,
    )


@contextmanager
def _refreshing(server, wanted):
    done, failures = threading.Event(), []

    def refresh():
        with httpx.Client(base_url=server.client.base_url, timeout=120) as client:
            while wanted and not done.wait(STEP_SECONDS / PACE):
                now = datetime.fromisoformat(client.get("/api/v1/status").json()["watermark"]).timestamp()
                for panel in PANELS:
                    answer = client.get(f"/api/v1/series/{panel}", params={"from": int(now) - 900, "to": int(now)})
                    failures.extend([] if answer.is_success else [f"{panel}: {answer.text}"])

    viewer = threading.Thread(target=refresh)
    viewer.start()
    try:
        yield
    finally:
        done.set()
        viewer.join()
    require(not failures, failures[:3])
