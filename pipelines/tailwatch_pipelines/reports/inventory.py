"""Which GPU is behind a port and the reverse, and what draining a switch touches."""

from collections import defaultdict
from collections.abc import Sequence
from datetime import datetime, timedelta

import polars as pl

from tailwatch_pipelines.errors import InputError
from tailwatch_pipelines.fabric.cabling import End
from tailwatch_pipelines.fabric.identity import IdentityOptions, known_as
from tailwatch_pipelines.fabric.joined import JoinedHistory
from tailwatch_pipelines.history import INSTANT, Span
from tailwatch_pipelines.reports.capacity import leaf_capacity
from tailwatch_pipelines.reports.results import Attachment, Drain, DrainedJob, Inventory
from tailwatch_pipelines.reports.windows import SEAT, seats
from tailwatch_pipelines.wording import closest, listed, natural

# A job that sent a sample this recently is still there: two refreshes of a GPU exporter.
STILL_RUNNING = timedelta(minutes=1)


class Cluster:
    """The cabling at one time, and the jobs at that time or, if it is earlier, at the latest data."""

    def __init__(self, history: JoinedHistory, time: datetime, latest_data: datetime, options: IdentityOptions) -> None:
        self._time, self._options = time, options
        self._fabric = history.fabric(time)
        self._jobs_nics: defaultdict[str, set[End]] = defaultdict(set)
        self._users: defaultdict[End, set[tuple[str, int | None]]] = defaultdict(set)
        for job, host, gpu in seats_at(history, time, min(time, latest_data)).iter_rows():
            for nic in self._fabric.nic_links(host, gpu):
                self._jobs_nics[job].add(nic)
                self._users[nic].add((job, gpu))

    def find(self, device: str | None, port: str | None, gpu: int | None, job: str | None, limit: int) -> Inventory:
        """`device` and `port` may be either end of a NIC's cable."""
        if port is not None and device is None:
            raise InputError("`port` needs a `device`")
        nics, note = [nic for host in self._fabric.hosts for nic in self._fabric.all_nic_links(host)], None
        if device is not None:
            ends = self._ends(device, port)
            wanted = {end[:2] for end in ends}
            nics = [nic for nic in nics if nic[:2] in wanted or nic[2:4] in wanted]
            if not nics:
                note = f"no host is cabled there: it leads to {listed(end.peer_device for end in ends)}"
        if gpu is not None:
            nics = [nic for nic in nics if nic in self._fabric.known_nic_links(nic.device, gpu)]
            if not nics:
                note = f"no NIC is known for GPU {gpu}; load `nvidia-smi topo -m`, or give the links a gpu column"
        if job is not None:
            nics = [nic for nic in nics if nic in self._jobs_nics.get(job, ())]
        nics.sort(key=lambda nic: (natural(nic.device), natural(nic.port)))
        return Inventory(at=self._time, items=list(map(self._attachment, nics[:limit])), total=len(nics), note=note)

    def drain(self, device: str) -> Drain:
        ends = self._ends(device, None)
        device, fabric = ends[0].device, self._fabric
        jobs = []
        for job, nics in sorted(self._jobs_nics.items()):
            hosts = {nic.device for nic in nics}
            leaves = {nic.peer_device for nic in nics}
            attached = {nic.device for nic in nics if device in (nic.device, nic.peer_device)}
            if attached:
                jobs.append(DrainedJob(job=job, effect="attached", hosts=sorted(attached, key=natural)))
            elif len(hosts) > 1 and any(end.peer_device == device for end in self._fabric.uplinks_between(leaves)):
                jobs.append(DrainedJob(job=job, effect="transit", hosts=sorted(hosts, key=natural)))
        below = sorted({end.peer_device for end in ends}.intersection(fabric.leaves), key=natural)
        capacities = [
            leaf_capacity(
                leaf,
                fabric.host_links(leaf),
                [end for end in fabric.uplinks(leaf) if end.peer_device != device],
                lambda end: end.speed_gbps,
            )
            for leaf in below
            if any(end.peer_device == device for end in fabric.uplinks(leaf))
        ]
        cabled = sorted({end.peer_device for end in ends} & fabric.hosts, key=natural)
        note = (
            None
            if self._jobs_nics
            else "no job is known to run on any cabled host at this time; if some do, load their placements"
        )
        return Drain(at=self._time, device=device, jobs=jobs, hosts=cabled, leaves=capacities, note=note)

    def _ends(self, device: str, port: str | None) -> Sequence[End]:
        name, port_name = known_as(device, port, self._fabric.by_port, self._options)
        if name not in self._fabric.ends:
            raise InputError(f"no cabling is known for {device}{closest(device, self._fabric.ends)}")
        ends = [end for end in self._fabric.ends[name] if port is None or end.port == port_name]
        if not ends:
            ports = [end.port for end in self._fabric.ends[name]]
            raise InputError(f"no cable is known on {name} {port}{closest(port or '', ports)}")
        return ends

    def _attachment(self, nic: End) -> Attachment:
        users = self._users.get(nic, ())
        only_nic = len(self._fabric.all_nic_links(nic.device)) == 1
        return Attachment(
            host=nic.device,
            nic=nic.port,
            gpus=self._fabric.gpus_of(nic) or sorted({gpu for _, gpu in users if only_nic and gpu is not None}),
            switch=nic.peer_device,
            port=nic.peer_port,
            jobs=sorted({job for job, _ in users}),
            **{name: getattr(nic, name) for name in ("speed_gbps", "rail", "plane", "rack", "cable", "optic")},
        )


def seats_at(history: JoinedHistory, time: datetime, sampled: datetime) -> pl.DataFrame:
    placed = history.tenancies(Span(time, time + INSTANT)).select(SEAT)
    active = seats(history, Span(sampled - STILL_RUNNING, sampled + INSTANT))
    # The scheduler knows that a job has ended before its samples do.
    ended = history.tenancies().select("job").unique().join(placed, on="job", how="anti")
    active = active.join(ended, on="job", how="anti")
    return pl.concat([active, placed.join(active, on=["job", "host"], how="anti")])
