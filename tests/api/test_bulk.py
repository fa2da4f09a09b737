import csv
import io

import polars as pl
import pytest
from polars.testing import assert_frame_equal

from tailwatch.store.sealing import seal_everything
from tests.support.rows import at, ordered, ports
from tests.support.service import client_of, open_service, store_records


@pytest.fixture
def rows(service):
    """Half sealed, half not."""
    store_records(service, {"ports": ports(range(10))})
    seal_everything(service.store)
    store_records(service, {"ports": ports(range(10, 20))})
    return ports(range(20))


def ask(client, sql, **params):
    return client.post("/api/v1/sql", json={"sql": sql, "limit": 5}, params=params)


def test_sql_spans_the_tiers(client, rows):
    answer = ask(
        client, "SELECT count(*) AS n, sum(a.tx_bytes), min(time) FROM ports a JOIN ports b USING (time)"
    ).json()
    assert answer["rows"] == [[20, 190_000, "2026-11-02 00:00:00+00"]]
    assert ask(client, "SELECT count(*) FROM ports", **{"from": at(5).isoformat()}).json()["rows"] == [[15]]
    assert ask(client, "SELECT tx_bytes, 'nan'::DOUBLE FROM ports ORDER BY 1;").json() == {
        "columns": ["tx_bytes", "CAST('nan' AS DOUBLE)"],
        "rows": [[1000 * n, None] for n in range(5)],
        "truncated": True,
    }


@pytest.mark.parametrize(
    "sql",
    [
        "DELETE FROM ports",
        "SELECT 1; DROP VIEW ports",
        "SET enable_external_access = true",
        "COPY ports TO '{folder}/out.csv'",
        "ATTACH '{folder}/other.duckdb'",
        "SELECT * FROM read_text('{folder}/secret.txt')",
        "SELECT * FROM '{folder}/secret.txt'",
        "SELECT * FROM glob('{folder}/*')",
        "SELECT * FROM state",
        "SELEKT",
        "",
    ],
)
def test_sql_can_only_read_the_records(client, service, rows, tmp_path, sql):
    (tmp_path / "secret.txt").write_text("hidden words")
    response = ask(client, sql.format(folder=tmp_path))
    assert response.status_code == 400
    assert "hidden words" not in response.text
    assert sorted(path.name for path in tmp_path.iterdir()) == ["data", "secret.txt"]
    assert service.store.row_counts()["ports"] == 20


def test_sql_is_stopped_at_its_time_limit(tmp_path):
    with open_service(tmp_path, limits={"query_seconds": 0.3}) as service, client_of(service) as client:
        response = ask(client, "SELECT sum(hash(range)) FROM range(100000000000000)")
    assert response.status_code == 413
    assert "took over" in response.json()["detail"]


@pytest.mark.parametrize("format", ["parquet", "csv"])
def test_an_export_reads_back_as_the_same_rows(client, service, rows, tmp_path, format):
    exported = client.get("/api/v1/export/ports", params={"format": format})
    assert exported.headers["X-Rows"] == "20"
    assert not list((service.store.folder / "scratch").iterdir())
    with open_service(tmp_path / "other") as other, client_of(other) as other_client:
        other_client.post("/api/v1/ingest", content=exported.content).raise_for_status()
        assert_frame_equal(ordered(other.store.read("ports")), rows)


def test_text_never_becomes_a_formula_in_csv(client, service):
    names = ["=1+1", "+1", "-1", "@SUM(A1)", "\t=1", " =1"]
    store_records(service, {"ports": pl.concat(ports([0], device=n) for n in names).with_columns(rx_power_dbm=-3.5)})
    exported = list(csv.DictReader(io.StringIO(client.get("/api/v1/export/ports?format=csv").text)))
    assert sorted(row["device"] for row in exported) == sorted(f"'{name}" for name in names)
    assert {row["rx_power_dbm"] for row in exported} == {"-3.5"}
