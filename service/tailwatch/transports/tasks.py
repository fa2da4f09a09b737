"""The background tasks that the settings call for."""

from tailwatch.config import Settings
from tailwatch.supervision import Task


def transport_tasks(settings: Settings) -> dict[str, Task]:
    return {}
