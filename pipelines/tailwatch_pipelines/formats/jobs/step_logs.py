"""Steps, checkpoints and evaluations from the logs of Megatron-LM (and its DeepSpeed fork) and of torchtitan."""

import re
from collections.abc import Callable
from datetime import datetime, timedelta
from functools import partial
from pathlib import PurePath

from tailwatch_pipelines.errors import InputError
from tailwatch_pipelines.formats.base import Context, Decoded, Format, combine
from tailwatch_pipelines.formats.cells import parse_dicts
from tailwatch_pipelines.formats.jobs.step_times import Pause, Run, Step, fill_in_ends, fill_in_evaluations
from tailwatch_pipelines.formats.times import parse_time
from tailwatch_pipelines.records import TIMINGS

_STAMP = re.compile(r"\d{4}-\d\d-\d\d[ T]\d\d:\d\d:\d\d(?:[.,]\d{1,9})?(?:Z|[+-]\d\d:?\d\d)?")
_MEGATRON_SIGN = "elapsed time per iteration"
_MEGATRON_STEP = re.compile(
    rf"iteration\s+(\d{{1,12}})\s*/.{{0,400}}?{_MEGATRON_SIGN} \((ms|s)\):\s*(\d{{1,9}}(?:\.\d+)?)\s*\|"
)
_MEGATRON_WORK = re.compile(r"global batch size:\s*(\d{1,12})\s*\|")
_MEGATRON_PAUSE = re.compile(
    r"(saving checkpoint|successfully saved checkpoint|scheduled an async checkpoint save|validation loss)"
    r" (?:at|from) iteration\s+(\d{1,12})"
)
_MEGATRON_START = "before the start of training step"
# As pdsh leads each line.
_HOST = re.compile(r"([A-Za-z][\w.-]{0,200}): ")
_TITAN_STEP = re.compile(r" - \s*step:\s*(\d{1,12})\s+loss:")
_TITAN_START = "Training starts at step"
# torchtitan states it once, as it starts.
_TITAN_WORK = re.compile(r"global batch size (\d{1,9}),.{0,80}?sequence length (\d{1,9})")
_TITAN_SAVING = re.compile(r"(?:Saving|Staging) (?:the|a full) checkpoint")
_TITAN_SAVED = re.compile(r"Finished (?:saving|staging) the checkpoint.{0,60}?in (\d{1,9}(?:\.\d+)?) seconds")
_TITAN_EVAL = re.compile(r"validate step:\s*(\d{1,12})")
# Ranks print one step within moments. An earlier step after longer than this is a restart from a checkpoint.
_RESTART_AFTER = timedelta(seconds=30)
# What `tailwatch ship` adds to a step line that it repeats.
_SENT_BEFORE = "(sent before)"
# sbatch's default names. sacct calls a task of an array 8812_3 too.
_SLURM_LOG = re.compile(r"slurm-(\d+(?:_\d+)?)\.(?:out|err)(?:[.-]|$)")

_Reader = Callable[[list[str], Context, Decoded], tuple[list[Step], list[Pause]]]


def slurm_job(path: str) -> str | None:
    """The job that a log's name stands for."""
    name = _SLURM_LOG.match(PurePath(path).name)
    return name[1] if name else None


def _decode(read: _Reader, data: bytes, context: Context) -> Decoded:
    account = Decoded()
    try:
        steps, pauses = read(data.decode().split("\n"), context, account)
        rows = [step.row() for step in steps] + [pause.row() for pause in pauses if pause.duration]
    except OverflowError:
        raise InputError("the steps add up to thousands of years") from None
    account.skip("checkpoints and evaluations whose length is unknown", sum(not pause.duration for pause in pauses))
    if not context.job and (job := slurm_job(context.source)):
        rows = [row | {"job": job, "job_guessed": False} for row in rows]
    return combine([account, parse_dicts(TIMINGS, rows, context)])


def _stamp(line: str | None, context: Context) -> datetime | None:
    stamp = _STAMP.search(line or "")
    try:
        return parse_time(stamp[0], context.read) if stamp else None
    except InputError:
        return None


