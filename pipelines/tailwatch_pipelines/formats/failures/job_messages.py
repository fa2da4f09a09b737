"""What PyTorch, NCCL, torchrun and Slurm write into a job's log as it dies, and where its ranks ran."""

import re
from collections.abc import Iterator
from functools import partial

from tailwatch_pipelines.formats.base import Context, Decoded, Format
from tailwatch_pipelines.formats.failure_patterns import (
    GLOBAL_RANK,
    GROUP_RANK,
    JOB_PHRASES,
    LAUNCHER,
    NCCL_PROCESS,
    Found,
    found_in,
    has_job_messages,
    thinned,
)
from tailwatch_pipelines.formats.failures.rows import Clock, Row, messages, row_of

_SIGNALS = {"Aborted": -6, "Bus error": -7, "Killed": -9, "Segmentation fault": -11}


def _decode(data: bytes, context: Context) -> Decoded:
    clock, found = Clock(data, context), found_in(data, JOB_PHRASES)
    lines = [(one, _row(one, context) | time) for one, time in zip(found, clock.of_each(found), strict=True)]
    rows = [*_summaries(lines), *_widest([row for _, row in lines if row["kind"] == "init"]), *_others(lines)]
    named = {row["slurm"] for row in rows if "slurm" in row}
    if not context.job and len(named) == 1:
        rows = [row | {"job": min(named), "job_guessed": False} for row in rows]
    return messages(rows, context)


def _row(found: Found, context: Context) -> Row:
    row, before = Row(), found.before
    if launcher := LAUNCHER.match(before):
        row["host"] = launcher[1]
    # Slurm's own lines come from wherever srun runs.
    if not row.get("host") and "CANCELLED AT" not in found.match[0]:
        row["host"] = context.device
    if process := NCCL_PROCESS.search(before):
        row |= {"host": process[1], "pid": process[2], "gpu": process[3]}
    if rank := GLOBAL_RANK.search(before):
        row["rank"] = rank[1]
    if place := GROUP_RANK.search(before):
        row["group_rank"] = place[1]
    row |= row_of(found)
    if "waited_ms" in row or "waited_s" in row:
        row["waited_us"] = int(row.get("waited_ms", 0)) * 1e3 + int(row.get("waited_s", 0)) * 1e6
    if found.kind == "task_exit" and "call" in row:
        row["code"] = _SIGNALS[row.pop("call")]
    if found.kind == "exception" and "rank" in row:
        row["kind"] = "uncaught"
    return row


def _others(lines: list[tuple[Found, Row]]) -> Iterator[Row]:
    """A message is repeated in what it is thrown with, and a report of absent ranks by every rank that waits."""
    seen = set()
    for found, row in lines:
        if row["kind"] in ("init", "summary", "teardown") or (found.kind == "uncaught" and "rank" not in row):
            continue
        if "ranks" in row:
            row = {name: row.get(name) for name in ("time", "time_basis", "kind", "seq", "ranks", "waited_us")}
        key = (*(row.get(name) for name in ("kind", "text", "ranks", "rank", "group_rank", "host", "pid")),)
        if (key, minute := row["time"].replace(second=0, microsecond=0)) in seen:
            continue
        seen.add((key, minute))
        if "ranks" in row:
            text = "did not join" if row["kind"] == "absent" else "joined and did not finish"
            ranks = re.findall(r"\d+", row.pop("ranks"))
            yield from (row | {"group_rank": rank, "text": text} for rank in ranks)
        else:
            yield row


def _widest(inits: list[Row]) -> list[Row]:
    """A process has a rank in each of its communicators. Only that in the widest can be its rank in the job."""
    widest: dict[tuple[str | None, str | None], Row] = {}
    for row in sorted(inits, key=lambda row: -int(row["nranks"])):
        widest.setdefault((row.get("host"), row.get("pid")), row | {"text": "joined a communicator"})
    return list(widest.values())


def _summaries(lines: list[tuple[Found, Row]]) -> Iterator[Row]:
    """torchrun gives a failure in several lines, and those of different hosts may be interleaved."""
    blocks: dict[str, Row] = {}
    for found, row in lines:
        if found.kind != "summary":
            continue
        block = blocks.setdefault(found.before.strip(), {})
        if row["text"].startswith("Root Cause"):
            block |= {"is_first": True}
        elif row["text"].startswith("time"):
            block |= {name: row.get(name) for name in ("time", "time_basis", "time_guessed")}
        elif "code" not in row:
            block |= {name: row[name] for name in found.match.groupdict()}
        else:
            del blocks[found.before.strip()]
            text = f"exited with code {row['code']}" + ", the first on its host" * block.get("is_first", False)
            yield row | block | {"kind": "exit", "text": text}


FORMAT = Format(
    "failure-log",
    "a job's timeouts, NCCL warnings, exceptions, torchrun's summary and Slurm's messages",
    has_job_messages,
    _decode,
    thin=partial(thinned, phrases=JOB_PHRASES),
)
