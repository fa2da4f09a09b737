"""/metrics, and the dashboard that reads it through a real Prometheus."""

import re
import subprocess
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import httpx
import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from tailwatch_dashboards.boards import prometheus
from tests.support.programs import find_program, free_port, running, wait_for

BOARD = prometheus.build()


@pytest.fixture(scope="module")
def page(demo):
    return demo.get("/metrics").raise_for_status()


def samples(text):
    return [sample for family in text_string_to_metric_families(text) for sample in family.samples]


@contextmanager
def serving_page(page):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.send_header("Content-Type", page.headers["content-type"])
            self.end_headers()
            self.wfile.write(page.content)

        def log_message(self, *arguments):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield f"127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def test_promtool_accepts_the_page(page):
    checked = subprocess.run([find_program("promtool"), "check", "metrics"], input=page.content, capture_output=True)
    assert (checked.returncode, checked.stderr) == (0, b"")


def test_the_figures_are_those_of_the_api(demo, page):
    def total(name, **labels):
        return sum(one.value for one in samples(page.text) if one.name == name and labels.items() <= one.labels.items())

    incidents, status = demo.get("/api/v1/incidents").json()["items"], demo.get("/api/v1/status").json()
    assert total("tailwatch_open_incidents") == sum(one["end"] is None for one in incidents) > 0
    lost = sum(one["lost_gpu_seconds"] for one in incidents)
    assert total("tailwatch_lost_last_day_gpu_seconds") == pytest.approx(lost, rel=1e-3)
    assert total("tailwatch_stored_rows", record="ports") == status["rows"]["ports"]
    assert total("tailwatch_rejected_rows") == status["rejects"] == 1


def test_no_label_names_a_device_or_clashes_with_prometheus_own(page):
    labels = {label for sample in samples(page.text) for label in sample.labels}
    assert not labels & {"job", "instance", "device", "port", "host", "rank", "id"}
    assert len(samples(page.text)) < 150


def test_an_empty_store_reports_no_measurement(client):
    names = {sample.name for sample in samples(client.get("/metrics").text)}
    assert "tailwatch_disk_used_bytes" in names
    assert not [name for name in names if re.search("data_age|fabric|collective", name)]


def test_every_query_finds_data_in_a_real_prometheus(page, tmp_path):
    port = free_port()
    flags = [f"--config.file={tmp_path}/config.yml", f"--storage.tsdb.path={tmp_path}/data"]
    with serving_page(page) as instance, httpx.Client(base_url=f"http://127.0.0.1:{port}/api/v1") as api:
        scrape = {"job_name": "tailwatch", "scrape_interval": "1s", "static_configs": [{"targets": [instance]}]}
        (tmp_path / "config.yml").write_text(yaml.safe_dump({"scrape_configs": [scrape]}))

        def query(expr):
            filled = expr.replace("$instance", instance).replace("$__rate_interval", "1m")
            return api.get("/query", params={"query": filled})

        command = [find_program("prometheus"), *flags, f"--web.listen-address=127.0.0.1:{port}"]
        with running(command, tmp_path / "log", port):
            wait_for(
                lambda: (answer := query("count_over_time(up[1m]) > 1")).is_success and answer.json()["data"]["result"]
            )
            metric, label = re.fullmatch(
                r"label_values\((\w+), (\w+)\)", BOARD["templating"]["list"][1]["query"]
            ).groups()
            assert api.get(f"/label/{label}/values", params={"match[]": metric}).json()["data"] == [instance]
            asked = [
                (one["expr"], one["legendFormat"]) for panel in BOARD["panels"] for one in panel.get("targets", [])
            ]
            for expr, legend in asked + [(one["expr"], one["titleFormat"]) for one in BOARD["annotations"]["list"]]:
                found = query(expr).raise_for_status().json()["data"]["result"]
                assert found, expr
                assert set(re.findall(r"\{\{(\w+)\}\}", legend)) <= found[0]["metric"].keys(), expr
