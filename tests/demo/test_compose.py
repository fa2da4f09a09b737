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
from tests.support.programs import find_program

ROOT = Path(__file__).resolve().parents[2]
DOCKERFILE = (ROOT / "Dockerfile").read_text()


@pytest.fixture(scope="module")
def services():
    program = find_program("docker-compose", "docker")
    compose = [program] if program.endswith("compose") else [program, "compose"]
    command = [*compose, "--env-file", os.devnull, "config", "--format", "json"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    return json.loads(done.stdout)["services"]


def make_secrets(folder, **env):
    for name in ("tailwatch", "grafana"):
        (folder / name).mkdir(parents=True, exist_ok=True)
    command = ["sh", ROOT / "deploy/compose/make-secrets.sh", folder]
    subprocess.run(command, env={"PATH": os.environ["PATH"], **env}, check=True)
    return {path.name: path.read_text() for path in folder.glob("*/*")}


def test_images_are_pinned_and_ports_stay_on_loopback(services):
    assert {"kafka", "tailwatch", "grafana", "alertmanager", "demo"} <= services.keys()
    assert all(re.search(r":v?\d+\.\d+\.\d+$", one["image"]) for one in services.values() if "build" not in one)
    assert {port["host_ip"] for one in services.values() for port in one.get("ports", [])} == {"127.0.0.1"}
    binds = [mount for one in services.values() for mount in one["volumes"] if mount["type"] == "bind"]
    assert [Path(mount["source"]).is_file() and mount["read_only"] for mount in binds] == [True, True]


def test_the_commands_parse_and_meet_at_the_brokers_listener(services):
    commands = typer.main.get_command(app).commands
    listeners = services["kafka"]["environment"]["KAFKA_ADVERTISED_LISTENERS"]
    for name, *arguments in (services["tailwatch"]["command"], services["demo"]["command"]):
        given = commands[name].make_context(name, arguments).params
        assert f"://{given['kafka']}," in listeners
        assert "telemetry" in given["topic"]


def test_the_service_takes_its_environment_and_needs_a_token(services, tmp_path, monkeypatch):
    secrets = make_secrets(tmp_path / "secrets")
    for name, value in services["tailwatch"]["environment"].items():
        assert name.removeprefix("TAILWATCH_").lower().replace("__", ".") in setting_names()
        monkeypatch.setenv(name, re.sub("^/secrets/", f"{tmp_path}/secrets/", value))
    settings = load_settings(host="0.0.0.0")
    check_exposure(settings)
    assert settings.token.get_secret_value() == secrets["token"] != settings.read_token.get_secret_value()
    assert [url.get_secret_value() for url in settings.alerts.alertmanagers] == ["http://alertmanager:9093"]
    assert "tailwatch-secrets" not in [mount["source"] for mount in services["grafana"]["volumes"]]


def test_secrets_are_random_and_last_unless_one_is_given(tmp_path):
    first = make_secrets(tmp_path)
    assert len({value for value in first.values() if re.fullmatch("[0-9a-f]{48}", value)}) == 3
    assert make_secrets(tmp_path, TAILWATCH_TOKEN="mine") == first | {"token": "mine"}


def test_alertmanager_takes_its_configuration():
    command = [find_program("amtool"), "check-config", ROOT / "deploy/compose/alertmanager.yml"]
    assert subprocess.run(command, capture_output=True).returncode == 0


def test_the_image_is_not_root_and_is_built_from_files_that_are_there():
    assert re.findall(r"^USER (\S+)", DOCKERFILE, re.MULTILINE) == ["10001"]
    copied = {path for line in re.findall(r"^COPY (?!--)(.*) \S+$", DOCKERFILE, re.MULTILINE) for path in line.split()}
    assert copied == set(re.findall(r"^!(.*)", (ROOT / ".dockerignore").read_text(), re.MULTILINE))
    assert [path for path in copied if not (ROOT / path).exists()] == []
