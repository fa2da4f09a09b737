"""What happens to the demo's simulated cluster. What Tailwatch makes of it is worked out from the telemetry alone."""

from collections.abc import Iterator
from dataclasses import replace
from datetime import datetime, timedelta
from itertools import count, cycle

from tailwatch.demo import logs
from tailwatch.demo.simulator import Collective, Fabric, Fade, Fault, Job, Rollout, Sampling, Scenario
from tailwatch.demo.simulator.scenario import NEVER

MIB = 2**20
# A fade shows once four of the clock's five-minute steps are over, and the history may begin anywhere in the first.
HISTORY_SECONDS = 1_260

FABRIC = Fabric(hosts=12, gpus_per_host=4, hosts_per_leaf=6, uplinks=3)
# Tensor parallel within each host, and data parallel along the rails.
LLM = Job(
    "llm-70b",
    hosts=(0, 3, 6, 9),
    compute_seconds=0.9,
    mix=(Collective("AllGather", 2_048 * MIB, within_host=True), Collective("AllReduce", 8_192 * MIB)),
    checkpoint_every_steps=450,
    checkpoint_seconds=6,
)
# A GPU falls off the bus, the other ranks time out, and the job is requeued without that host.
DEAD_GPU = Fault("hang", 940, 1_070, host=10, gpu=1)
DEAD_HOST, DEAD_RANK, TIMEOUT_SECONDS = "node10", 13, 120
MOE = Job(
    "moe-8x22b",
    hosts=(1, 4, 7, 10),
    end=DEAD_GPU.end,
    state="FAILED",
    compute_seconds=1.2,
    mix=(Collective("AllToAll", 2_048 * MIB), Collective("AllReduce", 4_096 * MIB)),
)
REQUEUED = replace(MOE, hosts=(1, 4, 7), start=MOE.end + 40, end=NEVER, state=None)
VISION = Job(
    "vision-vit",
    hosts=(2, 5, 8, 11),
    compute_seconds=0.7,
    mix=(Collective("AllReduce", 512 * MIB), Collective("AllReduce", 4_096 * MIB)),
)
CANARY = Rollout(start=840, effect="median", hosts=VISION.hosts, size=0.25, end=HISTORY_SECONDS + 1_800)
OPTIC = Fade(360, HISTORY_SECONDS, host=4, gpu=1, lost_db=6.5)
# Two incidents that are over when the demo opens, and one that is still going on.
PAST_FAULTS = (
    Fault("pfc_storm", 560, 650, host=7, gpu=1),
    DEAD_GPU,
    Fault("straggler", HISTORY_SECONDS - 60, HISTORY_SECONDS + 60, host=6, gpu=2, severity=0.5),
)
LIVE_FAULTS = (
    Fault("link_errors", 0, host=6, gpu=0, severity=0.9),
    Fault("congestion", 0, host=4, gpu=3, severity=0.9),
    Fault("link_degraded", 0, host=9, gpu=2, severity=0.9),
    Fault("ecmp_imbalance", 0, host=0, gpu=1, severity=0.9),
    Fault("hang", 0, host=7, gpu=1),
    Fault("link_down", 0, host=6, gpu=3),
    Fault("pfc_storm", 0, host=1, gpu=0),
    Fault("straggler", 0, host=0, gpu=3, severity=0.5),
)
FAULT_EVERY_SECONDS, FAULT_SECONDS = 300, 120


def scenario(start: datetime, seed: int) -> Scenario:
    sampling = Sampling(ports_seconds=5, gpus_seconds=5)
    return Scenario(FABRIC, (LLM, MOE, REQUEUED, VISION), PAST_FAULTS, (CANARY,), sampling, seed, start, (OPTIC,))


def printed(start: datetime) -> list[tuple[float, bytes, str | None]]:
    """The logs of the job that dies, each with the second at which it is written, and its job."""
    died, ranks = start + timedelta(seconds=DEAD_GPU.start), len(MOE.hosts) * FABRIC.gpus_per_host
    hosts = [f"node{host:02}" for host in MOE.hosts]
    return [
        (0, logs.start_log(start, hosts, FABRIC.gpus_per_host), MOE.name),
        (DEAD_GPU.start, logs.kernel_log(died, DEAD_HOST, DEAD_GPU.gpu), None),
        (DEAD_GPU.start + TIMEOUT_SECONDS, logs.job_log(died, TIMEOUT_SECONDS, ranks, DEAD_RANK), MOE.name),
    ]


def live_faults() -> Iterator[Fault]:
    """One after another, for ever."""
    for start, fault in zip(count(HISTORY_SECONDS + 180, FAULT_EVERY_SECONDS), cycle(LIVE_FAULTS)):
        yield replace(fault, start=start, end=start + FAULT_SECONDS)
