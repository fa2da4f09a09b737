"""Ready-made sets of jobs."""

from dataclasses import replace

import numpy as np

from tailwatch.demo.simulator.scenario import GIB, Collective, Fabric, Job

MIXES = (
    (Collective("AllReduce", 8 * GIB), Collective("AllGather", 4 * GIB)),
    (Collective("AllToAll", 4 * GIB), Collective("AllReduce", 6 * GIB)),
    (Collective("AllGather", 10 * GIB), Collective("ReduceScatter", 10 * GIB)),
    (Collective("AllReduce", 1 * GIB), Collective("AllReduce", 12 * GIB)),
)


def steady_jobs(fabric: Fabric, count: int = 2) -> tuple[Job, ...]:
    """Jobs that fill the cluster and never end, with about one collective a rank and second.

    Host `h` runs job `h % count`, so jobs share leaves and spines.
    """
    return tuple(
        Job(f"job-{number}", range(number, fabric.hosts, count), mix=MIXES[number % len(MIXES)])
        for number in range(count)
    )


def churning_jobs(
    fabric: Fabric, seconds: float, count: int = 2, mean_life_seconds: float = 3600.0, seed: int = 0
) -> tuple[Job, ...]:
    """`count` jobs at a time, which start, warm up, checkpoint, may change their mix, and end."""
    random = np.random.default_rng(seed)
    jobs: list[Job] = []
    for slot in steady_jobs(fabric, count):
        start = 0.0
        while start < seconds:
            life = round(mean_life_seconds * random.uniform(0.4, 1.6))
            first, second = (MIXES[index] for index in random.choice(len(MIXES), 2, replace=False))
            job = replace(
                slot,
                name=f"job-{len(jobs)}",
                start=start,
                end=start + life,
                compute_seconds=random.uniform(1.0, 2.0),
                mix=first,
                later_mixes=((start + life // 2, second),) if random.random() < 0.5 else (),
                warmup_seconds=random.uniform(10, 40),
                checkpoint_every_steps=int(random.integers(200, 600)),
            )
            jobs.append(job)
            start += life + round(random.uniform(20, 180))
    return tuple(jobs)
