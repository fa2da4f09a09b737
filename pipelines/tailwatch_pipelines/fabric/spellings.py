"""The rules by which two names are spellings of one. Each gives a key that only such spellings share."""

import ipaddress
import re
from collections import defaultdict
from collections.abc import Collection, Iterable

PLACEHOLDER_HOSTS = frozenset({"localhost", "localhost.localdomain", "127.0.0.1", "::1", "0.0.0.0"})

_GUID = re.compile(r"0x([0-9a-f]{1,16})|(?:[sh]-)?([0-9a-f]{12,16})|((?:[0-9a-f]{4}:){3}[0-9a-f]{4})")
_ENDPOINT = re.compile(r"(?:\[([0-9a-f:.]+)\]|([^:\s]+)):\d{2,5}")
_RDMA_NIC = re.compile(
    r"(mlx\d_\w+|hfi1_\d+|qib\d+|bnxt_re\w+|irdma\d+|ionic_\d+|e(?:fa|rdma)_\d+|(?:roce|rdma|ib)[po]\w+|hca-\d+)"
    r"(?:[:/](\d+))?"
)
_SHORT_FORMS = {
    "et": "ethernet",
    "ma": "management",
    "po": "port-channel",
    "gi": "gigabitethernet",
    "te": "tengige",
    "tengigabitethernet": "tengige",
    "twe": "twentyfivegige",
    "fo": "fortygige",
    "fortygigabitethernet": "fortygige",
    "hu": "hundredgige",
    "hundredgigabitethernet": "hundredgige",
    "fh": "fourhundredgige",
}


def guid_key(name: str) -> str | None:
    found = _GUID.fullmatch(name.strip().lower())
    return f"0x{int(found[found.lastindex or 0].replace(':', ''), 16):016x}" if found else None


def without_tcp_port(name: str) -> str:
    found = _ENDPOINT.fullmatch(name)
    return found[1] or found[2] if found else name


def device_key(name: str) -> str:
    """Without letter case, a root dot, or the padding of a GUID or an IPv6 address. A TCP port stays."""
    key = name.strip().lower().removesuffix(".")
    if guid := guid_key(key):
        return guid
    if key.count(":") > 1:
        try:
            return ipaddress.IPv6Address(key.strip("[]")).compressed
        except ValueError:
            pass
    return key


def full_names(keys: Collection[str]) -> dict[str, str]:
    """Each short host name that is the start of exactly one domain name, mapped to that name."""
    longer: defaultdict[str, set[str]] = defaultdict(set)
    for key in keys:
        labels = key.split(".")
        if labels[-1][:1].isalpha() and ":" not in key:
            for length in range(1, len(labels)):
                longer[".".join(labels[:length])].add(key)
    longest = {short: [name for name in longer[short] if name not in longer] for short in longer.keys() & keys}
    return {short: names[0] for short, names in longest.items() if len(names) == 1}


def port_key(name: str) -> str:
    """Without letter case or a vendor's abbreviation. An RDMA NIC's port is written `mlx5_0:1`."""
    key = name.strip().lower()
    if key.isascii() and key.isdigit():
        return key.lstrip("0") or "0"
    if nic := _RDMA_NIC.fullmatch(key):
        return f"{nic[1]}:{nic[2]}" if nic[2] else key
    if nokia := re.fullmatch(r"e(\d+(?:-\d+)+)", key):
        return f"ethernet-{nokia[1].replace('-', '/')}"
    if not (parts := re.fullmatch(r"([a-z][a-z-]*[a-z]) ?(\d[\d/.:]*)", key)):
        return key
    word, numbers = parts.groups()
    # Without a slash, eth0 is a management port or a netdev, and Ethernet0 another port of the same switch.
    if word == "eth" and "/" in numbers:
        return f"ethernet{numbers}"
    return f"{_SHORT_FORMS.get(word, word)}{numbers}"


def is_rdma_nic(name: str) -> bool:
    return _RDMA_NIC.fullmatch(name.strip().lower()) is not None


def nic_ports(keys: Iterable[str]) -> dict[str, str]:
    """The keys that name one port of an RDMA NIC, each mapped to the NIC's own key."""
    return {key: key.rpartition(":")[0] for key in keys if ":" in key and is_rdma_nic(key)}
