"""From each job's episodes to incidents: one for each fault, however many jobs it slows."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from statistics import median_low

from tailwatch_pipelines.incidents.cases import Case, Finding
from tailwatch_pipelines.incidents.pace import COLLECTIVES
from tailwatch_pipelines.incidents.thresholds import IncidentThresholds

FOREVER = float("inf")
# A job that is slowed this much, or a third as much as the worst, dates its incident. Fainter ones are too vague.
CLEAR_RISE = 0.15
# Jobs whose starts, or ends, lie this close saw the same moment, so the middle one is taken.
DATING_DOUBT_SECONDS = 40
HOST_CAUSES = ("straggler", "hang", "change", "unexplained")


@dataclass(frozen=True, eq=False)
class Part:
    """One case's part in an incident."""

    case: Case
    share: float = 1.0
    finding: Finding | None = None

    @property
    def start(self) -> float:
        return self.case.episode.start

    @property
    def end(self) -> float:
        """When the job recovered, or was seen to be gone."""
        episode = self.case.episode
        if self.case.released and episode.kind == "stall":
            return min(self.case.released.timestamp(), episode.end or FOREVER)
        return episode.end or (episode.last_seen if self.case.released else FOREVER)

    @property
    def rise(self) -> float:
        return self.case.episode.assured_rise if self.case.episode.kind == "slowdown" else FOREVER


@dataclass
class Cluster:
    key: str | None
    parts: list[Part] = field(default_factory=list)

    @property
    def finding(self) -> Finding | None:
        found = [(part.finding, part) for part in self.parts if part.finding]
        return max(found, key=lambda pair: (pair[0].confidence, -pair[1].start, pair[1].case.id))[0] if found else None

    @property
    def dating(self) -> list[Part]:
        clear = min(max(part.rise for part in self.parts) / 3, CLEAR_RISE)
        return [part for part in self.parts if part.rise >= clear]

    @property
    def start(self) -> float:
        starts = sorted(
            {part.case.episode.job: part.start for part in sorted(self.dating, key=lambda one: -one.start)}.values()
        )
        return median_low(start for start in starts if start <= starts[0] + DATING_DOUBT_SECONDS)

    @property
    def end(self) -> float:
        """A job that fell silent does not keep the incident open once the others have recovered."""
        recovered = max((part.end for part in self.dating if part.end < FOREVER), default=None)
        by_job = {
            part.case.episode.job: part.end
            for part in sorted(self.dating, key=lambda one: one.end)
            if part.end < FOREVER or recovered is None or part.case.episode.last_seen >= recovered
        }
        return median_low(end for end in by_job.values() if end >= max(by_job.values()) - DATING_DOUBT_SECONDS)

    def meets(self, part: Part, gap: float) -> bool:
        return any(one.start - gap <= part.end and part.start <= one.end + gap for one in self.parts)


def assemble(cases: Iterable[Case], limits: IncidentThresholds) -> list[Cluster]:
    ordered = sorted(cases, key=lambda case: (case.episode.start, case.id))
    parts = [part for case in _without_echoes(ordered, limits) for part in _parts(case, ordered)]
    clusters = _by_key([part for part in parts if part.finding], limits.same_incident_seconds)
    clusters = [cluster for cluster in clusters if not _is_coincidence(cluster, parts, limits)]
    explained = {part.case.id for cluster in clusters for part in cluster.parts}
    rest = {part.case.id: Part(part.case) for part in parts if part.case.id not in explained}
    for part in _join_relatives(list(rest.values()), clusters, limits):
        home = next((cluster for cluster in clusters if _shares_cause(part, cluster, limits)), None)
        if home is None:
            clusters.append(home := Cluster(None))
        home.parts.append(part)
    return [cluster for cluster in clusters if _is_worth_reporting(cluster, limits)]


def _without_echoes(cases: list[Case], limits: IncidentThresholds) -> list[Case]:
    """Slow collectives make slow steps. Those are the same slowdown, and must not be counted again."""
    traced: defaultdict[str, list[Part]] = defaultdict(list)
    for case in cases:
        if case.episode.kind == "slowdown" and case.episode.source == COLLECTIVES:
            traced[case.episode.job].append(Part(case))

    def is_echo(part: Part) -> bool:
        episode = part.case.episode
        return (
            episode.kind == "slowdown"
            and episode.source != COLLECTIVES
            and any(
                one.rise >= limits.least_rise
                and abs(one.start - part.start) <= limits.evidence_seconds
                and part.start < one.end
                for one in traced[episode.job]
            )
        )

    return [case for case in cases if not is_echo(Part(case))]


