"""The records that every input decodes to. This is the only place where their columns are written down."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Literal

import polars as pl

RecordName = Literal[
    "ports", "collectives", "gpus", "timings", "changes", "settings", "placements", "links", "latencies",
    "dumps", "messages",
]  # fmt: skip
Records = dict[RecordName, pl.DataFrame]

TIME = pl.Datetime("us", "UTC")
TEXT, INTEGER, COUNTER, REAL, FLAG = pl.String(), pl.Int64(), pl.UInt64(), pl.Float64(), pl.Boolean()

UNKNOWN_JOB = UNKNOWN_HOST = "unknown"
# The setting of a benchmark run that went wrong, and its values, the gravest first.
OUTCOME = "outcome"
RunFault = Literal["no results", "one rank", "copies", "crashed", "cut short", "bad rows", "wrong values"]
RUN_FAULTS: Mapping[RunFault, str] = {
    "no results": "has no results: it failed or hung",
    "one rank": "ran on one rank, and so used no network",
    "copies": "ran as separate copies, as a build without MPI does",
    "crashed": "failed before its end",
    "cut short": "stops before its largest size",
    "bad rows": "has rows that cannot be read",
    "wrong values": "computed wrong values",
}
IN_PLACE = "in-place"
OPERATIONS = ("AllReduce", "AllGather", "ReduceScatter", "AllToAll", "Broadcast", "Reduce", "SendRecv", "Unknown")

PORT_KEY = ("device", "port", "queue")
# `fec_codewords` are those that had N symbol errors, in the queue `binN`.
PORT_COUNTERS = (
    "tx_bytes", "rx_bytes", "pause_rx_frames", "pause_tx_frames", "pause_rx_us", "pause_tx_us", "pfc_watchdog",
    "ecn_marked", "cnp_rx", "cnp_tx", "drops", "rx_errors", "crc_errors", "symbol_errors", "fec_corrected",
    "fec_uncorrected", "retransmits", "xmit_wait", "link_flaps", "fec_codewords",
)  # fmt: skip
PORT_GAUGES: Mapping[str, pl.DataType] = {
    "queue_bytes": INTEGER,
    "queue_peak_bytes": INTEGER,
    "link_up": INTEGER,
    "speed_gbps": REAL,
    "mtu": INTEGER,
    "rx_power_dbm": REAL,
    "tx_power_dbm": REAL,
    # Bit error rates before and after FEC.
    "raw_ber": REAL,
    "effective_ber": REAL,
}
PORT_METRICS = (*PORT_COUNTERS, *PORT_GAUGES)
GPU_RATIOS = ("util", "sm_active", "tensor_active", "dram_active")
# Uncorrectable errors since the last reset, the rows remapped for such errors, and two flags.
GPU_MEMORY = ("ecc_uncorrected", "remapped_rows", "remap_failed", "remap_pending")
GPU_METRICS = (*GPU_RATIOS, "sm_clock_mhz", "power_w", "temp_c", "xid", "throttle_reasons", *GPU_MEMORY)


@dataclass(frozen=True)
class Record:
    """One record's columns. A null cell means "not reported", never zero."""

    name: RecordName
    schema: Mapping[str, pl.DataType]
    required: tuple[str, ...]
    time_column: str = "time"
    # Cells that are reported independently: one sample's metrics may arrive in several rows.
    metrics: tuple[str, ...] = ()
    # Cells that one sending of a row may have and another lack. They do not make it a new row.
    details: tuple[str, ...] = ()

    def empty(self) -> pl.DataFrame:
        return pl.DataFrame(schema=dict(self.schema))

    def conform(self, frame: pl.DataFrame) -> pl.DataFrame:
        """Give already valid rows every column of the record, in its order and type."""
        if frame.is_empty():
            return self.empty()
        present = frame.schema
        return frame.with_columns(
            pl.col(name).cast(dtype) if name in present else pl.lit(None, dtype).alias(name)
            for name, dtype in self.schema.items()
            if present.get(name) != dtype
        ).select(list(self.schema))


