"""Two workers and the service, as real processes."""

import io
import time
from contextlib import ExitStack, contextmanager

import polars as pl

from tailwatch.archive.commits import CommitLog
from tests.scale_out.archives import bucket_of
from tests.scale_out.cluster import wait_until_shared, worker
from tests.support import programs
from tests.support.s3 import archive_environment
from tests.support.service import serving
from tests.transports.telemetry import events

PARTITIONS = 4
# A dozen processes share the machine, and a pool's idle threads spin.
ONE_THREAD = {"POLARS_MAX_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}


def wait_for(condition):
    """Seldom and patiently, since each look takes CPU from the dozen processes that it waits for."""
    return programs.wait_for(lambda: condition() or time.sleep(0.7), seconds=240)


class Deployment:
    def __init__(self, kafka, topic, archive, workers, client):
        self.workers, self.client, self.events = workers, client, 0
        # A short limit in the archive's settings is for the processes under test.
        log = CommitLog(bucket_of(archive | {"timeout_seconds": 60}))
        self._kafka, self._topic, self._log, self._sent = kafka, topic, log, 0

    def send(self, messages):
        for partition in range(PARTITIONS):
            self._kafka.produce(self._topic, messages[partition::PARTITIONS], partition=partition)
        self._sent += len(messages)

    def send_events(self, *others):
        """The next hundred."""
        self.send([*events(self.events, self.events + 100), *others])
        self.events += 100

    def committed(self):
        return sum(place.offset for place in self._log.newest()[1].values())

    def wait_until_served(self):
        wait_for(lambda: self.committed() == self._sent)
        wait_for(lambda: self.status()["transports"]["archive"]["commits"] == self._log.newest()[0])

    def messages_in_commits(self):
        """Of `events`, which are a row each. The service would hide a doubled row, so this looks before it."""
        bucket, (newest, _) = self._log._bucket, self._log.newest()
        # The first commits may hold only offsets, and the service trims those when it pleases.
        parts = [part for commit in filter(None, map(self._log.read, range(1, newest + 1))) for part in commit.parts]
        files = [name for part in parts for name in part.records.values()]
        return sorted(pl.concat(pl.read_parquet(io.BytesIO(bucket.read(name))) for name in files)["tx_bytes"])

    def status(self):
        return self.client.get("/api/v1/status").json()

    def rows(self, record):
        answer = self.client.get(f"/api/v1/export/{record}", params={"format": "parquet"}).raise_for_status()
        return pl.read_parquet(io.BytesIO(answer.content))


@contextmanager
def deployed(folder, kafka, archive, *flags, env=None):
    topic, env = kafka.create_topic(partitions=PARTITIONS), archive_environment(archive) | ONE_THREAD | (env or {})
    with ExitStack() as stack:
        workers = [stack.enter_context(worker(folder / f"worker{n}.log", kafka, topic, env)) for n in range(2)]
        client = stack.enter_context(serving(folder, *flags, env=env))
        wait_until_shared(workers, PARTITIONS)
        yield Deployment(kafka, topic, archive, workers, client)
