"""Links that differ from their plan, from their peers or between their ends: in cabling, speed, MTU or PFC."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import lru_cache

import polars as pl

from tailwatch_pipelines.fabric.cabling import SEEN, End, both_ends
from tailwatch_pipelines.fabric.hosts import is_unnamed
from tailwatch_pipelines.history import EARLIEST
from tailwatch_pipelines.reports.audit.facts import Facts, device_finding, far, flipped, link_finding, near
from tailwatch_pipelines.reports.results import Finding
from tailwatch_pipelines.wording import listed

SPEED_FIX = "Reseat or replace the cable and optics, and check that neither port has its speed or width set lower."

PFC_KEY = "pfc_priorities"
# RoCE's largest payload. A host at or above it loses nothing under a switch with a larger MTU.
ROCE_MTU = 4096
JUMBO_MTU = 9000


def plan_findings(facts: Facts) -> Iterator[Finding]:
    yield from _listed_twice(facts)
    if facts.planned and facts.seen:
        yield from _unlike_the_plan(facts)
        yield from _not_seen(facts)


def _listed_twice(facts: Facts) -> Iterator[Finding]:
    """One port with two peers at one time. Discovery is left out: behind a dumb switch, LLDP does hear several."""
    port = ("device", "port")
    since = pl.col("time").fill_null(EARLIEST)
    claims = (
        both_ends(facts.links.filter(~SEEN.fill_null(False)))
        .filter(since == since.max().over(port))
        .unique([*port, "peer_device", "peer_port"])
        .filter(pl.len().over(port) > 1)
        .sort(*port, "peer_device", "peer_port")
    )
    for group in claims.select(End._fields).partition_by(port):
        ends = [End._make(row) for row in group.iter_rows()]
        message = f"{near(ends[0])} is listed as cabled to {listed(map(far, ends))} at the same time"
        fix = 'Correct the row, and load the file again. Give rows that were discovered an "origin" of "seen".'
        yield link_finding("cabling", "Port with two cables", ends[0], message, fix)


def _same_peer(seen: End, planned: End) -> bool:
    """Discovery may know a peer only by its GUID, or its port by a MAC address or a netdev's name."""
    if seen.peer_device != planned.peer_device:
        return is_unnamed(seen.peer_device)
    return seen.peer_port == planned.peer_port or _stem(seen.peer_port) != _stem(planned.peer_port)


def _stem(port: str) -> str:
    return "mac" if port.count(":") == 5 else re.split(r"\d", port.lower())[0]


def _unlike_the_plan(facts: Facts) -> Iterator[Finding]:
    planned_devices = {device for device, _ in facts.planned}
    tier = facts.fabric.tiers
    for seen in facts.seen.values():
        sides = [seen, facts.seen[seen[2:4]]]
        if seen is not min(sides, key=lambda end: (tier.get(end.device, 0), end.device, end.port)):
            continue
        plans = [(side, facts.planned[side[:2]]) for side in sides if side[:2] in facts.planned]
        if any(_same_peer(side, planned) for side, planned in plans):
            continue
        if plans:
            side, planned = plans[0]
            end = planned._replace(peer_device=side.peer_device, peer_port=side.peer_port)
            message = f"{near(side)} is cabled to {far(side)}, but planned to {far(planned)}"
            fix = f"Move the cable's far end to {far(planned)}, or correct the plan."
            yield link_finding("cabling", "Cable unlike the plan", end, message, fix)
        elif (
            planned_devices.issuperset((seen.device, seen.peer_device))
            and seen.device in tier
            and seen.peer_device in tier
        ):
            message = f"{near(seen)} is cabled to {far(seen)}, and the plan uses neither port"
            yield link_finding(
                "cabling", "Cable not in the plan", seen, message, "Remove the cable, or add it to the plan."
            )


def _not_seen(facts: Facts) -> Iterator[Finding]:
    stems = {(device, _stem(port)) for device, port in facts.seen if device in facts.discovered}
    for end in facts.planned.values():
        if end[:2] > end[2:4] or end[:2] in facts.seen or end[2:4] in facts.seen:
            continue
        if (end.device, _stem(end.port)) in stems or (end.peer_device, _stem(end.peer_port)) in stems:
            message = f"{near(end)} is planned to {far(end)}, but discovery sees no link on either port"
            fix = "Fit or reseat the cable and check that both ports are enabled, or correct the plan."
            yield link_finding("cabling", "Planned cable not seen", end, message, fix)


