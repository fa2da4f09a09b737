"""Jobs, devices, parts, goodput, experiments, feedback, search and the lists, in Chromium."""

import shlex

import polars as pl
from playwright.sync_api import expect

from tests.support.service import store_records
from tests.web.browsing import MARKUP, address, column, drawn, follow, settled, visit
from tests.web.fleet import ARMS, DEAD_JOB, ENDED, JOBS, SICK_HOST, before, incident, job_name


def link(page, name):
    return page.locator("main").get_by_role("link", name=name, exact=True).first


def apply(page, **fields):
    for label, value in fields.items():
        control = page.locator(f"main [name={label}]")
        control.select_option(value) if control.evaluate("one => one.matches('select')") else control.fill(value)
    return follow(page, page.get_by_role("button", name="Apply"))


def test_an_alert_leads_to_its_job_then_its_culprit_port_and_that_ports_peer(page, site):
    visit(page, f"{site}#/alerts")
    text = follow(page, link(page, f"llm{MARKUP}"))
    assert all(said in text for said in (f"Job llm{MARKUP}", "a pause storm from", "its first progress is seen"))
    tail = list(filter(None, drawn(page)["collectives, p99"]))
    assert max(tail) > 1.5 * min(tail)

    assert page.locator(".figure", has_text="network cost it time?").locator(".value").inner_text() == "Yes"
    assert "Link errors: " in text and "Link_errors" not in text and max(filter(None, drawn(page)["step"])) < 3

    text = follow(page, link(page, f"n{MARKUP}"))
    assert max(filter(None, drawn(page)["pausing its peer"])) > 0.1
    assert "Host" in text and f"llm{MARKUP}" in text and "other" not in column(page)
    text = follow(page, link(page, "mlx5_0"))
    assert f"cabled to l{MARKUP}" in text and f"PFC storm at n{MARKUP}" in text
    assert max(filter(None, drawn(page)["pausing its peer"])) > 0.1
    assert all(-4 < light < 1 for light in drawn(page)["light"] if light is not None) and drawn(page)["corrections"]
    text = follow(page, page.locator(".heading a", has_text=f"l{MARKUP}"))
    assert f"cabled to n{MARKUP} mlx5_0" in text and f"PFC storm at n{MARKUP}" in text and f"llm{MARKUP}" in text


def test_a_dead_job_is_listed_and_says_what_killed_it_and_what_to_do(page, fleet_site):
    visit(page, f"{fleet_site}#/jobs?state=failed")
    assert [cell.splitlines()[0] for cell in column(page)] == [DEAD_JOB]
    text = follow(page, link(page, DEAD_JOB))
    assert all(said in text for said in ("Failed", "it was not the network", "Next: ", "Drain", "XID 79"))
    times = [cell for cell in column(page) if cell.startswith("2026")]
    assert len(times) > 3 and times == sorted(times)
    text = follow(page, page.locator("main a[href^='#/incidents/']").first)
    assert f"{DEAD_JOB} failed at" in text and "XID 79" in text


def test_a_parts_drain_line_is_copied_as_it_stands(page, fleet_site):
    page.context.grant_permissions(["clipboard-read"])
    visit(page, f"{fleet_site}#/{address('parts', device=SICK_HOST)}")
    page.get_by_role("button", name="Copy").first.click()
    copied = shlex.split(page.evaluate("navigator.clipboard.readText()"))
    assert copied[:4] == ["scontrol", "update", f"NodeName={SICK_HOST}", "State=DRAIN"]
    assert "Nothing matches" in apply(page, state="watch")


def test_a_false_alarm_is_kept_with_its_incident_and_leaves_the_goodput(page, fleet_site):
    def lost():
        visit(page, f"{fleet_site}#/{address('goodput', job=job_name(4))}")
        return page.locator("tr", has=page.get_by_role("link", name=job_name(4), exact=True)).inner_text()

    # 1,770 + 3,570 GPU-seconds, and then without the first.
    assert "1.48 GPU-hours\t59.33 EUR" in lost()
    visit(page, f"{fleet_site}#/incidents/i4")
    page.get_by_role("button", name="something else").click()
    page.get_by_label("Port").fill("swp2")
    page.get_by_role("button", name="Save").click()
    expect(page.locator("dialog")).to_contain_text("needs its device")
    page.get_by_label("Device").fill(f"x{MARKUP}")
    page.get_by_role("button", name="Save").click()
    expect(page.locator("dialog")).to_contain_text(f"no device named x{MARKUP} is known")
    page.get_by_role("button", name="Close").click()
    expect(page.locator("tr", has_text=f"Link errors at x{MARKUP} swp2")).to_contain_text("Wrong culprit")
    page.get_by_role("button", name="False alarm").click()
    page.keyboard.type(f"kim{MARKUP}\n")
    expect(page.locator("tr", has_text=f"kim{MARKUP}")).to_contain_text("False alarm")
    assert "Replaced" in settled(page)
    assert "0.99 GPU-hours\t39.67 EUR" in lost()


