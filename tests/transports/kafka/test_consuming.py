"""Ordinary work, on the real broker."""

import json
import logging
import time

import pytest

from tailwatch.config import load_settings
from tailwatch.tasks import transport_tasks
from tailwatch.transports.kafka import catalog
from tailwatch_pipelines.errors import InputError
from tests.support.kafka import PASSWORD, USER, self_signed
from tests.support.programs import wait_for
from tests.transports.telemetry import (
    consuming,
    event,
    events,
    inspector_line,
    numbers,
    progress,
    rejects,
    wait_for_messages,
)

pytestmark = pytest.mark.xdist_group("kafka")


def test_every_partition_of_every_topic_is_read_and_shown(kafka, tmp_path):
    first, second = kafka.create_topic(partitions=3), kafka.create_topic()
    for partition in range(3):
        kafka.produce(first, events(100 * partition, 100 * partition + 100), partition=partition)
    with consuming(tmp_path, kafka, first, second) as client:
        kafka.produce(second, events(300, 350))
        wait_for_messages(client, 350)
        assert numbers(client.service) == list(range(350))
        shown = client.get("/api/v1/status").json()["transports"]["kafka"]
        assert (shown["state"], shown["lag"], shown["problem"]) == ("reading", 0, None)
        assert {"topic": first, "partition": 2, "offset": 100, "lag": 0} in shown["partitions"]
        assert client.get("/readyz").status_code == 200


def test_a_restart_goes_on_from_the_stored_offsets(kafka, tmp_path):
    topic = kafka.create_topic(partitions=2)
    kafka.produce(topic, events(0, 50))
    with consuming(tmp_path, kafka, topic) as client:
        wait_for_messages(client, 50)
    kafka.produce(topic, events(50, 70))
    with consuming(tmp_path, kafka, topic) as client:
        wait_for_messages(client, 20)
        assert numbers(client.service) == list(range(70))


def test_rows_and_offsets_are_one_batch(kafka, tmp_path):
    topic = kafka.create_topic()
    with consuming(tmp_path, kafka, topic) as client:
        writer, batches = client.service.ingestor.writer, []
        submit = writer.submit
        writer.submit = lambda batch: batches.append(batch) or submit(batch)
        kafka.produce(topic, [*events(0, 20), inspector_line(1)])
        wait_for_messages(client, 21)
    rows = 0
    for batch in batches:
        rows += sum(frame.height for frame in batch.records.values())
        assert json.loads(batch.state[f"kafka/position/{topic}/0"])["offset"] == rows
    assert rows == 21


def test_headers_name_the_job_and_device_and_redelivery_changes_nothing(kafka, tmp_path):
    topic, sent_ms = kafka.create_topic(), int(time.time() - 3600) * 1000
    timeless = b'node_network_transmit_bytes_total{device="eth0"} 7'
    kafka.produce(topic, [timeless], headers={"device": "node05"}, timestamp_ms=sent_ms)
    kafka.produce(topic, [timeless], headers={"device": "node05"}, timestamp_ms=sent_ms + 10_000)
    kafka.produce(topic, [inspector_line(1), b"nonsense"], headers={"job": "llm-70b"})
    for _ in range(2):
        with consuming(tmp_path, kafka, topic) as client:
            wait_for_messages(client, 4)
            store = client.service.store
            ports = store.read("ports").sort("time")
            assert ports["device"].to_list() == ["node05", "node05"]
            assert ports["time"].dt.epoch("ms").to_list() == [sent_ms, sent_ms + 10_000]
            assert store.read("collectives")["job"].to_list() == ["llm-70b"]
            assert [reject.source for reject in rejects(client.service)] == [f"topic {topic}, partition 0, offset 3"]
            store.state.delete(f"kafka/position/{topic}/0")


def test_every_codec_is_read(kafka, tmp_path):
    topic = kafka.create_topic()
    for number, codec in enumerate(["gzip", "snappy", "lz4", "zstd"]):
        kafka.produce(topic, events(50 * number, 50 * number + 50), compression_type=codec)
    with consuming(tmp_path, kafka, topic) as client:
        wait_for_messages(client, 200)
        assert numbers(client.service) == list(range(200))


