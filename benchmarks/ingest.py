"""Samples per CPU second of the server, beside VictoriaMetrics, on the same bytes."""

import polars as pl

from benchmarks import servers, wire
from benchmarks.measure import require, row, table

GPUS, MINUTES = 1024, 20
# Telegraf's default batch is 1,000 lines, and 10,000 samples is the remote write batch that tuning guides advise.
ENCODERS = {
    "line protocol": (wire.line_protocol, 1000),
    "Prometheus text": (wire.prometheus_text, 1000),
    "remote write": (wire.remote_write, 600),
}


def run(folder, only=""):
    ports = wire.busy_cluster(GPUS).advance(60 * MINUTES)["ports"].sort("time", "device", "port")
    ports = ports.with_columns(pl.col("time").dt.truncate("1ms"))
    samples = wire.sample_count(ports)
    table("input", "server", "million samples per CPU second", "Tailwatch is")
    for protocol, (encode, rows) in ENCODERS.items():
        if only not in protocol:
            continue
        bodies = [encode(part) for part in ports.iter_slices(rows)]
        with servers.tailwatch(folder / protocol) as server:
            ours = _rate(server, protocol, bodies, samples)
        row(f"{protocol}, {samples // len(bodies):,} samples a request", "Tailwatch", f"{ours / 1e6:.2f}", "")
        for number, program in enumerate(servers.peer_programs()):
            with servers.victoria_metrics(folder / f"{protocol} {number}", program) as peer:
                theirs = _rate(peer, protocol, bodies, samples)
            row("", peer.name, f"{theirs / 1e6:.2f}", f"{ours / theirs:.2f}x")


def _rate(server, protocol, bodies, samples):
    before = server.cpu_seconds()
    server.send(protocol, bodies)
    server.settle()
    spent = server.cpu_seconds() - before
    stored = server.port_samples()
    require(stored == samples, f"{server.name} stored {stored:,} of {samples:,} samples")
    return samples / spent
