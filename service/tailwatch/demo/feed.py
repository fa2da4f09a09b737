"""Sends the simulated cluster's telemetry as collectors would: as bytes, the recent past first and then live."""

import asyncio
import os
from collections.abc import AsyncIterator, Iterator
from datetime import UTC, datetime, timedelta
from pathlib import Path

from tailwatch.clock import Clock, utc_now
from tailwatch.demo import story
from tailwatch.demo.simulator import Simulator
from tailwatch.demo.simulator.engine import LONGEST_BLOCK_SECONDS
from tailwatch_pipelines.records import RecordName, Records

# In the demo's folder. Its time of last change says how far the feed got.
MARKER = "simulated"
LIVE_EVERY_SECONDS = 2.0
MAX_ROWS = 200_000
# What explains a slowdown goes before the slowdown.
ORDER: tuple[RecordName, ...] = (
    "links",
    "placements",
    "settings",
    "changes",
    "ports",
    "gpus",
    "timings",
    "collectives",
)


class Feed:
    def __init__(self, start: datetime, seed: int = 0, rows_a_message: int = MAX_ROWS) -> None:
        self._simulator = Simulator(story.scenario(start, seed))
        self._rows_a_message = rows_a_message
        self._faults = story.live_faults()
        self._scheduled_until = 0.0

    def seconds_behind(self, now: datetime) -> float:
        return (now - self._simulator.time_at(self._simulator.elapsed)).total_seconds()

    def messages(self, seconds: float) -> list[bytes]:
        """What the cluster reports in the next `seconds`, as CSV."""
        while self._scheduled_until < self._simulator.elapsed + seconds + LONGEST_BLOCK_SECONDS:
            fault = next(self._faults)
            self._simulator.schedule(fault)
            self._scheduled_until = fault.start
        return list(self._encoded(self._simulator.advance(seconds)))

    def _encoded(self, records: Records) -> Iterator[bytes]:
        for rows in (records[name] for name in ORDER if name in records):
            reported = rows.select(column.name for column in rows if column.null_count() < rows.height)
            in_order = reported.sort("time") if "time" in reported.columns else reported
            for piece in in_order.iter_slices(self._rows_a_message):
                yield piece.write_csv().encode()


async def batches(folder: Path, clock: Clock = utc_now, rows_a_message: int = MAX_ROWS) -> AsyncIterator[list[bytes]]:
    """The history, and then what is new every few seconds, for ever."""
    marker = folder / MARKER
    feed = await asyncio.to_thread(Feed, *beginning(marker, clock()), rows_a_message)
    while True:
        seconds = min(max(feed.seconds_behind(clock()), 0.0), 2 * story.HISTORY_SECONDS)
        messages = await asyncio.to_thread(feed.messages, seconds)
        await asyncio.to_thread(marker.touch)
        yield messages
        await asyncio.sleep(LIVE_EVERY_SECONDS)


def claim(folder: Path) -> None:
    """Mark a folder as the demo's, with nothing fed yet."""
    if not (marker := folder / MARKER).exists():
        marker.touch()
        os.utime(marker, (0, 0))


def beginning(marker: Path, now: datetime) -> tuple[datetime, int]:
    """A start and a seed. After a restart the cluster reboots where the feed stopped, so no time gets two stories."""
    stopped = int(marker.stat().st_mtime)
    start = (now - timedelta(seconds=story.HISTORY_SECONDS)).replace(microsecond=0)
    return max(start, datetime.fromtimestamp(stopped + 1, UTC)), stopped
