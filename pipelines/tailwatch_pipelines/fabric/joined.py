"""A history in which names are resolved, jobs and GPUs are filled in from placement, and the fabric is known."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from functools import cached_property, lru_cache
from typing import NamedTuple

import polars as pl

from tailwatch_pipelines.fabric import identity, placement
from tailwatch_pipelines.fabric.cabling import SEEN, Port, cabling_at, nic_gpus, recablings
from tailwatch_pipelines.fabric.hosts import has_nic_names
from tailwatch_pipelines.fabric.identity import Identity, IdentityOptions
from tailwatch_pipelines.fabric.join_cache import JoinCache
from tailwatch_pipelines.fabric.model import Fabric
from tailwatch_pipelines.fabric.placement import Tenancies
from tailwatch_pipelines.history import ALWAYS, EARLIEST, History, Span, Where, extent_of, matching
from tailwatch_pipelines.records import INTEGER, PORT_KEY, PORT_METRICS, RECORDS, SAMPLE_RECORDS, TEXT, RecordName

# Each record's columns of devices, with the column of that device's ports.
NAMED: Mapping[RecordName, Mapping[str, str | None]] = {
    "ports": {"device": "port"},
    "settings": {"device": "port"},
    "links": {"a_device": "a_port", "b_device": "b_port"},
    "collectives": {"host": None},
    "gpus": {"host": None},
    "timings": {"host": None},
    "latencies": {"host": None},
    "placements": {"host": None},
    "dumps": {"host": None},
    "messages": {"host": None},
    "changes": {},
}
# The columns from which a record's job and GPU are filled in.
PLACED: Mapping[RecordName, tuple[str, ...]] = {
    "collectives": ("time", "host", "job", "gpu", "job_guessed", "run"),
    "timings": ("time", "host", "job", "job_guessed"),
    "gpus": ("time", "host", "job", "gpu"),
}
# Recablings are rare, and an analysis looks at the fabric on both sides of a few.
MOST_FABRICS = 4


class Hosts(NamedTuple):
    """What samples and placements show to be hosts, cabled or not."""

    known: frozenset[str]
    with_gpus: frozenset[str]


class JoinedHistory:
    """Nothing is read until the first question. Names and descriptions that arrive after it may not be seen."""

    def __init__(self, history: History, options: IdentityOptions, cache: JoinCache | None = None) -> None:
        self._sent, self._options, self._cache = history, options, cache or JoinCache()

    def read(
        self,
        record: RecordName,
        span: Span = ALWAYS,
        *,
        columns: Sequence[str] | None = None,
        where: Where | None = None,
    ) -> pl.DataFrame:
        if record not in SAMPLE_RECORDS and record != "links" and self._consistent:
            return self._sent.read(record, span, columns=columns, where=where)
        wanted, where = list(columns or RECORDS[record].schema), dict(where or {})
        if record == "changes":
            rows = self.with_named_scopes(self._sent.read("changes", span))
        elif record == "links":
            rows = self._links if span == ALWAYS else self._links.filter(span.holds() | pl.col("time").is_null())
        elif record in PLACED and not {"job", "gpu"}.isdisjoint([*wanted, *where]):
            rows = self._placed(record, span, wanted, where)
        else:
            return self._named(record, span, wanted, where)
        return (rows.filter(matching(where)) if where else rows)[wanted]

    def over(self, history: History) -> "JoinedHistory":
        """The same joins, on another view of the same store."""
        return JoinedHistory(history, self._options, self._cache)

    def extent(self, record: RecordName) -> Span | None:
        return self._sent.extent(record)

    def names(self) -> pl.DataFrame:
        if self._consistent:
            return self._sent_names
        inputs = self._sent_names, self._identity
        return self._cache.get("names", inputs, lambda: self.renamed(self._sent_names).unique(maintain_order=True))

    def tenancies(self, span: Span = ALWAYS) -> pl.DataFrame:
        """(job, host, gpu, gpus, start, end) for each stay that overlaps `span`. An open one ends at LATEST."""
        return self._tenancies.during(span)

    def aliases(self, span: Span = ALWAYS) -> list[tuple[str, str]]:
        """Other spellings of devices and the scheduler's names of jobs, each with the device or job."""
        return [
            *self._identity.devices.items(),
            *self.tenancies(span).select("name", "job").drop_nulls().unique().rows(),
        ]

    def fabric(self, time: datetime) -> Fabric:
        """The same object for all times between two recablings, until cabling or a host is new."""
        times = self.recablings
        index = bisect_right(times, time)
        return self._fabrics(times[index - 1] if index else EARLIEST)

    def fabric_of(self, cabling: pl.DataFrame) -> Fabric:
        return Fabric(cabling, *self.hosts, self._nearest_gpus)

    @cached_property
    def recablings(self) -> list[datetime]:
        return self._cache.get("recablings", [self._links], lambda: recablings(self._links))

    @cached_property
    def hosts(self) -> Hosts:
        return self._cache.get("hosts", (self.names(), self._placed_hosts, self._identity), self._find_hosts)

    def renamed(self, frame: pl.DataFrame) -> pl.DataFrame:
        """Give the names to use to a frame's `device` column and, if it has one, its `port` column."""
        return self._identity.renamed(frame, "device", "port" if "port" in frame.columns else None)

    @cached_property
    def _sent_names(self) -> pl.DataFrame:
        return self._sent.names()

    @cached_property
    def _sent_placements(self) -> pl.DataFrame:
        return self._sent.read("placements")

    @cached_property
    def _placed_hosts(self) -> frozenset[str]:
        """As they were sent."""
        placed, empty = self._sent_placements, frozenset[str]()
        return self._cache.grown(
            "placed hosts", placed, None, empty, lambda hosts, new: hosts.union(new["host"].unique())
        )

    def _find_hosts(self) -> Hosts:
        names = self.names()
        ports = names.filter(record="ports").group_by("device").agg("port")
        known = {device for device, own in ports.iter_rows() if has_nic_names(own)}
        known.update(self._identity.devices.get(host, host) for host in self._placed_hosts)
        known.update(names.filter(pl.col("record").is_in(["timings", "latencies"]))["device"])
        with_gpus = frozenset(names.filter(pl.col("record").is_in(["collectives", "gpus"]))["device"])
        return Hosts(with_gpus | known, with_gpus)

    @cached_property
    def _fabrics(self) -> Callable[[datetime], Fabric]:
        # The closure leaves out `self`, which would keep this history's frames for as long as the cache.
        links, hosts, nearest = self._links, self.hosts, self._nearest_gpus

        def fabric(time: datetime) -> Fabric:
            return Fabric(cabling_at(links, time), *hosts, nearest)

        return self._cache.get("fabrics", (links, hosts, nearest), lambda: lru_cache(MOST_FABRICS)(fabric))

    @cached_property
    def _nearest_gpus(self) -> Mapping[Port, list[int]]:
        settings, names = self._sent.read("settings"), self._identity
        return self._cache.get(
            "nearest GPUs",
            (settings, names),
            lambda: nic_gpus(names.renamed(settings.filter(key="gpu"), "device", "port")),
        )

    @cached_property
    def _links(self) -> pl.DataFrame:
        inputs = self._sent.read("links"), self._identity, self._nearest_gpus
        return self._cache.get("links", inputs, lambda: _named_links(*inputs))

    @cached_property
    def _identity(self) -> Identity:
        links, settings = self._sent.read("links"), self._sent.read("settings")
        inputs = self._sent_names, links, settings, self._placed_hosts, self._options
        return self._cache.get("identity", inputs, lambda: self._resolve(links, settings))

    def _resolve(self, links: pl.DataFrame, settings: pl.DataFrame) -> Identity:
        hardware = settings.filter(pl.col("key").is_in(["guid", "netdev", "transceiver"])).sort("time")
        placed = pl.Series("device", list(self._placed_hosts), TEXT).to_frame()
        # A transceiver with a name of its own is another name of its port, as a netdev is of its NIC.
        others = hardware.filter(pl.col("key") != "guid").drop_nulls("port")
        netdevs = others.select("device", "port", netdev="value")
        cabled = pl.when(SEEN).then(identity.DISCOVERY).otherwise(identity.PLAN)
        mentions = [
            self._sent_names.select("device", "port", source=identity.SAMPLE),
            *(links.select(device=f"{end}_device", port=f"{end}_port", source=cabled) for end in "ab"),
            placed.select("device", port=None, source=identity.PLACEMENT),
            others.filter(key="transceiver").select("device", "port", source=identity.PLACEMENT),
            settings.select("device", "port").unique().with_columns(source=identity.SETTING),
        ]
        # A GUID at a host's end of a link is that of one NIC; a switch has one for all its ports.
        guids = [
            links.select(
                "time",
                guid=f"{end}_guid",
                device=f"{end}_device",
                port=pl.when(pl.col(f"{end}_kind") == "host").then(f"{end}_port"),
            ).drop_nulls("guid")
            for end in "ab"
        ] + [hardware.filter(key="guid").select("time", guid="value", device="device", port="port")]
        known = pl.concat(part.cast(pl.Schema(identity.MENTIONS_SCHEMA)) for part in mentions).drop_nulls("device")
        return identity.resolve(known, pl.concat(guids).sort("time").drop("time"), netdevs, self._options)

    @property
    def _consistent(self) -> bool:
        return not self._identity.devices and self._identity.ports.is_empty()

    @cached_property
    def _spellings(self) -> Mapping[str, list[str]]:
        sent: defaultdict[str, list[str]] = defaultdict(list)
        for spelling, name in self._identity.devices.items():
            sent[name].append(spelling)
        return dict(sent)

    @cached_property
    def _tenancies(self) -> Tenancies:
        def extend(held: Tenancies, new: pl.DataFrame) -> Tenancies:
            return held.extended(self._identity.renamed(new, "host"))

        return self._cache.grown("tenancies", self._sent_placements, self._identity.devices, Tenancies(), extend)

    def _named(self, record: RecordName, span: Span, wanted: Sequence[str], where: Where) -> pl.DataFrame:
        """Rows under the names to use, for a record with one column of devices."""
        if self._consistent:
            return self._sent.read(record, span, columns=wanted, where=where)
        [(device, port)] = NAMED[record].items()
        names = [device, port] if port else [device]
        needed = [*wanted, *names, *(("time", "queue") if record == "ports" else ())]
        rows = self._sent.read(
            record, span, columns=list(dict.fromkeys(needed)), where=self._as_sent(where, device, port)
        )
        if record == "ports":
            rows = _one_source_a_metric(rows, self._identity.ports)
        filters = matching({column: where[column] for column in names if column in where})
        return self._identity.renamed(rows, device, port).filter(pl.lit(True), *filters).select(wanted)

    def _as_sent(self, where: Where, device: str, port: str | None) -> Where:
        """Widen a filter to every spelling of its names."""
        widened = dict(where)
        if device in where:
            names = [str(name) for name in where[device]]
            widened[device] = names + [spelling for name in names for spelling in self._spellings.get(name, ())]
        if port is not None and port in where:
            names = [str(name) for name in where[port]]
            others = self._identity.ports.filter(pl.col("port").is_in(names))["sent_port"].unique()
            widened[port] = [*names, *others]
        return widened

    def _placed(self, record: RecordName, span: Span, wanted: Sequence[str], where: Where) -> pl.DataFrame:
        """Rows with their job and GPU filled in: all that match `where`, and perhaps more."""
        by_rank = record == "collectives" and self._options.ranks_in_gpu_order
        if self._sent_placements.is_empty():
            return self._named(record, span, list(dict.fromkeys([*wanted, *where])), where)
        needed = list(dict.fromkeys([*wanted, *where, *PLACED[record], *(("comm", "rank", "pid") if by_rank else ())]))
        # Filtering by rank or communicator first would hide the order of a host's ranks.
        late = {"gpu", "job_guessed", *(("comm", "rank", "pid") if by_rank else ())}
        early = {column: values for column, values in where.items() if column not in late or record == "gpus"}
        rows = self._named(record, span, needed, early)
        if "job" in early:
            jobs = early.pop("job")
            rows = pl.concat([rows, self._unplaced(record, span, needed, early, jobs)])
        return self._filled(record, rows, fill_gpu="gpu" in wanted or "gpu" in where)

    def _unplaced(
        self, record: RecordName, span: Span, columns: Sequence[str], where: Where, jobs: Sequence[str] | Sequence[int]
    ) -> pl.DataFrame:
        """Rows that were not sent under one of `jobs`, but may turn out to belong to one."""
        if record != "gpus":
            rows = self._named(record, span, columns, {**where, "job_guessed": [True]})
            return rows.filter(~pl.col("job").is_in(list(jobs)))
        hosts = self.tenancies(span).filter(pl.col("job").is_in(list(jobs)))["host"].unique()
        if hosts.is_empty():
            return RECORDS[record].empty().select(columns)
        return self._named(record, span, columns, {"host": hosts.to_list(), **where}).filter(pl.col("job").is_null())

    def _filled(self, record: RecordName, rows: pl.DataFrame, fill_gpu: bool) -> pl.DataFrame:
        columns = rows.columns
        is_guessed = rows["job"].has_nulls() if record == "gpus" else rows["job_guessed"].any()
        if not (is_guessed or (fill_gpu and rows["gpu"].has_nulls())):
            return rows
        if record == "gpus":
            rows = rows.with_columns(job_guessed=pl.col("job").is_null())
        elif record == "timings":
            rows = rows.with_columns(gpu=pl.lit(None, pl.Int64))
        lacking = pl.col("job_guessed").fill_null(False) | (pl.col("gpu").is_null() & fill_gpu)
        lacking &= pl.col("host").is_not_null() & (pl.col("run").is_null() if record == "collectives" else True)
        mask = rows.select(lacking).to_series()
        if not mask.any():
            return rows.select(columns)
        open_rows = rows.filter(mask)
        held = self.tenancies(extent_of(open_rows["time"]) or ALWAYS)
        if held.is_empty():
            return rows.select(columns)
        filled = placement.with_placements(open_rows, held)
        if record == "collectives" and self._options.ranks_in_gpu_order:
            filled = placement.with_gpus_in_rank_order(filled, held)
        return pl.concat([rows.filter(~mask), filled]).select(columns)

    def with_named_scopes(self, changes: pl.DataFrame) -> pl.DataFrame:
        if changes.is_empty() or not self._identity.devices:
            return changes
        names = pl.col("scope").str.split(" ").list.eval(pl.element().replace(self._identity.devices))
        return changes.with_columns(names.list.join(" "))


