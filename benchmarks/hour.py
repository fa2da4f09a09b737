"""Peak memory of a service over 95 minutes of a whole cluster, with a pause storm, by when it has sealed the first
hour. Data is sent as fast as the monitor keeps up. `hour=GPUS` sets the size."""

from benchmarks import servers, wire
from benchmarks.measure import memory_mib, require, row, table
from tailwatch.demo.simulator import Fault
from tests.support.programs import wait_for

MINUTES, STEP_SECONDS, REPORT_EVERY = 95, 10, 5
STORM = Fault("pfc_storm", start=3000, end=3300, host=5, severity=0.9)
# The hour is sealed once it has had no new rows for two minutes.
SEALING_SECONDS = 1800


def run(folder, gpus="16384"):
    simulator = wire.busy_cluster(int(gpus), hours_ago=3, jobs=8, faults=[STORM])
    table("minutes of data", "CPU s per data s", "resident MiB", "peak MiB")
    with servers.tailwatch(folder) as server:

        def report(label):
            cost = server.cpu_seconds() / simulator.elapsed
            row(label, f"{cost:.2f}", f"{memory_mib(server.pid, 'VmRSS'):,.0f}", f"{memory_mib(server.pid):,.0f}")

        for minute in range(1, MINUTES + 1):
            for _ in range(60 // STEP_SECONDS):
                server.send("any", wire.parquet_bodies(simulator.advance(STEP_SECONDS)))
            server.settle()
            if minute % REPORT_EVERY == 0:
                report(minute)
        # Timings are sealed last.
        wait_for(lambda: any((folder / "data/sealed/timings").glob("*.parquet")), SEALING_SECONDS)
        report("after sealing")
        causes = [incident["cause"] for incident in server.client.get("/api/v1/incidents").json()["items"]]
        require(causes == ["pfc_storm"], f"the incidents are {causes}")
