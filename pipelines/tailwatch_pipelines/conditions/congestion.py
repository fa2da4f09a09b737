"""A port with more to send than it can: a queue, ECN marks and their notifications, and drops."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from tailwatch_pipelines.conditions.load import LEAST_ADDED_LOAD, added_load, hot_port, taken_from_siblings
from tailwatch_pipelines.conditions.rules import AGAINST, Level, Readings, Rule, Surge, first_known
from tailwatch_pipelines.conditions.surroundings import Condition, Surroundings
from tailwatch_pipelines.conditions.thresholds import EventThresholds
from tailwatch_pipelines.signals.ports import PACKET_BYTES
from tailwatch_pipelines.signals.samples import Flags, Reals
from tailwatch_pipelines.wording import gbps

# A burst's peak is this many times the queue's usual depth.
BURST_RATIO = 10


def event_rules(limits: EventThresholds) -> list[Rule]:
    marks, many = limits.marks_per_second, partial(_many_marked, limits)
    burst = "peaked at {value:,.0f} bytes with no standing queue"
    notified = "got {value:,.0f} congestion notifications a second" + AGAINST
    return [
        Surge("queue_buildup", _depth, limits.queue_bytes, "held a queue of {value:,.0f} bytes" + AGAINST),
        Surge("microburst", _peak, limits.queue_bytes, burst, matters=_is_burst),
        Surge(
            "ecn_surge",
            lambda ports: ports.rate("ecn_marked"),
            marks,
            "marked {value:,.0f} packets a second" + AGAINST,
            matters=many,
            received_wording="received {value:,.0f} packets a second that a switch upstream had marked",
        ),
        Surge("cnp_surge", lambda ports: ports.rate("cnp_rx"), marks, notified, matters=many),
        Level(
            "drops",
            lambda ports: ports.rate("drops"),
            limits.errors_per_second,
            "dropped {value:,.1f} packets a second",
        ),
    ]


def is_congested(limits: EventThresholds, minutes: Readings) -> Flags:
    """At half of what it takes to be an event."""
    marks = minutes.rate("ecn_marked")
    marking = (marks >= limits.marks_per_second / 2) & _many_marked(limits, minutes, marks)
    return marking | (_depth(minutes) >= limits.queue_bytes / 2)


def _depth(ports: Readings) -> Reals:
    return first_known(ports.mean(ports.gauge("queue_bytes")), ports.mean(ports.gauge("queue_peak_bytes")))


def _peak(ports: Readings) -> Reals:
    """Only beside the usual depth does a peak tell of a burst."""
    peaks = ports.mean(ports.gauge("queue_peak_bytes"))
    return np.where(np.isnan(ports.highest(ports.gauge("queue_bytes"))), np.nan, peaks) if ports.by_minute else peaks


def _is_burst(minutes: Readings, peaks: Reals) -> Flags:
    return peaks > BURST_RATIO * minutes.mean(minutes.gauge("queue_bytes"))


def _many_marked(limits: EventThresholds, minutes: Readings, marks: Reals) -> Flags:
    """Marks on a small share of the packets are congestion control at its ordinary work."""
    return ~(marks < limits.marked_share * minutes.rate("tx_bytes") / PACKET_BYTES)


def find(around: Surroundings) -> Iterator[Condition]:
    """Ports that carry more than when the job is well. A slowed job sends less, so new traffic is no symptom."""
    gain = added_load(around)
    for row in around.strongest(gain * ~around.on_host[:, None], LEAST_ADDED_LOAD):
        if not taken_from_siblings(around, row, gain[row]):
            condition = hot_port(around, "congestion", row, gain[row], "")
            condition.prior *= 1 if around.fabric.faces_host(around.ports[row]) else 0.95
            yield condition
    # Without its cable, a flood still shows at the NIC that receives it.
    received = around.port_values("rx_bytes")
    flood = np.maximum(around.gain(received / around.line_bytes) - np.fmax(around.load_gain, 0), 0)
    for row in around.strongest(flood * (around.on_host & (around.peer_row < 0))[:, None], 2 * LEAST_ADDED_LOAD):
        usual, now = around.contrast(received[row], flood[row])
        what = f"received {gbps(now)}, against {gbps(usual)}, and sent no more"
        yield around.on_link("congestion", row, flood[row], 0.85, what, "added load")
