"""Bytes per port sample once sealed, beside VictoriaMetrics after a forced merge. Both count their indexes."""

import numpy as np
import polars as pl

from benchmarks import servers, wire
from benchmarks.measure import require, row, table
from tests.support.rows import ordered
from tests.support.service import open_service

GPUS, HOURS = 128, 2


def run(folder):
    ports = wire.busy_cluster(GPUS).advance(3600 * HOURS)["ports"].with_columns(pl.col("time").dt.truncate("1ms"))
    table("input", "server", "bytes per sample", "Tailwatch is")
    for name, rows in (("one row a port", ports), ("one counter a message", _each_with_its_own_time(ports))):
        rows = rows.sort("time")
        samples, bodies = wire.sample_count(rows), [wire.line_protocol(part) for part in rows.iter_slices(50_000)]
        with servers.tailwatch(folder / name) as server:
            server.send("line protocol", bodies)
        ours = server.sealed_bytes() / samples
        with open_service(server.folder / "data") as service:
            require(ordered(service.store.read("ports")).equals(ordered(rows)), "sealing changed the rows")
        row(name, "Tailwatch", f"{ours:.2f}", "")
        for number, program in enumerate(servers.peer_programs()):
            with servers.victoria_metrics(folder / f"{name} {number}", program) as peer:
                peer.send("line protocol", bodies)
                require(peer.port_samples() == samples, f"{peer.name} lost samples")
                peer.compact()
            theirs = peer.sealed_bytes() / samples
            row("", peer.name, f"{theirs:.2f}", f"{ours / theirs:.2f}x")


def _each_with_its_own_time(ports):
    """As an Arista switch sends them: each counter alone, a few milliseconds after the one before."""
    random, empty = np.random.default_rng(0), ports.clear()
    parts = [
        ports.select("time", "device", "port", name)
        .with_columns(
            pl.col("time") + pl.Series(3000 * number + random.choice([0, 1000], ports.height)).cast(pl.Duration("us"))
        )
        .drop_nulls(name)
        for number, name in enumerate(wire.reported(ports))
    ]
    return pl.concat([empty, *parts], how="diagonal")
