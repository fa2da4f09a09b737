"""Counters that a device does not send, or that say nothing any more."""

from collections.abc import Collection, Iterator
from typing import Literal, NamedTuple

import polars as pl

from tailwatch_pipelines.records import PORT_KEY, PORT_METRICS
from tailwatch_pipelines.reports.coverage.grouping import gaps_of
from tailwatch_pipelines.reports.results import Gap
from tailwatch_pipelines.reports.thresholds import ReportThresholds
from tailwatch_pipelines.signals.ports import ERROR_COUNTERS
from tailwatch_pipelines.signals.samples import SATURATES_AT
from tailwatch_pipelines.wording import listed


class Need(NamedTuple):
    what: str
    # Any one of these will do.
    metrics: tuple[str, ...]
    of: Literal["switches", "hosts", "all"]
    fix: str


# InfiniBand has neither PFC nor ECN; its transmit-wait counter stands in for them.
NEEDS = (
    Need(
        "byte counters",
        ("tx_bytes", "rx_bytes"),
        "all",
        "Collect the interface counters; on NICs, the *_bytes_phy ones.",
    ),
    Need(
        "pause or transmit-wait counters",
        ("pause_rx_frames", "pause_tx_frames", "pause_rx_us", "pause_tx_us", "xmit_wait"),
        "all",
        "Collect per-priority PFC counters (a vendor path in gNMI; ethtool on hosts), or PortXmitWait on InfiniBand.",
    ),
    Need(
        "ECN marks",
        ("ecn_marked", "xmit_wait"),
        "switches",
        "Turn on ECN counting (on SONiC, the WRED polling groups) and collect the QoS queue counters.",
    ),
    Need("queue depth", ("queue_bytes", "queue_peak_bytes", "xmit_wait"), "switches", "Collect the queue watermarks."),
    Need("drop counters", ("drops",), "switches", "Collect the interfaces' and queues' discard counters."),
    Need(
        "error counters",
        ERROR_COUNTERS,
        "all",
        "Collect the receive, CRC, symbol and FEC error counters.",
    ),
    Need("link state", ("link_up", "link_flaps"), "all", "Collect the ports' operational state or link-down counter."),
    Need(
        "CNP or retransmit counters",
        ("cnp_rx", "cnp_tx", "retransmits", "xmit_wait"),
        "hosts",
        "Collect the NICs' RoCE hw_counters (node_exporter 1.11 or later, or Telegraf's infiniband input).",
    ),
)
# A GPU this busy runs something on its SMs, even if only NCCL.
BUSY_UTIL = 0.5


def missing_counters(
    ports: pl.DataFrame, hosts: Collection[str], switches: Collection[str], thresholds: ReportThresholds
) -> Iterator[Gap]:
    sent = ports.group_by("device").agg(pl.col(PORT_METRICS).count() > 0)
    for need in NEEDS:
        lacking = sent.filter(~pl.any_horizontal(need.metrics))["device"]
        wanted = {"switches": switches, "hosts": hosts, "all": lacking}[need.of]
        problems = dict.fromkeys(set(lacking).intersection(wanted), f"sends no {need.what}")
        yield from gaps_of("missing_counter", problems, need.fix, thresholds)


def saturated_counters(ports: pl.DataFrame, thresholds: ReportThresholds) -> list[Gap]:
    """A 64-bit counter can rest on 255 too, but not while the device's other ports are beyond it."""
    last = ports.group_by(PORT_KEY).agg(pl.col(list(SATURATES_AT)).max())
    stuck = pl.concat(
        last.filter(pl.col(name) == top, pl.col(name) == pl.col(name).max().over("device")).select(
            "device", counter=pl.format("{} {}", "port", pl.lit(name))
        )
        for name, top in SATURATES_AT.items()
    )
    problems = {
        device: f"{listed(counters)}: stuck at the maximum, so the rate is unknown, not zero"
        for device, counters in stuck.group_by("device").agg("counter").iter_rows()
    }
    fix = "Collect the extended counters (perfquery -x), or reset the basic ones on a schedule (perfquery -R)."
    return gaps_of("saturated_counter", problems, fix, thresholds)


def gpu_activity(gpus: pl.DataFrame, thresholds: ReportThresholds) -> list[Gap]:
    hosts = gpus.group_by("host").agg(highest=pl.col("sm_active").max(), util=pl.col("util").mean())
    absent = hosts.filter(pl.col("highest").is_null())["host"]
    zero = hosts.filter(pl.col("highest") == 0, pl.col("util") >= BUSY_UTIL)["host"]
    return gaps_of(
        "missing_counter",
        dict.fromkeys(absent, "sends no SM activity, and utilisation reads 100% while a GPU waits in a collective"),
        "Add DCGM_FI_PROF_SM_ACTIVE to dcgm-exporter's counters; it is off by default.",
        thresholds,
    ) + gaps_of(
        "reads_zero",
        dict.fromkeys(zero, "reports an SM activity of zero on busy GPUs"),
        "Restart dcgm-exporter, and check that no profiler holds the GPU's performance counters.",
        thresholds,
    )
