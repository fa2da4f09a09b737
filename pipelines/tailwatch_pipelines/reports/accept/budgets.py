"""Errors, drops and pauses of the worst port, against their budgets."""

from collections.abc import Sequence

import polars as pl

from tailwatch_pipelines.fabric.joined import JoinedHistory
from tailwatch_pipelines.history import Span
from tailwatch_pipelines.records import PORT_KEY, REAL, TEXT
from tailwatch_pipelines.reports.accept.criteria import Budgets
from tailwatch_pipelines.reports.accept.durations import named
from tailwatch_pipelines.reports.accept.results import Outcome, judged
from tailwatch_pipelines.reports.windows import increases_in_steps, read_in_steps
from tailwatch_pipelines.signals.ports import ERROR_COUNTERS, PORT, over_time, rate, whole_ports
from tailwatch_pipelines.signals.samples import SATURATES_AT
from tailwatch_pipelines.wording import counted

# The counters behind each budget, which overlap and so are not added, and the factor from their rate a second.
COUNTED = {
    "max_errors_per_hour": (ERROR_COUNTERS, 3600.0),
    "max_drops_per_hour": (("drops",), 3600.0),
    "max_retransmits_per_hour": (("retransmits",), 3600.0),
    "max_flaps_per_hour": (("link_flaps",), 3600.0),
    "max_pause_frames_per_hour": (("pause_rx_frames", "pause_tx_frames"), 3600.0),
    "max_paused_share": (("pause_rx_us", "pause_tx_us"), 1e-6),
}


def port_rates(
    history: JoinedHistory, span: Span, counters: Sequence[str], devices: Sequence[str] | None = None
) -> pl.DataFrame:
    """Each (device, port, counter) with its mean `rate` a second."""
    sums = [column for name in counters for column in (name, f"{name}_seconds")]
    totals = pl.DataFrame(schema=dict.fromkeys(PORT_KEY, TEXT) | dict.fromkeys(sums, REAL))
    for increases in increases_in_steps(history, span, counters, None if devices is None else {"device": devices}):
        totals = pl.concat([totals, increases[totals.columns]]).group_by(PORT_KEY).agg(map(over_time, sums))
    ports = whole_ports(totals.with_columns(map(rate, counters)), counters)
    return ports.unpivot(index=PORT, variable_name="counter", value_name="rate").drop_nulls("rate")


def _saturated(history: JoinedHistory, span: Span, counters: Sequence[str]) -> pl.DataFrame:
    sticky = [name for name in counters if name in SATURATES_AT]
    stuck = (
        rows.filter(pl.col(name) == SATURATES_AT[name]).select(*PORT, counter=pl.lit(name)).unique()
        for rows in (read_in_steps(history, "ports", span, [*PORT, *sticky]) if sticky else ())
        for name in sticky
    )
    return pl.concat([pl.DataFrame(schema=dict.fromkeys((*PORT, "counter"), TEXT)), *stuck])


def budget_outcomes(history: JoinedHistory, span: Span, budgets: Sequence[Budgets]) -> list[Outcome]:
    counters = sorted({name for wanted in budgets for criterion in wanted.limits() for name in COUNTED[criterion][0]})
    if not counters:
        return []
    rates, stuck = port_rates(history, span, counters), _saturated(history, span, counters)
    return [
        _outcome(wanted.device, criterion, limit, rates, stuck)
        for wanted in budgets
        for criterion, limit in wanted.limits().items()
    ]


def _outcome(devices: str, criterion: str, limit: float, rates: pl.DataFrame, stuck: pl.DataFrame) -> Outcome:
    counters, factor = COUNTED[criterion]
    rates, stuck = named(rates, "device", devices), named(stuck, "device", devices)
    subject, ours = f"ports of {devices}", pl.col("counter").is_in(counters)
    ports = (
        rates.filter(ours)
        .with_columns(pl.col("rate") * factor)
        .sort("rate", "device", "port", "counter", descending=[True, False, False, False])
        .unique(["device", "port"], keep="first", maintain_order=True)
    )
    over, unknown = ports.filter(pl.col("rate") > limit).height, stuck.filter(ours).sort("device", "port")
    if unknown.height and not over:
        device, port, counter = unknown.row(0)
        return judged("budgets", subject, criterion, limit, None, f"{device} {port} {counter} is stuck at its maximum")
    if ports.is_empty():
        return judged("budgets", subject, criterion, limit, None, f"no port has two samples of {' or '.join(counters)}")
    device, port, counter, worst = ports.row(0)
    detail = f"{over:,} of {counted(ports.height, 'port')} over" + (
        f"; worst {device} {port} {counter}" if worst else ""
    )
    return judged("budgets", subject, criterion, limit, worst, detail)
