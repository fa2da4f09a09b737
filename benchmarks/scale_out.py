"""Workers and S3 against the single process, on real Kafka and SeaweedFS, with a simulated cluster. Ports come as
gnmic events of ten values, collectives as 100 Inspector lines a message, and the rest as CSV. A sample is one counter's
or gauge's value, or one rank's collective."""

import random
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from functools import partial

import polars as pl

from benchmarks import servers, wire
from benchmarks.measure import cpu_seconds, memory_mib, require, row, table
from tailwatch.archive.commits import CommitLog
from tailwatch.demo.simulator import Fault
from tailwatch.store.sealing import seal_everything
from tailwatch_pipelines.records import GPU_METRICS, SAMPLE_RECORDS, concat_records
from tests.scale_out.archives import bucket_of
from tests.scale_out.cluster import wait_until_shared, worker
from tests.support.kafka import Broker
from tests.support.programs import wait_for
from tests.support.s3 import S3Server, archive_environment
from tests.support.service import open_service, store_records

GPUS, FLEET_GPUS = 4096, 100_000
SECONDS, TURN_SECONDS = 240, 60
PARTITIONS, WORKERS, LINES_A_MESSAGE = 4, 2, 100
STORMS, STORM_PERIOD_SECONDS, STORM_SECONDS, ALERT_GPUS = 5, 300, 60, 32
PROBES, PROBE_SECONDS = 21, 10
LONGEST_WAIT_SECONDS = 900


def run(folder, only=None):
    """`only` is `cost` or `delay`."""
    require(only in (None, "cost", "delay"), "write scale_out, scale_out=cost or scale_out=delay")
    (folder / "kafka").mkdir()
    broker, s3 = Broker(folder / "kafka"), S3Server(folder / "s3")
    try:
        broker.start()
        s3.start()
        if only != "delay":
            _costs(folder, broker, s3, GPUS)
        if only != "cost":
            _delays(folder, broker, s3)
    finally:
        broker.stop()
        s3.stop()


