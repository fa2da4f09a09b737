"""The dashboards, one a module."""

from tailwatch_dashboards.boards import collectives, fabric, health, idle, overview, prometheus, rollouts
from tailwatch_dashboards.queries import Json


def dashboards(plugins: bool = True) -> list[Json]:
    """Without plugins, only the one for Grafana's built-in Prometheus data source."""
    boards = (overview, collectives, fabric, idle, rollouts, health, prometheus) if plugins else (prometheus,)
    return [board.build() for board in boards]
