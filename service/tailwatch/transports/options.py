"""Where input is fetched from."""

from tailwatch_pipelines.options import Options


class KafkaOptions(Options):
    servers: str | None = None
    """Bootstrap servers, separated by commas. Without them no broker is used."""
    topics: list[str] = ["telemetry"]
    """The topics to read. The default is gnmic's."""


class ScrapeOptions(Options):
    pass
