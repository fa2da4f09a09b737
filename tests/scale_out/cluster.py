"""Workers and a Ray cluster as real processes on loopback."""

import json
import os
import secrets
import sys
from contextlib import contextmanager
from pathlib import Path

from tailwatch.ray_executor import private_environment
from tests.support.programs import free_port, running, wait_for
from tests.support.service import TAILWATCH

RAY_NODES = Path(__file__).with_name("ray_nodes.py")
# Ray reads it once in a process's life, so every cluster of a run has the same.
RAY_TOKEN = secrets.token_hex(32)


@contextmanager
def worker(log, kafka, topic, env):
    """Its `partitions()` are those that it last said it was assigned."""

    def partitions():
        assert process.poll() is None, log.read_text()
        lines = [line for line in log.read_text().splitlines(keepends=True) if '"assigned"' in line]
        return json.loads(lines[-1])["partitions"] if lines and lines[-1].endswith("\n") else []

    command = [TAILWATCH, "worker", "--kafka", kafka.servers, "--topic", topic]
    with running(command, log, env=os.environ | env) as process:
        process.partitions, process.log = partitions, log
        yield process


def wait_until_shared(workers, partitions):
    wait_for(lambda: all(shares := [one.partitions() for one in workers]) and sum(map(len, shares)) == partitions)


@contextmanager
def ray_cluster(folder, env=None):
    """Two nodes of one CPU each. Gives the environment in which Tailwatch uses it for every frame."""
    address = f"127.0.0.1:{(port := free_port())}"
    private = private_environment(folder) | {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": RAY_TOKEN}
    log = folder / "ray.log"
    with running([sys.executable, RAY_NODES, port], log, env=os.environ | (env or {}) | private) as nodes:
        wait_for(lambda: "ready" in log.read_text().splitlines() or nodes.poll() is not None, seconds=180)
        assert nodes.poll() is None, log.read_text()
        yield private | {"TAILWATCH_RAY__ADDRESS": address, "TAILWATCH_RAY__MIN_ROWS": "0"}
