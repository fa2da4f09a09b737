import re
import ssl
import subprocess

import httpx
import pytest

from tailwatch.api.access import OPEN_PATHS, check_exposure
from tailwatch.config import Settings
from tailwatch_pipelines.errors import InputError
from tests.support.programs import find_program, free_port, running
from tests.support.service import TAILWATCH, client_of, open_service, serving

TOKENS = {"token": "full-secret", "read_token": "read-secret", "ingest_token": "ingest-secret"}
ROW = "time,device,port,drops\n2026-11-02T00:00:00Z,leaf1,swp1,1\n"


@pytest.fixture
def guarded(tmp_path):
    with open_service(tmp_path, **TOKENS) as service, client_of(service) as client:
        yield client


def test_every_route_that_holds_data_needs_a_token(guarded):
    paths = guarded.get("/openapi.json").json()["paths"]
    closed = [(method, path) for path, methods in paths.items() for method in methods if path not in OPEN_PATHS]
    assert len(closed) > 20
    for method, path in [*closed, ("get", "/metrics")]:
        if not path.startswith("/static/"):
            for headers in ({}, {"Authorization": "Bearer wrong"}, {"Authorization": "Basic !"}):
                assert guarded.request(method, re.sub(r"{.*?}", "x", path), headers=headers).status_code == 401, path
    assert [guarded.get(path).status_code for path in ("/", "/healthz", "/readyz", "/docs")] == [200] * 4


@pytest.mark.parametrize(
    ("method", "path", "allowed"),
    [
        ("GET", "/api/v1/status", {"token", "read_token"}),
        ("POST", "/api/v1/sql", {"token", "read_token"}),
        ("POST", "/api/v1/ingest", {"token", "ingest_token"}),
        ("POST", "/api/v1/changes", {"token"}),
        ("GET", "/api/v1/rejects", {"token"}),
        ("GET", "/api/v1/backup", {"token"}),
    ],
)
def test_what_each_token_may_do(guarded, method, path, allowed):
    for name, token in TOKENS.items():
        status = guarded.request(method, path, headers={"Authorization": f"Bearer {token}"}).status_code
        assert (status != 403) == (name in allowed), name
        assert status != 401


def test_influxdb_senders_give_the_token_their_own_way(guarded):
    assert guarded.post("/api/v1/ingest", content=ROW, headers={"Authorization": "Token ingest-secret"}).is_success
    assert guarded.post("/api/v1/ingest", content=ROW, auth=("telegraf", "ingest-secret")).is_success


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Origin": "https://other.example"}, 403),
        ({"Origin": "null"}, 403),
        ({"Sec-Fetch-Site": "same-site", "Origin": "http://localhost:3000"}, 403),
        ({"Host": "rebound.example:8480", "Origin": "http://rebound.example:8480"}, 403),
        ({"Host": "localhost:8480", "Origin": "http://localhost:8480"}, 200),
        ({"Host": "[::1]:8480"}, 200),
        ({"Host": "127.0.0.1:8480", "Sec-Fetch-Site": "same-origin"}, 200),
    ],
)
def test_another_sites_page_cannot_write_to_a_loopback_service(client, headers, status):
    assert client.post("/api/v1/ingest", content=ROW, headers=headers).status_code == status
    assert client.get("/api/v1/status").json()["rows"]["ports"] == (status == 200)


def test_any_address_but_loopback_needs_a_token_or_an_opt_out():
    with pytest.raises(InputError, match="TAILWATCH_TOKEN"):
        check_exposure(Settings(host="0.0.0.0"))
    for allowed in ({"host": "::1"}, {"host": "::", "token": "t"}, {"host": "0.0.0.0", "allow_anonymous": True}):
        check_exposure(Settings(**allowed))


def test_a_token_from_a_file_works_and_reaches_no_log(tmp_path):
    (tmp_path / "token").write_text("file-secret\n")
    with serving(tmp_path, env={"TAILWATCH_TOKEN_FILE": str(tmp_path / "token")}) as client:
        assert client.get("/api/v1/status").status_code == 401
        status = client.get("/api/v1/status", headers={"Authorization": "Bearer file-secret"})
    assert status.status_code == 200
    assert "file-secret" not in status.text + (tmp_path / "serve.log").read_text()
    assert client.process.returncode == 0


def test_tls(tmp_path):
    certificate, key, port = tmp_path / "cert.pem", tmp_path / "key.pem", free_port()
    options = "req -x509 -newkey ed25519 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1".split()  # noqa: SIM905
    subprocess.run([find_program("openssl"), *options, "-out", certificate, "-keyout", key], check=True)
    (tmp_path / "tls.toml").write_text(f'tls_cert = "{certificate}"\ntls_key = "{key}"\n')
    command = [TAILWATCH, "serve", "--data", tmp_path / "data", "--port", port, "--config", tmp_path / "tls.toml"]
    with running(command, tmp_path / "log", port):
        trust = ssl.create_default_context(cafile=certificate)
        assert httpx.get(f"https://127.0.0.1:{port}/healthz", verify=trust, timeout=60).status_code == 200
