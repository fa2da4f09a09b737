"""The fabric's tiers, and which links a group of GPUs can send over."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import cached_property

import polars as pl

Port = tuple[str, str]
# A host and one of its GPUs, or None where the data does not say which.
Worker = tuple[str, int | None]

# Names that only a host's network interface has.
NIC_NAME = re.compile(r"(mlx\d|hfi\d|bnxt_re|irdma|rdma|roce|efa|cxi|ionic|hsn|ibp?\d|en[opsP]\d)")


@dataclass(frozen=True)
class Footprint:
    """Where a group's traffic enters the fabric."""

    nics: frozenset[Port]
    leaves: frozenset[str]


class Topology:
    """Hosts are tier 0 and each switch is one above its lowest neighbour. Traffic goes up only as far as it must,
    so this serves two and three tiers, rails and separate planes alike.
    """

    def __init__(self, cabling: pl.DataFrame, hosts: Collection[str]) -> None:
        """`cabling` is as `cabling_at` gives it. `hosts` are devices known to run jobs."""
        self.cabling = cabling
        self._known_hosts = frozenset(hosts)
        self._ports: defaultdict[str, dict[str, Port]] = defaultdict(dict)
        self._gpus: dict[Port, int] = {}
        columns = ("device", "port", "peer_device", "peer_port", "gpu")
        for device, port, peer_device, peer_port, gpu in cabling.select(columns).iter_rows():
            self._ports[device][port] = (peer_device, peer_port)
            if gpu is not None:
                self._gpus[device, port] = gpu
        self._beneath: dict[str, frozenset[str]] = {}

    def peer(self, port: Port) -> Port | None:
        return self._ports.get(port[0], {}).get(port[1])

    def ports_of(self, device: str) -> list[Port]:
        return [(device, port) for port in self._ports.get(device, ())]

    def gpu_of(self, nic: Port) -> int | None:
        return self._gpus.get(nic)

    def is_host(self, device: str) -> bool:
        return device in self._hosts

    def is_uplink(self, port: Port) -> bool:
        """From a switch to a higher one."""
        peer = self.peer(port)
        return peer is not None and 0 < self.tiers.get(port[0], 0) < self.tiers.get(peer[0], 0)

    def faces_host(self, port: Port) -> bool:
        peer = self.peer(port)
        return peer is not None and self.is_host(peer[0])

    def nics(self, worker: Worker) -> list[Port]:
        """The NICs that cabling gives this GPU. Where it gives none, any NIC that serves GPUs may be the one."""
        host, gpu = worker
        ports = self.ports_of(host)
        serving = [port for port in ports if port in self._gpus]
        return [port for port in serving if self._gpus[port] == gpu] or serving or ports

    def footprint(self, workers: Iterable[Worker]) -> Footprint:
        """A group within one host uses no NIC."""
        members = set(workers)
        spread = len({host for host, _ in members}) > 1
        nics = frozenset(nic for worker in members for nic in self.nics(worker)) if spread else frozenset()
        return Footprint(nics, frozenset(self._ports[device][port][0] for device, port in nics))

    def crosses(self, footprint: Footprint, port: Port) -> bool:
        """Whether the group's traffic can use this port's link, in either direction."""
        peer = self.peer(port)
        if peer is None:
            return False
        if self.is_host(port[0]) or self.is_host(peer[0]):
            return port in footprint.nics or peer in footprint.nics
        lower = min(port[0], peer[0], key=lambda device: (self.tiers.get(device, 0), device))
        inside = self._leaves_beneath(lower)
        plane = self._planes[lower]
        return not inside.isdisjoint(footprint.leaves) and any(
            leaf not in inside and self._planes.get(leaf) == plane for leaf in footprint.leaves
        )

    @cached_property
    def _hosts(self) -> frozenset[str]:
        kinds = dict(self.cabling.select("device", "kind").drop_nulls().iter_rows())
        named = self._known_hosts | {
            device
            for device, ports in self._ports.items()
            if kinds.get(device) == "host" or (device not in kinds and all(map(NIC_NAME.match, ports)))
        }
        # Storage and other hosts that run no job: one cable, to a switch that serves hosts.
        leaves = {peer for host in named for peer, _ in self._ports.get(host, {}).values()} - named
        return named | {
            device
            for device, ports in self._ports.items()
            if len(ports) == 1 and device not in kinds and device not in leaves and self._neighbours(device) <= leaves
        }

    @cached_property
    def tiers(self) -> dict[str, int]:
        tiers = dict.fromkeys(self._hosts, 0)
        frontier, tier = set(tiers), 0
        while frontier := {peer for device in frontier for peer in self._neighbours(device)} - tiers.keys():
            tier += 1
            tiers |= dict.fromkeys(frontier, tier)
        return tiers

    @cached_property
    def _planes(self) -> dict[str, str]:
        """Each switch's connected part of the fabric. Hosts do not forward, so they join no two planes."""
        planes: dict[str, str] = {}
        for first in sorted(self._ports.keys() - self._hosts):
            frontier = {first} - planes.keys()
            while frontier:
                planes |= dict.fromkeys(frontier, first)
                reached = {peer for device in frontier for peer in self._neighbours(device)}
                frontier = {peer for peer in reached if peer not in planes and peer not in self._hosts}
        return planes

    def _neighbours(self, device: str) -> set[str]:
        return {peer for peer, _ in self._ports.get(device, {}).values()}

    def _leaves_beneath(self, switch: str) -> frozenset[str]:
        if switch not in self._beneath:
            tier = self.tiers.get(switch, 0)
            lower = [peer for peer in self._neighbours(switch) if 0 < self.tiers.get(peer, 0) < tier]
            self._beneath[switch] = frozenset([switch] if tier == 1 else ()).union(*map(self._leaves_beneath, lower))
        return self._beneath[switch]
