"""Schemathesis sends generated requests, valid and not, to every route of a service that holds data."""

import os
import subprocess
import venv

from benchmarks.measure import require
from tailwatch.demo.simulator import Fabric, Fault, Rollout, Scenario, Simulator, steady_jobs
from tests.support.service import open_service, serving, store_records

# Remote write and OTLP bodies are generated as plain bytes.
HOOKS = "import schemathesis\nschemathesis.serializer.alias('application/x-protobuf', 'application/octet-stream')\n"


def run(folder, examples="20"):
    fabric = Fabric.of_size(16)
    scenario = Scenario(fabric, steady_jobs(fabric), [Fault("pfc_storm", 200, 300)], [Rollout(400, "median")])
    with open_service(folder / "data") as service:
        store_records(service, Simulator(scenario).advance(600))
        service.monitor.catch_up()
    (folder / "hooks.py").write_text(HOOKS)
    with serving(folder) as client:
        command = [
            _installed(folder), "run", f"{client.base_url}/openapi.json",
            "--checks=not_a_server_error", "--phases=coverage,fuzzing", f"--max-examples={examples}", "--seed=1",
            "--no-shrink", "--suppress-health-check=all", "--request-timeout=60",
            # The event stream never ends.
            "--exclude-path=/api/v1/stream",
        ]  # fmt: skip
        failed = subprocess.run(
            command, cwd=folder, env=os.environ | {"SCHEMATHESIS_HOOKS": "hooks"}, check=False
        ).returncode
    require(not failed, (folder / "serve.log").read_text()[-20_000:])


def _installed(folder):
    """In an environment of its own: grafana-client's HTTP library replaces the urllib3 that Schemathesis needs."""
    venv.create(folder / "venv", with_pip=True)
    subprocess.run([folder / "venv/bin/pip", "install", "--quiet", "--no-compile", "schemathesis>=4,<5"], check=True)
    return folder / "venv/bin/schemathesis"
