"""Runs only against a Grafana that you name. It replaces that Grafana's Tailwatch data source and dashboards.

TEST_GRAFANA_URL and TEST_GRAFANA_TOKEN (Admin) name it. TEST_TAILWATCH_URL is where it reaches a running
`tailwatch demo`, and TEST_TAILWATCH_READ_TOKEN that demo's read token, if it has one.
"""

import os
from datetime import timedelta

import httpx
import pytest

from tailwatch.clock import utc_now
from tailwatch_dashboards.boards import dashboards
from tailwatch_dashboards.options import GrafanaOptions
from tailwatch_dashboards.provisioning.api import provision
from tailwatch_pipelines.history import Span
from tests.dashboards.infinity import first_values, interpolated, targets

URL, TOKEN = os.environ.get("TEST_GRAFANA_URL"), os.environ.get("TEST_GRAFANA_TOKEN")

pytestmark = pytest.mark.skipif(not URL, reason="TEST_GRAFANA_URL names no Grafana")


def test_grafana_takes_the_dashboards_and_infinity_runs_every_query():
    options = GrafanaOptions(url=URL, token=TOKEN, tailwatch_url=os.environ["TEST_TAILWATCH_URL"], overwrite=True)
    read_token = os.environ.get("TEST_TAILWATCH_READ_TOKEN")
    assert provision(options, read_token).warnings == []
    assert {step.action for step in provision(options, read_token).steps} == {"unchanged"}
    span = Span(utc_now() - timedelta(hours=1), utc_now())
    with httpx.Client(base_url=URL, headers={"Authorization": f"Bearer {TOKEN}"}, timeout=60) as grafana:
        for board in dashboards():
            for name, target in targets(board):
                params = [{"key": k, "value": v} for k, v in interpolated(target, first_values(board), span).items()]
                query = target | {"url_options": {"method": "GET", "params": params}}
                answer = grafana.post("/api/ds/query", json={"from": "now-1h", "to": "now", "queries": [query]})
                result = answer.raise_for_status().json()["results"][target["refId"]]
                assert "error" not in result, (board["uid"], name)
                if fields := result["frames"][0]["schema"].get("fields"):
                    # A time series is split, so its labels are no longer fields.
                    split = {"series"} if target["format"] == "timeseries" else set()
                    assert {field["name"] for field in fields} == {c["text"] for c in target["columns"]} - split, name
