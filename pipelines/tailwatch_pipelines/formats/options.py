"""What a file may leave unsaid."""

from tailwatch_pipelines.options import Options


class ReadOptions(Options):
    timezone: str = "UTC"
    """The zone of times that name none, such as `Europe/Berlin`."""
