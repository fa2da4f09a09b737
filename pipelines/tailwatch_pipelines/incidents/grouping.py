"""Diagnoses that share a culprit, as one incident that keeps its id while it is revised."""

from collections.abc import Callable, Iterable, Sequence
from datetime import timedelta
from itertools import count

from tailwatch_pipelines.history import LATEST
from tailwatch_pipelines.incidents.checks import cleared_by_all
from tailwatch_pipelines.incidents.results import Diagnosis, Evidence, Explanation, Incident, Interval
from tailwatch_pipelines.incidents.runbooks import RUNBOOKS, runbook_path
from tailwatch_pipelines.incidents.thresholds import IncidentThresholds
from tailwatch_pipelines.seen import unseen
from tailwatch_pipelines.wording import listed

# The evidence of more jobs than this repeats itself.
JOBS_WITH_EVIDENCE = 4
# Jobs that slow and recover this close together did so at once.
AT_ONCE = timedelta(seconds=45)

Group = list[Diagnosis]


def group(diagnoses: Iterable[Diagnosis], limits: IncidentThresholds) -> list[Group]:
    """Only groups that hold a clear diagnosis, oldest first. The one that speaks for a group comes first in it."""
    gap, groups = timedelta(seconds=limits.same_incident_seconds), list[Group]()
    for diagnosis in sorted(diagnoses, key=lambda one: (not one.is_clear, not one.explanation.key, one.start, one.id)):
        joined = [
            one for one in groups if any(_belong_together(diagnosis, other, gap) for other in one if other.is_clear)
        ]
        # Only a common culprit joins two groups. Having slowed at the same time as both does not.
        for other in joined[1:] if diagnosis.is_clear and diagnosis.explanation.key else ():
            joined[0] += other
            groups = [one for one in groups if one is not other]
        if joined:
            joined[0].append(diagnosis)
        elif diagnosis.is_clear:
            groups.append([diagnosis])
    ranked = [
        sorted(one, key=lambda it: (not it.is_clear, -it.explanation.confidence * it.lost_gpu_seconds, it.id))
        for one in groups
    ]
    return sorted(ranked, key=lambda one: (min(it.start for it in one), one[0].id))


def _belong_together(one: Diagnosis, other: Diagnosis, gap: timedelta) -> bool:
    gap = gap if one.is_clear else timedelta()
    if one.start > other.last_seen + gap or other.start > one.last_seen + gap:
        return False
    if _is_same_stall(one, other) or _is_same_stall(other, one):
        return True
    key, other_key = one.explanation.key, other.explanation.key
    if key == other_key and (key or one.job == other.job):
        return True
    if other_key in one.explanation.doubts or _refutes(one, other):
        return True
    if one.job == other.job or one.death or other.death:
        return False
    if key is None:
        in_fabric = other_key is None or any(culprit.port for culprit in other.explanation.culprits[:1])
        return in_fabric and max(abs(one.start - other.start), abs(one.last_seen - other.last_seen)) <= AT_ONCE
    shared = min(one.last_seen, other.last_seen) - max(one.start, other.start)
    mostly = 2 * shared > max(it.last_seen - it.start for it in (one, other))
    return mostly and (_is_echo(one, other) or _is_echo(other, one))


def _refutes(control: Diagnosis, blamed: Diagnosis) -> bool:
    """A job that a change did not reach slowed at the same moment, and about as much."""
    reached = control.explanation.changes
    if blamed.explanation.cause != "change" or reached is None or blamed.explanation.key in reached:
        return False
    is_alike = 2 * ((control.slowdown or 1) - 1) >= (blamed.slowdown or 1) - 1
    return control.is_clear and is_alike and abs(control.start - blamed.start) <= AT_ONCE


def _without_refuted(members: Group) -> Group:
    """A change has no symptom of its own, so it is not accused where untouched jobs slowed too."""
    lead = members[0]
    if not (controls := {one.job for one in members if _refutes(one, lead)}):
        return members
    change = lead.explanation.evidence[0].summary
    note = Evidence(summary=f"Not accused: {change}, but {listed(controls)}, which it did not reach, slowed alike")

    def doubted(one: Diagnosis) -> Diagnosis:
        own = one.explanation
        # The first two are the change, and how the loss follows it.
        evidence = [*[note] * (one is lead), *own.evidence[2:]]
        left = Explanation(evidence=evidence, ruled_out=own.ruled_out, not_checked=own.not_checked, seen=own.seen)
        return one.model_copy(update={"explanation": left})

    return [doubted(one) if one.explanation.key == lead.explanation.key else one for one in members]


def _is_same_stall(stall: Diagnosis, death: Diagnosis) -> bool:
    """A hang that was seen live, and what the job then left behind."""
    if (stall.kind, death.kind, stall.job) != ("stall", "death", death.job):
        return False
    return stall.start <= death.last_seen and death.start <= stall.last_seen + AT_ONCE


def _counted_once(members: Group) -> Group:
    """A death takes the place of the hang that was seen live, and keeps what only that had shown."""
    merged = []
    for one in members:
        if not any(_is_same_stall(one, other) for other in members):
            stalls = [other for other in members if _is_same_stall(other, one)]
            merged.append(_with_stall(one, stalls[0]) if stalls else one)
    return merged


