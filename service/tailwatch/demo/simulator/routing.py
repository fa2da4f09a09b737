"""Which links a job's traffic crosses."""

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
