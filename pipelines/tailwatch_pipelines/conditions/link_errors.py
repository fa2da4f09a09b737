"""A link that corrupts frames, and the early warnings of it: more corrections, and less light."""

from functools import reduce

import numpy as np

from tailwatch_pipelines.conditions.rules import AGAINST, Fall, Level, Readings, Rule, Surge, median_over
from tailwatch_pipelines.conditions.thresholds import EventThresholds
from tailwatch_pipelines.signals.ports import ERROR_COUNTERS
from tailwatch_pipelines.signals.samples import Reals

LEAST_SIBLINGS = 3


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
