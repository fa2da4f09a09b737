"""What to do about each cause. Tailwatch drains nothing by itself."""

from collections.abc import Mapping

from pydantic import BaseModel

from tailwatch_pipelines.incidents.results import Cause


class Runbook(BaseModel):
    cause: Cause
    title: str
    meaning: str
    check: list[str]
    drain: str
    replace: str
    verify: str


_LINK_DRAIN = (
    "For a host's link, drain the host in the scheduler. For a link between switches, take it out of routing first "
    "and then shut it down, after checking that its siblings can carry the load."
)
_RUNBOOKS = (
    Runbook(
        cause="pfc_storm",
        title="Pause storm",
        meaning="The first culprit asks its peer to stop sending, and the pauses spread upstream. On InfiniBand it "
        "withholds credits instead. The ports that are paused the most are victims.",
        check=[
            "On the culprit host, read the NIC's pause and discard counters twice with `ethtool -S`.",
            "Compare the NIC's PCIe speed and width with its capability in `lspci -vv`: a NIC that cannot write to "
            "memory fast enough pauses its switch.",
            "Look in `dmesg` for NIC firmware and PCIe errors.",
        ],
        drain="Drain the culprit host. If the storm goes on while the host is idle, shut down its switch port.",
        replace="Reset the NIC, then reseat it. Replace it if the storm returns. Turn on the switch's pause watchdog.",
        verify="Under a bandwidth test the NIC pauses its port no more than its neighbours do.",
    ),
    Runbook(
        cause="congestion",
        title="Congestion",
        meaning="The first culprit is offered more traffic than it can send. Nothing is broken.",
        check=[
            "Find the senders: the victims include the host ports whose traffic rose at the same time.",
            "Ask whether a checkpoint, a data load or a new job began at the onset.",
            "If two NICs of one host are named, compare NCCL's choice of NICs with `nvidia-smi topo -m`.",
        ],
        drain="Drain nothing. Throttle, move or postpone the competing traffic.",
        replace="Give storage traffic its own priority or NICs, or place the jobs so that they share fewer links.",
        verify="The port's traffic, queue and ECN marks are back at their earlier levels.",
    ),
    Runbook(
        cause="ecmp_imbalance",
        title="Uneven ECMP",
        meaning="One uplink carries traffic that its siblings used to share.",
        check=[
            "On the switch, confirm that every uplink is a next hop, with equal weights.",
            "Compare its hash fields and seed with those of its neighbours, and look for a recent routing change.",
        ],
        drain="Drain nothing. Taking the hot uplink out only moves the load.",
        replace="Restore the routes or the hash settings. More queue pairs for each connection "
        "(`NCCL_IB_QPS_PER_CONNECTION`) or adaptive routing spread a few large flows better.",
        verify="The switch's uplinks carry about the same traffic again.",
    ),
    Runbook(
        cause="link_errors",
        title="Corrupt frames",
        meaning="Frames arrive damaged at the first culprit, and each loss makes the sender repeat itself. The fault "
        "may be at either end, or in the cable.",
        check=[
            "Read the error and FEC counters, and the light levels, at both ends (`ethtool -m`, `mlxlink`).",
            "A low received level at one end points to the fibre, or to the other end's transmitter.",
        ],
        drain=_LINK_DRAIN,
        replace="Clean and reseat both ends. Then swap the cable or optics, one part at a time.",
        verify="The error counters stay flat through ten minutes at full load.",
    ),
    Runbook(
        cause="link_degraded",
        title="Lost speed",
        meaning="The link is up, but slower than before or than its equals.",
        check=[
            "Read the speed, width and FEC mode at both ends (`ethtool`, `ibstat`).",
            "Read each lane's light level: one dead lane lowers the width.",
        ],
        drain=_LINK_DRAIN,
        replace="Reset the port so that it trains again. If it stays slow, swap the cable or optics.",
        verify="Both ends report the designed speed, and `tailwatch audit` has no speed finding.",
    ),
    Runbook(
        cause="link_down",
        title="Dead or flapping link",
        meaning="A link that carried traffic went down. Its flows crowd onto other links, or stop.",
        check=[
            "Read both ends' logs for the reason, and see whether someone shut the port down.",
            "If several links of one device are named, check that device's power and uptime.",
        ],
        drain="Shut down a flapping link: it does more harm than a dead one. For a host's link, drain the host.",
        replace="Reseat both ends, then swap the cable or optics.",
        verify="The link stays up for ten minutes under load, and carries its share of the traffic.",
    ),
    Runbook(
        cause="straggler",
        title="Straggler",
        meaning="A rank reaches its collectives late, and the others wait for it. The network is not the reason.",
        check=[
            "On the culprit host, read clocks, temperature and throttling with `nvidia-smi -q`.",
            "Look for other processes, memory pressure and a slow data loader.",
            "With no culprit, a different rank is late each time: look at garbage collection and data loading.",
        ],
        drain="Drain the host at the job's next checkpoint. With no culprit, drain nothing.",
        replace="Run `dcgmi diag -r 3`. If it fails, mend the cooling or replace the GPU. If the slowness "
        "follows the rank to another host, the job's work is split unevenly.",
        verify="A compute benchmark on the host matches its neighbours.",
    ),
    Runbook(
        cause="hang",
        title="Hang",
        meaning="The job makes no progress. Its GPUs read 100% because they wait inside a collective; the culprit is "
        "the rank that never entered it.",
        check=[
            "Before anything is killed, save the culprit's stack (`py-spy dump`) and the flight recorder's dumps.",
            "Look in the culprit host's `dmesg` for XID errors and out-of-memory kills.",
        ],
        drain="Cancel the job, and restart it from its checkpoint without the culprit host.",
        replace="After an XID, reset or replace the GPU. If the stack is in the job's own code, the host is sound.",
        verify="The host passes `dcgmi diag -r 3` and an all-reduce test with its neighbours.",
    ),
    Runbook(
        cause="crash",
        title="Crash",
        meaning="A process or a host of the job died, and the other ranks were stopped or failed because of it.",
        check=[
            "Read the culprit's last lines in the job's log. Later errors from other ranks are only aftermath.",
            "Look in the culprit host's `dmesg` for XID errors and out-of-memory kills.",
        ],
        drain="Drain the host only if its GPU, NIC or kernel reported a fault, or the scheduler lost it.",
        replace="After a hardware XID, reset the GPU or reboot the host. After an exception, fix the program.",
        verify="The job passes the step at which it died.",
    ),
    Runbook(
        cause="change",
        title="Recorded change",
        meaning="The slowdown began just after a recorded change, and no port or rank explains it. Timing alone is "
        "not proof.",
        check=["Read the change's verdict under `GET /api/v1/regressions`, which compares with untouched hosts."],
        drain="Stop the rollout.",
        replace="Roll it back on a few hosts, and record that with `POST /api/v1/changes`.",
        verify="The rollback's verdict is an improvement, and the incident ends.",
    ),
    Runbook(
        cause="unexplained",
        title="Unexplained slowdown",
        meaning="The job is slower, and nothing that is measured says why.",
        check=[
            "Check any port or host that the evidence names, and run `tailwatch doctor` for what is not measured.",
            "Ask the job's owner whether its code, data or batch size changed.",
            "If several jobs slowed together, look for a change that nobody recorded.",
        ],
        drain="Drain nothing yet.",
        replace="Run nccl-tests on halves of the job's hosts until the slow part is found.",
        verify="The job's collectives return to their baseline, and the incident ends.",
    ),
)
RUNBOOKS: Mapping[Cause, Runbook] = {runbook.cause: runbook for runbook in _RUNBOOKS}


def runbook_path(cause: Cause) -> str:
    return f"/api/v1/runbooks/{cause}"


def runbooks_markdown() -> str:
    """The page docs/runbooks.md."""
    lines = ["# Runbooks", "", "One for each cause. An incident's `runbook` is the route that serves the same text."]
    for book in _RUNBOOKS:
        lines += ["", f"## {book.cause}", "", f"**{book.title}.** {book.meaning}", ""]
        lines += [f"- **Check.** {step}" for step in book.check]
        lines += [f"- **Drain.** {book.drain}", f"- **Mend.** {book.replace}", f"- **Verify.** {book.verify}"]
    return "\n".join(lines) + "\n"
