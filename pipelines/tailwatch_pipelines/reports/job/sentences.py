"""A job's report in a few sentences: first what matters now, then the rest."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from tailwatch_pipelines.incidents.losses import Price
from tailwatch_pipelines.incidents.results import Incident
from tailwatch_pipelines.job_states import FAILURES, STOPPED
from tailwatch_pipelines.reports.job.endings import further_costs
from tailwatch_pipelines.reports.job.judgement import NETWORK_CAUSES, Judge, cause_text, ended_as
from tailwatch_pipelines.reports.job.results import Attempt
from tailwatch_pipelines.reports.job.visibility import slower_text
from tailwatch_pipelines.reports.results import Gap
from tailwatch_pipelines.seen import qualified
from tailwatch_pipelines.wording import counted, figure, listed, period_text

BLAMED = {
    "yes": "and it was the network",
    "no": "and it was not the network",
    "unknown": "and whether it was the network cannot be told",
}


def summary(judge: Judge, attempts: Sequence[Attempt], warnings: Sequence[Gap]) -> str:
    # What its good news rests on: the steps for "not slow", and the fabric for "not the network".
    basis = [*[judge.minutes] * (judge.state == "healthy"), *judge.network_seen * (judge.foremost_network == "no")]
    return " ".join([qualified(_finding(judge), basis), *_remarks(judge, attempts, warnings)])


def _finding(judge: Judge) -> str:
    since = f"Since its data begins, at {judge.span.start:%Y-%m-%d %H:%M} UTC, job {judge.name}"
    job = since if judge.span.start > judge.attempt.start else f"Job {judge.name}"
    if judge.state == "unknown":
        alone = " It ran on one host, so it was not the network." if judge.network == "no" else ""
        return f"Cannot tell whether job {judge.name} was slow: {judge.doubts[0].message}.{alone}"
    if judge.state == "healthy" and judge.network == "no":
        return f"{job} was not slow, and lost no time to the network."
    if judge.state == "healthy":
        return (
            f"{job} kept its pace, but whether the network held it back all along cannot be told: "
            f"{judge.network_gaps[0].message}."
        )
    blamed = BLAMED[judge.foremost_network]
    if judge.ending:
        return f"Job {judge.name} failed, {blamed}: {judge.ending.how}, and too little was left to say more."
    if judge.foremost_network == "yes" and all(map(_is_only_suspected, judge.foremost)):
        blamed = "and it was probably the network"
    if len({one.cause in NETWORK_CAUSES for one in judge.foremost}) > 1:
        blamed = "and it was partly the network"
    what: str = judge.state if judge.state in ("hung", "failed") else "was slow"
    if judge.state == "slow" and judge.slowdown_now:
        what = f"was still slow at {judge.last_step:%H:%M:%S} UTC (x{judge.slowdown_now:.2f})"
    return f"{job} {what}, {blamed}: {_costs(judge, judge.foremost)}."


def _is_only_suspected(incident: Incident) -> bool:
    """Retries that fail between two live hosts prove the network, whichever end is at fault."""
    return not incident.deaths and any(one.role == "suspect" for one in incident.culprits[:1])


def _costs(judge: Judge, incidents: Sequence[Incident]) -> str:
    costs: defaultdict[str, float] = defaultdict(float)
    for one in incidents:
        costs[cause_text(one)] += judge.costs[one.id]
    causes = listed([f"{cause} cost {judge.cost_text(cost)}" for cause, cost in costs.items()], ranked=True)
    lost = sum(costs.values())
    total = f", {judge.cost_text(lost)} in all" if len(costs) > 1 else ""
    share = lost / max(judge.job.gpu_count, 1) / judge.span.seconds
    # Dumps alone do not show how long it had run.
    of_all = f", {figure(100 * share, 2)}% of its time" if judge.steps.seen or judge.job.stays.height else ""
    return f"{causes}{total}{of_all}"


def _remarks(judge: Judge, attempts: Sequence[Attempt], warnings: Sequence[Gap]) -> Iterator[str]:
    if further := [cost for death in judge.deaths[-1:] for cost in further_costs(death, Price.of(judge.limits))]:
        yield f"Beside that it lost {', and '.join(further)}."
    if earlier := judge.incidents[len(judge.foremost) :]:
        yield f"Before that, {_costs(judge, earlier)}."
    if judge.state == "healthy" and judge.unaccounted:
        yield f"It {slower_text(judge.unaccounted)}, which was not judged a fault."
    for verdict in [one for one in judge.found.verdicts if one.verdict == "regression"][-1:]:
        yield f"It got slower at {verdict.time:%H:%M} UTC, when {verdict.summary.partition(':')[0]}."
    for gap in warnings:
        yield f"But {gap.message}."
    if how := STOPPED.get(judge.ended_as):
        yield f"It {how}."
    for before in attempts[: judge.attempt.attempt - 1][-1:]:
        stays = judge.job.telemetry.history.tenancies(before.span).filter(job=judge.name)
        if ended_as(stays) in FAILURES:
            yield f"The attempt before it failed at {before.end:%Y-%m-%d %H:%M} UTC."


def description(judge: Judge, attempts: int) -> str:
    job = judge.job
    parts = [
        period_text(judge.attempt.start, judge.span.end) + ("" if judge.attempt.end else ", and no end is known"),
        f"attempt {judge.attempt.attempt} of {attempts}" if attempts > 1 else "",
        counted(job.gpu_count, "GPU") if job.gpu_count else "",
        f"on {listed(job.hosts)}" if job.hosts else "",
    ]
    return ", ".join(filter(None, parts))
