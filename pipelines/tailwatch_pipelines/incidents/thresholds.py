"""Every threshold of detection and attribution, with its reason."""

from tailwatch_pipelines.options import Options


class IncidentThresholds(Options):
    gpu_hour_price: float | None = None
    """What a GPU-hour costs you. With it, lost time is also given as money."""
