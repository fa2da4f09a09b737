"""A job that shows no progress: hung, finished, or only unreported. Silence alone is never a hang."""

from collections.abc import Iterator
from datetime import datetime, timedelta
from typing import NamedTuple

import numpy as np
import polars as pl

from tailwatch_pipelines.conditions import link_down, pauses
from tailwatch_pipelines.conditions.origins import origins
from tailwatch_pipelines.conditions.surroundings import Rank, Surroundings
from tailwatch_pipelines.conditions.telemetry import Job, Telemetry, moment, span_of
from tailwatch_pipelines.fabric.placement import HANDOVER, given_up
from tailwatch_pipelines.history import INSTANT, LATEST, Span
from tailwatch_pipelines.incidents.checks import NO_GPU_COUNT, gpus_seen, links_seen
from tailwatch_pipelines.incidents.evidence import MOST_CULPRITS, gpu_health, of_condition, rank_at, series_of
from tailwatch_pipelines.incidents.results import Culprit, Diagnosis, Evidence, Explanation, Interval
from tailwatch_pipelines.incidents.thresholds import METHOD, IncidentThresholds
from tailwatch_pipelines.signals.jobs import in_production
from tailwatch_pipelines.signals.pace import Activity
from tailwatch_pipelines.signals.samples import Flags, Reals
from tailwatch_pipelines.signals.tracks import mean_of
from tailwatch_pipelines.wording import listed

BUSY_UTIL, IDLE_UTIL = 0.9, 0.05
# A waiting kernel keeps a few SMs busy and no tensor core. Against the GPU's own past, it stays under these.
SPINNING_BELOW = {"tensor_active": 0.1, "sm_active": 0.45, "power_w": 0.55}
QUIET_TRAFFIC = 0.02
# The chance that a lone GPU in this state is what the others wait for. A silent one's exporter may merely be down.
BLAME = {"faulty": 0.96, "idle": 0.95, "computing": 0.7, "reassigned": 0.7, "silent": 0.55, "busy": 0.3}
# A job is gone when this share of its GPUs is idle or works for another. A few hosts are enough to tell.
RELEASED_SHARE, HOSTS_TO_WATCH = 0.9, 8
# The time before a silence that it is compared with, and the cells in which both are looked at.
BEFORE_SECONDS, CELL_SECONDS = 120, 10
SHOWN_SECONDS = 1800
# A hang whose hosts are not heard for this long is closed where its data ends.
LOST_AFTER = timedelta(hours=1)
UNKNOWN_END = "its end: its hosts' data stops before it does, and its cost is counted only that far"


class Silence(NamedTuple):
    start: float
    # When it became too long to be a step, and when the job went on, if it has.
    overdue: float
    end: float | None

    @property
    def recovery(self) -> list[Span]:
        """The time after it that its series also shows."""
        return [span_of(self.end, self.end + 60)] if self.end and self.end - self.start < SHOWN_SECONDS else []

    @property
    def examined(self) -> Span:
        """An exporter may lag by half a minute, so a little more is looked at once it is there."""
        return span_of(self.start - BEFORE_SECONDS, min(self.overdue + 3 * CELL_SECONDS, self.end or np.inf))


def progress(activity: Activity) -> Reals:
    """The moments at which the job is known to have moved on."""
    return np.unique(activity["last_finished"])


def silences(activity: Activity, watermark: float, limits: IncidentThresholds) -> Iterator[Silence]:
    """A planned pause is none."""
    times, planned = progress(activity), activity.where(activity["is_pause"] > 0)
    gaps = np.diff(times, append=watermark)
    for index in np.flatnonzero(gaps > limits.hang_seconds):
        start, earlier = float(times[index]), gaps[max(index - 60, 0) : index]
        # Logs come in bursts, so the gap that counts is one that most of the time is spent in.
        usual = (
            np.sort(earlier)[np.searchsorted(np.sort(earlier).cumsum(), earlier.sum() / 2)] if len(earlier) else np.inf
        )
        overdue = start + max(limits.hang_seconds, 1.5 * usual + limits.hang_seconds / 2)
        paused = (planned["first_entered"] < overdue) & (planned["last_finished"] > (start + overdue) / 2)
        # A long step's row reaches past the watermark, where there is nothing yet to judge it by.
        if overdue < min(start + gaps[index], watermark) and not paused.any():
            yield Silence(start, overdue, float(times[index + 1]) if index + 1 < len(times) else None)


