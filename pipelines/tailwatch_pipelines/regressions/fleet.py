"""Which cohorts a name in a scope reaches: their job, their hosts, and the switches that their traffic can cross."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from datetime import datetime
from fnmatch import filter as fnmatch_filter
from functools import cached_property
from typing import NamedTuple

import polars as pl

from tailwatch_pipelines.fabric.model import Fabric


class Cohort(NamedTuple):
    job: str
    hosts: frozenset[str]


class Exposure(NamedTuple):
    """When the first and the last of a cohort's devices switched over."""

    first: datetime
    last: datetime


def cohorts_of(rows: pl.DataFrame, placed: pl.DataFrame) -> dict[int, Cohort]:
    """From rows of (cohort, job, hosts, partial) and of (job, host).

    A host whose records were lost must not leave its cohort looking untouched. So a partial cohort of several hosts
    gets those of the smallest complete one that holds them, and any other gets all its job's hosts.
    """
    listed = [(number, job, frozenset(hosts.split()), partial) for number, job, hosts, partial in rows.iter_rows()]
    of_job = defaultdict(set, {job: set(own) for job, own in placed.group_by("job").agg("host").iter_rows()})
    complete: defaultdict[str, list[frozenset[str]]] = defaultdict(list)
    for _, job, hosts, partial in sorted(listed, key=lambda row: len(row[2])):
        of_job[job] |= hosts
        complete[job] += [] if partial else [hosts]
    whole = {job: frozenset(hosts) for job, hosts in of_job.items()}

    def completed(job: str, hosts: frozenset[str]) -> frozenset[str]:
        return next((own for own in complete[job] if hosts <= own), whole[job]) if len(hosts) > 1 else whole[job]

    return {number: Cohort(job, completed(job, hosts) if partial else hosts) for number, job, hosts, partial in listed}


class Fleet:
    def __init__(self, cohorts: Mapping[int, Cohort], fabric: Fabric, reporting: Collection[str]) -> None:
        """`reporting` are the devices that have sent samples."""
        self.cohorts, self._fabric, self._reporting = cohorts, fabric, reporting
        self._crossed: dict[frozenset[str], frozenset[str]] = {}

    def with_runs(self, runs: pl.DataFrame, hosts: pl.DataFrame) -> tuple[list[str], "Fleet"]:
        """The same fabric with benchmark runs as its cohorts, from rows of (run, job) and (run, host).

        A cohort's number is its run's place in the list.
        """
        jobs = dict(runs.group_by("run").agg(pl.col("job").min()).sort("run").iter_rows())
        placed = dict(hosts.group_by("run").agg("host").iter_rows())
        cohorts = [Cohort(job, frozenset(placed.get(run, ()))) for run, job in jobs.items()]
        return list(jobs), Fleet(dict(enumerate(cohorts)), self._fabric, self._reporting)

    @cached_property
    def hosts(self) -> frozenset[str]:
        working = (cohort.hosts for cohort in self.cohorts.values())
        return frozenset(filter(self._fabric.is_host, self._reporting)).union(self._fabric.hosts, *working)

    @cached_property
    def switches(self) -> frozenset[str]:
        return frozenset(self._reporting).union(self._fabric.cabling["device"]) - self.hosts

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
        return not self._uncabled.isdisjoint(names)

    def leaves(self, hosts: Iterable[str]) -> frozenset[str]:
        return frozenset(nic.peer_device for host in hosts for nic in self._fabric.all_nic_links(host))

    def crossed(self, hosts: frozenset[str]) -> frozenset[str]:
        """The switches that traffic between these hosts can cross. Where cabling is unknown, none is ruled out."""
        if len(hosts) == 1:
            return frozenset()
        if not hosts or not all(map(self._fabric.all_nic_links, hosts)):
            return self.switches
        leaves = self.leaves(hosts)
        if leaves not in self._crossed:
            self._crossed[leaves] = self._uncabled.union(self._fabric.switches_between(leaves))
        return self._crossed[leaves]

    @cached_property
    def _uncabled(self) -> frozenset[str]:
        return self.switches.difference(self._fabric.cabling["device"])
