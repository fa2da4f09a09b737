"""InfluxDB's, Prometheus' and OpenTelemetry's write protocols, as their senders see them."""

import gzip
import json
import struct

import cramjam
import pytest
from google.protobuf.json_format import ParseDict
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import (
    ExportMetricsServiceRequest,
    ExportMetricsServiceResponse,
)

from tests.support.service import client_of, open_service
from tests.transports.protobuf import field, integer, varint
from tests.transports.telemetry import START, START_S, numbers, rejects

INFLUX = ["/write?db=telegraf", "/api/v2/write?org=any&bucket=any"]
PROTOBUF, JSON = {"Content-Type": "application/x-protobuf"}, {"Content-Type": "application/json"}
V1 = PROTOBUF | {"Content-Encoding": "snappy"}
V2 = V1 | {"Content-Type": "application/x-protobuf;proto=io.prometheus.write.v2.Request"}
WRITTEN = "X-Prometheus-Remote-Write-Samples-Written"
SENT_BYTES = {"__name__": "node_infiniband_port_data_transmitted_bytes_total", "device": "mlx5_0", "port": "1"}


def line(value, time=START_S * 10**9):
    return f"ports,device=leaf1,port=swp1 tx_bytes={value}i {time}\n"


def write_request(version, *series):
    """Encoded from the specification, and not with the decoder's own messages. A series is labels, value and time."""
    symbols, body = [""], b""
    for labels, value, time_ms in series:
        sample = field(2, b"\x09" + struct.pack("<d", value) + integer(2, time_ms))
        if version == 1:
            pairs = (field(1, field(1, name.encode()) + field(2, text.encode())) for name, text in labels.items())
            body += field(1, b"".join(pairs) + sample)
        else:
            references = b"".join(varint(len(symbols) + number) for number in range(2 * len(labels)))
            symbols += [text for pair in labels.items() for text in pair]
            body += field(5, field(1, references) + sample)
    table = b"".join(field(4, symbol.encode()) for symbol in symbols) if version == 2 else b""
    return bytes(cramjam.snappy.compress_raw(table + body))


def export_request(*values, name="nvswitch_interface_if_out_octets"):
    port = [{"key": "interface", "value": {"stringValue": "swp1"}}]
    points = [
        {"attributes": port, "timeUnixNano": str((START_S + number) * 10**9), "asInt": str(value)}
        for number, value in enumerate(values)
    ]
    metric = {"name": name, "sum": {"aggregationTemporality": 2, "isMonotonic": True, "dataPoints": points}}
    return {"resourceMetrics": [{"scopeMetrics": [{"metrics": [metric]}]}]}


def as_protobuf(request):
    return ParseDict(request, ExportMetricsServiceRequest()).SerializeToString()


def test_line_protocol_in_every_precision_plain_or_compressed(client, service):
    precisions = {"n": 9, "ns": 9, "u": 6, "us": 6, "ms": 3, "s": 0, "": 9}
    for number, (precision, zeros) in enumerate(precisions.items()):
        body = line(number, START_S * 10**zeros).encode()
        plain = client.post(f"{INFLUX[0]}&precision={precision}", content=body)
        packed = client.post(
            f"{INFLUX[1]}&precision={precision}", content=gzip.compress(body), headers={"Content-Encoding": "gzip"}
        )
        assert (plain.status_code, plain.content, packed.status_code) == (204, b"", 204)
    assert numbers(service) == list(range(len(precisions)))
    assert set(service.store.read("ports")["time"]) == {START}


def test_a_stated_precision_overrules_the_size_of_the_time(client, service):
    client.post("/write?precision=ms", content=line(1, 86_400_000))
    assert service.store.read("ports")["time"][0].isoformat() == "1970-01-02T00:00:00+00:00"
    assert "precision" in client.post("/write?precision=fortnights", content=line(1)).json()["error"]


def test_bad_lines_are_named_in_each_versions_shape_and_the_rest_is_stored(client, service):
    first = client.post(INFLUX[0], content=line(1) + "ports,device=a tx_bytes=\N{SNOWMAN} 1\n")
    assert first.status_code == 400
    assert first.json()["error"].startswith("partial write: unable to parse request, line 2")
    assert first.headers["X-Influxdb-Error"].startswith("partial write")
    second = client.post(INFLUX[1], content="not line protocol")
    assert (second.status_code, second.json()["code"]) == (400, "invalid")
    assert "partial" not in second.json()["message"]
    assert (numbers(service), len(rejects(service))) == ([1], 2)


def test_the_same_reading_without_a_time_is_a_new_sample(client, service):
    for _ in range(2):
        client.post("/write?device=node01", content="ethtool,interface=eth0 tx_bytes_phy=5i")
    assert service.store.read("ports")["device"].to_list() == ["node01", "node01"]


def test_what_influx_clients_ask_first(client):
    for response in (client.get("/ping"), client.head("/ping")):
        assert (response.status_code, response.headers["X-Influxdb-Version"][:3]) == (204, "1.8")
    assert client.post("/query", data={"q": 'CREATE DATABASE "telegraf"'}).json() == {"results": [{"statement_id": 0}]}
    assert client.post("/query", data={"q": "SELECT * FROM cpu"}).status_code == 400