def _read_megatron(lines: list[str], context: Context, account: Decoded) -> tuple[list[Step], list[Pause]]:
    """A step line without a time takes that of the last line before it, where DeepSpeed logs the same step."""
    account.understood[_MEGATRON_SIGN] = "duration_us (ms x 1,000; a mean over the logging interval)"
    runs = [Run()]
    last_stamped: str | None = None
    for number, line in enumerate(lines, 1):
        last_stamped = line if _STAMP.search(line) else last_stamped
        if found := _MEGATRON_SIGN in line and _MEGATRON_STEP.search(line):
            host, work = _HOST.match(line), _MEGATRON_WORK.search(line)
            step = Step(
                number,
                int(found[1]),
                timedelta(milliseconds=float(found[3]) * (1 if found[2] == "ms" else 1_000)),
                _stamp(last_stamped, context),
                host[1] if host else context.device,
                float(work[1]) if work else None,
                sent_before=line.endswith(_SENT_BEFORE),
            )
            if runs[-1].steps and step.number <= runs[-1].steps[-1].number:
                runs.append(Run())
            runs[-1].steps.append(step)
            last_stamped = None
        elif _MEGATRON_SIGN in line:
            account.reject(context, number, "the step's number or time is not readable", line.encode())
        elif found := " iteration" in line and _MEGATRON_PAUSE.search(line):
            _note_megatron_pause(runs[-1], found[1], int(found[2]), number, _stamp(line, context), context.device)
        elif line.strip():
            if _MEGATRON_START in line:
                runs.append(Run())
            account.skip("lines that are not steps")
    steps = [step for run in runs for step in run.steps if not step.sent_before]
    account.stamped = bool(steps) and fill_in_ends(steps, context.now)
    return steps, [pause for run in runs for pause in run.timed_pauses()]


def _note_megatron_pause(run: Run, words: str, step: int, line: int, time: datetime | None, host: str | None) -> None:
    """A checkpoint that is written in the background is a pause only until training goes on."""
    name = "eval" if words == "validation loss" else "checkpoint"
    pause = run.pauses.setdefault((step, name), Pause(line, name, step, host=host))
    if words == "saving checkpoint":
        pause.start = pause.start or time
    elif not pause.finished:
        went_on = bool(run.steps) and run.steps[-1].number > step
        pause.finished, pause.end = True, None if went_on else time
        pause.in_background = went_on or "async" in words


def _read_torchtitan(lines: list[str], context: Context, account: Decoded) -> tuple[list[Step], list[Pause]]:
    account.understood["step"] = "duration_us (the time between two step lines, less pauses, over the steps between)"
    steps: list[Step] = []
    # Each step line, with the pauses that follow it. None stands for a start.
    gaps: list[tuple[Step | None, list[Pause]]] = [(None, [])]
    work, saving_since = None, None
    for number, line in enumerate(lines, 1):
        last, pauses = gaps[-1]
        if found := _TITAN_STEP.search(line):
            step = Step(number, int(found[1]), timedelta(), _stamp(line, context), context.device, work)
            if step.end is None:
                account.reject(context, number, "the step has no time", line.encode())
            elif last and last.end and step.number <= last.number and step.end - last.end < _RESTART_AFTER:
                account.skip("the same step from another rank")
            else:
                if last and last.end and step.number > last.number:
                    fill_in_evaluations(pauses, last, step)
                    paused = sum((pause.duration for pause in pauses), timedelta())
                    step.duration = (step.end - last.end - paused) / (step.number - last.number)
                    steps.append(step)
                else:
                    account.skip("first steps, which have no step before them to be timed against")
                gaps.append((step, []))
                saving_since = None
        elif found := _TITAN_SAVED.search(line):
            took = timedelta(seconds=float(found[1]))
            end = _stamp(line, context) or (saving_since and saving_since + took)
            _note_titan_pause(Pause(number, "checkpoint", None, end and end - took, end, context.device), last, pauses)
        elif found := _TITAN_EVAL.search(line):
            pause = Pause(number, "eval", int(found[1]), None, _stamp(line, context), context.device)
            _note_titan_pause(pause, last, pauses)
        elif _TITAN_SAVING.search(line):
            saving_since = _stamp(line, context)
        else:
            if found := _TITAN_WORK.search(line):
                work = float(found[1]) * float(found[2])
            if _TITAN_START in line:
                gaps.append((None, []))
            account.skip("lines that are not steps", bool(line.strip()))
    return steps, [pause for _, pauses in gaps for pause in pauses]


def _note_titan_pause(pause: Pause, last: Step | None, pauses: list[Pause]) -> None:
    """Every rank may print the same pause, and the first counts."""
    if pause.number is None:
        is_repeat = any(one.name == pause.name and one.end and pause.start and pause.start < one.end for one in pauses)
    else:
        is_repeat = any(one.number == pause.number for one in pauses) or bool(last and pause.number < last.number)
    if is_repeat:
        return
    if pause.start and last and last.end:
        # A late rank's line may come after the next step.
        pause.start = max(pause.start, last.end)
    pauses.append(pause)
    if last:
        fill_in_evaluations(pauses, last, None)


MEGATRON = Format(
    "megatron",
    "Megatron-LM and Megatron-DeepSpeed training logs",
    lambda head: f"{_MEGATRON_SIGN} (".encode() in head,
    partial(_decode, _read_megatron),
    # Lines with their own times stand alone.
    line_by_line=lambda head: bool(re.search(rb":\d\d(?:\.\d+)?\] +iteration +\d+ */", head)),
)
TORCHTITAN = Format(
    "torchtitan",
    "torchtitan training logs",
    lambda head: b"loss:" in head and bool(_TITAN_STEP.search(head.decode(errors="replace"))),
    partial(_decode, _read_torchtitan),
)
