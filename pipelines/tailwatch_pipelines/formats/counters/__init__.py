"""Switch, NIC and GPU counters. Formats are tried in this order."""

from tailwatch_pipelines.formats.base import Format
from tailwatch_pipelines.formats.counters.gnmic import GNMIC_EVENT, GNMIC_JSON
from tailwatch_pipelines.formats.counters.line_protocol import LINE_PROTOCOL

FORMATS: tuple[Format, ...] = (
    GNMIC_EVENT,
    GNMIC_JSON,
    LINE_PROTOCOL,
)
