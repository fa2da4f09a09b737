"""A job alone against the same job among others, and what explains the difference."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean

import polars as pl

from tailwatch_pipelines.fabric.cabling import End
from tailwatch_pipelines.fabric.joined import JoinedHistory
from tailwatch_pipelines.history import ALWAYS, EARLIEST, Span, extent_of, merge_spans
from tailwatch_pipelines.reports.accept.budgets import port_rates
from tailwatch_pipelines.reports.accept.criteria import IsolationLimits
from tailwatch_pipelines.reports.accept.durations import SLOWDOWN, with_usual
from tailwatch_pipelines.reports.accept.results import Explanation, Outcome, judged
from tailwatch_pipelines.reports.thresholds import ReportThresholds
from tailwatch_pipelines.reports.windows import increases_in_steps, read_in_steps, seats
from tailwatch_pipelines.wording import counted

# A mean of fewer collectives than this says little.
FEWEST_COLLECTIVES = 10
# A smaller slowdown is within what reruns differ by, and needs no explanation.
NOTICEABLE = 1.05
# Each sign of queueing, with the least rate or depth that counts as one.
QUEUEING = {"ecn_marked": 1.0, "pause_rx_us": 1e3, "pause_rx_frames": 1.0, "xmit_wait": 1e3, "queue depth": 1e4}


@dataclass(frozen=True)
class Conditions:
    """The job's part of the fabric in one period. Each figure comes with its place."""

    hosts: frozenset[str]
    leaves: int
    utilisation: tuple[float, str] | None
    imbalance: tuple[float, str] | None
    queueing: dict[str, tuple[float, str]]


def isolation_outcome(
    history: JoinedHistory, whole: pl.DataFrame, wanted: IsolationLimits, limits: ReportThresholds
) -> Outcome:
    if wanted.alone and wanted.shared:
        runs = [(period.job or wanted.job, period.span) for period in (wanted.alone, wanted.shared)]
    else:
        runs = [(wanted.job, span) for span in _alone_and_shared(whole, wanted.job)]
    alone, shared = (whole.filter(span.holds(), job=job).with_columns(job=pl.lit(wanted.job)) for job, span in runs)
    compared = with_usual(alone, shared)
    if min(alone.height, compared.height) < FEWEST_COLLECTIVES:
        why = f"{alone.height} collectives alone, {compared.height} among others; each needs {FEWEST_COLLECTIVES}"
        return judged("isolation", wanted.job, "max_slowdown", wanted.max_slowdown, None, why)
    ratio = compared.select(SLOWDOWN).item()
    causes: dict[Explanation, str] = {}
    if ratio > min(NOTICEABLE, wanted.max_slowdown):
        before, after = _conditions(history, runs[0][0], alone), _conditions(history, runs[1][0], shared)
        unseen = "" if after.utilisation else " (no cabling, speeds or byte counters for its paths)"
        causes = dict(_explanations(before, after, limits)) or {
            "unexplained": f"nothing that was measured differs{unseen}"
        }
    detail = "; ".join(f"{cause.replace('_', ' ')}: {text}" for cause, text in causes.items())
    detail = detail or f"{alone.height:,} collectives alone, {compared.height:,} among others"
    outcome = judged("isolation", wanted.job, "max_slowdown", wanted.max_slowdown, ratio, detail)
    return outcome.model_copy(update={"explanations": list(causes)})


def _alone_and_shared(whole: pl.DataFrame, job: str) -> list[Span]:
    """The stretch without other jobs, and the one with them, in which the job did the most."""
    others = whole.filter(pl.col("job") != job).partition_by("job")
    shared = merge_spans(filter(None, (extent_of(other["time"]) for other in others))) or [Span(EARLIEST, EARLIEST)]
    own = whole.filter(job=job)
    return [max(spans, key=lambda span: own.filter(span.holds()).height) for spans in (ALWAYS.without(shared), shared)]


def _explanations(alone: Conditions, shared: Conditions, limits: ReportThresholds) -> Iterator[tuple[Explanation, str]]:
    moved = len(shared.hosts - alone.hosts)
    if moved and (shared.leaves > alone.leaves or not shared.leaves):
        spread = f", on {counted(shared.leaves, 'leaf', 'leaves')} against {alone.leaves}" if shared.leaves else ""
        yield "placement", f"it ran on {counted(moved, 'other host')}{spread}"
    if shared.imbalance and shared.imbalance[0] >= limits.imbalance_ratio:
        (ratio, place), before = shared.imbalance, alone.imbalance[0] if alone.imbalance else 1.0
        if ratio > NOTICEABLE * before:
            yield "path_imbalance", f"{place} carried {ratio:.1f} times its leaf's mean uplink, against {before:.1f}"
    if shared.utilisation and shared.utilisation[0] >= limits.saturated_utilisation:
        (share, place), before = shared.utilisation, alone.utilisation[0] if alone.utilisation else 0.0
        if share > NOTICEABLE * before:
            yield "saturation", f"{place} ran at {share:.0%} of its speed, against at most {before:.0%}"
    for sign, (level, place) in shared.queueing.items():
        if sign in alone.queueing and level >= limits.queueing_growth * max(alone.queueing[sign][0], QUEUEING[sign]):
            unit, before = "bytes" if sign == "queue depth" else "a second", alone.queueing[sign][0]
            yield "queueing", f"{sign} at {place} was {level:,.0f} {unit}, against at most {before:,.0f}"
            return


