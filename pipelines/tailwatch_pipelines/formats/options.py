"""What a file may leave unsaid."""

import codecs
from typing import Literal
from zoneinfo import ZoneInfo

from pydantic import field_validator

from tailwatch_pipelines.options import Options

DateOrder = Literal["auto", "day-first", "month-first"]
DecimalMark = Literal["auto", "point", "comma"]


def how_to_set(option: str, values: str) -> str:
    """The end of a message about an ambiguity."""
    return f"set read.{option} (or TAILWATCH_READ__{option.upper()}) to {values}"


class ReadOptions(Options):
    timezone: str = "UTC"
    """The zone of times that name none, such as `Europe/Berlin`. UTC reads the same on every machine."""

    date_order: DateOrder = "auto"
    """How to read `01/02/2026`. With `auto` another date in the file must settle it, or the file is refused."""

    decimal: DecimalMark = "auto"
    """How to read `1,234`. With `auto` another number in the file must settle it, or the file is refused."""

    encoding: str = "cp1252"
    """The encoding of text that is not UTF-8, UTF-16 or UTF-32. The default is what Western Windows programs save."""

    op: str | None = None
    """The operation of nccl-tests logs that name none, either inside or in their path. Logs before mid-2025 do not."""

    sacct_format: str | None = None
    """The `--format` of sacct output that has no header, such as `JobID,Start,End,NodeList`. Unset, it is inferred."""

    @field_validator("timezone")
    @classmethod
    def _known_zone(cls, name: str) -> str:
        try:
            ZoneInfo(name)
        except (KeyError, ValueError, OSError):
            raise ValueError("not a time zone; use a name such as Europe/Berlin") from None
        return name

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, name: str) -> str:
        try:
            "".encode(name)
        except LookupError:
            raise ValueError("not a text encoding; use a name such as cp1251 or shift_jis") from None
        return codecs.lookup(name).name
