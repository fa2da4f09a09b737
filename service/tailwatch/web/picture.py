"""What an incident's view draws besides its evidence: the tail of its collectives, and its part of the fabric."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from datetime import timedelta
from typing import Literal

import polars as pl
from pydantic import BaseModel

from tailwatch_pipelines.fabric.joined import JoinedHistory
from tailwatch_pipelines.fabric.model import Fabric
from tailwatch_pipelines.history import Span
from tailwatch_pipelines.incidents.results import Incident, Series
from tailwatch_pipelines.wording import natural

# More than this cannot be read side by side.
MOST_IN_A_TIER = 12

NodeRole = Literal["origin", "suspect", "victim", "slowed", "on_path", "other"]
CableRole = Literal["origin", "affected", "on_path", "other"]
NODE_ORDER: tuple[NodeRole, ...] = ("origin", "suspect", "victim", "slowed", "on_path", "other")

# Every rank of a running job takes part in some collective within this long.
GLIMPSE = timedelta(seconds=15)
MOST_JOBS, MOST_POINTS = 3, 100
# Beyond this many rows, only the start of each point's interval is read.
MOST_ROWS = 1_000_000
# A percentile of fewer durations is mostly noise.
ROWS_A_POINT = 30
SHAPE = ["job", "op", "bytes"]


class Node(BaseModel):
    name: str
    # Hosts are tier 0, leaves 1, spines 2.
    tier: int
    role: NodeRole


class Cable(BaseModel):
    """The cables between two devices. `source` is the end nearer to the origin."""

    source: str
    target: str
    count: int
    # "affected": counters show the fault's effects on it. "on_path": it lies between the origin and a slowed host.
    role: CableRole
    ports: list[str] = []


class FabricPicture(BaseModel):
    nodes: list[Node]
    cables: list[Cable]
    # By tier, how many devices are left out.
    omitted: dict[int, int]


def fabric_picture(incident: Incident, fabric: Fabric, slowed: Collection[str] = ()) -> FabricPicture:
    neighbours = {device: Counter(end.peer_device for end in ends) for device, ends in fabric.ends.items()}
    distances = _distances(incident, fabric, neighbours)
    paths = _paths_to(slowed, distances, neighbours, fabric.hosts)
    roles = _roles(incident, slowed, paths)
    nodes, omitted = _chosen(roles, fabric, neighbours)
    shown = {node.name for node in nodes}
    cables = []
    for source in sorted(shown):
        for target in sorted(shown.intersection(neighbours[source])):
            if (distances.get(source, len(neighbours)), source) < (distances.get(target, len(neighbours)), target):
                on_path = (source, target) in paths
                cables.append(_cable(incident, source, target, neighbours[source][target], on_path))
    return FabricPicture(nodes=nodes, cables=cables, omitted=omitted)


def _distances(incident: Incident, fabric: Fabric, neighbours: Mapping[str, Counter[str]]) -> dict[str, int]:
    """Hops from a faulty port. Hosts forward nothing, and a fault inside a host has no path through the fabric."""
    origin = incident.culprits[0] if incident.culprits else None
    if origin is None or origin.port is None or origin.device is None or origin.device not in neighbours:
        return {}
    distances = {origin.device: 0}
    frontier = set(neighbours[origin.device])
    if origin.device in fabric.hosts:
        frontier &= {origin.peer_device}
    while reached := frontier - distances.keys():
        distances |= dict.fromkeys(reached, max(distances.values()) + 1)
        frontier = {other for name in reached - fabric.hosts for other in neighbours[name]}
    return distances


def _paths_to(
    targets: Iterable[str], distances: Mapping[str, int], neighbours: Mapping[str, Counter[str]], hosts: Collection[str]
) -> set[tuple[str, str]]:
    """The hops of every shortest path from the origin."""
    hops: set[tuple[str, str]] = set()
    seen = frontier = {target for target in targets if target in distances}
    while frontier:
        steps = {
            (nearer, name)
            for name in frontier
            for nearer in neighbours[name]
            if distances.get(nearer) == distances[name] - 1 and (nearer not in hosts or distances[nearer] == 0)
        }
        hops |= steps
        frontier = {nearer for nearer, _ in steps} - seen
        seen = seen | frontier
    return hops


def _roles(incident: Incident, slowed: Collection[str], paths: set[tuple[str, str]]) -> dict[str, NodeRole]:
    roles: dict[str, NodeRole] = {name: "on_path" for hop in paths for name in hop}
    roles |= {name: "on_path" for hop in incident.path for name in (hop.device, hop.peer_device)}
    roles |= dict.fromkeys(slowed, "slowed")
    for culprit in sorted(incident.culprits, key=lambda culprit: -NODE_ORDER.index(culprit.role)):
        if culprit.device:
            roles[culprit.device] = culprit.role
    return roles


def _chosen(
    roles: Mapping[str, NodeRole], fabric: Fabric, neighbours: Mapping[str, Counter[str]]
) -> tuple[list[Node], dict[int, int]]:
    """In each tier, the devices that matter most, then those cabled to the most that do."""
    tiers: defaultdict[int, list[Node]] = defaultdict(list)
    for name, tier in fabric.tiers.items():
        tiers[tier].append(Node(name=name, tier=tier, role=roles.get(name, "other")))
    blamed = {name for name, role in roles.items() if role in ("origin", "suspect", "victim")}

    def importance(node: Node) -> tuple[object, ...]:
        near = neighbours[node.name].keys()
        return NODE_ORDER.index(node.role), -len(near & blamed), -len(near & roles.keys()), natural(node.name)

    nodes, omitted = [], {}
    for tier, members in sorted(tiers.items()):
        nodes += sorted(sorted(members, key=importance)[:MOST_IN_A_TIER], key=lambda node: natural(node.name))
        if len(members) > MOST_IN_A_TIER:
            omitted[tier] = len(members) - MOST_IN_A_TIER
    return nodes, omitted


def _cable(incident: Incident, source: str, target: str, count: int, on_path: bool) -> Cable:
    hops = [hop for hop in incident.path if {hop.device, hop.peer_device} == {source, target}]
    role: CableRole = "affected" if hops else "on_path" if on_path else "other"
    if hops and hops[0] == incident.path[0]:
        role = "origin"
    ports = [f"{hop.device} {hop.port} to {hop.peer_device} {hop.peer_port}" for hop in hops]
    return Cable(source=source, target=target, count=count, role=role, ports=ports)


class Picture(BaseModel):
    # The p99 of each job's costliest kind of collective. It is empty once the samples have expired.
    tail: list[Series] = []
    fabric: FabricPicture | None = None


def picture_of(incident: Incident, history: JoinedHistory) -> Picture:
    onset = Span(incident.start - GLIMPSE, incident.start + GLIMPSE)
    glimpse = history.read("collectives", onset, columns=["host"], where={"job": incident.jobs})
    placed = history.tenancies(onset).filter(pl.col("job").is_in(incident.jobs))
    hosts = set(pl.concat([glimpse["host"], placed["host"]]).drop_nulls().unique())
    fabric = history.fabric(incident.start)
    return Picture(
        tail=_tail(incident, history, glimpse.height / onset.seconds),
        fabric=fabric_picture(incident, fabric, hosts) if fabric.ends else None,
    )


def _tail(incident: Incident, history: JoinedHistory, rows_a_second: float) -> list[Series]:
    times = [time for evidence in incident.evidence for series in evidence.series for time in series.times]
    if not times or not rows_a_second:
        return []
    # It goes on past the end to show the recovery, unless that would squeeze the onset out of sight.
    first, evidence = min(times), max(times) - min(times) + timedelta(seconds=1)
    span = Span(first, min(max(first + evidence, incident.end or first) + evidence / 8, first + 2 * evidence))
    step = max(timedelta(seconds=span.seconds // MOST_POINTS + 1), timedelta(seconds=2))
    share = MOST_ROWS / (rows_a_second * span.seconds)
    starts = (span.start + step * number for number in range(int(span.seconds / step.total_seconds()) + 1))
    pieces = [span] if share >= 1 else [Span(start, start + step * share) for start in starts]
    jobs = sorted(incident.jobs, key=lambda job: -incident.lost_gpu_seconds_by_job.get(job, 0))[:MOST_JOBS]
    columns = ["time", *SHAPE, "duration_us"]
    rows = pl.concat(history.read("collectives", piece, columns=columns, where={"job": jobs}) for piece in pieces)
    if rows.is_empty():
        return []
    # Durations of different sizes are not comparable, so each job is shown by one.
    shapes = rows.group_by(SHAPE).agg(pl.col("duration_us").sum()).sort("duration_us", *SHAPE, descending=True)
    costliest = shapes.unique("job", keep="first", maintain_order=True).select(SHAPE)
    return [_p99(rows.join(shape, on=SHAPE, nulls_equal=True), span, step) for shape in costliest.iter_slices(n_rows=1)]


def _p99(rows: pl.DataFrame, span: Span, step: timedelta) -> Series:
    job, op = rows.select("job", "op").row(0)
    covered_us = rows.select((pl.col("time").max() - pl.col("time").min()).dt.total_microseconds()).item()
    step_us = max(step.total_seconds() * 1e6, covered_us * ROWS_A_POINT / rows.height)
    point = ((pl.col("time") - span.start).dt.total_microseconds() // step_us).cast(pl.Int64)
    p99 = dict(rows.group_by(point).agg(pl.col("duration_us").quantile(0.99) / 1e6).iter_rows())
    # Where nothing finished there is a gap, not a line.
    points = range(min(p99), max(p99) + 1)
    times = [span.start + timedelta(microseconds=(point + 0.5) * step_us) for point in points]
    name = f"{job}: {op} p99 over its ranks"
    return Series(name=name, kind="collectives", unit="s", times=times, values=[p99.get(point) for point in points])
