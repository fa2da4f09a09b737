import re
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from tailwatch.api.routes.series import router
from tailwatch_dashboards.boards import dashboards

NAMED = set(re.findall(r"`([\w-]+)`", (Path(__file__).resolve().parents[2] / "docs/dashboards.md").read_text()))


def test_every_dashboard_and_series_route_is_in_the_manual():
    assert {board["uid"] for board in dashboards()} | {route.path.split("/")[4] for route in router.routes} <= NAMED


def test_every_metric_is_in_the_manual(client):
    names = {family.name for family in text_string_to_metric_families(client.get("/metrics").text)}
    own = {name.removeprefix("tailwatch_") for name in names if name.startswith("tailwatch_")}
    assert own and own <= NAMED
