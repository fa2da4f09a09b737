"""Weighs the evidence for each cause of one job's slowdown."""

from datetime import timedelta
from fnmatch import fnmatchcase

import polars as pl

from tailwatch_pipelines.history import Span
from tailwatch_pipelines.incidents import blame, idling, ranks
from tailwatch_pipelines.incidents.cases import LEAST_WINDOW_SECONDS, Diagnosis, Finding, long_before, windows
from tailwatch_pipelines.incidents.checks import network_checks
from tailwatch_pipelines.incidents.contrast import Contrast
from tailwatch_pipelines.incidents.episodes import Episode, moment
from tailwatch_pipelines.incidents.jobs import JobRows
from tailwatch_pipelines.incidents.neighbours import newcomers
from tailwatch_pipelines.incidents.pace import COLLECTIVES
from tailwatch_pipelines.incidents.results import Culprit, Evidence
from tailwatch_pipelines.incidents.scene import Scene
from tailwatch_pipelines.incidents.stragglers import moving_straggler, straggler_finding
from tailwatch_pipelines.incidents.wording import duration, listed
from tailwatch_pipelines.regressions.changes import scope_names

# Below this share of the added time, the network is not the reason, whatever its counters do.
LEAST_NETWORK_SHARE = 0.2
# Beside a straggler it needs more, since a late rank causes an incast when it arrives.
LEAST_SECOND_SHARE = 0.35
# So many faults at once are no coincidence, if something was rolled out.
FAULTS_OF_A_ROLLOUT = 4


def diagnose_slowdown(episode: Episode, scene: Scene) -> Diagnosis:
    before, during = windows(episode, scene.limits)
    job = JobRows(episode, scene, before, during)
    profile = job.profile()
    topology = scene.topology(during.start)
    idle = job.idleness(profile)
    share = profile.network_share
    possible = share is None or share >= (LEAST_SECOND_SHARE if profile.stragglers else LEAST_NETWORK_SHARE)
    contrast, suspects = _suspects(episode, scene, profile.groups if possible else [])
    picked = blame.chosen(suspects, profile.groups)
    leaves = topology.footprint(job.workers).leaves
    change = _change(episode, scene, {episode.job, *job.hosts, *leaves}, topology_known=bool(leaves))
    if change and sum(one.score >= blame.LEAST_SECOND_SCORE for one in suspects) >= FAULTS_OF_A_ROLLOUT:
        picked = []
    findings = [blame.network_finding(suspect, contrast, topology, idle[-1] if idle else None) for suspect in picked]
    _split_cost(findings, [suspect.score for suspect in picked], min(share or 1, 0.9) if profile.stragglers else 1)
    if profile.stragglers:
        findings.append(straggler_finding(episode.job, profile.stragglers, job.gpus, during))
        findings[-1].share = 1 - sum(finding.share for finding in findings[:-1])
    elif not possible and (moving := moving_straggler(episode.job, profile)):
        findings.append(moving)
    evidence = _pace_evidence(episode, job, profile)
    trails = idling.trails_of(evidence[0].series[0], source="slowness") if evidence else []
    trails += [trail for one in idle for trail in one.trails(episode.job)]
    evidence += idling.idle_evidence(episode.job, idle, job.before, job.during)
    if change and findings:
        evidence += change.evidence
    elif change:
        findings.append(change)
    shared = possible and all(one.fault.cause == "congestion" and not one.fault.stands_alone for one in picked)
    arrivals = (
        newcomers(episode.job, leaves, topology, scene, before, during)
        if shared and len(findings) == len(picked)
        else []
    )
    if arrivals:
        evidence.append(Evidence(summary=f"{listed(arrivals)} began new collectives on the same switches at that time"))
    ruled_out, not_checked = network_checks(contrast, topology, job.hosts, {one.fault.cause for one in suspects})
    if not possible:
        ruled_out = [f"the network: transfers account for {max(share or 0, 0):.0%} of the added time"]
    elif share is not None and not profile.stragglers:
        ruled_out.append("straggler: no rank's own work grew against its peers'")
    if not change:
        ruled_out.append("change: none that concerns the job was recorded near the onset")
    for finding in findings:
        job.name_ranks(finding.culprits)
    return Diagnosis(
        findings=findings,
        evidence=evidence,
        trails=trails,
        ruled_out=ruled_out,
        not_checked=[*not_checked, *_gaps(job, profile)],
        leaves=sorted(leaves),
        gpus=job.gpu_count,
        ranks=profile.ranks,
        coverage=profile.coverage,
        network_possible=possible,
        crowded=bool(arrivals),
    )


