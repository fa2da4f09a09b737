"""Collective traces, benchmarks, step logs and GPU queries. Formats are tried in this order."""

from tailwatch_pipelines.formats.base import Format

FORMATS: tuple[Format, ...] = ()
# Logs whose first telling line may come after the first 64 KiB.
LOG_FORMATS: tuple[Format, ...] = ()
