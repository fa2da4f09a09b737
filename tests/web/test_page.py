"""The page in Chromium."""

import pytest
from playwright.sync_api import expect

from tailwatch_pipelines.incidents.results import Incident
from tailwatch_pipelines.regressions.results import Regression
from tests.support.service import open_service
from tests.web.browsing import MARKUP, address, settled, visit


@pytest.fixture
def views(cluster):
    """Each view, and something that it must say."""
    results = cluster.store.results
    [storm] = [incident for incident in results.overlapping("incidents", Incident) if incident.cause == "pfc_storm"]
    [verdict, *_] = results.overlapping("regressions", Regression)
    return {
        "overview": ("", f"llm{MARKUP}"),
        "incident": (f"incidents/{storm.id}", f"PFC storm at n{MARKUP} mlx5_0"),
        "verdict": (f"regressions/{verdict.id}", f"to 2{MARKUP}"),
        "incidents": ("incidents", f"n{MARKUP}"),
        "rollouts": ("regressions", "Regression"),
        "alerts": ("alerts", f"llm{MARKUP}"),
        "silences": ("silences", "Silences"),
        "events": ("events", f"n{MARKUP}"),
        "jobs": ("jobs", f"llm{MARKUP}"),
        "job": (address("jobs", f"llm{MARKUP}"), "was still slow at"),
        "host": (address("devices", f"n{MARKUP}"), f"l{MARKUP}"),
        "port": (address("devices", f"n{MARKUP}", port="mlx5_0"), f"PFC storm at n{MARKUP}"),
        "parts": ("parts", "Parts"),
        "goodput": ("goodput", f"n{MARKUP} mlx5_0"),
        "search": (address("search", q=MARKUP), f"llm{MARKUP}"),
        "coverage": ("coverage", "8 of 8"),
        "audit": ("audit", f"l{MARKUP}"),
        "bottleneck": ("bottleneck", "Collectives across nodes"),
        "acceptance": ("acceptance?criteria=[[collectives]]%0Amax_p99_us%3D1", f"llm{MARKUP} AllReduce"),
    }


def test_every_view_shows_names_as_text_and_fits_a_dark_phone(page, site, views):
    page.set_viewport_size({"width": 360, "height": 740})
    page.emulate_media(color_scheme="dark")
    for name, (target, expected) in views.items():
        text = visit(page, f"{site}#/{target}")
        assert expected in text, name
        assert not any(word in text for word in ("undefined", "NaN", "[object")), name
        assert page.evaluate("document.documentElement.scrollWidth") == 360, name


def test_an_incident_has_its_signals_on_one_time_axis_and_its_path_in_the_fabric(page, site, views):
    visit(page, f"{site}#/{views['incident'][0]}")
    titles = page.locator(".chart .annotation-text").all_text_contents()
    assert {"Collective tail", "Culprit's counters", "GPU time without work"} <= {t.split(",")[0] for t in titles}
    assert page.evaluate("[...new Set(document.querySelector('.chart')._fullData.map(t => t.xaxis))]") == ["x"]
    chart = "document.querySelector('.chart')"
    evidence_ends = page.evaluate(f"{chart}.data.slice(1).map(t => t.x.at(-1))")
    assert page.evaluate(f"{chart}.layout.xaxis.range[1]") in evidence_ends
    page.locator(".chart .nsewdrag").first.hover(force=True)
    expect(page.locator(".hoverlayer")).to_contain_text(f"n{MARKUP} mlx5_0"[:20])
    settled(page)
    assert page.locator(".node.origin title").text_content() == f"n{MARKUP}"
    assert f"l{MARKUP}" in page.locator(".cable.origin title").text_content()


def test_a_verdict_draws_both_distributions_of_the_group_that_is_chosen(page, site, views):
    def medians():
        settled(page)
        return page.evaluate("document.querySelectorAll('.chart')[1].data.map(t => t.x[t.y.indexOf(50)])")

    visit(page, f"{site}#/{views['verdict'][0]}")
    before, after = medians()
    assert after / before == pytest.approx(1.3, abs=0.07)
    page.get_by_label("Group").select_option(label="other, step, untouched")
    before, after = medians()
    assert after / before == pytest.approx(1, abs=0.03)