def _conditions(history: JoinedHistory, job: str, whole: pl.DataFrame) -> Conditions:
    span = extent_of(whole["time"]) or ALWAYS
    fabric, seated = history.fabric(span.start), seats(history, span).filter(job=job)
    nics = {nic for worker in seated.select("host", "gpu").iter_rows() for nic in fabric.nic_links(*worker)}
    uplinks = fabric.uplinks_between({nic.peer_device for nic in nics})
    ports = pl.DataFrame(
        [(*port, end.speed_gbps, end in nics) for end in (*nics, *uplinks) for port in (end[:2], end[2:4])],
        {"device": pl.String, "port": pl.String, "speed_gbps": pl.Float64, "is_nic": pl.Boolean},
        orient="row",
    )
    devices = ports["device"].unique().to_list()
    rates = port_rates(history, span, ["tx_bytes", *list(QUEUEING)[:-1]], devices).join(ports, on=["device", "port"])
    levels = pl.concat([rates, _queue_depths(history, span, ports)], how="diagonal")
    worst = levels.sort("rate", "device", "port").group_by("counter").last()
    return Conditions(
        hosts=frozenset(seated["host"]),
        leaves=len({nic.peer_device for nic in nics}),
        # A job fills its own NICs whenever it sends, so the links that it shares tell more, if it has any.
        utilisation=_utilisation(history, span, ports.filter(pl.col("is_nic") != bool(uplinks))),
        imbalance=_imbalance(rates.filter(counter="tx_bytes"), uplinks),
        queueing={
            sign: (row["rate"], f"{row['device']} {row['port']}")
            for sign in QUEUEING
            for row in worst.filter(counter=sign).iter_rows(named=True)
        },
    )


def _queue_depths(history: JoinedHistory, span: Span, ports: pl.DataFrame) -> pl.DataFrame:
    columns = ["device", "port", "queue_bytes", "queue_peak_bytes"]
    parts = [
        rows.join(ports, on=["device", "port"]).group_by("device", "port").agg(rate=pl.coalesce(columns[2:]).mean())
        for rows in read_in_steps(history, "ports", span, columns, {"device": ports["device"].unique().to_list()})
    ]
    return pl.concat(parts).group_by("device", "port").mean().drop_nulls().with_columns(counter=pl.lit("queue depth"))


def _utilisation(history: JoinedHistory, span: Span, ports: pl.DataFrame) -> tuple[float, str] | None:
    """Of the busiest port, in the busiest tenth of its samples."""
    found = []
    for increases in increases_in_steps(history, span, ["tx_bytes"], {"device": ports["device"].unique().to_list()}):
        share = pl.col("tx_bytes") * 8e-9 / pl.col("tx_bytes_seconds") / pl.col("speed_gbps")
        samples = increases.drop_nulls("tx_bytes").join(ports.filter(pl.col("speed_gbps") > 0), on=["device", "port"])
        busiest = samples.group_by("device", "port").agg(share=share.quantile(0.9)).top_k(1, by="share")
        found += [(value, f"{device} {port}") for device, port, value in busiest.iter_rows()]
    return max(found, default=None)


def _imbalance(sent: pl.DataFrame, uplinks: Sequence[End]) -> tuple[float, str] | None:
    """At the switch with the busiest uplink: on a nearly idle one, any ratio is noise."""
    rate = {(device, port): value for device, port, value in sent.select("device", "port", "rate").iter_rows()}
    by_switch: defaultdict[str, list[tuple[float, str]]] = defaultdict(list)
    for end in uplinks:
        if end[:2] in rate:
            by_switch[end.device].append((rate[end[:2]], end.port))
    busiest = max(((*max(own), switch) for switch, own in by_switch.items() if len(own) > 1), default=None)
    if busiest is None or not busiest[0]:
        return None
    peak, port, switch = busiest
    return peak / fmean(value for value, _ in by_switch[switch]), f"{switch} {port}"
