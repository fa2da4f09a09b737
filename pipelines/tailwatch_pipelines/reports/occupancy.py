"""Which jobs are on which GPUs, and which NICs those GPUs use."""

from collections.abc import Iterable
from datetime import datetime

import polars as pl

from tailwatch_pipelines.fabric.cabling import cabling_at, nic_gpus
from tailwatch_pipelines.fabric.placement import during, tenancies
from tailwatch_pipelines.history import History, Span
from tailwatch_pipelines.records import RecordName
from tailwatch_pipelines.reports.layout import Layout
from tailwatch_pipelines.reports.roles import End
from tailwatch_pipelines.reports.windows import read_in_steps

SEAT = ["job", "host", "gpu"]
_SEATED: tuple[RecordName, ...] = ("collectives", "gpus")


def seats(history: History, span: Span) -> pl.DataFrame:
    """Each (job, host, gpu) that placements or samples show in `span`. `gpu` is null only if none of them says."""
    found = [during(tenancies(history.read("placements")), span).select(SEAT)]
    for record in _SEATED:
        found += [rows.unique() for rows in read_in_steps(history, record, span, SEAT)]
    known = pl.concat(found).drop_nulls(["job", "host"]).unique()
    return known.filter(pl.col("gpu").is_not_null() | pl.col("gpu").is_null().all().over("job", "host"))


def gpu_hosts(history: History) -> set[str]:
    return set(history.names().filter(pl.col("record").is_in(_SEATED))["device"])


class Wiring:
    """From GPU to NIC to switch port, by what the cabling and the hosts say and never by matching numbers."""

    def __init__(self, history: History, time: datetime) -> None:
        self.layout = Layout(cabling_at(history.read("links"), time), gpu_hosts(history))
        nearest = nic_gpus(history.read("settings", where={"key": ["gpu"]})).group_by("device", "port").agg("gpu")
        self._nearest = {(device, port): sorted(gpus) for device, port, gpus in nearest.iter_rows()}

    def gpus(self, nic: End) -> list[int]:
        return [nic.gpu] if nic.gpu is not None else self._nearest.get(nic[:2], [])

    def nics(self, host: str) -> list[End]:
        return self.layout.nics(host) if host in self.layout.hosts else []

    def mapped_nics(self, host: str, gpu: int | None) -> list[End]:
        """The NICs that a GPU is known to use. A host's only NIC serves all its GPUs."""
        nics = self.nics(host)
        if len(nics) == 1 and not self.gpus(nics[0]):
            return nics
        return [nic for nic in nics if gpu in self.gpus(nic)]

    def possible_nics(self, host: str, gpu: int | None) -> list[End]:
        """The same or, where that is not known, each NIC that any GPU of the host may use."""
        nics = self.nics(host)
        return self.mapped_nics(host, gpu) or [nic for nic in nics if self.gpus(nic)] or nics

    def nics_of(self, seated: Iterable[tuple[str, int | None]]) -> set[End]:
        return {nic for host, gpu in seated for nic in self.possible_nics(host, gpu)}

    def transit(self, nics: Iterable[End]) -> set[End]:
        """The uplinks that traffic between these NICs may climb: up to the switches that reach all that they can."""
        level = {nic.peer_device: frozenset([nic.peer_device]) for nic in nics}
        climbed: set[End] = set()
        while level:
            reach: dict[str | None, frozenset[str]] = {}
            for switch, leaves in level.items():
                group = self.layout.group.get(switch)
                reach[group] = reach.get(group, frozenset()) | leaves
            above: dict[str, frozenset[str]] = {}
            for switch, leaves in level.items():
                for end in self.layout.uplinks(switch) if leaves != reach[self.layout.group.get(switch)] else ():
                    climbed.add(end)
                    above[end.peer_device] = above.get(end.peer_device, frozenset()) | leaves
            level = above
        return climbed
