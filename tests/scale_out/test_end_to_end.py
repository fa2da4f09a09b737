"""Real Kafka, S3, two workers, the service and two Ray nodes, against one process on the same files.

TAILWATCH_ALL_CASES=1 runs every labelled case.
"""

import gzip
import os
import time

import polars as pl
import pytest
from polars.testing import assert_frame_equal

from tailwatch.analysis import analysis_of
from tailwatch.config import Settings
from tailwatch.health import Health
from tailwatch.offline import loaded
from tailwatch.options import RayOptions
from tailwatch.ray_executor import RayExecutor
from tailwatch_pipelines.records import RECORDS
from tests.scale_out.cluster import ray_cluster
from tests.scale_out.deployment import ONE_THREAD, deployed, wait_for
from tests.support.rows import ordered
from tests.support.shared import SHARED, needs_shared

pytestmark = [pytest.mark.xdist_group("kafka"), pytest.mark.timeout(900)]

SLICES = 24
CASES = ["clos-pfc_storm-1", "clos-change-2"]
if os.environ.get("TAILWATCH_ALL_CASES"):
    CASES = sorted(path.parent.name for path in SHARED.glob("cases/*/truth.json"))


@pytest.fixture(scope="module")
def ray_environment(tmp_path_factory):
    with ray_cluster(tmp_path_factory.mktemp("ray"), ONE_THREAD) as environment:
        yield environment


@pytest.fixture
def executor(ray_environment, monkeypatch):
    for name, value in ray_environment.items():
        monkeypatch.setenv(name, value)
    health = Health()
    opened = RayExecutor(RayOptions(address=ray_environment["TAILWATCH_RAY__ADDRESS"], min_rows=0), health)
    opened.problems = health.problems
    yield opened
    opened.close()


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
            expected = analysis_of(single).model_dump(mode="json", exclude={"seen"})
            cluster.wait_until_served()
            for record in RECORDS:
                assert_frame_equal(ordered(cluster.rows(record)), ordered(single.store.read(record)), check_exact=True)
        wait_for(lambda: cluster.status()["lag"]["unanalysed_commits"] == 0)
        for kind, items in expected.items():
            served = cluster.client.get(f"/api/v1/{kind}", params={"limit": 1000}).json()["items"]
            # An incident is named after the first estimate of its start, and keeps that name.
            unnamed = {"id": None} if kind == "incidents" else {}
            assert [one | unnamed for one in served] == [one | unnamed for one in items]
        status = cluster.status()
        assert status["transports"]["ray"]["tasks"] and not status["problems"] and not status["rejects"]


def test_both_nodes_work(executor):
    def node_of(rows):

        import ray

        time.sleep(1)
        return rows.with_columns(node=pl.lit(ray.get_runtime_context().get_node_id()))

    frame = pl.DataFrame({"key": ["a", "b"]})
    assert any(executor.by_key(node_of, frame, "key")["node"].n_unique() == 2 for _ in range(20))


def test_work_that_fails_on_the_cluster_is_done_in_place_and_reported(executor):
    here = os.getpid()

    def only_here(rows):
        if os.getpid() != here:
            raise ImportError("this node lacks a library")
        return rows

    frame = pl.DataFrame({"key": ["a", "b"]})
    assert_frame_equal(executor.by_key(only_here, frame, "key"), frame)
    assert "this node lacks a library" in executor.problems()["ray"]
