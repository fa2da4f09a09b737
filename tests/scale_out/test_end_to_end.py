"""Real Kafka, S3, two workers, the service and two Ray nodes, against one process on the same files.

TAILWATCH_ALL_CASES=1 runs every labelled case.
"""

import gzip
import io
import json
import os
import signal
from contextlib import ExitStack, contextmanager

import polars as pl
import pytest
from polars.testing import assert_frame_equal

from tailwatch.analysis import analysis_of
from tailwatch.archive.commits import CommitLog
from tailwatch.config import Settings
from tailwatch.offline import loaded
from tailwatch_pipelines.records import RECORDS
from tests.scale_out.archives import bucket_of
from tests.scale_out.cluster import wait_until_shared, worker
from tests.support.programs import wait_for
from tests.support.rows import ordered
from tests.support.s3 import ACCESS_KEY, SECRET_KEY, archive_environment
from tests.support.service import serving, wait_until_analysed
from tests.support.shared import SHARED, needs_shared
from tests.transports.telemetry import events

pytestmark = pytest.mark.xdist_group("kafka")

PARTITIONS, SLICES = 4, 24
CASES = ["clos-pfc_storm-1", "clos-change-2"]
if os.environ.get("TAILWATCH_ALL_CASES"):
    CASES = sorted(path.parent.name for path in SHARED.glob("cases/*/truth.json"))


class Deployment:
    def __init__(self, kafka, topic, archive, workers, client):
        self.workers, self.client = workers, client
        self._kafka, self._topic, self._log, self._sent = kafka, topic, CommitLog(bucket_of(archive)), 0

    def send(self, messages):
        for partition in range(PARTITIONS):
            self._kafka.produce(self._topic, messages[partition::PARTITIONS], partition=partition)
        self._sent += len(messages)

    def committed(self):
        return sum(place.offset for place in self._log.newest()[1].values())

    def wait_until_served(self):
        wait_for(lambda: self.committed() == self._sent)
        wait_for(lambda: self.status()["transports"]["archive"]["commits"] == self._log.newest()[0])

    def messages_in_commits(self):
        """Of `events`, which are a row each. The service would hide a doubled row, so this looks before it."""
        bucket, (newest, _) = self._log._bucket, self._log.newest()
        parts = [part for number in range(1, newest + 1) for part in self._log.read(number).parts]
        files = [name for part in parts for name in part.records.values()]
        return sorted(pl.concat(pl.read_parquet(io.BytesIO(bucket.read(name))) for name in files)["tx_bytes"])

    def status(self):
        return self.client.get("/api/v1/status").json()

    def rows(self, record):
        answer = self.client.get(f"/api/v1/export/{record}", params={"format": "parquet"}).raise_for_status()
        return pl.read_parquet(io.BytesIO(answer.content))


@contextmanager
def deployed(folder, kafka, archive, *flags, env=None):
    topic, env = kafka.create_topic(partitions=PARTITIONS), archive_environment(archive) | (env or {})
    with ExitStack() as stack:
        workers = [stack.enter_context(worker(folder / f"worker{n}.log", kafka, topic, env)) for n in range(2)]
        client = stack.enter_context(serving(folder, *flags, env=env))
        wait_until_shared(workers, PARTITIONS)
        yield Deployment(kafka, topic, archive, workers, client)


def messages_of(files):
    """Each file in slices, as CSV with its header, taking turns."""
    slices = []
    for path in files:
        data = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        header, *lines = data.splitlines(keepends=True)
        bounds = [len(lines) * number // SLICES for number in range(SLICES + 1)]
        slices += [(n, header + b"".join(lines[bounds[n] : bounds[n + 1]])) for n in range(SLICES)]
        slices = [(n, message) for n, message in slices if message != header]
    return [message for _, message in sorted(slices, key=lambda pair: pair[0])]


@needs_shared
@pytest.mark.parametrize("case", CASES)
def test_a_worker_is_killed_mid_stream_and_the_results_are_one_process_s(tmp_path, kafka, s3, ray_environment, case):
    files = sorted((SHARED / "cases" / case).glob("*.csv*"))
    messages = messages_of(files)
    third = len(messages) // 3
    with deployed(tmp_path, kafka, s3.options(), "--executor", "ray", env=ray_environment) as cluster:
        cluster.send(messages[:third])
        cluster.wait_until_served()
        cluster.send(messages[third : 2 * third])
        cluster.workers[0].kill()
        # The producer also sends some again, to other partitions.
        cluster.send(messages[2 * third :] + messages[1:6])
        with loaded(files, Settings()) as single:
            expected = analysis_of(single).model_dump(mode="json")
            cluster.wait_until_served()
            for record in RECORDS:
                assert_frame_equal(ordered(cluster.rows(record)), ordered(single.store.read(record)), check_exact=True)
        wait_until_analysed(cluster.client)
        for kind, items in expected.items():
            assert cluster.client.get(f"/api/v1/{kind}", params={"limit": 1000}).json()["items"] == items
        status = cluster.status()
        assert status["transports"]["ray"]["tasks"] and not status["problems"] and not status["rejects"]


def test_an_s3_outage_pauses_and_resumes_without_loss(tmp_path, kafka, s3):
    with deployed(tmp_path, kafka, s3.options(timeout_seconds=2)) as cluster:
        cluster.send(events(0, 100))
        cluster.wait_until_served()
        with s3.frozen():
            cluster.send(events(100, 200))
            wait_for(lambda: "archive" in cluster.client.get("/readyz").json()["failing"])
            wait_for(
                lambda: all("paused" in one.log.read_text().rpartition("reached again")[2] for one in cluster.workers)
            )
            assert cluster.rows("ports").height == 100
        cluster.send(events(200, 300))
        cluster.wait_until_served()
        wait_for(lambda: cluster.client.get("/readyz").is_success)
        assert cluster.messages_in_commits() == sorted(cluster.rows("ports")["tx_bytes"]) == list(range(300))
        said = json.dumps(cluster.status()) + "".join(log.read_text() for log in tmp_path.glob("*.log"))
        assert ACCESS_KEY not in said and SECRET_KEY not in said


def test_a_worker_that_stalls_with_a_batch_in_hand_doubles_nothing(tmp_path, kafka):
    archive, slow = {"url": str(tmp_path / "archive")}, {"TAILWATCH_KAFKA__BATCH_SECONDS": "2"}
    with deployed(tmp_path, kafka, archive, env=slow) as cluster:
        stalled, other = cluster.workers
        cluster.send([*events(0, 99), b"not telemetry"])
        stalled.send_signal(signal.SIGSTOP)
        try:
            cluster.send(events(99, 200))
            cluster.wait_until_served()
        finally:
            stalled.send_signal(signal.SIGCONT)
        wait_for(lambda: len(other.partitions()) < PARTITIONS)
        cluster.send(events(200, 300))
        cluster.wait_until_served()
        assert cluster.messages_in_commits() == sorted(cluster.rows("ports")["tx_bytes"]) == list(range(300))
        assert cluster.status()["rejects"] == 1
    assert (stalled.returncode, other.returncode) == (0, 0)
