"""What the data could have shown of a job. "Not slow" and "not the network" are said only as far as this reaches."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import timedelta

import numpy as np
import polars as pl

from tailwatch_pipelines.conditions.telemetry import PAUSE_COUNTERS, Job, span_of
from tailwatch_pipelines.fabric.cabling import Port
from tailwatch_pipelines.history import Span, merge_spans
from tailwatch_pipelines.incidents.slowdowns import Slowdown, find_slowdowns, scale_of
from tailwatch_pipelines.incidents.thresholds import METHOD, IncidentThresholds
from tailwatch_pipelines.reports.results import Gap
from tailwatch_pipelines.seen import Seen, unseen
from tailwatch_pipelines.signals.pace import LEAST_CELLS, RESTART_SECONDS, Activity, paces_of
from tailwatch_pipelines.signals.ports import ERROR_COUNTERS
from tailwatch_pipelines.wording import counted, duration_text, listed, period_text, port_name

# What each of a job's links must report, at one end or the other. Any one metric will do.
LINK_SIGNALS: Mapping[str, tuple[str, ...]] = {
    "traffic counters": ("tx_bytes", "rx_bytes"),
    "pause or transmit-wait counters": (*PAUSE_COUNTERS["paused"], *PAUSE_COUNTERS["pausing"]),
    "error counters": tuple(ERROR_COUNTERS),
    "link states": ("link_up", "link_flaps", "speed_gbps"),
}
# The share of a job's time that must be seen, and the longest hole in its steps that hides nothing.
SEEN_SHARE, LONGEST_HOLE_SECONDS = 0.8, 300
# A run with less than this has no baseline to be slower than.
LEAST_RUN_SECONDS, LEAST_RUN_CELLS = 120, 2 * LEAST_CELLS
LOCAL_TIME = "If its log and sacct print local time, give `--timezone`, or set `read.timezone`."
STEP_TIMES = "Give the training log (Megatron, torchtitan, DeepSpeed and others), or NCCL Inspector's output."


@dataclass
class Steps:
    """How much of a job's progress was seen."""

    # Empty where a slowdown would have shown at any time.
    gaps: list[Gap]
    seen: Span | None = None
    usual_seconds: float | None = None
    # The stretches in which it was clearly slower, for whatever reason.
    slower: list[Slowdown] = field(default_factory=list)
    # The time after its start-up in which a slowdown would not have shown. None is all of it.
    unseen_seconds: float | None = None

    def slower_outside(self, diagnosed: Sequence[Span]) -> list[Slowdown]:
        return [one for one in self.slower if not span_of(one.start, one.end).overlaps(*diagnosed)]

    def minutes(self, span: Span) -> Seen:
        whole = max(round(span.seconds / 60), 1)
        lacking = whole if self.unseen_seconds is None else max(int(self.unseen_seconds / 60), bool(self.gaps))
        return Seen(what="minutes of its steps", seen=whole - lacking, expected=whole)


def steps_seen(
    name: str, span: Span, activity: Activity | None, diagnosed: Sequence[Span], limits: IncidentThresholds
) -> Steps:
    """A time without steps that is `diagnosed`, as a hang is, does not count as unseen."""
    if activity is None:
        return Steps([Gap(kind="no_steps", message="there are no step times or collectives for it", fix=STEP_TIMES)])
    paces = paces_of(activity, limits.tail_weight)
    runs = [paces[0][paces[0].run == run] for run in np.unique(paces[0].run)]
    runs = [run for run in runs if len(run) >= LEAST_RUN_CELLS and run.end[-1] - run.start[0] >= LEAST_RUN_SECONDS]
    seen = span_of(activity["first_entered"].min(), activity["last_finished"].max())
    if not runs:
        fix = "Give more of the log, or log steps more often."
        return Steps([Gap(kind="few_steps", message="it has too few steps for a baseline", fix=fix)], seen)
    pauses = activity.where(activity["is_pause"] > 0)
    edges = [*((run.start, run.end) for run in runs), (pauses["first_entered"], pauses["last_finished"])]
    cell = max(float(np.median(run.end - run.start)) for run in runs)
    covered = merge_spans(
        (span for starts, ends in edges for span in map(span_of, starts, ends)), timedelta(seconds=2 * cell)
    )
    holes = span.without([*covered, *diagnosed])
    if holes and holes[0].start == span.start and holes[0].seconds < min(RESTART_SECONDS, span.seconds / 2):
        # Starting up takes minutes, and has no steps.
        del holes[0]
    gaps, longest = [], max(holes, key=lambda hole: hole.seconds, default=None)
    lacking = sum(hole.seconds for hole in holes)
    if longest and (longest.seconds > max(LONGEST_HOLE_SECONDS, 3 * cell) or lacking > (1 - SEEN_SHARE) * span.seconds):
        message = (
            f"no steps were seen for {duration_text(lacking)} of its {duration_text(span.seconds)}, "
            f"longest from {period_text(longest.start, longest.end)}"
        )
        fix = "Give the whole log; Slurm truncates it at a requeue unless the job has --open-mode=append."
        gaps.append(Gap(kind="steps_missing", message=message, fix=fix))
    slower = [
        one
        for one in find_slowdowns(name, paces[:1], limits, [], -np.inf)
        if (one.cells.watched / one.usual - 1)[one.slow].mean() >= limits.least_rise * scale_of(one.cells)
        if one.core.start >= LEAST_CELLS or one.end - one.start > METHOD.warm_up_seconds
    ]
    usual = float(np.median(np.concatenate([run.duration for run in runs])))
    # Collectives with no rhythm are cut into even cells, which are no steps.
    return Steps(gaps, seen, usual if paces[0].measure == "steps" else None, slower, lacking)


