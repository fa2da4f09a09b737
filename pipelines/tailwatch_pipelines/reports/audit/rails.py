"""NICs on the wrong rail or plane, on another group's leaf, or not cabled at all.

A rail is whatever most hosts put on a leaf: the declared plane, rail or GPU, or else the NIC's name. Names are only
compared among hosts that name their NICs alike, because one rail is mlx5_3 on one host and mlx5_1 on the next.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence

from tailwatch_pipelines.fabric.cabling import End
from tailwatch_pipelines.fabric.hosts import is_unnamed
from tailwatch_pipelines.fabric.model import Fabric
from tailwatch_pipelines.reports.audit.facts import Facts, device_finding, far, link_finding, near
from tailwatch_pipelines.reports.results import Finding
from tailwatch_pipelines.wording import counted, listed, natural

WRONG_RAIL = "NIC on the wrong rail or plane"
# With fewer of its NICs on their label's leaves than this, a fabric is not built on rails.
RAIL_OPTIMISED_SHARE = 0.6
Scheme = frozenset[str]


def rail_findings(facts: Facts) -> Iterator[Finding]:
    fabric = facts.fabric
    nics = {host: fabric.all_nic_links(host) for host in sorted(fabric.compute_hosts)}
    schemes = _naming_schemes(nics)
    ends = [end for own in nics.values() for end in own]
    by_scheme: defaultdict[Scheme, list[End]] = defaultdict(list)
    for end in ends:
        by_scheme[schemes[end.device]].append(end)

    def declared(field: str, noun: str) -> Callable[[End], str | None]:
        def label(end: End) -> str | None:
            # A cable that was moved has lost its plan, but its NIC has not.
            value = getattr(facts.planned.get(end[:2], end), field)
            return None if value is None else f"{noun} {value}"

        return label

    found = [
        *(f for field in ("plane", "rail") for f in _off_rail(ends, declared(field, field), nics)),
        *(f for alike in by_scheme.values() for f in _off_rail(alike, declared("gpu", "GPU"), nics)),
        *(f for alike in by_scheme.values() for f in _off_rail(alike, lambda end: end.port, nics)),
        *_swapped_on_a_lone_host(fabric, nics, schemes),
        *_on_another_groups_leaf(fabric, nics),
    ]
    yield from {(finding.device, finding.port): finding for finding in reversed(found)}.values()
    yield from _missing_nics(fabric, nics, schemes)


def _naming_schemes(nics: Mapping[str, Sequence[End]]) -> dict[str, Scheme]:
    """Each host's NIC names or, if it has a few more or fewer than a commoner set, that set."""
    names = {host: frozenset(end.port for end in own) for host, own in nics.items()}
    counts = Counter(names.values())
    common = sorted(counts, key=lambda scheme: (-counts[scheme], -len(scheme), sorted(scheme)))[:50]
    nearest = {own: next((other for other in common if own <= other or own > other), own) for own in counts}
    return {host: nearest[own] for host, own in names.items()}


