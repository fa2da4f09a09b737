"""Which cohorts a name in a scope reaches: their job, their hosts, and the switches that their traffic can cross."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from datetime import datetime
from fnmatch import filter as fnmatch_filter
from functools import cached_property
from typing import NamedTuple

import numpy as np
import polars as pl

from tailwatch_pipelines.fabric.topology import NIC_NAME
from tailwatch_pipelines.regressions.sides import Floats

# Paths are traced from this many of a cohort's edge switches to all the others. In a Clos that meets every tier.
PATH_SOURCES = 32
_NIC_PORT = f"^{NIC_NAME.pattern}"


class Cohort(NamedTuple):
    job: str
    hosts: frozenset[str]


class Exposure(NamedTuple):
    """When the first and the last of a cohort's devices switched over."""

    first: datetime
    last: datetime


def cohorts_of(rows: pl.DataFrame, placed: pl.DataFrame) -> dict[int, Cohort]:
    """From rows of (cohort, job, hosts, partial) and of (job, host). A partial cohort gets all its job's hosts."""
    listed = [(number, job, frozenset(hosts.split()), partial) for number, job, hosts, partial in rows.iter_rows()]
    of_job: defaultdict[str, set[str]] = defaultdict(set)
    for _, job, hosts, _ in listed:
        of_job[job] |= hosts
    for job, host in placed.select("job", "host").iter_rows():
        of_job[job].add(host)
    whole = {job: frozenset(hosts) for job, hosts in of_job.items()}
    return {number: Cohort(job, whole[job] if partial else hosts) for number, job, hosts, partial in listed}


class Fleet:
    def __init__(self, cohorts: Mapping[int, Cohort], cabling: pl.DataFrame, names: pl.DataFrame) -> None:
        """`cabling` is as `cabling_at` gives it, and `names` as `History.names`."""
        self.cohorts = cohorts
        self._cabling = cabling
        self._names = names
        self._crossed: dict[frozenset[str], frozenset[str]] = {}

    def with_runs(self, runs: pl.DataFrame, hosts: pl.DataFrame) -> tuple[list[str], "Fleet"]:
        """The same fabric with benchmark runs as its cohorts, from rows of (run, job) and (run, host).

        A cohort's number is its run's place in the list.
        """
        jobs = dict(runs.group_by("run").agg(pl.col("job").min()).sort("run").iter_rows())
        placed = dict(hosts.group_by("run").agg("host").iter_rows())
        cohorts = [Cohort(job, frozenset(placed.get(run, ()))) for run, job in jobs.items()]
        return list(jobs), Fleet(dict(enumerate(cohorts)), self._cabling, self._names)

    @cached_property
    def hosts(self) -> frozenset[str]:
        """Idle ones too: a host with several NICs must not pass for a switch between its leaves."""
        reporting = (pl.col("record") != "ports") | pl.col("port").str.contains(_NIC_PORT)
        kind = pl.col("kind")
        cabled = self._cabling.filter((kind == "host") | (kind.is_null() & pl.col("port").str.contains(_NIC_PORT)))
        working = (cohort.hosts for cohort in self.cohorts.values())
        return frozenset(self._names.filter(reporting)["device"]).union(cabled["device"], *working)

    @cached_property
    def switches(self) -> frozenset[str]:
        return frozenset(self._names["device"]).union(self._cabling["device"]) - self.hosts

    @cached_property
    def _known(self) -> dict[str, list[str]]:
        spellings: defaultdict[str, list[str]] = defaultdict(list)
        for name in self.hosts | self.switches | {cohort.job for cohort in self.cohorts.values()}:
            spellings[name.casefold()].append(name)
        return dict(spellings)

    def named(self, glob: str) -> list[str]:
        """The known devices and jobs that a name or glob stands for, whatever its case."""
        folded = glob.casefold()
        if folded in self._known or not re.search(r"[*?\[]", folded):
            return self._known.get(folded, [])
        return [name for match in fnmatch_filter(self._known, folded) for name in self._known[match]]

    def exposures(self, switch_times: Mapping[str, datetime]) -> dict[int, Exposure]:
        """The cohorts that these names and globs reach."""
        if "*" in switch_times:
            return dict.fromkeys(self.cohorts, Exposure(switch_times["*"], switch_times["*"]))
        times = {name: time for glob, time in sorted(switch_times.items()) for name in self.named(glob)}
        found = {}
        for number, names in self.reached_by(times.keys()).items():
            moments = [times[name] for name in names]
            found[number] = Exposure(min(moments), max(moments))
        return found

    def reached_by(self, names: Collection[str]) -> dict[int, frozenset[str]]:
        """For each cohort that any of the names reaches, those that do."""
        wanted = frozenset(names)
        switches = wanted & self.switches
        found = {
            number: wanted & (cohort.hosts | {cohort.job}) | (switches and switches & self.crossed(cohort.hosts))
            for number, cohort in self.cohorts.items()
        }
        return {number: reaching for number, reaching in found.items() if reaching}

    def uncabled(self, names: Iterable[str]) -> bool:
        """Whether any of the names is a switch whose place in the fabric is unknown."""
        return any(name in self.switches and name not in self._numbers for name in names)

    def edges(self, hosts: Iterable[str]) -> frozenset[str]:
        return frozenset().union(*(self._edges_of.get(host, ()) for host in hosts))

    def crossed(self, hosts: frozenset[str]) -> frozenset[str]:
        """The switches on the shortest paths between these hosts. Where cabling is unknown, none is ruled out."""
        if len(hosts) == 1:
            return frozenset()
        if not hosts or not hosts <= self._edges_of.keys():
            return self.switches
        edges = self.edges(hosts)
        if edges not in self._crossed:
            self._crossed[edges] = self._between(edges) | (self.switches - self._numbers.keys())
        return self._crossed[edges]

    def _between(self, edges: frozenset[str]) -> frozenset[str]:
        ends = np.array(sorted(self._numbers[name] for name in edges))
        hops, on_path = self._hops, np.zeros(len(self._numbers), dtype=bool)
        for source in ends[:: -(-len(ends) // PATH_SOURCES)]:
            targets = ends[np.isfinite(hops[source, ends])]
            on_path |= (hops[source] + hops[targets] == hops[source, targets][:, None]).any(axis=0)
        return edges | {name for name, number in self._numbers.items() if on_path[number]}

    @cached_property
    def _numbers(self) -> dict[str, int]:
        return {name: number for number, name in enumerate(sorted(self.switches.intersection(self._cabling["device"])))}

    @cached_property
    def _edges_of(self) -> dict[str, list[str]]:
        uplinks = self._cabling.filter(pl.col("device").is_in(self.hosts), pl.col("peer_device").is_in(self.switches))
        return dict(uplinks.group_by("device").agg(pl.col("peer_device").unique()).iter_rows())

    @cached_property
    def _hops(self) -> Floats:
        # Most scopes name no switch, and this import is slow.
        from scipy.sparse.csgraph import shortest_path

        ends = pl.col("device", "peer_device").replace_strict(self._numbers, default=None, return_dtype=pl.Int64)
        trunks = self._cabling.select(ends).drop_nulls()
        linked = np.zeros((len(self._numbers), len(self._numbers)))
        linked[trunks["device"].to_numpy(), trunks["peer_device"].to_numpy()] = 1
        return np.asarray(shortest_path(linked, method="D", unweighted=True))
