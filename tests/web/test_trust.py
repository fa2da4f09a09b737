"""What a tired reader must be able to rely on: freshness, notes, silences, digits and units. In Chromium."""

import re
from datetime import timedelta

import polars as pl
import pytest
from playwright.sync_api import expect

from tailwatch.alerts.ledger import Ledger
from tailwatch.alerts.model import Silence
from tailwatch_pipelines.regressions.results import Group, Regression
from tailwatch_pipelines.wording import cost_text
from tests.incidents import dead_jobs as dead
from tests.support.commands import tailwatch
from tests.support.service import client_of, store_records
from tests.web.browsing import MARKUP, address, column, follow, settled, visit
from tests.web.fleet import DEAD_JOB, before, job_name


@pytest.fixture
def api(fleet):
    return client_of(fleet)


def alert_card(page, device):
    return page.locator("section[data-key]", has=page.get_by_role("link", name=device, exact=True))


def store_steps(fleet, job, start, durations_us):
    times = [start + timedelta(seconds=n, microseconds=7) for n in range(len(durations_us))]
    store_records(
        fleet, {"timings": pl.DataFrame({"time": times, "job": job, "name": "step", "duration_us": durations_us})}
    )


def test_an_old_open_incident_comes_before_newer_ended_ones(page, fleet_site):
    for view in ("incidents", ""):
        visit(page, f"{fleet_site}#/{view}")
        assert column(page, 2)[:3] == ["Ongoing", "Ongoing", "Ended"]
    assert page.locator(".figure", has_text="Open incidents").locator(".value").inner_text() == "2"
    follow(page, page.get_by_role("link", name="not yet recovered"))
    assert column(page, 2) == ["Ongoing", "Ongoing"]


@pytest.mark.parametrize("outage", ["stopped", "frozen"])
def test_an_outage_is_noticed_while_a_word_is_selected_and_the_age_grows(page, site, outage):
    page.clock.install()
    visit(page, site)
    page.locator("h1").select_text()
    page.route("**/api/**", lambda route: route.abort() if outage == "stopped" else None)
    with page.expect_request("**/api/v1/status"):
        page.clock.fast_forward("10:00")
    page.clock.fast_forward("02:00")
    expect(page.locator("#notice")).to_contain_text("cannot be reached" if outage == "stopped" else "not answered")
    expect(page.locator("#notice")).to_contain_text("12 min ago")
    expect(page.locator("[data-age]")).to_have_text("12 min")
    page.clock.fast_forward("10:00")
    expect(page.locator("[data-age]")).to_have_text("22 min")
    assert page.evaluate("getSelection().toString()")


def test_reports_follow_the_data_by_themselves_and_on_a_click_of_their_tab(page, fleet, fleet_site):
    def cable(host):
        row = {"a_device": f"new{MARKUP}", "a_port": host, "b_device": host, "b_port": "mlx5_0"}
        store_records(fleet, {"links": pl.DataFrame([row])})

    page.clock.install()
    links = page.locator(".figure", has_text="Links").locator(".value")
    visit(page, f"{fleet_site}#/audit")
    known = int(links.inner_text())
    cable("n0")
    page.get_by_role("link", name="Audit").click()
    expect(links).to_have_text(str(known + 1), timeout=9_000)

    visit(page, f"{fleet_site}#/coverage")
    gaps = page.locator("tr", has_text=f"sick{MARKUP}")
    known = gaps.count()
    cable(f"sick{MARKUP}")
    page.clock.fast_forward("10:00")
    expect(gaps).not_to_have_count(known)
    assert gaps.count() < known

    limits = '[[timings]]\njob = "late"\nmax_p50_us = 5'
    period = {"from": before(60).isoformat(), "to": before(50).isoformat()}
    assert "Inconclusive" in visit(page, f"{fleet_site}#/{address('acceptance', criteria=limits, **period)}")
    page.locator("h1").select_text()
    store_steps(fleet, "late", before(55), [4.0] * 3)
    page.clock.fast_forward("10:00")
    expect(page.locator("#notice")).to_contain_text("Updates wait")
    page.evaluate("getSelection().removeAllRanges()")
    expect(page.locator(".badge").first).to_have_text("Pass")
    expect(page.locator("#notice")).to_be_hidden()


