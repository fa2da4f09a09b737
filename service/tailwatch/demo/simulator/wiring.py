"""A fabric's ports and cables. A port's number also stands for the direction of its link that leaves it."""

import math

import numpy as np
import polars as pl
from numpy.typing import NDArray

from tailwatch.demo.simulator.scenario import Fabric, Fault

Ints = NDArray[np.int64]
Floats = NDArray[np.float64]


class Wiring:
    """Link `n` has port `2n` at its lower end and `2n + 1` at its upper end. GPUs are numbered host by host."""

    def __init__(self, fabric: Fabric) -> None:
        self.fabric = fabric
        host, local = np.divmod(np.arange(fabric.gpus), fabric.gpus_per_host)
        unit, place = np.divmod(host, fabric.hosts_per_leaf)
        self.leaf_of: Ints = unit * fabric.gpus_per_host + local if fabric.rails else unit
        self.slot_of: Ints = place if fabric.rails else place * fabric.gpus_per_host + local
        self.leaves = int(self.leaf_of.max()) + 1
        self.leaves_per_pod = fabric.leaves_per_pod if fabric.tiers == 3 else self.leaves
        self.pods = math.ceil(self.leaves / self.leaves_per_pod)
        self._first_uplink = fabric.planes * fabric.gpus
        self._first_core_link = self._first_uplink + fabric.planes * self.leaves * fabric.uplinks
        width = max(2, len(str(fabric.hosts - 1)))
        self.host_names = pl.Series([f"node{number:0{width}}" for number in range(fabric.hosts)])
        tiers = [self._host_links(), self._uplinks(), *([self._core_links()] if fabric.tiers == 3 else [])]
        self.links = pl.concat(tiers, how="diagonal").with_columns(speed_gbps=pl.lit(float(fabric.speed_gbps)))
        self.port_count = 2 * self.links.height
        number = np.arange(self.port_count)
        self.peer: Ints = number ^ 1
        self.is_nic = (number < 2 * self._first_uplink) & (number % 2 == 0)
        ends = [self.links.select(device=f"{end}_device", port=f"{end}_port") for end in "ab"]
        self.ports = pl.concat(ends)[number // 2 + number % 2 * self.links.height]

    def nic(self, plane: Ints, gpu: Ints) -> Ints:
        return np.asarray(2 * (plane * self.fabric.gpus + gpu))

    def uplink(self, plane: Ints, leaf: Ints, spine: Ints) -> Ints:
        return np.asarray(2 * (self._first_uplink + (plane * self.leaves + leaf) * self.fabric.uplinks + spine))

    def core_link(self, plane: Ints, pod: Ints, spine: Ints, core: Ints) -> Ints:
        spine_number = (plane * self.pods + pod) * self.fabric.uplinks + spine
        return np.asarray(2 * (self._first_core_link + spine_number * self.leaves_per_pod + core))

    def gpu_of(self, fault: Fault) -> int:
        return fault.host * self.fabric.gpus_per_host + fault.gpu

    def port_of(self, fault: Fault) -> int:
        """The lower end of the fault's link."""
        plane, gpu, first = np.array([fault.plane]), np.array([self.gpu_of(fault)]), np.array([0])
        pod, place = np.divmod(self.leaf_of[gpu], self.leaves_per_pod)
        choices = (
            self.nic(plane, gpu),
            self.uplink(plane, self.leaf_of[gpu], first),
            self.core_link(plane, pod, first, place),
        )
        return int(choices[fault.link_tier][0])

    def _switch(self, role: str, plane: Ints, number: Ints) -> pl.Series:
        prefix = pl.Series(["a-", "b-"] if self.fabric.planes == 2 else [""]).gather(plane)
        return prefix + role + pl.Series(number).cast(pl.String).str.zfill(2)

    def _switch_port(self, number: Ints) -> pl.Series:
        return ("Ethernet" if self.fabric.transport == "roce" else "") + pl.Series(number + 1).cast(pl.String)

    def _plane_names(self, plane: Ints) -> pl.Series:
        return pl.Series(["a", "b"] if self.fabric.planes == 2 else [None], dtype=pl.String).gather(plane)

    def _host_links(self) -> pl.DataFrame:
        plane, gpu = np.indices((self.fabric.planes, self.fabric.gpus)).reshape(2, -1)
        host, local = np.divmod(gpu, self.fabric.gpus_per_host)
        links = pl.DataFrame(
            {
                "a_device": self.host_names.gather(host),
                "a_port": "mlx5_" + pl.Series(local * self.fabric.planes + plane).cast(pl.String),
                "b_device": self._switch("leaf", plane, self.leaf_of[gpu]),
                "b_port": self._switch_port(self.slot_of[gpu]),
                "plane": self._plane_names(plane),
                "gpu": local,
            }
        )
        return links.with_columns(rail=pl.col("gpu").cast(pl.String)) if self.fabric.rails else links

    def _uplinks(self) -> pl.DataFrame:
        plane, leaf, spine = np.indices((self.fabric.planes, self.leaves, self.fabric.uplinks)).reshape(3, -1)
        pod, place = np.divmod(leaf, self.leaves_per_pod)
        return pl.DataFrame(
            {
                "a_device": self._switch("leaf", plane, leaf),
                "a_port": self._switch_port(self.slot_of.max() + 1 + spine),
                "b_device": self._switch("spine", plane, pod * self.fabric.uplinks + spine),
                "b_port": self._switch_port(place),
                "plane": self._plane_names(plane),
            }
        )

    def _core_links(self) -> pl.DataFrame:
        shape = (self.fabric.planes, self.pods, self.fabric.uplinks, self.leaves_per_pod)
        plane, pod, spine, core = np.indices(shape).reshape(4, -1)
        return pl.DataFrame(
            {
                "a_device": self._switch("spine", plane, pod * self.fabric.uplinks + spine),
                "a_port": self._switch_port(self.leaves_per_pod + core),
                "b_device": self._switch("core", plane, spine * self.leaves_per_pod + core),
                "b_port": self._switch_port(pod),
                "plane": self._plane_names(plane),
            }
        )
