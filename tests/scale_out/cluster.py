"""Workers and a Ray cluster as real processes on loopback."""

import json
import os
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tailwatch.fanout.executor import private_environment
from tests.support.programs import free_port, running, wait_for
from tests.support.service import TAILWATCH

RAY = Path(sys.executable).with_name("ray")
RAY_NODES = 2


@contextmanager
def worker(log, kafka, topic, env):
    """Its `partitions()` are those that it last said it was assigned."""

    def partitions():
        assert process.poll() is None, log.read_text()
        lines = [line for line in log.read_text().splitlines(keepends=True) if '"assigned"' in line]
        return json.loads(lines[-1])["partitions"] if lines and lines[-1].endswith("\n") else []

    command = [TAILWATCH, "worker", "--kafka", kafka.servers, "--topic", topic]
    with running(command, log, env=os.environ | {"TAILWATCH_ARCHIVE__GROUP": topic} | env) as process:
        process.partitions, process.log = partitions, log
        yield process


def wait_until_shared(workers, partitions):
    wait_for(lambda: all(shares := [one.partitions() for one in workers]) and sum(map(len, shares)) == partitions)


@contextmanager
def ray_cluster(folder):
    """Two nodes of one CPU each. Gives the environment in which Tailwatch uses it for every frame."""
    port = free_port()
    address = f"127.0.0.1:{port}"
    private = private_environment(folder)
    node = ["--block", "--num-cpus=1", "--num-gpus=0", "--node-ip-address=127.0.0.1", f"--object-store-memory={2**29}"]
    node += ["--disable-usage-stats", "--min-worker-port=0", "--max-worker-port=0", "--dashboard-agent-listen-port=0"]
    # Its sockets' paths must be short.
    with tempfile.TemporaryDirectory(prefix="ray-", ignore_cleanup_errors=True) as short, ExitStack() as nodes:
        head = ["--head", f"--port={port}", "--include-dashboard=false", f"--temp-dir={short}"]
        for number, role in enumerate([head, *[[f"--address={address}"]] * (RAY_NODES - 1)]):
            log, env = folder / f"ray{number}.log", os.environ | private | {"PYTHONUNBUFFERED": "1"}
            process = nodes.enter_context(running([RAY, "start", *role, *node], log, env=env))
            wait_for(lambda log=log, node=process: "Ray runtime started" in log.read_text() or node.poll() is not None)
            assert process.poll() is None, log.read_text()
        yield private | {"TAILWATCH_RAY__ADDRESS": address, "TAILWATCH_RAY__MIN_ROWS": "0"}
