"""The few events of a PyTorch profiler trace that matter, picked out without building the rest."""

import re
from bisect import bisect_right
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

# Early versions capitalised the categories.
_KERNELS = frozenset(("kernel", "Kernel"))
_GPU_WORK = _KERNELS | {"gpu_memcpy", "gpu_memset", "Memcpy", "Memset"}
_LAUNCHES = frozenset(("cuda_runtime", "cuda_driver", "Runtime"))
_ANNOTATIONS = frozenset(("user_annotation", "Operator", "cpu_op"))
_COLLECTIVE_KERNEL = re.compile(r"(?:void )?(?:[nr]ccl|msccl)\w*?(?:Kernel|Symk)")
_STEP = re.compile(r"ProfilerStep#(\d{1,12})$")
_NO_ARGUMENTS = msgspec.Raw(b"{}")


class Event(msgspec.Struct, gc=False):
    """`args` is most of a trace, so it stays unparsed until it is needed."""

    ph: str = ""
    cat: str = ""
    name: str = ""
    ts: float = 0.0
    dur: float = 0.0
    tid: int | str = 0
    args: msgspec.Raw = _NO_ARGUMENTS

    def arguments(self) -> dict[str, Any]:
        found = msgspec.json.decode(self.args)
        return found if isinstance(found, dict) else {}


class _Correlated(msgspec.Struct, gc=False):
    correlation: int | None = None


_CORRELATED = msgspec.json.Decoder(_Correlated, strict=False)


@dataclass(frozen=True)
class Step:
    number: int
    start_us: float
    duration_us: float


@dataclass(frozen=True)
class Collective:
    kernel: Event
    # The call that launched it, such as `nccl:all_to_all`.
    call: Event | None
    is_in_a_step: bool


@dataclass(frozen=True)
class GpuWork:
    """Every kernel, copy and fill, in order of their starts."""

    start_us: NDArray[np.float64]
    end_us: NDArray[np.float64]
    is_compute: NDArray[np.bool_]
    is_collective: NDArray[np.bool_]
    # The position in `steps` of the step that launched it, or -1.
    step: NDArray[np.intp]
    steps: list[Step]
    collectives: list[Collective]


def gpu_work(events: list[Event]) -> GpuWork:
    work = sorted((event for event in events if event.cat in _GPU_WORK and event.ph == "X"), key=lambda e: e.ts)
    marks = [e for e in events if e.name.startswith(("ProfilerStep#", "nccl:")) and e.cat in _ANNOTATIONS]
    steps = _steps(marks)
    launches = {_CORRELATED.decode(event.args).correlation: event for event in events if event.cat in _LAUNCHES}
    launches.pop(None, None)
    launch_of = [launches.get(_CORRELATED.decode(event.args).correlation, event) for event in work]
    step = _containing_step(np.array([launch.ts for launch in launch_of], np.float64), steps)

    collective_names = {name for name in {event.name for event in work} if _COLLECTIVE_KERNEL.match(name)}
    is_collective = np.array([event.name in collective_names for event in work], np.bool_)
    calls = _Calls(marks)
    start = np.array([event.ts for event in work], np.float64)
    return GpuWork(
        start,
        start + np.array([event.dur for event in work], np.float64).clip(0),
        np.array([event.cat in _KERNELS for event in work], np.bool_) & ~is_collective,
        is_collective,
        step,
        steps,
        [
            Collective(work[at], calls.around(launch_of[at]), bool(step[at] >= 0))
            for at in np.flatnonzero(is_collective)
        ],
    )


def _steps(marks: list[Event]) -> list[Step]:
    found = {int(step[1]): mark for mark in marks if (step := _STEP.match(mark.name))}
    return sorted((Step(number, mark.ts, mark.dur) for number, mark in found.items()), key=lambda step: step.start_us)


def _containing_step(times_us: NDArray[np.float64], steps: list[Step]) -> NDArray[np.intp]:
    if not steps:
        return np.zeros(len(times_us), np.intp)
    latest = np.searchsorted([step.start_us for step in steps], times_us, side="right") - 1
    ends = np.array([step.start_us + step.duration_us for step in steps])
    return np.where(times_us <= ends[latest], latest, -1)


class _Calls:
    """The `nccl:` annotations on the CPU, by thread."""

    def __init__(self, marks: list[Event]) -> None:
        self._by_thread: dict[int | str, list[Event]] = defaultdict(list)
        for mark in sorted(marks, key=lambda mark: mark.ts):
            if mark.name.startswith("nccl:"):
                self._by_thread[mark.tid].append(mark)

    def around(self, launch: Event) -> Event | None:
        calls = self._by_thread.get(launch.tid, []) if launch.cat in _LAUNCHES else []
        at = bisect_right(calls, launch.ts, key=lambda call: call.ts) - 1
        return calls[at] if at >= 0 and launch.ts <= calls[at].ts + calls[at].dur else None


def covered_us(start_us: NDArray[np.float64], end_us: NDArray[np.float64]) -> float:
    """The length of the union of intervals that are sorted by their starts."""
    if not len(start_us):
        return 0.0
    reached = np.concatenate(([start_us[0]], np.maximum.accumulate(end_us)[:-1]))
    return float((end_us - np.maximum(start_us, reached)).clip(0).sum())