def diagnose_silence(name: str, silence: Silence, telemetry: Telemetry) -> Diagnosis | None:
    span, start = silence.examined, moment(silence.start)
    job = Job(telemetry, name, span, Span(span.start, start))
    if job.stays.height and (job.stays["end"] <= moment(silence.overdue)).all():
        return None
    around = _cells(job, silence, span.end)
    late = around.start >= min((silence.start + silence.overdue) / 2, around.start[-1])
    states = _gpu_states(around, late)
    # Without SM, tensor or power readings, or without any GPU readings, quiet NICs must show that nothing moves.
    may_wait = _most(states, "spinning", "busy") if states else bool(job.stays.height)
    if not _most(states, "spinning") and not (may_wait and _nics_are_quiet(around, late)):
        return None
    explanation = _dead_link(around, late) or _hang(job, states)
    summary = f"{name} made no progress for over {silence.overdue - silence.start:.0f} s after {start:%H:%M:%S} UTC; "
    if spinning := sum(state == "spinning" for state in states.values()):
        summary += f"{spinning:,} of its {len(states):,} GPUs read as busy but compute nothing, as inside a collective"
    else:
        summary += "it still holds its hosts, and their NICs send nothing"
    shown = around
    for recovery in silence.recovery:
        shown = _cells(
            Job(telemetry, name, Span(span.start, recovery.end), Span(span.start, start)), silence, recovery.end
        )
    waiting = shown.gpu_waiting
    series = [] if waiting is None else [series_of(shown, f"{name}: GPU activity lost", "gpu", "share", waiting)]
    explanation.evidence.insert(0, Evidence(summary=summary, series=series))
    explanation.not_checked += [] if states else ["no GPU telemetry: only that can show which rank is not waiting"]
    explanation.not_checked += [] if job.gpu_count else [NO_GPU_COUNT.format(name)]
    explanation.seen = [*gpus_seen(around, late), *links_seen(around, late)]
    # A log that is written every so many steps falls silent before its job does.
    if around.gpu_waiting is not None:
        working = around.end[(around.gpu_waiting < 0.25) & (around.start > silence.start + 60)]
        start = moment(working[-1]) if len(working) else start
    return Diagnosis(
        id=f"{name}/{start.isoformat()}/stall",
        job=name,
        start=start,
        end=None,
        kind="stall",
        explanation=explanation,
        intervals=[Interval(job=name, start=start, end=start, lost_gpu_seconds=0)],
        slowdown=None,
        gpus=job.gpu_count,
        is_clear=True,
        examined=(span.start, span.end),
    )


def _cells(job: Job, silence: Silence, until: datetime) -> Surroundings:
    first, last = job.span.start.timestamp(), min(until, job.telemetry.watermark).timestamp()
    edges = np.linspace(first, last, min(round((last - first) / CELL_SECONDS), 200) + 1)
    before = edges[1:] <= silence.start
    return Surroundings(job.telemetry, job, edges[:-1], edges[1:], np.where(before, 0.0, 1.0), before)


def _most(states: dict[Rank, str], *wanted: str) -> bool:
    return 2 * sum(state in wanted for state in states.values()) >= len(states) > 0