def _usual_labels(ends: Sequence[End], label: Callable[[End], str | None]) -> dict[str, dict[str, int]]:
    """For each leaf, the labels that most of its hosts, and at least two, have on it, with how many do."""
    hosts: defaultdict[str, defaultdict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
    for end in ends:
        if (name := label(end)) is not None:
            hosts[end.peer_device][name].add(end.device)
    usual = {}
    for leaf, by_label in hosts.items():
        on_leaf = len(set().union(*by_label.values()))
        usual[leaf] = {name: len(own) for name, own in by_label.items() if len(own) > max(1, on_leaf / 2)}
    return usual


def _off_rail(
    ends: Sequence[End], label: Callable[[End], str | None], nics: Mapping[str, Sequence[End]]
) -> Iterator[Finding]:
    usual = _usual_labels(ends, label)
    labelled = [(end, name) for end in ends if (name := label(end)) is not None]
    strays = [(end, name) for end, name in labelled if name not in usual[end.peer_device]]
    if len(strays) >= (1 - RAIL_OPTIMISED_SHARE) * len(labelled):
        return
    on_leaf = Counter((end.peer_device, name) for end, name in labelled)
    at_home = {name for labels in usual.values() for name in labels}
    for end, name in strays:
        labels = usual[end.peer_device]
        if not labels or name not in at_home or 2 * on_leaf[end.peer_device, name] > max(labels.values()):
            continue
        message = f"{near(end)}{'' if name == end.port else f' ({name})'} is cabled to {far(end)}"
        message += f", where {max(labels.values())} other hosts have {listed(labels)}"
        partners = [o for o in nics[end.device] if label(o) in labels and name in usual.get(o.peer_device, ())]
        fix = _swap(end, partners[0]) if partners else f"Move the cable to {_home(end, name, labelled, usual)}."
        yield link_finding("rail", WRONG_RAIL, end, message, fix)


def _swap(one: End, other: End) -> str:
    return f"Swap the cables of {listed([one.port, other.port])} at {one.device}."


def _home(end: End, name: str, labelled: Sequence[tuple[End, str]], usual: Mapping[str, Mapping[str, int]]) -> str:
    """The leaf on which the host's neighbours have this label."""
    leaves = {other.peer_device for other, _ in labelled if other.device == end.device}
    neighbours = {other.device for other, _ in labelled if other.peer_device in leaves} - {end.device}
    homes = Counter(
        other.peer_device
        for other, other_name in labelled
        if other_name == name and other.device in neighbours and name in usual[other.peer_device]
    )
    return homes.most_common(1)[0][0] if homes else f"a leaf that carries {name}"


def _swapped_on_a_lone_host(
    fabric: Fabric, nics: Mapping[str, Sequence[End]], schemes: Mapping[str, Scheme]
) -> Iterator[Finding]:
    """Where too few neighbours name their NICs alike, go by the NICs' order, and accuse only a plain swap."""
    order = {
        scheme: {port: str(n) for n, port in enumerate(sorted(scheme, key=natural))} for scheme in {*schemes.values()}
    }

    def place(end: End) -> str | None:
        return order[schemes[end.device]].get(end.port)

    ends = [end for own in nics.values() for end in own]
    usual = _usual_labels(ends, place)
    alike = Counter((end.peer_device, schemes[end.device], end.port) for end in ends)
    for host, own in nics.items():
        strays = [end for end in own if place(end) not in usual.get(end.peer_device, ())]
        if len(strays) != 2 or any(alike[end.peer_device, schemes[host], end.port] > 1 for end in strays):
            continue
        pairs = (strays, strays[::-1])
        if len({fabric.groups.get(end.peer_device) for end in strays}) == 1 and all(
            place(end) in usual.get(other.peer_device, ()) for end, other in pairs
        ):
            for end, other in pairs:
                message = f"{near(end)} is cabled to {far(end)}, which by the order of its NICs is {other.port}'s rail"
                yield link_finding("rail", WRONG_RAIL, end, message, _swap(end, other))


def _on_another_groups_leaf(fabric: Fabric, nics: Mapping[str, Sequence[End]]) -> Iterator[Finding]:
    """The right rail, but the leaf of hosts with which this host shares no other leaf."""
    hosts_on: defaultdict[str, set[str]] = defaultdict(set)
    for host, own in nics.items():
        for end in own:
            hosts_on[end.peer_device].add(host)
    for host, own in nics.items():
        for end in own if len(own) > 2 else ():
            others = [other.peer_device for other in own if other is not end]
            strangers = hosts_on[end.peer_device] - {host}
            if len(strangers) < 2 or any(not strangers.isdisjoint(hosts_on[leaf]) for leaf in others):
                continue
            mates = set.intersection(*(hosts_on[leaf] for leaf in others)) - {host}
            homes = Counter(e.peer_device for mate in sorted(mates) for e in nics[mate] if e.port == end.port)
            for home, count in homes.most_common(1):
                if count > 1 and fabric.groups.get(home) == fabric.groups.get(end.peer_device):
                    message = (
                        f"{near(end)} is cabled to {far(end)}; {count} hosts that share its other leaves use {home}"
                    )
                    yield link_finding(
                        "cabling", "NIC on another group's leaf", end, message, f"Move the cable to {home}."
                    )


def _missing_nics(
    fabric: Fabric, nics: Mapping[str, Sequence[End]], schemes: Mapping[str, Scheme]
) -> Iterator[Finding]:
    """Hosts that lack a NIC which their kind has. Those that share their other leaves make one finding."""
    lacking: defaultdict[tuple[str, frozenset[str]], list[str]] = defaultdict(list)
    for host, own in nics.items():
        if 2 * len(own) > len(schemes[host]):
            for nic in schemes[host] - {end.port for end in own}:
                lacking[nic, frozenset(end.peer_device for end in own)].append(host)
    for (nic, leaves), hosts in lacking.items():
        mates = {end.peer_device for leaf in leaves for end in fabric.host_links(leaf)} & nics.keys()
        homes = Counter(end.peer_device for mate in sorted(mates) for end in nics[mate] if end.port == nic)
        home = homes.most_common(1)[0][0] if homes else None
        if home and _unnamed(fabric, home) > min(_unnamed(fabric, leaf) for leaf in leaves):
            continue
        message = f"{listed(hosts, 2)} {'has' if len(hosts) == 1 else 'have'} no link on {nic}"
        if home:
            message += f", which the neighbours have on {home}"
            fix = f"Check that {nic} is up, and cable it to {home}."
        else:
            message += f", nor has any other host of {min(leaves)}: a whole leaf is missing"
            fix = f"Power and cable the leaf that should carry {nic} for {counted(len(hosts), 'host')}."
        subject = f"{nic} {hosts[0] if home else min(leaves)}"
        finding = device_finding(
            "cabling", "NIC without a link", hosts, message, fix, f"{listed(hosts, 1)} {nic}", subject
        )
        yield finding.model_copy(update={"port": nic, "peer_device": home})


def _unnamed(fabric: Fabric, leaf: str) -> int:
    return sum(is_unnamed(end.peer_device) for end in fabric.host_links(leaf))