def _named_links(links: pl.DataFrame, names: Identity, nearest: Mapping[Port, list[int]]) -> pl.DataFrame:
    """Under the names to use. A link that names no GPU gets the one GPU that is nearest to its NIC."""
    for device, port in NAMED["links"].items():
        links = names.renamed(links, device, port)
    rows = [(*nic, gpus[0]) for nic, gpus in nearest.items() if len(gpus) == 1]
    only = pl.DataFrame(rows, {"device": TEXT, "port": TEXT, "nearest": INTEGER}, orient="row")
    for end in "ab" if rows else "":
        nic = [f"{end}_device", f"{end}_port"]
        links = links.join(only, left_on=nic, right_on=["device", "port"], how="left", maintain_order="left")
        links = links.with_columns(gpu=pl.coalesce("gpu", "nearest")).drop("nearest")
    return links


def _one_source_a_metric(rows: pl.DataFrame, ports: pl.DataFrame) -> pl.DataFrame:
    """Where two spellings report the same metric of a port at the same time, keep the one with precedence.

    Two collectors lag each other, and a NIC and its netdev count different bytes, so the mix would read as resets.
    A spelling that takes over from another continues its series.
    """
    shared = ports.drop_nulls("precedence").select(
        "precedence", "is_netdev", named_device="device", named_port="port", device="sent_device", port="sent_port"
    )
    metrics = [name for name in PORT_METRICS if name in rows.columns and rows[name].null_count() < rows.height]
    if shared.is_empty() or not metrics:
        return rows
    series = ["named_device", "named_port", "queue"]
    reach = (
        rows.join(shared, on=["device", "port"])
        .group_by(*PORT_KEY, "named_device", "named_port", "precedence", "is_netdev")
        .agg(
            *(pl.col("time").filter(pl.col(name).is_not_null()).min().alias(f"{name}_from") for name in metrics),
            *(pl.col("time").filter(pl.col(name).is_not_null()).max().alias(f"{name}_to") for name in metrics),
        )
    )

    def overruled(name: str) -> pl.Expr:
        start, end = pl.col(f"{name}_from"), pl.col(f"{name}_to")
        better_start, better_end = pl.col(f"{name}_from_right"), pl.col(f"{name}_to_right")
        at_once = (start <= better_end) & (end >= better_start)
        return (better_start.is_not_null() & (at_once | pl.col("is_netdev"))).any().alias(f"{name}_overruled")

    losers = (
        reach.join(reach, on=series, nulls_equal=True)
        .filter(pl.col("precedence_right") < pl.col("precedence"))
        .group_by(PORT_KEY)
        .agg(overruled(name) for name in metrics)
    )
    return (
        rows.join(losers, on=PORT_KEY, how="left", nulls_equal=True)
        .with_columns(pl.when(~pl.col(f"{name}_overruled").fill_null(False)).then(name) for name in metrics)
        .select(rows.columns)
    )
