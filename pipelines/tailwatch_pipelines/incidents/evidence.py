"""A diagnosis in sentences and numbers: the loss, the condition, and how they agree."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
import polars as pl

from tailwatch_pipelines.conditions.changes import Change
from tailwatch_pipelines.conditions.events import Event
from tailwatch_pipelines.conditions.stragglers import ACTIVITY
from tailwatch_pipelines.conditions.surroundings import Condition, Rank, Surroundings
from tailwatch_pipelines.conditions.telemetry import PAUSE_COUNTERS, Job, moment
from tailwatch_pipelines.fabric.cabling import Port
from tailwatch_pipelines.incidents.agreement import Term
from tailwatch_pipelines.incidents.results import Correlation, Culprit, Evidence, Explanation, Hop, Series
from tailwatch_pipelines.incidents.slowdowns import Slowdown
from tailwatch_pipelines.incidents.thresholds import METHOD
from tailwatch_pipelines.records import PORT_KEY
from tailwatch_pipelines.signals.ports import priority_of
from tailwatch_pipelines.signals.samples import Flags, Integers, Reals
from tailwatch_pipelines.signals.tracks import correlation, mean_of, median_of
from tailwatch_pipelines.wording import duration_text, listed, port_name

MOST_CULPRITS = 16
HEADLINES = {
    "pfc_storm": "a pause storm from {}",
    "congestion": "congestion at {}",
    "ecmp_imbalance": "uneven ECMP onto {}",
    "link_errors": "errors on {}",
    "link_degraded": "a slowed link at {}",
    "link_down": "a dead or flapping link at {}",
    "straggler": "a straggler, {}",
    "change": "a change of {}",
}
LEAST_POINTS = 5
LONGEST_LAG_SECONDS = 60


def of_condition(condition: Condition, job: Job, confidence: float) -> Explanation:
    culprits = _culprits(condition, job, "suspect" if condition.is_suspect else "origin")
    culprits += [port_culprit(port, job, "victim") for port in condition.victims[:MOST_CULPRITS]]
    if condition.cause == "pfc_storm":
        culprits[0].queue = _paused_priority(condition.ports[0], job)
    links = {
        frozenset((port, peer)): (port, peer)
        for port in [*condition.victims[::-1], *condition.ports[:1]]
        if (peer := job.fabric.peer(port))
    }
    path = [Hop(device=a[0], port=a[1], peer_device=b[0], peer_port=b[1]) for a, b in reversed(links.values())]
    return Explanation(
        cause=condition.cause,
        key=condition.key,
        confidence=confidence,
        headline=HEADLINES[condition.cause].format(_place(condition) or condition.signal)
        + " (only a suspect)" * condition.is_suspect,
        culprits=culprits,
        path=path[:MOST_CULPRITS],
        evidence=[Evidence(summary=condition.summary), *gpu_health(condition.ranks[:1], job)],
    )


def _place(condition: Condition) -> str:
    return port_name(condition.ports[0]) if condition.ports else str(condition.ranks[0]) if condition.ranks else ""


def of_term(term: Term, around: Surroundings) -> Explanation:
    condition, explanation = term.condition, of_condition(term.condition, around.job, term.confidence)
    kind: Literal["network", "gpu"] = "gpu" if condition.ranks else "network"
    name = f"{_place(condition)}: {condition.signal}" if _place(condition) else f"{condition.signal} changed"
    explanation.evidence[0].series = [series_of(around, name, kind, condition.unit, condition.strength)]
    explanation.evidence += [Evidence(summary=witness.summary) for witness in term.witnesses]
    steps = [
        f"where it {edge}, the loss moved by {share:.0%} of what was expected" for edge, share in term.steps.items()
    ]
    agreement = f"The loss of {around.job.name} follows it with a correlation of {term.correlation:.2f}"
    explanation.evidence.append(Evidence(summary="; ".join([agreement, *steps])))
    for rival in term.rivals[:3]:
        explanation.evidence.append(Evidence(summary=f"This fits nearly as well: {rival.summary}"))
        suspects = _culprits(rival, around.job, "suspect")[:1]
        explanation.culprits += (
            [one for one in suspects if one.device != explanation.culprits[0].device] if explanation.culprits else []
        )
    explanation.correlation = _correlation(condition, around)
    return explanation


def of_doubts(terms: Sequence[Term], changes: list[str]) -> Explanation:
    doubted = [term for term in terms if term.confidence < METHOD.least_confidence]
    notes = [
        Evidence(summary=f"Not enough to accuse, at a confidence of {term.confidence:.0%}: {one.summary}")
        for term in doubted
        for one in [term.condition, *term.rivals[:2]]
    ]
    return Explanation(evidence=notes, doubts=[term.condition.key for term in doubted], changes=changes)


def moving_straggler(around: Surroundings, during: Flags, transfers: Reals | None) -> Explanation | None:
    """Ranks wait, transfers are as fast as before, and no one rank is the cause. Draining a host would not help."""
    times, lost = around.rank_times, around.loss[during].mean()
    if transfers is None or times.ranks.height < 3:
        return None
    waiting = mean_of(times.in_collectives[:, during])
    if not (np.nan_to_num(waiting).min() > lost / 2 and mean_of(transfers[during]) < METHOD.least_waiting * lost):
        return None
    summary = (
        f"In {around.job.name} every rank waits {np.nanmin(waiting):.0%} of the time more, while transfers are as fast "
        "as before: a different rank is late each time, as with garbage collection or a data loader"
    )
    key, headline = f"moving straggler {around.job.name}", "delays on changing hosts"
    return Explanation(
        cause="straggler", key=key, confidence=0.7, headline=headline, evidence=[Evidence(summary=summary)]
    )


def of_loss(slowdown: Slowdown, own: Integers, around: Surroundings, during: Flags) -> list[Evidence]:
    cells, job = slowdown.cells, slowdown.job
    lost = slowdown.lost[own].sum()
    usual, ratio = slowdown.usual[own].mean(), cells.busy[own].sum() / (cells.busy[own].sum() - lost)
    # The rhythm of collectives may be that of a part of a step, so only a log gives its length.
    logged = f", {duration_text(ratio * usual)} against {duration_text(usual)}" * around.job.collectives.is_empty()
    summary = f"The {cells.measure} of {job} took {ratio:.2f} times as long{logged}"
    summary += f": it lost {lost / (cells.end - cells.start)[own].sum():.0%} of its time, to all causes"
    if cells.measure == "requests":
        summary += f"; with their tail they were {(cells.watched / slowdown.usual)[own].mean():.2f} times as slow"
    found = [
        Evidence(summary=summary, series=[series_of(around, f"{job}: time lost", "collectives", "share", around.loss)])
    ]
    waiting = {f"{ACTIVITY[around.activity_metric or 'sm_active']} lost": around.gpu_waiting}
    if around.rank_times.recorded > 0.5:
        waiting["added time in collectives"] = median_of(around.rank_times.in_collectives, 0)
    known = {name: one for name, one in waiting.items() if one is not None and not np.isnan(one[during]).all()}
    if known:
        shares = "; ".join(f"{name} {float(mean_of(one[during])):.0%}" for name, one in known.items())
        series = [series_of(around, f"{job}: {name}", "gpu", "share", one) for name, one in known.items()]
        found.append(Evidence(summary=f"The typical GPU of {job}: {shares}", series=series))
    return found


def port_culprit(port: Port, job: Job, role: Literal["origin", "suspect", "victim"]) -> Culprit:
    fabric, peer = job.fabric, job.fabric.peer(port)
    culprit = Culprit(device=port[0], port=port[1], role=role)
    culprit.peer_device, culprit.peer_port = peer or (None, None)
    if nic := next((end for end in (port, peer) if end and fabric.is_host(end[0])), None):
        user = rank_at(nic[0], fabric.gpu_of(nic), job)
        culprit.host, culprit.gpu, culprit.rank = user
    return culprit


def meets(event: Event, job: Job) -> bool:
    """Whether it is on one of the job's GPUs or paths."""
    if event.port is None:
        return not {(event.device, event.gpu), (event.device, None)}.isdisjoint(job.workers)
    port = event.device, event.port
    return job.fabric.crosses(job.footprint, port) if job.fabric.end(port) else event.device in job.hosts


