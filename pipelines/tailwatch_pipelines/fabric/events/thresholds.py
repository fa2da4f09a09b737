"""When a condition on a port or GPU is listed as an event."""

from tailwatch_pipelines.options import Options


class EventThresholds(Options):
    pass
