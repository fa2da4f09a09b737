"""Samples per CPU second of the server, with every row analysed, beside the baseline and VictoriaMetrics on the same
bytes. `ingest=NAME` runs the loads whose names hold NAME, such as `100,000` or `remote`."""

import polars as pl

from benchmarks import servers, wire
from benchmarks.baseline import releases
from benchmarks.measure import require, row, table

GPUS, MINUTES = 1024, 20
# Ports a request. Telegraf's default batch is 1,000 lines, and tuning guides advise 10,000 samples for remote write.
LOADS = {
    "line protocol, 100,000 samples a request": ("line protocol", wire.line_protocol, 5500),
    "line protocol, 18,000 samples a request": ("line protocol", wire.line_protocol, 1000),
    "remote write, 11,000 samples a request": ("remote write", wire.remote_write, 600),
}
ON_REQUEST = {"Prometheus text, 76,000 samples a request": ("Prometheus text", wire.prometheus_text, 4096)}


def run(folder, only=""):
    ports = wire.busy_cluster(GPUS).advance(60 * MINUTES)["ports"].sort("time", "device", "port")
    ports = ports.with_columns(pl.col("time").dt.truncate("1ms"))
    samples, trees = wire.sample_count(ports), releases(folder)
    table("input", "server", "million samples per CPU second", "Tailwatch is")
    for load, (protocol, encode, rows) in (LOADS | ON_REQUEST if only else LOADS).items():
        if only not in load:
            continue
        bodies, here = [encode(part) for part in ports.iter_slices(rows)], folder / load
        contenders = [
            *(servers.tailwatch(here / name, env=env, name=name) for name, env in trees.items()),
            *(servers.victoria_metrics(here / str(n), program) for n, program in enumerate(servers.peer_programs())),
        ]
        rates = []
        for contender in contenders:
            with contender as server:
                rates.append(_rate(server, protocol, bodies, samples))
            row(load, server.name, f"{rates[-1] / 1e6:.2f}", f"{rates[0] / rates[-1]:.2f}x")


def _rate(server, protocol, bodies, samples):
    before = server.cpu_seconds()
    server.send(protocol, bodies)
    server.settle()
    spent = server.cpu_seconds() - before
    stored = server.port_samples()
    require(stored == samples, f"{server.name} stored {stored:,} of {samples:,} samples")
    return samples / spent
