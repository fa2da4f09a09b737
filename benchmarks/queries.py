"""Two dashboard queries beside VictoriaMetrics: the median of seven runs, with every result cache defeated."""

import statistics
import time
from contextlib import ExitStack

import polars as pl

from benchmarks import servers, wire
from benchmarks.measure import require, row, table
from tailwatch.demo.simulator import Sampling

RUNS = 7
P99_BY_JOB = "histogram_quantile(0.99, sum(histogram_over_time(collectives_duration_us[1d])) by (job, vmrange))"
WORST_PORTS = "topk(20, rate(ports_tx_bytes[1h]))"


def run(folder):
    day = wire.busy_cluster(64, hours_ago=26, sampling=Sampling(None, None, timings=False))
    hour = wire.busy_cluster(1024, hours_ago=3)
    with ExitStack() as stack:
        ours = stack.enter_context(servers.tailwatch(folder / "tailwatch"))
        peers = [
            stack.enter_context(servers.victoria_metrics(folder / str(number), program))
            for number, program in enumerate(servers.peer_programs())
        ]
        loads = [(_collective_lines(day.advance(3600)["collectives"]) for _ in range(24))]
        loads.append(wire.line_protocol(hour.advance(60)["ports"]) for _ in range(60))
        for body in (body for load in loads for body in load):
            for server in (ours, *peers):
                server.send("line protocol", [body])
        for server in (ours, *peers):
            server.settle()
        time.sleep(5)
        table("query", "server", "milliseconds", "Tailwatch is")
        _compare(ours, peers, "p99 by job over a day, 64 GPUs", day, "collective-shapes", {}, P99_BY_JOB, 4)
        worst = {"worst_by": "utilisation"}
        _compare(ours, peers, "worst 20 of 4,096 ports over an hour", hour, "worst-ports", worst, WORST_PORTS, 20)


def _collective_lines(collectives):
    line = pl.format(
        "collectives,job={},op={},comm={},host={},rank={},nranks={},bytes={} duration_us={},seq={}i {}",
        "job", "op", "comm", "host", "rank", "nranks", "bytes", "duration_us", "seq", pl.col("time").dt.epoch("ns"),
    )  # fmt: skip
    return wire.lines(collectives, line)


def _compare(ours, peers, name, simulator, route, params, promql, least_rows):
    start = int(simulator.scenario.start.timestamp())
    end = start + int(simulator.elapsed)

    def ask_tailwatch(run):
        answer = ours.client.get(f"/api/v1/series/{route}", params={"from": start + 60 * run, "to": end, **params})
        return answer.raise_for_status().json()["rows"]

    own = _median_ms(ask_tailwatch, least_rows)
    row(name, "Tailwatch", f"{own:.0f}", "")
    for peer in peers:

        def ask_peer(run, peer=peer):
            answer = peer.client.get("/api/v1/query", params={"query": promql, "time": end - run, "nocache": 1})
            return answer.raise_for_status().json()["data"]["result"]

        theirs = _median_ms(ask_peer, least_rows)
        row("", peer.name, f"{theirs:.0f}", f"{theirs / own:.1f}x as fast")


def _median_ms(ask, least_rows):
    times = []
    for run in range(RUNS):
        started = time.perf_counter()
        rows = ask(run)
        times.append(1000 * (time.perf_counter() - started))
        require(len(rows) >= least_rows, f"only {len(rows)} rows in the answer")
    return statistics.median(times)
