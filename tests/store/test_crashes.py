import threading

import httpx
import pytest

from benchmarks.crashes import crash_and_compare
from tests.support.programs import wait_for
from tests.support.rows import ports
from tests.support.service import open_service, serving


@pytest.mark.xdist_group("kafka")
def test_sigkill_under_kafka_and_http_load_loses_and_doubles_nothing(tmp_path, kafka):
    figures = crash_and_compare(tmp_path, kafka, kills=4)
    assert figures["incidents, all equal"] == 2


def test_sigterm_answers_the_request_in_flight_and_closes_the_store(tmp_path):
    first, second = ports([0]).write_csv().encode(), ports([1]).write_csv(include_header=False).encode()

    def body_with_a_sigterm_in_the_middle():
        yield first
        with httpx.Client(base_url=client.base_url) as other:
            wait_for(lambda: other.get("/api/v1/status").json()["lag"]["queued_bytes"])
        client.process.terminate()
        threading.Event().wait(0.5)
        yield second

    with serving(tmp_path) as client:
        assert client.post("/api/v1/ingest", content=body_with_a_sigterm_in_the_middle()).json()["accepted"] == 2
        assert client.process.wait(60) == 0
    assert not list((tmp_path / "data").glob("*.wal"))
    with open_service(tmp_path / "data") as service:
        assert service.store.row_counts()["ports"] == 2
