"""The fabric at one time: its hosts, its tiers of switches, its links, and what a group of GPUs can cross."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import polars as pl

from tailwatch_pipelines.fabric.cabling import End, Port
from tailwatch_pipelines.fabric.hosts import data_links, find_compute_hosts, find_hosts, is_unnamed
from tailwatch_pipelines.records import FLAG, REAL, TEXT

# A host and one of its GPUs, or None where the data does not say which.
Worker = tuple[str, int | None]

LEAF = 1
PORTS_SCHEMA = {
    **dict.fromkeys(("device", "port", "peer_device", "peer_port", "rail"), TEXT),
    "cabled_gbps": REAL,
    **dict.fromkeys(("is_nic", "is_uplink", "serves_gpus"), FLAG),
}


@dataclass(frozen=True)
class Footprint:
    """Where a group's traffic enters the fabric."""

    nics: frozenset[Port]
    leaves: frozenset[str]


class Fabric:
    """Hosts are tier 0, leaves 1, spines 2. Traffic goes up only as far as it must, so this serves two and three
    tiers, rails and separate planes alike. Management networks, loops and the adapters inside switches are left out.

    One instance is shared by every analysis, so callers must not change what it returns.
    """

    def __init__(
        self,
        cabling: pl.DataFrame,
        known_hosts: Collection[str] = (),
        gpu_hosts: Collection[str] = (),
        nearest_gpus: Mapping[Port, Sequence[int]] | None = None,
    ) -> None:
        """`cabling` is as `cabling_at` gives it. `known_hosts` and `gpu_hosts` need not be cabled."""
        self.cabling = cabling
        self.ends = data_links(map(End._make, cabling.select(End._fields).iter_rows()))
        self._known_hosts = {*known_hosts, *gpu_hosts}
        # These three hold only cabled devices.
        self.hosts = find_hosts(self.ends, self._known_hosts)
        self.compute_hosts = find_compute_hosts(self.ends, self.hosts, gpu_hosts)
        self.switches = self.ends.keys() - self.hosts
        self._nearest_gpus = nearest_gpus or {}
        self.by_port = {end[:2]: end for ends in self.ends.values() for end in ends}

    def is_host(self, device: str) -> bool:
        return device in (self.hosts if device in self.ends else self._known_hosts)

    def end(self, port: Port) -> End | None:
        return self.by_port.get(port)

    def peer(self, port: Port) -> Port | None:
        end = self.by_port.get(port)
        return end[2:4] if end else None

    def ports_of(self, device: str) -> list[Port]:
        return [end[:2] for end in self.ends.get(device, ())]

    def is_uplink(self, port: Port) -> bool:
        """From a switch to a higher one."""
        peer = self.peer(port)
        return peer is not None and 0 < self.tiers.get(port[0], 0) < self.tiers.get(peer[0], 0)

    def faces_host(self, port: Port) -> bool:
        peer = self.peer(port)
        return peer is not None and peer[0] in self.hosts

    def siblings(self, port: Port) -> list[Port]:
        """The other ports that could carry this one's traffic: its switch's other uplinks, or else the parallel links
        to the same device."""
        if (own := self.end(port)) is None:
            return []
        parallel = (end for end in self.ends[own.device] if end.peer_device == own.peer_device)
        return [end[:2] for end in (self.uplinks(own.device) if self.is_uplink(port) else parallel) if end != own]

    def uplinks(self, switch: str) -> Sequence[End]:
        return self._uplinks.get(switch, ())

    def host_links(self, switch: str) -> list[End]:
        return [end for end in self.ends[switch] if end.peer_device in self.hosts]

    def links(self) -> Iterator[End]:
        """Each cable once, from its lower end."""
        return (end for end in self.by_port.values() if self._place(end.device) < self._place(end.peer_device))

    def serves_gpus(self, end: End) -> bool:
        """Whether training traffic may cross the link. An adapter without a name may be a compute host's."""
        hosts = self.hosts.intersection((end.device, end.peer_device))
        return all(host in self.compute_hosts or is_unnamed(host) for host in hosts)

    @cached_property
    def ports(self) -> pl.DataFrame:
        """One row of PORTS_SCHEMA for each cabled port. `rail` and `serves_gpus` are for NICs."""
        serving = {end for host in self.hosts for end in self.nic_links(host) if self.serves_gpus(end)}
        rows = [
            (*end[:4], end.rail if is_nic else None, end.speed_gbps, is_nic, self.is_uplink(port), end in serving)
            for port, end in self.by_port.items()
            for is_nic in [end.device in self.hosts]
        ]
        return pl.DataFrame(rows, PORTS_SCHEMA, orient="row")

    def roles(self, ports: pl.DataFrame) -> pl.DataFrame:
        """For each (device, port) of `ports`, cabled or not: its row of PORTS_SCHEMA, and `is_cabled`."""
        on_host = pl.col("device").is_in([name for name in ports["device"].unique() if self.is_host(name)])
        known = ports.select("device", "port").join(self.ports, on=["device", "port"], how="left")
        return known.with_columns(
            pl.col("is_uplink", "serves_gpus").fill_null(False),
            is_nic=on_host,
            is_cabled=pl.col("peer_device").is_not_null(),
        )

    # GPUs and their NICs: by what the cabling and the hosts say, and never by matching numbers.

    def gpu_of(self, nic: Port) -> int | None:
        end = self.by_port.get(nic)
        return end.gpu if end else None

    def gpus_of(self, nic: End) -> Sequence[int]:
        return [nic.gpu] if nic.gpu is not None else self._nearest_gpus.get(nic[:2], [])

    def all_nic_links(self, host: str) -> list[End]:
        return [end for end in self.ends[host] if end.peer_device in self.switches] if host in self.hosts else []

    def known_nic_links(self, host: str, gpu: int | None) -> list[End]:
        """The NICs that a GPU is known to use. A host's only NIC serves all its GPUs."""
        nics = self.all_nic_links(host)
        if len(nics) == 1 and not self.gpus_of(nics[0]):
            return nics
        return [nic for nic in nics if gpu in self.gpus_of(nic)]

    def nic_links(self, host: str, gpu: int | None = None) -> list[End]:
        """The NICs that a GPU may use: those that it is known to, or else each that any GPU of the host may use."""
        nics = self.all_nic_links(host)
        return self.known_nic_links(host, gpu) or [nic for nic in nics if self.gpus_of(nic)] or nics

    def nics(self, worker: Worker) -> list[Port]:
        return [nic[:2] for nic in self.nic_links(*worker)]

    # What a group's traffic can cross.

    def footprint(self, workers: Iterable[Worker]) -> Footprint:
        """A group within one host uses no NIC."""
        members = set(workers)
        spread = len({host for host, _ in members}) > 1
        nics = [nic for worker in members for nic in self.nic_links(*worker)] if spread else []
        return Footprint(frozenset(nic[:2] for nic in nics), frozenset(nic.peer_device for nic in nics))

    def crosses(self, footprint: Footprint, port: Port) -> bool:
        """Whether the group's traffic can use this port's link, in either direction."""
        peer = self.peer(port)
        if peer is None:
            return False
        if port[0] in self.hosts or peer[0] in self.hosts:
            return port in footprint.nics or peer in footprint.nics
        return self._passes_on(min(port[0], peer[0], key=self._place), footprint.leaves)

    def uplinks_between(self, leaves: Collection[str]) -> list[End]:
        """The uplinks that traffic between these leaves may climb."""
        return [end for switch in sorted(self._climbing(leaves)) for end in self.uplinks(switch)]

    def switches_between(self, leaves: Collection[str]) -> set[str]:
        """These leaves, and the switches that traffic between them may cross."""
        climbing = self._climbing(leaves)
        crossed = {*leaves, *(upper for switch in climbing for upper in self._above.get(switch, ()))}
        tops = {self._planes[switch] for switch in crossed - climbing}
        # In a ring or a mesh no switch is above all the leaves, and any may lie on the way.
        meshes = {self._planes[leaf] for leaf in leaves} - tops
        return crossed.union(switch for switch in (self.switches if meshes else ()) if self._planes[switch] in meshes)

    def _climbing(self, leaves: Collection[str]) -> set[str]:
        climbing: set[str] = set()
        level = set(leaves)
        while level := {switch for switch in level if self._passes_on(switch, leaves)}:
            climbing |= level
            level = {upper for switch in level for upper in self._above.get(switch, ())}
        return climbing

    def _passes_on(self, switch: str, leaves: Collection[str]) -> bool:
        """Whether some of the leaves are beneath the switch, and others of its plane are not."""
        inside, plane = self._beneath.get(switch, frozenset()), self._planes[switch]
        return not inside.isdisjoint(leaves) and any(
            leaf not in inside and self._planes.get(leaf) == plane for leaf in leaves
        )

    # The shape.

    @cached_property
    def tiers(self) -> dict[str, int]:
        """Counted up from the leaves of compute hosts. A switch that no host can reach has none."""
        by_compute = self._tiers_above(self._leaves_of(self.compute_hosts))
        beneath = self._leaves_beneath(by_compute)

        def joins_leaves(switch: str) -> bool:
            lower = [beneath[peer] for peer in self._neighbours[switch] if by_compute[peer] < by_compute[switch]]
            return any(lower[0].isdisjoint(other) for other in lower[1:])

        # Storage and management hosts make a switch a leaf only if compute traffic has no need of it.
        needed = {switch: tier for switch, tier in by_compute.items() if tier == LEAF or joins_leaves(switch)}
        leaves = {switch for switch, tier in needed.items() if tier == LEAF}
        leaves |= self._leaves_of(self.hosts) - needed.keys()
        return dict.fromkeys(self.hosts, 0) | self._tiers_above(leaves) | needed

    @cached_property
    def leaves(self) -> list[str]:
        return sorted(switch for switch, tier in self.tiers.items() if tier == LEAF)

    @cached_property
    def groups(self) -> dict[str, str]:
        """Sibling switches share the switches above them, directly or through one another. Each maps to the first."""
        below: defaultdict[str, set[str]] = defaultdict(set)
        for switch, uppers in self._above.items():
            for upper in uppers:
                below[upper].add(switch)
        return _components({switch: set().union(*map(below.__getitem__, ups)) for switch, ups in self._above.items()})

    def _leaves_of(self, hosts: Collection[str]) -> set[str]:
        attached = Counter(nic.peer_device for host in hosts for nic in self.all_nic_links(host))

        def is_spine(switch: str) -> bool:
            # A spine with a stray host: several of its neighbours, and most of those with hosts, have more hosts.
            others = [attached[peer] for peer in self._neighbours[switch] if peer in attached]
            fuller = sum(count > attached[switch] for count in others)
            return fuller > 1 and 2 * fuller > len(others)

        return {switch for switch in attached if not is_spine(switch)}

    def _tiers_above(self, leaves: set[str]) -> dict[str, int]:
        tiers: dict[str, int] = {}
        level, tier = leaves, LEAF
        while level:
            tiers |= dict.fromkeys(level, tier)
            level, tier = {peer for switch in level for peer in self._neighbours[switch]} - tiers.keys(), tier + 1
        return tiers

    def _leaves_beneath(self, tiers: Mapping[str, int]) -> dict[str, frozenset[str]]:
        beneath: dict[str, frozenset[str]] = {}
        for switch in sorted(self.switches.intersection(tiers), key=tiers.__getitem__):
            lower = (beneath[peer] for peer in self._neighbours[switch] if tiers[peer] < tiers[switch])
            beneath[switch] = frozenset([switch] if tiers[switch] == LEAF else ()).union(*lower)
        return beneath

    def _place(self, device: str) -> tuple[int, str]:
        return self.tiers.get(device, 0), device

    @cached_property
    def _neighbours(self) -> dict[str, set[str]]:
        """The switches that each switch is cabled to."""
        return {switch: {end.peer_device for end in self.ends[switch]} - self.hosts for switch in self.switches}

    @cached_property
    def _uplinks(self) -> dict[str, list[End]]:
        return {
            switch: [end for end in self.ends[switch] if self.tiers.get(end.peer_device, 0) > tier]
            for switch, tier in self.tiers.items()
            if tier
        }

    @cached_property
    def _above(self) -> dict[str, set[str]]:
        return {switch: {end.peer_device for end in ends} for switch, ends in self._uplinks.items()}

    @cached_property
    def _beneath(self) -> dict[str, frozenset[str]]:
        return self._leaves_beneath(self.tiers)

    @cached_property
    def _planes(self) -> dict[str, str]:
        """Each switch's connected part of the fabric. Hosts do not forward, so they join no two planes."""
        return _components(self._neighbours)


def _components(neighbours: Mapping[str, set[str]]) -> dict[str, str]:
    """Each node, mapped to the first name in its connected part of the graph."""
    parts: dict[str, str] = {}
    for first in sorted(neighbours):
        level = {first} - parts.keys()
        while level:
            parts |= dict.fromkeys(level, first)
            level = {peer for node in level for peer in neighbours[node] if peer not in parts}
    return parts
