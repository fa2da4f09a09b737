"""What a simulated job and its host print when one of its GPUs falls off the bus."""

from collections.abc import Sequence
from datetime import datetime, timedelta
from itertools import product


def _bus(gpu: int) -> str:
    return f"{0x18 + 0x10 * gpu:02x}"


def kernel_log(time: datetime, host: str, gpu: int) -> bytes:
    """As `journalctl -k -o short-iso` gives it."""
    xid = f"NVRM: Xid (PCI:0000:{_bus(gpu)}:00): 79, pid=4410, name=python, GPU has fallen off the bus."
    return f"{time.isoformat(timespec='seconds')} {host} kernel: {xid}\n".encode()


def start_log(time: datetime, hosts: Sequence[str], gpus: int) -> bytes:
    """With NCCL_DEBUG=INFO, each rank says on which host and GPU it runs."""
    lines = (
        f"{time.isoformat(timespec='milliseconds')} {host}:{4409 + gpu}:{4409 + gpu} [{gpu}] NCCL INFO comm 0x1 "
        f"rank {rank} nranks {len(hosts) * gpus} cudaDev {gpu} nvmlDev {gpu} busId {_bus(gpu)}000 commId 0x2 - "
        "Init COMPLETE\n"
        for rank, (host, gpu) in enumerate(product(hosts, range(gpus)))
    )
    return "".join(lines).encode()


def job_log(stalled: datetime, timeout_seconds: int, ranks: int, silent_rank: int) -> bytes:
    """Every rank times out, except the one at fault."""
    time, timeout_ms = stalled + timedelta(seconds=timeout_seconds), timeout_seconds * 1_000
    lines = (
        f"{time.isoformat(timespec='milliseconds')} [rank{rank}]:[E ProcessGroupNCCL.cpp:632] [Rank {rank}] Watchdog "
        f"caught collective operation timeout: WorkNCCL(SeqNum=412, OpType=ALLTOALL_BASE, NumelIn=1073741824, "
        f"NumelOut=1073741824, Timeout(ms)={timeout_ms}) ran for {timeout_ms + rank} milliseconds before timing out.\n"
        for rank in range(ranks)
        if rank != silent_rank
    )
    return "".join(lines).encode()