def test_two_tabs_acknowledge_one_alert_and_both_notes_are_kept(page, fleet_site, api):
    tabs = {f"kim{MARKUP}": page, "lee": page.context.new_page()}
    for name, tab in tabs.items():
        visit(tab, f"{fleet_site}#/alerts")
        alert_card(tab, "node02").get_by_role("button", name="Acknowledge").click()
        tab.get_by_label("Your name").fill(name)
    for name, tab in tabs.items():
        tab.get_by_label("Comment").fill(f"note of {name}")
        tab.keyboard.press("Enter")
        expect(alert_card(tab, "node02")).to_contain_text(f"note of {name}")
    assert f"note of kim{MARKUP}" in settled(tabs["lee"])


def test_focus_stays_with_an_alert_that_moves_down_when_it_is_acknowledged(page, fleet, fleet_site, api):
    ledger = Ledger(fleet.store)
    ledger.save([alert.model_copy(update={"live": True}) for alert in ledger.firing()])
    visit(page, f"{fleet_site}#/alerts")
    cards = page.locator("section[data-key]")
    first = cards.first.get_attribute("data-key")
    cards.first.get_by_text("Evidence and next step").click()
    cards.first.get_by_role("button", name="Acknowledge").press("Enter")
    page.keyboard.press("Enter")
    expect(page.locator(f"[data-key='{first}']").get_by_role("button", name="Unacknowledge")).to_be_focused()
    assert cards.first.get_attribute("data-key") != first
    assert cards.locator("details[open]").evaluate_all("all => all.map(one => one.parentNode.dataset.key)") == [first]


def test_maintenance_shows_what_a_host_list_matches_before_it_is_saved(page, fleet_site, api):
    visit(page, f"{fleet_site}#/alerts")
    page.get_by_role("button", name="Plan maintenance").click()
    for typed, shown in {
        "leaf[10-12]": "3 devices: leaf10, leaf11, leaf12.It would silence 0",
        f"nosuchhost{MARKUP}": f"Nothing known matches nosuchhost{MARKUP}",
    }.items():
        page.get_by_label("Devices").fill(typed)
        expect(page.get_by_role("status")).to_contain_text(shown)
    page.evaluate("const form = document.querySelector('dialog form'); form.devices.value = 'node[01-12]'")
    page.get_by_role("button", name="Add").click()
    expect(page.get_by_role("status")).to_contain_text(re.compile("12 devices.*2 firing alerts"))
    assert api.get("/api/v1/silences").json()["items"] == []
    page.get_by_role("button", name="Add").click()
    expect(alert_card(page, "node03")).to_contain_text("by maintenance on node[01-12]")


def test_maintenance_on_all_hosts_of_a_rollout_silences_its_incident(page, cluster, site):

    def plan(devices):
        page.get_by_role("button", name="Plan maintenance").click()
        page.get_by_label("Devices").fill(devices)
        page.get_by_role("status").get_by_text("It matches").wait_for()
        page.get_by_role("button", name="Add").click()
        expect(page.locator("[data-key=silences]")).to_contain_text(f"Devices: {devices.replace(' ', ', ')}")
        return page.locator("section.bad[data-key]").inner_text()

    visit(page, f"{site}#/alerts?cause=change")
    assert "Silenced" not in plan("node02")
    assert "Silenced until" in plan(f"n{MARKUP} node02")


def test_an_alert_names_each_silence_that_holds_it(page, fleet_site, api):
    [alert] = api.get("/api/v1/alerts", params={"device": "node02"}).json()["items"]
    short, long = (
        api.post("/api/v1/silences", json={"alert_id": alert["id"], "hours": hours, "by": MARKUP}).json()["id"]
        for hours in (1, 2)
    )
    assert f"Alert: {alert['title']}" in visit(page, f"{fleet_site}#/alerts")
    holding = alert_card(page, "node02").locator(".holding")
    expect(holding).to_contain_text([f"until 2026-03-14 12:17:00 UTC by {long}", f"11:17:00 UTC by {short} · {MARKUP}"])
    holding.first.get_by_role("button", name="End").click()
    page.keyboard.press("Enter")
    expect(holding).to_have_count(1)
    expect(holding).to_contain_text(f"until 2026-03-14 11:17:00 UTC by {short}")


