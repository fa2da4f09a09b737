"""What is sent of a training log. It may hold anything, so only step lines, times and set phrases leave the host."""

import re

from tailwatch_pipelines.formats.step_patterns import (
    FAIRSEQ,
    MEGATRON,
    MLPERF,
    NEMO,
    SENT_BEFORE,
    TORCHTITAN,
    Pattern,
    StepLine,
)

# The others count their time from the run's start, or print their lines in the logs of these too.
_FRAMEWORKS = (MEGATRON, TORCHTITAN, MLPERF, NEMO, FAIRSEQ)
_STEPS = [kind for one in _FRAMEWORKS for kind in one.steps if "elapsed" not in kind.pattern.groupindex]
_STAMPS = list(dict.fromkeys(pattern for one in _FRAMEWORKS for pattern in one.stamps))
_STARTS = [pattern for one in _FRAMEWORKS for pattern in one.starts]
_SIZES = [pattern for one in _FRAMEWORKS for pattern in one.sizes]
_PAUSES = [kind.pattern for one in _FRAMEWORKS for kind in one.pauses]
_COLOUR = re.compile(rb"\x1b\[[0-9;]*[A-Za-z]")
# A rank that prints a step this far behind the others is late; one further behind has restarted.
_LATE_STEPS = 2


def has_steps(text: bytes) -> bool:
    return any(kind.sign.encode() in text for kind in _STEPS) and _step_kind(_lines(text)) is not None


def steps_only(lead: bytes, text: bytes) -> tuple[bytes, bytes]:
    """What to send (maybe nothing), and the lines that the next piece needs before it."""
    old, new = _lines(lead), _lines(text)
    kind = _step_kind(old + new)
    kept = [line if _is_step(kind, line) else _essence(line) for line in old + new]
    has_news = kind and any(_is_step(kind, line) or _first(_PAUSES, line) for line in kept[len(old) :])
    return _joined(kept) if has_news else b"", _joined(_lead_after(kind, kept))


def _lines(text: bytes) -> list[str]:
    # Latin-1 gives back every byte as it was.
    return [line.decode("latin-1") for line in _COLOUR.sub(b"", text).splitlines()]


def _joined(lines: list[str]) -> bytes:
    return "".join(f"{line}\n" for line in lines).encode("latin-1")


def _step_kind(lines: list[str]) -> StepLine | None:
    return next((kind for kind in _STEPS if any(_is_step(kind, line) for line in lines)), None)


def _is_step(kind: StepLine | None, line: str) -> bool:
    return kind is not None and kind.sign in line and (kind.is_sign_enough or bool(kind.pattern.search(line)))


def _first(patterns: list[Pattern], line: str) -> str:
    return next((found[0] for pattern in patterns if (found := pattern.search(line))), "")


def _essence(line: str) -> str:
    phrases = [_first(patterns, line) for patterns in (_STAMPS, _STARTS, _SIZES, _PAUSES)]
    return " ".join(filter(None, phrases))


def _is_late(step: int, last_step: int | None) -> bool:
    return last_step is not None and 0 <= last_step - step <= _LATE_STEPS


def _lead_after(kind: StepLine | None, lines: list[str]) -> list[str]:
    """The sizes, and the last step and the pauses since, which later lines are timed against.

    A step line without a date takes that of the line before it, so the last date is kept too.
    """
    sizes: dict[Pattern, str] = {}
    since: list[str] = []
    stamp, last_step = "", None
    for line in filter(None, lines):
        if kind and _is_step(kind, line):
            if "duration" in kind.pattern.groupindex:
                since = ["" if _first(_STAMPS, line) else stamp, f"{line.removesuffix(SENT_BEFORE)}{SENT_BEFORE}"]
                stamp = ""
            elif (found := kind.pattern.search(line)) and not _is_late(int(found["step"]), last_step):
                since, stamp, last_step = [line], "", int(found["step"])
            continue
        sizes |= {pattern: found[0] for pattern in _SIZES if (found := pattern.search(line))}
        if _first(_STARTS, line):
            since, stamp, last_step = [], "", None
            continue
        if since and _first(_PAUSES, line):
            since.append(line)
        if last_step is None:
            stamp = _first(_STAMPS, line) or stamp
    return list(filter(None, (*sizes.values(), *since, stamp)))
