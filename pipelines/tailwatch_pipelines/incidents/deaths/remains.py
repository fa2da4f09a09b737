"""What one run of a job left at one time, and where that says its ranks ran."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from typing import NamedTuple

import polars as pl

from tailwatch_pipelines.formats.ranks import MOST_RANKS
from tailwatch_pipelines.history import Span
from tailwatch_pipelines.signals.clocks import ClockStep
from tailwatch_pipelines.wording import natural


class Message(NamedTuple):
    # Only a kernel's may be None.
    time: datetime
    kind: str
    text: str
    host: str | None
    gpu: int | None
    pid: int | None
    rank: int | None
    group_rank: int | None
    nranks: int | None
    seq: int | None
    code: int | None
    comm: str | None
    call: str | None
    shape: str | None
    port: str | None
    peer: str | None
    pci: str | None
    time_basis: str | None
    waited_us: float | None


def messages_in(rows: pl.DataFrame) -> list[Message]:
    return [Message(*row) for row in rows.sort("time", "rank", "host", "kind").select(Message._fields).rows()]


@dataclass
class Remains:
    """The job need not have died of it."""

    job: str
    # With the guesses that its rows came under.
    names: set[str]
    # From the earliest wait to the last message. `sent` is by the rows' own times.
    span: Span
    sent: Span
    messages: list[Message]
    # One dump for each rank.
    dumps: pl.DataFrame
    # Of the run: its `init` and `address` messages, and its tenancies.
    whereabouts: list[Message]
    stays: pl.DataFrame
    # The wrong clocks, for which its messages and dumps are already corrected.
    clocks: Sequence[ClockStep] = ()

    def of(self, *kinds: str) -> list[Message]:
        return [one for one in self.messages if one.kind in kinds]

    @cached_property
    def processes(self) -> dict[int, Message]:
        """By rank, from the widest communicator, if each of its ranks is one process and it spans the job."""
        inits = [one for one in self.whereabouts if one.kind == "init" and one.rank is not None]
        widest = max((one.nranks or 0 for one in inits), default=0)
        latest = {(one.host, one.pid if one.gpu is None else one.gpu): one for one in inits if one.nranks == widest}
        found = {one.rank or 0: one for one in latest.values()}
        is_whole = all(one.rank is None or one.rank < widest for one in self.messages)
        return found if is_whole and len(found) == len(latest) else {}

    @cached_property
    def _gpus_by_host(self) -> dict[str, int]:
        count = pl.coalesce(pl.col("gpus").max(), pl.col("gpu").drop_nulls().n_unique()).clip(0, 1024)
        return dict(sorted(self.stays.group_by("host").agg(count).rows(), key=lambda row: natural(row[0])))

    @cached_property
    def size(self) -> int:
        """Its ranks, or 0 if nothing says."""
        stated = (one.nranks or 0 for one in self.processes.values())
        return min(next(stated, sum(self._gpus_by_host.values())), MOST_RANKS)

    @cached_property
    def stated_hosts(self) -> dict[int, str]:
        dumped = self.dumps.select("rank", "host").drop_nulls().unique().rows()
        logged = [(one.rank, one.host) for one in [*self.messages, *self.processes.values()]]
        return {rank: host for rank, host in [*dumped, *logged] if rank is not None and host}

    @cached_property
    def _hosts_in_order(self) -> list[str]:
        """Slurm and torchrun deal ranks to hosts in order. That is assumed unless what is known contradicts it."""
        hosts = [host for host, count in self._gpus_by_host.items() for _ in range(count)]
        fits = all(rank < len(hosts) and hosts[rank] == host for rank, host in self.stated_hosts.items())
        return hosts if fits and max(self.size, self.dumps["rank"].n_unique()) == len(hosts) else []

    def host_of(self, rank: int) -> str | None:
        return self.stated_hosts.get(rank) or next(iter(self._hosts_in_order[rank : rank + 1]), None)

    @cached_property
    def hosts(self) -> set[str]:
        logged = (one.host for one in [*self.whereabouts, *self.messages] if one.kind not in ("unresponsive", "behind"))
        return set(self._gpus_by_host) or {*filter(None, logged), *self.stated_hosts.values()}

    def host_at(self, address: str | None) -> str | None:
        """NCCL names a peer by its address, or by a name that may have a domain."""
        short = (address or "").partition(".")[0]
        return self._addresses.get(address) or (short if short in self.hosts else address)

    @cached_property
    def _addresses(self) -> dict[str | None, str | None]:
        return {one.peer: one.host for one in self.whereabouts if one.kind == "address"}

    @cached_property
    def _by_pid(self) -> dict[int | None, list[Message]]:
        found: dict[int | None, list[Message]] = defaultdict(list)
        for one in [*self.processes.values(), *self.of("exit")]:
            if one.pid and one.rank is not None:
                found[one.pid].append(one)
        return found

    def rank_of(self, message: Message, in_default_group: bool = False) -> int | None:
        if message.rank is not None:
            return message.rank
        host = self.host_at(message.host)
        ranks = {one.rank for one in self._by_pid.get(message.pid, ()) if host not in self.hosts or one.host == host}
        return ranks.pop() if len(ranks) == 1 else message.group_rank if in_default_group else None