def _costs(folder, broker, s3, gpus):
    simulator = wire.busy_cluster(gpus, hours_ago=1, jobs=8, faults=[Fault("pfc_storm", 180, host=5, severity=0.9)])
    turns = [simulator.advance(TURN_SECONDS) for _ in range(SECONDS // TURN_SECONDS)]
    records, messages = concat_records(turns), [message for turn in turns for message in _messages(turn)]
    rows = {name: records[name].height for name in SAMPLE_RECORDS if name in records}
    samples = rows["ports"] * len(wire.OPENCONFIG) + rows["collectives"] + rows.get("timings", 0)
    samples += sum(records["gpus"][name].count() for name in GPU_METRICS)
    scale = FLEET_GPUS / gpus / SECONDS

    def show(part, seconds):
        row(part, f"{seconds / samples * 1e6:.2f}", f"{seconds * scale:.1f}")

    print(f"\n{gpus:,} GPUs for {SECONDS} s: {samples:,} samples in {len(messages):,} messages; rows: {rows}")
    table("part", "CPU µs per sample", f"cores at {FLEET_GPUS:,} GPUs, projected")
    single = _single_seconds(folder, broker, messages, rows)
    show("**single process**: ingest and analysis", single)
    archive = s3.options()
    workers, service, server, worker_mib = _scaled_seconds(folder, broker, s3, archive, messages, rows)
    show(f"**{WORKERS} workers and the service**: {(workers + service) / single:.2f} times that", workers + service)
    show(f"the workers, of {worker_mib:,.0f} MiB each", workers)
    show("the service", service)
    show("the S3 server, besides", server)
    with open_service(folder / "stages", archive=archive) as heir:
        heir.archive.attach(take_over=True)
        show("the service's following alone", _spent(lambda: _follow_all(heir, rows)))
        show("its compaction alone", _spent(lambda: (seal_everything(heir.store), heir.archive.publish())))
        with heir.store.database.reading() as session:
            sealed_bytes = session.value("SELECT sum(bytes) FROM segments")
    show(f"its analysis alone, {TURN_SECONDS} s a turn", _analysis_seconds(folder / "local", turns))
    print(
        f"\nAt {FLEET_GPUS:,} GPUs, projected: {samples * scale:,.0f} samples, {sum(rows.values()) * scale:,.0f} rows "
        f"and {sum(map(len, messages)) * scale / 1e6:,.0f} MB of messages a second; "
        f"{sealed_bytes * scale * 86400 / 1e9:,.0f} GB a day in the archive ({sealed_bytes / samples:.2f} B a sample)."
    )


def _single_seconds(folder, broker, messages, rows):
    topic = broker.create_topic(partitions=PARTITIONS)
    with servers.tailwatch(folder / "single", "--kafka", broker.servers, "--topic", topic) as server:
        wait_for(lambda: server.status()["transports"].get("kafka", {}).get("lag") == 0)
        return _seconds_to_take_in(broker, topic, messages, rows, server, [server.pid])[0]


def _scaled_seconds(folder, broker, s3, archive, messages, rows):
    with _scaled(folder / "scaled", broker, archive) as (server, topic, workers):
        pids = [server.pid, s3.process.pid, *(one.pid for one in workers)]
        service, store, *each = _seconds_to_take_in(broker, topic, messages, rows, server, pids)
        require(sum(p.offset for p in CommitLog(bucket_of(archive)).newest()[1].values()) == len(messages), "offsets")
        return sum(each), service, store, max(memory_mib(one.pid) for one in workers)


def _seconds_to_take_in(broker, topic, messages, rows, server, pids):
    before = [cpu_seconds(pid) for pid in pids]
    broker.produce(topic, messages, max_batch_size=2**19, max_request_size=2**21)
    deadline = time.monotonic() + LONGEST_WAIT_SECONDS
    while not rows.items() <= (stored := server.status()["rows"]).items():
        require(time.monotonic() < deadline, f"sent {rows}, stored {stored}")
        time.sleep(1)
    server.settle()
    return [cpu_seconds(pid) - earlier for pid, earlier in zip(pids, before, strict=True)]


def _follow_all(service, rows):
    while not rows.items() <= service.store.row_counts().items():
        service.archive.follow()
        require(not service.problems(), service.problems())


def _analysis_seconds(folder, turns):
    costs = []
    with open_service(folder) as service:
        for records in turns:
            store_records(service, records)
            costs.append(_spent(service.monitor.catch_up))
    # The first turn also reads the cabling, which a running service does not.
    return statistics.mean(costs[1:]) * len(turns)


def _delays(folder, broker, s3):
    """Both deployments read one topic, so that they meet the same messages and the same load on the machine."""
    table("from Kafka's answer, s", "times", "single: median", "workers and S3: median", "added: median", "range")
    ends = [PROBES * PROBE_SECONDS + STORM_SECONDS + STORM_PERIOD_SECONDS * number for number in range(STORMS)]
    storms = [Fault("pfc_storm", end - STORM_SECONDS, end, host=n % 4, severity=0.9) for n, end in enumerate(ends)]
    simulator, phases, sent = wire.busy_cluster(ALERT_GPUS, jobs=1, faults=storms), random.Random(0), 0
    with (
        _scaled(folder / "delay-scaled", broker, s3.options()) as (scaled, topic, _),
        servers.tailwatch(folder / "delay-single", "--kafka", broker.servers, "--topic", topic) as single,
    ):

        def send(seconds, has_arrived):
            nonlocal sent
            records = simulator.advance(seconds)
            time.sleep(phases.random())
            broker.produce(topic, _messages(records))
            sent += records["ports"].height
            with ThreadPoolExecutor() as pool:
                return list(pool.map(partial(_seconds_until, has_arrived), (single, scaled)))

        def is_stored(server):
            return server.status()["rows"]["ports"] == sent

        # The first also waits for the consumers to start.
        _show_delays("to the store", [send(PROBE_SECONDS, is_stored) for _ in range(PROBES)][1:])
        alerted = []
        for storm in storms:
            if alerted:
                send(STORM_PERIOD_SECONDS - STORM_SECONDS, is_stored)
            single.settle()
            scaled.settle()
            since = simulator.time_at(storm.start) - timedelta(seconds=STORM_SECONDS)
            alerted.append(send(STORM_SECONDS, partial(_has_incident_alert, since=since)))
        _show_delays("to the alert", alerted)


def _seconds_until(condition, server):
    started = time.monotonic()
    wait_for(lambda: condition(server), LONGEST_WAIT_SECONDS)
    return time.monotonic() - started


def _show_delays(name, pairs):
    added = [scaled - single for single, scaled in pairs]
    single, scaled = (f"{statistics.median(delays):.1f}" for delays in zip(*pairs, strict=True))
    row(name, len(pairs), single, scaled, f"{statistics.median(added):+.1f}", f"{min(added):+.1f} to {max(added):+.1f}")


def _has_incident_alert(server, since):
    alerts = server.client.get("/api/v1/alerts", params={"kind": "incident"}).raise_for_status().json()["items"]
    return any(alert["start"] >= f"{since:%Y-%m-%dT%H:%M:%S}" for alert in alerts)


def _messages(records):
    lines = wire.inspector_lines(records["collectives"].sort("time"))
    messages = wire.gnmic_events(records["ports"].sort("time"), one_value=False)
    messages += [b"\n".join(lines[at : at + LINES_A_MESSAGE]) for at in range(0, len(lines), LINES_A_MESSAGE)]
    for name in sorted(records.keys() - {"ports", "collectives"}):
        used = records[name].select(pl.col(column.name) for column in records[name] if column.count())
        messages[:0] = [part.write_csv().encode() for part in used.iter_slices(2000)]
    return messages


@contextmanager
def _scaled(folder, broker, archive):
    folder.mkdir()
    topic, env = broker.create_topic(partitions=PARTITIONS), archive_environment(archive)
    with ExitStack() as stack:
        workers = [stack.enter_context(worker(folder / f"worker{n}.log", broker, topic, env)) for n in range(WORKERS)]
        server = stack.enter_context(servers.tailwatch(folder, env=env))
        wait_until_shared(workers, PARTITIONS)
        yield server, topic, workers


def _spent(work):
    started = time.process_time()
    work()
    return time.process_time() - started
