"""A link that runs slower than it did, or than its cabling says."""

from math import inf

from tailwatch_pipelines.conditions.rules import Fall, Rule
from tailwatch_pipelines.conditions.thresholds import EventThresholds


def event_rules(limits: EventThresholds) -> list[Rule]:
    wording = "runs at {value:g} Gb/s, down from {usual:g}"
    return [Fall("speed_lost", "speed_gbps", lambda minutes, _: minutes.role("cabled_gbps"), 1, wording, -inf)]
