"""The first cause of a death, among the job's own messages, its hosts' kernel logs and the fabric's events."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from functools import cached_property
from typing import Literal

from tailwatch_pipelines.conditions.gpu_faults import HARDWARE_XIDS
from tailwatch_pipelines.conditions.telemetry import Job
from tailwatch_pipelines.fabric.cabling import Port
from tailwatch_pipelines.history import Span
from tailwatch_pipelines.incidents.deaths.remains import Message, Remains
from tailwatch_pipelines.incidents.deaths.standstill import Standstill, ranks_named
from tailwatch_pipelines.incidents.evidence import port_culprit
from tailwatch_pipelines.incidents.results import Action, Blame, Cause, Culprit, Event
from tailwatch_pipelines.wording import listed, port_name

# A fault stops a job within this time, and is logged within it. One that is earlier was survived.
PROMPT = timedelta(seconds=60)
# A link that is back sooner than this outlasts no retries, which take 7.5 s at least.
SHORT_OUTAGE = timedelta(seconds=5)
FLUSHED, RETRIES_EXCEEDED = 5, 12
# A memory error that was contained ends the process that had the page, and needs nothing but a restart.
CONTAINED_XID, FELL_OFF_THE_BUS = 94, 79
# What a launcher or a person sends, as a signal and as a shell's exit code.
TERMINATED, KILLED = (-15, 143, -2, 130), (-9, 137)

Role = Literal["origin", "suspect", "victim"]


@dataclass
class FirstCause:
    blame: Blame
    action: Action
    # Follows "stopped by".
    headline: str
    summary: str
    next_step: str
    confidence: float
    culprits: list[Culprit] = field(default_factory=list)
    network: Literal["yes", "no", "unknown"] = "no"
    # Where it is not simply a hang or a crash.
    cause: Cause | None = None
    time: datetime | None = None


@dataclass
class Causes:
    remains: Remains
    still: Standstill
    job: Job
    # When the job must have stopped.
    onset: Span
    kernel: Sequence[Message]
    # On the job's paths and GPUs.
    events: Sequence[Event]

    def first(self) -> FirstCause:
        hardware = sorted([*self._hosts(), *self._gpus()], key=lambda one: one.time or self._window.end)
        # A host or GPU that fails takes its links and its processes with it, so those come later.
        found = [*self._program(), *hardware, *self._memory(), *self._links(), *self._errors(), *self._retries()]
        return next(filter(self._fits, [*found, *self._exits()]), None) or self._unexplained()

    def _fits(self, cause: FirstCause) -> bool:
        """Where the ranks show whom they waited for, a fault elsewhere is a coincidence."""
        # The launcher kills the survivors of an exit or a lost host, which are then silent too.
        is_sure = cause.blame != "network" and cause.culprits and cause.culprits[0].role == "origin"
        weak = ("halted", "silent") if is_sure else ("halted",)
        ranks = {rank for stop in self.still.origins if stop.how not in weak for rank in stop.ranks}
        if not (ranks and cause.culprits) or any(one.rank in ranks for one in cause.culprits):
            return True
        hosts = {one.host or one.device for one in cause.culprits if cause.blame != "unknown" or one.rank is None}
        return bool(hosts & self._late_hosts) or not (self._late_hosts or cause.blame == "unknown")

    @cached_property
    def _window(self) -> Span:
        return self.onset.widened(PROMPT, PROMPT)

    @cached_property
    def _late_hosts(self) -> set[str]:
        return set(filter(None, (self.remains.host_of(rank) for stop in self.still.origins for rank in stop.ranks)))

    @cached_property
    def _completions(self) -> list[Message]:
        """Once a connection has failed, all that is queued on it is flushed."""
        return [one for one in self.remains.of("completion") if one.code != FLUSHED]

    def culprit(self, rank: int, role: Role = "origin") -> Culprit:
        host, process = self.remains.host_of(rank), self.remains.processes.get(rank)
        return Culprit(device=host, host=host, rank=rank, gpu=process.gpu if process else None, role=role)

    def _author(self, message: Message, role: Role = "origin") -> Culprit:
        processes = self.remains.processes.values() if message.pci else ()
        on_bus = (one.rank for one in processes if (one.host, one.pci) == (message.host, message.pci))
        rank = next(on_bus, self.remains.rank_of(message))
        who = Culprit(device=None, role=role) if rank is None else self.culprit(rank, role)
        who.device = who.host = who.host or self.remains.host_at(message.host)
        who.gpu = message.gpu if who.gpu is None else who.gpu
        return who

    def _in_time(self, *kinds: str) -> Iterator[Message]:
        """A line of unknown time counts if it names one of the job's processes. A GPU or NIC that hangs is noticed
        late, so on a host that the others waited for, any time in the stall does."""
        pids = {(one.host, one.pid) for one in self.remains.processes.values()}
        stall = Span(self._window.start, max(self._window.end, self.still.end or self._window.end))
        for one in (one for one in self.kernel if one.kind in kinds):
            span = stall if one.host in self._late_hosts else self._window
            if span.start <= one.time <= span.end if one.time else (one.host, one.pid) in pids:
                yield one

    def _events_in_time(self, *kinds: str) -> list[Event]:
        return [one for one in self.events if one.kind in kinds and self._window.start <= one.start <= self._window.end]

    def _program(self) -> Iterator[FirstCause]:
        fix = "Fix the program: every rank of a group must make the same calls, in the same order and of the same size."
        told = [(stop.how, stop.summary) for stop in self.still.stops if stop.how in ("mismatch", "deadlock")]
        for how, summary in [*told, *(("mismatch", one.text) for one in self.remains.of("mismatch"))][:1]:
            yield FirstCause("program", "fix_code", f"a {how} of collectives in its own code", summary, fix, 0.9)

    def _hosts(self) -> Iterator[FirstCause]:
        lost = sorted(self.remains.of("node_failure"), key=lambda one: one.host is None)
        for one in [*self._in_time("panic", "sxid"), *lost[:1]]:
            # Slurm may not say which host it lost. Then the ranks that fell silent do.
            host = one.host or (min(self._late_hosts) if len(self._late_hosts) == 1 else None)
            told = f"Slurm lost {host or 'one of its hosts'}" if one.kind == "node_failure" else f"{host}: {one.text}"
            yield _host_fault(host, told, 0.9, one.time)

    def _gpus(self) -> Iterator[FirstCause]:
        for one in [*self._in_time("xid", "gpu_lost"), *self.remains.of("gpu_error")]:
            if one.kind != "xid" or one.code in (*HARDWARE_XIDS, CONTAINED_XID):
                who = self._author(one)
                # Another job may have the host's other GPUs.
                known = {it.host for it in self.remains.processes.values()} - self._late_hosts
                if not (one.pci and who.rank is None and one.host in known):
                    xid = FELL_OFF_THE_BUS if one.kind == "gpu_lost" else one.code
                    yield _gpu_fault(who, xid, one.text, None if one.kind == "gpu_error" else one.time)
        for event in self._events_in_time("gpu_xid"):
            if event.value in HARDWARE_XIDS:
                who = Culprit(device=event.device, host=event.device, gpu=event.gpu)
                yield _gpu_fault(who, int(event.value or 0), event.summary, event.start)

    def _memory(self) -> Iterator[FirstCause]:
        pids = {one.pid for one in [*self.remains.processes.values(), *self.remains.of("exit")]}
        kills = [one for one in self._in_time("oom_kill") if one.pid in pids or _is_trainer(one.call)]
        told = sorted(self.remains.of("out_of_memory"), key=lambda one: one.host is None)
        for one in [*kills, *told][:1]:
            who = self._author(one)
            where, culprits = (f" on {who.host}", [who]) if who.host else ("", [])
            step = "Ask for more memory, or make the program use less. The host is sound."
            summary = f"The kernel killed a process{where} for lack of memory: {one.text}"
            yield FirstCause("program", "fix_code", f"running out of memory{where}", summary, step, 0.9, culprits)

    def _links(self) -> Iterator[FirstCause]:
        """A dead link leaves its ranks inside a collective. It does not keep one from entering."""
        if not (down := self._dead_ports()) or any(stop.how == "absent" for stop in self.still.origins):
            return
        port, summary = next(iter(down.items()))
        nics = set(self.job.fabric.nics((port[0], None)))
        if len(nics) > 1 and nics <= down.keys():
            yield _host_fault(port[0], f"All {len(nics)} links of {port[0]} went down at once", 0.8, None)
        step = f"Drain {port[0]} or its port {port[1]}, check the cable and both ends, and restart the job."
        culprits = [port_culprit(one, self.job, "origin" if one[0] == port[0] else "suspect") for one in down]
        headline, confidence = f"a dead link at {port_name(port)}", 0.9 if self._completions else 0.7
        yield FirstCause("network", "drain", headline, summary, step, confidence, culprits, "yes", "link_down")

    def _dead_ports(self) -> dict[Port, str]:
        down: dict[Port, str] = {}
        for one in self._in_time("nic_fault", "link_down"):
            ups = (it.time for it in self.kernel if (it.kind, it.host, it.port) == ("link_up", one.host, one.port))
            if one.host and not any(up and one.time <= up < one.time + SHORT_OUTAGE for up in ups):
                down.setdefault((one.host, one.port or f"NIC {one.pci}"), f"{one.host}: {one.text}")
        for event in self._events_in_time("link_down", "link_flap"):
            port = event.device, event.port or ""
            ends = filter(None, (port, self.job.fabric.peer(port)))
            nic = next((end for end in ends if end[0] in self.remains.hosts), None)
            # Traffic is routed round a dead uplink, and outlives a flap, unless the NICs say otherwise.
            if self._completions or (nic and event.kind == "link_down"):
                down.setdefault(nic or port, event.summary)
        return down

    def _errors(self) -> Iterator[FirstCause]:
        """An exception that came before anything timed out."""
        later = [one.time for one in [*self.remains.of("timeout"), *self._completions]]
        errors = self.remains.of("uncaught") or [
            one for one in self.remains.of("exception") if one.time >= self._window.start
        ]
        errors = [one for one in errors if not later or one.time < min(later)]
        if errors:
            text = errors[0].text
            authors = [self._author(one) for one in errors if one.text == text]
            ranks = {who.rank for who in authors if who.rank is not None}
            summary = f"{ranks_named(ranks).capitalize() if ranks else 'A rank'} raised {text}"
            step = "Fix the program: the traceback is in its log. If it recurs on one GPU only, test that GPU."
            # What many ranks raise is no one rank's doing.
            culprits = [who for who in authors if who.device or who.rank is not None] if len(authors) <= 2 else []
            yield FirstCause("program", "fix_code", f"an error in its own code ({text})", summary, step, 0.8, culprits)

    def _retries(self) -> Iterator[FirstCause]:
        """Nothing answered. If the peer was alive to complain as well, the way between them failed."""
        remains = self.remains
        failed = [one for one in self._completions if one.code == RETRIES_EXCEEDED and one.peer]
        if not failed or self.still.origins or self._own_exits:
            return
        pairs = {(one.host, remains.host_at(one.peer)) for one in failed}
        reporters = {host for host, _ in pairs}
        alive = {self._author(one).host for one in remains.of("completion", "timeout")}
        is_network = all(peer in alive for _, peer in pairs)
        (common, count), *rest = Counter(host for pair in pairs for host in pair if host).most_common()
        is_common = count == len(pairs) > 1 and all(other < count for _, other in rest)
        ends = {(one.host, one.port) for one in failed if one.host} | {
            (it, None) for _, it in pairs if it not in reporters
        }
        culprits = [
            Culprit(device=host, host=host, port=port, role="origin" if is_common and host == common else "suspect")
            for host, port in sorted(ends, key=lambda end: (end[0] != common, end[0], end[1] or ""))
        ]
        ways = listed(f"{host or 'a rank'} to {peer}" for host, peer in pairs)
        told = "both ends were alive" if is_network else "nothing shows whether the link or the peer died"
        hosts = common if is_common else listed(one.device or "" for one in culprits)
        yield FirstCause(
            "network" if is_network else "unknown",
            "drain" if is_common else "restart",
            f"{'a failed path' if is_network else 'a dead link or a dead peer'} at {hosts}",
            f"NCCL exhausted its retries from {ways}; {told}",
            f"Check the link counters and kernel log of {hosts}, and restart the job without the one at fault.",
            0.7 if is_common else 0.4,
            culprits,
            "yes" if is_network else "unknown",
        )

    @cached_property
    def _own_exits(self) -> list[Message]:
        """Those that neither the launcher nor an earlier failure brought about."""
        remains = self.remains
        troubled = remains.of("timeout", "lost_peer", "completion")
        ranks, pids = {remains.rank_of(one) for one in troubled} - {None}, {one.pid for one in troubled} - {None}
        first = next((one.time.replace(microsecond=0) for one in remains.of("timeout", "completion")), None)
        return [
            one
            for one in remains.of("exit") or remains.of("task_exit")
            if one.code not in TERMINATED and not (first and one.time >= first)
            if remains.rank_of(one) not in ranks and one.pid not in pids
            # A plain exit code among ranks that lost a peer is most likely one of theirs.
            if not (troubled and 0 <= (one.code or 0) <= 128)
        ]

    def _exits(self) -> Iterator[FirstCause]:
        for one in self._own_exits[:1]:
            is_alone = len({self._author(it).host for it in self._own_exits} - {None}) <= 1
            who = self._author(one, "origin" if is_alone else "suspect")
            name = _named(who)
            how = f"was ended by signal {-one.code}" if one.code and one.code < 0 else f"exited with code {one.code}"
            step = f"Read the last lines of {name} in the log, and restart the job."
            if one.code in KILLED:
                step = f"Look for the OOM killer in the kernel log of {who.host or 'its host'}, and restart the job."
            summary = f"The first to exit was {name}, which {how}"
            yield FirstCause(
                "unknown", "restart", f"the exit of {name}", summary, step, 0.8 if is_alone else 0.3, [who]
            )

    def _unexplained(self) -> FirstCause:
        """Nothing says why. The ranks may still say who."""
        on_one_host = len(self.remains.hosts) == 1 and self.remains.stays.height
        if origins := self.still.origins:
            who = ranks_named(rank for stop in origins for rank in stop.ranks)
            who += f" on {listed(self._late_hosts)}" if self._late_hosts else ""
            step = f"Restart the job. Read the kernel log and the last lines of {who}; drain a host that does it again."
            found = FirstCause("unknown", "restart", f"a hang, waiting for {who}", "", step, self.still.confidence)
            # A link may cut off a rank that entered, or one of which nothing is known. It keeps none from entering.
            found.network = "no" if on_one_host or all(stop.how == "absent" for stop in origins) else "unknown"
            return found
        headline = f"a {'hang' if self.still.end else 'crash'} whose origin is not known"
        found = FirstCause("unknown", "restart", headline, "", "Restart the job. Too little says why it stopped.", 0)
        found.network = "no" if on_one_host else "unknown"
        for one in self.remains.of("unresponsive")[:1]:
            process = self._author(one)
            found.headline, found.culprits = f"a process on {process.host} that stopped answering", [process]
            found.summary, found.confidence = f"Process {one.pid} on {process.host} {one.text}", 0.8
        return found


def _named(who: Culprit) -> str:
    return " on ".join(filter(None, [None if who.rank is None else f"rank {who.rank}", who.host])) or "a process"


def _is_trainer(process: str | None) -> bool:
    """A container's process has another id in the kernel's log, but the same name."""
    return (process or "").startswith(("python", "pt_", "torchrun"))


def _host_fault(host: str | None, summary: str, confidence: float, time: datetime | None) -> FirstCause:
    step = f"Drain {host or 'the host that `sinfo -R` lists'}, and restart the job without it."
    culprits = [Culprit(device=host, host=host)] if host else []
    headline = f"the failure of {host or 'a host'}"
    return FirstCause("host", "drain", headline, summary, step, confidence, culprits, time=time)


def _gpu_fault(who: Culprit, xid: int | None, text: str, time: datetime | None) -> FirstCause:
    gpu = f"{'a GPU' if who.gpu is None else f'GPU {who.gpu}'} of {who.host or _named(who)}"
    action: Action = "drain" if xid == FELL_OFF_THE_BUS else "restart" if xid == CONTAINED_XID else "reset"
    step = {
        "drain": f"Drain and reboot {who.host}, and restart the job without it.",
        "restart": "Restart the job. The error was contained.",
        "reset": f"Reset {gpu}, and restart the job.",
    }[action]
    headline = f"XID {xid} on {gpu}" if xid else f"a fault of {gpu}"
    return FirstCause("gpu", action, headline, f"The first fault was on {gpu}: {text}", step, 0.95, [who], time=time)
