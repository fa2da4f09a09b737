"""Cabling and job placement. Formats are tried in this order."""

from tailwatch_pipelines.formats.base import Format
from tailwatch_pipelines.formats.cabling import ibnetdiscover

FORMATS: tuple[Format, ...] = (ibnetdiscover.TOPOLOGY, ibnetdiscover.PORTS)
