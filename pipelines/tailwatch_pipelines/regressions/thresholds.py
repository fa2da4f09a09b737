"""Every threshold of a verdict, with its reason."""

from tailwatch_pipelines.options import Options


class RegressionThresholds(Options):
    pass
