"""The rows round an onset, read once for all the jobs that share it."""

from collections.abc import Callable, Sequence
from datetime import datetime, timedelta
from typing import TypeVar

import polars as pl

from tailwatch_pipelines.executor import Executor
from tailwatch_pipelines.fabric.joined import JoinedHistory
from tailwatch_pipelines.fabric.model import Fabric, Worker
from tailwatch_pipelines.fabric.rates import LONGEST_GAP_SECONDS
from tailwatch_pipelines.history import Span, Where, merge_spans
from tailwatch_pipelines.incidents.contrast import PORT_COLUMNS, Contrast, port_samples
from tailwatch_pipelines.incidents.faults import Fault, find_faults
from tailwatch_pipelines.incidents.thresholds import IncidentThresholds
from tailwatch_pipelines.records import RecordName

INSTANT, MINUTE = timedelta(microseconds=1), timedelta(minutes=1)
SAMPLE_GAP = timedelta(seconds=LONGEST_GAP_SECONDS)
GPU_COLUMNS = (
    "time", "host", "gpu", "job", "util", "sm_active", "tensor_active", "sm_clock_mhz", "power_w", "temp_c", "xid",
    "throttle_reasons",
)  # fmt: skip

MOST_REMEMBERED = 4

Key = TypeVar("Key")
Value = TypeVar("Value")


class Scene:
    """Sees no sample after the watermark. It holds the counters of one onset at a time."""

    def __init__(
        self, history: JoinedHistory, watermark: datetime, limits: IncidentThresholds, executor: Executor
    ) -> None:
        self.history, self.watermark, self.limits, self.executor = history, watermark, limits, executor
        self._samples: tuple[Span, pl.DataFrame] | None = None
        # Not `lru_cache`: on a method it makes a cycle, which keeps gigabytes until the next full collection.
        self._fabrics: dict[tuple[Span, Span], tuple[Contrast, list[Fault]]] = {}

    def read(
        self, record: RecordName, spans: Sequence[Span], columns: Sequence[str], where: Where | None = None
    ) -> pl.DataFrame:
        end = self.watermark + INSTANT
        known = [Span(min(span.start, end), min(span.end, end)) for span in merge_spans(spans, MINUTE)]
        return pl.concat(self.history.read(record, span, columns=columns, where=where) for span in known)

    def topology(self, time: datetime) -> Fabric:
        return self.history.fabric(time)

    def fabric(self, before: Span, during: Span) -> tuple[Contrast, list[Fault]]:
        return _remembered(self._fabrics, (before, during), lambda: self._fabric(before, during))

    def recablings(self, span: Span) -> list[datetime]:
        return [time for time in self.history.recablings if span.start <= time < span.end]

    def placements(self, job: str, time: datetime) -> pl.DataFrame:
        """The job's latest placement on each GPU or host that began by `time`. A known end beats an open one."""
        rows = self.history.read("placements", where={"job": [job]}).filter(pl.col("start") <= time + MINUTE)
        return rows.sort("start", "end").unique(["host", "gpu"], keep="last").sort("host", "gpu")

    def gpu_rows(self, job: str, workers: Sequence[Worker], spans: Sequence[Span]) -> pl.DataFrame:
        """Samples of the job's GPUs: those named, and on a host that is named whole, those not labelled otherwise."""
        hosts = sorted({host for host, _ in workers})
        rows = self.read("gpus", spans, GPU_COLUMNS, {"host": hosts} if hosts else {"job": [job]})
        named = pl.DataFrame(list(workers), {"host": pl.String, "gpu": pl.Int64}, orient="row").drop_nulls()
        whole = rows.filter(pl.col("host").is_in(named["host"].unique().implode()).not_())
        labelled = (pl.col("job") == job).any().over("host", "gpu") | pl.col("job").is_null().all().over("host")
        return pl.concat([rows.join(named, on=["host", "gpu"], how="semi"), whole.filter(labelled)]).sort(
            "host", "gpu", "time"
        )

    def _fabric(self, before: Span, during: Span) -> tuple[Contrast, list[Fault]]:
        topology = self.topology(during.start)
        spans = merge_spans((span.widened(SAMPLE_GAP) for span in (before, during)), MINUTE)
        samples = pl.concat([self._port_samples(span).lazy().filter(span.holds()) for span in spans], how="diagonal")
        contrast = Contrast(samples, topology.cabling, before, during, self.limits.xmit_wait_tick_seconds)
        return contrast, find_faults(contrast, topology, self.limits)

    def _port_samples(self, span: Span) -> pl.DataFrame:
        """Those of `span`, and perhaps more."""
        if not self._samples or not self._samples[0].start <= span.start <= span.end <= self._samples[0].end:
            self._samples = None
            self._fabrics.clear()
            wider = span.widened(MINUTE / 6, MINUTE / 2)
            self._samples = (
                wider,
                self.executor.by_key(port_samples, self.read("ports", [wider], PORT_COLUMNS), "device"),
            )
        return self._samples[1]


def _remembered(known: dict[Key, Value], key: Key, make: Callable[[], Value]) -> Value:
    if key not in known:
        value = make()
        if len(known) >= MOST_REMEMBERED:
            del known[next(iter(known))]
        known[key] = value
    return known[key]
