"""Every threshold of the reports, with its reason."""

from pydantic import Field

from tailwatch_pipelines.options import Options


class ReportThresholds(Options):
    max_oversubscription: float | None = Field(default=None, gt=0)
    """The design's ratio of host bandwidth to uplink bandwidth at a leaf. Unset, because 1:1 and 4:1 are both sound
    designs; a leaf is then judged only against its siblings."""
    max_oversubscription_after_failure: float | None = Field(default=None, gt=0)
    """The same, after the leaf's worst single link or spine failure. Unset for the same reason."""
    oversubscription_excess: float = Field(default=1.25, ge=1)
    """How far hosts alone may take a leaf above its siblings' ratio. Racks are rarely filled alike."""
    oversubscription_after_loss: float = Field(default=1.1, ge=1)
    """The same for a leaf that has lost uplink bandwidth. Less than this is told by the finding on its uplinks."""
    speed_shortfall: float = Field(default=0.9, gt=0, le=1)
    """A link is slow below this share of what it should run at. Encodings differ by less, real speeds by more."""
    mtu_header_bytes: int = Field(default=22, ge=0)
    """MTUs this close are equal: some vendors count the Ethernet header, VLAN tag and checksum, and some do not."""
    drift_majority: float = Field(default=0.6, ge=0.5, lt=1)
    """More than this share of a kind must agree before the rest have drifted. An even split is a rollout."""
    down_seconds: float = Field(default=300, ge=0)
    """A link that was up is missing once it has been down this long. A shorter outage is an event, not wiring."""
    most_listed_devices: int = Field(default=8, ge=1)
    """More devices than this with the same fault make one finding or gap, so that a rollout is not 500 alerts."""

    network_matters_share: float = Field(default=0.10, gt=0, lt=1)
    """Exposed communication as a share of wall-clock time from which the network matters. Below it, even a perfect
    network gains about a tenth."""
    bound_share: float = Field(default=0.25, gt=0, lt=1)
    """The larger of idle time and exposed communication is a job's bound from this share on. Well-tuned jobs stay
    below it."""
    high_dram_active: float = Field(default=0.5, gt=0, le=1)
    """DRAM activity while computing from which memory may be the bound. Hardware peaks near 0.8."""
    high_sm_active: float = Field(default=0.5, gt=0, le=1)
    """SM activity from which a job of which nothing else is known is compute-bound. NCCL alone shows about 0.15."""
    faster_network: float = Field(default=2.0, gt=1)
    """How many times faster the "faster network" is. Each generation doubles the link speed."""
    recent_seconds: float = Field(default=900, gt=0)
    """How much of the latest data the service's bottleneck and acceptance reports cover, unless asked for a period.
    It holds enough steps for a p99, and answers in seconds."""

    saturated_utilisation: float = Field(default=0.85, gt=0, le=1)
    """A link is saturated when its busiest samples reach this share of its speed. Headers take some of the rest."""
    imbalance_ratio: float = Field(default=1.5, gt=1)
    """A leaf's uplinks are out of balance when the busiest carries this many times their mean. Hashing many flows
    stays well below it."""
    queueing_growth: float = Field(default=2.0, gt=1)
    """Queues, ECN marks or pauses explain a slowdown when they grow this many times. Busy RoCE always has some."""

    coverage_seconds: float = Field(default=300, gt=0)
    """How much of the latest data coverage looks at: ten refreshes of the slowest common exporter."""
    coarse_seconds: float = Field(default=15, gt=0)
    """Sampling slower than this is a gap. Ten seconds is common and enough; at 30, a short storm fits in between."""
    lost_records_share: float = Field(default=0.02, ge=0, lt=1)
    """Missing collective records are a gap above this share. From about there, the loss can hide the p99."""
    clock_offset_seconds: float = Field(default=0.5, gt=0)
    """A clock is off from here on. NTP keeps to milliseconds, and the finest counters come once a second."""
    silent_intervals: float = Field(default=5, gt=1)
    """A source is silent after this many of its own sampling intervals, so that one lost scrape is no gap."""
    silent_seconds: float = Field(default=120, gt=0)
    """And never sooner than this, since senders batch."""
