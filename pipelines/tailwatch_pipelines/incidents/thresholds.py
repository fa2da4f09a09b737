"""Every threshold of detection and attribution, with its reason."""

from dataclasses import dataclass

from pydantic import Field

from tailwatch_pipelines.conditions.thresholds import EventThresholds
from tailwatch_pipelines.options import Options
from tailwatch_pipelines.signals.pauses import PLANNED_PAUSES
from tailwatch_pipelines.wording import CURRENCY


class IncidentThresholds(Options):
    gpu_hour_price: float | None = Field(None, ge=0)
    """What a GPU-hour costs you. With it, lost time is also given as money."""
    currency: str = Field(CURRENCY, min_length=1, max_length=16)
    """That price's currency, as it is to be written after an amount."""

    least_rise: float = Field(0.05, gt=0)
    """A job's steps must be this much slower, or its collectives twice as much, for an incident with a cause. Jobs
    that share a healthy fabric move each other by a few percent."""

    least_unexplained_rise: float = Field(0.09, gt=0)
    """The same for a slowdown with no cause. Nothing corroborates it, so it has to be clearer."""

    least_unexplained_seconds: float = Field(45, ge=0)
    """How long a slowdown with no cause must last, and half as long again if it is under twice
    `least_unexplained_rise`. An unannounced checkpoint or evaluation is usually shorter."""

    least_crowding_rise: float = Field(0.35, gt=0)
    """The least rise of a job that is slowed only because a neighbour started or changed its mix. Up to here in its
    collectives, or a third of it in its steps, that is ordinary sharing; beyond it, it is congestion."""

    sustained_seconds: float = Field(15, ge=0)
    """How long a rise must last before it counts. A shorter one is a spike."""

    recovery_seconds: float = Field(25, ge=0)
    """How long a job must run at its baseline before its slowdown is over."""

    rise_sigmas: float = Field(4.0, gt=0)
    """Standard errors by which a rise must stand out from the job's own noise."""

    tail_weight: float = Field(0.15, ge=0, le=1)
    """For requests, the weight of the 99th percentile. With 0.15, a tail that doubles counts like a mean that is
    11% slower, and a healthy tail's chance movement of a quarter stays under `least_rise`."""

    least_latency_rise: float = Field(0.25, gt=0)
    """For an inference server's histograms: how much longer the mean or the tail must be for an incident with no cause.
    With a cause, 60% of it is enough. Latency follows the batch size, so it wanders more than a step's time does."""

    pause_names: tuple[str, ...] = PLANNED_PAUSES
    """Timings under these names are planned pauses. While one lasts, its job is neither slow nor hung."""

    hang_seconds: float = Field(60, gt=0)
    """The least time without progress that can be a hang. A job with longer steps or a sparser log gets more."""

    same_incident_seconds: float = Field(300, ge=0)
    """Slowdowns with one culprit that are at most this far apart are one incident, with several intervals."""

    change_lead_seconds: float = Field(300, ge=0)
    """A recorded change is a suspect for a slowdown that begins at most this long after it."""

    handicap_share: float = Field(0.15, gt=0, lt=1)
    """A rank is slow from the start when every other host waits for it for this share of the time."""

    slow_group_ratio: float = Field(1.4, gt=1)
    """A communicator is slow from the start when its transfers take this many times those of its equals."""

    xmit_wait_tick_seconds: float = Field(4e-9, gt=0)
    """The length of one tick of InfiniBand's transmit-wait counter. It depends on the hardware."""

    events: EventThresholds = EventThresholds()
    """When a condition on a port or GPU is listed as an event."""


@dataclass(frozen=True)
class Method:
    """The method's own numbers, which no site should need to change. None is a level of a signal."""

    # The baseline is the median of half an hour of healthy time, or of its last six minutes if that is lower.
    block_seconds: float = 30
    baseline_blocks: int = 60
    recent_blocks: int = 12
    # Real runs drift by 2 to 5%. Healthy time that is further from the baseline is another slowdown's edge.
    most_drift: float = 0.06
    # Even a perfectly steady job is taken to vary by this much.
    least_noise: float = 0.003
    # A checkpoint and an evaluation can come together. Three spikes within ten minutes are a pattern.
    recurring_spikes: int = 3
    recurring_seconds: float = 300
    # The healthy time on each side of a slowdown that it is compared with.
    surroundings_seconds: float = 600
    # A job that speeds up within this time of its start may have been born inside a fault.
    slow_start_seconds: float = 2700
    # A job's first steps are uneven and its traffic is new, for about this long.
    warm_up_seconds: float = 120
    # Time in collectives must rise this many times as much as steps must, and cost this share of the job's time.
    collective_scale: float = 2
    least_loss: float = 0.015
    # A condition must add this share to what the others explain in its time, by this many standard errors.
    least_share: float = 0.25
    least_sigmas: float = 3.5
    # A rank must hold its job up in this many cells, and a loss with no cause must show in as many.
    straggler_cells: int = 5
    unexplained_cells: int = 4
    # Its correlation with the loss, over the best that the noise allows: from no agreement to full agreement.
    no_agreement: float = 0.4
    full_agreement: float = 0.85
    full_agreement_so_far: float = 0.95
    # Where it begins or ends, the loss must move by this share of what the fit expects.
    least_step: float = 0.45
    # From this prior on a condition is a broken part, which stands even where other faults hide its steps.
    broken_part: float = 0.95
    # The most that a change can agree when another fault lasts all through it.
    amid_another: float = 0.8
    # The confidence's factor while 0, 1, 2 or more samples show a condition, and one that may be
    # another's echo or a passing delay.
    first_samples: tuple[float, ...] = (0, 0.7, 0.92, 1)
    soft_samples: tuple[float, ...] = (0, 0.5, 0.8, 1)
    # GPUs that lose less than this share of the lost time in activity are doing more work, and not waiting.
    least_waiting: float = 0.25
    # From this confidence on a fault is plain. Below the next it is dropped, and below the last only mentioned.
    plain: float = 0.75
    least_kept: float = 0.5
    least_confidence: float = 0.65
    # One diagnosis reads about this many samples, and covers from three minutes to two hours.
    samples_at_once: int = 2_000_000
    part_seconds: tuple[float, float] = (180, 7200)


METHOD = Method()