@pytest.mark.parametrize(("version", "headers"), [(1, V1), (2, V2)])
def test_remote_write_counts_what_it_took(client, service, version, headers):
    body = write_request(version, (SENT_BYTES, 7, START_S * 1000), ({"__name__": "go_goroutines"}, 9, START_S * 1000))
    for _ in range(2):
        response = client.post("/api/v1/write?device=node01", content=body, headers=headers)
        assert (response.status_code, response.headers[WRITTEN]) == (204, "2")
    stored = service.store.read("ports").select("time", "device", "port", "tx_bytes")
    assert stored.rows() == [(START, "node01", "mlx5_0", 7)]


def test_remote_write_refuses_for_good_what_it_cannot_read(client, service):
    body = write_request(1, (SENT_BYTES, 7, START_S * 1000), (SENT_BYTES, 8, -5))
    for unknown in (JSON, {"Content-Type": "application/x-protobuf;proto=v3"}, {"Content-Encoding": "zstd"}):
        assert client.post("/api/v1/write", content=body, headers=V1 | unknown).status_code == 415
    assert numbers(service) == []
    garbled = client.post("/api/v1/write", content=b"\x05\xff\xff", headers=V1)
    assert (garbled.status_code, garbled.headers[WRITTEN]) == (400, "0")
    partial = client.post("/api/v1/write", content=body, headers=V1)
    assert (partial.status_code, partial.headers[WRITTEN], numbers(service)) == (400, "1", [7])


def test_otlp_is_answered_in_its_own_content_type(client, service):
    binary = client.post(
        "/v1/metrics?device=leaf1",
        content=gzip.compress(as_protobuf(export_request(1))),
        headers=PROTOBUF | {"Content-Encoding": "gzip"},
    )
    assert (binary.status_code, binary.headers["Content-Type"], binary.content) == (200, "application/x-protobuf", b"")
    text = client.post("/v1/metrics?device=leaf1", json=export_request(1, 2**60 + 1))
    assert (text.status_code, text.json()) == (200, {})
    assert numbers(service) == [1, 2**60 + 1]
    assert set(service.store.read("ports")["device"]) == {"leaf1"}


def test_otlp_reports_partial_success(client, service):
    request = export_request(5, 6)
    request["resourceMetrics"][0]["scopeMetrics"][0]["metrics"][0]["sum"]["dataPoints"][1]["timeUnixNano"] = 2**64 - 1
    assert client.post("/v1/metrics", json=request).json()["partialSuccess"]["rejectedDataPoints"] == "1"
    response = client.post("/v1/metrics", content=as_protobuf(request), headers=PROTOBUF)
    partial = ExportMetricsServiceResponse.FromString(response.content).partial_success
    assert (response.status_code, partial.rejected_data_points, numbers(service)) == (200, 1, [5])
    assert partial.error_message
    assert all(reject.raw for reject in rejects(service))


def test_otlp_refusals_are_rpc_statuses(client):
    text = client.post("/v1/metrics", content=b"{", headers=JSON)
    assert (text.status_code, text.json()["code"]) == (400, 3)
    binary = client.post("/v1/metrics", content=b"\xff\xff", headers=PROTOBUF)
    assert (binary.status_code, binary.content[:3]) == (400, b"\x08\x03\x12")
    assert client.post("/v1/metrics", content=b"{}", headers={"Content-Type": "text/plain"}).status_code == 415


def test_valid_requests_that_hold_nothing_of_use_succeed(client, service):
    requests = [
        *((path, body, {}) for path in INFLUX for body in (b"", gzip.compress(b"\n"), b"# no", b"cpu,host=a idle=3.5")),
        ("/api/v1/write", write_request(1), V1),
        ("/api/v1/write", write_request(2), V2),
        ("/api/v1/write", bytes(cramjam.snappy.compress_raw(field(3, b"\x08\x01"))), V1),
        ("/v1/metrics", b"", PROTOBUF),
        ("/v1/metrics", b"{}", JSON),
        ("/v1/metrics", json.dumps(export_request(1, name="http_requests")), JSON),
    ]
    for path, body, headers in requests:
        assert client.post(path, content=body, headers=headers).is_success, (path, body)
    assert (numbers(service), rejects(service)) == ([], [])


def test_every_route_pushes_back_with_503_and_takes_the_same_later(client, service):
    requests = [
        (INFLUX[0], line(1), {}),
        (INFLUX[1], line(2), {}),
        ("/api/v1/write", write_request(1, (SENT_BYTES, 3, START_S * 1000)), V1),
        ("/v1/metrics", as_protobuf(export_request(4)), PROTOBUF),
    ]
    with service.ingestor.holding(2**40):
        for path, body, headers in requests:
            response = client.post(path, content=body, headers=headers)
            assert (response.status_code, response.headers["Retry-After"]) == (503, "5")
    assert numbers(service) == []
    assert all(client.post(path, content=body, headers=headers).is_success for path, body, headers in requests)
    assert numbers(service) == [1, 2, 3, 4]


def test_the_size_limit_counts_after_decompression(tmp_path):
    large = b" " * 2**21
    requests = [
        *((path, gzip.compress(large), {}) for path in INFLUX),
        ("/api/v1/write", bytes(cramjam.snappy.compress_raw(large)), V1),
        ("/v1/metrics", gzip.compress(large), JSON),
    ]
    with open_service(tmp_path, limits={"body_mb": 1}) as service, client_of(service) as client:
        statuses = [client.post(path, content=body, headers=headers).status_code for path, body, headers in requests]
    assert statuses == [413] * 4
