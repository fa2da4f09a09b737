"""When work is handed to Ray, and where Ray is."""

from typing import Literal

from pydantic import NonNegativeInt, PositiveFloat

from tailwatch_pipelines.options import Options

ExecutorName = Literal["local", "ray"]


class RayOptions(Options):
    address: str | None = None
    """The cluster's head as `host:port`; this machine must be one of its nodes. Without it, Ray starts on loopback."""
    min_rows: NonNegativeInt = 200_000
    """A smaller frame is worked on in place, since sending it would take longer than that."""
    timeout_seconds: PositiveFloat = 120
    """Work that the cluster has not returned by then is done in place. A task of the usual size takes about 1 s."""