def change_text(change: Change) -> str:
    values = (f" from {change.old}" if change.old else "") + (f" to {change.new}" if change.new else "")
    return f"{change.kind} changed{values} on {listed(change.scope)}"


def rank_at(host: str | None, gpu: int | None, job: Job) -> Rank:
    """With the job's rank there, if there is only one."""
    users = [one for one in job.ranks_on.get(host, ()) if gpu is None or one[0] in (None, gpu)]
    return Rank(host, users[0][0] if gpu is None else gpu, users[0][1]) if len(users) == 1 else Rank(host, gpu)


def _culprits(condition: Condition, job: Job, role: Literal["origin", "suspect"]) -> list[Culprit]:
    ranks = [one if one.rank is not None else rank_at(one.host, one.gpu, job) for one in condition.ranks]
    on_ranks = [Culprit(device=one.host, host=one.host, gpu=one.gpu, rank=one.rank, role=role) for one in ranks]
    return [*(port_culprit(port, job, role) for port in condition.ports), *on_ranks][:MOST_CULPRITS]


def _paused_priority(port: Port, job: Job) -> str | None:
    where = {"device": [port[0]], "port": [port[1]]}
    rows = job.telemetry.read("ports", job.span, [*PORT_KEY, *PAUSE_COUNTERS["pausing"]], where)
    counts = pl.coalesce(PAUSE_COUNTERS["pausing"])
    rises = rows.group_by(priority_of(pl.col("queue"))).agg(rise=counts.max() - counts.min()).drop_nulls()
    return next(iter(rises.filter(pl.col("rise") > 0).sort("rise", descending=True)["queue"]), None)


