"""What the faults and the jobs' traffic do to each link, while neither changes.

Arrays are by port, for the direction that leaves it. Rates are shares of a healthy link's speed.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from tailwatch.demo.simulator.routing import HOPS, NO_HOP, Routes
from tailwatch.demo.simulator.scenario import Fault
from tailwatch.demo.simulator.wiring import Floats, Wiring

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
