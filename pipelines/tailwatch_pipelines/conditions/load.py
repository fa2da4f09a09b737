"""A port's load over its past and its siblings', which congestion and uneven ECMP both show."""

import numpy as np

from tailwatch_pipelines.conditions.surroundings import Cause, Condition, Surroundings
from tailwatch_pipelines.signals.ports import PACKET_BYTES
from tailwatch_pipelines.signals.samples import Reals
from tailwatch_pipelines.signals.tracks import median_of
from tailwatch_pipelines.wording import gbps

# As a share of its speed. Less is how jobs move each other on a healthy fabric.
LEAST_ADDED_LOAD = 0.04
# On average a bursty port is full long before it is always busy.
FULL_LOAD = 0.6


def added_load(around: Surroundings) -> Reals:
    """What all of a switch's uplinks gain alike, as when a job starts, is not counted."""
    gain = around.load_gain.copy()
    for switch in {device for device, _ in around.ports}:
        uplinks = [row for end in around.fabric.uplinks(switch) if (row := around.row_of.get(end[:2])) is not None]
        if len(uplinks) > 2:
            gain[uplinks] -= np.fmax(-median_of(-gain[uplinks], 0), 0)
    return np.maximum(gain, 0)


def taken_from_siblings(around: Surroundings, row: int, gain: Reals) -> float:
    """The bytes a second that the switch's other uplinks send less, if this one took them over. What they receive
    shows how much of their fall is only the jobs' slowdown."""
    fabric, port = around.fabric, around.ports[row]
    cabled = fabric.peer(port) is not None
    if not (fabric.is_uplink(port) if cabled else fabric.uplinks(port[0]) or port[0] not in fabric.ends):
        return 0
    group = [one for one in around.rows_on(port[0]) if one == row or fabric.is_uplink(around.ports[one])]
    group = group if len(group) > 1 or cabled else around.rows_on(port[0])
    sent = around.contrasts(around.load[group] * around.line_bytes[group], gain).T
    received = around.contrasts(around.port_values("rx_bytes")[group], gain).sum(axis=1)
    pace = min(received[1] / received[0], 1) if received[0] else 1
    losses, own = sent[:, 0] * pace - sent[:, 1], group.index(row)
    gained = -losses[own]
    losses = np.delete(losses, own)
    lost = float(losses.sum() if fabric.uplinks(port[0]) else losses[losses > gained / 10].sum())
    return lost if lost > gained / 2 > 0 else 0


def hot_port(around: Surroundings, cause: Cause, row: int, gain: Reals, remark: str) -> Condition:
    """The prior ranks the ports along one flood: the one that is fullest and queues most is its bottleneck."""
    port, speed = around.ports[row], around.line_bytes[row, 0]
    usual, load = around.contrast(around.load[row], gain)
    what = f"carried {gbps(load * speed)}, against {gbps(usual * speed)} before{remark}"
    marks, queue = (around.contrast(around.port_values(name)[row], gain) for name in ("ecn_marked", "queue"))
    marked = (marks[1] - marks[0]) / max(load * speed / PACKET_BYTES, 1)
    what += f"; it marked {marks[1]:,.0f} packets a second, against {marks[0]:,.0f}" if marked > 0 else ""
    what += f"; its queue held {queue[1] / 1e3:,.0f} kB, against {queue[0] / 1e3:,.0f}" if queue[1] > queue[0] else ""
    feeders = [peer for one in around.rows_on(port[0]) if one != row and (peer := around.peer_row[one]) >= 0]
    held_back = np.diff(around.contrasts(around.paused[feeders], gain), axis=0).max(initial=0)
    # Jobs move each other's load by a few percent, so a small gain counts only with a queue to show for it.
    queues = marks[1] > around.limits.over_past * marks[0] or queue[1] > around.limits.over_past * queue[0]
    strained = queues or marks[1] > 1.5 * marks[0] or held_back > 0.002 or load > FULL_LOAD
    prior = np.interp(load - usual, [LEAST_ADDED_LOAD, 5 * LEAST_ADDED_LOAD], [0.7 if queues else 0.45, 0.92])
    prior *= 1 if strained else 0.6
    condition = around.on_link(cause, row, gain, prior, what, "added load")
    # A flood takes its share of the link, and not many times that.
    condition.most_loss = 2.5
    condition.heat = (load - usual) * np.sqrt(max(marked, 1e-4)) * (2 if cause == "ecmp_imbalance" else 1)
    symptoms = np.fmax(around.load_gain / max(load - usual, LEAST_ADDED_LOAD), 40 * around.paused_gain)
    condition.victims, condition.may_be_echo = around.victims(port, gain, symptoms, 0.08), True
    return condition