def test_findings_and_gaps_filter_by_device(page, fleet, fleet_site):
    ends = {"a_device": f"odd{MARKUP}", "a_port": "swp1", "b_device": "far", "b_port": ["swp2", "swp3"]}
    store_records(fleet, {"links": pl.DataFrame(ends | {"origin": ["planned", "seen"]})})
    visit(page, f"{fleet_site}#/audit")
    assert "Finding and fix" in apply(page, device=f"odd{MARKUP}")
    assert "Nothing matches" in apply(page, device="nosuchhost")
    visit(page, f"{fleet_site}#/coverage")
    gaps = page.locator("tr", has_text=SICK_HOST)
    apply(page, device=SICK_HOST)
    assert gaps.count()
    apply(page, device="nosuchhost")
    assert not gaps.count()


def test_findings_and_gaps_filter_by_job_and_cause_and_sort_and_page(page, fleet, fleet_site):
    # Discovery sees every host on another port of its leaf than the plan says.
    moved = pl.col("a_port").str.replace("swp", "swp1")
    store_records(fleet, {"links": fleet.store.read("links").with_columns(moved, origin=pl.lit("seen"))})
    pager, first = page.locator(".pager"), page.locator("main tbody tr").first
    visit(page, f"{fleet_site}#/audit?sort=device")
    assert f"25 of {JOBS}" in pager.inner_text() and "node01" in first.inner_text()
    follow(page, link(page, "Next page"))
    assert f"5 of {JOBS}" in pager.inner_text() and "node26" in first.inner_text()
    apply(page, job=job_name(6))
    assert "1 of 1" in pager.inner_text() and "node07" in first.inner_text()
    assert "job nosuchjob was not found" in apply(page, job="nosuchjob") and not pager.count()

    visit(page, f"{fleet_site}#/coverage")
    kinds = set(page.locator("td .badge").all_inner_texts())
    apply(page, cause=min(kinds))
    assert set(page.locator("td .badge").all_inner_texts()) == {min(kinds)} != kinds


def test_an_experiment_is_ranked_and_a_mistake_is_explained(page, fleet_site):
    assert "did you mean ecn" in visit(page, f"{fleet_site}#/experiments?by=ecm")
    page.get_by_label("Setting").fill("ecn")
    text = follow(page, page.get_by_role("button", name="Rank"))
    assert all(said in text for said in ("Winner", f"1. {ARMS[0]}", "2. high", "1.20×"))  # noqa: RUF001
    periods = [f"{'ab'[n % 2]}={before(100 - 4 * n):%FT%T}/{before(96 - 4 * n):%FT%T}" for n in range(6)]
    assert "2. a" in visit(page, f"{fleet_site}#/{address('experiments', periods=chr(10).join(periods))}")


def test_one_box_finds_a_job_a_host_a_port_and_a_change(page, fleet_site):
    def find(words):
        page.evaluate("document.querySelector('main').setAttribute('aria-busy', 'true')")
        page.get_by_role("searchbox").fill(words)
        page.keyboard.press("Enter")
        return settled(page)

    visit(page, f"{fleet_site}#/jobs")
    assert find(job_name(7)).startswith(f"Job {job_name(7)}")
    assert find("NODE07").startswith("node07\nHost")
    assert "node13 mlx5_0" in find("leaf1:swp2")
    find("node0")
    assert set(column(page, 2)) == {"Host", "Port"}
    find(f"ecn {MARKUP}")
    assert set(column(page, 2)) == {"Change"}
    assert f"low{MARKUP}" in follow(page, page.locator("main td a").first)


