"""MTU and PFC priorities that differ between a link's two ends."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import lru_cache

from tailwatch_pipelines.fabric.cabling import End
from tailwatch_pipelines.reports.audit.facts import Facts, device_finding, far, flipped, link_finding, near
from tailwatch_pipelines.reports.results import Finding
from tailwatch_pipelines.wording import listed

PFC_KEY = "pfc_priorities"
# RoCE's largest payload. A host at or above it loses nothing under a switch with a larger MTU.
ROCE_MTU = 4096
JUMBO_MTU = 9000


def _setting(facts: Facts, device: str, port: str, key: str) -> str | None:
    return facts.settings.get((device, port, key), facts.settings.get((device, None, key)))


def mtu_of(facts: Facts, device: str, port: str) -> int | None:
    if (device, port) in facts.mtus:
        return facts.mtus[device, port]
    written = re.match(r"[0-9]{2,6}", _setting(facts, device, port, "mtu") or "")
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
        if (lower := _setting(facts, *end[:2], PFC_KEY)) is not None
        and (upper := _setting(facts, *end[2:4], PFC_KEY)) is not None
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
