"""A rank, NIC or rail that is slow from the start. It has no healthy past, so its peers are the baseline."""

from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np
import polars as pl

from tailwatch_pipelines.conditions.surroundings import Cause, Condition, Rank, Surroundings
from tailwatch_pipelines.conditions.telemetry import Job, Telemetry
from tailwatch_pipelines.fabric.model import Worker
from tailwatch_pipelines.history import Span
from tailwatch_pipelines.incidents.evidence import MOST_CULPRITS, of_condition
from tailwatch_pipelines.incidents.results import Culprit, Evidence, Explanation
from tailwatch_pipelines.incidents.thresholds import IncidentThresholds
from tailwatch_pipelines.signals.collectives import bus_bandwidth_gbs, rank_waits
from tailwatch_pipelines.signals.jobs import size_bin, worker_id
from tailwatch_pipelines.signals.ports import PACKET_BYTES
from tailwatch_pipelines.signals.tracks import median_of
from tailwatch_pipelines.wording import duration_text, gbps, listed, port_name

LEAST_CALLS, LEAST_PEERS = 4, 3
HARMFUL_ERROR_SHARE = 1e-6
# One NIC does the work of two when it carries this many times its equals' traffic and a neighbour next to none.
DOUBLED, UNUSED = 1.6, 0.1
# A job's bus bandwidth is set by a NIC when it lies between these shares of that NIC's speed.
BOUND_BY_NIC = (0.6, 1.05)
NO_PAST = "the job was like this from its start, so it is compared with its own other ranks and not with its past"

# What holds the job back, and the share of its time that this costs.
Handicap = tuple[Explanation, float]


def handicap(name: str, span: Span, telemetry: Telemetry, limits: IncidentThresholds) -> Handicap | None:
    job = Job(telemetry, name, span, span)
    timed = job.steps.drop_nulls("compute_us")
    calls = job.collectives.filter(pl.col("op") != "SendRecv")
    calls = rank_waits(calls).with_columns(worker_id(), size_bin()) if calls.height else calls
    # Where ranks report their compute time, that is the better witness of a slow one.
    found = _slow_transfers(job, calls, limits) if calls["host"].count() else None
    if not found and (timed.height or calls.height):
        found = _slow_computer(job, timed, limits) if timed.height else _late_rank(job, calls, limits)
    if found:
        found[0].not_checked.append(NO_PAST)
    return found


def _straggler(job: Job, late: pl.DataFrame, what: str, share: float) -> Handicap:
    ranks = [Rank(*who) for who in late.select("host", "gpu", "rank").rows()]
    key, summary = f"straggler {ranks[0].host or f'{job.name} {ranks[0]}'}", f"In {job.name}, {ranks[0]} {what}"
    return of_condition(Condition("straggler", key, np.ones(1), 1, summary, "", ranks=ranks), job, 0.85), min(
        share, 0.9
    )


def _slow_computer(job: Job, timed: pl.DataFrame, limits: IncidentThresholds) -> Handicap | None:
    """One host computes for longer than every other. A heavy pipeline stage spans several, and is no fault."""
    compute, unit = pl.col("compute_us"), pl.coalesce("host", pl.col("rank").cast(pl.String)).alias("unit")
    work = timed.group_by("host", "gpu", "rank", unit).agg(
        pl.col("duration_us").median(), compute.median(), low_us=compute.quantile(0.25), steps=pl.len()
    )
    work = work.filter(pl.col("steps") >= LEAST_CALLS).sort("compute_us", "rank", descending=True)
    if work["unit"].n_unique() < LEAST_PEERS:
        return None
    slowest = work.row(0, named=True)
    next_us = work.filter(pl.col("unit") != slowest["unit"])["compute_us"][0]
    late = work.filter(pl.col("low_us") - next_us > limits.handicap_share * pl.col("duration_us"))
    own, others = duration_text(slowest["compute_us"] / 1e6), duration_text(next_us / 1e6)
    what = f"computes for {own} a step; no other host needs over {others}"
    return (
        _straggler(job, late, what, (slowest["compute_us"] - next_us) / slowest["duration_us"]) if late.height else None
    )


def _late_rank(job: Job, calls: pl.DataFrame, limits: IncidentThresholds) -> Handicap | None:
    """One host enters its collectives last, time after time, and spends far less time in them than any other."""
    shapes = calls.group_by("worker", "comm", "op", "size").agg(
        pl.col("late_us", "duration_us").median(), calls=pl.len()
    )
    in_all = (pl.col("late_us", "duration_us") * pl.col("calls")).sum() / 1e6 / job.span.seconds
    ranks = shapes.filter(pl.col("calls") >= LEAST_CALLS).group_by("worker").agg(in_all).join(job.ranks, on="worker")
    ranks = ranks.with_columns(unit=pl.coalesce("host", pl.col("rank").cast(pl.String))).sort("late_us", "worker")
    others = ranks.filter(pl.col("unit") != pl.col("unit").last())
    if ranks.height < LEAST_PEERS or others.is_empty():
        return None
    held = pl.min_horizontal(
        pl.col("late_us") - others["late_us"].max(), others["duration_us"].min() - pl.col("duration_us")
    )
    late = ranks.with_columns(held=held).filter(pl.col("held") > limits.handicap_share).reverse()
    if late.is_empty():
        return None
    return _straggler(job, late, f"keeps its peers waiting for {late['held'][0]:.0%} of the time", late["held"][0])


