"""Samples per CPU second of each counter decoder, on simulated busy ports.

    POLARS_MAX_THREADS=1 .venv/bin/python benchmarks/decoders.py [--only TEXT] [--ports N]

Each body goes through `registry.decode`, with its checks of limits: once with its format named, as a write route does,
and once to be detected. Every series is met before the clock starts; "first sight" is the rate of that first pass.
"""

import argparse
import io
import json
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import groupby

import cramjam
import numpy as np
import polars as pl
from opentelemetry.proto.metrics.v1.metrics_pb2 import MetricsData

from tailwatch_pipelines.formats import registry
from tailwatch_pipelines.formats.base import Context
from tailwatch_pipelines.formats.counters.write_request import REQUESTS
from tailwatch_pipelines.formats.options import CounterOptions
from tailwatch_pipelines.records import PORT_METRICS

# A counter's name in the records and in OpenConfig, and its mean increase in a step.
COUNTERS = [
    ("tx_bytes", "out-octets", 3e11),
    ("rx_bytes", "in-octets", 3e11),
    ("pause_rx_frames", "in-mac-pause-frames", 300),
    ("pause_tx_frames", "out-mac-pause-frames", 300),
    ("ecn_marked", "ecn-marked-pkts", 5e4),
    ("drops", "out-discards", 0.1),
    ("rx_errors", "in-errors", 0.01),
    ("crc_errors", "in-crc-errors", 0.01),
    ("symbol_errors", "in-symbol-error", 0.01),
    ("fec_corrected", "fec-corrected-blocks", 2e3),
    ("fec_uncorrected", "fec-uncorrectable-blocks", 0.01),
    ("link_flaps", "carrier-transitions", 0.001),
]
BODY_SAMPLES = (2_004, 10_008, 98_304)
STEPS, ROUNDS = 4, 5


@dataclass(frozen=True)
class Sample:
    time_ms: int
    device: str
    port: str
    name: str
    leaf: str
    value: int


def simulate(ports: int) -> list[Sample]:
    random = np.random.default_rng(1)
    rates = np.array([rate for _, _, rate in COUNTERS])
    totals = random.poisson(rates * 1_000, (ports, len(rates))) + random.poisson(
        rates, (STEPS, ports, len(rates))
    ).cumsum(0)
    return [
        Sample(
            1_750_000_000_000 + 10_000 * step + port // 64,
            f"leaf{port // 64}",
            f"Ethernet{port % 64}",
            name,
            leaf,
            value,
        )
        for step in range(STEPS)
        for port in range(ports)
        for (name, leaf, _), value in zip(COUNTERS, totals[step, port].tolist(), strict=True)
    ]


def by_port(samples: list[Sample]) -> Iterator[list[Sample]]:
    return (list(row) for _, row in groupby(samples, lambda one: (one.time_ms, one.device, one.port)))


def line_protocol(samples: list[Sample]) -> bytes:
    return "".join(
        f"ports,device={row[0].device},port={row[0].port} {','.join(f'{one.name}={one.value}i' for one in row)} "
        f"{row[0].time_ms}000000\n"
        for row in by_port(samples)
    ).encode()


def prometheus_text(samples: list[Sample]) -> bytes:
    ordered = sorted(samples, key=lambda one: one.name)
    return "".join(
        f'ports_{one.name}{{device="{one.device}",port="{one.port}"}} {one.value} {one.time_ms}\n' for one in ordered
    ).encode()


def remote_write(samples: list[Sample], version: int) -> bytes:
    request, symbols = REQUESTS[version](), {b"": 0}
    # A sender's shards mix the series.
    for position in np.random.default_rng(2).permutation(len(samples)).tolist():
        one, series = samples[position], request.timeseries.add()
        labels = {"__name__": one.name, "device": one.device, "instance": f"{one.device}:9804", "job": "fabric"}
        for name, value in (labels | {"port": one.port}).items():
            if version == 1:
                series.labels.add(name=name.encode(), value=value.encode())
            else:
                series.labels_refs.extend(symbols.setdefault(text.encode(), len(symbols)) for text in (name, value))
        series.samples.add(value=one.value, timestamp=one.time_ms)
    if version == 2:
        request.symbols.extend(symbols)
    return bytes(cramjam.snappy.compress_raw(request.SerializeToString()))


