"""Where alerts go."""

from tailwatch_pipelines.options import Options


class AlertOptions(Options):
    alertmanagers: list[str] = []
    """The URL of every Alertmanager replica, never of a load balancer."""
