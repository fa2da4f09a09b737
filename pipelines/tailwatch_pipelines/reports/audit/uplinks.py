"""Switches with fewer uplinks than their siblings, and leaves that are oversubscribed beyond the design."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from statistics import median_high

from tailwatch_pipelines.fabric.cabling import End
from tailwatch_pipelines.fabric.hosts import family
from tailwatch_pipelines.fabric.model import LEAF
from tailwatch_pipelines.reports.audit.facts import Facts, device_finding
from tailwatch_pipelines.reports.capacity import leaf_capacity, ratio_text
from tailwatch_pipelines.reports.results import Finding, LeafCapacity
from tailwatch_pipelines.wording import counted, listed


def capacities(facts: Facts) -> list[LeafCapacity]:
    return [_capacity(facts, leaf, facts.fabric.host_links(leaf)) for leaf in facts.fabric.leaves]


def uplink_findings(facts: Facts) -> Iterator[Finding]:
    for siblings in _sibling_groups(facts):
        uplinks = {switch: _working_uplinks(facts, switch) for switch in siblings}
        usual = _designed(len(ends) for ends in uplinks.values())
        if not usual:
            continue
        whole = [ends for ends in uplinks.values() if len(ends) == usual]
        usual_gbps = median_high(_gbps(facts, ends) for ends in whole)
        patterns = Counter(frozenset(Counter(end.peer_device for end in ends).items()) for ends in whole)
        for switch, ends in uplinks.items():
            # Half as many links at twice the speed are no loss.
            if len(ends) < usual and not 0 < usual_gbps <= _gbps(facts, ends):
                yield _too_few(facts, switch, ends, usual, patterns)
            elif len(ends) == usual:
                yield from _uneven(switch, ends, patterns)
        if facts.fabric.tiers[siblings[0]] == LEAF:
            yield from _oversubscribed(facts, siblings)


def _working_uplinks(facts: Facts, switch: str) -> list[End]:
    return [end for end in facts.fabric.uplinks(switch) if facts.is_up(end)]


def _gbps(facts: Facts, ends: Iterable[End]) -> float:
    return sum(facts.speed(end) or 0.0 for end in ends)


def _capacity(facts: Facts, leaf: str, hosts: Sequence[End]) -> LeafCapacity:
    return leaf_capacity(leaf, [end for end in hosts if facts.is_up(end)], _working_uplinks(facts, leaf), facts.speed)


def _sibling_groups(facts: Facts) -> Iterable[list[str]]:
    """A leaf of storage or management hosts has a design of its own. One with no uplink joins its namesakes."""
    fabric = facts.fabric
    switches = [
        switch
        for switch in sorted(fabric.groups)
        if fabric.tiers[switch] > LEAF or any(map(fabric.serves_gpus, fabric.host_links(switch)))
    ]
    by_family = {family(leaf): fabric.groups[leaf] for leaf in fabric.leaves if fabric.uplinks(leaf)}
    groups: defaultdict[str, list[str]] = defaultdict(list)
    for switch in switches:
        fully_known = switch in facts.discovered or fabric.ends[switch][0][:2] in facts.planned
        orphan = fully_known and fabric.tiers[switch] == LEAF and not fabric.uplinks(switch)
        groups[by_family.get(family(switch), switch) if orphan else fabric.groups[switch]].append(switch)
    return [part for group in groups.values() for part in _by_family(group)]


def _by_family(switches: list[str]) -> Iterable[list[str]]:
    """Border or service leaves under the same spines have other names, and a design of their own."""
    members = Counter(map(family, switches))
    [(commonest, _)] = members.most_common(1)
    parts: defaultdict[str, list[str]] = defaultdict(list)
    for switch in switches:
        parts[family(switch) if members[family(switch)] > 1 else commonest].append(switch)
    return parts.values()


def _designed(counts: Iterable[int]) -> int:
    """The largest count that several siblings have. Cables get lost far more often than added."""
    tally = Counter(counts)
    needed = 1 if tally.total() <= 2 else max(2, tally.total() / 3)
    return max((count for count, siblings in tally.items() if siblings >= needed), default=tally.most_common(1)[0][0])


Patterns = Counter[frozenset[tuple[str, int]]]


def _shortfall(ends: Sequence[End], patterns: Patterns) -> Counter[str]:
    """The links to each upper switch that are lacking, against the siblings that are cabled most alike."""
    own = Counter(end.peer_device for end in ends)
    nearest = min(patterns, key=lambda pattern: ((own - Counter(dict(pattern))).total(), -patterns[pattern]))
    return Counter(dict(nearest)) - own


def _too_few(facts: Facts, switch: str, ends: Sequence[End], usual: int, patterns: Patterns) -> Finding:
    short = _shortfall(ends, patterns)
    down = [end for end in facts.fabric.uplinks(switch) if not facts.is_up(end)]
    message = f"{switch} has {counted(len(ends), 'working uplink')} where its siblings have {usual}"
    message += f": it lacks {listed(f'{count} to {upper}' for upper, count in short.items())}"
    if down:
        message += f" ({listed(end.port for end in down)} down)"
    fix = "Fit or reseat the missing cables, and check that their ports are enabled at both ends."
    brief = f"{switch} ({len(ends)} of {usual})"
    finding = device_finding("cabling", "Fewer uplinks than its siblings", [switch], message, fix, brief)
    rack = next((end.rack for end in facts.fabric.ends[switch] if end.rack), None)
    return finding.model_copy(update={"peer_device": min(short, default=None), "rack": rack})


def _uneven(switch: str, ends: Sequence[End], patterns: Patterns) -> Iterator[Finding]:
    """As many uplinks as its siblings, but bunched on fewer spines than nearly all of them."""
    [(pattern, siblings)] = patterns.most_common(1)
    own, usual = Counter(end.peer_device for end in ends), Counter(dict(pattern))
    if siblings > max(1, patterns.total() / 2) and max(own.values()) > max(usual.values()):
        extra, short = listed(own - usual), listed(usual - own)
        message = f"{switch} has more uplinks to {extra} and fewer to {short} than {siblings} of its siblings"
        fix = f"Move the extra cables from {extra} to {short}."
        finding = device_finding("cabling", "Uplinks spread unevenly", [switch], message, fix, switch)
        yield finding.model_copy(update={"peer_device": min(own - usual)})


def _oversubscribed(facts: Facts, leaves: Sequence[str]) -> Iterator[Finding]:
    fabric, limits = facts.fabric, facts.thresholds
    # Siblings are compared on their compute hosts: storage hosts sit wherever a port was free.
    compute = [_capacity(facts, leaf, list(filter(fabric.serves_gpus, fabric.host_links(leaf)))) for leaf in leaves]
    by_speed = all(leaf.uplink_gbps is not None for leaf in compute)
    demand = {leaf.device: (leaf.host_gbps if by_speed else leaf.host_links) or 0.0 for leaf in compute}
    supply = {leaf.device: (leaf.uplink_gbps if by_speed else leaf.uplinks) or 0.0 for leaf in compute}
    usual_supply = median_high(supply.values())
    if not usual_supply:
        return
    usual = median_high(demand.values()) / usual_supply
    for leaf in leaves:
        now = _capacity(facts, leaf, fabric.host_links(leaf))
        excess = limits.oversubscription_after_loss if supply[leaf] < usual_supply else limits.oversubscription_excess
        allowed = max(1.0, usual) * excess
        if _exceeds(now.oversubscription, limits.max_oversubscription):
            yield _over(now, f"the limit is {ratio_text(limits.max_oversubscription)}")
        elif _exceeds(now.after_spine_failure, limits.max_oversubscription_after_failure):
            yield _over(now, f"the limit after a failure is {ratio_text(limits.max_oversubscription_after_failure)}")
        elif limits.max_oversubscription is None and supply[leaf] and demand[leaf] / supply[leaf] > allowed + 1e-9:
            yield _over(now, f"its siblings are at {ratio_text(usual)}")


def _exceeds(ratio: float | None, limit: float | None) -> bool:
    return limit is not None and (ratio is None or ratio > limit)


def _over(leaf: LeafCapacity, against: str) -> Finding:
    message = (
        f"{leaf.device} is at {ratio_text(leaf.oversubscription)} ({counted(leaf.host_links, 'host link')} over "
        f"{counted(leaf.uplinks, 'uplink')}), {ratio_text(leaf.after_link_failure)} after its worst link failure and "
        f"{ratio_text(leaf.after_spine_failure)} without {leaf.worst_spine or 'a spine'}; {against}"
    )
    fix = "Restore or add uplinks, spread them over more spines, or move hosts to another leaf."
    brief = f"{leaf.device} ({ratio_text(leaf.oversubscription)})"
    return device_finding("oversubscription", "Leaf oversubscribed", [leaf.device], message, fix, brief)
