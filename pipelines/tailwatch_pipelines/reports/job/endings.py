"""How an attempt ended, where that was not well, and when the job started again."""

from collections.abc import Iterator, Sequence
from datetime import timedelta
from itertools import pairwise
from typing import NamedTuple

from tailwatch_pipelines.incidents.losses import Price
from tailwatch_pipelines.incidents.results import Death
from tailwatch_pipelines.reports.job.results import Answer, Attempt, Restart
from tailwatch_pipelines.reports.results import Gap
from tailwatch_pipelines.wording import duration_text


class Ending(NamedTuple):
    """What the scheduler's word alone says."""

    how: str
    network: Answer
    next_step: str


ENDINGS = {
    "FAILED": Ending("it exited with an error", "unknown", "Read the end of its log, and restart it."),
    "NODE_FAIL": Ending("Slurm lost a host", "unknown", "Drain the host that `sinfo -R` lists, and restart the job."),
    "BOOT_FAIL": Ending("a host did not boot", "no", "Drain the host that `sinfo -R` lists, and restart the job."),
    "OUT_OF_MEMORY": Ending("it ran out of memory", "no", "Ask for more memory, or make the program use less."),
}
NO_REMAINS = Gap(
    kind="no_remains",
    message="there is no dump, and no line of its log or its hosts' kernel logs, that says why it failed",
    fix="Give its standard error and `journalctl -k -o short-iso` of its hosts. For next time, set NCCL_DEBUG=INFO, "
    "TORCH_NCCL_TRACE_BUFFER_SIZE=2000 and TORCH_NCCL_DUMP_ON_TIMEOUT=1.",
)


def restarts(attempts: Sequence[Attempt], deaths: Sequence[Death]) -> list[Restart]:
    """A launcher may restart its ranks within one attempt."""
    found = [
        Restart(stopped=one.end, resumed=one.end + timedelta(seconds=seconds), seconds=seconds)
        for one in deaths
        if (seconds := one.restart_seconds) is not None
    ]
    for earlier, later in pairwise(attempts):
        stopped = earlier.end or later.start
        if not any(one.stopped <= later.start and stopped <= one.resumed for one in found):
            found.append(Restart(stopped=stopped, resumed=later.start, seconds=(later.start - stopped).total_seconds()))
    return sorted(found, key=lambda one: one.stopped)


def further_costs(death: Death, price: Price) -> Iterator[str]:
    for what, seconds, gpu_seconds in (
        ("the work since its last checkpoint", death.lost_work_seconds, death.lost_work_gpu_seconds),
        ("its restart", death.restart_seconds, death.restart_gpu_seconds),
    ):
        if seconds is not None:
            yield f"{what}, {duration_text(seconds)}" + (f" or {price.text(gpu_seconds)}" if gpu_seconds else "")
