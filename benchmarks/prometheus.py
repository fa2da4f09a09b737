"""`--prometheus` on a simulated cluster that the real Prometheus holds, scraped every 30 s: the time and peak memory
of `analyze` for an hour of 1,024 GPUs, and of `ingest` for a quarter of the span and for all of it.
`prometheus=GPUS,HOURS` sets the size."""

import json
import resource
import subprocess
import time
from contextlib import suppress

import polars as pl

from benchmarks.measure import memory_mib, require, row, table
from tailwatch.demo.simulator import Fabric, Fault, Sampling, Scenario, Simulator, steady_jobs
from tests.support.prometheus import exported, load, prometheus
from tests.support.service import TAILWATCH

# promtool reads its whole input once for each block that it writes.
LOAD_SECONDS = 1200
FILES = ("timings", "links", "placements")


def run(folder, size="1024,1"):
    gpus, hours = map(int, size.split(","))
    fabric, seconds = Fabric.of_size(gpus), 3600 * hours
    fault = Fault("pfc_storm", seconds - 1200, seconds - 600, host=2)
    simulator = Simulator(Scenario(fabric, steady_jobs(fabric), [fault], sampling=Sampling(30, 30)))
    samples, kept = 0, {name: [] for name in FILES}
    for records in simulator.batches(seconds, LOAD_SECONDS):
        ports = records["ports"].group_by("time", "device", "port").agg(pl.exclude("queue").max())
        load(folder / "prometheus", lines := exported(ports, records["gpus"]))
        samples += len(lines)
        for name in kept.keys() & records.keys():
            kept[name].append(records[name])
    for name, frames in kept.items():
        pl.concat(frames).write_parquet(folder / f"{name}.parquet")
    table("command", "hours", "samples", "seconds", "CPU seconds", "peak MiB")
    with prometheus(folder / "prometheus") as url:

        def measure(share, *command):
            span = ("--from", simulator.time_at(0).isoformat(), "--to", simulator.time_at(seconds * share).isoformat())
            result, *figures = _measured([TAILWATCH, *command, "--prometheus", url, *span, "--json"], folder / "out")
            require(not result["gaps"], f"gaps: {result['gaps']}")
            row(command[0], f"{hours * share:g}", f"{samples * share:,.0f}", *(f"{one:,.1f}" for one in figures))
            return result

        for share in (0.25, 1):
            measure(share, "ingest", "--data", folder / f"store{share}")
        incidents = measure(1, "analyze", *(folder / f"{name}.parquet" for name in FILES))["incidents"]
    named = [(culprit["device"], culprit["port"]) for incident in incidents for culprit in incident["culprits"][:1]]
    require(named == simulator.culprits(fault)[:1], f"the culprits are {named}")


def _measured(command, output):
    """Its JSON, seconds, CPU seconds and peak MiB. `ru_maxrss` would count this process, which it was forked from."""
    started, used, peak = time.monotonic(), sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]), 0
    with output.open("w") as file, subprocess.Popen(command, stdout=file) as process:
        while process.poll() is None:
            with suppress(StopIteration):
                peak = memory_mib(process.pid)
            time.sleep(0.05)
    used = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - used
    return json.loads(output.read_text()), time.monotonic() - started, used, peak