def _slow_transfers(job: Job, calls: pl.DataFrame, limits: IncidentThresholds) -> Handicap | None:
    """Communicators that move the same data more slowly than their equals, or a job held to its slowest NIC."""
    comms = _transfers(calls)
    members = {
        comm: frozenset(rows.select("host", "gpu").unique().rows())
        for (comm,), rows in calls.drop_nulls("host").group_by("comm")
    }
    slow = comms.filter(
        pl.col("own_us") > limits.slow_group_ratio * pl.col("equal_us"), pl.col("equals") >= LEAST_PEERS
    )
    lost = (slow["own_us"] - slow["equal_us"]).to_numpy().max(initial=0) / 1e6 / job.span.seconds
    if lost > limits.least_rise:
        odd = next(_odd_ports(job, sorted({one for comm in slow["comm"] for one in members[comm]}, key=str)), None)
        explanation = of_condition(odd, job, odd.prior) if odd else _by_elimination(job.name, slow, comms, members)
        if explanation is None:
            return None
        ratio = float(slow["own_us"].sum()) / float(slow["equal_us"].sum())
        summary = f"Transfers in {slow.height} of the {comms.height} communicators of {job.name} take {ratio:.2f} times"
        explanation.evidence.append(
            Evidence(summary=f"{summary} as long as in their equals: {listed(map(str, slow['comm']))}")
        )
        return explanation, min(lost, 0.9)
    speeds = job.telemetry.read("ports", job.span, ["device", "port", "speed_gbps"], {"device": sorted(job.hosts)})
    speeds, bus_gbps = (
        speeds.filter(pl.col("speed_gbps") > 0),
        8 * comms["bus_gbs"].drop_nulls().to_numpy().max(initial=0),
    )
    for odd in _odd_ports(job, job.workers) if speeds["speed_gbps"].n_unique() > 1 else ():
        own = speeds.filter(device=odd.ports[0][0], port=odd.ports[0][1])["speed_gbps"].to_numpy()
        if odd.cause == "link_degraded" and len(own) and BOUND_BY_NIC[0] < bus_gbps / own.min() < BOUND_BY_NIC[1]:
            in_transfers = comms["own_us"].to_numpy().max() / 1e6 / job.span.seconds
            return of_condition(odd, job, odd.prior), min(float(odd.strength[0] * in_transfers), 0.9)
    return None


def _transfers(calls: pl.DataFrame) -> pl.DataFrame:
    """By communicator: its time in transfers, and what its faster equals need for the same ones. Equals run the same
    collective with as many ranks on as many hosts."""
    shape, took = ("comm", "op", "size"), pl.col("duration_us")
    whole = calls.group_by("collective").agg(pl.col(*shape, "bytes", "nranks").first(), took.min())
    extent = calls.group_by("comm").agg(hosts=pl.col("host").n_unique(), ranks=pl.col("worker").n_unique())
    shapes = (
        whole.group_by(shape)
        .agg(took.median(), pl.col("bytes", "nranks").max(), calls=pl.len())
        .join(extent, on="comm", nulls_equal=True)
        .filter(pl.col("calls") >= LEAST_CALLS, pl.col("hosts") > 1)
        .sort(shape)
    )
    alike = ("op", "size", "nranks", "hosts")
    shapes = shapes.with_columns(equal_us=took.quantile(0.25, "nearest").over(alike), equals=pl.len().over(alike))
    return shapes.group_by("comm", maintain_order=True).agg(
        pl.col("equals").max(),
        own_us=(took * pl.col("calls")).sum(),
        equal_us=(pl.col("equal_us") * pl.col("calls")).sum(),
        bus_gbs=pl.when(pl.col("hosts") == pl.col("ranks")).then(bus_bandwidth_gbs(took)).max(),
    )


