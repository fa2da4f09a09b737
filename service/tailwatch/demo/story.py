"""What happens to the demo's simulated cluster. What Tailwatch makes of it is worked out from the telemetry alone."""

from collections.abc import Iterator
from dataclasses import replace
from datetime import datetime
from itertools import count, cycle

from tailwatch.demo.simulator import Collective, Fabric, Fault, Job, Rollout, Sampling, Scenario

MIB = 2**20
HISTORY_SECONDS = 900

FABRIC = Fabric(hosts=12, gpus_per_host=4, hosts_per_leaf=6, uplinks=3)
LLM = Job(
    "llm-70b",
    hosts=(0, 3, 6, 9),
    compute_seconds=0.9,
    mix=(Collective("AllReduce", 6_144 * MIB), Collective("AllGather", 2_048 * MIB)),
    checkpoint_every_steps=450,
    checkpoint_seconds=6,
)
MOE = Job(
    "moe-8x22b",
    hosts=(1, 4, 7, 10),
    compute_seconds=1.2,
    mix=(Collective("AllToAll", 2_048 * MIB), Collective("AllReduce", 4_096 * MIB)),
)
VISION = Job(
    "vision-vit",
    hosts=(2, 5, 8, 11),
    compute_seconds=0.7,
    mix=(Collective("AllReduce", 512 * MIB), Collective("AllReduce", 4_096 * MIB)),
)
CANARY = Rollout(start=480, effect="median", hosts=VISION.hosts, size=0.25, end=HISTORY_SECONDS + 1_800)
# One incident that is over when the demo opens, and one that is still going on.
PAST_FAULTS = (
    Fault("pfc_storm", 200, 290, host=3, gpu=1),
    Fault("straggler", HISTORY_SECONDS - 60, HISTORY_SECONDS + 60, host=7, gpu=2, severity=0.5),
)
LIVE_FAULTS = (
    Fault("link_errors", 0, host=6, gpu=0, severity=0.9),
    Fault("congestion", 0, host=4, gpu=3, severity=0.9),
    Fault("link_degraded", 0, host=9, gpu=2, severity=0.9),
    Fault("ecmp_imbalance", 0, host=0, gpu=1, severity=0.9),
    Fault("hang", 0, host=10, gpu=1),
    Fault("link_down", 0, host=6, gpu=3),
    Fault("pfc_storm", 0, host=1, gpu=0),
    Fault("straggler", 0, host=0, gpu=3, severity=0.5),
)
FAULT_EVERY_SECONDS, FAULT_SECONDS = 300, 120


def scenario(start: datetime, seed: int) -> Scenario:
    sampling = Sampling(ports_seconds=5, gpus_seconds=5)
    return Scenario(FABRIC, (LLM, MOE, VISION), PAST_FAULTS, (CANARY,), sampling, seed, start)


def live_faults() -> Iterator[Fault]:
    """One after another, for ever."""
    for start, fault in zip(count(HISTORY_SECONDS + 180, FAULT_EVERY_SECONDS), cycle(LIVE_FAULTS)):
        yield replace(fault, start=start, end=start + FAULT_SECONDS)
