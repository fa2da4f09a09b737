"""Samples per CPU second of the server, beside VictoriaMetrics, on the same bytes."""

import polars as pl

from benchmarks import servers, wire
from benchmarks.measure import require, row, table

GPUS, MINUTES = 1024, 20
# Ports a request. Telegraf's default batch is 1,000 lines, and tuning guides advise 10,000 samples for remote write.
LOADS = (
    ("line protocol", wire.line_protocol, 1000),
    ("line protocol", wire.line_protocol, 10_000),
    ("Prometheus text", wire.prometheus_text, 4096),
    ("remote write", wire.remote_write, 600),
)
# VictoriaMetrics analyses nothing, so this shows what the way in costs by itself.
MONITOR_ASLEEP = {"TAILWATCH_TICK_SECONDS": "3600"}


def run(folder, only=""):
    ports = wire.busy_cluster(GPUS).advance(60 * MINUTES)["ports"].sort("time", "device", "port")
    ports = ports.with_columns(pl.col("time").dt.truncate("1ms"))
    samples = wire.sample_count(ports)
    table("input", "server", "million samples per CPU second", "Tailwatch is", "without its monitor")
    for protocol, encode, rows in LOADS:
        if only not in protocol:
            continue
        bodies, here = [encode(part) for part in ports.iter_slices(rows)], folder / f"{protocol} {rows}"
        with servers.tailwatch(here / "whole") as server:
            ours = _rate(server, protocol, bodies, samples)
        with servers.tailwatch(here / "asleep", env=MONITOR_ASLEEP) as server:
            alone = _rate(server, protocol, bodies, samples, settle=False)
        name = f"{protocol}, {samples // len(bodies):,} samples a request"
        row(name, "Tailwatch", f"{ours / 1e6:.2f}", "", f"{alone / 1e6:.2f}")
        for number, program in enumerate(servers.peer_programs()):
            with servers.victoria_metrics(here / str(number), program) as peer:
                theirs = _rate(peer, protocol, bodies, samples)
            row("", peer.name, f"{theirs / 1e6:.2f}", f"{ours / theirs:.2f}x", f"{alone / theirs:.2f}x")


def _rate(server, protocol, bodies, samples, settle=True):
    before = server.cpu_seconds()
    server.send(protocol, bodies)
    if settle:
        server.settle()
    spent = server.cpu_seconds() - before
    stored = server.port_samples()
    require(stored == samples, f"{server.name} stored {stored:,} of {samples:,} samples")
    return samples / spent