def gpu_health(ranks: Sequence[Rank], job: Job) -> list[Evidence]:
    found = []
    for who in ranks:
        rows = job.gpu_samples.rows.filter(job.span.holds(), pl.col("host") == pl.lit(who.host, pl.String))
        if codes := set((rows if who.gpu is None else rows.filter(gpu=who.gpu))["xid"].drop_nulls()) - {0}:
            found.append(Evidence(summary=f"The last error of {who} is XID {listed(map(str, codes))}"))
    return found


def series_of(
    around: Surroundings, name: str, kind: Literal["collectives", "network", "gpu"], unit: str, values: Reals
) -> Series:
    times = [moment(time) for time in (around.start + around.end) / 2]
    rounded = pl.Series(values).round(4).fill_nan(None).to_list()
    return Series(name=name, kind=kind, unit=unit, times=times, values=rounded)


def _correlation(condition: Condition, around: Surroundings) -> Correlation | None:
    """With the GPUs' idle time, at the lag that fits best. A positive lag means that the GPUs followed."""
    idle = around.loss if around.gpu_waiting is None else around.gpu_waiting
    if (~np.isnan(condition.strength + idle) & ~around.healthy).sum() < LEAST_POINTS:
        return None
    middle, resolution = (around.start + around.end) / 2, max(float(np.median(around.seconds)), around.gpu_period)
    # An exporter that repeats a reading gave it for the time before its first scrape.
    stale = (
        max(around.gpu_period - around.telemetry.gpu_tracks(around.job.gpu_samples, "util").period, 0)
        if around.gpu_waiting is not None
        else 0
    )
    lags = np.arange(-LONGEST_LAG_SECONDS // 4, LONGEST_LAG_SECONDS + 1, 5)
    fits = correlation(
        np.array([np.interp(middle - stale / 2 - lag, middle, condition.strength) for lag in lags]), idle
    )
    # A step correlates well at any small lag, so a lag must earn its place.
    best = int((fits - 0.01 * np.abs(lags) / LONGEST_LAG_SECONDS).argmax())
    return Correlation(
        coefficient=round(fits[best], 2),
        lag_seconds=lags[best],
        signal=condition.signal,
        resolution_seconds=round(resolution),
    )
