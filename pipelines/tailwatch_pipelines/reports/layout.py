"""The shape of a fabric: its hosts, its tiers of switches, and which switches are siblings."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence

import polars as pl

from tailwatch_pipelines.reports import roles
from tailwatch_pipelines.reports.roles import End

LEAF = 1


class Layout:
    """Built from `cabling_at`. Management networks, loops and the adapters inside switches are left out."""

    def __init__(self, cabling: pl.DataFrame, gpu_hosts: Collection[str] = ()) -> None:
        self.ends = _fabric_ends(map(End._make, cabling.select(End._fields).iter_rows()))
        self.hosts = roles.find_hosts(self.ends, gpu_hosts)
        self.compute_hosts = roles.find_compute_hosts(self.ends, self.hosts, gpu_hosts)
        self.switches = self.ends.keys() - self.hosts
        # Hosts are tier 0, leaves 1, spines 2. A switch that no host can reach has none.
        self.tier = self._tiers()
        self.leaves = sorted(switch for switch in self.switches if self.tier.get(switch) == LEAF)
        self._uplinks = {
            switch: [end for end in self.ends[switch] if self.tier.get(end.peer_device, 0) > tier]
            for switch, tier in self.tier.items()
            if tier
        }
        # Switches of one tier that share switches above them, directly or through one another, by their first name.
        self.group = self._groups()

    def uplinks(self, switch: str) -> Sequence[End]:
        return self._uplinks.get(switch, ())

    def host_links(self, switch: str) -> list[End]:
        return [end for end in self.ends[switch] if end.peer_device in self.hosts]

    def nics(self, host: str) -> list[End]:
        return [end for end in self.ends[host] if end.peer_device in self.switches]

    def links(self) -> Iterator[End]:
        """Each cable once, from its lower end."""
        for device, ends in self.ends.items():
            place = (self.tier.get(device, 0), device)
            yield from (end for end in ends if place < (self.tier.get(end.peer_device, 0), end.peer_device))

    def serves_gpus(self, end: End) -> bool:
        """Whether training traffic may cross the link. An adapter without a name may be a compute host's."""
        hosts = self.hosts.intersection((end.device, end.peer_device))
        return all(host in self.compute_hosts or roles.is_unnamed(host) for host in hosts)

    def _tiers(self) -> dict[str, int]:
        attached = {switch: len(self.host_links(switch)) for switch in self.switches}

        def is_leaf(switch: str) -> bool:
            # A spine with a management host is no leaf: most of its neighbours have far more hosts than it has.
            neighbours = {end.peer_device for end in self.ends[switch]} - self.hosts
            fuller = sum(attached[other] > attached[switch] for other in neighbours)
            return attached[switch] > 0 and not (fuller > 1 and 2 * fuller > len(neighbours))

        tiers, level = dict.fromkeys(self.hosts, 0), LEAF
        frontier = set(filter(is_leaf, self.switches))
        while frontier:
            tiers |= dict.fromkeys(frontier, level)
            frontier = {end.peer_device for switch in frontier for end in self.ends[switch]} - tiers.keys()
            level += 1
        return tiers

    def _groups(self) -> dict[str, str]:
        below: defaultdict[str, set[str]] = defaultdict(set)
        for switch, uplinks in self._uplinks.items():
            for end in uplinks:
                below[end.peer_device].add(switch)
        group: dict[str, str] = {}
        for first in sorted(self._uplinks):
            waiting = [first]
            while waiting:
                if (switch := waiting.pop()) not in group:
                    group[switch] = first
                    waiting += [other for end in self._uplinks[switch] for other in below.pop(end.peer_device, ())]
        return group


def _fabric_ends(cabled: Iterable[End]) -> dict[str, list[End]]:
    ends: defaultdict[str, list[End]] = defaultdict(list)
    for end in cabled:
        ends[end.device].append(end)
    managers = {end.peer_device for own in ends.values() for end in own if roles.is_management_port(end, ends)}
    left_out = {device for device, own in ends.items() if own[0].kind == "aggregation"}
    left_out |= {device for device in managers if not _is_mostly_fabric(ends[device], ends)}
    kept = {
        device: [end for end in own if end.peer_device not in left_out and end.peer_device != device]
        for device, own in ends.items()
        if device not in left_out
    }
    return {device: own for device, own in kept.items() if own}


def _is_mostly_fabric(own: Sequence[End], ends: roles.Ends) -> bool:
    """One management port plugged into a leaf does not make that leaf a management switch."""
    far = [other for end in own for other in ends[end.peer_device] if other.port == end.peer_port]
    managed = sum(roles.is_management_port(other, ends) for other in far)
    return 4 * managed < len(far)
