"""A rank, NIC or rail that is slow from the start. It has no healthy past, so its peers are the baseline."""

from collections import Counter
from datetime import timedelta

import polars as pl

from tailwatch_pipelines.fabric.model import Worker
from tailwatch_pipelines.history import Span
from tailwatch_pipelines.incidents import ranks
from tailwatch_pipelines.incidents.cases import Diagnosis, Finding, windows
from tailwatch_pipelines.incidents.episodes import Episode
from tailwatch_pipelines.incidents.jobs import JobRows
from tailwatch_pipelines.incidents.outliers import odd_nic
from tailwatch_pipelines.incidents.pace import COLLECTIVES, STEP
from tailwatch_pipelines.incidents.results import Culprit, Evidence
from tailwatch_pipelines.incidents.scene import Scene
from tailwatch_pipelines.incidents.stragglers import MOST_CULPRITS, straggler_finding
from tailwatch_pipelines.incidents.wording import duration, listed
from tailwatch_pipelines.signals.collectives import bus_bandwidth_gbs

LEAST_CALLS, LEAST_PEERS = 4, 3
NO_PAST = "the job was like this from its start, so it is compared with its own other ranks and not with its past"


def diagnose_opening(episode: Episode, scene: Scene) -> Diagnosis:
    if episode.source not in (COLLECTIVES, STEP):
        return Diagnosis()
    before, during = windows(episode, scene.limits)
    job = JobRows(episode, scene, before, during)
    # Where ranks report their compute time, the steps' own opening judges them: that is the better witness.
    timed = job.timings.drop_nulls("compute_us")
    if episode.source == STEP:
        diagnosis = _slow_computer(episode, job, timed, scene)
    else:
        diagnosis = _slow_transfers(episode, job, scene) or (None if timed.height else _late_rank(episode, job, scene))
    if diagnosis is None:
        return Diagnosis()
    job.name_ranks(diagnosis.findings[0].culprits)
    diagnosis.not_checked.append(NO_PAST)
    diagnosis.gpus = job.gpu_count
    return diagnosis


def _seconds_covered(rows: pl.DataFrame) -> float:
    span = rows.select((pl.col("time") + pl.col("duration_us").cast(pl.Duration("us"))).max() - pl.col("time").min())
    length: timedelta = span.item()
    return max(length.total_seconds(), 1e-3)


def _slow_computer(episode: Episode, job: JobRows, timed: pl.DataFrame, scene: Scene) -> Diagnosis | None:
    """One host computes for longer than every other. A heavy pipeline stage spans several, and is no fault."""
    compute, unit = pl.col("compute_us"), pl.coalesce("host", pl.col("rank").cast(pl.String)).alias("unit")
    work = timed.group_by("worker", unit).agg(
        pl.col("host", "rank").first(),
        pl.col("duration_us").median(),
        compute.median(),
        low_us=compute.quantile(0.25),
        steps=pl.len(),
    )
    work = work.filter(pl.col("steps") >= LEAST_CALLS).sort("compute_us", "worker", descending=True)
    if work["unit"].n_unique() < LEAST_PEERS:
        return None
    slowest = work.row(0, named=True)
    next_us = work.filter(pl.col("unit") != slowest["unit"])["compute_us"][0]
    late = work.filter(pl.col("low_us") - next_us > scene.limits.handicap_share * pl.col("duration_us"))
    if late.is_empty():
        return None
    held_us = slowest["compute_us"] - next_us
    stragglers = [
        ranks.Straggler(ranks.Rank(host, None, rank), (own_us - next_us) * steps, held_us * steps)
        for host, rank, own_us, steps in late.select("host", "rank", "compute_us", "steps").iter_rows()
    ]
    finding = straggler_finding(episode.job, stragglers, job.gpus, job.during)
    summary = f"{stragglers[0].who} computes for {duration(slowest['compute_us'])} a step; no other host needs over "
    finding.evidence[0] = Evidence(summary=f"In {episode.job}, {summary}{duration(next_us)}")
    share = min(held_us / slowest["duration_us"], 0.99)
    return Diagnosis(findings=[finding], loss_rate=share * (work.height - late.height), slowdown=1 / (1 - share))


def _late_rank(episode: Episode, job: JobRows, scene: Scene) -> Diagnosis | None:
    """One host spends far less time in collectives than its peers, who wait for it."""
    rows = job.collectives.filter(pl.col("op") != "SendRecv")
    shapes = ranks.time_in_collectives(rows).filter(pl.col("calls") >= LEAST_CALLS, pl.col("lead_us").is_not_null())
    workers = ranks.against_peers(shapes, pl.col("own_us"), pl.col("variance"))
    if workers.height < LEAST_PEERS:
        return None
    seconds, names = _seconds_covered(rows), ranks.ranks_of(rows)
    # A rank in fewer communicators than its peers is not late for it, so it must also trail within each collective.
    leads = shapes.group_by("worker").agg(trail_us=(pl.col("lead_us") * pl.col("calls")).sum())
    workers = workers.join(leads, on="worker").with_columns(held_us=pl.min_horizontal("held_us", "trail_us"))
    least_us = scene.limits.handicap_share * seconds * 1e6
    late = workers.filter(pl.col("held_us") > least_us / 2).sort("held_us", "worker", descending=True)
    clear = late.filter(pl.col("held_us") > least_us, pl.col("held_us") > scene.limits.rise_sigmas * pl.col("error_us"))
    if clear.is_empty() or len({names[worker].host or worker for worker in late["worker"]}) > 1:
        return None
    stragglers = [
        ranks.Straggler(names[one], held, held) for one, held in clear.select("worker", "held_us").iter_rows()
    ]
    waiting = rows.filter(pl.col("comm").is_in(rows.join(clear, on="worker", how="semi")["comm"].unique().implode()))
    lost_us = stragglers[0].held_us * (waiting["worker"].n_unique() - clear.height)
    total_us = float(rows["duration_us"].sum())
    return Diagnosis(
        findings=[straggler_finding(episode.job, stragglers, job.gpus, job.during)],
        loss_rate=lost_us / 1e6 / seconds,
        slowdown=total_us / max(total_us - lost_us, total_us / 100),
    )


