"""One host or port under several spellings is one thing."""

from tailwatch_pipelines.options import Options


class IdentityOptions(Options):
    devices: dict[str, str] = {}
    """Other names of a device, each mapped to the name to use: `"10.0.0.7" = "leaf7"`."""
