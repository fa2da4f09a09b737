"""A link that is down, or keeps dropping."""

from collections.abc import Iterator
from math import inf

import numpy as np

from tailwatch_pipelines.conditions.rules import Fall, Level, Readings, Rule
from tailwatch_pipelines.conditions.surroundings import Condition, Surroundings
from tailwatch_pipelines.conditions.thresholds import EventThresholds
from tailwatch_pipelines.signals.samples import Reals
from tailwatch_pipelines.wording import duration_text, gbps

# About how long the flows on a link stand still after it has flapped.
FLAP_SECONDS = 10
# A link that carried less than this share of its speed was not in use.
IDLE_LOAD = 1e-4


def event_rules(limits: EventThresholds) -> list[Rule]:
    return [
        Level("link_flap", lambda ports: ports.count("link_flaps"), 1, "lost its link {value:,.0f} times", 2, "minute"),
        Fall("link_down", "link_up", _up_if_cabled, 1, "is down", -inf),
    ]


def _up_if_cabled(minutes: Readings, _: Reals) -> Reals:
    """An unused port may be down."""
    return np.where(minutes.role("is_cabled"), 1.0, np.nan)


def find(around: Surroundings) -> Iterator[Condition]:
    """Down or flapping, on a link that carries traffic when the job is well."""
    # A flap between two samples leaves only its count, and stalls a job for some seconds while flows time out.
    flaps = np.minimum(around.port_values("link_flaps") * FLAP_SECONDS, 1)
    up = around.port_values("link_up")
    down = np.where(flaps > 0, flaps, np.fmax(1 - up, flaps)) * ~(around.usual(up) == 0)
    carried = np.fmax(around.usual(around.load), around.usual(around.at_peer(around.load)))[:, 0]
    for row in around.strongest(down, 0.02):
        if carried[row] < IDLE_LOAD:
            continue
        count = float(np.nansum(around.port_values("link_flaps")[row] * around.seconds))
        seconds = float(np.nansum((1 - up[row]) * around.seconds))
        what = f"flapped about {count:.0f} times" if count > 2.5 else f"was down for {duration_text(round(seconds))}"
        what = "flapped" if count <= 2.5 and not seconds else what
        what += f"; it had carried {gbps(carried[row] * around.line_bytes[row, 0])}" if carried[row] > 0 else ""
        condition = around.on_link("link_down", row, down[row], 0.98, what, "time down")
        # Its flows move to other links, and every switch that hashes them anew shuffles its own.
        if not around.on_host[row] and not around.fabric.faces_host(around.ports[row]):
            condition.victims = around.victims(around.ports[row], down[row], around.load_gain, 0.01)
        yield condition
