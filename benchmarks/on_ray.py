"""What Ray takes off the service: the CPU time of analysing an archive's history again, in the service alone and
with two Ray nodes on this machine. `on_ray=GPUS` sets the size of the ten simulated minutes."""

import os
import time
from pathlib import Path

from benchmarks import wire
from benchmarks.measure import cpu_seconds, require, row, table
from tailwatch.analysis import analysis_of
from tailwatch.config import Settings
from tailwatch.offline import archived
from tailwatch.store.sealing import seal_everything
from tailwatch_pipelines.history import ALWAYS
from tests.scale_out.cluster import ray_cluster
from tests.support.service import open_service, store_records

MINUTES = 10


def run(folder, gpus="4096"):
    simulator, archive = wire.busy_cluster(int(gpus), jobs=8), {"url": str(folder / "archive")}
    with open_service(folder / "owner", archive=archive) as owner:
        owner.archive.attach()
        for _ in range(MINUTES):
            store_records(owner, simulator.advance(60))
        seal_everything(owner.store)
        owner.archive.publish()
        print(f"\n{sum(owner.store.row_counts().values()):,} rows")
    table("executor", "CPU s in the service", "on the nodes", "seconds", "the service's part")
    alone = _summarise("local", Settings(archive=archive))
    (folder / "ray").mkdir()
    with ray_cluster(folder / "ray") as env:
        os.environ.update({name: value for name, value in env.items() if name.startswith("RAY_")})
        _summarise(
            "ray", Settings(archive=archive, executor="ray", ray={"address": env["TAILWATCH_RAY__ADDRESS"]}), alone
        )


def _summarise(name, settings, alone=None):
    """The second pass counts, since the first also starts Ray's workers and loads libraries."""
    with archived(settings, ALWAYS) as service:
        analysis_of(service)
    with archived(settings, ALWAYS) as service:
        before = time.process_time(), _ray_seconds(os.getpid()), time.monotonic()
        analysis_of(service)
        here, there = time.process_time() - before[0], _ray_seconds(os.getpid()) - before[1]
        row(
            name, f"{here:.1f}", f"{there:.1f}", f"{time.monotonic() - before[2]:.1f}", f"{here / (alone or here):.2f}x"
        )
        require(not service.problems(), service.problems())
    return here


def _ray_seconds(pid, is_ray=False):
    """Of the Ray cluster among a process's children."""
    is_ray = is_ray or b"ray_nodes.py" in Path(f"/proc/{pid}/cmdline").read_bytes()
    children = [child for path in Path(f"/proc/{pid}/task").glob("*/children") for child in path.read_text().split()]
    return is_ray * cpu_seconds(pid) + sum(_ray_seconds(child, is_ray) for child in children)