def _slow_transfers(episode: Episode, job: JobRows, scene: Scene) -> Diagnosis | None:
    """Communicators that move the same data more slowly than their equals, or a job held to its slowest NIC."""
    rows = job.collectives.filter(pl.col("op") != "SendRecv", pl.col("host").is_not_null())
    if rows.is_empty():
        return None
    members, seconds = ranks.members_of(rows), _seconds_covered(rows)
    comms = _transfers(rows)
    slow = comms.filter(
        pl.col("own_us") > scene.limits.slow_group_ratio * pl.col("equal_us"), pl.col("equals") >= LEAST_PEERS
    )
    lost_us = float(slow.select(((pl.col("own_us") - pl.col("equal_us")) * pl.col("ranks")).sum()).item())
    total_us = float(rows["duration_us"].sum())
    bus_gbps = 8 * (comms["bus_gbs"].drop_nulls().to_numpy().max(initial=0))
    window = Span(job.during.start - timedelta(seconds=30), job.during.end)
    if lost_us < scene.limits.least_rise * total_us:
        finding, share = odd_nic(scene, window, job.workers, job.workers, bus_gbps=bus_gbps)
        lost_us = share * total_us
    else:
        slow_workers = sorted({one for comm in slow["comm"] for one in members[comm]}, key=str)
        finding = odd_nic(scene, window, slow_workers, job.workers)[0] or _by_elimination(
            episode.job, slow, comms, members
        )
        if finding:
            ratio = float(slow["own_us"].sum()) / float(slow["equal_us"].sum())
            counts = f"{slow.height} of the {comms.height} communicators of {episode.job}"
            summary = f"Transfers in {counts} take {ratio:.2f} times as long as in their equals"
            finding.evidence.append(Evidence(summary=f"{summary}: {listed(slow['comm'].to_list())}"))
    if finding is None:
        return None
    slowdown = total_us / max(total_us - lost_us, total_us / 100)
    return Diagnosis(findings=[finding], loss_rate=lost_us / 1e6 / seconds, slowdown=slowdown)


def _transfers(rows: pl.DataFrame) -> pl.DataFrame:
    """By communicator: its time in transfers, and what its faster equals need for the same ones. Equals run the same
    collective with as many ranks on as many hosts."""
    calls = rows.group_by("call").agg(pl.col(*ranks.SHAPE, "bytes", "nranks").first(), pl.col("duration_us").min())
    extent = rows.group_by("comm").agg(hosts=pl.col("host").n_unique(), ranks=pl.col("worker").n_unique())
    shapes = (
        calls.group_by(ranks.SHAPE)
        .agg(pl.col("duration_us").median(), pl.col("bytes", "nranks").max(), calls=pl.len())
        .join(extent, on="comm")
        .filter(pl.col("calls") >= LEAST_CALLS, pl.col("hosts") > 1)
        .sort(ranks.SHAPE)
    )
    alike, took = ("op", "size", "nranks", "hosts"), pl.col("duration_us")
    shapes = shapes.with_columns(equal_us=took.quantile(0.25, "nearest").over(alike), equals=pl.len().over(alike))
    return shapes.group_by("comm", maintain_order=True).agg(
        pl.col("ranks", "equals").max(),
        own_us=(took * pl.col("calls")).sum(),
        equal_us=(pl.col("equal_us") * pl.col("calls")).sum(),
        bus_gbs=pl.when(pl.col("hosts") == pl.col("ranks")).then(bus_bandwidth_gbs(took)).max(),
    )


def _by_elimination(
    job: str, slow: pl.DataFrame, comms: pl.DataFrame, members: dict[str, frozenset[Worker]]
) -> Finding | None:
    """With no counter to show why, groups that are slower may only be further apart. They are a finding when fast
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
    notes = [f"{_name(one)} is slow with {alone[one]} partners that are fast with others" for one in repeated]
    notes += [
        f"One or more of {listed(sorted(map(_name, group)))} is slow; the data cannot say which"
        for group in open_groups[:3]
    ]
    return Finding(
        cause="unexplained",
        key=f"slow groups {job}",
        confidence=0.6 if repeated else 0.4,
        headline=f"slow transfers through {_name(repeated[0])}" if repeated else "one slow rail",
        culprits=[
            Culprit(device=host, host=host, gpu=gpu, role="origin" if (host, gpu) in repeated else "suspect")
            for host, gpu in [*repeated, *undecided][:MOST_CULPRITS]
        ],
        evidence=[Evidence(summary=note) for note in notes],
    )


def _name(worker: Worker) -> str:
    return str(ranks.Rank(*worker, None))
