"""An incident as people read it, with its cost counted once."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from datetime import datetime
from itertools import count

from pydantic import BaseModel

from tailwatch_pipelines.incidents.assembly import FOREVER, Cluster, Part
from tailwatch_pipelines.incidents.episodes import moment
from tailwatch_pipelines.incidents.pace import COLLECTIVES
from tailwatch_pipelines.incidents.results import Incident
from tailwatch_pipelines.incidents.runbooks import runbook_path
from tailwatch_pipelines.incidents.wording import listed

# The evidence of more jobs than this repeats itself.
JOBS_WITH_EVIDENCE = 4


class Roster(BaseModel):
    """The cases that an incident is made of, and the time that they cover."""

    id: str
    start: datetime
    end: datetime | None
    key: str | None
    jobs: list[str]
    cases: list[str]


def report(cluster: Cluster, id: str) -> tuple[Incident, Roster]:
    finding, start, end = cluster.finding, cluster.start, cluster.end
    costs = _costs(cluster)
    jobs = sorted(costs)
    slowdowns = [ratio for _, ratio in costs.values() if ratio]
    stalled = any(part.case.episode.kind == "stall" for part in cluster.parts)
    witnesses = _witnesses(cluster, sorted(jobs, key=lambda job: -costs[job][0])[:JOBS_WITH_EVIDENCE])
    traced = any(part.case.episode.source == COLLECTIVES for part in cluster.parts)
    # A step grows by less than its collectives do, so the figure says which it is of.
    most = f"{'collectives ' if traced else ''}{'up to ' if len(jobs) > 1 else ''}x{max(slowdowns, default=1):.2f}"
    effect = "stopped" if stalled or not slowdowns else f"slowed ({most})"
    ruled_out = [note for note in witnesses[0].case.diagnosis.ruled_out if all(_clears(one, note) for one in witnesses)]
    incident = Incident(
        id=id,
        start=moment(start),
        end=None if end == FOREVER else moment(end),
        jobs=jobs,
        slowdown=round(max(slowdowns), 3) if slowdowns else None,
        lost_gpu_seconds=round(sum(costs[job][0] for job in jobs), 1),
        lost_gpu_seconds_by_job={job: round(costs[job][0], 1) for job in jobs},
        cause=finding.cause if finding else "unexplained",
        confidence=finding.confidence if finding else 0.0,
        summary=f"{listed(jobs)} {effect}"
        + (f" by {finding.headline}" if finding else ", for no reason that the data shows"),
        culprits=finding.culprits if finding else [],
        path=finding.path if finding else [],
        evidence=[
            *(finding.evidence if finding else ()),
            *(e for one in witnesses for e in one.case.diagnosis.evidence),
        ],
        ruled_out=ruled_out,
        not_checked=list(dict.fromkeys(note for one in witnesses for note in one.case.diagnosis.not_checked)),
        correlation=finding.correlation if finding else None,
        last_seen=moment(min(end, max(part.case.episode.last_seen for part in cluster.dating))),
        runbook=runbook_path(finding.cause if finding else "unexplained"),
    )
    incident.evidence = list({evidence.summary: evidence for evidence in incident.evidence}.values())
    cases = sorted({part.case.id for part in cluster.parts})
    first, last = min(part.start for part in cluster.parts), max(part.end for part in cluster.parts)
    until = None if last == FOREVER else moment(last)
    return incident, Roster(id=id, start=moment(first), end=until, key=cluster.key, jobs=jobs, cases=cases)


def _clears(part: Part, note: str) -> bool:
    subject = note.partition(":")[0]
    return any(own.partition(":")[0] in (subject, "the network") for own in part.case.diagnosis.ruled_out)


def _witnesses(cluster: Cluster, jobs: list[str]) -> list[Part]:
    """For each job, the part whose diagnosis saw the most."""
    ranked = sorted(
        cluster.parts, key=lambda part: (part not in cluster.dating, not part.finding, part.start, part.case.id)
    )
    return [next(part for part in ranked if part.case.episode.job == job) for job in jobs]


def _costs(cluster: Cluster) -> dict[str, tuple[float, float | None]]:
    """By job: the GPU-seconds lost, and the slowdown. Of a job's collectives and timings only one is counted."""
    by_job: defaultdict[str, list[Part]] = defaultdict(list)
    for part in sorted(cluster.parts, key=lambda part: part.case.id):
        by_job[part.case.episode.job].append(part)
    costs = {}
    for job, parts in by_job.items():
        slow = [part for part in parts if part.case.episode.kind == "slowdown"]
        source = max(
            (part.case.episode.source for part in slow), key=lambda name: (name == COLLECTIVES, name), default=""
        )
        slow = [part for part in slow if part.case.episode.source == source]
        counted = slow + [part for part in parts if part.case.episode.kind != "slowdown"]
        lost = sum(part.share * _lost_gpu_seconds(part, cluster) for part in counted)
        ratios = [part.case.diagnosis.slowdown for part in parts if part.case.diagnosis.slowdown]
        costs[job] = max(lost, 0.0), _slowdown(slow, cluster) or max(ratios, default=None)
    return costs


