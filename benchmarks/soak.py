"""Thirty days of a simulated cluster on a fast clock: memory and disk by day."""

import os
from datetime import UTC, datetime

from benchmarks.measure import folder_bytes, memory_mib, require, row, table
from tailwatch.demo.simulator import Fabric, Fault, Sampling, Scenario, Simulator, churning_jobs
from tailwatch.store.batch import Batch
from tests.support.service import SetClock, open_service

DAY, STEP_SECONDS = 86_400, 2 * 3600
START = datetime(2026, 1, 1, tzinfo=UTC)


def run(folder, argument="30"):
    """`soak=12,2,4` runs 12 days, and keeps samples for 2 and results for 4."""
    days, *kept = map(int, argument.split(","))
    fabric, retention = Fabric.of_size(16), dict(zip(("raw_days", "results_days"), kept, strict=False))
    jobs = churning_jobs(fabric, days * DAY, mean_life_seconds=6 * 3600)
    faults = [Fault("pfc_storm", day * DAY + 40_000, day * DAY + 40_600, host=day % 4) for day in range(days)]
    sampling = Sampling(ports_seconds=30, gpus_seconds=30, timings=False)
    simulator, clock = Simulator(Scenario(fabric, jobs, faults, sampling=sampling, start=START)), SetClock(START)
    table("day", "rows stored", "sealed MB", "DuckDB file MB", "resident MiB", "incidents")
    with open_service(folder, clock, store=retention) as service:
        for day in range(1, days + 1):
            for _ in range(DAY // STEP_SECONDS):
                clock.advance(seconds=STEP_SECONDS)
                service.ingestor.writer.submit(Batch(simulator.advance(STEP_SECONDS))).result()
                service.monitor.catch_up()
                service.housekeeping.run()
            require(not service.problems(), service.problems())
            row(
                day,
                f"{sum(service.store.row_counts().values()):,}",
                f"{folder_bytes(folder / 'sealed') / 1e6:.1f}",
                f"{service.store.database.path.stat().st_size / 1e6:.1f}",
                f"{memory_mib(os.getpid(), 'VmRSS'):.0f}",
                service.store.results.counts().get("incidents", 0),
            )