def _suspects(episode: Episode, scene: Scene, groups: list[ranks.Group]) -> tuple[Contrast, list[blame.Suspect]]:
    """Over half an hour traffic shifts for many reasons, so against the earlier stretch only broken parts count."""
    before, during = windows(episode, scene.limits)
    topology, earlier = scene.topology(during.start), long_before(episode, scene.limits)
    contrast, faults = scene.fabric(before, during)
    suspects = blame.suspects(faults, groups, contrast, topology, scene.limits)
    if groups and earlier and not blame.chosen(suspects, groups):
        drift, faults = scene.fabric(earlier, during)
        creeping = [fault for fault in faults if fault.cause in ("pfc_storm", "link_errors")]
        if found := blame.suspects(creeping, groups, drift, topology, scene.limits):
            return drift, found
    return contrast, suspects


def _split_cost(findings: list[Finding], scores: list[float], total: float) -> None:
    for finding, score in zip(findings, scores, strict=True):
        finding.share = total * score / sum(scores)


def _change(episode: Episode, scene: Scene, names: set[str], *, topology_known: bool) -> Finding | None:
    """The latest change recorded shortly before the onset whose scope holds the job, its hosts or a switch."""
    onset = moment(episode.start)
    near = Span(onset, onset).widened(
        timedelta(seconds=scene.limits.change_lead_seconds), timedelta(seconds=LEAST_WINDOW_SECONDS)
    )
    topology = scene.topology(onset)
    switches = {device for device in topology.cabling["device"].unique() if not topology.is_host(device)}
    changes = scene.history.read("changes", near).sort("time", "kind", "scope", descending=True)
    for change in changes.iter_rows(named=True):
        patterns = scope_names(change["scope"])
        upper = {
            one for one in switches if topology_known and not any(map(topology.faces_host, topology.ports_of(one)))
        }
        touched = sorted(name for name in names | upper if any(name == p or fnmatchcase(name, p) for p in patterns))
        if not touched:
            continue
        what = f"the {change['kind']} change" + (f" to {change['to']}" if change["to"] else "")
        summary = f"{what[0].upper()}{what[1:]} was recorded at {change['time']:%H:%M:%S} UTC for {change['scope']}"
        devices = [] if "*" in patterns else [name for name in touched if name != episode.job]
        return Finding(
            cause="change",
            key=f"change {change['time'].isoformat()} {change['kind']}",
            confidence=0.6,
            headline=what,
            culprits=[Culprit(device=device, role="suspect") for device in devices[: blame.MOST_VICTIMS]],
            evidence=[Evidence(summary=summary)],
        )
    return None


def _pace_evidence(episode: Episode, job: JobRows, profile: ranks.Profile) -> list[Evidence]:
    slowness = job.slowness()
    was, now = (slowness.filter(span.holds())["mean_us"].mean() for span in (job.before, job.during))
    if not isinstance(was, float) or not isinstance(now, float):
        return []
    what = "collectives" if episode.source == COLLECTIVES else f"{episode.source} timings"
    ratio = slowness.filter(job.during.holds())["value"].mean()
    summary = f"The {what} of {episode.job} took {ratio:.2f} times as long as the same ones just before"  # type: ignore[str-bytes-safe]
    summary += f" (mean {duration(now)}, against {duration(was)})"
    if profile.network_share is not None:
        summary += f"; {min(max(profile.network_share, 0), 1):.0%} of the added time is transfer rather than waiting"
    series = idling.series_of(slowness, f"{episode.job}: {what} over baseline", "collectives", "ratio")
    evidence = [Evidence(summary=summary, series=[series])]
    worst = max((group.rise or 0 for group in profile.groups), default=0)
    slow = [group.name for group in profile.groups if (group.rise or 0) > worst / 3]
    if worst > 0.1 and len(slow) < len(profile.groups):
        counts = f"{len(slow)} of the {len(profile.groups)} communicators of {episode.job}"
        evidence.append(Evidence(summary=f"Transfers slowed in {counts}, by up to {worst:.0%}: {listed(slow)}"))
    return evidence


def _gaps(job: JobRows, profile: ranks.Profile) -> list[str]:
    gaps = []
    if profile.network_share is None:
        gaps.append("straggler: needs collectives with a rank and seq, or each rank's compute_us")
    if profile.coverage < 0.95:
        gaps.append(f"only {profile.coverage:.0%} of the ranks' collective records arrived: the cost is scaled up")
    if job.gpus.select(pl.col(*idling.ACTIVITY).max().fill_null(0)).max_horizontal().item() < 0.01:
        gaps.append("GPU idle time is not cross-checked: SM and tensor activity are absent, or read zero")
    if not job.gpu_count:
        gaps.append("the job's GPUs are unknown, so its cost counts one GPU for each reporting rank")
    return gaps