def test_all_of_many_silences_can_be_seen_and_ended(page, fleet, fleet_site, api):
    early = {"devices": [f"oldest{MARKUP}"], "start": before(0).isoformat(), "hours": 1}
    first = api.post("/api/v1/silences", json=early).json()
    oldest = fleet.store.results.get("silences", Silence, first["id"])
    later = {"devices": ["spare"], "unmatched": [], "start": oldest.start + timedelta(seconds=1)}
    fleet.store.results.put("silences", [oldest.model_copy(update=later | {"id": f"s{n}"}) for n in range(104)])
    visit(page, f"{fleet_site}#/alerts")
    follow(page, page.get_by_role("link", name="See all: Silences and maintenance: 105"))
    seen = column(page)
    for _ in range(4):
        follow(page, page.get_by_role("link", name="Next page"))
        seen += column(page)
    assert len(set(seen)) == len(seen) == 105
    page.locator("tr", has_text=f"oldest{MARKUP}").get_by_role("button", name="End").click()
    page.keyboard.press("Enter")
    expect(page.locator("tr", has_text=f"oldest{MARKUP}")).to_contain_text("Ended")
    assert "104 in force" in visit(page, f"{fleet_site}#/alerts")


def test_silences_filter_and_sort_by_their_address(page, fleet_site, api):
    [alert] = api.get("/api/v1/alerts", params={"device": "node02"}).json()["items"]
    made = {
        "alert": {"alert_id": alert["id"]},
        "hosts": {"devices": ["node[01-03]"], "start": before(-600).isoformat()},
        "jobs": {"jobs": ["job*"], "kinds": ["port"], "start": before(0).isoformat()},
    }
    for name, silence in made.items():
        api.post("/api/v1/silences", json=silence | {"hours": 1, "by": f"{MARKUP}{name}"}).raise_for_status()

    def listed(**query):
        visit(page, f"{fleet_site}#/{address('silences', **query)}")
        return [cell.rpartition(MARKUP)[2] for cell in column(page)]

    assert listed() == ["alert", "jobs", "hosts"]
    assert listed(device="NODE02", sort="newest") == ["hosts", "alert"]
    assert listed(job=job_name(1), sort="oldest") == ["jobs", "alert"]
    assert listed(job=job_name(2), cause="port") == ["jobs"]
    assert listed(cause="pfc_storm", state="in_force") == ["alert"]
    assert listed(state="planned") == listed(**{"from": before(-300).isoformat()}) == ["hosts"]


def test_a_verdict_that_rests_on_p95_shows_it(page, fleet, fleet_site):
    ratios = {"p50_ratio": 1.0, "p95_ratio": 1.56, "p99_ratio": 1.0, "moved": ["p95"]}
    group = Group(job=MARKUP, op="step", bytes=None, nranks=8, verdict="regression", n_before=9, n_after=9, **ratios)
    verdict = Regression(id="tail", time=before(9), change=None, verdict="regression", replicated=True, groups=[group])
    fleet.store.results.put("regressions", [verdict])
    visit(page, f"{fleet_site}#/regressions/tail")
    assert page.locator(".figure", has_text="p95").locator(".value.bad").inner_text().startswith("1.56")
    assert column(page, 5)[0].startswith("1.56")
    assert page.evaluate("document.querySelector('.chart').data.find(t => t.name == 'p95').y") == [1.56]


def test_a_limit_is_shown_with_its_unit_and_digits_enough_to_see_why(page, fleet, fleet_site, site):
    store_steps(fleet, f"close{MARKUP}", before(40), [3_001_800.0] * 30)
    limits = "".join(f'[[timings]]\njob = "close*"\nmax_p95_us = {us}\n' for us in (2_999_000, 3_001_799, 231_715))
    visit(page, f"{fleet_site}#/{address('acceptance', criteria=limits, **{'from': before(41).isoformat()})}")
    assert list(zip(column(page, 4), column(page, 5), strict=True))[:3] == [
        ("3.002 s", "2.999 s"),
        ("3.002 s", "3.001799 s"),
        ("3,002 ms", "231.715 ms"),
    ]
    visit(page, f"{site}#/acceptance")
    assert page.get_by_role("columnheader", name="p95").count() == 1


