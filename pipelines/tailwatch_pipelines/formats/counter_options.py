"""Site settings for reading counters."""

from tailwatch_pipelines.options import Options


class CounterOptions(Options):
    pass
