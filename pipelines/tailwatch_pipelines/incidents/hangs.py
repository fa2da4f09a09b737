"""A job that shows no progress: hung, finished, or only unreported. Silence alone is never a hang."""

from datetime import timedelta

import polars as pl

from tailwatch_pipelines.history import Span
from tailwatch_pipelines.incidents import blame, idling, ranks
from tailwatch_pipelines.incidents.cases import Diagnosis, Finding, windows
from tailwatch_pipelines.incidents.episodes import Episode, moment
from tailwatch_pipelines.incidents.jobs import JobRows
from tailwatch_pipelines.incidents.results import Evidence
from tailwatch_pipelines.incidents.scene import INSTANT, MINUTE, Scene
from tailwatch_pipelines.incidents.stragglers import MOST_CULPRITS, gpu_health, rank_culprit
from tailwatch_pipelines.incidents.wording import listed

BUSY_UTIL, IDLE_UTIL = 0.9, 0.05
# A waiting kernel keeps a few SMs busy and no tensor core. Against the GPU's own past, it stays under these.
SPINNING_BELOW = {"tensor_active": 0.1, "sm_active": 0.45, "power_w": 0.55}
QUIET_TRAFFIC = 0.02


def diagnose_stall(episode: Episode, scene: Scene) -> Diagnosis:
    _, during = windows(episode, scene.limits)
    reach = timedelta(seconds=max(scene.limits.evidence_seconds / 2, 3 * episode.spacing_seconds))
    before = Span(during.start - reach, during.start + INSTANT)
    ends = scene.placements(episode.job, during.start)["end"]
    if ends.len() and (ends <= during.end).fill_null(False).all():
        return Diagnosis()
    job = JobRows(episode, scene, before, during)
    states = _gpu_states(job.gpus, episode.job, before, during)
    # Without SM, tensor or power readings, or without any GPU readings, quiet NICs must show that nothing moves.
    may_wait = _most(states, "spinning", "busy") if states.height else not ends.is_empty()
    if not _most(states, "spinning") and not (may_wait and _nics_are_quiet(job, scene, before, during)):
        return Diagnosis()
    finding = _dead_link(job, scene, before, during) or _hang(episode, job, states, during)
    idle = idling.inactivity(job.gpus, before)
    finding.evidence.insert(0, _symptoms(episode, states, idle))
    finding.trails += idle.trails(episode.job) if idle else []
    job.name_ranks(finding.culprits)
    not_checked = [] if states.height else ["no GPU telemetry: only that can show which rank is not waiting"]
    return Diagnosis(findings=[finding], not_checked=not_checked, gpus=job.gpu_count or len(job.workers))


def _most(states: pl.DataFrame, *wanted: str) -> bool:
    return 2 * states["state"].is_in(wanted).sum() >= states.height > 0


def _gpu_states(gpus: pl.DataFrame, job: str, before: Span, during: Span) -> pl.DataFrame:
    """What each GPU did at the end of `during`. An exporter may lag by half a minute, so only its last word counts."""
    metrics = ("util", *SPINNING_BELOW)
    usual = gpus.filter(before.holds()).group_by("host", "gpu").agg(pl.col(metrics).mean())
    late = gpus.filter(pl.col("time") >= during.start + (during.end - during.start) / 2)
    last = late.group_by("host", "gpu").agg(pl.col("job", *metrics).drop_nulls().last(), heard=True)
    if last.is_empty():
        return last.select("host", "gpu", state=pl.lit(""))
    fallen = pl.coalesce(
        pl.when(pl.col(f"{name}_before") > 0.01).then(pl.col(name) < share * pl.col(f"{name}_before"))
        for name, share in SPINNING_BELOW.items()
    )
    kernel_runs = pl.coalesce(pl.col("util") >= BUSY_UTIL, pl.col("sm_active") > IDLE_UTIL)
    state = (
        pl.when(pl.col("heard").is_null()).then(pl.lit("silent"))
        .when(pl.col("job") != job).then(pl.lit("reassigned"))
        .when(pl.coalesce("util", "sm_active") <= IDLE_UTIL).then(pl.lit("idle"))
        .when(kernel_runs & fallen).then(pl.lit("spinning"))
        .when(kernel_runs & fallen.is_null()).then(pl.lit("busy"))
        .otherwise(pl.lit("computing"))
    )  # fmt: skip
    both = last.join(usual, on=["host", "gpu"], how="full", coalesce=True, suffix="_before")
    in_use = (pl.coalesce("util_before", "sm_active_before") > IDLE_UTIL).fill_null(True)
    return both.filter(in_use).select("host", "gpu", state=state).sort("host", "gpu")