def gnmic_events(rows: Iterator[list[Sample]]) -> bytes:
    events = (
        {
            "name": "fabric",
            "timestamp": row[0].time_ms * 10**6,
            "tags": {"interface_name": row[0].port, "source": f"{row[0].device}:6030", "subscription-name": "fabric"},
            "values": {f"/interfaces/interface/state/counters/{one.leaf}": one.value for one in row},
        }
        for row in rows
    )
    return "".join(json.dumps(event, separators=(",", ":")) + "\n" for event in events).encode()


def otlp(samples: list[Sample]) -> bytes:
    request = MetricsData()
    ordered = sorted(samples, key=lambda one: (one.device, one.name))
    for device, of_device in groupby(ordered, lambda one: one.device):
        resource = request.resource_metrics.add()
        resource.resource.attributes.add(key="host.name").value.string_value = device
        scope = resource.scope_metrics.add()
        for name, of_name in groupby(of_device, lambda one: one.name):
            points = scope.metrics.add(name=name).gauge.data_points
            for one in of_name:
                point = points.add(time_unix_nano=one.time_ms * 10**6, as_int=one.value)
                point.attributes.add(key="interface").value.string_value = one.port
    return request.SerializeToString()


ENCODERS: dict[str, Callable[[list[Sample]], bytes]] = {
    "line protocol": line_protocol,
    "Prometheus text": prometheus_text,
    "remote write 1.0": lambda samples: remote_write(samples, 1),
    "remote write 2.0": lambda samples: remote_write(samples, 2),
    "gnmic, 12 values an event": lambda samples: gnmic_events(by_port(samples)),
    "gnmic, 1 value an event": lambda samples: gnmic_events([one] for one in samples),
    "OTLP protobuf": otlp,
}


def cpu_seconds(work: Callable[[bytes], object], bodies: list[bytes], rounds: int = ROUNDS) -> float:
    """The best of some rounds, as other load on the machine only ever adds."""
    spent = []
    for _ in range(rounds):
        start = time.process_time()
        for body in bodies:
            work(body)
        spent.append(time.process_time() - start)
    return min(spent)


def measure(name: str, samples: list[Sample], body_samples: int) -> str:
    bodies = [ENCODERS[name](samples[at : at + body_samples]) for at in range(0, len(samples), body_samples)]
    # Other options mean another cache, so each measurement starts with none.
    context = Context(datetime.now(UTC), counters=CounterOptions(cached_series=2_000_000 + body_samples))
    first_step = bodies[: max(1, len(bodies) // STEPS)]
    format = registry.detect(bodies[0])
    cold = cpu_seconds(lambda body: registry.decode(body, context, format), first_step, rounds=1)
    rows = pl.concat(registry.decode(body, context).records["ports"] for body in bodies)
    if (cells := sum(rows[metric].count() for metric in PORT_METRICS)) != len(samples):
        raise SystemExit(f"{name}: {cells:,} of {len(samples):,} samples were decoded")
    warm = cpu_seconds(lambda body: registry.decode(body, context, format), bodies)
    detected = cpu_seconds(lambda body: registry.decode(body, context), bodies)
    share = ""
    if name.startswith("gnmic"):
        bare = cpu_seconds(lambda body: pl.read_ndjson(io.BytesIO(body)), bodies)
        share = f"{bare / warm:.0%}"
    first_sight = min(len(samples), len(first_step) * body_samples) / cold
    rates = " | ".join(f"{rate / 1e6:.2f}" for rate in (len(samples) / warm, len(samples) / detected, first_sight))
    return f"| {name} | {body_samples:,} | {rates} | {share} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", default="", help="measure only the formats whose name holds this")
    parser.add_argument("--ports", type=int, default=2_048)
    arguments = parser.parse_args()
    samples = simulate(arguments.ports)
    print("| format | samples a body | million samples per CPU s | detected | first sight | of a bare polars parse |")
    print("|---|---|---|---|---|---|")
    for name in ENCODERS:
        for body_samples in BODY_SAMPLES if arguments.only in name else ():
            print(measure(name, samples, body_samples), flush=True)


if __name__ == "__main__":
    main()