def test_a_mistyped_topic_is_named_and_not_created(kafka, tmp_path):
    with consuming(tmp_path, kafka, "telemetyr") as client:
        assert wait_for(lambda: progress(client)["absent_topics"]) == {"telemetyr": "does not exist yet"}
        assert "telemetyr" not in kafka.topics()
        assert client.get("/readyz").status_code == 200
        kafka.produce("telemetyr", [event(1)])
        wait_for_messages(client, 1)
        assert progress(client)["absent_topics"] == {}


def test_a_broker_without_topic_ids_is_read_too(kafka, tmp_path, monkeypatch):
    monkeypatch.setattr(catalog._Describe, "_CLASSES", ())
    topic = kafka.create_topic()
    kafka.produce(topic, events(0, 10))
    with consuming(tmp_path, kafka, topic) as client:
        wait_for_messages(client, 10)
        assert json.loads(client.service.store.state.get(f"kafka/position/{topic}/0"))["topic_id"] is None
    kafka.delete_topic(topic)
    kafka.produce(kafka.create_topic(topic), events(10, 13))
    with consuming(tmp_path, kafka, topic) as client:
        wait_for_messages(client, 3)
        assert numbers(client.service) == list(range(13))


@pytest.mark.parametrize(
    ("protocol", "mechanism"),
    [("SSL", None), ("SASL_PLAINTEXT", "SCRAM-SHA-256"), ("SASL_SSL", "PLAIN"), ("SASL_SSL", "SCRAM-SHA-512")],
)
def test_tls_and_sasl(kafka, tmp_path, caplog, protocol, mechanism):
    caplog.set_level(logging.DEBUG)
    topic, options = kafka.create_topic(), {"servers": kafka.addresses[protocol]}
    kafka.produce(topic, events(0, 5))
    if protocol.endswith("SSL"):
        options["tls_ca"] = kafka.cert
    if mechanism:
        (tmp_path / "password").write_text(f"{PASSWORD}\n")
        options |= {"username": USER, "password_file": tmp_path / "password", "sasl_mechanism": mechanism}
    else:
        options |= {"tls_cert": kafka.cert, "tls_key": kafka.key}
    with consuming(tmp_path / "data", kafka, topic, options=options) as client:
        wait_for_messages(client, 5)


def test_a_wrong_password_is_explained_but_not_shown_and_can_be_corrected(kafka, tmp_path, caplog, capsys):
    topic, password = kafka.create_topic(), tmp_path / "password"
    kafka.produce(topic, events(0, 5))
    password.write_text("last-months-password")
    options = {"servers": kafka.addresses["SASL_PLAINTEXT"], "username": USER, "password_file": password}
    with consuming(tmp_path / "data", kafka, topic, options=options) as client:
        assert "Invalid username or password" in wait_for(lambda: progress(client)["problem"])
        assert client.get("/readyz").json()["failing"] == ["kafka"]
        assert "last-months" not in client.get("/api/v1/status").text + caplog.text + "".join(capsys.readouterr())
        password.write_text(PASSWORD)
        wait_for_messages(client, 5)


def test_a_broker_with_another_certificate_is_refused(kafka, tmp_path):
    options = {"servers": kafka.addresses["SSL"], "tls_ca": self_signed(tmp_path)[0]}
    with consuming(tmp_path / "data", kafka, "any", options=options) as client:
        assert "CERTIFICATE_VERIFY_FAILED" in wait_for(lambda: progress(client)["problem"])


def test_the_password_comes_from_the_environment(monkeypatch):
    monkeypatch.setenv("TAILWATCH_KAFKA__PASSWORD", "from-the-environment")
    settings = load_settings(kafka={"servers": "a:9092, b:9092", "username": "reader"})
    assert settings.kafka.password.get_secret_value() == "from-the-environment"
    assert settings.kafka.servers == "a:9092,b:9092"
    assert "from-the-environment" not in repr(settings)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"servers": "kafka://reader:secret@broker:9092"}, "kafka.servers: write each server as host:port"),
        ({"topics": ["two words"]}, "kafka.topics: name one topic or more"),
        ({"username": "reader"}, "SASL needs both"),
        ({"tls_ca": __file__}, "kafka.tls_ca: .* holds no PEM certificate"),
    ],
)
def test_a_mistake_in_the_settings_stops_the_start(options, message):
    with pytest.raises(InputError, match=message) as raised:
        transport_tasks(load_settings(kafka={"servers": "127.0.0.1:9092", **options}))
    assert "secret" not in str(raised.value)
