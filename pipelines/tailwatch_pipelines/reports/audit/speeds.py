"""Links that run slower or narrower than their plan or their peers."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence

from tailwatch_pipelines.fabric.cabling import End
from tailwatch_pipelines.reports.audit.facts import Facts, far, flipped, link_finding, near
from tailwatch_pipelines.reports.results import Finding

FIX = "Reseat or replace the cable and optics, and check that neither port has its speed or width set lower."


def speed_findings(facts: Facts) -> Iterator[Finding]:
    links = list(facts.fabric.links())
    compared = [end for end in links if facts.fabric.serves_gpus(end)]
    peer_speeds = _among_peers(facts, compared, facts.speed)
    peer_widths = _among_peers(facts, compared, lambda end: end.width)
    for end in filter(facts.is_up, links):
        speed, width, planned = facts.speed(end), end.width, _plan(facts, end)
        ends_gbps = [facts.speeds_gbps.get(port, 0.0) for port in (end[:2], end[2:4])]
        expected = {
            "it is planned at": planned.speed_gbps if planned else None,
            "its peers run at": None if _slower_by_design(facts, end) else peer_speeds.get(end),
            "its other end reports": max(ends_gbps),
        }
        slow = [
            f"{source} {gbps:g} Gb/s"
            for source, gbps in expected.items()
            if speed and gbps and speed < facts.thresholds.speed_shortfall * gbps
        ]
        lanes = (planned.width if planned else None) or peer_widths.get(end)
        narrow = f"{width} of {lanes:g} lanes" if width and lanes and width < lanes else ""
        if slow or (narrow and not (speed and speed >= peer_speeds.get(end, 2 * speed))):
            at_fault = flipped(end) if 0 < ends_gbps[1] < (ends_gbps[0] or float("inf")) else end
            runs = " ".join(filter(None, [f"at {speed:g} Gb/s" if speed else "", narrow and f"on {narrow}"]))
            message = f"{near(at_fault)} to {far(at_fault)} runs {runs}{f'; {slow[0]}' if slow else ''}"
            yield link_finding(
                "speed", "Link below its speed or width", at_fault, message, FIX, f"{near(at_fault)} {runs}"
            )


def _plan(facts: Facts, end: End) -> End | None:
    return facts.planned.get(end[:2]) or facts.planned.get(end[2:4])


def _slower_by_design(facts: Facts, end: End) -> bool:
    """An older host has all its NICs at the lower speed. A fault takes one."""
    if end.device not in facts.fabric.hosts:
        return False
    nics = facts.fabric.ends[end.device]
    return len(nics) > 1 and len({facts.speed(nic) for nic in nics}) == 1


def _among_peers(facts: Facts, links: Sequence[End], measure: Callable[[End], float | None]) -> dict[End, float]:
    """What most of each link's peers have: those of its switch or, if they are split, those of its siblings too."""
    fabric = facts.fabric

    def circles(end: End) -> list[Hashable]:
        if end.device in fabric.hosts:
            make = re.sub(r"[\d_:/-]", "", end.port)[:3]
            group = fabric.groups.get(end.peer_device)
            return [("nics", end.peer_device, make), ("nics", end.peer_device), ("group's nics", group, end.port)]
        rise = fabric.tiers.get(end.peer_device, 0) - fabric.tiers.get(end.device, 0)
        return [("switches", end.device, rise), ("group's switches", fabric.groups.get(end.device), rise)]

    measured = [(end, value, circles(end)) for end in links if (value := measure(end))]
    tallies: defaultdict[Hashable, Counter[float]] = defaultdict(Counter)
    for _, value, own in measured:
        for circle in own:
            tallies[circle][value] += 1
    usual = {
        circle: value
        for circle, tally in tallies.items()
        for value, count in tally.most_common(1)
        if count > max(1, tally.total() / 2)
    }
    return {end: found[0] for end, _, own in measured if (found := [usual[c] for c in own if c in usual])}
