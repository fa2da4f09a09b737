"""Which links the jobs' traffic crosses, and what it and the faults do to each, while neither changes.

Arrays are by port, for the direction that leaves it. Rates are shares of a healthy link's speed.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from tailwatch.demo.simulator.scenario import Collective, Fault, Job
from tailwatch.demo.simulator.wiring import Floats, Ints, Wiring

# Queue pairs that a ring connection is spread over, and peers that stand for an all-to-all, in each plane.
RING_FLOWS = 4
ALL_TO_ALL_FLOWS = 16
HOPS = 6
# An index past the last port. Arrays by port have one more cell for it, which means "no link here".
NO_HOP = -1

# A paused port passes this share of its pauses on to the ports that feed it; buffers absorb the rest.
PAUSE_PASSED_ON = 0.55
# Congestion control sheds most overload. This share of what is too much ends as pauses upstream.
OVERLOAD_AS_PAUSE = 0.12
# Go-back-N resends this share of a link's traffic at full severity.
RESENT_AT_WORST = 0.75
# Storage traffic at full severity offers this many times a link's speed, and keeps this share of the link.
CROSS_DEMAND = 2.0
CROSS_CARRIED = 0.8


@dataclass(frozen=True)
class Routes:
    # By rank, flow and hop: the port that the flow leaves by.
    hops: Ints
    # By port: the bytes that leave it for each byte that a rank sends.
    share: Floats


def is_ring(collective: Collective) -> bool:
    return collective.op != "AllToAll"


def gpus_of(job: Job, wiring: Wiring) -> Ints:
    """The job's GPUs in rank order. Neighbouring hosts are far apart, so that rings cross the upper tiers."""
    fabric = wiring.fabric
    hosts = np.array(sorted(job.hosts))
    pod, leaf = np.divmod(wiring.leaf_of[hosts * fabric.gpus_per_host], wiring.leaves_per_pod)
    hosts = hosts[np.lexsort((pod, leaf, hosts % fabric.hosts_per_leaf))]
    return np.ravel(hosts[:, None] * fabric.gpus_per_host + np.arange(fabric.gpus_per_host))


