"""The kinds of event, and when each begins."""

from collections.abc import Mapping
from dataclasses import dataclass
from math import inf
from typing import Literal

from tailwatch_pipelines.fabric.events.thresholds import EventThresholds

# A "level" is an event whenever it reaches its floor. A "surge" must also stand out from the port's siblings and
# its own past. A "fall" is a gauge that dropped by its floor, and lasts until the gauge is back.
Rule = Literal["level", "surge", "fall"]


@dataclass(frozen=True)
class Kind:
    rule: Rule
    floor: float
    # Follows the port's name. It may use {value}, {usual} and {against}.
    wording: str
    # From this value over a minute, it is worth an alert by itself.
    harmful_from: float = inf


def event_kinds(limits: EventThresholds) -> Mapping[str, Kind]:
    """By name. What follows a slash is another way to measure the same kind."""
    paused, errors, marks = limits.paused_share, limits.errors_per_second, limits.marks_per_second
    frames = limits.pause_frames_per_second
    storm_frames = frames * limits.storm_share / paused
    against = ", {against} on its siblings or before"
    return {
        "pause_storm": Kind("level", paused, "paused its peer for {value:.0%} of the time", limits.storm_share),
        "pause_spread": Kind("level", paused, "was paused for {value:.0%} of the time"),
        "pause_storm/frames": Kind("level", frames, "sent {value:,.0f} pause frames a second", storm_frames),
        "pause_spread/frames": Kind("level", frames, "got {value:,.0f} pause frames a second"),
        "pfc_watchdog": Kind("level", 1, "tripped its pause watchdog {value:,.0f} times", 1),
        "xmit_wait": Kind("surge", paused, "waited for credits for {value:.0%} of the time"),
        "queue_buildup": Kind("surge", limits.queue_bytes, "held a queue of {value:,.0f} bytes" + against),
        "microburst": Kind("surge", limits.queue_bytes, "peaked at {value:,.0f} bytes with no standing queue"),
        "ecn_surge": Kind("surge", marks, "marked {value:,.0f} packets a second" + against),
        "cnp_surge": Kind("surge", marks, "got {value:,.0f} congestion notifications a second" + against),
        "drops": Kind("level", errors, "dropped {value:,.1f} packets a second"),
        "retransmits": Kind("level", errors, "retransmitted {value:,.1f} packets a second"),
        "link_errors": Kind(
            "level", errors, "got {value:,.1f} corrupt frames a second", limits.harmful_errors_per_second
        ),
        "fec_surge": Kind("surge", limits.corrected_per_second, "corrected {value:,.0f} errors a second" + against),
        "link_flap": Kind("level", 1, "lost its link {value:,.0f} times", 2),
        "link_down": Kind("fall", 1, "is down", -inf),
        "speed_lost": Kind("fall", 1, "runs at {value:g} Gb/s, down from {usual:g}", -inf),
        "rx_light_low": Kind("fall", limits.light_loss_db, "receives {value:.1f} dBm, against {usual:.1f}"),
        "tx_light_low": Kind("fall", limits.light_loss_db, "sends {value:.1f} dBm, against {usual:.1f}"),
        "ecmp_imbalance": Kind("level", limits.uneven_ratio, "carried {value:.1f} times as much as the other uplinks"),
        "rail_imbalance": Kind(
            "level", limits.uneven_ratio, "carried {value:.1f} times as much as the host's other NICs"
        ),
        "gpu_throttled": Kind("level", 1 - limits.throttled_clock, "was throttled, by heat, power or a low clock"),
        "gpu_xid": Kind("level", 1, "reported XID {value:.0f}", 1),
    }