def _gpu_states(around: Surroundings, late: Flags) -> dict[Rank, str]:
    """What each GPU that was in use did at the end. An exporter may lag, so only its last word counts."""
    job, metrics = around.job, ("util", *SPINNING_BELOW)
    gpus = pl.DataFrame(job.gpus, {"host": pl.String, "gpu": pl.Int64}, orient="row")
    gpus = gpus.with_columns(
        pl.Series(f"{name}_before", mean_of(around.gpu_values(name)[:, around.healthy]), nan_to_null=True)
        for name in metrics
    )
    rows = job.gpu_samples.rows.filter(span_of(around.start[late][0], around.end[-1] + 1e-3).holds())
    last = rows.group_by("host", "gpu").agg(
        pl.col("job", "xid", "util", "sm_active", "tensor_active").drop_nulls().last(),
        # Power is read at an instant, and dips in every collective.
        pl.col("power_w").drop_nulls().tail(3).max(),
        heard=True,
    )
    # DCGM repeats a GPU's last XID for ever, so only a new one counts.
    past = job.gpu_samples.rows.filter(span_of(around.start[0], around.start[1]).widened(timedelta(minutes=1)).holds())
    last = last.join(past.group_by("host", "gpu").agg(xid_before=pl.col("xid").last()), on=["host", "gpu"], how="left")
    both = gpus.join(last, on=["host", "gpu"], how="left", maintain_order="left")
    if not both["heard"].any():
        return {}
    fallen = pl.coalesce(
        pl.when(pl.col(f"{name}_before") > 0.01).then(pl.col(name) < share * pl.col(f"{name}_before"))
        for name, share in SPINNING_BELOW.items()
    )
    kernel_runs = pl.coalesce(pl.col("util") >= BUSY_UTIL, pl.col("sm_active") > IDLE_UTIL)
    state = (
        pl.when(pl.col("heard").is_null()).then(pl.lit("silent"))
        .when(pl.col("job") != job.name).then(pl.lit("reassigned"))
        .when((pl.col("xid") > 0) & pl.col("xid").ne_missing(pl.col("xid_before"))).then(pl.lit("faulty"))
        .when(pl.coalesce("util", "sm_active") <= IDLE_UTIL).then(pl.lit("idle"))
        .when(kernel_runs & fallen).then(pl.lit("spinning"))
        .when(kernel_runs & fallen.is_null()).then(pl.lit("busy"))
        .otherwise(pl.lit("computing"))
    )  # fmt: skip
    in_use = (pl.coalesce("util_before", "sm_active_before") > IDLE_UTIL).fill_null(True)
    return {Rank(host, gpu): state for host, gpu, state in both.filter(in_use).select("host", "gpu", state).rows()}


def _nics_are_quiet(around: Surroundings, late: Flags) -> bool:
    """Its hosts still report, and send next to nothing. So it is not only the profiler that stopped."""
    job = around.job
    nics = job.footprint.nics or [port for port in around.ports if port[0] in job.hosts]
    load = around.load[[around.row_of[nic] for nic in nics if nic in around.row_of]]
    sent = np.column_stack([mean_of(load[:, around.healthy]), np.fmin.reduce(load[:, late], axis=1)])
    before, now = sent[~np.isnan(sent).any(axis=1)].sum(axis=0)
    return bool(now < QUIET_TRAFFIC * before)


def _dead_link(around: Surroundings, late: Flags) -> Explanation | None:
    """A NIC that lost its link, or that pauses without end, stops its job without any rank being late."""
    job = around.job
    stuck = [one for one in pauses.find(around) if mean_of(one.strength[late]) > BUSY_UTIL]
    for condition in origins(around, [*link_down.find(around), *stuck]):
        port = condition.ports[0]
        if port[0] in job.hosts or job.fabric.peer(port) in job.footprint.nics:
            return of_condition(condition, job, 0.9)
    return None


def _hang(job: Job, states: dict[Rank, str]) -> Explanation:
    waiting = "spinning" if "spinning" in states.values() else "busy"
    odd = {rank_at(gpu.host, gpu.gpu, job): state for gpu, state in states.items() if state != waiting}
    absent = sorted(odd, key=lambda who: -BLAME[odd[who]])
    explanation = Explanation(cause="hang", key=f"hang {job.name}", headline="a hang")
    explanation.confidence = 0.75 if waiting == "spinning" else 0.5
    if absent:
        who, state = absent[0], odd[absent[0]]
        hosts = {one.host for one in absent if odd[one] == state}
        lacks, did = (
            ("has no record of", "stopped reporting") if state == "silent" else ("never entered", f"is {state}")
        )
        summary = f"{who} {lacks} {_next_collective(job.collectives, who)}: its GPU {did} while the others wait"
        summary += f". Also absent: {listed(map(str, absent[1:]), ranked=True)}" if absent[1:] else ""
        explanation.evidence = [Evidence(summary=summary), *gpu_health([who], job)]
        explanation.confidence = round(BLAME[state] / len(hosts), 2)
        perhaps = "perhaps " * (explanation.confidence < METHOD.least_confidence)
        explanation.headline = f"a hang, {perhaps}waiting for {who}"
        explanation.culprits = [
            Culprit(device=one.host, role="origin" if hosts == {one.host} else "suspect", **one._asdict())
            for one in absent[:MOST_CULPRITS]
        ]
    return explanation