def _with_stall(death: Diagnosis, stall: Diagnosis) -> Diagnosis:
    assert death.death
    own, live = death.explanation, stall.explanation
    is_placed = [any(one.role == "origin" and one.device for one in it.culprits) for it in (own, live)]
    best = live if death.death.blame == "unknown" and is_placed == [False, True] else own
    evidence = [*best.evidence, *(own if best is live else live).evidence]
    explanation = best.model_copy(update={"evidence": evidence, "seen": [*own.seen, *live.seen]})
    # Dumps alone do not show that the job has gone, and its GPUs may go on spinning after its timeouts.
    is_over = death.death.state == "failed" and (stall.end is None or death.death.restart_seconds is not None)
    end = death.last_seen if is_over else max(death.last_seen, stall.last_seen)
    start, gpus = min(death.start, stall.start), death.gpus or stall.gpus
    lost = round((end - start).total_seconds() * max(gpus, 1), 1)
    facts: dict[str, object] = {"start": start, "end": end}
    if best is live and live.cause != "hang":
        facts |= {"blame": "network", "network": "yes", "action": "drain", "next_step": RUNBOOKS[live.cause].drain}
    return death.model_copy(
        update={
            "start": start,
            "end": end if is_over or stall.end else None,
            "gpus": gpus,
            "explanation": explanation,
            "intervals": [Interval(job=death.job, start=start, end=end, lost_gpu_seconds=lost)],
            "death": death.death.model_copy(update=facts),
        }
    )


def _is_echo(one: Diagnosis, source: Diagnosis) -> bool:
    """One flood can slow two jobs at different links of its path."""
    places = {(it.device, it.port) for it in source.explanation.culprits} | {
        (it.peer_device, it.peer_port) for it in source.explanation.culprits
    }
    crowded = one.explanation.cause in ("congestion", "ecmp_imbalance")
    return crowded and any((it.device, it.port) in places for it in one.explanation.culprits[:1])


def report(members: Group, id: str) -> Incident:
    members = _without_refuted(_counted_once(members))
    lead, clear = members[0].explanation, [one for one in members if one.is_clear]
    intervals = sorted((interval for one in members for interval in one.intervals), key=lambda it: (it.start, it.job))
    jobs = sorted({one.job for one in members})
    costs = {job: round(sum(one.lost_gpu_seconds for one in members if one.job == job), 1) for job in jobs}
    witnesses = [
        next(one for one in members if one.job == job).explanation for job in dict.fromkeys(one.job for one in members)
    ]
    slowdown = max((_slowdown([one for one in members if one.job == job]) or 0 for job in jobs), default=0) or None
    effect = f"slowed ({'up to ' if len(jobs) > 1 else ''}x{slowdown:.2f})" if slowdown else "stopped"
    # Every job's diagnosis begins with the same condition, in figures of its own.
    evidence = [
        *lead.evidence,
        *(one for other in witnesses[1:JOBS_WITH_EVIDENCE] for one in other.evidence[1 if other.key else 0 :]),
    ]
    unknowns = [note for one in witnesses for note in [*one.not_checked, unseen(one.seen)] if note]
    return Incident(
        id=id,
        start=min(one.start for one in clear),
        end=None if any(one.end is None for one in clear) else max(one.last_seen for one in clear),
        jobs=jobs,
        slowdown=slowdown and round(slowdown, 3),
        lost_gpu_seconds=round(sum(costs.values()), 1),
        lost_gpu_seconds_by_job=costs,
        intervals=intervals,
        gpus_unknown=sorted({one.job for one in members if not one.gpus}),
        cause=lead.cause,
        confidence=lead.confidence,
        summary=f"{listed(jobs)} {effect}"
        + (f" by {lead.headline}" if lead.key else ", for no reason that the data shows"),
        culprits=lead.culprits,
        path=lead.path,
        evidence=list({one.summary: one for one in evidence}.values()),
        ruled_out=cleared_by_all(lead.ruled_out, (one.ruled_out for one in witnesses)),
        not_checked=list(dict.fromkeys(unknowns)),
        correlation=lead.correlation,
        last_seen=max(one.last_seen for one in clear),
        runbook=runbook_path(lead.cause),
        deaths=sorted((one.death for one in members if one.death), key=lambda one: one.start),
        seen=[part for one in witnesses for part in one.seen],
    )


def _slowdown(own: Group) -> float | None:
    """One job's, over the steps of all its diagnoses."""
    timed = [
        (sum((it.end - it.start).total_seconds() for it in one.intervals), one.slowdown) for one in own if one.slowdown
    ]
    return sum(seconds for seconds, _ in timed) / sum(seconds / ratio for seconds, ratio in timed) if timed else None


def name(groups: Sequence[Group], earlier: Sequence[Incident], is_taken: Callable[[str], bool]) -> list[str]:
    """Each takes the id of the earlier incident most like it. A new one is named after the minute in which it began."""
    pairs = [(_likeness(members, one), -index, one.id) for index, members in enumerate(groups) for one in earlier]
    ids: dict[int, str] = {}
    for likeness, index, id in sorted(pairs, key=lambda pair: pair[:2], reverse=True):
        if any(likeness) and -index not in ids and id not in ids.values():
            ids[-index] = id
    for index, members in enumerate(groups):
        names = (f"inc-{min(one.start for one in members if one.is_clear):%Y%m%d-%H%M}-{number}" for number in count(1))
        if index not in ids:
            ids[index] = next(one for one in names if one not in ids.values() and not is_taken(one))
    return [ids[index] for index in range(len(groups))]


def _likeness(members: Group, incident: Incident) -> tuple[bool, bool, float]:
    shared = sum(
        max((min(one.last_seen, incident.end or LATEST) - max(one.start, incident.start)).total_seconds(), 0)
        for one in members
        if one.job in incident.jobs
    )
    lead = members[0].explanation
    places = [[(one.device, one.port) for one in culprits[:1]] for culprits in (lead.culprits, incident.culprits)]
    same_fault = shared > 0 and lead.cause == incident.cause and places[0] == places[1]
    return same_fault, any(one.incident == incident.id for one in members), shared