def _odd_ports(job: Job, slow: Sequence[Worker]) -> Iterator[Condition]:
    """The NICs of the slow workers, and the uplinks above them, that differ from the job's others. Clearest first."""
    start, end = (np.array([time.timestamp()]) for time in (job.span.start, job.span.end))
    around, fabric = Surroundings(job.telemetry, job, start, end, np.ones(1), np.ones(1, np.bool_)), job.fabric
    own, hosts, found = fabric.footprint(slow), {host for host, _ in slow}, []
    nics = [port for port in around.ports if port[0] in job.hosts and (port in job.footprint.nics or not own.nics)]
    uplinks = [end[:2] for leaf in sorted(job.footprint.leaves) for end in fabric.uplinks(leaf)]
    for equals in (nics, [port for port in uplinks if port in around.row_of]):
        suspects = [port for port in equals if fabric.crosses(own, port) or (not own.nics and port[0] in hosts)]
        rows = [around.row_of[port] for port in equals]
        found += [one for port in suspects for one in _oddities(around, around.row_of[port], rows)]
    return iter(sorted(found, key=lambda condition: -condition.prior))


def _oddities(around: Surroundings, row: int, equals: list[int]) -> Iterator[Condition]:
    def against_equals(values: np.typing.NDArray[np.float64]) -> tuple[float, float]:
        return float(values[row, 0]), float(median_of(values[equals, 0]))

    def odd(cause: Cause, prior: float, what: str, strength: float = 1) -> Condition:
        return around.on_link(cause, row, np.array([strength]), prior, what, "")

    port, line = around.ports[row], around.line_bytes[row, 0]
    speed, usual = against_equals(around.port_values("speed_gbps"))
    if speed < 0.95 * usual:
        yield odd("link_degraded", 0.85, f"runs at {speed:g} Gb/s, its equals at {usual:g}", 1 - speed / usual)
    if around.port_values("link_up")[row, 0] == 0 and not around.on_host[row]:
        yield odd("link_down", 0.6, "is cabled but down")
    errors, usual = against_equals(np.fmax(around.port_values("errors"), around.at_peer(around.port_values("errors"))))
    if errors > max(HARMFUL_ERROR_SHARE * line / PACKET_BYTES, around.limits.over_siblings * usual):
        yield odd("link_errors", 0.75, f"counts {errors:,.1f} errors a second, its equals {usual:,.1f}")
    share, usual = against_equals(np.fmax(around.port_values("pausing"), around.at_peer(around.paused)))
    if around.on_host[row] and share > max(around.limits.paused_share, around.limits.over_siblings * usual):
        storm = odd("pfc_storm", 0.8, f"holds back its peer for {share:.0%} of the time, its equals for {usual:.1%}")
        storm.key = f"pauses {port_name(port)}"
        yield storm
    sent, usual = against_equals(around.load)
    unused = [one for one in around.rows_on(port[0]) if one in equals and around.load[one, 0] < UNUSED * usual]
    if around.on_host[row] and sent > DOUBLED * usual and unused:
        beside = around.ports[unused[0]]
        what = f"carries {gbps(sent * line)} and {beside[1]} beside it nothing, their equals {gbps(usual * line)}"
        shared = odd("congestion", 0.8, f"{what}: two GPUs share it")
        shared.ports.append(beside)
        yield shared


def _by_elimination(
    job: str, slow: pl.DataFrame, comms: pl.DataFrame, members: dict[object, frozenset[Worker]]
) -> Explanation | None:
    """With no counter to show why, groups that are slower may only be further apart. They are an incident when fast
    groups use the very same hosts (a slow rail), or when one GPU is all that several of them have in common."""
    slow_groups = [members[comm] for comm in slow["comm"]]
    fast_groups = [members[comm] for comm in comms.join(slow, on="comm", how="anti")["comm"]]
    cleared = frozenset[Worker]().union(*fast_groups)
    alone = Counter(min(group - cleared) for group in slow_groups if len(group - cleared) == 1)
    fast_hosts = {frozenset(host for host, _ in group) for group in fast_groups}
    rails = [group for group in slow_groups if frozenset(host for host, _ in group) in fast_hosts]
    repeated = sorted((worker for worker, count in alone.items() if count > 1), key=str)
    if not repeated and not rails:
        return None
    open_groups = [group - cleared for group in (slow_groups if repeated else rails) if group.isdisjoint(repeated)]
    undecided = sorted({worker for group in open_groups for worker in group}, key=str)
    notes = [f"{Rank(*one)} is slow with {alone[one]} partners that are fast with others" for one in repeated]
    notes += [
        f"One or more of {listed(str(Rank(*one)) for one in group)} is slow; the data cannot say which"
        for group in open_groups[:3]
    ]
    return Explanation(
        key=f"slow groups {job}",
        confidence=0.6 if repeated else 0.4,
        headline=f"slow transfers through {Rank(*repeated[0])}" if repeated else "one slow rail",
        culprits=[
            Culprit(device=host, host=host, gpu=gpu, role="origin" if (host, gpu) in repeated else "suspect")
            for host, gpu in [*repeated, *undecided][:MOST_CULPRITS]
        ],
        evidence=[Evidence(summary=note) for note in notes],
    )
