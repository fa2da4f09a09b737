"""A model's incidents, verdicts, pace and limits, in Chromium."""

import pytest

from tests.web.browsing import MARKUP, address, column, drawn, follow, visit

MODEL = f"chat{MARKUP}"


def test_a_serving_incident_and_its_model_draw_the_latency_that_rose(page, serving_site):
    visit(page, f"{serving_site}#/incidents?cause=pfc_storm")
    text = follow(page, page.get_by_role("link", name=f"PFC storm at gpu{MARKUP}"))
    assert "Latency" in page.locator(".chart .annotation-text").all_text_contents() and "Collective" not in text
    assert max(drawn(page)["mean time between tokens"]) == pytest.approx(0.032, rel=0.1)

    follow(page, page.get_by_role("link", name=MODEL, exact=True).first)
    lines = {name: list(filter(None, values)) for name, values in drawn(page).items()}
    assert max(lines["time between tokens, p99 at most"]) >= 4 * min(lines["time between tokens, p99 at most"])
    assert {"time between tokens, mean", "time to first token, mean", "time in the queue, mean"} <= lines.keys()


def test_a_verdict_that_rests_on_the_mean_shows_it_and_claims_no_percentile(page, serving_site):
    page.set_viewport_size({"width": 360, "height": 740})
    visit(page, f"{serving_site}#/regressions")
    text = follow(page, page.get_by_role("link", name=f"Firmware 2{MARKUP}"))
    assert page.locator(".figure .value.bad").inner_text().startswith("1.2")
    assert f"{MODEL}, time between tokens" in page.locator(".figure", has_text="means").inner_text()
    assert "p50" not in page.locator(".figures").inner_text() and "any size" not in text
    assert column(page, 3)[0].startswith("1.2") and column(page, 4)[0] == "Not proved"
    before, after = page.evaluate("document.querySelector('.chart').data.map(t => t.x[t.y.indexOf(75)])")
    assert (before, after) == (25, 50)
    assert page.evaluate("document.documentElement.scrollWidth") == 360


def test_a_limit_on_a_percentile_shows_the_bound_that_decides(page, serving_site):
    limits = "[[latencies]]\nname = 'inter_token'\nmax_p99_us = 25000\nmax_p95_us = 40000\nmax_p50_us = 30000"
    assert f"{MODEL} inter_token" in visit(page, f"{serving_site}#/{address('acceptance', criteria=limits)}")
    assert column(page, 2)[:3] == ["Fail", "Inconclusive", "Pass"]
    assert column(page, 4)[:3:2] == ["> 25 ms", "≤ 25 ms"]
