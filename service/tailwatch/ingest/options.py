"""Limits on input and queries, and how input is stamped."""

from pydantic import PositiveFloat, PositiveInt

from tailwatch_pipelines.formats.base import Limits
from tailwatch_pipelines.options import Options

MIB = 2**20


class LimitOptions(Options):
    body_mb: PositiveInt = 256
    """One request, message or file piece, as sent and after decompression. A large profiler trace is 200 MB."""
    line_mb: PositiveInt = 16
    """One line of a line-based format. A whole switch in one gnmic message is under 1 MB."""
    nesting: PositiveInt = 64
    """Depth of JSON. Real telemetry stays under 20."""
    queue_mb: PositiveInt = 256
    """Input that is received but not yet stored. Past it, HTTP answers 503 and Kafka consumers wait."""
    query_seconds: PositiveFloat = 30
    """The time one API request may spend on the store. Grafana gives up after 60 s."""
    query_rows: PositiveInt = 5_000_000
    """The rows one API request may load at once: about 1 GB of port samples."""

    @property
    def for_decoders(self) -> Limits:
        return Limits(max_bytes=self.body_mb * MIB, max_line_bytes=self.line_mb * MIB, max_nesting=self.nesting)


class IngestOptions(Options):
    last_change_devices: list[str] = []
    """Names or globs of switches that stamp a counter with its last change, as Arista does unless set to send-time.
    Their samples are stamped on arrival instead, so that a rise after a quiet hour is not spread over that hour."""