def _share_within(part: Part, cluster: Cluster) -> float:
    """A faint slowdown may reach far beyond the fault. Only what lies within the incident is charged to it."""
    if part in cluster.dating:
        return 1.0
    last = part.case.episode.last_seen
    return max(min(last, cluster.end) - max(part.start, cluster.start), 0) / max(last - part.start, 1e-6)


def _lost_gpu_seconds(part: Part, cluster: Cluster) -> float:
    episode, diagnosis = part.case.episode, part.case.diagnosis
    seconds = max(min(part.end, episode.last_seen) - part.start, 0)
    if episode.kind != "slowdown":
        return seconds * (diagnosis.loss_rate if episode.kind == "opening" else max(diagnosis.gpus, 1))
    gpus = max(diagnosis.gpus, diagnosis.ranks, 1)
    if episode.source == COLLECTIVES:
        # Collectives on several streams overlap, but a GPU cannot lose more than all its time.
        lost = min(
            episode.excess_us / 1e6 / diagnosis.coverage,
            gpus * (seconds + episode.spacing_seconds) if diagnosis.gpus else FOREVER,
        )
    else:
        # A timing stands for all the job's GPUs. Requests overlap, so they count by the share of capacity lost.
        wasted = episode.excess_us / max(episode.excess_us + episode.usual_us, 1)
        lost = min(
            episode.excess_us / 1e6 * gpus / max(diagnosis.ranks, 1),
            gpus * (seconds + episode.spacing_seconds) * wasted,
        )
    return lost * _share_within(part, cluster)


def _slowdown(parts: list[Part], cluster: Cluster) -> float | None:
    ids = {part.case.id for part in parts}
    weights = [(part.case.episode, _share_within(part, cluster)) for part in parts]
    usual = sum(episode.usual_us * weight for episode, weight in weights if episode.parent not in ids)
    return 1 + sum(episode.excess_us * weight for episode, weight in weights) / usual if usual > 0 else None


def name_clusters(clusters: Sequence[Cluster], earlier: Sequence[Roster], is_taken: Callable[[str], bool]) -> list[str]:
    """An incident keeps its id while it is revised. A new one is named after the minute in which it began."""
    likeness = [
        (_likeness(cluster, roster), -index, roster.id) for index, cluster in enumerate(clusters) for roster in earlier
    ]
    ids: dict[int, str] = {}
    for alike, index, id in sorted(likeness, key=lambda one: (one[0], one[1]), reverse=True):
        if any(alike) and -index not in ids and id not in ids.values():
            ids[-index] = id
    used = set(ids.values())
    for index, cluster in sorted(enumerate(clusters), key=lambda pair: (pair[1].start, pair[1].key or "")):
        if index not in ids:
            names = (f"inc-{moment(cluster.start):%Y%m%d-%H%M}-{number}" for number in count(1))
            used.add(ids.setdefault(index, next(name for name in names if name not in used and not is_taken(name))))
    return [ids[index] for index in range(len(clusters))]


def _likeness(cluster: Cluster, roster: Roster) -> tuple[bool, int, int]:
    at_once = (
        cluster.start <= (roster.end.timestamp() if roster.end else FOREVER) and roster.start.timestamp() <= cluster.end
    )
    jobs = {part.case.episode.job for part in cluster.parts}
    shared_cases = len({part.case.id for part in cluster.parts}.intersection(roster.cases))
    same_fault = at_once and cluster.key is not None and cluster.key == roster.key
    return same_fault, shared_cases, at_once * len(jobs.intersection(roster.jobs))
