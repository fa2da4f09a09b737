"""Simulated records as the bytes that collectors send."""

import io
import struct
from datetime import UTC, datetime, timedelta
from functools import cache

import cramjam
import polars as pl

from tailwatch.demo.simulator import Fabric, Scenario, Simulator, steady_jobs
from tailwatch_pipelines.records import PORT_METRICS

OPENCONFIG = {
    "tx_bytes": "out-octets", "rx_bytes": "in-octets", "pause_rx_frames": "in-mac-pause-frames",
    "pause_tx_frames": "out-mac-pause-frames", "ecn_marked": "ecn-marked-pkts", "drops": "out-discards",
    "rx_errors": "in-errors", "crc_errors": "in-crc-errors", "fec_corrected": "fec-corrected-blocks",
    "fec_uncorrected": "fec-uncorrectable-blocks",
}  # fmt: skip


def busy_cluster(gpus, hours_ago=3, jobs=4, **scenario):
    """It starts on the hour, recently enough for any peer to accept its samples."""
    fabric = Fabric.of_size(gpus)
    start = datetime.now(UTC).replace(minute=0, second=0, microsecond=0) - timedelta(hours=hours_ago)
    return Simulator(Scenario(fabric, steady_jobs(fabric, jobs), start=start, **scenario))


def reported(ports):
    return [name for name in PORT_METRICS if ports[name].count()]


def sample_count(ports):
    return sum(ports[name].count() for name in PORT_METRICS)


def one_sample_a_row(ports):
    long = ports.with_row_index().unpivot(reported(ports), index=["index", "time", "device", "port"])
    return long.drop_nulls("value").sort("index", maintain_order=True)


def line_protocol(ports):
    fields = [pl.format(name + ("={}i" if ports[name].dtype.is_integer() else "={}"), name) for name in reported(ports)]
    fields = pl.concat_str(fields, separator=",", ignore_nulls=True)
    return lines(ports, pl.format("ports,device={},port={} {} {}", "device", "port", fields, _epoch("ns")))


def prometheus_text(ports):
    value = pl.col("value").cast(pl.String).str.strip_suffix(".0")
    line = pl.concat_str(
        pl.lit("ports_"), "variable", pl.lit('{device="'), "device", pl.lit('",port="'), "port", pl.lit('"} '),
        value, pl.lit(" "), _epoch("ms"),
    )  # fmt: skip
    return lines(one_sample_a_row(ports).sort("variable", maintain_order=True), line)


def remote_write(ports):
    samples = one_sample_a_row(ports).select("variable", "device", "port", "value", _epoch("ms"))
    series = [
        _field(1, _labels(name, device, port) + _field(2, b"\x09" + struct.pack("<d", value) + b"\x10" + _varint(ms)))
        for name, device, port, value, ms in samples.iter_rows()
    ]
    return bytes(cramjam.snappy.compress_raw(b"".join(series)))


def gnmic_events(ports, one_value):
    """One message a port and time, or one a counter, as Kafka gets them with `split-events`."""
    leaves = {f"/interfaces/interface/state/counters/{leaf}": pl.col(name) for name, leaf in OPENCONFIG.items()}
    ports = ports.with_columns(pl.col(list(OPENCONFIG)).fill_null(0))
    tags = pl.struct(interface_name="port", source=pl.format("{}:6030", "device"))
    events = [
        pl.struct(name=pl.lit("fabric"), timestamp=_epoch("ns"), tags=tags, values=pl.struct(**values))
        for values in ([{path: cell} for path, cell in leaves.items()] if one_value else [leaves])
    ]
    return _messages(ports, pl.concat_list(event.struct.json_encode() for event in events).explode())


def inspector_lines(collectives):
    gathers = pl.col("op").is_in(["AllGather", "ReduceScatter"])
    start, duration = _epoch("us"), pl.col("duration_us").round().cast(pl.Int64)
    line = pl.struct(
        header=pl.struct(id="comm", rank="rank", n_ranks="nranks", nnodes="nranks"),
        metadata=pl.struct(
            inspector_output_format_version=pl.lit("v4.0"), rec_mechanism=pl.lit("nccl_profiler_interface"),
            dump_timestamp_us=start + duration, hostname="host", pid=pl.col("gpu") + 1000,
        ),
        coll_perf=pl.struct(
            coll="op", coll_sn="seq", coll_exec_time_us=duration, coll_timing_source=pl.lit("kernel_gpu"),
            coll_msg_size_bytes=pl.when(gathers).then(pl.col("bytes") // pl.col("nranks")).otherwise("bytes"),
            event_trace_ts=pl.struct(coll_start_ts=start, coll_stop_ts=start + 5),
        ),
    )  # fmt: skip
    return _messages(collectives, line.struct.json_encode())


def parquet_bodies(records, most_rows=50_000):
    for rows in records.values():
        for part in rows.select(column.name for column in rows if column.count()).iter_slices(most_rows):
            part.write_parquet(body := io.BytesIO())
            yield body.getvalue()


def lines(rows, line):
    return rows.select(line.str.join("\n")).item().encode() + b"\n"


def _messages(rows, text):
    return rows.select(text.cast(pl.Binary)).to_series().to_list()


def _epoch(unit):
    return pl.col("time").dt.epoch(unit)


@cache
def _labels(name, device, port):
    labels = {"__name__": f"ports_{name}", "device": device, "port": port}
    return b"".join(_field(1, _field(1, key.encode()) + _field(2, value.encode())) for key, value in labels.items())


def _field(number, payload):
    return bytes([number << 3 | 2]) + _varint(len(payload)) + payload


@cache
def _varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)
