"""The main job on outside data: labelled simulated clusters, real benchmark logs and a real switch's capture."""

import json
import re

import pytest

import tailwatch as library
from tests.support.commands import tailwatch
from tests.support.shared import SHARED, needs_shared

pytestmark = needs_shared
LOGS = SHARED / "files/nccl-tests/a100-slingshot"
BEFORE, AFTER = (LOGS / f"sysa_r8_all_reduce_cfg4_nccl{version}.log" for version in ("2.18", "2.21"))


def send(service, client, case, order):
    """Each file is analysed before the next one arrives."""
    for name in order:
        for path in (SHARED / "cases" / case).glob(f"{name}.csv*"):
            assert client.post("/api/v1/ingest", content=path.read_bytes()).json()["rejected"] == 0
            service.monitor.catch_up()
    return {kind: client.get(f"/api/v1/{kind}").json()["items"] for kind in ("incidents", "regressions", "alerts")}


def test_a_pause_storm_is_one_incident_even_when_its_counters_come_late(service, client):
    found = send(service, client, "clos-pfc_storm-1", ["collectives", "counters", "links"])
    (incident,) = found["incidents"]
    culprit = incident["culprits"][0]
    assert (incident["cause"], culprit["device"], culprit["port"]) == ("pfc_storm", "node02", "mlx5_0")
    assert [alert["state"] for alert in found["alerts"] if alert["incident_id"] == incident["id"]] == ["resolved"]
    case = SHARED / "cases/clos-pfc_storm-1"
    assert json.loads(tailwatch("analyze", case, "--json").stdout)["incidents"] == [incident]
    assert library.analyze(library.read(case)).incidents[0].model_dump(mode="json") == incident


@pytest.mark.parametrize(
    ("case", "regressions"), [("clos-change-2", 1), ("clos-change_aa-2", 0), ("clos-healthy-2", 0)]
)
def test_only_the_harmful_change_is_a_regression(service, client, case, regressions):
    found = send(service, client, case, ["links", "changes", "counters", "collectives"])
    assert [item["verdict"] for item in found["regressions"]].count("regression") == regressions
    assert regressions or not found["incidents"]


def test_compare_shows_the_band_of_sizes_that_an_nccl_upgrade_slowed():
    table = tailwatch("compare", BEFORE, AFTER, status=1).stdout
    slower = re.findall(r"^\s*AllReduce\s.*?(\d+ [KMG]?i?B)\b.*regression", table, re.MULTILINE)
    assert {"256 KiB", "512 KiB", "1 MiB", "2 MiB", "4 MiB"} <= set(slower)
    assert not {"128 KiB", "16 MiB"} & set(slower)
    assert library.compare(library.read(BEFORE), library.read(AFTER)).verdict == "regression"


def test_an_arista_capture_can_be_queried(client):
    capture = (SHARED / "files/gnmic/arista_subscribe_json_stream.txt").read_bytes()
    assert client.post("/api/v1/ingest", content=capture).is_success
    rows = client.get("/api/v1/records/ports", params={"device": "10.20.30.67", "port": "Ethernet49/1"}).json()["items"]
    assert [row["tx_bytes"] for row in rows if row["tx_bytes"]][:3] == [54831237, 54831114, 54830991]
