import pytest

from tailwatch.jobs import report_of
from tailwatch.web.report import write_report
from tailwatch_pipelines.errors import InputError
from tailwatch_pipelines.incidents.results import Event, Incident
from tailwatch_pipelines.regressions.results import Group, Regression, Verdict
from tailwatch_pipelines.seen import Seen
from tests.web.browsing import MARKUP, visit


def test_one_file_holds_every_view_with_versions_and_a_timeline(page, cluster, tmp_path):
    models = {"incidents": Incident, "regressions": Regression, "events": Event}
    found = {kind: cluster.store.results.overlapping(kind, model) for kind, model in models.items()}
    write_report(tmp_path / "report.html", **found, history=cluster.history())
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    text = visit(page, (tmp_path / "report.html").as_uri())
    for expected in (f"PFC storm at n{MARKUP}", f"2{MARKUP}", "28.39.2048", "What happened", "Both distributions"):
        assert expected in text
    assert page.locator(".js-plotly-plot").count() == len(found["incidents"]) + 2 * len(found["regressions"])
    assert page.locator(".cable.origin").count() == 1
    page.get_by_role("link", name="PFC storm").click()
    assert page.locator("article:target h1").inner_text().startswith("PFC storm")
    assert len(requests) == 1


def test_a_verdict_on_two_benchmark_runs_has_no_change_and_no_tail(page, tmp_path):
    groups = [
        Group(job=None, op="AllReduce", bytes=size, nranks=8, verdict=verdict, p50_ratio=ratio, n_before=1, n_after=1)
        for size, ratio, verdict in ((0, None, "inconclusive"), (1024, 1.0, "no_change"), (2**20, 2.5, "regression"))
    ]
    for group in groups[1:]:
        group.before_us, group.after_us = {"p50": 20.0}, {"p50": 20 * group.p50_ratio}
    write_report(tmp_path / "report.html", regressions=[Verdict(verdict="regression", replicated=False, groups=groups)])
    text = visit(page, (tmp_path / "report.html").as_uri())
    assert all(
        expected in text
        for expected in ("Before against after", "2.50", "single run", "Duration by size", "not measured")
    )
    assert page.evaluate("document.querySelector('.chart').data[0].y") == [1, 2.5]


def test_an_empty_report_is_no_all_clear_for_what_was_not_seen(page, tmp_path):
    write_report(tmp_path / "report.html", seen=[Seen.among("jobs", "ab", [f"b{MARKUP}"])])
    text = visit(page, (tmp_path / "report.html").as_uri())
    assert f"That is no all-clear: it saw only 1 of 2 jobs (not: b{MARKUP})" in text


def test_a_folder_that_does_not_exist_is_a_clear_error(tmp_path):
    with pytest.raises(InputError, match=r"report\.html: No such file"):
        write_report(tmp_path / "missing" / "report.html")


def test_a_jobs_report_opens_with_its_sentence(page, cluster, tmp_path):
    report = report_of(cluster, cluster.store.results.overlapping("incidents", Incident)[0].jobs[0])
    write_report(tmp_path / "job.html", report.incidents, history=cluster.history(), job=report)
    text = visit(page, (tmp_path / "job.html").as_uri())
    assert text.index(report.summary) < text.index(report.timeline[0].summary) < text.index("Ruled out")
    assert page.locator(".js-plotly-plot").count() == len(report.incidents) > 0
