"""Step times from the training logs of Megatron-LM (and its DeepSpeed fork) and of torchtitan."""

import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime, timedelta

from tailwatch_pipelines.errors import InputError
from tailwatch_pipelines.formats.base import Context, Decoded, Format, combine
from tailwatch_pipelines.formats.cells import LINE, parse_dicts
from tailwatch_pipelines.formats.times import parse_time
from tailwatch_pipelines.records import TIMINGS

_STAMP = re.compile(r"\d{4}-\d\d-\d\d[ T]\d\d:\d\d:\d\d(?:[.,]\d{1,9})?(?:Z|[+-]\d\d:?\d\d)?")
_MEGATRON_SIGN = "elapsed time per iteration"
_MEGATRON_STEP = re.compile(
    rf"iteration\s+(\d{{1,12}})\s*/.{{0,400}}?{_MEGATRON_SIGN} \((ms|s)\):\s*(\d{{1,9}}(?:\.\d+)?)\s*\|"
)
# As pdsh leads each line.
_HOST = re.compile(r"([A-Za-z][\w.-]{0,200}): ")
_TITAN_STEP = re.compile(r" - \s*step:\s*(\d{1,12})\s+loss:")
# Ranks print one step within moments. An earlier step after longer than this is a restart from a checkpoint.
_RESTART_AFTER = timedelta(seconds=30)
# No log line stands for more steps than this.
_MAX_STEPS_A_LINE = 10_000


@dataclass
class _Step:
    line: int
    number: int
    duration: timedelta
    end: datetime | None
    host: str | None = None

    def row(self) -> dict[str, object]:
        return {
            "time": self.end and self.end - self.duration,
            "name": "step",
            "seq": self.number,
            "duration_us": self.duration / timedelta(microseconds=1),
            "host": self.host,
            LINE: self.line,
        }


def _stamp(line: str | None, context: Context) -> datetime | None:
    stamp = _STAMP.search(line or "")
    try:
        return parse_time(stamp[0], context.read) if stamp else None
    except InputError:
        return None


def _megatron_steps(text: str, context: Context, account: Decoded) -> Iterator[_Step]:
    """A step line without a time takes that of the last line before it, where DeepSpeed logs the same step."""
    last_stamped: str | None = None
    for number, line in enumerate(text.split("\n"), 1):
        last_stamped = line if _STAMP.search(line) else last_stamped
        if step := _MEGATRON_SIGN in line and _MEGATRON_STEP.search(line):
            duration = timedelta(milliseconds=float(step[3]) * (1 if step[2] == "ms" else 1_000))
            host = _HOST.match(line)
            yield _Step(
                number, int(step[1]), duration, _stamp(last_stamped, context), host[1] if host else context.device
            )
            last_stamped = None
        elif _MEGATRON_SIGN in line:
            account.reject(context, number, "the step's number or time is not readable", line.encode())
        elif line.strip():
            account.skip("lines that are not steps")


def _fill_in_ends(steps: list[_Step], context: Context) -> bool:
    """Count on or back from the steps whose time is known. Says whether there was none, and the last ends now."""
    stamped = all(step.end is None for step in steps)
    if stamped:
        steps[-1].end = context.now
    pairs = [
        (earlier, later, later.duration * min(max(0, later.number - earlier.number), _MAX_STEPS_A_LINE))
        for earlier, later in itertools.pairwise(steps)
    ]
    for earlier, later, gap in pairs:
        later.end = later.end or (earlier.end and earlier.end + gap)
    for earlier, later, gap in reversed(pairs):
        earlier.end = earlier.end or (later.end and later.end - gap)
    return stamped


def _decode_megatron(data: bytes, context: Context) -> Decoded:
    account = Decoded(understood={_MEGATRON_SIGN: "duration_us (ms x 1,000; a mean over the logging interval)"})
    steps = list(_megatron_steps(data.decode(), context, account))
    try:
        account.stamped = bool(steps) and _fill_in_ends(steps, context)
        rows = [step.row() for step in steps]
    except OverflowError:
        raise InputError("the steps add up to thousands of years") from None
    return combine([account, parse_dicts(TIMINGS, rows, context)])


def _decode_torchtitan(data: bytes, context: Context) -> Decoded:
    account = Decoded(understood={"step": "duration_us (the time between two step lines, over the steps between them)"})
    steps: list[_Step] = []
    last: tuple[int, datetime] | None = None
    for number, line in enumerate(data.decode().split("\n"), 1):
        step = _TITAN_STEP.search(line)
        if not step:
            last = None if "Training starts at step" in line else last
            account.skip("lines that are not steps", bool(line.strip()))
        elif (end := _stamp(line, context)) is None:
            account.reject(context, number, "the step has no time", line.encode())
        elif last and int(step[1]) <= last[0] and end - last[1] < _RESTART_AFTER:
            account.skip("the same step from another rank")
        else:
            if last and int(step[1]) > last[0]:
                steps.append(
                    _Step(number, int(step[1]), (end - last[1]) / (int(step[1]) - last[0]), end, context.device)
                )
            else:
                account.skip("first steps, which have no step before them to be timed against")
            last = int(step[1]), end
    return combine([account, parse_dicts(TIMINGS, [step.row() for step in steps], context)])


MEGATRON = Format(
    "megatron",
    "Megatron-LM and Megatron-DeepSpeed training logs",
    lambda head: f"{_MEGATRON_SIGN} (".encode() in head,
    _decode_megatron,
    # Lines with their own times stand alone.
    line_by_line=lambda head: bool(re.search(rb":\d\d(?:\.\d+)?\] +iteration +\d+ */", head)),
)
TORCHTITAN = Format(
    "torchtitan",
    "torchtitan training logs",
    lambda head: b"loss:" in head and bool(_TITAN_STEP.search(head.decode(errors="replace"))),
    _decode_torchtitan,
)
