"""A death's diagnosis: who, why, at what cost, and what could not be told."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta

import polars as pl

from tailwatch_pipelines.conditions.changes import changes_for
from tailwatch_pipelines.conditions.telemetry import Job, Telemetry
from tailwatch_pipelines.history import INSTANT, MINUTE, Span
from tailwatch_pipelines.incidents.checks import NO_GPU_COUNT
from tailwatch_pipelines.incidents.deaths.causes import Causes, FirstCause
from tailwatch_pipelines.incidents.deaths.course import REACH, Course
from tailwatch_pipelines.incidents.deaths.gathering import ActivityOf, host_messages, logs_of_no_host
from tailwatch_pipelines.incidents.deaths.remains import Message, Remains
from tailwatch_pipelines.incidents.deaths.standstill import Standstill, ranks_named
from tailwatch_pipelines.incidents.evidence import MOST_CULPRITS, change_text, meets
from tailwatch_pipelines.incidents.results import (
    Culprit,
    Death,
    Diagnosis,
    Event,
    Evidence,
    Explanation,
    Interval,
    Moment,
)
from tailwatch_pipelines.incidents.thresholds import IncidentThresholds
from tailwatch_pipelines.records import ARRIVAL, DAMAGED, NO_YEAR
from tailwatch_pipelines.seen import Seen

# Of each source: the job's log, the kernels, and the fabric's events.
MOST_MOMENTS = 12


def diagnose(
    remains: Remains,
    telemetry: Telemetry,
    activity_of: ActivityOf,
    events_in: Callable[[Span], Sequence[Event]],
    limits: IncidentThresholds,
) -> Diagnosis | None:
    course, name = Course(remains, activity_of, limits.hang_seconds), remains.job
    if not course.is_death():
        return None
    start, end, still = course.onset.start, course.end, course.still or Standstill()
    examined = Span(start, end).widened(timedelta(seconds=limits.change_lead_seconds), 2 * MINUTE)
    job = Job(telemetry, name, Span(start - 2 * MINUTE, start), Span(start - MINUTE, start + INSTANT))
    job.workers = job.workers or [(host, None) for host in sorted(remains.hosts)]
    remains.hosts |= job.hosts
    late = {remains.host_of(rank) for stop in still.origins for rank in stop.ranks}
    kernel = host_messages(telemetry.history, remains, examined, start, late)
    events = [one for one in events_in(examined) if one.start >= examined.start and meets(one, job)]
    causes = Causes(remains, still, job, course.onset, kernel, events)
    cause = causes.first()
    # Without a fault at that moment, the job may only have gone on to work that logs no steps.
    if course.silence and cause.blame not in ("gpu", "host", "network"):
        return None
    gpus = (job.gpu_count if remains.stays.height else 0) or max(job.gpu_count, remains.size, still.size)
    explanation = _explanation(course, causes, cause)
    explanation.not_checked += [] if gpus else [NO_GPU_COUNT.format(name)]
    for file in logs_of_no_host(telemetry.history, remains.hosts, examined)[:3]:
        explanation.not_checked.append(f"{file} is not used, since it names no host: put the host in the file's name")
    lost_work = _lost_work(course, telemetry)
    restart = (course.resumed - end).total_seconds() if course.resumed else None
    death = Death(
        job=name,
        start=start,
        end=end,
        state="failed" if course.is_over else "hung",
        blame=cause.blame,
        network=cause.network,
        action=cause.action,
        next_step=cause.next_step,
        hosts=sorted(remains.hosts),
        lost_work_seconds=lost_work,
        lost_work_gpu_seconds=lost_work * gpus if gpus and lost_work is not None else None,
        restart_seconds=restart,
        restart_gpu_seconds=restart * gpus if gpus and restart is not None else None,
        timeline=sorted(_moments(causes, examined), key=lambda one: one.time),
        is_dated=any(one.time_basis != ARRIVAL for one in remains.messages) or bool(remains.dumps.height),
    )
    lost = round((end - start).total_seconds() * max(gpus, 1), 1)
    return Diagnosis(
        id=f"{name}/{start.isoformat()}/death",
        job=name,
        start=start,
        end=end,
        kind="death",
        explanation=explanation,
        intervals=[Interval(job=name, start=start, end=end, lost_gpu_seconds=lost)],
        slowdown=None,
        gpus=gpus,
        is_clear=True,
        examined=(examined.start, examined.end),
        death=death,
    )


def _explanation(course: Course, causes: Causes, cause: FirstCause) -> Explanation:
    still, remains, culprits = causes.still, course.remains, _culprits(causes, cause)
    summaries = [cause.summary, *(stop.summary for stop in still.stops[:MOST_CULPRITS])]
    if not any(summaries):
        summaries = [f"The first sign was: {one.text}" for one in (course.failures or remains.messages)[:1]]
    summaries += [f"Victims, which only waited: {ranks_named(still.victims)}"] * bool(still.victims)
    # A host or a link can end several jobs at once, which is one incident.
    shared = [f"{one.device} {one.port}" for one in cause.culprits[:1] if cause.blame in ("host", "network")]
    unknowns = [*still.not_checked] if cause.blame == "unknown" else []
    return Explanation(
        cause=cause.cause or ("hang" if course.is_hang else "crash"),
        key=f"death {next(iter(shared), f'{remains.job} {course.onset.start.isoformat()}')}",
        confidence=cause.confidence,
        headline=cause.headline,
        culprits=culprits,
        evidence=[Evidence(summary=summary) for summary in dict.fromkeys(summaries) if summary],
        ruled_out=[f"the network: the job was stopped by {cause.headline}"] * (cause.network == "no"),
        not_checked=[*unknowns, *_unknowns(course, causes.kernel, cause, culprits)],
        seen=_dumps_seen(remains, still),
    )


def _dumps_seen(remains: Remains, still: Standstill) -> list[Seen]:
    """A healthy rank or kernel logs nothing, so only dumps can be counted."""
    if remains.dumps.is_empty():
        return []
    ranks, sound = range(max(still.size, remains.size)), set(remains.dumps.remove(state=DAMAGED)["rank"])
    return [Seen.among(f"ranks' dumps of {remains.job}", ranks, [f"rank {one}" for one in ranks if one not in sound])]


def _culprits(causes: Causes, cause: FirstCause) -> list[Culprit]:
    """Origins first, then suspects and victims."""
    found, hosts = list(cause.culprits), {one.host for one in cause.culprits if one.role == "origin"}
    has_rank = any(one.rank is not None for one in cause.culprits)
    for stop in causes.still.stops:
        for rank in stop.ranks[:MOST_CULPRITS]:
            # Once the cause is known, the ranks that the others waited for are its origin only on its host.
            is_there = causes.remains.host_of(rank) in (*hosts, None) and not (has_rank and stop.how == "silent")
            is_origin = stop.is_origin and (not hosts or is_there) and not (stop.how == "halted" and cause.culprits)
            found.append(causes.culprit(rank, "origin" if is_origin else "suspect"))
    found += [causes.culprit(rank, "victim") for rank in causes.still.victims[:MOST_CULPRITS] if found]
    once: dict[object, Culprit] = {}
    for one in sorted(found, key=lambda one: ("origin", "suspect", "victim").index(one.role)):
        once.setdefault((one.device, one.port, one.gpu) if one.port or one.rank is None else one.rank, one)
    return list(once.values())[:MOST_CULPRITS]


def _unknowns(course: Course, kernel: Sequence[Message], cause: FirstCause, culprits: list[Culprit]) -> Iterator[str]:
    remains = course.remains
    origins = [one for one in culprits if one.role == "origin" and one.rank is not None]
    if unplaced := [one.rank or 0 for one in origins if one.rank not in remains.stated_hosts]:
        known = "assumed from the order of the job's hosts" if origins[0].host else "unknown"
        yield f"the host of {ranks_named(unplaced)} is {known}: set NCCL_DEBUG=INFO, and give the job's log"
    if cause.blame == "unknown" and not kernel:
        yield "no fault is known from the hosts' kernel logs: give `journalctl -k -o short-iso` of each"
    if not cause.confidence and not course.still:
        yield "why it stopped: set NCCL_DEBUG=WARN, and give the standard error of every rank"
    for one in [one for one in kernel if not one.time][:3]:
        yield f"the time of this is unknown, so use `dmesg -T`: {one.host}: {one.text}"
    if not remains.messages and not course.released:
        yield "a dump does not say when it was taken, so the stall is counted as one timeout: give the job's log"
    if not remains.stays.height and (bases := {one.time_basis for one in remains.messages}) & {NO_YEAR, ARRIVAL}:
        lacks = "year, so the latest possible is taken" if NO_YEAR in bases else "times, so it is dated when read"
        yield f"its log has no {lacks}: give sacct's output for it"


def _lost_work(course: Course, telemetry: Telemetry) -> float | None:
    start, where = course.onset.start, {"job": [course.remains.job], "name": ["checkpoint"]}
    began = max(min(course.remains.stays["start"], default=start - REACH), start - REACH)
    saved = telemetry.history.read("timings", Span(min(began, start), start), where=where)
    ends = saved.select(pl.col("time").dt.epoch("us") / 1e6 + pl.col("duration_us") / 1e6)["time"]
    # A checkpoint that the death cut short is of no use.
    return min((round(start.timestamp() - end, 3) for end in ends if end <= start.timestamp()), default=None)


def _moments(causes: Causes, span: Span) -> Iterator[Moment]:
    remains, still = causes.remains, causes.still
    if still.start:
        device = next((remains.host_of(stop.ranks[0]) for stop in still.origins), None)
        told = "".join(f". {stop.summary}" for stop in still.stops[:1])
        yield Moment(time=still.start, device=device, summary=f"its ranks began to wait{told}")
    # Thousands of ranks say the same, so each thing is told once, at its first time.
    logged, kernel = defaultdict(list), defaultdict(list)
    for one in remains.messages:
        if one.kind not in ("group", "absent", "unfinished", "behind"):
            logged[one.kind, one.code].append(one)
    for one in causes.kernel:
        if one.time:
            kernel[one.kind, one.code, one.host, one.pci, one.port].append(one)
    nearest = sorted(kernel.values(), key=lambda alike: abs(alike[0].time - causes.onset.start))
    for first, *others in [*list(logged.values())[:MOST_MOMENTS], *nearest[:MOST_MOMENTS]]:
        rank = remains.rank_of(first)
        host = remains.host_at(first.host) or (None if rank is None else remains.host_of(rank))
        who = " on ".join(filter(None, [None if rank is None else f"rank {rank}", host]))
        more = f" (and {len(others):,} more like it)" if others else ""
        yield Moment(time=first.time, device=host, summary=f"{who}: " * bool(who) + first.text + more)
    for event in [one for one in causes.events if one.harmful][:MOST_MOMENTS]:
        yield Moment(time=event.start, device=event.device, summary=event.summary)
    for change in changes_for(causes.job, Span(span.start, causes.onset.end)):
        yield Moment(time=change.time, summary=change_text(change))
