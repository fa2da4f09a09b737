"""Switch, NIC and GPU counters. Formats are tried in this order."""

from tailwatch_pipelines.formats.base import Format

FORMATS: tuple[Format, ...] = ()
