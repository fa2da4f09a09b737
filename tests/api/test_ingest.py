import gzip

import pytest

from tests.support.service import SetClock, client_of, open_service

HEADER = "time,device,port,tx_bytes\n"
TWO_ROWS = HEADER + "2026-11-02T00:00:00Z,leaf1,swp1,18446744073709551615\n2026-11-02T00:00:10Z,leaf1,swp1,7\n"


def post(client, body, **params):
    return client.post("/api/v1/ingest", content=body, params=params)


def test_rows_come_back_exact_newest_first_and_once(client):
    for _ in range(2):
        assert post(client, TWO_ROWS).json()["accepted"] == 2
    page = client.get("/api/v1/records/ports").json()
    assert [(row["time"], row["tx_bytes"], row["drops"]) for row in page["items"]] == [
        ("2026-11-02T00:00:10Z", 7, None),
        ("2026-11-02T00:00:00Z", 2**64 - 1, None),
    ]
    assert page["next"] is None


@pytest.mark.parametrize(
    ("query", "count"),
    [
        ("from=2026-11-02T00:00:05Z", 1),
        ("to=2026-11-02T00:00:10Z", 2),
        ("to=2026-11-02T01:00:05+01:00", 1),
        ("from=1793577605000", 1),
        ("from=0", 2),
        ("device=leaf1' OR '1'='1", 0),
    ],
)
def test_filters(client, query, count):
    post(client, TWO_ROWS)
    assert len(client.get(f"/api/v1/records/ports?{query}").json()["items"]) == count


@pytest.mark.parametrize(
    ("path", "status"),
    [("ports?cursor=x", 400), ("ports?from=soon", 400), ("ports?job=a", 400), ("ports?limit=10001", 422), ("x", 404)],
)
def test_a_bad_query_is_explained(client, path, status):
    response = client.get(f"/api/v1/records/{path}")
    assert response.status_code == status
    assert isinstance(response.json()["detail"], str)


def test_a_bad_row_is_set_aside_once_with_its_line_and_the_rest_goes_on(client):
    for _ in range(2):
        receipt = post(client, TWO_ROWS + "2026-11-02T00:00:20Z,leaf1,swp1,many\n", name="ports.csv").json()
    assert (receipt["accepted"], receipt["rejected"]) == (2, 1)
    assert receipt["errors"][0].startswith("ports.csv, line 4: tx_bytes")
    assert client.get("/api/v1/status").json()["rejects"] == 1
    (reject,) = client.get("/api/v1/rejects").json()["items"]
    assert client.get(f"/api/v1/rejects/{reject['id']}/raw").text == HEADER + "2026-11-02T00:00:20Z,leaf1,swp1,many\n"


@pytest.mark.parametrize("body", [b"", b"\x00\x01\x02", b"hello there", HEADER + "x,leaf1,swp1,1\n"])
def test_a_body_with_nothing_readable_gets_400(client, body):
    response = post(client, body)
    assert response.status_code == 400
    assert response.json()["errors"]


def test_rejects_are_replayed_after_a_fix_to_the_settings(tmp_path):
    with open_service(tmp_path) as service, client_of(service) as client:
        assert post(client, HEADER + "01/02/2026 10:00:00,leaf1,swp1,1\n").status_code == 400
        post(client, b"never readable")
        assert client.post("/api/v1/rejects/replay").json()["accepted"] == 0
    with open_service(tmp_path, read={"date_order": "day-first"}) as service, client_of(service) as client:
        receipt = client.post("/api/v1/rejects/replay").json()
        assert (receipt["accepted"], receipt["rejected"]) == (1, 1)
        assert client.get("/api/v1/records/ports").json()["items"][0]["time"] == "2026-02-01T10:00:00Z"
        assert [item["preview"] for item in client.get("/api/v1/rejects").json()["items"]] == ["never readable"]


