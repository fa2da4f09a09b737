"""The samples round some slowdowns, read once for all the jobs that share them."""

from collections.abc import Callable, Collection, Iterable, Sequence
from datetime import UTC, datetime, timedelta
from functools import cached_property

import numpy as np
import polars as pl

from tailwatch_pipelines.conditions.thresholds import EventThresholds
from tailwatch_pipelines.fabric.cabling import Port
from tailwatch_pipelines.fabric.joined import JoinedHistory
from tailwatch_pipelines.fabric.launches import logged_workers
from tailwatch_pipelines.fabric.model import Footprint, Worker
from tailwatch_pipelines.history import Span, Where, merge_spans
from tailwatch_pipelines.records import PORT_KEY, RecordName
from tailwatch_pipelines.seen import Seen
from tailwatch_pipelines.signals.jobs import COLLECTIVE_COLUMNS, STEP, in_production, worker_id
from tailwatch_pipelines.signals.ports import ERROR_COUNTERS, PauseRule, error_rate, port_signals, rate
from tailwatch_pipelines.signals.ranks import name_ranks
from tailwatch_pipelines.signals.samples import SHORTEST_OUTAGE, Integers
from tailwatch_pipelines.signals.tracks import Signals, Tracks

PAUSE_COUNTERS = {
    "paused": ("pause_rx_us", "pause_rx_frames", "xmit_wait"),
    "pausing": ("pause_tx_us", "pause_tx_frames"),
}
PORT_METRICS = (
    "tx_bytes", "rx_bytes", *PAUSE_COUNTERS["paused"], *PAUSE_COUNTERS["pausing"], *ERROR_COUNTERS, "ecn_marked",
    "link_flaps", "link_up", "speed_gbps", "queue_bytes", "queue_peak_bytes",
)  # fmt: skip
GPU_METRICS = ("util", "sm_active", "tensor_active", "sm_clock_mhz", "power_w", "temp_c", "xid")
# DCGM gives these as means since its last reading, and the others as they are at that moment.
AVERAGED = ("sm_active", "tensor_active")
# A fabric up to this size is read whole, once for all jobs. Of a larger one, only what lies round the job.
SMALL_FABRIC_PORTS = 4096
SAMPLE_HOSTS = 16


def moment(seconds: float) -> datetime:
    return datetime.fromtimestamp(round(seconds, 3), UTC)


def span_of(start: float, end: float) -> Span:
    return Span(moment(start), moment(end))


class Telemetry:
    """Sees no sample after the watermark."""

    def __init__(
        self,
        history: JoinedHistory,
        watermark: datetime,
        limits: EventThresholds,
        tick_seconds: float,
        change_lead_seconds: float,
        eventful: Callable[[Span], Sequence[Port]] = lambda span: (),
    ) -> None:
        """`eventful` gives the ports that have events in a span, the gravest first."""
        self.eventful = eventful
        self.history, self.watermark, self.limits = history, watermark, limits
        self.pause_rule = PauseRule(limits.pause_frame_seconds, tick_seconds)
        self.change_lead_seconds = change_lead_seconds
        self._expected: list[Span] = []
        self._last: dict[RecordName, tuple[Span, Where | None, Signals]] = {}

    def expect(self, spans: Iterable[Span], longest: timedelta) -> None:
        """Spans that will be asked for. Those that overlap are read together."""
        self._expected = [span for span in merge_spans(spans) if span.end - span.start <= longest]

    def read(self, record: RecordName, span: Span, columns: Sequence[str], where: Where | None = None) -> pl.DataFrame:
        end = self.watermark + timedelta(microseconds=1)
        return self.history.read(record, Span(min(span.start, end), min(span.end, end)), columns=columns, where=where)

    def ports(self, span: Span, devices: Sequence[str] | None) -> Signals:
        def signals(wide: Span, where: Where | None) -> Signals:
            rows = self.read("ports", wide, ["time", *PORT_KEY, *PORT_METRICS], where)
            return Signals(port_signals(rows, PORT_METRICS), ("device", "port"))

        return self._signals("ports", span, {"device": devices} if devices else None, signals)

    def gpus(self, span: Span, hosts: Sequence[str] | None) -> Signals:
        def signals(wide: Span, where: Where | None) -> Signals:
            rows = self.read("gpus", wide, ["time", "host", "gpu", "job", *GPU_METRICS], where)
            return Signals(rows.sort("host", "gpu", "time", "job"), ("host", "gpu"))

        return self._signals("gpus", span, {"host": hosts} if hosts else None, signals)

    def _signals(
        self, record: RecordName, span: Span, where: Where | None, make: Callable[[Span, Where | None], Signals]
    ) -> Signals:
        if where is None:
            span = next((one for one in self._expected if one.start <= span.start and span.end <= one.end), span)
        if self._last.get(record, ())[:2] != (span, where):
            self._last.pop(record, None)
            self._last[record] = span, where, make(span.widened(SHORTEST_OUTAGE, SHORTEST_OUTAGE / 2), where)
        return self._last[record][2]

    def port_tracks(self, ports: Signals, name: str) -> Tracks:
        if name in PAUSE_COUNTERS:
            seconds = pl.coalesce(f"{counter}_seconds" for counter in PAUSE_COUNTERS[name])
            return ports.counter(name, self.pause_rule.share("rx" if name == "paused" else "tx"), seconds)
        if name == "errors":
            return ports.counter(name, error_rate(), pl.coalesce(f"{counter}_seconds" for counter in ERROR_COUNTERS))
        if name == "queue":
            return ports.gauge(name, pl.coalesce("queue_peak_bytes", "queue_bytes"))
        if f"{name}_seconds" in ports.rows.columns:
            return ports.counter(name, rate(name), pl.col(f"{name}_seconds"))
        return ports.gauge(name, pl.col(name))

    def gpu_tracks(self, gpus: Signals, name: str) -> Tracks:
        return gpus.gauge(name, pl.col(name), lead=1 if name in AVERAGED else 0.5)


