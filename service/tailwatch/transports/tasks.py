"""The background tasks that the settings call for."""

from tailwatch.config import Settings
from tailwatch.supervision import Task
from tailwatch.transports.kafka.connection import connection_settings
from tailwatch.transports.kafka.storing import consume
from tailwatch.transports.scraping import scrape_targets, trusted_authorities


def transport_tasks(settings: Settings) -> dict[str, Task]:
    """Raises InputError for a certificate that cannot be loaded, so that it stops the start and not the task."""
    tasks: dict[str, Task] = {}
    if settings.kafka.servers:
        connection_settings(settings.kafka)
        tasks["kafka"] = consume
    if settings.scrape.targets:
        trusted_authorities(settings.scrape)
        tasks["scrape"] = scrape_targets
    return tasks
