"""Where the steps and planned pauses of a training log lie in time, when only some of its lines say."""

import bisect
import itertools
from dataclasses import dataclass, field
from datetime import datetime, timedelta

from tailwatch_pipelines.formats.cells import LINE

# No log line stands for more steps than this.
_MAX_STEPS_A_LINE = 10_000
# Megatron's times are whole seconds.
_ROUNDING = timedelta(seconds=1)


@dataclass
class Step:
    line: int
    number: int
    duration: timedelta
    end: datetime | None
    host: str | None = None
    work: float | None = None
    # `tailwatch ship` repeats the last step before each piece, to time what follows it.
    sent_before: bool = False

    def row(self) -> dict[str, object]:
        return {
            "time": self.end and self.end - self.duration,
            "name": "step",
            "seq": self.number,
            "duration_us": self.duration / timedelta(microseconds=1),
            "host": self.host,
            "work": self.work,
            LINE: self.line,
        }


@dataclass
class Pause:
    line: int
    name: str
    # The step that it follows.
    number: int | None
    start: datetime | None = None
    end: datetime | None = None
    host: str | None = None
    finished: bool = False
    # Training goes on while the checkpoint is written.
    in_background: bool = False

    @property
    def duration(self) -> timedelta:
        """Zero where it cannot be told."""
        return max(self.end - self.start, timedelta()) if self.start and self.end else timedelta()

    def row(self) -> dict[str, object]:
        return {
            "time": self.start,
            "name": self.name,
            "seq": self.number,
            "duration_us": self.duration / timedelta(microseconds=1),
            "host": self.host,
            LINE: self.line,
        }


@dataclass
class Run:
    """A Megatron log between two restarts. Different ranks print steps and pauses, so they are matched by number."""

    steps: list[Step] = field(default_factory=list)
    pauses: dict[tuple[int, str], Pause] = field(default_factory=dict)

    def timed_pauses(self) -> list[Pause]:
        """The finished pauses. One that never finishes may be a hang, and is no planned pause."""
        numbers = [step.number for step in self.steps]
        # After a step, Megatron evaluates first and saves second.
        keys = sorted(self.pauses, key=lambda key: (key[0], key[1] != "eval"))
        for at, gap in itertools.groupby(keys, key=lambda key: bisect.bisect_right(numbers, key[0])):
            before, after = self.steps[at - 1] if at else None, self.steps[at] if at < len(numbers) else None
            pauses = [(key[0], self.pauses[key]) for key in gap]
            _fill_in_pause_ends(pauses, before, after)
            _fill_in_pause_starts(pauses, before)
        return [pause for pause in self.pauses.values() if pause.finished]


def fill_in_ends(steps: list[Step], now: datetime) -> bool:
    """Count on or back from the steps whose time is known. Says whether there was none, and the last ends now."""
    stamped = all(step.end is None for step in steps)
    if stamped:
        steps[-1].end = now
    pairs = [
        (earlier, later, later.duration * min(max(0, later.number - earlier.number), _MAX_STEPS_A_LINE))
        for earlier, later in itertools.pairwise(steps)
    ]
    for earlier, later, gap in pairs:
        later.end = later.end or (earlier.end and earlier.end + gap)
    for earlier, later, gap in reversed(pairs):
        earlier.end = earlier.end or (later.end and later.end - gap)
    return stamped


def _fill_in_pause_starts(pauses: list[tuple[int, Pause]], before: Step | None) -> None:
    """Count on from the step before. Pauses with no time between them both cover the whole stretch."""
    if not (before and before.end):
        return
    time, step = before.end, before.number
    for number, pause in pauses:
        pause.host = before.host
        pause.start = pause.start or time + before.duration * (number - step)
        is_shared = any(other is not pause and other.end == pause.end for _, other in pauses)
        time, step = pause.end if pause.end and not is_shared else pause.start, number


def _fill_in_pause_ends(pauses: list[tuple[int, Pause]], before: Step | None, after: Step | None) -> None:
    """Count back from the step after."""
    if not (after and after.end):
        return
    time, step, pace = after.end, after.number, after.duration
    if before and before.end and not any(pause.in_background for _, pause in pauses):
        unaccounted = after.end - before.end - pace * (after.number - before.number)
        if unaccounted <= _ROUNDING:
            # Older versions leave their timer running, so the pause is what these steps took longer.
            pace = min(pace, before.duration)
    for number, pause in reversed(pauses):
        pause.end = pause.end or time - pace * (step - number)
        time, step = pause.start or pause.end, number


def fill_in_evaluations(pauses: list[Pause], before: Step, after: Step | None) -> None:
    """torchtitan logs only an evaluation's end. The steps after the last one give the pace of those before it."""
    pace = None
    last = next((pause for pause in reversed(pauses) if pause.name == "eval"), None)
    if last and last.end and last.number and after and after.end and after.number > last.number:
        saving = sum((pause.duration for pause in pauses[pauses.index(last) + 1 :]), timedelta())
        pace = (after.end - last.end - saving) / (after.number - last.number)
    time, step = before.end, before.number
    for pause in pauses:
        if time is None or pause.number is None:
            time = time and time + pause.duration
            continue
        if pace is not None or pause.number == step:
            pause.start = time + (pace or timedelta()) * (pause.number - step)
        time, step = pause.end, pause.number
