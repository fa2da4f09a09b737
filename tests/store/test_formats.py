"""A store written by any release opens, whole, in this one."""

import json
import tarfile
from datetime import UTC, datetime
from pathlib import Path

import duckdb
import pytest

from tailwatch.store.database import Database
from tailwatch.store.layout import FORMAT_VERSION, MIGRATIONS, migrate
from tailwatch.store.store import Store
from tailwatch_pipelines.errors import InputError
from tests.support.rows import ports
from tests.support.service import SetClock, client_of, open_service, store_records

RELEASED = Path(__file__).with_name("released")


def holds(now, then):
    """Whether all that was once answered still is. Fields may have been added."""
    if isinstance(then, dict):
        return all(key in now and holds(now[key], value) for key, value in then.items())
    if isinstance(then, list):
        return len(now) == len(then) and all(map(holds, now, then))
    return now == then


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_released_store_opens_whole_and_goes_on_working(tmp_path, version):
    with tarfile.open(RELEASED / f"format-{version}.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    answers = json.loads((tmp_path / "answers.json").read_text())
    clock = SetClock(datetime(2026, 12, 2, tzinfo=UTC))
    with open_service(tmp_path / "data", clock) as service, client_of(service) as client:
        for sql, rows in answers["sql"].items():
            assert client.post("/api/v1/sql", json={"sql": sql}).json()["rows"] == rows, sql
        for path, items in answers["lists"].items():
            assert items
            assert holds(client.get(path).json()["items"], items), path
        counts = service.store.row_counts()
        store_records(service, {"ports": service.store.read("ports")})
        for record, column in (("timings", "work"), ("placements", "gpus")):
            rows = service.store.read(record)
            assert rows[column].null_count() == counts[record] > 0
            store_records(service, {record: rows.with_columns(rows[column].fill_null(8))})
        assert service.store.row_counts() == counts
        store_records(service, {"ports": ports([0])})
        service.monitor.catch_up()
        service.housekeeping.run()
        assert len(client.get("/api/v1/incidents").json()["items"]) == len(answers["lists"]["/api/v1/incidents"])


def test_a_store_is_migrated_step_by_step_and_a_newer_one_is_refused(tmp_path):
    with open_service(tmp_path) as service:
        store_records(service, {"ports": ports([0])})
    database = Database(tmp_path, 100)
    with pytest.raises(duckdb.Error):
        migrate(database, [*MIGRATIONS, ["DELETE FROM ports", "not SQL"]])
    migrate(database, [*MIGRATIONS, ["UPDATE ports SET drops = 7"]])
    with database.reading() as session:
        assert session.run("SELECT drops FROM ports") == [(7,)]
    database.close()
    with pytest.raises(InputError, match=f"format {FORMAT_VERSION + 1}.*upgrade Tailwatch"):
        Store(tmp_path)


def test_the_file_keeps_duckdbs_pinned_storage_version(service):
    with service.store.database.reading() as session:
        tags = session.value("SELECT tags FROM duckdb_databases() WHERE database_name = current_database()")
    assert tags["storage_version"].startswith("v1.4.0")


def test_a_file_that_is_no_store_is_refused_and_left_alone(tmp_path):
    (tmp_path / "tailwatch.duckdb").write_bytes(b"something else" * 1000)
    with pytest.raises(InputError, match="cannot be opened"):
        Store(tmp_path)
    assert (tmp_path / "tailwatch.duckdb").read_bytes() == b"something else" * 1000