def _parts(case: Case, cases: list[Case]) -> list[Part]:
    """A slowdown on top of another is put down to what is new in it, if anything is."""
    findings, parent = case.diagnosis.findings, case.episode.parent
    if parent and findings:
        known = {finding.key for one in cases if one.id == parent for finding in one.diagnosis.findings}
        new = [finding for finding in findings if finding.key not in known and not (known and _is_vague(finding))]
        findings = new or [finding for finding in findings if finding.key in known]
    total = sum(finding.share for finding in findings)
    return [Part(case, finding.share / total, finding) for finding in findings] or [Part(case)]


def _is_vague(finding: Finding) -> bool:
    return finding.cause == "change" or not finding.culprits


def _by_key(parts: list[Part], gap: float) -> list[Cluster]:
    clusters: dict[str, list[Cluster]] = defaultdict(list)
    for part in parts:
        key = part.finding.key if part.finding else ""
        if not clusters[key] or not clusters[key][-1].meets(part, gap):
            clusters[key].append(Cluster(key))
        clusters[key][-1].parts.append(part)
    return [cluster for same in clusters.values() for cluster in same]


def _is_coincidence(cluster: Cluster, parts: list[Part], limits: IncidentThresholds) -> bool:
    """A change is not the cause when jobs that it did not touch slowed down at the same moment."""
    jobs = {part.case.episode.job for part in cluster.parts}
    finding = cluster.finding
    return (
        finding is not None
        and finding.cause == "change"
        and any(
            part.finding is None
            and part.case.episode.job not in jobs
            and part.rise >= max(limits.least_unexplained_rise, max(one.rise for one in cluster.parts) / 2)
            and abs(part.start - cluster.start) <= limits.same_incident_seconds / 2
            for part in parts
        )
    )


def _join_relatives(parts: list[Part], clusters: list[Cluster], limits: IncidentThresholds) -> list[Part]:
    """Add each unexplained part to the incident of the same job that it runs into. Give back the others."""
    left = parts
    while True:
        homes = [(part, next((one for one in clusters if _continues(part, one, limits)), None)) for part in left]
        for part, home in homes:
            if home:
                home.parts.append(part)
        if all(home is None for _, home in homes):
            return left
        left = [part for part, home in homes if home is None]


def _continues(part: Part, cluster: Cluster, limits: IncidentThresholds) -> bool:
    episode = part.case.episode
    own = [one for one in cluster.parts if one.case.episode.job == episode.job and one.case.episode.kind == "slowdown"]
    return Cluster(None, own).meets(part, limits.same_incident_seconds)


def _shares_cause(part: Part, cluster: Cluster, limits: IncidentThresholds) -> bool:
    """Whether a job that shows no cause of its own is one more victim of this incident."""
    if _continues(part, cluster, limits):
        return True
    finding, diagnosis = cluster.finding, part.case.diagnosis
    together = abs(part.start - cluster.start) <= limits.same_incident_seconds / 2
    if finding is None:
        return together
    if finding.cause in HOST_CAUSES or not diagnosis.network_possible:
        return False
    near = not diagnosis.leaves or not set(diagnosis.leaves).isdisjoint(finding.reach)
    # A faint slowdown is noticed late, and then its own comparison no longer shows the fault.
    faint = part.rise < CLEAR_RISE and cluster.start <= part.start < cluster.end
    return near and (together or faint)


def _is_worth_reporting(cluster: Cluster, limits: IncidentThresholds) -> bool:
    finding = cluster.finding
    crowded = any(part.case.diagnosis.crowded and part.finding is finding for part in cluster.parts)
    if crowded and all(part.rise < limits.least_crowding_rise for part in cluster.parts):
        return False
    if finding and not _is_vague(finding):
        return any(part.finding and part.rise >= limits.least_rise for part in cluster.parts)
    if any(part.rise == FOREVER for part in cluster.parts):
        return True
    clear = [part for part in cluster.parts if part.rise >= limits.least_unexplained_rise]
    lasted = max((part.case.episode.last_slow for part in clear), default=0) - min(
        (part.start for part in clear), default=0
    )
    is_faint = all(part.rise < 2 * limits.least_unexplained_rise for part in clear)
    return bool(clear) and lasted >= max(limits.least_unexplained_seconds, is_faint * limits.least_faint_seconds)
