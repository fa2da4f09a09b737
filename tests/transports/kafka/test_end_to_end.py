"""A labelled pause storm, through real Kafka into the real service."""

import gzip
import json
import subprocess

import polars as pl
import pytest

from tests.support.programs import wait_for
from tests.support.service import TAILWATCH, serving, wait_until_analysed
from tests.support.shared import SHARED, needs_shared

CASE = SHARED / "cases" / "clos-pfc_storm-1"
COUNTERS = "/interfaces/interface/state/counters"
# Under the names that switches use, where there is one.
PATHS = {
    "tx_bytes": f"{COUNTERS}/out-octets",
    "rx_bytes": f"{COUNTERS}/in-octets",
    "drops": f"{COUNTERS}/out-discards",
    "rx_errors": f"{COUNTERS}/in-errors",
    "pause_rx_frames": "/interfaces/interface/ethernet/state/counters/in-mac-pause-frames",
    "pause_tx_frames": "/interfaces/interface/ethernet/state/counters/out-mac-pause-frames",
}


def gnmic_messages():
    counters = pl.read_csv(CASE / "counters.csv.gz", try_parse_dates=True, infer_schema_length=None)
    for row in counters.with_columns(pl.col("time").dt.epoch("ns")).iter_rows(named=True):
        time, device, port = (row.pop(name) for name in ("time", "device", "port"))
        values = {PATHS.get(name, f"{COUNTERS}/{name}"): value for name, value in row.items() if value is not None}
        tags = {"source": f"{device}:6030", "interface_name": port}
        yield json.dumps([{"name": "ports", "timestamp": time, "tags": tags, "values": values}]).encode()


def collective_messages():
    rows = pl.read_csv(gzip.decompress((CASE / "collectives.csv.gz").read_bytes()))
    return rows.write_ndjson().encode().splitlines()


def incidents(client):
    wait_until_analysed(client)
    return client.get("/api/v1/incidents").json()["items"]


@needs_shared
@pytest.mark.xdist_group("kafka")
def test_a_pause_storm_gives_the_same_incident_over_kafka_over_http_and_from_files(kafka, tmp_path):
    counters, others = kafka.create_topic(partitions=3), kafka.create_topic(partitions=2)
    events, rest = list(gnmic_messages()), [*collective_messages(), (CASE / "links.csv").read_bytes()]
    files = [CASE / name for name in ("links.csv", "counters.csv.gz", "collectives.csv.gz")]
    with serving(tmp_path / "kafka", "--kafka", kafka.servers, "--topic", counters, others) as client:
        kafka.produce(others, rest)
        kafka.produce(counters, events, compression_type="zstd")

        def status():
            return client.get("/api/v1/status").json()

        wait_for(lambda: status()["transports"]["kafka"]["messages"] == len(events) + len(rest))
        assert (status()["rows"]["ports"], status()["rejects"]) == (len(events), 0)
        over_kafka = incidents(client)
    with serving(tmp_path / "http") as client:
        for path in files:
            client.post("/api/v1/ingest", content=path.read_bytes()).raise_for_status()
        over_http = incidents(client)
    analysed = subprocess.run([TAILWATCH, "analyze", *files, "--json"], capture_output=True, check=True)

    (incident,) = over_kafka
    assert incident["cause"] == "pfc_storm"
    assert (incident["culprits"][0]["device"], incident["culprits"][0]["port"]) == ("node02", "mlx5_0")
    assert over_kafka == over_http == json.loads(analysed.stdout)["incidents"]
