"""Ray gives the single process's results."""

import json

import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from polars.testing import assert_frame_equal

from tailwatch.analysis import analysis_of
from tailwatch.demo.simulator import Fabric, Fault, Rollout, Scenario, Simulator, steady_jobs
from tailwatch.fanout.executor import RayExecutor
from tailwatch.health import Health
from tailwatch.options import RayOptions
from tailwatch_pipelines.errors import InputError
from tailwatch_pipelines.executor import LocalExecutor, split_by_key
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


def test_every_step_that_is_fanned_out_treats_each_key_by_itself(service, records, monkeypatch):
    checked = set()

    def whole_and_split(self, function, frame, key):
        whole = function(frame)
        if frame.height:
            split = pl.concat(map(function, split_by_key(frame, key, 3)), how="diagonal_relaxed")
            assert_frame_equal(ordered(split.select(whole.columns)), ordered(whole), rel_tol=1e-9)
            checked.add(key)
        return whole

    monkeypatch.setattr(LocalExecutor, "by_key", whole_and_split)
    # The second turn starts from what the first has left.
    middle = records["ports"]["time"].min() + (records["ports"]["time"].max() - records["ports"]["time"].min()) / 5
    for early in (True, False):
        timed = {name: rows for name, rows in records.items() if "time" in rows.columns}
        half = {name: rows.filter((pl.col("time") < middle).fill_null(True) == early) for name, rows in timed.items()}
        store_records(service, records | half)
        service.monitor.catch_up()
    assert checked == {"job", "device", "host"}


def test_a_head_that_is_not_there_is_refused_at_once():
    with pytest.raises(InputError, match="no Ray head answers"):
        RayExecutor(RayOptions(address=f"127.0.0.1:{free_port()}"), Health())


@pytest.mark.xdist_group("kafka")
@pytest.mark.timeout(900)
def test_history_in_an_archive_is_analysed_again_on_a_ray_of_its_own(tmp_path, service, records):
    archive = {"url": str(tmp_path / "archive")}
    commit(archive, **records)
    with open_service(tmp_path / "owner", archive=archive) as owner:
        owner.keeper.follow()
    tailwatch("archive", "--data", tmp_path / "owner", "--archive", archive["url"])
    store_records(service, records)
    expected = analysis_of(service).model_dump(mode="json")
    assert expected["incidents"] and expected["regressions"]
    command = ["analyze", "--archive", archive["url"], "--json"]
    on_ray = tailwatch(*command, "--executor", "ray", env=ONE_THREAD | {"TAILWATCH_RAY__MIN_ROWS": "0"})
    assert json.loads(on_ray.stdout) == expected
    assert json.loads(tailwatch(*command, "--to", "2001-01-01").stdout)["incidents"] == []
