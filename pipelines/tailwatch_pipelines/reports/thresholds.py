"""Every threshold of the reports, with its reason."""

from tailwatch_pipelines.options import Options


class ReportThresholds(Options):
    pass