def test_an_alert_is_acknowledged_and_silenced_by_keyboard_alone(page, site):
    visit(page, f"{site}#/alerts")
    page.get_by_role("button", name="Acknowledge", exact=True).first.focus()
    page.keyboard.press("Enter")
    page.keyboard.type(f"kim{MARKUP}\n")
    expect(page.locator("main")).to_contain_text(f"Acknowledged by kim{MARKUP}")

    page.get_by_role("button", name="Silence").first.focus()
    page.keyboard.press("Enter")
    page.keyboard.press("Enter")
    expect(page.locator(".badge", has_text="Silenced")).to_have_count(1)
    assert page.evaluate("document.activeElement.closest('main') !== null")

    page.get_by_role("button", name="End", exact=True).first.press("Enter")
    page.keyboard.press("Enter")
    expect(page.locator(".badge", has_text="Silenced")).to_have_count(0)


def test_maintenance_and_limits_explain_a_mistake_in_their_form(page, site):
    visit(page, f"{site}#/alerts")
    page.get_by_role("button", name="Plan maintenance").click()
    page.get_by_label("Devices").fill("spine7, leaf9*")
    expect(page.locator("dialog")).to_contain_text("Nothing known matches")
    page.get_by_label("Start").fill("2020-01-01T00:00")
    page.get_by_role("button", name="Add").click()
    expect(page.locator("dialog [role=alert]")).to_contain_text("in the future")
    page.get_by_label("Start").fill("")
    page.get_by_role("button", name="Add").click()
    expect(page.locator("main table").last).to_contain_text("spine7, leaf9*")

    visit(page, f"{site}#/acceptance")
    page.get_by_role("button", name="Check").click()
    expect(page.locator("main")).to_contain_text("max_drops_per_hour")
    expect(page.get_by_role("heading", name="Result")).to_be_visible()
    page.get_by_label("Limits").fill("not toml")
    page.get_by_role("button", name="Check").click()
    expect(page.locator("main")).to_contain_text("is not TOML")


def test_it_asks_for_a_token_then_explains_each_empty_view_and_an_outage(page, serve, tmp_path):
    empty = {
        "incidents": "No incidents",
        "regressions": "No changes",
        "jobs": "No jobs",
        "parts": "could be checked",
        "goodput": "No job had GPUs",
        "experiments": "Name a setting",
        "search?q=x": "Nothing was found",
        "jobs/gone": "was not found",
        "devices/gone": "Not found",
        "alerts": "Nothing is firing",
        "coverage": "Fix:",
        "audit": "The cabling is not known",
        "bottleneck": "No jobs",
        "acceptance": "Nothing was judged",
        "incidents/gone": "Not found",
        "constructor": "Not found",
        "": "Nothing has arrived yet",
    }
    page.clock.install()
    with open_service(tmp_path, token="full", read_token="lésen") as service, serve(service) as url:
        assert "needs a token" in visit(page, f"{url}#/alerts")
        page.keyboard.type("wrong\n")
        expect(page.locator("main")).to_contain_text("not accepted")
        page.get_by_label("Token").fill("lésen")
        page.keyboard.press("Enter")
        page.get_by_role("button", name="Plan maintenance").click()
        page.keyboard.type("leaf1\n")
        expect(page.locator("dialog")).to_contain_text("this token may not")
        page.keyboard.press("Escape")
        for target, expected in empty.items():
            assert expected in visit(page, f"{url}#/{target}"), target
        assert page.evaluate("localStorage.getItem('tailwatch-token')") is None
    page.clock.fast_forward(11_000)
    expect(page.locator("#notice")).to_contain_text("cannot be reached")
    assert "Nothing has arrived yet" in settled(page)


def test_the_overview_is_not_calm_while_a_load_waits_or_after_the_data_stopped(page, serve, service, monkeypatch):
    monkeypatch.setattr("tailwatch.series.reuse.COSTLY_SECONDS", 1e9)
    now = service.clock().timestamp()
    steps = "".join(f"{now - 3_600 - n:.0f},a,step,1000000\n" for n in range(20))
    with serve(service) as url:
        page.request.post(f"{url}api/v1/ingest", data=f"time,job,name,duration_us\n{steps}")
        page.request.post(f"{url}api/v1/ingest", data=f"time,device,port,drops\n{now:.0f},leaf,1,0\n")
        text = visit(page, url)
        assert "Cannot tell whether a job is slow" in text and "yet to analyse" in text and "Cannot tell yet" in text
        service.monitor.catch_up()
        page.reload()
        text = settled(page)
        assert "The jobs' data ends at" in text and "None was lost" not in text
