"""The command itself, to the real service and to real Kafka."""

import gzip
import os
import subprocess
from pathlib import Path

import pytest

from tailwatch.transports.shipping.destinations import OutageError, RefusedError, ServiceDestination
from tailwatch.transports.shipping.to_kafka import KafkaDestination, kafka_options
from tailwatch_pipelines.errors import InputError
from tests.support.kafka import PASSWORD, USER
from tests.support.programs import free_port, running, wait_for
from tests.support.service import TAILWATCH, serving
from tests.transports.exporters import answering
from tests.transports.telemetry import START_S, consuming, inspector_line, numbers, wait_for_messages


def write(log, seqs):
    log.parent.mkdir(exist_ok=True)
    with log.open("ab") as file:
        file.write(b"".join(map(inspector_line, seqs)))


def ship(*arguments, **env):
    command = [TAILWATCH, "ship", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | env, check=False)


def test_following_survives_an_outage_a_kill_and_rotation(tmp_path):
    log, port = tmp_path / "llm-70b" / "node01-pid1.log", free_port()
    command = [TAILWATCH, "ship", log, "--follow", "--interval", 0.1, "--url", f"http://127.0.0.1:{port}"]
    env = os.environ | {"XDG_STATE_HOME": str(tmp_path), "TAILWATCH_INGEST_TOKEN": "sender"}
    tokens = {"TAILWATCH_TOKEN": "operator", "TAILWATCH_INGEST_TOKEN": "sender"}

    def stored(client):
        return client.get("/api/v1/records/collectives", params={"limit": 1000}).json()["items"]

    write(log, range(10))
    with running(command, tmp_path / "ship.log", env=env) as first:
        wait_for(lambda: "trying again" in (tmp_path / "ship.log").read_text())
        with serving(tmp_path / "service", port=port, env=tokens) as client:
            wait_for(lambda: len(stored(client)) == 10)
            first.kill()
            write(log, range(10, 20))
            log.rename(f"{log}.1")
            write(log, range(20, 30))
            with running(command, tmp_path / "ship.log", env=env) as second:
                wait_for(lambda: len(stored(client)) == 30)
            assert second.returncode == 0
            assert sorted((row["job"], row["seq"]) for row in stored(client)) == [("llm-70b", n) for n in range(30)]
            refused = ship(log, "--url", client.base_url)
            assert (refused.returncode, "answered 401" in refused.stderr) == (2, True)


@pytest.mark.xdist_group("kafka")
def test_a_folder_goes_to_kafka_without_loading_the_heavy_libraries(kafka, tmp_path):
    topic, folder = kafka.create_topic(), tmp_path / "llm-70b"
    write(folder / "node01-pid1.log", range(10))
    (folder / "ports.csv.gz").write_bytes(gzip.compress(f"time,device,port,tx_bytes\n{START_S},a,p1,7\n".encode()))
    (folder / "notes.txt").write_text("Nothing to see.\n")
    (tmp_path / "ship.toml").write_text(f'port = 1\n[kafka]\nusername = "{USER}"\ntls_ca = "{kafka.cert}"\n')
    flags = "--kafka", kafka.addresses["SASL_SSL"], "--topic", topic, "--config", tmp_path / "ship.toml"
    done = ship(folder, *flags, TAILWATCH_KAFKA__PASSWORD=PASSWORD, PYTHONPROFILEIMPORTTIME="1")
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert (done.returncode, "from 2 files" in done.stdout) == (0, True), done.stderr[-2000:]
    assert f"passed over {folder / 'notes.txt'}" in done.stderr
    assert "aiokafka" in imported
    assert not imported & {"polars", "duckdb", "numpy", "pyarrow", "fastapi"}
    with consuming(tmp_path / "data", kafka, topic) as client:
        wait_for_messages(client, 2)
        assert client.service.store.read("collectives")["job"].to_list() == ["llm-70b"] * 10
        assert numbers(client.service) == [7]


@pytest.mark.xdist_group("kafka")
def test_kafka_tells_an_outage_from_a_message_that_is_too_large(kafka):
    absent = KafkaDestination(kafka_options(None, f"127.0.0.1:{free_port()}", None), {})
    with pytest.raises(OutageError, match="no broker answers"):
        absent.send(b"{}", Path("a.log"), 0)
    absent.close()
    present = KafkaDestination(kafka_options(None, kafka.servers, kafka.create_topic()), {})
    with pytest.raises(RefusedError, match=r"max\.message\.bytes"):
        present.send(os.urandom(2**21), Path("a.log"), 0)
    assert present.send(b"{}", Path("a.log"), 0) == []
    present.close()


@pytest.mark.parametrize(
    ("status", "body", "error"),
    [(200, b"<html>Log in</html>", InputError), (502, b"Bad gateway", OutageError), (413, b"{}", RefusedError)],
)
def test_only_a_receipt_counts_as_delivery(status, body, error):
    with answering(lambda request: (status, {}, body)) as url, pytest.raises(error):
        ServiceDestination(url, {}).send(b"{}", Path("a.log"), 0)


def test_a_missing_file_is_bad_input(tmp_path):
    done = ship(tmp_path / "absent.log", "--url", f"http://127.0.0.1:{free_port()}")
    assert (done.returncode, "absent.log: no such file" in done.stderr) == (2, True)