def _nics_are_quiet(job: JobRows, scene: Scene, before: Span, during: Span) -> bool:
    """Its hosts still report, and send next to nothing. So it is not only the profiler that stopped."""
    contrast, _ = scene.fabric(before, Span(during.start + (during.end - during.start) / 2, during.end))
    topology = scene.topology(during.start)
    cabled = [contrast.at(nic) for nic in sorted(topology.footprint(job.workers).nics)]
    sent = [nic["tx_bytes"] for nic in cabled or [shift for host in sorted(job.hosts) for shift in contrast.on(host)]]
    known = [(one.before, one.during) for one in sent if one.before is not None and one.during is not None]
    return sum(now for _, now in known) < QUIET_TRAFFIC * sum(was for was, _ in known)


def _dead_link(job: JobRows, scene: Scene, before: Span, during: Span) -> Finding | None:
    """A NIC that lost its link, or that pauses without end, stops its job without any rank being late."""
    contrast, faults = scene.fabric(Span(before.start - MINUTE, before.start + (before.end - before.start) / 2), during)
    topology = scene.topology(during.start)
    nics = topology.footprint(job.workers).nics
    for fault in faults:
        origin = fault.ports[0]
        own = origin in nics or topology.peer(origin) in nics or (not nics and origin[0] in job.hosts)
        stuck = fault.cause == "pfc_storm" and (contrast.at(origin)["pausing"].during or 0) > BUSY_UTIL
        if own and (fault.cause == "link_down" or stuck):
            return blame.network_finding(blame.Suspect(fault, 0.9, frozenset(), cabled=True), contrast, topology, None)
    return None


def _hang(episode: Episode, job: JobRows, states: pl.DataFrame, during: Span) -> Finding:
    known = list(ranks.ranks_of(job.collectives).values()) or [
        ranks.Rank(host, None, rank) for host, rank in job.timings.select("host", "rank").unique().iter_rows()
    ]
    waiting = "spinning" if "spinning" in states["state"] else "busy"
    odd = states.filter(pl.col("state") != waiting).sort(pl.col("state") != "idle", maintain_order=True)
    absent = [(_rank_at(host, gpu, known), state) for host, gpu, state in odd.iter_rows()]
    evidence = []
    if absent:
        who, state = absent[0]
        did = "stopped reporting" if state == "silent" else f"is {state}"
        summary = f"{who} never entered {_next_collective(job.collectives, who)}: its GPU {did} while the others wait"
        summary += f". Also absent: {listed([str(one) for one, _ in absent[1:]])}" if absent[1:] else ""
        evidence = [Evidence(summary=summary[0].upper() + summary[1:]), *gpu_health(who, job.gpus, during)]
    return Finding(
        cause="hang",
        key=f"hang {episode.job}",
        confidence=0.95 if absent else 0.75 if waiting == "spinning" else 0.5,
        headline=f"a hang, waiting for {absent[0][0]}" if absent else "a hang",
        culprits=[
            rank_culprit(who, certain=state == "idle" or len(absent) == 1) for who, state in absent[:MOST_CULPRITS]
        ],
        evidence=evidence,
    )


def _rank_at(host: str, gpu: int, known: list[ranks.Rank]) -> ranks.Rank:
    users = [one for one in known if one.host == host and one.gpu in (None, gpu)]
    return ranks.Rank(host, gpu, users[0].rank if len(users) == 1 else None)


def _next_collective(collectives: pl.DataFrame, who: ranks.Rank) -> str:
    own = collectives.filter(
        pl.col("host") == who.host, (pl.col("gpu") == who.gpu).fill_null(True) if who.gpu is not None else True
    )
    last = own.drop_nulls("seq").sort("time", "comm").tail(1)
    if last.is_empty():
        return "its next collective"
    op, seq, comm = last.select("op", "seq", "comm").row(0)
    return f"the collective after {op} {seq:,}" + (f" of communicator {comm}" if comm else "")


def _symptoms(episode: Episode, states: pl.DataFrame, idle: idling.Idleness | None) -> Evidence:
    summary = f"{episode.job} made no progress for over {episode.noticed - episode.start:.0f} s"
    summary += f" after {moment(episode.start):%H:%M:%S} UTC"
    if spinning := states.filter(state="spinning").height:
        summary += (
            f"; {spinning:,} of its {states.height:,} GPUs read as busy but compute nothing, as inside a collective"
        )
    else:
        summary += "; it still holds its hosts, and their NICs send nothing"
    return Evidence(summary=summary, series=[idle.series(episode.job)] if idle else [])
