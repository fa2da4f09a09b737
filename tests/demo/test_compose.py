"""No container is started: the files are checked by Compose itself, and against the service's own settings."""

import json
import os
import re
import subprocess
from pathlib import Path

import pytest
import typer.main

from tailwatch.api.access import check_exposure
from tailwatch.cli.main import app
from tailwatch.config import load_settings, setting_names
from tests.support.conda import conda_program
from tests.support.programs import find_program

ROOT = Path(__file__).resolve().parents[2]
DOCKERFILE = (ROOT / "Dockerfile").read_text()


def configured(*flags):
    compose = conda_program("docker-compose", "docker-compose>=5.5,<6")
    command = [compose, "--env-file", os.devnull, *flags, "config", "--format", "json"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    return json.loads(done.stdout)["services"]


@pytest.fixture(scope="module")
def services():
    return configured("--profile", "scale")


def settings_of(service, folder, monkeypatch):
    """With only the secrets that the service mounts."""
    mounted = [mount["target"] for mount in service["volumes"]]
    for name, value in service["environment"].items():
        assert not value.startswith("/secrets/") or str(Path(value).parent) in mounted
        if name.startswith("TAILWATCH_"):
            assert name.removeprefix("TAILWATCH_").lower().replace("__", ".") in setting_names()
            monkeypatch.setenv(name, re.sub("^/secrets/", f"{folder}/", value))
    return load_settings(host="0.0.0.0")


def make_secrets(folder, **env):
    for name in ("tailwatch", "grafana", "s3", "ray"):
        (folder / name).mkdir(parents=True, exist_ok=True)
    command = ["sh", ROOT / "deploy/compose/make-secrets.sh", folder]
    subprocess.run(command, env={"PATH": os.environ["PATH"], **env}, check=True)
    return {path.relative_to(folder).as_posix(): path.read_text() for path in folder.glob("*/*")}


def test_images_are_pinned_and_ports_stay_on_loopback(services):
    # SeaweedFS's releases have two numbers.
    pinned = r"(:v?\d+\.|/seaweedfs:)\d+\.\d+$"
    assert all(re.search(pinned, one["image"]) for one in services.values() if "build" not in one)
    assert {port["host_ip"] for one in services.values() for port in one.get("ports", [])} == {"127.0.0.1"}
    binds = [mount for one in services.values() for mount in one["volumes"] if mount["type"] == "bind"]
    assert [Path(mount["source"]).is_file() and mount["read_only"] for mount in binds] == [True] * 3


def test_the_commands_parse_and_meet_at_the_brokers_listener(services):
    commands = typer.main.get_command(app).commands
    listeners = services["kafka"]["environment"]["KAFKA_ADVERTISED_LISTENERS"]
    for name, *arguments in (services[one]["command"] for one in ("tailwatch", "demo", "worker")):
        given = commands[name].make_context(name, arguments).params
        assert f"://{given['kafka']}," in listeners
        assert "telemetry" in given["topic"]


@pytest.mark.parametrize("name", ["tailwatch", "scaled"])
def test_the_service_takes_its_environment_and_needs_a_token(services, tmp_path, monkeypatch, name):
    secrets = make_secrets(tmp_path)
    settings = settings_of(services[name], tmp_path, monkeypatch)
    assert settings.public_url == f"http://localhost:{services[name]['ports'][0]['published']}"
    assert settings.alerts.grafana_url == f"http://localhost:{services['grafana']['ports'][0]['published']}"
    assert settings.grafana.tailwatch_url == f"http://{name}:{settings.port}"
    check_exposure(settings)
    assert settings.token.get_secret_value() == secrets["tailwatch/token"] != settings.read_token.get_secret_value()
    assert [url.get_secret_value() for url in settings.alerts.alertmanagers] == ["http://alertmanager:9093"]
    assert "tailwatch-secrets" not in [mount["source"] for mount in services["grafana"]["volumes"]]


def test_the_profile_adds_to_the_usual_services(services):
    usual = configured().keys()
    assert usual == {"secrets", "kafka", "tailwatch", "grafana", "alertmanager", "demo"}
    assert services.keys() - usual == {"s3", "worker", "scaled", "ray"}
    assert [services[name]["build"]["args"] for name in ("worker", "scaled", "ray")] == [{"EXTRAS": "[scale]"}] * 3
    assert "ARG EXTRAS" in DOCKERFILE
    partitions = re.search(r"--partitions (\d+)", services["kafka"]["healthcheck"]["test"][-1])[1]
    assert int(partitions) >= services["worker"]["deploy"]["replicas"] > 1


@pytest.mark.parametrize("name", ["worker", "scaled"])
def test_the_archive_is_the_s3_servers_bucket_and_its_key_fits(services, tmp_path, monkeypatch, name):
    (identity,) = json.loads(make_secrets(tmp_path)["s3/identities.json"])["identities"]
    archive = settings_of(services[name], tmp_path, monkeypatch).archive
    keys = {"accessKey": archive.access_key.get_secret_value(), "secretKey": archive.secret_key_file.read_text()}
    assert identity["credentials"] == [keys]
    assert f"-s3.port={archive.endpoint.removeprefix('http://s3:')}" in services["s3"]["command"]
    assert f'create -name {archive.url.split("/")[2]}"' in services["s3"]["healthcheck"]["test"][-1]


def test_ray_nodes_join_the_service_with_its_token(services):
    scaled, node = services["scaled"], services["ray"]
    name, *arguments = scaled["command"]
    assert typer.main.get_command(app).commands[name].make_context(name, arguments).params["executor"] == "ray"
    assert node["command"][node["command"].index("--address") + 1] == scaled["environment"]["TAILWATCH_RAY__ADDRESS"]
    assert node["environment"]["RAY_AUTH_MODE"] == "token"
    assert node["environment"].items() <= scaled["environment"].items()
    assert [mount["source"] for mount in node["volumes"]] == ["ray-secrets"]


def test_secrets_are_random_and_last_unless_one_is_given(tmp_path):
    first = make_secrets(tmp_path)
    assert len({value for value in first.values() if re.fullmatch("[0-9a-f]{48}", value)}) == 5
    assert make_secrets(tmp_path, TAILWATCH_TOKEN="mine") == first | {"tailwatch/token": "mine"}


def test_alertmanager_takes_its_configuration():
    command = [find_program("amtool"), "check-config", ROOT / "deploy/compose/alertmanager.yml"]
    assert subprocess.run(command, capture_output=True).returncode == 0


def test_the_image_is_not_root_and_is_built_from_files_that_are_there():
    assert re.findall(r"^USER (\S+)", DOCKERFILE, re.MULTILINE) == ["10001"]
    copied = {path for line in re.findall(r"^COPY (?!--)(.*) \S+$", DOCKERFILE, re.MULTILINE) for path in line.split()}
    assert copied == set(re.findall(r"^!(.*)", (ROOT / ".dockerignore").read_text(), re.MULTILINE))
    assert [path for path in copied if not (ROOT / path).exists()] == []
