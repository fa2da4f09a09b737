from datetime import timedelta

import pytest

from tailwatch.clock import utc_now
from tailwatch.demo import story
from tailwatch.demo.feed import Feed
from tests.support.service import client_of, open_service


@pytest.fixture(scope="session")
def demo(tmp_path_factory):
    """A client of the service as the demo opens: its history ingested and analysed, and one row rejected."""
    with open_service(tmp_path_factory.mktemp("demo")) as service:
        client = client_of(service)
        for message in Feed(utc_now() - timedelta(seconds=story.HISTORY_SECONDS)).messages(story.HISTORY_SECONDS):
            client.post("/api/v1/ingest", content=message).raise_for_status()
        client.post("/api/v1/ingest", content=b"time,device,port,drops\nnever,leaf00,Ethernet1,1\n")
        service.monitor.catch_up()
        yield client