PORTS = Record(
    "ports",
    {"time": TIME, **dict.fromkeys(PORT_KEY, TEXT), **dict.fromkeys(PORT_COUNTERS, COUNTER), **PORT_GAUGES},
    required=("time", "device", "port"),
    metrics=PORT_METRICS,
)
COLLECTIVES = Record(
    "collectives",
    {
        "time": TIME,
        "job": TEXT,
        "op": TEXT,
        "duration_us": REAL,
        "bytes": INTEGER,
        "comm": TEXT,
        "seq": INTEGER,
        "rank": INTEGER,
        "nranks": INTEGER,
        "host": TEXT,
        "gpu": INTEGER,
        "algo": TEXT,
        "proto": TEXT,
        "pid": INTEGER,
        # One benchmark run. Its rows are means over iterations and ranks.
        "run": TEXT,
        # What sets a benchmark's measurements of one size apart, unless it is the default: "half max in-place".
        "variant": TEXT,
        # A benchmark's 99th percentile over its iterations, where it timed them one by one.
        "p99_us": REAL,
        # The source named no job, so a placement that covers the row overrules `job`.
        "job_guessed": FLAG,
        # The source says only when the row was written, not when the collective ran.
        "time_guessed": FLAG,
    },
    required=("time", "job", "op", "duration_us"),
)
GPUS = Record(
    "gpus",
    {
        "time": TIME,
        "host": TEXT,
        "gpu": INTEGER,
        "job": TEXT,
        **dict.fromkeys((*GPU_RATIOS, "sm_clock_mhz", "power_w", "temp_c"), REAL),
        "xid": INTEGER,
        # NVML's bit mask of reasons for a lowered clock.
        "throttle_reasons": INTEGER,
        "uuid": TEXT,
        # The MIG instance or partition; empty means the whole GPU.
        "instance": TEXT,
        **dict.fromkeys(GPU_MEMORY, INTEGER),
    },
    required=("time", "host", "gpu"),
    metrics=GPU_METRICS,
)
TIMINGS = Record(
    "timings",
    {
        "time": TIME,
        "job": TEXT,
        "name": TEXT,
        "duration_us": REAL,
        "rank": INTEGER,
        "host": TEXT,
        "seq": INTEGER,
        **dict.fromkeys(("compute_us", "comm_us", "idle_us"), REAL),
        # As for collectives, and false where the job is from the file's name.
        "job_guessed": FLAG,
        # Samples or tokens in one step.
        "work": REAL,
        # All of the job's GPUs, where its log says.
        "gpus": INTEGER,
        # The model's size, by whichever count its log prints. It tells one workload from another.
        "parameters": INTEGER,
    },
    required=("time", "job", "name", "duration_us"),
    details=("work", "gpus", "parameters"),
)
CHANGES = Record(
    "changes",
    {"time": TIME, **dict.fromkeys(("kind", "scope", "from", "to", "note"), TEXT)},
    required=("time", "kind", "scope"),
)
SETTINGS = Record(
    "settings",
    {"time": TIME, **dict.fromkeys(("device", "key", "value", "port", "run"), TEXT)},
    required=("time", "device", "key", "value"),
)
PLACEMENTS = Record(
    "placements",
    {
        "job": TEXT,
        "host": TEXT,
        "start": TIME,
        "end": TIME,
        "gpu": INTEGER,
        "run": TEXT,
        # How many of the host's GPUs the job holds, for a source that does not say which.
        "gpus": INTEGER,
        # What its owner calls the job. Runs of the same work tend to share it.
        "name": TEXT,
        # How it ended, in Slurm's words: COMPLETED, FAILED, NODE_FAIL, TIMEOUT, CANCELLED, OUT_OF_MEMORY...
        "state": TEXT,
        # From a job's own log: the process's rank, and how many ranks the job has at least.
        **dict.fromkeys(("rank", "nranks"), INTEGER),
        # Its source will send its end, so another job on its host does not end it.
        "polled": FLAG,
        # A series vouches for it, so its end says only that no later sample did.
        "sampled": FLAG,
    },
    required=("job", "host", "start"),
    time_column="start",
    details=("gpus", "sampled"),
)
LINKS = Record(
    "links",
    {
        **dict.fromkeys(("a_device", "a_port", "b_device", "b_port"), TEXT),
        "time": TIME,
        "speed_gbps": REAL,
        "rail": TEXT,
        "plane": TEXT,
        "gpu": INTEGER,
        **dict.fromkeys(("cable", "optic", "rack"), TEXT),
        # "seen" for a discovered list, "streamed" for LLDP among counters, and "planned" or empty for a plan.
        "origin": TEXT,
        # Lanes of an InfiniBand link.
        "width": INTEGER,
        # The speed that both ends support, where discovery says.
        "capable_gbps": REAL,
        # A kind is "switch" or "host", where the source says.
        **dict.fromkeys(("a_kind", "b_kind", "a_guid", "b_guid"), TEXT),
    },
    required=("a_device", "a_port", "b_device", "b_port"),
)
# An inference server's histograms, a row for each bound. Counts and sums are cumulative, as the server keeps them.
LATENCIES = Record(
    "latencies",
    {
        "time": TIME,
        # The model that is served.
        "job": TEXT,
        # first_token, inter_token, per_token, request, queue, prefill or decode; or PROMPT_TOKENS.
        "name": TEXT,
        "host": TEXT,
        # vllm, sglang, trtllm, dynamo, triton...
        "server": TEXT,
        # The process, and the other labels that tell its series apart.
        "replica": TEXT,
        "labels": TEXT,
        # `count` is of those that took at most this long. The row without a bound has them all, and their sum.
        "le_us": REAL,
        "count": COUNTER,
        "sum_us": REAL,
        # When the counting began, where the source says.
        "start": TIME,
    },
    required=("time", "job", "name"),
    metrics=("count", "sum_us"),
)
# Among `latencies`, a plain count that tells longer prompts from slower service.
PROMPT_TOKENS = "prompt_tokens"
# A call's `state`. One that `returned` may have ended in an error. A `damaged` dump has no calls.
WAITING, FINISHED, RETURNED, DAMAGED = "waiting", "finished", "returned", "damaged"
DUMPS = Record(
    "dumps",
    {
        # The latest call in the rank's dump. Null where the dump holds none.
        "time": TIME,
        "job": TEXT,
        "rank": INTEGER,
        "host": TEXT,
        "comm": TEXT,
        # The group's ranks, as `formats.ranks.ranks_text` writes them.
        "members": TEXT,
        "state": TEXT,
        "seq": INTEGER,
        "call": TEXT,
        # The input's size and type, for a call in which all ranks must agree on them.
        "shape": TEXT,
        # The other rank of a send or a receive, or -1 where it is unknown.
        "peer_rank": INTEGER,
        # Its place among the rank's calls, in all groups.
        "place": INTEGER,
        "entered": TIME,
        "timeout_us": REAL,
        "job_guessed": FLAG,
    },
    required=("job", "rank", "comm", "state"),
)
# A message's `time_basis`, where its log did not give a whole date.
NO_YEAR, ARRIVAL = "no year", "arrival"
MESSAGES = Record(
    "messages",
    {
        # A line without a time has that of the last line with one. Null for a kernel's line with only an uptime.
        "time": TIME,
        **dict.fromkeys(("job", "kind", "text", "host"), TEXT),
        # `rank` is within the job, and `group_rank` within `comm`.
        **dict.fromkeys(("gpu", "pid", "rank", "group_rank", "nranks", "seq"), INTEGER),
        # An XID, an exit code or a completion's status.
        "code": INTEGER,
        **dict.fromkeys(("comm", "call", "shape", "port", "peer", "pci", "time_basis"), TEXT),
        # The time is a neighbouring line's, and so may be by another host's clock.
        "time_guessed": FLAG,
        "waited_us": REAL,
        # The name of a kernel log that does not name its host.
        "file": TEXT,
        "job_guessed": FLAG,
    },
    required=("job", "kind", "text"),
)

RECORDS: Mapping[RecordName, Record] = {
    record.name: record
    for record in (PORTS, COLLECTIVES, GPUS, TIMINGS, CHANGES, SETTINGS, PLACEMENTS, LINKS, LATENCIES, DUMPS, MESSAGES)
}
# Samples grow with time and expire. The other records are few, describe the cluster, and are read whole.
SAMPLE_RECORDS: tuple[RecordName, ...] = ("ports", "collectives", "gpus", "timings", "latencies")


def concat_records(parts: Iterable[Mapping[RecordName, pl.DataFrame]]) -> Records:
    """Stack conformed frames, record by record, leaving out the records that have no rows."""
    frames: dict[RecordName, list[pl.DataFrame]] = {}
    for part in parts:
        for name, frame in part.items():
            if not frame.is_empty():
                frames.setdefault(name, []).append(frame)
    return {name: pl.concat(stack) for name, stack in frames.items()}