def test_a_cost_reads_the_same_on_every_screen_and_as_money(page, fleet_site):
    for target in ("", "incidents?state=open", "incidents/open1", "alerts?state=firing"):
        text = visit(page, f"{fleet_site}#/{target}")
        assert re.search(r"0\.03 GPU-hours\s+\(?1\.00 EUR", text), target
        assert not re.search("GPU-(sec|min)", text)
    for target in (address("jobs", job=DEAD_JOB), address("jobs", DEAD_JOB), "alerts?device=n2"):
        assert "1.37 GPU-hours" in visit(page, f"{fleet_site}#/{target}")


def test_python_and_the_page_write_a_cost_alike(page, fleet_site):
    written = {
        0: "0 GPU-hours (0.00 <b>)",
        17: "<0.01 GPU-hours (0.01 <b>)",
        245: "0.07 GPU-hours (0.17 <b>)",
        450: "0.13 GPU-hours (0.31 <b>)",
        900: "0.25 GPU-hours (0.63 <b>)",
        44_460: "12.4 GPU-hours (30.88 <b>)",
        359_999: "100 GPU-hours (250.00 <b>)",
        4_444_444_444: "1,234,568 GPU-hours (3,086,419.75 <b>)",
    }
    assert {seconds: cost_text(seconds, 2.5, "<b>") for seconds in written} == written
    visit(page, f"{fleet_site}#/experiments")
    script = """async (all) => {
        const { cost, setPrice } = await import("./static/format.js");
        setPrice({ gpu_hour_price: 2.5, currency: "<b>" });
        return all.map(cost);
    }"""
    assert page.evaluate(script, list(written)) == list(written.values())


def test_commands_give_the_cost_that_the_page_does(page, fleet_site, tmp_path):
    said = tailwatch("job", DEAD_JOB, "--url", fleet_site, "--html", tmp_path / "job.html").stdout
    visit(page, (tmp_path / "job.html").as_uri())
    _, hours, money = page.locator(".figure", has_text="Lost").first.inner_text().splitlines()
    assert hours == "1.37 GPU-hours" and money.endswith(" EUR")
    assert f"{hours} ({money})" in said
    assert f"{hours} ({money})" in tailwatch("parts", "--url", fleet_site).stdout
    (tmp_path / "slurm-41.out").write_text(dead.INITS + dead.steps() + dead.timeouts([0, 1, 2, 3, 4, 6, 7]))
    said = tailwatch("analyze", tmp_path / "slurm-41.out", env={"TAILWATCH_INCIDENTS__GPU_HOUR_PRICE": "40"}).stdout
    assert re.search(r"cost +1\.3\d GPU-hours \(5\d\.\d\d USD\)\n", said)


def test_a_shared_acceptance_link_keeps_its_period(page, fleet, fleet_site):
    job, start = f"shared{MARKUP}", before(-11)
    store_steps(fleet, job, start, [4.0] * 3)
    store_records(fleet, {"gpus": pl.DataFrame({"time": [start], "host": "n0", "gpu": 0, "util": 1.0})})
    visit(page, f"{fleet_site}#/acceptance")
    page.get_by_label("Limits").fill('[[timings]]\njob = "shared*"\nmax_p50_us = 5')
    follow(page, page.get_by_role("button", name="Check"))
    expect(page.locator(".badge").first).to_have_text("Pass")
    store_steps(fleet, job, start + timedelta(seconds=2, microseconds=1), [9.0] * 9)
    reader = page.context.new_page()
    assert "3 samples" in visit(reader, page.url)
    expect(reader.locator(".badge").first).to_have_text("Pass")
    follow(reader, reader.get_by_role("link", name="Judge the latest data"))
    expect(reader.locator(".badge").first).to_have_text("Fail")
