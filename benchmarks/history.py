"""The CPU time of a monitor tick, after ten more seconds of a 16-GPU cluster, with one day stored and with ten."""

import os
import statistics
import time

from benchmarks import wire
from benchmarks.measure import memory_mib, row, table
from tailwatch.demo.simulator import Sampling
from tailwatch.store.batch import Batch
from tests.support.service import SetClock, open_service

DAYS, TICKS, LOAD_SECONDS = (1, 10), 18, 6 * 3600


def run(folder):
    simulator = wire.busy_cluster(16, hours_ago=24 * 11, jobs=2, sampling=Sampling(30, 30, timings=False))
    clock = SetClock(simulator.scenario.start)

    def pass_time(seconds):
        clock.advance(seconds=seconds)
        service.store.append([Batch(simulator.advance(seconds))])
        started = time.process_time()
        service.monitor.catch_up()
        return time.process_time() - started

    table("days stored", "rows", "tick, ms", "against one day", "resident MiB")
    with open_service(folder, clock) as service:
        first = None
        for days in DAYS:
            while simulator.elapsed < days * 86_400:
                pass_time(min(LOAD_SECONDS, days * 86_400 - simulator.elapsed))
                clock.advance(minutes=5)
                service.housekeeping.run()
                clock.advance(minutes=-5)
            tick = statistics.median(pass_time(10) for _ in range(TICKS))
            first = first or tick
            rows, memory = sum(service.store.row_counts().values()), memory_mib(os.getpid(), "VmRSS")
            row(days, f"{rows:,}", f"{1000 * tick:.0f}", f"{tick / first:.2f}x", f"{memory:.0f}")
