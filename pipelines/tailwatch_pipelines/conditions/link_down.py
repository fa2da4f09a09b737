"""A link that is down, or keeps dropping."""

from math import inf

import numpy as np

from tailwatch_pipelines.conditions.rules import Fall, Level, Readings, Rule
from tailwatch_pipelines.conditions.thresholds import EventThresholds
from tailwatch_pipelines.signals.samples import Reals


def event_rules(limits: EventThresholds) -> list[Rule]:
    return [
        Level("link_flap", lambda ports: ports.count("link_flaps"), 1, "lost its link {value:,.0f} times", 2, "minute"),
        Fall("link_down", "link_up", _up_if_cabled, 1, "is down", -inf),
    ]


def _up_if_cabled(minutes: Readings, _: Reals) -> Reals:
    """An unused port may be down."""
    return np.where(minutes.role("is_cabled"), 1.0, np.nan)