def speed_findings(facts: Facts) -> Iterator[Finding]:
    links = list(facts.fabric.links())
    compared = [end for end in links if facts.fabric.serves_gpus(end)]
    peer_speeds = _among_peers(facts, compared, facts.speed)
    peer_widths = _among_peers(facts, compared, lambda end: end.width)
    rated = facts.fabric.cabling.select("device", "port", "capable_gbps").drop_nulls()
    capable = {(device, port): gbps for device, port, gbps in rated.iter_rows()}
    for end in filter(facts.is_up, links):
        speed, width, planned = facts.speed(end), end.width, _plan(facts, end)
        ends_gbps = [facts.speeds_gbps.get(port, 0.0) for port in (end[:2], end[2:4])]
        expected = {
            "it is planned at": planned.speed_gbps if planned else None,
            "its peers run at": None if _slower_by_design(facts, end) else peer_speeds.get(end),
            # A link may be set lower on purpose, and then the plan says so.
            "both its ends can run at": None if planned and planned.speed_gbps else capable.get(end[:2]),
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
                "speed", "Link below its speed or width", at_fault, message, SPEED_FIX, f"{near(at_fault)} {runs}"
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


def setting_of(facts: Facts, device: str, port: str, key: str) -> str | None:
    return facts.settings.get((device, port, key), facts.settings.get((device, None, key)))


def mtu_of(facts: Facts, device: str, port: str) -> int | None:
    if (device, port) in facts.mtus:
        return facts.mtus[device, port]
    written = re.match(r"[0-9]{2,6}", setting_of(facts, device, port, "mtu") or "")
    return int(written[0]) if written else None


def mtu_findings(facts: Facts) -> Iterator[Finding]:
    fabric, header = facts.fabric, facts.thresholds.mtu_header_bytes
    kinds: defaultdict[tuple[bool, bool], list[tuple[End, int, int]]] = defaultdict(list)
    for end in fabric.links():
        lower, upper = mtu_of(facts, *end[:2]), mtu_of(facts, *end[2:4])
        if lower and upper:
            kinds[end.device in fabric.hosts, fabric.serves_gpus(end)].append((end, lower, upper))
    for (to_hosts, for_gpus), links in kinds.items():
        [(usual, count)] = Counter((lower, upper) for _, lower, upper in links).most_common(1)
        settled = 2 * count > len(links)
        for end, lower, upper in links:
            # Hosts at 9000 under switches at 9216 is a common design, and no fault where it is the rule.
            is_rule = settled and (lower, upper) == usual and (count > 1 or lower >= JUMBO_MTU)
            by_design = to_hosts and ROCE_MTU <= lower < upper and (is_rule or not for_gpus)
            if abs(lower - upper) > header and not by_design:
                blame_upper = lower == usual[0] if settled and (lower, upper) != usual else upper < lower
                yield _mtu_finding(flipped(end), upper, lower) if blame_upper else _mtu_finding(end, lower, upper)
            elif for_gpus and settled and max(lower, upper) < min(usual) - header:
                message = f"{near(end)} and {far(end)} have MTU {lower}, where {count} links like it have {min(usual)}"
                yield link_finding("mtu", "MTU below its peers", end, message, f"Set both ends to MTU {min(usual)}.")


def _mtu_finding(end: End, own: int, other: int) -> Finding:
    message = f"{near(end)} has MTU {own}, but {far(end)} at the other end has {other}"
    fix = f"Give {near(end)} the MTU of its peers, so that both ends agree."
    return link_finding("mtu", "MTU differs between a link's ends", end, message, fix, f"{near(end)} ({own})")


@lru_cache(maxsize=1024)
def priorities(value: str) -> str:
    """One spelling for `3,4`, `[4 3]`, `3-4`, `0x18` and mlnx_qos's `0,0,0,1,1,0,0,0`."""
    text = value.lower()
    numbers = re.findall(r"[0-9]+", text)
    if re.fullmatch(r"0x[0-9a-f]{1,2}", text):
        enabled = {n for n in range(8) if int(text, 16) >> n & 1}
    elif len(numbers) == 8 and set(numbers) <= {"0", "1"}:
        enabled = {n for n, flag in enumerate(numbers) if flag == "1"}
    elif numbers and all(len(number) == 1 for number in numbers):
        ranges = re.findall(r"([0-9])(?:\s*-\s*([0-9]))?", text.removesuffix(".0"))
        enabled = {n for first, last in ranges for n in range(int(first), int(last or first) + 1)}
    else:
        return "none" if text in ("", "none", "off", "disabled", "-", "[]") else text
    return ",".join(map(str, sorted(enabled))) or "none"


def pfc_findings(facts: Facts) -> Iterator[Finding]:
    fabric = facts.fabric
    links = [
        (end, priorities(lower), priorities(upper))
        for end in fabric.links()
        if (lower := setting_of(facts, *end[:2], PFC_KEY)) is not None
        and (upper := setting_of(facts, *end[2:4], PFC_KEY)) is not None
        # A switch's default need not apply to the port of a management host.
        and (fabric.serves_gpus(end) or (*end[2:4], PFC_KEY) in facts.settings)
    ]
    votes = Counter(value for _, *values in links for value in values)
    by_device: defaultdict[tuple[str, str], list[tuple[End, str]]] = defaultdict(list)
    for end, lower, upper in links:
        if lower != upper:
            odd, own, other = (flipped(end), upper, lower) if votes[upper] < votes[lower] else (end, lower, upper)
            by_device[odd.device, own].append((odd, other))
    title = "PFC priorities differ between a link's ends"
    for (device, own), odd_ends in by_device.items():
        end, other = odd_ends[0]
        if len(odd_ends) > 1 and all((*end[:2], PFC_KEY) not in facts.settings for end, _ in odd_ends):
            peers = listed(far(end) for end, _ in odd_ends)
            message = f"{device} has PFC on priorities {own}, but {peers} at the other ends have {other}"
            fix = f"Set {device}'s PFC priorities to {other}."
            finding = device_finding("pfc", title, [device], message, fix, f"{device} ({own})")
            yield finding.model_copy(update={"peer_device": end.peer_device, "peer_port": end.peer_port})
            continue
        for end, other in odd_ends:
            message = f"{near(end)} has PFC on priorities {own}, but {far(end)} at the other end has {other}"
            fix = f"Set the PFC priorities of {near(end)} to {other}."
            yield link_finding("pfc", title, end, message, fix, f"{near(end)} ({own})")
