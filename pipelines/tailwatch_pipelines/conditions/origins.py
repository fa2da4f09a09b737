"""From the conditions on ports to their origins: each fault once, no echoes, and only what the job can meet."""

from collections import Counter

import numpy as np

from tailwatch_pipelines.conditions.replicas import Replicas
from tailwatch_pipelines.conditions.surroundings import ALIKE, Condition, Surroundings
from tailwatch_pipelines.fabric.cabling import Port
from tailwatch_pipelines.signals.tracks import correlation

# This many links that fail alike are their switch's fault. On a host, two are.
FAULTS_OF_A_SWITCH = 3
# The prior's factor for a port that the job may or may not cross, for want of cabling or placements.
UNPLACED = 0.75
# These slow what crosses their own link. Other traffic suffers only where it is held back behind that.
LINK_FAULTS = ("link_errors", "link_degraded", "link_down")
LEAST_PAUSED = 0.002


def origins(around: Surroundings, conditions: list[Condition]) -> list[Condition]:
    kept: list[Condition] = []
    for condition in sorted(conditions, key=lambda one: _precedence(around, one)):
        if source := next((other for other in kept if _follows(around, condition, other)), None):
            if (condition.key, condition.signal) == (source.key, source.signal) and not source.heat:
                source.strength = np.fmax(source.strength, condition.strength)
            elif not set(_ends(around, condition)) & set(_ends(around, source)):
                source.victims += [port for port in condition.ports if port not in source.victims]
        else:
            kept.append(condition)
    return [condition for condition in _by_device(around, kept) if _can_meet(around, condition)]


def _precedence(around: Surroundings, condition: Condition) -> tuple[object, ...]:
    """Broken parts explain the queues round them. Of a flood, the hottest port that the job crosses is the seat."""
    port = condition.ports[0]
    crossed = around.fabric.crosses(around.job.footprint, port) or not around.fabric.peer(port)
    heat = condition.heat * (1.25 if around.fabric.faces_host(port) else 1) * (1 if crossed else 0.5)
    return condition.may_be_echo, -heat, -round(condition.prior, 2), not around.is_lower_end(port), port


def _ends(around: Surroundings, condition: Condition) -> list[Port]:
    return [end for end in (condition.ports[0], around.fabric.peer(condition.ports[0])) if end]


def _follows(around: Surroundings, condition: Condition, source: Condition) -> bool:
    """It is the same link seen from its other end or by another counter, or it can be an effect of the source."""
    ends, source_ends = _ends(around, condition), _ends(around, source)
    same_link = not set(ends).isdisjoint(source_ends)
    if same_link and condition.cause == source.cause and not condition.heat:
        return True
    switches = {device for device, _ in source_ends if not around.fabric.is_host(device)}
    reached = not set(ends).isdisjoint(source.victims) or condition.ports[0][0] in switches
    # A switch with a queue holds back whatever feeds it.
    reached |= not condition.heat and any(condition.ports[0][0] == device for device, _ in source.victims)
    # A dead link moves traffic to ports that no chain of busier ones need lead to.
    reached |= source.cause == "link_down" and len(switches) == len(source_ends)
    possible = same_link or (condition.may_be_echo and (reached or not around.fabric.ends))
    # A trickle of the same flood is noisier than its seat, and may be sampled at other moments.
    if (
        possible
        and condition.may_be_echo
        and 2 * condition.heat < source.heat
        and not around.fabric.is_host(condition.ports[0][0])
    ):
        own, seat = (np.nan_to_num(one.strength) for one in (condition, source))
        return bool(own[seat > seat.max() / 5].sum() > own.sum() / 2)
    return possible and bool(correlation(condition.strength, source.strength, around.seconds) > ALIKE)


def _by_device(around: Surroundings, conditions: list[Condition]) -> list[Condition]:
    """Many links of one device that fail alike are one fault, such as a dead spine."""
    ends = [_ends(around, one)[: 1 if one.cause == "pfc_storm" else 2] for one in conditions]
    counts = Counter((one.cause, device) for one, both in zip(conditions, ends, strict=True) for device, _ in both)
    groups: list[list[tuple[Condition, Port]]] = []
    for condition, both in zip(conditions, ends, strict=True):
        end = max(both, key=lambda port: counts[condition.cause, port[0]])
        for group in groups:
            first, first_end = group[0]
            alike = (first.cause, first_end[0]) == (condition.cause, end[0]) and not condition.heat
            if alike and correlation(condition.strength, first.strength, around.seconds) > ALIKE:
                group.append((condition, end))
                break
        else:
            groups.append([(condition, end)])
    merged = []
    for group in groups:
        first, (device, _) = group[0]
        if len(group) < (2 if around.fabric.is_host(device) else FAULTS_OF_A_SWITCH):
            merged += [condition for condition, _ in group]
            continue
        first.key, first.ports = f"{first.cause} {device}", [end for _, end in group]
        first.victims = list(dict.fromkeys(port for one, _ in group for port in one.victims if port not in first.ports))
        first.summary += f"; {len(group)} links of {device} are affected alike"
        merged.append(first)
    return merged


def _can_meet(around: Surroundings, condition: Condition) -> bool:
    """Whether the job's traffic crosses the origin or a victim. Where that cannot be known, it is only a suspect."""
    fabric, job = around.fabric, around.job
    if any(fabric.crosses(job.footprint, port) for port in condition.ports):
        return True
    port = condition.ports[0]
    if len(job.hosts) == 1:
        # Only a server uses the NICs of its one host.
        reached = port[0] in job.hosts or any(fabric.crosses(job.footprint, one) for one in condition.victims)
        return isinstance(job, Replicas) and reached
    if port[0] in job.hosts and not fabric.peer(port):
        return True
    if any(fabric.crosses(job.footprint, port) for port in condition.victims):
        condition.prior *= 0.95
        return True
    if around.is_foreign_host(port[0]) and not _may_hold_back(around, condition):
        return False
    unplaced = not job.footprint.leaves or (not fabric.peer(port) and port[0] in job.near)
    # A host that the cabling lacks may be a cabled one under another name.
    unplaced |= any(host not in fabric.ends for host in job.hosts)
    condition.prior *= UNPLACED
    condition.is_suspect = True
    return unplaced


def _may_hold_back(around: Surroundings, condition: Condition) -> bool:
    """A flood may share a link with the job. Another host's storm or broken link shows as pauses of the job's NICs."""
    by_host = list(map(around.rows_on, around.job.hosts))
    is_silent = np.asarray(np.isnan(around.paused_gain).all(axis=1))
    # A NIC may report twice, as an RDMA device and as a netdev, and only the netdev counts pauses.
    is_untold = condition.cause == "pfc_storm" and any(is_silent[rows].mean() > 0.5 for rows in by_host)
    if is_untold or condition.cause not in (*LINK_FAULTS, "pfc_storm"):
        return True
    paused = around.paused_gain[[row for rows in by_host for row in rows]]
    paused = paused[(paused > LEAST_PAUSED).any(axis=1)]
    return bool((correlation(paused, condition.strength, around.seconds) > ALIKE).any())
