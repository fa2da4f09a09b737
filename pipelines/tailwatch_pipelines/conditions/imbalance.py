"""One uplink of a switch, or one NIC of a host, that carries far more than the others."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from tailwatch_pipelines.conditions.load import LEAST_ADDED_LOAD, added_load, hot_port, taken_from_siblings
from tailwatch_pipelines.conditions.rules import Level, Readings, Rule, first_known, sum_over
from tailwatch_pipelines.conditions.surroundings import Condition, Surroundings
from tailwatch_pipelines.conditions.thresholds import EventThresholds
from tailwatch_pipelines.signals.ports import USUAL_SPEED_GBPS
from tailwatch_pipelines.signals.samples import Reals
from tailwatch_pipelines.wording import gbps


def event_rules(limits: EventThresholds) -> list[Rule]:
    uplinks = partial(_unevenness, limits, "is_uplink", 0)
    # One busy GPU on an otherwise idle host is no imbalance.
    rails = partial(_unevenness, limits, "serves_gpus", 0.5)
    carried = "carried {value:.1f} times as much as "
    return [
        Level("ecmp_imbalance", uplinks, limits.uneven_ratio, carried + "the other uplinks"),
        Level("rail_imbalance", rails, limits.uneven_ratio, carried + "the host's other NICs"),
    ]


def _unevenness(limits: EventThresholds, role: str, least_working: float, ports: Readings) -> Reals:
    """A port's load over the mean of the others in its role, or 0 where that is no concern."""
    # Siblings are not sampled at the same moments, so only their minutes compare.
    if not ports.by_minute:
        return ports.unknown()
    speed = first_known(ports.role("cabled_gbps"), ports.highest(ports.gauge("speed_gbps")))
    load = ports.rate("tx_bytes") * 8 / 1e9 / np.where(speed > 0, speed, USUAL_SPEED_GBPS)
    member = ports.role(role) & ~np.isnan(load)
    load, groups = np.where(member, load, 0), ports.siblings
    count = sum_over(member, groups)
    others = (sum_over(load, groups) - load) / np.where(member & (count > 1), count - 1, np.nan)
    ratio = load / np.maximum(others, limits.uneven_load / 50)
    working = sum_over(load > limits.uneven_load / 4, groups) > least_working * count
    return ratio * (working & (load >= limits.uneven_load) & (ratio >= limits.uneven_ratio))


def find(around: Surroundings) -> Iterator[Condition]:
    """Uplinks that took over the traffic of their siblings."""
    gain = added_load(around)
    for row in around.strongest(gain * ~around.on_host[:, None], LEAST_ADDED_LOAD):
        if lost := taken_from_siblings(around, row, gain[row]):
            yield hot_port(around, "ecmp_imbalance", row, gain[row], f", while the other uplinks lost {gbps(lost)}")
