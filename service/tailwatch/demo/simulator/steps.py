"""The timing of a job's steps. Arrays are by step and rank; times are seconds since the step began."""

from dataclasses import dataclass

import numpy as np

from tailwatch.demo.simulator.routing import is_ring
from tailwatch.demo.simulator.scenario import Collective, Fabric
from tailwatch.demo.simulator.wiring import Floats

PAYLOAD_SHARE = 0.92
HOP_LATENCY_SECONDS = 8e-6
# The share of collectives that a rollout with a bad tail stalls.
STALLED_SHARE = 1 / 16


@dataclass(frozen=True)
class Conditions:
    """By rank: factors on compute, on transfers (by `is_ring`), and what a stall adds to a transfer."""

    compute: Floats
    stretch: dict[bool, Floats]
    stall: Floats


@dataclass(frozen=True)
class Noise:
    """The chance in one collective of each step, drawn apart from the faults so that their cost can be measured."""

    compute_seconds: Floats
    # By step and communicator.
    transfer_seconds: Floats
    stalls: Floats
    exit_seconds: Floats


@dataclass(frozen=True)
class Timing:
    entered: Floats
    finished: Floats
    computed: Floats


def communicators(collective: Collective, fabric: Fabric) -> int:
    return fabric.gpus_per_host if is_ring(collective) else 1


def wire_bytes(collective: Collective, nranks: int) -> float:
    """What each rank sends."""
    return collective.bytes * (nranks - 1) / nranks * (2 if collective.op == "AllReduce" else 1)


def ideal_seconds(collective: Collective, ranks: int, fabric: Fabric) -> float:
    nranks = ranks // communicators(collective, fabric)
    bytes_per_second = fabric.speed_gbps * 1e9 / 8 * fabric.planes * PAYLOAD_SHARE
    return wire_bytes(collective, nranks) / bytes_per_second + HOP_LATENCY_SECONDS * nranks


def draw_noise(
    random: np.random.Generator, compute_seconds: Floats, transfer_seconds: Floats, ranks: int, comms: int
) -> Noise:
    """Small jitter everywhere, and heavy tails: a rank that collects garbage, a transfer that meets a burst."""
    steps = len(compute_seconds)
    compute = compute_seconds[:, None] * (1 + 0.006 * random.standard_exponential((steps, ranks)))
    late = np.flatnonzero(random.random(steps) < 0.01)
    compute[late, random.integers(ranks, size=len(late))] *= 1 + 0.15 * random.pareto(2.5, len(late))
    bursts = (random.random((steps, comms)) < 0.04) * 0.12 * random.pareto(2.5, (steps, comms))
    transfer = transfer_seconds[:, None] * (random.lognormal(0, 0.015, (steps, comms)) + bursts)
    stalls = (random.random((steps, comms)) < STALLED_SHARE) * random.uniform(0.7, 1.3, (steps, comms))
    return Noise(compute, transfer, stalls, 0.004 * transfer_seconds[:, None] * random.random((steps, ranks)))


def time_steps(mix: tuple[Collective, ...], noises: list[Noise], conditions: Conditions) -> list[Timing]:
    """A transfer begins at the last arrival, and runs at the pace of the communicator's slowest flow."""
    timings: list[Timing] = []
    for collective, noise in zip(mix, noises, strict=True):
        steps, comms = noise.transfer_seconds.shape
        computed = noise.compute_seconds * conditions.compute
        entered = timings[-1].finished + computed if timings else computed
        stretch = conditions.stretch[is_ring(collective)].reshape(-1, comms).max(axis=0)
        stall = conditions.stall.reshape(-1, comms).max(axis=0)
        transfer = noise.transfer_seconds * stretch * (1 + noise.stalls * stall)
        done = entered.reshape(steps, -1, comms).max(axis=1) + transfer
        timings.append(Timing(entered, np.tile(done, entered.shape[1] // comms) + noise.exit_seconds, computed))
    return timings
