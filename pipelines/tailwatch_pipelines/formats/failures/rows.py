"""From the phrases found in a log to rows of `messages`, with the times that the log allows."""

import re
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from datetime import datetime, timedelta
from typing import Any

from tailwatch_pipelines.errors import InputError
from tailwatch_pipelines.formats.base import Context, Decoded, combine
from tailwatch_pipelines.formats.cells import LINE, parse_dicts
from tailwatch_pipelines.formats.failure_patterns import MONTHS, STAMPS, Found, last_stamp, next_stamp, stamp_in
from tailwatch_pipelines.formats.times import parse_time
from tailwatch_pipelines.history import INSTANT
from tailwatch_pipelines.records import ARRIVAL, MESSAGES, NO_YEAR

Row = dict[str, Any]
# A date without a year may be this far ahead of the clock, in another zone.
AHEAD = timedelta(days=1)
LONGEST_TEXT = 300


class Clock:
    """Reads a log's times. A year that a line lacks is that of the log's other lines, or else the latest possible."""

    def __init__(self, data: bytes, context: Context) -> None:
        self._data, self._context = data, context
        self._known: dict[str, datetime | None] = {}
        self.unknown: Row = {"time": context.now, "time_basis": ARRIVAL}
        dated = (STAMPS[0].search(part.decode(errors="replace")) for part in (data[-(2**16) :], data[: 2**16]))
        self._anchor = next((self._parsed(stamp, int(stamp["year"])) for stamp in dated if stamp), None)

    def read(self, stamp: re.Match[str] | None) -> Row:
        """`time` and `time_basis`, or nothing."""
        if stamp is None:
            return {}
        if stamp["year"]:
            time = self._parsed(stamp, int(stamp["year"]))
            return {"time": time} if time else {}
        near = self._anchor or self._context.now
        times = list(filter(None, (self._parsed(stamp, near.year + step) for step in (-1, 0, 1))))
        if self._anchor and times:
            return {"time": min(times, key=lambda time: abs(time - near))}
        past = [time for time in times if time <= near + AHEAD]
        return {"time": past[-1], "time_basis": NO_YEAR} if past else {}

    def of_each(self, found: Sequence[Found]) -> Iterator[Row]:
        """A line without a time takes a neighbour's, moved by microseconds so that the lines stay in order.

        A failure is soon followed by the next failure's line, and a start by the first step. After any other line
        the job may have waited for hours, so the time before it is safer.
        """
        data, offsets = self._data, {one.offset for one in found}
        last, last_line, done = Row(), 0, 0
        following: tuple[int, re.Match[str]] | None = next_stamp(data, 0, len(data))
        for index, one in enumerate(found):
            if own := self.read(stamp_in(one.match.string[: one.match.end()])):
                last, last_line, done = own, index, one.offset
                yield own
                continue
            if before := self.read(last_stamp(data, done, one.offset)):
                last, last_line = before, index - 1
            done = one.offset
            if following and following[0] <= one.offset:
                following = next_stamp(data, data.find(b"\n", one.offset) + 1 or len(data), len(data))
            is_soon = following and (following[0] in offsets or one.kind in ("init", "address") or not last)
            if following and is_soon and (after := self.read(following[1])):
                lines_between = bisect_left(found, following[0], key=lambda other: other.offset) - index
                yield after | {"time": after["time"] - lines_between * INSTANT, "time_guessed": True}
            else:
                near = last or self.unknown
                yield near | {"time": near["time"] + (index - last_line) * INSTANT, "time_guessed": True}

    def _parsed(self, stamp: re.Match[str], year: int) -> datetime | None:
        month = MONTHS.index(stamp["month"]) + 1 if stamp["month"] in MONTHS else int(stamp["month"])
        clock = stamp["clock"].replace(",", ".") + (stamp.groupdict().get("zone") or "")
        text = f"{year}-{month:02}-{int(stamp['day']):02}T{clock}"
        if text not in self._known:
            self._known[text] = None
            with suppress(InputError):
                self._known[text] = parse_time(text, self._context.read)
        return self._known[text]


def row_of(found: Found) -> Row:
    cells: Row = {name: text for name, text in found.match.groupdict().items() if text is not None}
    if "pci" in cells:
        cells["pci"] = _bus(cells["pci"])
    return cells | {"kind": found.kind, "text": found.match[0][-LONGEST_TEXT:], LINE: found.line}


def _bus(text: str) -> str:
    """As 0000:9b:00. NCCL writes that as 9b000."""
    digits = (text.replace(":", "") if ":" in text else text[:-1]).lower().zfill(8)[-8:]
    return f"{digits[:4]}:{digits[4:6]}:{digits[6:]}"


def messages(rows: Iterable[Row], context: Context) -> Decoded:
    rows = list(rows)
    notes = Decoded(stamped=any(row.get("time_basis") == ARRIVAL for row in rows))
    notes.understood = {f"lines of kind {row['kind']}": "messages" for row in rows}
    return combine([notes, parse_dicts(MESSAGES, rows, context)])