def route(wiring: Wiring, gpus: Ints, ring: bool, faults: Mapping[Fault, float]) -> Routes:
    """Route by the destination's place on its leaf, which is even until a fault disturbs it."""
    fabric = wiring.fabric
    count = min(fabric.uplinks, RING_FLOWS) if ring else ALL_TO_ALL_FLOWS
    rank, plane, flow = np.indices((len(gpus), fabric.planes, count)).reshape(3, len(gpus), -1)
    other_hosts = len(gpus) // fabric.gpus_per_host - 1
    shift = fabric.gpus_per_host if ring else (1 + flow % other_hosts) * fabric.gpus_per_host + flow // 4
    source, target = gpus[rank], gpus[(rank + shift) % len(gpus)]
    spine = (wiring.slot_of[target] + flow * max(1, fabric.uplinks // count)) % fabric.uplinks
    core = wiring.leaf_of[target] % wiring.leaves_per_pod
    for fault, level in faults.items():
        if fault.cause == "ecmp_imbalance":
            leaving = (wiring.leaf_of[source] == wiring.leaf_of[wiring.gpu_of(fault)]) & (plane == fault.plane)
            spine = np.where(leaving & _spread_evenly(leaving & (spine != 0), level), 0, spine)
    hops = _hops(wiring, source, target, plane, spine, core)
    for fault in (fault for fault in faults if fault.cause == "link_down"):
        lost = (hops // 2 == wiring.port_of(fault) // 2).any(axis=2)
        if fault.link_tier == 0:
            plane = np.where(lost, (plane + 1) % fabric.planes, plane)
        else:
            spine = np.where(lost, (spine + 1) % fabric.uplinks, spine)
        hops = _hops(wiring, source, target, plane, spine, core)
    crossings = np.bincount(hops[hops != NO_HOP], minlength=wiring.port_count + 1)
    return Routes(hops, crossings / hops.shape[1])


def _spread_evenly(among: np.typing.NDArray[np.bool_], share: float) -> np.typing.NDArray[np.bool_]:
    position = np.cumsum(among).reshape(among.shape)
    return np.asarray(among & (np.ceil(position * share) > np.ceil((position - 1) * share)))


def _hops(wiring: Wiring, source: Ints, target: Ints, plane: Ints, spine: Ints, core: Ints) -> Ints:
    near, far = wiring.leaf_of[source], wiring.leaf_of[target]
    near_pod, far_pod = near // wiring.leaves_per_pod, far // wiring.leaves_per_pod
    leaves_host = source // wiring.fabric.gpus_per_host != target // wiring.fabric.gpus_per_host
    leaves_leaf, leaves_pod = leaves_host & (near != far), leaves_host & (near_pod != far_pod)
    hops = (
        (leaves_host, wiring.nic(plane, source)),
        (leaves_leaf, wiring.uplink(plane, near, spine)),
        (leaves_pod, wiring.core_link(plane, near_pod, spine, core)),
        (leaves_pod, wiring.core_link(plane, far_pod, spine, core) + 1),
        (leaves_leaf, wiring.uplink(plane, far, spine) + 1),
        (leaves_host, wiring.nic(plane, target) + 1),
    )
    return np.stack([np.where(crossed, port, NO_HOP) for crossed, port in hops], axis=2)


@dataclass(frozen=True)
class Traffic:
    """One job's rings, or its all-to-all."""

    job: str
    routes: Routes
    # The share of its time that the job would spend sending this on an empty fabric.
    duty: float


class Network:
    def __init__(self, wiring: Wiring, traffic: Mapping[tuple[str, bool], Traffic], faults: Mapping[Fault, float]):
        self.traffic = traffic
        self._wiring = wiring
        size = wiring.port_count + 1
        self.speed, self.up = np.ones(size), np.ones(size, dtype=bool)
        self.corrupted, self.light_lost_db = np.zeros(size), np.zeros(size)
        self.cross_demand, self.cross_carried, self.storm = np.zeros(size), np.zeros(size), np.zeros(size)
        for fault, level in faults.items():
            self._apply(fault, level)
        self._capacity = self.speed * (1 - RESENT_AT_WORST * self.corrupted)
        self._mean_load = {key: self._line_share(one) * one.duty for key, one in traffic.items()}
        self._all_load = sum(self._mean_load.values(), np.zeros(size))
        # What is offered over what fits, at the busiest moment of a step.
        self.overload: Floats = self.cross_demand / self._capacity
        for one in traffic.values():
            self.overload = np.maximum(self.overload, (one.routes.share > 0) * self._demand(one) / self._capacity)
        self.storm_paused = self._spread(self.storm)
        # Paused share of the time in which the port has traffic to send.
        self.busy_paused = self._spread(np.zeros(size), OVERLOAD_AS_PAUSE * (1 - 1 / np.maximum(self.overload, 1)))

    def stretch(self, key: tuple[str, bool]) -> Floats:
        """By rank: how many times longer than at line rate its slowest flow takes. Infinite over a dead link."""
        one = self.traffic[key]
        by_port = self._demand(one) / (self._capacity * (1 - self.storm_paused) * (1 - self.busy_paused))
        by_port[~self.up] = np.inf
        by_port[NO_HOP] = 1.0
        return np.asarray(np.maximum(by_port[one.routes.hops].max(axis=(1, 2)), 1.0))

    def _line_share(self, one: Traffic) -> Floats:
        return one.routes.share * self._wiring.fabric.planes

    def _demand(self, one: Traffic) -> Floats:
        own = sum(load for (job, _), load in self._mean_load.items() if job == one.job)
        return self._line_share(one) + self._all_load - own + self.cross_demand

    def _apply(self, fault: Fault, level: float) -> None:
        lower = self._wiring.port_of(fault)
        upper, both = lower + 1, [lower, lower + 1]
        if fault.cause == "pfc_storm":
            self.storm[upper] = min(level, 0.95)
        elif fault.cause == "link_down":
            self.up[both] = False
        elif fault.cause == "link_errors":
            self.corrupted[lower] = level
            self.light_lost_db[upper] = 7 * level
        elif fault.cause == "link_degraded":
            self.speed[both] = 1.0 if level < 0.2 else 0.5 if level < 0.8 else 0.25
            self.light_lost_db[upper] = 4 * level
        elif fault.cause == "congestion":
            self._add_cross_traffic(fault, upper if fault.link_tier == 0 else lower, level)

    def _add_cross_traffic(self, fault: Fault, port: int, level: float) -> None:
        self.cross_demand[port] += CROSS_DEMAND * level
        self.cross_carried[port] += CROSS_CARRIED * level
        if fault.link_tier == 0:
            wiring, spines = self._wiring, np.arange(self._wiring.fabric.uplinks)
            feeders = wiring.uplink(np.array(fault.plane), wiring.leaf_of[[wiring.gpu_of(fault)]], spines) + 1
            self.cross_carried[feeders] += CROSS_CARRIED * level / len(feeders)

    def _spread(self, paused: Floats, backlog: Floats | None = None) -> Floats:
        """Walk each flow backwards: a port that is paused, or has a backlog, pauses the ports that feed it."""
        paused = paused.copy()
        pressure = np.zeros_like(paused) if backlog is None else backlog
        for one in self.traffic.values():
            flows = one.routes.hops.reshape(-1, HOPS)
            flows = flows[(paused + pressure > 0)[flows].any(axis=1)]
            passed_on = np.zeros(len(flows))
            for port in flows.T[::-1]:
                crossed = port != NO_HOP
                np.maximum.at(paused, port[crossed], passed_on[crossed])
                passed_on = np.where(crossed, np.maximum(PAUSE_PASSED_ON * paused[port], pressure[port]), passed_on)
        return paused
