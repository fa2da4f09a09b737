"""Writes this format's fixture, once: `python -m tests.store.released.make`. The data is simulated."""

import json
import tarfile
import tempfile
from pathlib import Path

from tailwatch.demo.simulator import Fabric, Fault, Rollout, Scenario, Simulator, steady_jobs
from tailwatch.store.layout import FORMAT_VERSION
from tailwatch.store.sealing import seal_everything
from tailwatch_pipelines.records import RECORDS
from tests.support.service import SetClock, client_of, open_service, store_records

LISTS = [f"/api/v1/{name}" for name in ("incidents", "events", "regressions", "changes", "alerts", "rejects")]


def write_store(folder):
    fabric = Fabric(hosts=4, gpus_per_host=2, hosts_per_leaf=2)
    scenario = Scenario(fabric, steady_jobs(fabric), [Fault("pfc_storm", 150, 240)], [Rollout(480, "median")])
    simulator = Simulator(scenario)
    with open_service(folder / "data", SetClock()) as service, client_of(service) as client:
        store_records(service, simulator.advance(600))
        seal_everything(service.store)
        store_records(service, simulator.advance(120))
        client.post("/api/v1/ingest", content="time,device,port,drops\nsoon,leaf1,swp1,1\n")
        service.monitor.catch_up()
        answers = {"sql": {}, "lists": {path: client.get(path).json()["items"] for path in LISTS}}
        for name, record in RECORDS.items():
            cells = ", ".join(f'"{column}"::TEXT' for column in record.schema)
            lines = f"SELECT [{cells}]::TEXT line FROM {name}"
            sql = f"SELECT count(*), md5(string_agg(line, '' ORDER BY line)) FROM ({lines})"
            answers["sql"][sql] = client.post("/api/v1/sql", json={"sql": sql}).json()["rows"]
    (folder / "answers.json").write_text(json.dumps(answers))


if __name__ == "__main__":
    with (
        tempfile.TemporaryDirectory() as scratch,
        tarfile.open(Path(__file__).with_name(f"format-{FORMAT_VERSION}.tar.xz"), "x:xz") as archive,
    ):
        write_store(Path(scratch))
        for name in ("data", "answers.json"):
            archive.add(Path(scratch, name), name)
