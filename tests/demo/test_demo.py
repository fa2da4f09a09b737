import io
import os
import socket
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta

import httpx
import polars as pl
import pytest

from tailwatch.demo import feed, story
from tailwatch.demo.feed import KAFKA_ROWS_A_MESSAGE, Feed, demo_folder
from tailwatch_pipelines.errors import InputError
from tests.support.commands import tailwatch
from tests.support.programs import free_port, running, wait_for
from tests.support.service import TAILWATCH, serving

START = datetime(2026, 1, 1, tzinfo=UTC)
NO_ANALYSIS = {"TAILWATCH_TICK_SECONDS": "3600"}


@contextmanager
def demo(folder, *flags, port=None, **env):
    (folder / "tmp").mkdir()
    env = os.environ | {"TMPDIR": str(folder / "tmp")} | env
    with running([TAILWATCH, "demo", *flags], folder / "demo.log", port, env=env) as process:
        yield
    assert process.returncode == 0, (folder / "demo.log").read_text()
    assert list((folder / "tmp").iterdir()) == []


def rows(client, record="collectives"):
    return client.get("/api/v1/status").json()["rows"][record]


def test_the_demo_finds_its_faults_and_its_regression_and_goes_on_live(tmp_path):
    port = free_port()
    with (
        demo(tmp_path, "--port", port, port=port),
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=60) as client,
    ):

        def items(kind):
            return client.get(f"/api/v1/{kind}").json()["items"]

        assert client.get("/healthz").status_code == 200

        def is_told():
            causes = {one["cause"] for one in items("incidents")}
            return causes >= {"pfc_storm", "straggler"} and any(one["deaths"] for one in items("incidents"))

        wait_for(lambda: is_told() and "regression" in [one["verdict"] for one in items("regressions")])
        origins = {one["cause"]: one["culprits"][0]["device"] for one in items("incidents") if one["cause"] != "change"}
        assert origins == {"pfc_storm": "node07", "hang": "node10", "straggler": "node06"}
        (death,) = (death for one in items("incidents") for death in one["deaths"])
        assert (death["job"], death["blame"], death["action"]) == ("moe-8x22b", "gpu", "drain")
        assert [one["gpu"] for one in items("parts") if one["device"] == "node10"] == [1]
        (link,) = (one for one in items("parts") if one["kind"] in ("link", "optic"))
        assert (link["peer_device"], link["lost_gpu_seconds"]) == ("node04", 0)
        # Which of these show in so short a history depends on where the clock's ten-minute stretches fall.
        assert {"rx_light", "corrections", "fading"} >= set(link["signals"]) != set()
        (fading,) = items("events?kind=link_fading")
        assert "received light fell" in fading["summary"]
        assert (fading["device"], fading["port"]) == (link["device"], link["port"])
        (verdict,) = items("regressions")
        assert {group["job"] for group in verdict["groups"] if group["verdict"] == "regression"} == {"vision-vit"}
        so_far = rows(client)
        wait_for(lambda: rows(client) > so_far)
        assert client.get("/api/v1/status").json()["rejects"] == 0


def test_the_feed_alone_fills_a_service_that_wants_a_token(tmp_path):
    env = {"TAILWATCH_TOKEN": "secret"}
    with serving(tmp_path, env=env | NO_ANALYSIS) as client, demo(tmp_path, "--url", client.base_url, **env):
        wait_for(lambda: rows(client) > 50_000)
        assert rows(client, "links") == 72
        assert wait_for(lambda: rows(client, "messages") == 32)


def test_the_feed_alone_fills_a_service_through_kafka(tmp_path, kafka):
    flags = ["--kafka", kafka.servers, "--topic", kafka.create_topic()]
    with serving(tmp_path, *flags, env=NO_ANALYSIS) as client, demo(tmp_path, *flags):
        wait_for(lambda: rows(client) > 50_000)
        assert (rows(client, "links"), client.get("/api/v1/status").json()["rejects"]) == (72, 0)


def test_the_feed_goes_on_past_its_first_round_of_faults_in_messages_that_kafka_takes():
    source = Feed(START, rows_a_message=KAFKA_ROWS_A_MESSAGE)
    messages = [message for seconds in (900, 1, 1_800, 1_200) for message in source.messages(seconds)]
    assert max(map(len, messages)) < 1_000_000
    assert source.seconds_behind(START + timedelta(seconds=4_000)) == 99
    ports = pl.concat(pl.read_csv(io.BytesIO(one), columns=["link_up"]) for one in messages if b"link_up" in one[:400])
    assert ports["link_up"].min() == 0


def test_a_restart_does_not_tell_the_same_time_twice(tmp_path):
    marker, now = tmp_path / feed.MARKER, START + timedelta(days=1)
    feed.claim(tmp_path)
    assert feed.beginning(marker, now) == (now - timedelta(seconds=story.HISTORY_SECONDS), 0)
    os.utime(marker, (now.timestamp() - 10,) * 2)
    feed.claim(tmp_path)
    assert feed.beginning(marker, now)[0] == now - timedelta(seconds=9)


def test_simulated_rows_are_kept_out_of_a_real_store(service):
    with pytest.raises(InputError, match="not the demo's"), demo_folder(service.store.folder):
        pass


@pytest.mark.parametrize("flag", ["--url", "--kafka"])
def test_a_destination_that_is_down_is_named(flag):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        assert address in tailwatch("demo", flag, address, status=2).stderr
