"""The contract's records as tables. Formats are tried in this order."""

from tailwatch_pipelines.formats.base import Format
from tailwatch_pipelines.formats.native import columnar, delimited, json_rows

FORMATS: tuple[Format, ...] = (columnar.PARQUET, columnar.ARROW, json_rows.FORMAT, delimited.FORMAT)
