"""Seconds from the onset of a pause storm on 32 GPUs, sent live, until its incident is listed: first as usual, and
then while the day before is being loaded, as fast as four senders can, from ten seconds before the onset."""

import threading
import time
from datetime import UTC, datetime, timedelta

from benchmarks import servers, wire
from benchmarks.baseline import releases
from benchmarks.measure import require, row, table
from tailwatch.demo.simulator import Fabric, Fault, Scenario, Simulator, steady_jobs

FABRIC = Fabric.of_size(32)
DAY_SECONDS, PIECE_SECONDS = 86_400, 900
PAST_SECONDS, ONSET_SECONDS, STEP_SECONDS, PATIENCE_SECONDS = 600, 10, 2, 120


def run(folder, only=""):
    """`backlog=Tailwatch` leaves the baseline out."""
    start = datetime.now(UTC) - timedelta(seconds=DAY_SECONDS + PAST_SECONDS)
    yesterday = Simulator(Scenario(FABRIC, steady_jobs(FABRIC), start=start.replace(microsecond=0)))
    day = [
        body
        for _ in range(DAY_SECONDS // PIECE_SECONDS)
        for body in wire.parquet_bodies(yesterday.advance(PIECE_SECONDS))
    ]
    table("release", "as usual, s", "with a backlog, s", "ratio", "the backlog was still waiting")
    for name, env in releases(folder).items():
        if only in name:
            usual, _ = _time_to_incident(folder / f"{name} usual", env, [])
            loaded, was_busy = _time_to_incident(folder / f"{name} loaded", env, day)
            over = "over " if loaded >= PATIENCE_SECONDS else ""
            row(
                name,
                f"{usual:.1f}",
                f"{over}{loaded:.1f}",
                f"{over}{loaded / usual:.2f}x",
                "yes" if was_busy else "not known" if was_busy is None else "no",
            )


def _time_to_incident(folder, env, backlog):
    with servers.tailwatch(folder, env=env) as server:
        start = datetime.now(UTC).replace(microsecond=0) - timedelta(seconds=PAST_SECONDS)
        storm = Fault("pfc_storm", PAST_SECONDS + ONSET_SECONDS, host=1, severity=0.9)
        live = Simulator(Scenario(FABRIC, steady_jobs(FABRIC), [storm], start=start))
        server.send("any", wire.parquet_bodies(live.advance(PAST_SECONDS)))
        server.settle()
        began = time.monotonic()
        loader = threading.Thread(target=server.send, args=("any", backlog))
        loader.start()
        while (waited := time.monotonic() - began - ONSET_SECONDS) < PATIENCE_SECONDS and not _has_incident(
            server, start
        ):
            if (behind := time.monotonic() - began + PAST_SECONDS - live.elapsed) >= STEP_SECONDS:
                server.send("any", wire.parquet_bodies(live.advance(int(behind))))
            time.sleep(0.2)
        require(waited > 0, "an incident was listed before the storm")
        analysing = loader.is_alive() or server.status()["lag"].get("backlog_minutes")
        loader.join()
        server.client.process.kill()
    return waited, analysing


def _has_incident(server, since):
    return server.client.get("/api/v1/incidents", params={"from": since.isoformat()}).raise_for_status().json()["items"]