def slower_text(stretches: Sequence[Slowdown]) -> str:
    rise = np.concatenate([(one.cells.watched / one.usual - 1)[one.slow] for one in stretches]).mean()
    return f"ran {rise:.0%} slower for {duration_text(sum(one.end - one.start for one in stretches))}"


def _enough_seconds(span: Span) -> float:
    """Counters have no increase in their first and last minute."""
    return min(SEEN_SHARE * span.seconds, span.seconds - 120)


def blind_links(job: Job, observed: pl.DataFrame, span: Span) -> dict[tuple[Port, ...], list[str]]:
    """The job's links that lack signals, by their near ends, and those signals.

    `observed` has, for each device and port, the seconds of `span` in which it reported each of LINK_SIGNALS.
    """
    least = max(_enough_seconds(span), 1)
    lacking: dict[tuple[Port, ...], list[str]] = {}
    for signal in LINK_SIGNALS:
        reporting = set(observed.filter(pl.col(signal) >= least).select("device", "port").iter_rows())
        if blind := tuple(near for near, far in job.links if near not in reporting and far not in reporting):
            lacking.setdefault(blind, []).append(signal)
    return lacking


def late_counters(job: Job, observed: pl.DataFrame, span: Span) -> Iterator[Gap]:
    """Counters of all its hosts that cover only a part of its time are mostly those of other hours."""
    longest = observed.filter(pl.col("device").is_in(job.hosts)).select(pl.max_horizontal(*LINK_SIGNALS).max()).item()
    if longest and longest < _enough_seconds(span):
        message = f"its hosts' counters cover only {duration_text(longest)} of its {duration_text(span.seconds)}"
        yield Gap(kind="short_counters", message=message, fix=f"Give them for all its time. {LOCAL_TIME}")


def network_seen(job: Job, lacking: Iterable[tuple[Port, ...]]) -> list[Seen]:
    if len(job.hosts) <= 1:
        return []
    blind = {port_name(port) for ports in lacking for port in ports}
    return [
        Seen.among("hosts in the cabling", job.hosts, job.hosts - job.fabric.hosts),
        Seen.among("links with all their counters", job.links, blind),
    ]


def network_gaps(job: Job, lacking: Mapping[tuple[Port, ...], list[str]], *, has_counters: bool) -> Iterator[Gap]:
    counters = f"Give the switches' and NICs' counters, as files or with --prometheus URL. {LOCAL_TIME}"
    if not job.hosts:
        fix = "Give the output of `sacct -P -D -j ID -o JobID,Start,End,NodeList,AllocTRES`."
        yield Gap(kind="no_placements", message="its hosts are unknown", fix=fix)
    elif len(job.hosts) == 1 and job.stays.height:
        return
    elif len(job.hosts) == 1:
        message = f"only {listed(job.hosts)} reports, and nothing says whether it had more hosts"
        yield Gap(kind="no_placements", message=message, fix="Give sacct's output for it.")
    if not has_counters:
        yield Gap(kind="no_ports", message="there are no port counters for its time", fix=counters)
    if uncabled := sorted(job.hosts - job.fabric.hosts):
        message = f"no cabling is known for {listed(uncabled)}, so its paths cannot be followed"
        fix = "Give ibnetdiscover, LLDP, NetBox or a links CSV; `tailwatch doctor` lists names that do not join."
        yield Gap(kind="no_links", message=message, fix=fix, devices=uncabled)
    for blind, signals in lacking.items() if has_counters else ():
        message = (
            f"{listed(signals, ranked=True)} are missing for much or all of its time on {len(blind):,} of its "
            f"{counted(len(job.links), 'link')} ({listed(map(port_name, blind))})"
        )
        fix = "Collect them at one end of each link at least; `tailwatch doctor` says what each device lacks."
        yield Gap(kind="missing_counter", message=message, fix=fix, devices=sorted({one[0] for one in blind}))


def gpu_gaps(job: Job, seen: Sequence[Seen]) -> Iterator[Gap]:
    if job.hosts and (not job.gpus or unseen(seen)):
        lack = unseen(seen) if job.gpus else "there is no GPU telemetry"
        message = f"{lack}, so a throttled GPU or a starved host {'may be missed' if job.gpus else 'cannot be named'}"
        kind = "silent_gpus" if job.gpus else "no_gpus"
        yield Gap(kind=kind, message=message, fix="Give dcgm-exporter's metrics, as files or with --prometheus.")
    if not job.gpu_count:
        message = "its GPU count is unknown, so its cost is in seconds of the whole job"
        yield Gap(kind="no_gpu_count", message=message, fix="Give sacct's output with the column AllocTRES.")
