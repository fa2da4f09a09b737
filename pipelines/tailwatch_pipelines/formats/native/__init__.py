"""The contract's records as tables. Formats are tried in this order."""

from tailwatch_pipelines.formats.base import Format

FORMATS: tuple[Format, ...] = ()