def _next_collective(collectives: pl.DataFrame, who: Rank) -> str:
    own = collectives.filter(pl.col("host") == who.host, (pl.col("gpu") == who.gpu).fill_null(True))
    for op, seq, comm in own.drop_nulls("seq").sort("time", "comm").tail(1).select("op", "seq", "comm").rows():
        return f"the collective after {op} {seq:,}" + (f" of communicator {comm}" if comm else "")
    return "its next collective"


def released_at(name: str, silent_since: datetime, until: datetime, telemetry: Telemetry) -> datetime | None:
    """When a silent job was seen to be gone: its placement ended, or its GPUs went idle or lost its label."""
    recent = Span(silent_since - timedelta(seconds=BEFORE_SECONDS), silent_since)
    job = Job(telemetry, name, recent, recent)
    ends = [end for end in [given_up(job.stays) or _outlived(job)] if end and end <= until]
    labelled_until = max(job.stays.drop_nulls("gpu")["end"], default=LATEST)
    unlabelled = pl.col("job").is_null() & (pl.col("time") >= labelled_until)
    hosts = sorted(job.hosts)[:HOSTS_TO_WATCH]
    watched = pl.DataFrame(job.workers, {"host": pl.String, "used": pl.Int64}, orient="row")
    start, step = silent_since, timedelta(minutes=15)
    while hosts and start < min([until, *ends]):
        span = Span(start, (start + step).replace(second=0, microsecond=0))
        gpus = telemetry.read("gpus", span, ["time", "host", "gpu", "job", "util", "sm_active"], {"host": hosts})
        gone = (pl.coalesce("util", "sm_active") <= IDLE_UTIL) | (pl.col("job") != name).fill_null(False) | unlabelled
        cells = (
            gpus.join(watched, on="host")
            .filter((pl.col("used") == pl.col("gpu")).fill_null(True))
            .group_by(minute=pl.col("time").dt.truncate("1m"))
            .agg(pl.col("time").min(), share=gone.mean(), hosts=pl.col("host").n_unique())
        )
        # The rank that never arrived is idle all along, so one host's word is not enough.
        ends.extend(cells.filter(pl.col("share") >= RELEASED_SHARE, 2 * pl.col("hosts") > len(hosts))["time"])
        columns = ["time", "host", "gpu", "job", "run", "time_guessed"]
        calls = telemetry.read("collectives", span, columns, {"host": hosts[:1]}).filter(in_production())
        ends.extend(
            calls.join(watched, on="host")
            .filter(pl.col("job") != name, pl.col("used") == pl.col("gpu"))["time"]
            .sort()[:1]
        )
        start, step = span.end, 2 * step
    return max(min(ends), silent_since) if ends and min(ends) <= until else None


def _outlived(job: Job) -> datetime | None:
    """When its pods were last listed, if others were listed after that. One exporter lists them all."""
    pods = pl.col("sampled") & pl.col("gpu").is_null()
    if (end := max(job.stays.filter(pods)["end"], default=None)) is None:
        return None
    later = job.telemetry.history.tenancies(Span(end + HANDOVER, LATEST)).filter(pods)
    return end if later.height and job.name not in later["job"] else None


def heard_until(name: str, began: datetime, known: datetime, telemetry: Telemetry) -> datetime:
    """How far past `known` the samples of a stalled job's hosts go on. A stray one long after does not count."""
    recent = Span(began - timedelta(seconds=BEFORE_SECONDS), began)
    hosts = sorted(Job(telemetry, name, recent, recent).hosts)[:HOSTS_TO_WATCH]
    while hosts and known < telemetry.watermark:
        span = Span(known + INSTANT, known + LOST_AFTER)
        times = telemetry.read("gpus", span, ["time"], {"host": hosts})["time"]
        times = times if len(times) else telemetry.read("ports", span, ["time"], {"device": hosts})["time"]
        times = pl.concat([pl.Series([known], dtype=times.dtype), times.unique().sort()])
        followed = times.filter(times.diff() <= timedelta(seconds=2 * BEFORE_SECONDS))
        if followed.is_empty():
            break
        known = followed[-1]
    return known
