"""A link that corrupts frames, and the early warnings of it: more corrections, and less light."""

from collections.abc import Iterator
from functools import reduce

import numpy as np

from tailwatch_pipelines.conditions.rules import AGAINST, Fall, Level, Readings, Rule, Surge, median_over
from tailwatch_pipelines.conditions.surroundings import Condition, Surroundings
from tailwatch_pipelines.conditions.thresholds import EventThresholds
from tailwatch_pipelines.signals.ports import ERROR_COUNTERS, PACKET_BYTES
from tailwatch_pipelines.signals.samples import Reals

LEAST_SIBLINGS = 3
# Any link has a stray error now and then. Going back to resend starts to cost at about one packet in a million, and
# cripples a link at one in a thousand.
HARMLESS_SHARE, COSTLY_SHARE, CRIPPLING_SHARE = 1e-8, 1e-6, 1e-3


def event_rules(limits: EventThresholds) -> list[Rule]:
    errors, light = limits.errors_per_second, limits.light_loss_db
    corrupt = "got {value:,.1f} corrupt frames a second"
    resent = "retransmitted {value:,.1f} packets a second"
    corrected = "corrected {value:,.0f} errors a second" + AGAINST
    return [
        Level("link_errors", _error_rate, errors, corrupt, limits.harmful_errors_per_second),
        Level("retransmits", lambda ports: ports.rate("retransmits"), errors, resent),
        Surge("fec_surge", lambda ports: ports.rate("fec_corrected"), limits.corrected_per_second, corrected),
        Fall("rx_light_low", "rx_power_dbm", _siblings_light, light, "receives {value:.1f} dBm, against {usual:.1f}"),
        Fall("tx_light_low", "tx_power_dbm", _siblings_light, light, "sends {value:.1f} dBm, against {usual:.1f}"),
    ]


def _error_rate(ports: Readings) -> Reals:
    return reduce(np.fmax, map(ports.rate, ERROR_COUNTERS))


def _siblings_light(minutes: Readings, light: Reals) -> Reals:
    return median_over(light, minutes.siblings, least=LEAST_SIBLINGS + 1)


def find(around: Surroundings) -> Iterator[Condition]:
    """Errors over the link's own chronic rate, as a share of the packets that it receives."""
    errors = around.port_values("errors")
    added = np.maximum(around.gain(errors), 0)
    least = np.fmax(around.limits.over_past * around.usual(errors), around.limits.errors_per_second)
    for row in around.strongest(errors, least):
        usual, now = around.contrast(errors[row], added[row])
        received = max(around.contrast(around.port_values("rx_bytes")[row], added[row]))
        share = (now - usual) / ((received or around.line_bytes[row, 0] / 2) / PACKET_BYTES)
        if share > HARMLESS_SHARE:
            prior = float(np.interp(np.log(share), np.log([COSTLY_SHARE, CRIPPLING_SHARE]), [0.6, 0.97]))
            what = f"counted {now:,.1f} errors a second, against {usual:,.1f}: 1 in {max(1 / share, 1):,.0f} packets"
            condition = around.on_link("link_errors", row, added[row], prior, what, "errors")
            condition.unit = "a second"
            condition.victims = around.victims(around.ports[row], added[row], around.paused_gain, 0.002)
            yield condition