def test_lists_filter_sort_and_page_by_their_address(page, fleet_site):
    def rows(target):
        visit(page, f"{fleet_site}#/{target}")
        return page.locator(".pager span").inner_text()

    assert rows(address("incidents", job=job_name(3))) == "2 of 2"
    assert rows("incidents?device=NODE02&port=mlx5_0&state=open&cause=pfc_storm") == "1 of 1"
    assert rows(address("jobs", device="leaf1", port="swp2", state="slow", sort="cost")) == "1 of 1"
    assert rows("jobs?cause=link_errors") == f"25 of {JOBS}"
    period = {"from": before(1000).isoformat(), "to": before(997.2).isoformat()}
    assert rows(address("alerts", state="resolved", **period)) == "3 of 3"
    assert rows(address("alerts", job=job_name(2), device="node03")) == "1 of 1"
    assert "Nothing matches" in visit(page, f"{fleet_site}#/regressions?cause=ecn&device=leaf1")
    assert "`from`" in visit(page, f"{fleet_site}#/incidents?from=someday")

    apply(page, **{"from": "", "device": "leaf1", "state": "ended", "sort": "cost"})
    costs = column(page, 6)
    for _ in range(2):
        follow(page, link(page, "Next page"))
        page.reload()
        settled(page)
        costs += column(page, 6)
    hours = [float(cell.split()[0]) for cell in costs]
    assert len(set(hours)) == len(hours) == ENDED and hours == sorted(hours, reverse=True)
    assert page.locator("[name=device]").input_value() == "leaf1"
    follow(page, link(page, "7 days"))
    assert "device=leaf1" in page.url and "cursor" not in page.url


def test_goodputs_tables_are_lists_too(page, fleet_site):
    visit(page, f"{fleet_site}#/goodput?from=2026-03-01")
    follow(page, link(page, "See all: Goodput, by job"))
    assert "from=2026-03-01" in page.url
    apply(page, sort="allocated")
    allocated = column(page, 3)
    follow(page, link(page, "Next page"))
    hours = [float(cell.split()[0].replace(",", "").lstrip("<")) for cell in allocated + column(page, 3)]
    assert len(hours) > JOBS and hours == sorted(hours, reverse=True) and DEAD_JOB in column(page)

    visit(page, f"{fleet_site}#/goodput?device=NODE02&cause=pfc_storm")
    assert column(page) == ["node02 mlx5_0\nPFC storm"] and page.title().startswith("Lost, by part")
    visit(page, f"{fleet_site}#/goodput/cause?sort=incidents")
    counts = list(map(int, column(page, 2)))
    assert column(page)[0] == "Link errors" and len(counts) > 2 and counts == sorted(counts, reverse=True)


def test_events_and_bottlenecks_filter_by_their_address(page, site):
    visit(page, site)
    follow(page, link(page, "See all: Harmful events on ports and GPUs"))
    assert column(page) and page.locator("td .badge:not(.warn)").count() == 0
    apply(page, device=f"n{MARKUP}", state="ended")
    assert set(column(page, 2)) == {f"n{MARKUP} mlx5_0"}
    kind = column(page, 3)[0]
    apply(page, device="", cause=kind)
    assert set(column(page, 3)) == {kind}
    assert "did you mean pause_storm" in apply(page, cause="pause strom")
    apply(page, cause="", state="", job=f"llm{MARKUP}", sort="oldest")
    assert f"n{MARKUP} mlx5_0" in column(page, 2) and column(page, 4) == sorted(column(page, 4))

    text = visit(page, f"{site}#/{address('bottleneck', job=f'llm{MARKUP}')}")
    assert f"llm{MARKUP}" in text and "1 of 1" in text
    assert "Nothing matches" in apply(page, state="input")


def test_a_job_shows_its_own_part_of_a_shared_incident(page, fleet, fleet_site):
    shared = incident("shared", job_name(9), before(300), before(299), 7_200)
    shared.jobs.append("neighbour")
    shared.lost_gpu_seconds += shared.lost_gpu_seconds_by_job.setdefault("neighbour", 3_600)
    fleet.store.results.put("incidents", [shared])
    visit(page, f"{fleet_site}#/{address('jobs', job_name(9))}")
    assert "2 GPU-hours\n80.00 EUR" in page.locator("tr", has_text="neighbour").inner_text()


def test_on_a_phone_a_list_comes_before_its_filters(page, fleet_site):
    page.set_viewport_size({"width": 390, "height": 640})
    visit(page, f"{fleet_site}#/incidents")
    expect(page.locator("tbody tr").first).to_be_in_viewport(ratio=1)
    page.get_by_text("Filter and sort").click()
    apply(page, state="open")
    expect(page.locator("[name=state]")).to_be_visible()