class Job:
    """Where one job ran during a span, and the samples from there."""

    def __init__(self, telemetry: Telemetry, name: str, span: Span, during: Span) -> None:
        """`during` is the part of `span` in which the job must have held a GPU for it to count."""
        self.telemetry, self.name, self.span, self._during = telemetry, name, span, during
        self.fabric = telemetry.history.fabric(during.start)

    @cached_property
    def collectives(self) -> pl.DataFrame:
        rows = self.telemetry.read("collectives", self.span, COLLECTIVE_COLUMNS, {"job": [self.name]})
        return rows.filter(in_production())

    @cached_property
    def steps(self) -> pl.DataFrame:
        columns = ["time", "name", "host", "rank", "duration_us", "compute_us", "gpus"]
        rows = self.telemetry.read("timings", self.span, columns, {"job": [self.name]})
        return rows.filter(pl.col("name").str.to_lowercase() == STEP).with_columns(gpu=pl.lit(None, pl.Int64))

    @cached_property
    def ranks(self) -> pl.DataFrame:
        """The host, GPU and rank of each process that reports."""
        steps = self.steps.with_columns(nranks=pl.lit(0), comm=pl.lit(""))
        return name_ranks((self.collectives if self.collectives.height else steps).with_columns(worker_id()))

    @cached_property
    def ranks_on(self) -> dict[str | None, list[tuple[int | None, int | None]]]:
        """By host: each process's GPU and rank."""
        return {host: rows.select("gpu", "rank").rows() for (host,), rows in self.ranks.group_by("host")}

    @cached_property
    def stays(self) -> pl.DataFrame:
        return self.telemetry.history.tenancies(self._during).filter(job=self.name)

    @cached_property
    def workers(self) -> list[Worker]:
        """Empty if nothing says. A step log often comes from one host of many, so it counts only with others."""
        reporting = self.ranks.drop_nulls("host")
        reporting = reporting if self.collectives.height or reporting["host"].n_unique() > 1 else reporting.clear()
        known = pl.concat([one.select("host", "gpu") for one in (self.stays, reporting)])
        if known.is_empty():
            known = self._logged_workers()
        if known.is_empty():
            known = self.telemetry.read("gpus", self._during, ["host", "gpu"], {"job": [self.name]})
        whole = pl.col("gpu").is_null()
        return known.unique().filter(~whole | whole.all().over("host")).sort("host", "gpu").rows()

    def _logged_workers(self) -> pl.DataFrame:
        history = self.telemetry.history
        watched = history.names().filter(pl.col("record").is_in(["ports", "gpus"]))["device"]
        placed = history.read("placements", where={"job": [self.name]})
        return logged_workers(placed, self._during, {*watched.unique(), *self.fabric.ends})

    @cached_property
    def hosts(self) -> set[str]:
        return {host for host, _ in self.workers}

    @cached_property
    def footprint(self) -> Footprint:
        return self.fabric.footprint(self.workers)

    @cached_property
    def links(self) -> list[tuple[Port, Port]]:
        """The cables that the job's traffic may cross."""
        nics = filter(None, map(self.fabric.end, sorted(self.footprint.nics)))
        return [(end[:2], end[2:4]) for end in [*nics, *self.fabric.uplinks_between(self.footprint.leaves)]]

    @cached_property
    def near(self) -> set[str]:
        """The job's hosts, and the switches that its traffic may cross."""
        return self.hosts | self.fabric.switches_between(self.footprint.leaves)

    @cached_property
    def ports(self) -> Signals:
        if self.fabric.ports.height <= SMALL_FABRIC_PORTS:
            return self.telemetry.ports(self.span, None)
        return self.telemetry.ports(self.span, sorted(self._eventful() if self.is_screened else self.near) or [""])

    @cached_property
    def is_screened(self) -> bool:
        """Too many ports lie round the job to read them all, so the events say where to look."""
        near = sum(len(self.fabric.ends.get(device, ())) for device in self.near)
        return self.fabric.ports.height > SMALL_FABRIC_PORTS and (
            near > SMALL_FABRIC_PORTS or not self.footprint.leaves
        )

    def _eventful(self) -> set[str]:
        """The devices at both ends of the links that have events, and a few of the job's hosts."""
        links = [(port, self.fabric.peer(port)) for port in self.telemetry.eventful(self.span)]
        devices, ports = set(sorted(self.hosts)[:SAMPLE_HOSTS]), 0
        for ends in ({end[0] for end in link if end} for link in links):
            if ports < SMALL_FABRIC_PORTS and (ends & self.near or not self.footprint.leaves):
                ports += sum(len(self.fabric.ends.get(device, ())) for device in ends - devices)
                devices |= ends
        return devices

    @cached_property
    def gpu_samples(self) -> Signals:
        small = 0 < self.fabric.ports.height <= SMALL_FABRIC_PORTS
        return self.telemetry.gpus(self.span, None if small else sorted(self.hosts) or [""])

    @cached_property
    def gpu_rows(self) -> Integers:
        """The job's among `gpu_samples`: those named, and on a host that is named whole, those of no other job."""
        named, labelled = set(self.workers), set[tuple[str, int, str]]()
        if whole := [host for host, gpu in named if gpu is None]:
            rows = self.gpu_samples.rows.lazy().filter(pl.col("host").is_in(whole), self._during.holds())
            labelled = set(rows.select("host", "gpu", "job").drop_nulls().unique().collect().iter_rows())
        foreign = {(host, gpu) for host, gpu, _ in labelled if (host, gpu, self.name) not in labelled}
        gpus = self.gpu_samples.names.iter_rows()
        return np.flatnonzero([gpu in named or ((gpu[0], None) in named and gpu not in foreign) for gpu in gpus])

    @cached_property
    def gpus(self) -> list[tuple[str, int]]:
        return self.gpu_samples.names[self.gpu_rows].rows()

    @cached_property
    def gpu_count(self) -> int:
        """0 if nothing says."""
        named = sum(gpu is not None for _, gpu in self.workers)
        allotted = self.stays.group_by("host").agg(pl.col("gpus").max())["gpus"].sum()
        widest = self.collectives["nranks"].drop_nulls().to_numpy().max(initial=0)
        reporting = self.ranks.height if self.ranks.height > 1 else 0
        logged = self.steps["gpus"].drop_nulls().to_numpy().max(initial=0)
        return int(allotted or max(named, logged, widest, reporting, len(self.gpus)))

    def gpus_seen(self, heard: Collection[tuple[str, int]], whose: str = "") -> list[Seen]:
        """A scheduler gives no GPU's index, so where it alone knows a silent host, hosts are counted too."""
        known = {*self.gpus, *((host, gpu) for host, gpu in self.workers if gpu is not None)}
        silent = [f"{host} GPU {gpu}" for host, gpu in known.difference(heard)]
        found = [Seen.among(f"GPUs{whose}", range(max(self.gpu_count, len(known))), silent, len(heard))]
        if heard and self.hosts - {host for host, _ in known}:
            mute = self.hosts - {host for host, _ in heard}
            found.append(Seen.among(f"hosts{whose} with GPU data", self.hosts, mute))
        return [one for one in found if one.expected]