def test_a_file_without_times_is_stamped_once_and_known_again_by_its_content(tmp_path):
    clock = SetClock()
    with open_service(tmp_path, clock) as service, client_of(service) as client:
        for device in ("node1", "node1", "node2"):
            assert post(
                client, "NIC statistics:\n     rx_bytes_phy: 12\n     tx_bytes_phy: 3\n", device=device
            ).is_success
            clock.advance(minutes=1)
        rows = client.get("/api/v1/records/ports").json()["items"]
    assert [(row["device"], row["time"][11:16]) for row in rows] == [("node2", "00:02"), ("node1", "00:00")]


def test_a_switch_that_stamps_the_last_change_has_its_rise_booked_in_the_last_interval(tmp_path):
    from tailwatch_pipelines.signals.ports import queue_signals

    clock = SetClock()
    with open_service(tmp_path, clock, ingest={"last_change_devices": ["arista-*"]}) as service:
        with client_of(service) as client:
            for time, value in [("11-30T23:00:00", 100), ("11-30T23:00:00", 100), ("12-01T00:00:18", 600)]:
                post(client, f"{HEADER}2026-{time}Z,arista-1,Et1,{value}\n")
                clock.advance(seconds=10)
        rise = queue_signals(service.store.read("ports")).row(-1, named=True)
    assert (rise["tx_bytes"], rise["tx_bytes_seconds"]) == (500, 10)


def test_a_repeated_old_sample_still_shows_that_its_source_is_alive(tmp_path):
    clock = SetClock()
    with open_service(tmp_path, clock) as service, client_of(service) as client:
        post(client, TWO_ROWS)
        clock.advance(hours=1)
        post(client, TWO_ROWS)
        (source,) = client.get("/api/v1/status").json()["sources"]
    assert (source["last_time"], source["last_arrival"]) == ("2026-11-02T00:00:10Z", "2026-12-01T01:00:00Z")


def test_bodies_past_the_limit_get_413_as_sent_and_after_decompression(tmp_path):
    large = (TWO_ROWS * 20_000).encode()
    with open_service(tmp_path, limits={"body_mb": 1}) as service, client_of(service) as client:
        for body in (large, iter([large]), gzip.compress(large)):
            assert post(client, body).status_code == 413
        assert post(client, b"[" * 100_000).status_code == 413
        assert client.post("/api/v1/sql", json={"sql": " " * 2**21}).status_code == 413
        assert service.ingestor.queued_bytes == 0


def test_a_full_queue_pushes_back_and_recovers(service, client):
    with service.ingestor.holding(2**30):
        response = post(client, TWO_ROWS)
    assert (response.status_code, response.headers["Retry-After"]) == (503, "5")
    assert post(client, TWO_ROWS).status_code == 200


def test_a_query_past_its_budget_is_refused(tmp_path):
    same_time = HEADER + "".join(f"2026-11-02T00:00:00Z,leaf1,swp{n},1\n" for n in range(20))
    for limits in ({"query_rows": 10}, {"query_seconds": 1e-9}):
        with open_service(tmp_path, limits=limits) as service, client_of(service) as client:
            post(client, same_time)
            response = client.get("/api/v1/records/ports")
        assert response.status_code == 413
        assert f"limits.{next(iter(limits))}" in response.json()["detail"]


def test_a_sender_may_say_how_its_file_is_to_be_read(service, client):
    body = "time,device,port,drops\n01/02/2026 13:00,leaf1,swp1,1\n"
    read = '{"timezone": "Europe/Berlin", "date_order": "day-first"}'
    client.post("/api/v1/ingest", params={"read": read}, content=body).raise_for_status()
    assert service.store.read("ports")["time"][0].isoformat() == "2026-02-01T12:00:00+00:00"
    assert "timezone" in client.post("/api/v1/ingest", params={"read": '{"timezone": "Mars"}'}).json()["detail"]


def test_a_date_as_the_end_of_a_range_stands_for_its_whole_day(client):
    client.post("/api/v1/ingest", content="time,device,port,drops\n2026-02-01T13:00Z,leaf1,swp1,1\n")
    assert len(client.get("/api/v1/records/ports?from=2026-02-01&to=2026-02-01").json()["items"]) == 1
