"""Parts that keep slowing jobs, and hosts that keep being in jobs that die, beyond their share of the work."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from datetime import datetime, timedelta
from itertools import product

import numpy as np
import polars as pl
from scipy.special import bdtrc

from tailwatch_pipelines.fabric.model import Fabric
from tailwatch_pipelines.history import Span
from tailwatch_pipelines.incidents.results import Incident
from tailwatch_pipelines.job_states import HOST_FAILURES
from tailwatch_pipelines.records import TEXT, TIME
from tailwatch_pipelines.reports.parts.lives import Lives
from tailwatch_pipelines.reports.parts.recurrence import (
    REPLACED_BY_CHANCE,
    WATCHED_BY_CHANCE,
    day_text,
    goes_on,
    occasions,
)
from tailwatch_pipelines.reports.parts.results import DAY, Action, Fault, Part, link_at
from tailwatch_pipelines.reports.parts.thresholds import PartThresholds
from tailwatch_pipelines.wording import counted, figure, listed

# A less confident incident accuses nobody.
CONFIDENT = 0.5
LINK_CAUSES = ("link_errors", "link_degraded", "link_down")
DEATHS = ("hang", "crash")
# A job that fails sooner than this has a mistake in its script.
SHORTEST_FAILED = timedelta(minutes=10)

# By part, and whether it has since been replaced.
Blamed = Mapping[tuple[Part, bool], list[Incident]]


def part_blamed(incident: Incident, fabric: Fabric) -> Part | None:
    """Congestion, uneven hashing, rollouts and a program's own errors are no part's fault."""
    if not incident.culprits or incident.confidence < CONFIDENT or _is_own_doing(incident):
        return None
    if not (origin := incident.culprits[0]).device or origin.role != "origin":
        return None
    blames = {death.blame for death in incident.deaths}
    if origin.port and (incident.cause in LINK_CAUSES or (incident.cause in DEATHS and "network" in blames)):
        return link_at(fabric, (origin.device, origin.port))
    if origin.port and incident.cause == "pfc_storm":
        return Part("nic", origin.device, origin.port) if fabric.is_host(origin.device) else None
    # Some rank is always the first to exit.
    if incident.cause in ("straggler", "hang") or (incident.cause == "crash" and blames != {"unknown"}):
        return Part("host", origin.device) if origin.gpu is None else Part("gpu", origin.device, gpu=origin.gpu)
    return None


def _is_own_doing(incident: Incident) -> bool:
    return incident.cause in DEATHS and {death.blame for death in incident.deaths} == {"program"}


def blamed(incidents: Iterable[Incident], fabric: Fabric, lives: Lives, struck: Mapping[str, Part]) -> Blamed:
    """`struck` has the GPU, by incident, where an incident names only its host."""
    found: defaultdict[tuple[Part, bool], list[Incident]] = defaultdict(list)
    for incident in incidents:
        part = part_blamed(incident, fabric)
        part = part and struck.get(incident.id, part)
        if part and (is_past := lives.is_past(part, incident.start, incident.start)) is not None:
            found[part, is_past].append(incident)
    return found


def culprit_faults(by_part: Blamed, stays: pl.DataFrame, now: datetime, limits: PartThresholds) -> Iterator[Fault]:
    """`stays` are as `attempts` gives them. A host answers for its GPUs, unless one of them is nearly always it."""
    by_host: defaultdict[tuple[Part, bool], list[Incident]] = defaultdict(list)
    part_of = {incident.id: part for (part, _), own in by_part.items() for incident in own}
    for (part, is_past), own in by_part.items():
        if part.kind in ("link", "nic"):
            yield _recurring(part, is_past, own, now, limits)
        else:
            by_host[Part("host", part.device), is_past] += own
    worked: dict[str, float] = dict(stays.group_by("host").agg(pl.col("seconds").sum()).iter_rows())
    total, all_worked = sum(map(len, by_host.values())), sum(worked.values())
    everyones = total

    def chance_of(host: Part, count: int) -> float:
        if not worked.get(host.device):
            return 1.0
        return len(worked) * float(bdtrc(count - 1, total, min(worked[host.device] / all_worked, 1)))

    for (host, is_past), own in sorted(by_host.items(), key=lambda item: chance_of(item[0][0], len(item[1]))):
        own.sort(key=lambda incident: incident.start)
        usual, count = Counter(part_of[incident.id] for incident in own).most_common(1)[0]
        part = usual if 4 * count >= 3 * len(own) else host
        fault = _recurring(part, is_past, own, now, limits)
        share = worked[host.device] / all_worked if worked.get(host.device) else None
        chance = chance_of(host, len(own))
        # A rank that one job always gives more work is slow on any host.
        jobs = {job for incident in own for job in incident.jobs}
        if chance > REPLACED_BY_CHANCE or len(jobs) < 2:
            fault = fault._replace(action="watch")
        if share is not None and len(own) > 1:
            fault = fault._replace(reason=f"{fault.reason}; its share of the work explains {figure(total * share, 2)}")
        # In a large fleet most hosts are the culprit now and then, and that is news only for a day.
        is_news = now - (own[-1].end or now) <= DAY
        if share is None or chance <= WATCHED_BY_CHANCE or 2 * len(own) > everyones or is_news:
            yield fault
        # One bad host's incidents would make the next one's look ordinary.
        total -= len(own) * (chance <= REPLACED_BY_CHANCE)


def _recurring(part: Part, is_past: bool, own: Sequence[Incident], now: datetime, limits: PartThresholds) -> Fault:
    seen = occasions(incident.start for incident in own)
    action: Action = "replace" if len(seen) >= limits.recurrences and (is_past or goes_on(seen, now)) else "watch"
    # A NIC that pauses its switch most often has a stuck host behind it.
    action = "reset" if part.kind == "nic" and action == "watch" and own[-1].end is None else action
    reason = f"was the culprit of {counted(len({one.id for one in own}), 'incident')} "
    reason += f"({listed(one.cause for one in own)}), last at {day_text(own[-1].start)}"
    origin = own[-1].culprits[0]
    at = (origin.device, origin.port) if origin.device and origin.port else None
    return Fault(part, action, "incidents", own[0].start, reason, at, is_past, recurs=True)


def attempts(tenancies: pl.DataFrame, period: Span) -> pl.DataFrame:
    """One row for each host in each run of a job: run, job, host, state, end, and its seconds within the period."""
    start, end = pl.col("start"), pl.col("end")
    rows = tenancies.sort("start").with_columns(
        run=(start >= end.cum_max().shift()).fill_null(True).cum_sum().over("job")
    )
    rows = rows.group_by("job", "run", "host").agg(start.min(), end.max(), pl.col("state").drop_nulls().last())
    seconds = (end.clip(upper_bound=period.end) - start.clip(period.start)).dt.total_seconds().clip(0)
    return rows.with_columns(run=pl.struct("job", "run").rank("dense") - 1, seconds=seconds).sort("end", "run", "host")


def death_faults(
    stays: pl.DataFrame, incidents: Collection[Incident], fabric: Fabric, lives: Lives, limits: PartThresholds
) -> Iterator[Fault]:
    """Take the host that chance explains least, set its jobs aside, and look again. So the hosts that merely share
    jobs with a bad one stay off the list."""
    runs = stays.group_by("run").agg(
        pl.col("job").first(), pl.col("state").drop_nulls().last(), pl.col("start").min(), pl.col("end").max(),
        pl.col("seconds").sum(), hosts=pl.len(),
    ).sort("run")  # fmt: skip
    hung, crashed, explained = _deaths(runs, incidents, fabric)
    failed = (pl.col("state") == "FAILED") & (pl.col("end") - pl.col("start") >= SHORTEST_FAILED)
    is_hard = (runs["state"].is_in(HOST_FAILURES).fill_null(False).to_numpy() | hung) & ~explained
    died = is_hard | ((runs.select(failed.fill_null(False)).to_series().to_numpy() | crashed) & ~explained)
    if died.sum() < limits.recurrences:
        return
    cuts = {part.device: one.time for part, one in lives.latest.items() if part.kind == "host"}
    cut = pl.col("host").replace_strict(cuts, default=None, return_dtype=stays["end"].dtype)
    stays = stays.with_columns(is_past=(pl.col("start") < cut).fill_null(False))
    hosts = stays.select("host", "is_past").unique().sort("host", "is_past").with_row_index("number")
    stays = stays.join(hosts, on=["host", "is_past"], maintain_order="left")
    run, host, left = stays["run"].to_numpy(), stays["number"].to_numpy(), ~explained
    while (died & left).any():
        ran, deaths, expected = (np.bincount(host, (one * left)[run]) for one in (1, died, _risks(runs, died, left)))
        chances = hosts.height * bdtrc(deaths - 1, ran.astype(int), np.minimum(expected / np.maximum(ran, 1), 1))
        worst = int(np.argmin(chances := np.where(deaths >= limits.recurrences, chances, np.inf)))
        if chances[worst] > WATCHED_BY_CHANCE:
            return
        own = run[(host == worst) & (died & left)[run]]
        seen = occasions(runs["end"][own])
        # These were in so many of the same jobs that the deaths may as well be theirs.
        alike = np.flatnonzero((np.bincount(host, np.isin(run, own)) >= len(own) - 1) & (chances <= WATCHED_BY_CHANCE))
        is_sure = chances[worst] <= REPLACED_BY_CHANCE and len(alike) == 1 and is_hard[own].sum() >= limits.recurrences
        for number in alike if len(seen) >= limits.recurrences else ():
            _, name, is_past = hosts.row(int(number))
            reason = f"{deaths[number]:.0f} of its {ran[number]:.0f} jobs died, where their number and size explain "
            reason += f"{figure(expected[number], 2)}, last at {day_text(seen[-1].end)}"
            others = [other for other in hosts["host"][alike] if other != name]
            reason += f"; {listed(others)} shared those jobs" if others else ""
            action: Action = "replace" if is_sure else "watch"
            yield Fault(Part("host", name), action, "deaths", seen[0].start, reason, None, is_past, recurs=True)
        left = left & ~np.isin(np.arange(runs.height), run[host == worst])


def _deaths(runs: pl.DataFrame, incidents: Iterable[Incident], fabric: Fabric) -> list[np.ndarray]:
    """The runs that hung, those that crashed, and those for which a part or the program already answers."""
    deaths = [
        (job, time, incident.cause, _is_own_doing(incident) or part_blamed(incident, fabric) is not None)
        for incident in incidents
        if incident.deaths or incident.cause in DEATHS
        for job, time in [(one.job, one.start) for one in incident.deaths] or product(incident.jobs, [incident.start])
    ]
    schema = {"job": TEXT, "time": TIME, "cause": TEXT, "is_named": pl.Boolean()}
    met = runs.join(pl.DataFrame(deaths, schema, orient="row"), on="job")
    met = met.filter(pl.col("time").is_between("start", "end"))
    kinds = met.filter(cause="hang"), met.filter(cause="crash"), met.filter("is_named")
    return [runs["run"].is_in(rows["run"].implode()).to_numpy() for rows in kinds]


def _risks(runs: pl.DataFrame, died: np.ndarray, left: np.ndarray) -> np.ndarray:
    """Each run's chance to die, by the greater of two accounts. Mistakes kill a share of the jobs of each size, and
    hardware kills by the host-hour."""
    size, seconds = np.log2(runs["hosts"].to_numpy()).astype(int), runs["seconds"].to_numpy()
    by_size = (np.bincount(size, died & left) / np.maximum(np.bincount(size, left), 1))[size]
    by_time = -np.expm1(-seconds * (died & left).sum() / max(seconds[left].sum(), 1))
    return np.asarray(np.maximum(by_size, by_time))
