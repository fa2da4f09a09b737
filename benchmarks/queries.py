"""A dashboard query beside the baseline and VictoriaMetrics:
the median of seven runs, with every result cache defeated."""

import statistics
import time
from contextlib import ExitStack
from functools import partial

import polars as pl

from benchmarks import servers, wire
from benchmarks.baseline import releases
from benchmarks.measure import require, row, table
from tailwatch.demo.simulator import Sampling

RUNS = 7
P99_BY_JOB = "histogram_quantile(0.99, sum(histogram_over_time(collectives_duration_us[1d])) by (job, vmrange))"
WORST_PORTS = "topk(20, rate(ports_tx_bytes[1h]))"


def run(folder, only="worst"):
    """`queries=p99` takes the other query."""
    with ExitStack() as stack:
        contenders = [
            *(servers.tailwatch(folder / name, env=env, name=name) for name, env in releases(folder).items()),
            *(servers.victoria_metrics(folder / str(n), program) for n, program in enumerate(servers.peer_programs())),
        ]
        running = list(map(stack.enter_context, contenders))
        if only == "worst":
            simulator = wire.busy_cluster(1024, hours_ago=3)
            bodies = (wire.line_protocol(simulator.advance(60)["ports"]) for _ in range(60))
            query = "worst 20 of 4,096 ports over an hour", "worst-ports", {"worst_by": "utilisation"}, WORST_PORTS, 20
        else:
            simulator = wire.busy_cluster(64, hours_ago=26, sampling=Sampling(None, None, timings=False))
            bodies = (_collective_lines(simulator.advance(3600)["collectives"]) for _ in range(24))
            query = "p99 by job over a day, 64 GPUs", "collective-shapes", {}, P99_BY_JOB, 4
        for body in bodies:
            for server in running:
                server.send("line protocol", [body])
        for server in running:
            server.settle()
        time.sleep(5)
        _compare(running, simulator, *query)


def _collective_lines(collectives):
    line = pl.format(
        "collectives,job={},op={},comm={},host={},rank={},nranks={},bytes={} duration_us={},seq={}i {}",
        "job", "op", "comm", "host", "rank", "nranks", "bytes", "duration_us", "seq", pl.col("time").dt.epoch("ns"),
    )  # fmt: skip
    return wire.lines(collectives, line)


def _compare(running, simulator, name, route, params, promql, least_rows):
    start = int(simulator.scenario.start.timestamp())
    end = start + int(simulator.elapsed)

    def ask(server, run):
        if isinstance(server, servers.Tailwatch):
            answer = server.client.get(
                f"/api/v1/series/{route}", params={"from": start + 60 * run, "to": end, **params}
            )
            return answer.raise_for_status().json()["rows"]
        answer = server.client.get("/api/v1/query", params={"query": promql, "time": end - run, "nocache": 1})
        return answer.raise_for_status().json()["data"]["result"]

    table("query", "server", "milliseconds", "Tailwatch is")
    times = [_median_ms(partial(ask, server), least_rows) for server in running]
    for server, own in zip(running, times, strict=True):
        row(name, server.name, f"{own:.0f}", f"{own / times[0]:.1f}x as fast")


def _median_ms(ask, least_rows):
    times = []
    for run in range(RUNS):
        started = time.perf_counter()
        rows = ask(run)
        times.append(1000 * (time.perf_counter() - started))
        require(len(rows) >= least_rows, f"only {len(rows)} rows in the answer")
    return statistics.median(times)
