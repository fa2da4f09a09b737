"""A large profiler trace: `tailwatch inspect` against Holistic Trace Analysis' temporal breakdown.

    python -m venv ../hta && ../hta/bin/pip install HolisticTraceAnalysis
    python benchmarks/traces.py --hta-python ../hta/bin/python

The trace is simulated, with the mix of events of a DDP training trace. Each side runs as its own process on the same
file, start-up included, and their compute and idle times are compared so that neither skips work.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

KERNELS_A_STEP, KERNELS_A_COLLECTIVE = 2_000, 100
KERNEL = (
    "void at::native::vectorized_elementwise_kernel<4, at::native::AddFunctor<float>, at::detail::Array<char*, 3> >"
)
COLLECTIVE = "ncclKernel_AllReduce_RING_LL_Sum_float(ncclDevComm*, unsigned long, ncclWork*)"
HTA = """
import sys
from hta.trace_analysis import TraceAnalysis
analysis = TraceAnalysis(trace_dir=sys.argv[1], include_last_profiler_step=True)
print(analysis.get_temporal_breakdown(visualize=False).to_json(orient="records"))
"""


@dataclass
class Usage:
    cpu_s: float
    peak_mib: float
    output: str


def event(
    category: str, name: str, start: int, duration: int, thread: int, arguments: dict[str, Any]
) -> dict[str, Any]:
    process = 0 if category == "kernel" else 4242
    head = {"ph": "X", "cat": category, "name": name, "pid": process, "tid": thread}
    return head | {"ts": start, "dur": duration, "args": arguments}


def step_events(step: int, start: int, rng: random.Random) -> Iterator[dict[str, Any]]:
    yield event("user_annotation", f"ProfilerStep#{step}", start, KERNELS_A_STEP * 100, 1, {"External id": 0})
    for at in range(KERNELS_A_STEP):
        now, number = start + 100 * at + 1, step * KERNELS_A_STEP + at
        ids = {"External id": number, "correlation": number}
        for depth, name in enumerate(("aten::linear", "aten::t", "aten::addmm", "aten::empty")):
            shapes = {"External id": number, "Input Dims": [[64, 1024], [1024]], "Input type": ["float", "float"]}
            yield event("cpu_op", name, now + depth, 40 - 2 * depth, 1, shapes)
        yield event("cuda_runtime", "cudaLaunchKernel", now + 10, 8, 1, ids | {"cbid": 211})
        name, stream, duration = (COLLECTIVE, 20, 900) if at % KERNELS_A_COLLECTIVE == 0 else (KERNEL, 7, 70)
        launch = {"device": 0, "context": 1, "stream": stream, "grid": [128, 1, 1], "block": [256, 1, 1]}
        yield event("kernel", name, now + 25, rng.randint(duration // 3, duration), stream, ids | launch)
        for phase in "sf":
            yield {"ph": phase, "id": number, "pid": 0, "tid": stream, "ts": now + 10, "cat": "ac2g", "name": "ac2g"}


def write_trace(path: Path, megabytes: int) -> None:
    rng, step = random.Random(1), 0
    with path.open("w") as trace:
        trace.write('{\n"distributedInfo": {"backend": "nccl", "rank": 0, "world_size": 8},\n"traceEvents": [\n')
        while trace.tell() < megabytes * 10**6:
            events = step_events(step + 1, 1_770_000_000_000_000 + step * (KERNELS_A_STEP * 100 + 1), rng)
            trace.write((",\n" if step else "") + ",\n".join(map(json.dumps, events)))
            step += 1
        trace.write("\n]\n}\n")


def measure(command: list[str]) -> Usage:
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        process = subprocess.Popen(command, stdout=output, stderr=errors)
        _, status, usage = os.wait4(process.pid, 0)
        output.seek(0)
        errors.seek(0)
        if status:
            sys.exit(f"{command[0]} failed:\n{errors.read()[-2_000:]}")
        return Usage(usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024, output.read())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--megabytes", type=int, default=200)
    parser.add_argument("--hta-python", help="a Python that has HolisticTraceAnalysis; without it only Tailwatch runs")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "rank-0.json")
        write_trace(path, options.megabytes)
        print(f"a simulated trace of {path.stat().st_size / 1e6:.0f} MB")
        ours = measure([str(Path(sys.executable).with_name("tailwatch")), "inspect", str(path), "--json"])
        print(f"tailwatch  {ours.cpu_s:6.1f} CPU s  {ours.peak_mib:6.0f} MiB")
        if not options.hta_python:
            return 0
        theirs = measure([options.hta_python, "-c", HTA, folder])
    print(f"HTA        {theirs.cpu_s:6.1f} CPU s  {theirs.peak_mib:6.0f} MiB")
    print(f"{theirs.cpu_s / ours.cpu_s:.1f}x faster (target 5x), in {ours.peak_mib / theirs.peak_mib:.2f}x the memory")

    steps = [row for row in map(json.loads, ours.output.splitlines()) if row["record"] == "timings"]
    (breakdown,) = json.loads(theirs.output.splitlines()[-1])
    # HTA also counts the gaps between steps as idle, so idle time agrees only nearly.
    errors = []
    for column, title in (("compute_us", "compute_time(us)"), ("idle_us", "idle_time(us)")):
        total = sum(step[column] for step in steps)
        print(f"{column}: {total:,.0f} against HTA's {breakdown[title]:,.0f}")
        errors.append(abs(total / breakdown[title] - 1))
    return 0 if max(errors) < 0.01 else 1


if __name__ == "__main__":
    sys.exit(main())
