"""A port that pauses its peer, is paused, or waits for InfiniBand credits. All share one floor."""

from functools import partial

import numpy as np

from tailwatch_pipelines.conditions.congestion import is_congested
from tailwatch_pipelines.conditions.rules import Level, Readings, Rule, Surge, sum_over
from tailwatch_pipelines.conditions.thresholds import EventThresholds
from tailwatch_pipelines.signals.samples import Flags, Reals


def event_rules(limits: EventThresholds) -> list[Rule]:
    paused, storm, passed_on = limits.paused_share, limits.storm_share, partial(_passes_on, limits)
    frames, storm_frames = (share / limits.pause_frame_seconds for share in (paused, storm))
    pausing, sent = "paused its peer for {value:.0%} of the time", "sent {value:,.0f} pause frames a second"
    tripped = "tripped its pause watchdog {value:,.0f} times"
    return [
        Level("pause_storm", partial(_share, "tx"), paused, pausing, storm, excused=passed_on),
        Level("pause_storm/frames", partial(_frames, "tx"), frames, sent, storm_frames, excused=passed_on),
        Level("pause_spread", partial(_share, "rx"), paused, "was paused for {value:.0%} of the time"),
        Level("pause_spread/frames", partial(_frames, "rx"), frames, "got {value:,.0f} pause frames a second"),
        Level("pfc_watchdog", lambda ports: ports.count("pfc_watchdog"), 1, tripped, 1, "minute"),
        Surge("xmit_wait", _waiting, paused, "waited for credits for {value:.0%} of the time"),
    ]


def _share(side: str, ports: Readings) -> Reals:
    return np.minimum(ports.rate(f"pause_{side}_us") / 1e6, 1)


def _frames(side: str, ports: Readings) -> Reals:
    """Only where the time is not counted."""
    return np.where(np.isnan(ports.count(f"pause_{side}_us")), ports.rate(f"pause_{side}_frames"), np.nan)


def _waiting(ports: Readings) -> Reals:
    return np.minimum(ports.rate("xmit_wait") * ports.xmit_wait_tick_seconds, 1)


def _passes_on(limits: EventThresholds, minutes: Readings) -> Flags:
    """A switch that is paused or congested itself only passes the pressure on."""
    share = np.fmax(_share("rx", minutes), _frames("rx", minutes) * limits.pause_frame_seconds)
    pressed = (share >= limits.paused_share / 2) | is_congested(limits, minutes)
    return np.where(minutes.role("is_nic"), False, sum_over(pressed, minutes.devices) > 0)
