"""What to tell someone whose input is of no known format."""

import re

from tailwatch_pipelines.errors import InputError
from tailwatch_pipelines.formats.base import NoTelemetryError
from tailwatch_pipelines.formats.native.columns import lacking_columns
from tailwatch_pipelines.formats.native.header import find_header
from tailwatch_pipelines.formats.native.json_rows import first_keys
from tailwatch_pipelines.formats.text import is_json

_SIGNATURES = (
    (b"PK\x03\x04", "is a zip archive or a spreadsheet; unpack it, or save the sheet as CSV"),
    (b"BZh", "is compressed with bzip2; use gzip or zstd, or unpack it"),
    (b"%PDF", "is a PDF document"),
)


def why_unknown(head: bytes, source: str) -> InputError:
    """A table that is nearly a record is a mistake to fix. Anything else is simply not telemetry."""
    for signature, reason in _SIGNATURES:
        if head.startswith(signature):
            return NoTelemetryError(f"{source}: {reason}")
    if head[257:262] == b"ustar":
        return NoTelemetryError(f"{source}: is a tar archive; unpack it and give its folder")
    if b"\0" in head:
        return NoTelemetryError(f"{source}: is binary, and neither Parquet nor Arrow")
    if is_json(head):
        if lacking := lacking_columns(first_keys(head)):
            return NoTelemetryError(f"{source}: {lacking}")
    elif re.match(rb"\d{4}/\d\d/\d\d [\d:.]+, ", head):
        return InputError(f"{source}: looks like nvidia-smi's CSV without its header; leave out `noheader`")
    elif header := find_header(head, lambda names: lacking_columns(names) is not None):
        return InputError(f"{source}, line {header.line}: {lacking_columns(header.names)}")
    what = "JSON" if is_json(head) else "text"
    return NoTelemetryError(f"{source}: is {what} in no known format; `tailwatch inspect --formats` lists the formats")
