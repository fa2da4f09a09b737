"""Which devices are hosts, and which hosts compute. Plain cabling says neither."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import lru_cache

from tailwatch_pipelines.fabric.cabling import End
from tailwatch_pipelines.fabric.spellings import PLACEHOLDER_HOSTS, guid_key, is_rdma_nic

_NIC = re.compile(r"en[opsx]\w*\d.*|(?:ib[sp]?|nic|hca|hsn|hfi|mlx|efa|cxi?|rdma|roce|rail|bond|gpu)[_-]?\d.*")
_SWITCH_PORT = re.compile(r"(?:swp|ethernet-?|et-?|xe-|ge-|\w*gig\w*e\w*|hu|ib(?=\d+/))\d.*|(?:eth|e)\d+[/-]\d.*")
_MANAGEMENT_PORT = re.compile(r"eth0|em0|fxp0|me0|(?:mgmt|management|ma)\d.*")
_SWITCH_NAME = re.compile(r"leaf|spine|switch|(?<![a-z])(?:sw|tor|core|agg)(?![a-z])")
_HOST_NAME = re.compile(r"node|host|server|srv|gpu|dgx|hgx|compute|worker|stor")
_SERVICE_HOST = re.compile(
    r"ufm|mgmt|manage|login|admin|bastion|(?<![a-z])(?:stor(?:age|e)?|head|nfs|nas|oss|mds)(?![a-z])"
)
# No server has more fabric ports than this, and hardly a switch has so few.
MOST_NICS = 32


Ends = Mapping[str, Sequence[End]]


@lru_cache(maxsize=4096)
def _port_votes(port: str) -> int:
    """1 for a name that only NICs have, -1 for one that only switch ports have."""
    name = port.lower()
    return -1 if _SWITCH_PORT.fullmatch(name) else int(is_rdma_nic(name) or _NIC.fullmatch(name) is not None)


def has_nic_names(ports: Iterable[str]) -> bool:
    return sum(map(_port_votes, ports)) > 0


def data_links(cabled: Iterable[End]) -> dict[str, list[End]]:
    """Each device's ends, without management networks, loops and the adapters inside switches."""
    ends: defaultdict[str, list[End]] = defaultdict(list)
    for end in cabled:
        ends[end.device].append(end)
    managed = Counter(end.peer_device for own in ends.values() for end in own if _is_management_port(end, ends))
    # One management port plugged into a leaf does not make that leaf a management switch.
    left_out = {device for device, count in managed.items() if 4 * count >= len(ends.get(device, ()))}
    left_out |= {device for device, own in ends.items() if own[0].kind == "aggregation"}
    kept = {
        device: [end for end in own if end.peer_device not in left_out and end.peer_device != device]
        for device, own in ends.items()
        if device not in left_out
    }
    return {device: own for device, own in kept.items() if own}


def _is_management_port(end: End, ends: Ends) -> bool:
    return bool(_MANAGEMENT_PORT.fullmatch(end.port.lower())) and any(_port_votes(e.port) < 0 for e in ends[end.device])


def is_unnamed(host: str) -> bool:
    """An adapter that reports a GUID or a factory name in place of its host's."""
    name = host.lower()
    return name in PLACEHOLDER_HOSTS or any(guid_key(word) for word in re.split(r"[\s()@]", name)) or " " in name


def family(name: str) -> str:
    """The word that a device's name shares with others of its kind: `dgx` in a05-p1-dgx-01."""
    return max(re.findall(r"[a-z]+", name.lower().partition(".")[0]), key=len, default="")


def find_hosts(ends: Ends, known_hosts: Collection[str]) -> set[str]:
    """By what the source says, then by port names, device names and, failing all those, the shape of the cabling."""
    verdicts = {device: _is_host(device, own, known_hosts) for device, own in ends.items()}
    hosts = {device for device, verdict in verdicts.items() if verdict}
    smaller = [
        device
        for device, own in ends.items()
        if verdicts[device] is None
        and len(own) <= MOST_NICS
        and all(not verdicts[e.peer_device] and len(ends[e.peer_device]) > len(own) for e in own)
    ]
    if hosts:
        # Beside known hosts, only what hangs on their switches with no more links than they have. Spines have more.
        most, leaves = max(len(ends[host]) for host in hosts), {e.peer_device for host in hosts for e in ends[host]}
        spines_known = any(verdicts[device] is False for device in ends.keys() - leaves)
        return hosts | {
            device
            for device in smaller
            if all(e.peer_device in leaves for e in ends[device])
            and (len(ends[device]) == 1 or (spines_known and len(ends[device]) <= most))
        }
    # Hosts outnumber spines, and share their port names.
    port_names = {device: frozenset(e.port for e in ends[device]) for device in smaller}
    counts = Counter(port_names.values())
    usual = max(counts, key=lambda names: (counts[names], -len(names)), default=frozenset[str]())
    return {device for device, names in port_names.items() if names <= usual or len(names) == 1}


def _is_host(device: str, own: Sequence[End], known_hosts: Collection[str]) -> bool | None:
    if kinds := {end.kind for end in own} & {"host", "switch"}:
        return "switch" not in kinds
    if device in known_hosts:
        return True
    if votes := sum(_port_votes(end.port) for end in own):
        return votes > 0
    if _SWITCH_NAME.search(device.lower()) or len(own) > MOST_NICS:
        return False
    return True if _HOST_NAME.search(device.lower()) or _SERVICE_HOST.search(device.lower()) else None


def find_compute_hosts(ends: Ends, hosts: Collection[str], gpu_hosts: Collection[str]) -> set[str]:
    """Hosts that are known to have GPUs, or that are cabled and named like most hosts."""
    with_gpus = {host for host in hosts if host in gpu_hosts or any(end.gpu is not None for end in ends[host])}
    named = [
        host for host in hosts if host in with_gpus or not (is_unnamed(host) or _SERVICE_HOST.search(host.lower()))
    ]
    if not named:
        return set()
    usual_nics = Counter(len(ends[host]) for host in named for _ in ends[host]).most_common(1)[0][0]
    full = [host for host in named if 2 * len(ends[host]) > usual_nics]
    families = Counter(family(host) for host in full)
    if usual_nics == 1 and 2 * max(families.values()) > len(full):
        # Where every host has one NIC, only their names tell the few others from the many.
        return with_gpus | {host for host in named if 4 * families[family(host)] >= len(full) or len(ends[host]) > 1}
    return with_gpus | set(full) | {host for host in named if families[family(host)] > 1}
