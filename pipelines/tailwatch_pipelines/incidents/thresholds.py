"""Every threshold of detection and attribution, with its reason."""

from pydantic import Field

from tailwatch_pipelines.conditions.thresholds import EventThresholds
from tailwatch_pipelines.options import Options
from tailwatch_pipelines.signals.pauses import PLANNED_PAUSES


class IncidentThresholds(Options):
    gpu_hour_price: float | None = Field(None, ge=0)
    """What a GPU-hour costs you. With it, lost time is also given as money."""

    least_rise: float = Field(0.05, gt=0)
    """A job must be this much slower, beyond chance, for an incident with a cause. Jobs that share a healthy fabric
    move each other by a few percent."""

    least_unexplained_rise: float = Field(0.09, gt=0)
    """The same for a slowdown with no cause. Nothing corroborates it, so it has to be clearer."""

    least_unexplained_seconds: float = Field(45, ge=0)
    """How long a slowdown with no cause must last. An unannounced checkpoint or evaluation is usually shorter."""

    least_faint_seconds: float = Field(70, ge=0)
    """The same for one of under twice `least_unexplained_rise`. A healthy job's tail wanders that far for most of a
    minute about once a month."""

    least_crowding_rise: float = Field(0.35, gt=0)
    """The least rise of a job that is slowed only because a neighbour started or changed its mix. Up to here that is
    ordinary sharing; beyond it, it is congestion."""

    sustained_seconds: float = Field(15, ge=0)
    """How long a rise must last before it counts. A shorter one is a spike."""

    recovery_seconds: float = Field(25, ge=0)
    """How long a job must run at its baseline before its slowdown is over."""

    rise_sigmas: float = Field(4.0, gt=0)
    """Standard errors by which a rise must stand out from the job's own noise."""

    tail_weight: float = Field(0.15, ge=0, le=1)
    """The weight of the 99th percentile beside the mean. With 0.15, a tail that doubles counts like a mean that is
    15% slower, and a healthy tail's chance movement of a quarter stays under `least_rise`."""

    pause_names: tuple[str, ...] = PLANNED_PAUSES
    """Timings under these names are planned pauses. While one lasts, its job is neither slow nor hung."""

    hang_seconds: float = Field(60, gt=0)
    """The least time without progress that can be a hang. A job with longer steps gets three of its longest gaps."""

    same_incident_seconds: float = Field(60, ge=0)
    """Slowdowns with one culprit that are at most this far apart are one incident, so a flapping fault pages once."""

    evidence_seconds: float = Field(90, ge=30)
    """How much time on each side of an onset is compared. It is stretched for slow steps."""

    change_lead_seconds: float = Field(300, ge=0)
    """A recorded change is a suspect for a slowdown that begins at most this long after it."""

    straggler_share: float = Field(0.5, gt=0, le=1)
    """A rank is named beside the worst straggler when its own work grew by at least this share as much."""

    handicap_share: float = Field(0.15, gt=0, lt=1)
    """A rank is slow from the start when every other host waits for it for this share of the time."""

    slow_group_ratio: float = Field(1.4, gt=1)
    """A communicator is slow from the start when its transfers take this many times those of its equals."""

    paused_share: float = Field(0.02, gt=0, le=1)
    """The share of the time for which a port must pause its peer to be a storm's origin. Healthy lossless ports
    stay under a tenth of this."""

    surge_ratio: float = Field(4.0, gt=1)
    """How many times its own past a port's pauses, marks or errors must reach. Busy RoCE ports double by chance."""

    added_load_share: float = Field(0.08, gt=0, le=1)
    """The share of its speed that a port must gain in traffic to be the seat of congestion. A slowed job sends
    less, so new traffic on a hot port is a cause and not a symptom."""

    xmit_wait_tick_seconds: float = Field(4e-9, gt=0)
    """The length of one tick of InfiniBand's transmit-wait counter. It depends on the hardware."""

    events: EventThresholds = EventThresholds()
    """When a condition on a port or GPU is listed as an event."""
