"""Cabling seen against cabling planned, and cabling that contradicts itself."""

import re
from collections.abc import Iterator

import polars as pl

from tailwatch_pipelines.fabric.cabling import SEEN, End, both_ends
from tailwatch_pipelines.fabric.hosts import is_unnamed
from tailwatch_pipelines.history import EARLIEST
from tailwatch_pipelines.reports.audit.facts import Facts, far, link_finding, near
from tailwatch_pipelines.reports.results import Finding
from tailwatch_pipelines.wording import listed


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
        fix = 'Correct the wrong row. If one list is what was discovered, give its rows an "origin" of "seen".'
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
