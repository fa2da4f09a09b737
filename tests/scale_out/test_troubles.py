"""Real Kafka, S3, two workers and the service, while one of them stops answering."""

import json
import signal

import pytest

from tests.scale_out.cluster import wait_until_shared
from tests.scale_out.deployment import PARTITIONS, deployed, wait_for
from tests.support.s3 import ACCESS_KEY, SECRET_KEY

pytestmark = [pytest.mark.xdist_group("kafka"), pytest.mark.timeout(900)]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, kafka, s3):
    """Shared, since it is costly to start. Its workers hold a batch for long enough to be stopped with it."""
    folder, slow = tmp_path_factory.mktemp("cluster"), {"TAILWATCH_KAFKA__BATCH_SECONDS": "2"}
    with deployed(folder, kafka, s3.options(timeout_seconds=2), env=slow) as deployment:
        yield deployment
    assert [one.returncode for one in deployment.workers] == [0, 0]
    said = "".join(log.read_text() for log in folder.glob("*.log"))
    assert ACCESS_KEY not in said and SECRET_KEY not in said


def test_an_s3_outage_pauses_and_resumes_without_loss(cluster, s3):
    cluster.send_events()
    cluster.wait_until_served()
    served = cluster.rows("ports").height
    with s3.frozen():
        cluster.send_events()
        wait_for(lambda: "archive" in cluster.client.get("/readyz").json()["failing"])
        wait_for(lambda: all("paused" in one.log.read_text().rpartition("reached again")[2] for one in cluster.workers))
        assert cluster.rows("ports").height == served
        said = json.dumps(cluster.status())
        assert ACCESS_KEY not in said and SECRET_KEY not in said
    cluster.send_events()
    cluster.wait_until_served()
    wait_for(lambda: cluster.client.get("/readyz").is_success)
    assert cluster.messages_in_commits() == sorted(cluster.rows("ports")["tx_bytes"]) == list(range(cluster.events))


def test_a_worker_that_stalls_with_a_batch_in_hand_doubles_nothing(cluster):
    stalled, other = cluster.workers
    wait_until_shared(cluster.workers, PARTITIONS)
    cluster.send_events(b"not telemetry")
    stalled.send_signal(signal.SIGSTOP)
    try:
        cluster.send_events()
        cluster.wait_until_served()
    finally:
        stalled.send_signal(signal.SIGCONT)
    wait_for(lambda: len(other.partitions()) < PARTITIONS)
    cluster.send_events()
    cluster.wait_until_served()
    assert cluster.messages_in_commits() == sorted(cluster.rows("ports")["tx_bytes"]) == list(range(cluster.events))
    assert cluster.status()["rejects"] == 1
