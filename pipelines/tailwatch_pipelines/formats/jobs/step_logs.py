"""The formats of training logs: one for each framework in the table, and one for each pattern in the settings."""

import re
from dataclasses import replace
from functools import cache, partial
from pathlib import PurePath

from tailwatch_pipelines.errors import InputError
from tailwatch_pipelines.formats.base import Context, Decoded, Format, combine
from tailwatch_pipelines.formats.cells import parse_dicts
from tailwatch_pipelines.formats.jobs.step_reader import Reader, stamp_text
from tailwatch_pipelines.formats.options import StepPattern
from tailwatch_pipelines.formats.step_patterns import FRAMEWORKS, MEGATRON, Framework, StepLine
from tailwatch_pipelines.records import TIMINGS

# sbatch's default names. sacct calls a task of an array 8812_3 too.
_SLURM_LOG = re.compile(r"slurm-(\d+(?:_\d+)?)\.(?:out|err)(?:[.-]|$)")
_DATED_MEGATRON_STEP = re.compile(rb":\d\d(?:\.\d+)?\] +iteration +\d+ */")


def slurm_job(path: str) -> str | None:
    """The job that a log's name stands for."""
    name = _SLURM_LOG.match(PurePath(path).name)
    return name[1] if name else None


@cache
def configured(patterns: tuple[StepPattern, ...]) -> tuple[Format, ...]:
    return tuple(
        _format(Framework(one.name, "From read.step_logs", (StepLine("", re.compile(one.pattern), one.unit),)))
        for one in patterns
    )


def _format(framework: Framework) -> Format:
    format = Format(
        framework.name,
        framework.description,
        partial(_detect, framework),
        partial(_decode, framework),
        thin=partial(_thin, framework),
    )
    if framework is MEGATRON:
        # Lines with their own times stand alone.
        return replace(format, line_by_line=lambda head: bool(_DATED_MEGATRON_STEP.search(head)))
    return format


def _step_line(framework: Framework, data: bytes) -> StepLine | None:
    for kind in framework.steps:
        if kind.sign.encode() in data:
            lines = (line for line in data.decode(errors="replace").split("\n") if kind.sign in line)
            if kind.is_sign_enough or any(map(kind.pattern.search, lines)):
                return kind
    return None


def _detect(framework: Framework, head: bytes) -> bool:
    is_found = _step_line(framework, head) is not None
    return is_found and (not framework.proofs or any(proof in head for proof in framework.proofs))


def _decode(framework: Framework, data: bytes, context: Context) -> Decoded:
    kind = _step_line(framework, data) or framework.steps[0]
    account = Decoded()
    if "duration" in kind.pattern.groupindex:
        account.understood[kind.sign.rstrip(" (") or "step"] = "duration_us (one step's, as the log states it)"
    else:
        account.understood["step"] = (
            "duration_us (the time between two step lines, less pauses, over the steps between)"
        )
    try:
        steps, pauses = Reader(framework, kind, context, account).read(data.decode().split("\n"))
        rows = [step.row() for step in steps] + [pause.row() for pause in pauses if pause.duration]
    except OverflowError:
        raise InputError("the steps add up to thousands of years") from None
    account.skip("checkpoints and evaluations whose length is unknown", sum(not pause.duration for pause in pauses))
    if not context.job and (job := slurm_job(context.source)):
        rows = [row | {"job": job, "job_guessed": False} for row in rows]
    return combine([account, parse_dicts(TIMINGS, rows, context)])


def _thin(framework: Framework, data: bytes) -> bytes:
    """Keep the lines that match a pattern, and the last time before each of them."""
    patterns = (*(kind.pattern for kind in framework.pauses), *framework.starts, *framework.sizes)
    lines = data.decode().split("\n")
    kept, needs_time = [""] * len(lines), True
    for at in reversed(range(len(lines))):
        line = lines[at]
        is_step = any(
            kind.sign in line and (kind.is_sign_enough or kind.pattern.search(line)) for kind in framework.steps
        )
        if is_step or any(pattern.search(line) for pattern in patterns):
            kept[at], needs_time = line, True
        elif needs_time and stamp_text(framework, line):
            kept[at], needs_time = line, False
    return "\n".join(kept).encode()


FORMATS = tuple(map(_format, FRAMEWORKS))
