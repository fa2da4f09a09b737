import json
import subprocess
import sys
import threading

import polars as pl
import pytest
from typer.testing import CliRunner

from tailwatch.cli.main import app
from tests.support.commands import tailwatch
from tests.support.programs import free_port
from tests.support.rows import ports
from tests.support.service import open_service, serving

TOKEN = {"TAILWATCH_TOKEN": "secret"}


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "in").mkdir()
    ports(range(0, 7200, 10)).write_csv(tmp_path / "in/ports.csv")
    (tmp_path / "in/more.csv").write_text("time,device,port,drops\n1793577600,leaf2,a,1\n1793577601,leaf2,a,[red]x\n")
    (tmp_path / "in/README").write_text("Counters from the lab.")
    return tmp_path / "in"


def test_load_query_export_and_back_up_through_the_running_service(tmp_path, folder):
    with serving(tmp_path, env=TOKEN) as client:
        url = ["--url", str(client.base_url)]
        loaded = tailwatch("ingest", folder, *url, env=TOKEN)
        assert loaded.stdout == "721 rows accepted, 1 rejected\n"
        assert "more.csv, line 3" in loaded.stderr
        assert "[red]x" in tailwatch("rejects", *url, env=TOKEN).stdout
        answer = tailwatch("sql", "SELECT count(*) FROM ports", "--json", *url, env=TOKEN)
        assert json.loads(answer.stdout)["rows"] == [[721]]
        tailwatch("export", tmp_path / "out", "--to", "2026-11-02T00:00:10Z", *url, env=TOKEN)
        assert pl.read_parquet(tmp_path / "out/ports.parquet").height == 3
        assert "401" in tailwatch("rejects", *url, status=2).stderr
        assert "--url" in tailwatch("ingest", folder, "--data", tmp_path / "data", status=2).stderr


def test_a_backup_taken_under_load_restores_whole(tmp_path, folder):
    from tailwatch.store.sealing import seal_everything

    tailwatch("ingest", folder, "--data", tmp_path / "data")
    with open_service(tmp_path / "data") as service:
        seal_everything(service.store)
    acknowledged, done = [], threading.Event()

    def send():
        while not done.wait(0.05):
            body = ports([len(acknowledged)], device="live").write_csv()
            acknowledged.append(client.post("/api/v1/ingest", content=body).raise_for_status())

    with serving(tmp_path) as client:
        client.post("/api/v1/ingest", content=ports([0], device="live").write_csv())
        sender = threading.Thread(target=send)
        sender.start()
        before = len(acknowledged)
        tailwatch("backup", tmp_path / "copy", "--url", client.base_url)
        done.set()
        sender.join()
    with open_service(tmp_path / "copy") as restored:
        live = restored.store.read("ports", where={"device": ["live"]})["tx_bytes"].sort().to_list()
        assert len(live) >= max(before, 1)
        assert live == [1000 * n for n in range(len(live))]
        assert restored.store.read("ports").height == 721 + len(live)
        assert restored.store.rejects.count() == 1
        restored.store.state.put("works", b"yes")
        restored.monitor.catch_up()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["analyze", "absent.csv"], "no such file"),
        (["ingest", "x"], "--url"),
        (["sql", "SELECT 1", "--data", "."], "holds no store"),
        (["sql", "SELECT 1", "--url", f"127.0.0.1:{free_port()}"], "tailwatch serve"),
        (["serve", "--config", "absent.toml"], "absent.toml"),
    ],
)
def test_a_mistake_is_explained_with_exit_2(tmp_path, arguments, message):
    assert message in tailwatch(*arguments, status=2, cwd=tmp_path).stderr
    assert not list(tmp_path.iterdir())


def test_help_loads_none_of_the_heavy_libraries():
    probe = (
        "import sys\nfrom tailwatch.cli.main import app\napp(['--help'], standalone_mode=False)\nprint(*sys.modules)"
    )
    loaded = subprocess.run([sys.executable, "-c", probe], capture_output=True, text=True, check=True).stdout.split()
    heavy = {"polars", "duckdb", "numpy", "scipy", "pyarrow", "fastapi", "pydantic", "aiokafka", "httpx", "plotly"}
    assert "tailwatch.cli.analyze" in loaded
    assert not heavy & set(loaded)


def test_replacing_prints_what_it_withdrew_and_those_lines_put_it_back(tmp_path):
    def ingest(name, text, *flags):
        (tmp_path / name).write_text(text)
        return (
            CliRunner().invoke(app, ["ingest", str(tmp_path / name), "--data", str(tmp_path / "data"), *flags]).stdout
        )

    kept = "job,host,start\n7,node0,2026-11-02\n"
    ingest("all.csv", kept + "7,node9,2026-11-02\n")
    told, rows = ingest("fewer.csv", kept, "--replace").split("it:\n")
    assert "1 rows withdrawn. To put them back" in told
    assert json.loads(rows) == {"record": "placements", "job": "7", "host": "node9", "start": "2026-11-02T00:00:00Z"}
    assert ingest("fewer.csv", kept, "--replace").endswith("\n0 rows withdrawn\n")
    ingest("undo.jsonl", rows)
    with open_service(tmp_path / "data") as service:
        assert sorted(service.store.read("placements")["host"]) == ["node0", "node9"]
