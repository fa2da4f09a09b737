"""A history in which names are resolved, and jobs and GPUs are filled in from placement."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from datetime import timedelta
from functools import cached_property

import polars as pl

from tailwatch_pipelines.fabric import identity, placement
from tailwatch_pipelines.fabric.cabling import nic_gpus
from tailwatch_pipelines.fabric.identity import Identity, IdentityOptions
from tailwatch_pipelines.history import ALWAYS, History, Span, Where, matching
from tailwatch_pipelines.records import PORT_KEY, PORT_METRICS, RECORDS, RecordName

# Each record's columns of devices, with the column of that device's ports.
NAMED: Mapping[RecordName, Mapping[str, str | None]] = {
    "ports": {"device": "port"},
    "settings": {"device": "port"},
    "links": {"a_device": "a_port", "b_device": "b_port"},
    "collectives": {"host": None},
    "gpus": {"host": None},
    "timings": {"host": None},
    "placements": {"host": None},
    "changes": {},
}
# The columns from which a record's job and GPU are filled in.
PLACED: Mapping[RecordName, tuple[str, ...]] = {
    "collectives": ("time", "host", "job", "gpu", "job_guessed", "run"),
    "timings": ("time", "host", "job", "job_guessed"),
    "gpus": ("time", "host", "job", "gpu"),
}


def joined(history: History, options: IdentityOptions) -> History:
    """Nothing is read until the first question. Names and placements that arrive after it are not seen."""
    return JoinedHistory(history, options)


class JoinedHistory:
    def __init__(self, history: History, options: IdentityOptions) -> None:
        self._sent = history
        self._options = options

    def read(
        self,
        record: RecordName,
        span: Span = ALWAYS,
        *,
        columns: Sequence[str] | None = None,
        where: Where | None = None,
    ) -> pl.DataFrame:
        wanted, where = list(columns or RECORDS[record].schema), dict(where or {})
        if record == "changes":
            rows = self._changes(span)
        elif record == "links":
            rows = self._links(span)
        elif record in PLACED and not {"job", "gpu"}.isdisjoint([*wanted, *where]):
            rows = self._placed(record, span, wanted, where)
        else:
            return self._named(record, span, wanted, where)
        return (rows.filter(matching(where)) if where else rows).select(wanted)

    def extent(self, record: RecordName) -> Span | None:
        return self._sent.extent(record)

    def names(self) -> pl.DataFrame:
        if self._consistent:
            return self._sent_names
        return self.renamed(self._sent_names).unique()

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
    def _identity(self) -> Identity:
        links = self._sent.read("links")
        hardware = self._sent.read("settings", where={"key": ["guid", "netdev"]}).sort("time")
        netdevs = hardware.filter(key="netdev").drop_nulls("port").select("device", "port", netdev="value")
        cabled = pl.when(pl.col("origin") == "seen").then(identity.DISCOVERY).otherwise(identity.PLAN)
        mentions = [
            self._sent_names.select("device", "port", source=identity.SAMPLE),
            *(links.select(device=f"{end}_device", port=f"{end}_port", source=cabled) for end in "ab"),
            self._sent_placements.select(device=pl.col("host").unique(), port=None, source=identity.PLACEMENT),
            self._sent.read("settings", columns=["device", "port"]).unique().with_columns(source=identity.SETTING),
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
    def _tenancies(self) -> pl.DataFrame:
        return placement.tenancies(self._identity.renamed(self._sent_placements, "host"))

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
        if self._tenancies.is_empty():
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
        hosts = placement.during(self._tenancies, span).filter(pl.col("job").is_in(list(jobs)))["host"].unique()
        if hosts.is_empty():
            return RECORDS[record].empty().select(columns)
        return self._named(record, span, columns, {"host": hosts.to_list(), **where}).filter(pl.col("job").is_null())

    def _filled(self, record: RecordName, rows: pl.DataFrame, fill_gpu: bool) -> pl.DataFrame:
        columns = rows.columns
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
        first, last = open_rows.select(first=pl.col("time").min(), last=pl.col("time").max()).row(0)
        span = Span(first, last + timedelta(microseconds=1))
        held = placement.during(self._tenancies, span)
        if held.is_empty():
            return rows.select(columns)
        filled = placement.with_placements(open_rows, held)
        if record == "collectives" and self._options.ranks_in_gpu_order:
            filled = placement.with_gpus_in_rank_order(filled, held)
        return pl.concat([rows.filter(~mask), filled]).select(columns)

    def _changes(self, span: Span) -> pl.DataFrame:
        changes = self._sent.read("changes", span)
        if changes.is_empty() or not self._identity.devices:
            return changes
        names = pl.col("scope").str.split(" ").list.eval(pl.element().replace(self._identity.devices))
        return changes.with_columns(names.list.join(" "))

    def _links(self, span: Span) -> pl.DataFrame:
        links = self._sent.read("links", span)
        for device, port in NAMED["links"].items():
            links = self._identity.renamed(links, device, port)
        nearest = nic_gpus(self._named("settings", ALWAYS, list(RECORDS["settings"].schema), {"key": ["gpu"]}))
        only = nearest.filter(pl.len().over("device", "port") == 1).rename({"gpu": "nearest"})
        for end in "ab" if only.height else "":
            links = links.join(only, left_on=[f"{end}_device", f"{end}_port"], right_on=["device", "port"], how="left")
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
