"""Ray gives the single process's results."""

import json
import subprocess
import sys

import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from polars.testing import assert_frame_equal

from tailwatch.analysis import analysis_of
from tailwatch.demo.simulator import Fabric, Fault, Rollout, Scenario, Simulator, steady_jobs
from tailwatch.health import Health
from tailwatch.options import RayOptions
from tailwatch.ray_executor import RayExecutor
from tailwatch_pipelines.errors import InputError
from tailwatch_pipelines.executor import Executor, split_by_key
from tests.scale_out.archives import commit
from tests.scale_out.deployment import ONE_THREAD
from tests.support.commands import tailwatch
from tests.support.programs import free_port
from tests.support.rows import ordered
from tests.support.service import open_service, store_records


@pytest.fixture(scope="module")
def records():
    fabric = Fabric(hosts=8, gpus_per_host=2, hosts_per_leaf=2)
    faults = [Fault("pfc_storm", 200, 320), Fault("straggler", 450, 570)]
    return Simulator(Scenario(fabric, steady_jobs(fabric, 2), faults, [Rollout(800, "median")])).advance(1200)


@given(st.lists(st.sampled_from(["a", "b", "c", "d", None]), min_size=1), st.integers(1, 6))
def test_a_split_keeps_each_key_whole_and_in_order(keys, count):
    frame = pl.DataFrame({"key": pl.Series(keys, dtype=pl.String)}).with_row_index()
    shares = list(split_by_key(frame, "key", count))
    assert len(shares) == min(count, len(set(keys))) and all(share["index"].is_sorted() for share in shares)
    assert sum(share["key"].n_unique() for share in shares) == len(set(keys))
    assert_frame_equal(pl.concat(shares).sort("index"), frame)


def test_every_step_that_is_fanned_out_treats_each_key_by_itself(tmp_path, records, monkeypatch):
    keys = set()

    def in_three_shares(self, function, frame, key):
        keys.add(key)
        return list(map(function, split_by_key(frame, key, 3))) if frame.height else [function(frame)]

    def derived(folder):
        # The second turn starts from what the first has left.
        times = records["ports"]["time"]
        is_early = (pl.col("time") < times.min() + (times.max() - times.min()) / 5).fill_null(True)
        with open_service(folder) as service:
            for part in (is_early, ~is_early):
                store_records(
                    service, records | {n: rows.filter(part) for n, rows in records.items() if "time" in rows}
                )
                service.monitor.catch_up()
            summaries = service.store.summaries
            sql = "SELECT * EXCLUDE (_written) FROM {summary}"
            return {name: summaries.query(name, sql) for name in summaries.names()}

    whole = derived(tmp_path / "whole")
    monkeypatch.setattr(Executor, "map", in_three_shares)
    split = derived(tmp_path / "split")
    assert keys == {"job", "device"} and whole.keys() == split.keys()
    for name, rows in whole.items():
        assert_frame_equal(ordered(split[name].select(rows.columns)), ordered(rows), rel_tol=1e-9)


def test_nothing_of_ray_or_the_archive_is_loaded_unless_it_is_asked_for():
    script = """
import sys, tailwatch.cli.main, tailwatch.server
from tailwatch.analysis import analysis_of
from tailwatch.config import Settings
from tailwatch.offline import scratch_service
with scratch_service(Settings()) as service:
    analysis_of(service)
print([name for name in sys.modules if name.startswith(("ray", "obstore", "tailwatch.ray", "tailwatch.archive"))])
"""
    assert subprocess.run([sys.executable, "-c", script], check=True, stdout=subprocess.PIPE).stdout == b"[]\n"


def test_a_head_that_is_not_there_is_refused_at_once():
    with pytest.raises(InputError, match="no Ray head answers"):
        RayExecutor(RayOptions(address=f"127.0.0.1:{free_port()}"), Health())


@pytest.mark.xdist_group("kafka")
@pytest.mark.timeout(900)
def test_history_in_an_archive_is_analysed_again_on_a_ray_of_its_own(tmp_path, service, records):
    archive = {"url": str(tmp_path / "archive")}
    commit(archive, **records)
    with open_service(tmp_path / "owner", archive=archive) as owner:
        owner.archive.follow()
    tailwatch("archive", "--data", tmp_path / "owner", "--archive", archive["url"])
    store_records(service, records)
    expected = analysis_of(service).model_dump(mode="json")
    assert expected["incidents"] and expected["regressions"]
    command = ["analyze", "--archive", archive["url"], "--json"]
    on_ray = tailwatch(*command, "--executor", "ray", env=ONE_THREAD | {"TAILWATCH_RAY__MIN_ROWS": "0"})
    assert json.loads(on_ray.stdout) == expected
    assert json.loads(tailwatch(*command, "--to", "2001-01-01").stdout)["incidents"] == []
