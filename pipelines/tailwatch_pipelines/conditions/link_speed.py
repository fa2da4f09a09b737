"""A link that runs slower than it did, or than its cabling says."""

from collections.abc import Iterator
from math import inf

import numpy as np

from tailwatch_pipelines.conditions.rules import Fall, Rule
from tailwatch_pipelines.conditions.surroundings import Condition, Surroundings
from tailwatch_pipelines.conditions.thresholds import EventThresholds


def event_rules(limits: EventThresholds) -> list[Rule]:
    wording = "runs at {value:g} Gb/s, down from {usual:g}"
    return [Fall("speed_lost", "speed_gbps", lambda minutes, _: minutes.role("cabled_gbps"), 1, wording, -inf)]


def find(around: Surroundings) -> Iterator[Condition]:
    speed = around.port_values("speed_gbps")
    lost = np.maximum(1 - speed / around.usual(speed), 0)
    for row in around.strongest(lost, 0.05):
        what = f"dropped from {around.usual(speed[row])[0]:g} to {np.nanmin(speed[row]):g} Gb/s"
        condition = around.on_link("link_degraded", row, lost[row], 0.97, what, "speed lost")
        condition.victims = around.victims(around.ports[row], lost[row], around.paused_gain, 0.002)
        yield condition
