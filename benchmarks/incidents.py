"""Incidents on simulated clusters: planted faults, false incidents in a healthy day, and the cost of a turn. One part
alone: `incidents=faults`, `incidents=healthy` or `incidents=turns:GPUS`."""

import resource
import statistics
import time
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

from benchmarks.measure import require, row, table
from tailwatch.config import Settings
from tailwatch.demo.simulator import Fabric, Fault, Job, Scenario, Simulator, churning_jobs, steady_jobs
from tailwatch.offline import scratch_service
from tailwatch.store.batch import Batch
from tailwatch_pipelines.incidents.results import Incident

FABRICS = {
    "rails": Fabric(hosts=8, gpus_per_host=4),
    "no rails": Fabric(hosts=8, gpus_per_host=2, rails=False, hosts_per_leaf=2, uplinks=4),
    "three tiers": Fabric(hosts=16, gpus_per_host=2, hosts_per_leaf=2, tiers=3),
    "two planes": Fabric(hosts=8, gpus_per_host=2, planes=2),
    "InfiniBand": Fabric(hosts=8, gpus_per_host=2, transport="infiniband"),
}
CAUSES = ("pfc_storm", "congestion", "ecmp_imbalance", "link_errors", "link_degraded", "link_down", "straggler", "hang")
DAY_SECONDS, TURN_SECONDS = 86_400, 30


@contextmanager
def monitored(scenario):
    """Gives the simulator, and a function that advances it and gives the incidents and the CPU seconds of the turn."""
    simulator = Simulator(scenario)
    with scratch_service(Settings()) as service:

        def turn(seconds):
            service.store.append([Batch(simulator.advance(seconds))])
            started = time.process_time()
            service.monitor.catch_up(only=["derive", "incidents"])
            return service.store.results.overlapping("incidents", Incident), time.process_time() - started

        yield simulator, turn


def faults():
    table("fabric", "cause and culprit right", "false incidents", "median cost error")
    for name, fabric in FABRICS.items():
        right, false, errors = 0, 0, []
        for seed, cause in enumerate(CAUSES):
            fault = Fault(cause, 150, 270, host=seed % fabric.hosts, gpu=1)
            with monitored(Scenario(fabric, steady_jobs(fabric), [fault], seed=seed)) as (simulator, turn):
                incidents, _ = turn(330)
                culprits = simulator.culprits(fault)
            found = [
                one
                for one in incidents
                if one.cause == cause and (one.culprits[0].device, one.culprits[0].port) in culprits
            ]
            right, false = right + bool(found), false + len(incidents) - bool(found)
            errors += [abs(one.lost_gpu_seconds / sum(simulator.lost_gpu_seconds.values()) - 1) for one in found]
        row(name, f"{right} of {len(CAUSES)}", false, f"{statistics.median(errors):.1%}")


def healthy():
    fabric = Fabric(hosts=8, gpus_per_host=2)
    jobs = churning_jobs(fabric, DAY_SECONDS)
    with monitored(Scenario(fabric, jobs)) as (_, turn):
        incidents, cpu_seconds = turn(DAY_SECONDS)
    table("simulated hours", "jobs", "incidents", "CPU seconds in one pass")
    row(DAY_SECONDS // 3600, len(jobs), len(incidents), f"{cpu_seconds:.0f}")
    require(not incidents, f"false incidents: {Counter(incident.cause for incident in incidents)}")


def turns(gpus="1024"):
    fabric = Fabric.of_size(int(gpus))
    jobs = [Job(f"job-{number}", range(number, fabric.hosts, 4)) for number in range(4)]
    table("data time", "incidents", f"CPU seconds for {TURN_SECONDS} s of data", "peak MiB")
    with monitored(Scenario(fabric, jobs, [Fault("pfc_storm", 240, host=2)])) as (simulator, turn):
        while simulator.elapsed < 420:
            incidents, cpu_seconds = turn(TURN_SECONDS)
            peak_mib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024
            row(f"{simulator.elapsed:.0f} s", len(incidents), f"{cpu_seconds:.2f}", peak_mib)


def run(folder: Path, wanted: str = "faults,healthy,turns") -> None:
    """Each scenario has a scratch store of its own, so `folder` stays empty."""
    parts = {part.__name__: part for part in (faults, healthy, turns)}
    for name, *argument in (one.split(":") for one in wanted.split(",")):
        require(name in parts, f"there is no part {name}")
        parts[name](*argument)
