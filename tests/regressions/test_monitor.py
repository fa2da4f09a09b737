import random

import polars as pl
import pytest

from tailwatch.config import Settings
from tailwatch.monitor.verdicts.evidence import Evidence, rate_spans
from tailwatch.offline import loaded
from tailwatch_pipelines.history import Span
from tailwatch_pipelines.incidents.results import Death
from tailwatch_pipelines.regressions.compare import compare
from tailwatch_pipelines.regressions.envelope import accept
from tailwatch_pipelines.regressions.results import Change, Regression
from tailwatch_pipelines.regressions.windows import Selection, Window
from tests.regressions.traffic import (
    MIB,
    analysed,
    at,
    change,
    incident,
    job,
    links,
    records,
    run,
    setting,
    stalls,
    step,
    timings,
    together,
)
from tests.support.service import client_of, open_service
from tests.support.shared import SHARED, needs_shared


def outcomes(results):
    return [(result.change.kind if result.change else None, result.verdict) for result in results]


def announced(results):
    return [result for result in results if result.change]


def test_a_verdict_goes_from_inconclusive_to_final(service):
    [waiting] = analysed(service, change(10))
    assert (waiting.verdict, waiting.final, waiting.groups) == ("inconclusive", False, [])
    [waiting] = analysed(service, job("a", "h1 h2", 0, 10))
    assert (waiting.verdict, waiting.summary) == ("inconclusive", "There is no data from after the change.")
    [early] = analysed(service, job("a", "h1 h2", 10, 13, step(0, 1.2)))
    assert (early.id, early.verdict, early.final) == (waiting.id, "regression", False)
    [last] = analysed(service, job("a", "h1 h2", 13, 25, step(0, 1.2)))
    assert (last.verdict, last.final, last.after.end, last.jobs) == ("regression", True, at(20), ["a"])
    assert last.groups[0].p50_ratio == pytest.approx(1.2, abs=0.01)


def test_an_incident_that_is_the_slowdown_itself_is_not_said_to_be_left_out(service):
    service.store.results.put("incidents", [incident(10, None, "a", "change")])
    [result] = analysed(service, change(10), job("a", "h1", 0, 15, step(10, 1.3)))
    assert result.verdict == "regression"
    assert result.confounders[0].summary.endswith("so its time is compared.")


def test_a_change_that_never_gets_data_becomes_final_too(service):
    [result] = analysed(service, change(5, "h9"), job("a", "h1", 0, 10), job("a", "h1", 5000, 5001))
    assert (result.verdict, result.final) == ("inconclusive", True)
    assert "No job in the scope h9" in result.summary


def test_a_final_verdict_costs_nothing_until_late_data_revises_it(service, monkeypatch):
    [passed] = analysed(service, change(10), job("a", "h1", 0, 25), job("a", "h1", 200, 201))
    weigh, calls = Evidence.weigh, []
    monkeypatch.setattr(Evidence, "weigh", lambda *args, **named: calls.append(1) or weigh(*args, **named))
    assert (analysed(service, job("a", "h1", 201, 202)), calls) == ([passed], [])
    [revised] = analysed(service, job("b", "h2", 0, 25, step(10, 1.5)))
    assert (passed.verdict, revised.verdict, revised.id) == ("no_change", "regression", passed.id)


def test_any_batching_with_restarts_gives_what_one_pass_gives(tmp_path, clock):
    whole = together(
        job("a", "h1 h2", 0, 40, step(8, 1.3, until=16), every=2),
        job("b", "h3 h4", 0, 40, step(29, 1.5), every=2),
        setting(0, "h1 h2", "nccl", "x"), setting(7, "h1", "nccl", "y"), setting(8, "h2", "nccl", "y"),
        change(16, "h1 h2", "nccl", "y", "x"),
    )  # fmt: skip
    options = {"regressions": {"window_minutes": 10}}
    with open_service(tmp_path / "once", clock, **options) as service:
        expected = analysed(service, whole), service.store.results.overlapping("changes", Change)
    assert outcomes(expected[0]) == [("nccl", "regression"), ("nccl", "improvement"), (None, "regression")]
    batches = [
        {name: part} for name, rows in whole.items() for part in rows.sort("time").iter_slices(rows.height // 5 + 1)
    ]
    random.Random(3).shuffle(batches)
    for half in (batches[:5], batches[5:]):
        with open_service(tmp_path / "pieces", clock, **options) as service:
            found = (
                [analysed(service, batch) for batch in half][-1],
                service.store.results.overlapping("changes", Change),
            )
    assert found == expected


def test_a_fleet_wide_shift_is_not_blamed_on_the_canary(service):
    jobs = [job(name, f"{name}1 {name}2", 0, 20, step(10, 1.5)) for name in "abc"]
    results = analysed(service, change(10, "a1"), *jobs)
    assert sorted(outcomes(results), key=str) == [("firmware", "no_change"), (None, "regression")]
    [verdict], [shift] = announced(results), [result for result in results if not result.change]
    assert [(group.job, group.role) for group in verdict.groups] == [
        ("a", "changed"),
        ("b", "control"),
        ("c", "control"),
    ]
    assert verdict.groups[0].control.adjusted_ratios["p50"] == pytest.approx(1, abs=0.02)
    assert (shift.jobs, shift.nearby_changes) == (["b", "c"], [verdict.change])


def test_a_canary_that_is_much_worse_than_the_fleet_is_still_caught(service):
    canary, control = job("a", "h1", 0, 20, step(10, 1.6)), job("b", "h2", 0, 20, step(10, 1.15))
    assert announced(analysed(service, change(10, "h1"), canary, control))[0].verdict == "regression"


def test_controls_of_another_shape_that_moved_too_leave_the_question_open(service):
    canary, control = job("a", "h1", 0, 20, step(10, 1.6)), job("b", "h2", 0, 20, step(10, 1.3), op="AllToAll")
    assert announced(analysed(service, change(10, "h1"), canary, control))[0].verdict == "inconclusive"


def test_a_canary_inside_one_job_is_set_against_its_other_communicators(service):
    parts = [job("a", f"h{n}a h{n}b", 0, 20, step(10, 1.3 if n == 0 else 1), comm=str(n), seed=n) for n in range(8)]
    [result] = announced(analysed(service, change(10, "h0a"), *parts))
    assert [(group.role, group.verdict) for group in result.groups] == [
        ("changed", "regression"),
        ("control", "no_change"),
    ]


def test_inference_latency_is_judged_host_by_host(service):
    hosts = [timings("serve", "request", f"h{n}", 0, 20, stalls(10, 0.1 if n == 0 else 0)) for n in range(3)]
    [result] = announced(analysed(service, change(10, "h0"), *hosts))
    assert (result.verdict, result.groups[0].op, result.groups[0].n_before) == ("regression", "request", 600)


def test_a_switch_covers_the_jobs_that_can_cross_it(service):
    cabling = links(leaf1="h1 h2 h3", leaf2="h4", spine="leaf1 leaf2")
    [result] = analysed(service, cabling, change(10, "spine"), job("near", "h1 h2", 0, 20), job("far", "h3 h4", 0, 20))
    assert [(group.job, group.role) for group in result.groups] == [("far", "changed"), ("near", "control")]


def test_each_host_switches_over_at_its_own_time_and_reboot_and_warm_up_are_left_out(service):
    def upgraded(name, host, minute):
        cold = step(minute + 3, 9, until=minute + 3.3)
        before, after = job(name, host, 0, minute + 0.3), job(name, host, minute + 3, 30, cold, step(0, 1.2), seed=1)
        return together(setting(0, host, "driver", "old"), setting(minute, host, "driver", "new"), before, after)

    [result] = analysed(service, upgraded("a", "h1", 5), upgraded("b", "h2", 15))
    assert result.change.switch_overs == {"h1": at(5), "h2": at(15)}
    assert [group.n_before for group in result.groups] == [300, 900]
    assert [group.p99_ratio for group in result.groups] == pytest.approx([1.2, 1.2], abs=0.04)


def test_hosts_that_switch_over_later_are_the_controls_of_the_first(service):
    jobs = [job(f"job {host}", host, 0, 30, step(5, 1.3)) for host in ("h1", "h2")]
    [result] = announced(analysed(service, change(5, "h1"), change(20, "h2"), *jobs))
    assert (result.jobs, result.groups[0].control.jobs) == (["job h1", "job h2"], ["job h2"])
    assert result.groups[0].p50_ratio == pytest.approx(1.3, abs=0.02)
    assert result.verdict != "regression"


def test_jobs_of_the_same_shape_are_compared_across_an_idle_day(service):
    [result] = analysed(service, job("mon", "h1 h2", 0, 5), change(600), job("tue", "h1 h2", 1500, 1505, step(0, 1.3)))
    assert (result.verdict, result.groups[0].job_before, result.groups[0].job) == ("regression", "mon", "tue")


@pytest.mark.parametrize(("left", "restored", "verdict"), [(1.0, True, "improvement"), (1.2, False, "regression")])
def test_a_rollback_is_checked_against_the_original_durations(service, left, restored, verdict):
    traffic = job("a", "h1", 0, 25, step(8, 1.5, until=14), step(14, left))
    upgrade, rollback = analysed(service, traffic, change(8), change(14, was="2", to="1"))
    assert (upgrade.verdict, upgrade.after.end) == ("regression", at(14))
    assert (rollback.verdict, rollback.rollback.of, rollback.rollback.restored) == (verdict, upgrade.id, restored)


def test_two_changes_are_told_apart_only_with_time_between_them(service):
    traffic = job("a", "h1", 0, 22, step(12, 1.3))
    first, second = analysed(service, traffic, change(6), change(12, kind="image"))
    assert (first.verdict, second.verdict) == ("no_change", "regression")
    assert [confounder.separated for confounder in second.confounders] == [True]
    _, second, third = analysed(service, change(12.5, kind="nccl"))
    assert "cannot be told apart" in second.summary
    assert [confounder.id for confounder in second.confounders if not confounder.separated] == [third.id]


def test_a_slowdown_that_needs_a_new_image_and_an_old_nccl_names_both(service):
    versions = (
        setting(0, "h1 h2 h3 h4", "image", "old"),
        setting(0, "h1 h3", "nccl", "2.22.3"),
        setting(0, "h2 h4", "nccl", "2.23.4"),
    )
    jobs = [job(f"job{n}", f"h{n}", 0, 20, step(10, 18 if n == 1 else 1)) for n in (1, 2, 3, 4)]
    [result] = analysed(service, *versions, setting(10, "h1 h2", "image", "new"), *jobs)
    assert (result.verdict, result.combination) == ("regression", {"image": "new", "nccl": "2.22.3"})
    assert [(d.what, d.before, d.after) for d in result.differences] == [("image", "old", "new")]


@pytest.mark.parametrize(
    ("fault", "verdict", "separated"),
    [
        (incident(13, None, "a"), "inconclusive", True),
        (incident(13, 25, "a"), "no_change", True),
        (incident(10, 16, "a"), "no_change", True),
        (incident(10, None, "a"), "inconclusive", False),
        (incident(10, None, "a", "congestion"), "regression", False),
    ],
)
def test_a_fault_is_named_and_is_not_put_down_to_the_change(service, fault, verdict, separated):
    service.store.results.put("incidents", [fault])
    start, end = ((time - at(0)).total_seconds() / 60 for time in (fault.start, fault.end or at(99)))
    [result] = analysed(service, change(10), job("a", "h1", 0, 20, step(start, 2, until=end)))
    assert result.verdict == verdict
    assert [(confounder.id, confounder.separated) for confounder in result.confounders] == [("inc-1", separated)]
    assert any("leaf1 swp1" in note for note in result.notes)


@pytest.mark.parametrize(("cause", "verdict"), [("straggler", "regression"), ("unexplained", "inconclusive")])
def test_a_controls_own_trouble_does_not_excuse_the_canary(service, cause, verdict):
    service.store.results.put("incidents", [incident(10.5, None, "b", cause)])
    canary, control = job("a", "h1", 0, 20, step(10, 1.3)), job("b", "h2", 0, 20, step(10.5, 2.5))
    [result] = announced(analysed(service, change(10, "h1"), canary, control))
    assert (result.verdict, accept(result, Settings().regressions)) == (verdict, verdict)


@pytest.mark.parametrize("ratios", [[1.3], [1.5, 1], [1.48, 1.48]], ids=["one job", "one of two", "much more"])
def test_weak_controls_do_not_clear_a_slower_canary(service, ratios):
    controls = [job(f"c{n}", f"x{n}", 0, 20, step(10, ratio)) for n, ratio in enumerate(ratios)]
    [result] = announced(analysed(service, change(10, "h1"), job("a", "h1", 0, 20, step(10, 1.2)), *controls))
    assert (result.verdict, accept(result, Settings().regressions)) == ("inconclusive", "inconclusive")
    assert "two untouched jobs" in result.summary


def ended(state, *minutes, host="h2"):
    stays = [{"job": f"j{m}", "host": host, "start": at(m - 1), "end": at(m), "state": state} for m in minutes]
    return records(placements=stays)


def test_work_that_fails_after_a_change_keeps_it_from_passing(service):
    def answers(*parts):
        result = announced(analysed(service, *parts))[0]
        return result.verdict, accept(result, Settings().regressions), result.summary

    harmless = ended("CANCELLED", 12), ended("NODE_FAIL", 13, host="x1"), ended("FAILED", 3, 7, 14, 18)
    assert answers(change(10, "h[1-3]"), job("a", "h1", 0, 20), *harmless)[:2] == ("no_change", "no_change")
    verdict, gate, summary = answers(ended("NODE_FAIL", 16, host="h3"))
    assert (verdict, gate) == ("inconclusive", "inconclusive")
    assert summary.endswith("before it: job j16 ended as NODE_FAIL on h3.")
    # A later change to that host takes the failure over.
    assert answers(change(13, "h3", kind="driver"))[:2] == ("no_change", "no_change")


@pytest.mark.parametrize(("blame", "verdict"), [("program", "no_change"), ("unknown", "inconclusive")])
def test_a_death_counts_unless_it_is_the_programs_own(service, blame, verdict):
    times = {"start": at(13.9), "end": at(14)}
    death = Death(job="j14", **times, state="failed", blame=blame, network="no", action="restart", next_step="")
    service.store.results.put("incidents", [incident(13.9, 14, "j14", "crash").model_copy(update={"deaths": [death]})])
    state = "FAILED" if blame == "program" else "CANCELLED"
    [result] = analysed(service, change(10, "h[1-2]"), job("a", "h1", 0, 20), ended(state, 14))
    assert (result.verdict, accept(result, Settings().regressions)) == (verdict, verdict)


@pytest.mark.parametrize(
    ("heard_until", "stay", "now", "verdict"),
    [
        (10, {}, 12, "inconclusive"),
        (12, {}, 20, "inconclusive"),
        (10, {"end": at(10)}, 20, "no_change"),
        (12, {"end": at(25), "state": "COMPLETED"}, 20, "no_change"),
        (3, {}, 20, "no_change"),
        (19, {}, 20, "no_change"),
    ],
    ids=["at once", "later", "ended", "finishing", "idle before", "lagging"],
)
def test_nothing_passes_while_a_placed_job_in_the_scope_has_fallen_silent(service, heard_until, stay, now, verdict):
    placed = records(placements=[{"job": "z", "host": "h2", "start": at(0), **stay}])
    jobs = job("a", "h1", 0, now), job("z", "h2", 0, heard_until)
    [result] = announced(analysed(service, change(10, "h[1-2]"), placed, *jobs))
    assert (result.verdict, accept(result, Settings().regressions)) == (verdict, verdict)
    assert ("job z has sent nothing since" in result.summary) == (verdict == "inconclusive")


@pytest.mark.parametrize(("exported_until", "verdict"), [(10, "inconclusive"), (20, "no_change")])
def test_a_job_whose_label_stopped_with_its_host_has_not_ended(service, exported_until, verdict):
    labelled = records(
        placements=[{"job": "z", "host": "h2", "gpu": 0, "start": at(0), "end": at(11), "sampled": True}],
        gpus=[{"time": at(exported_until), "host": "h2", "gpu": 0, "util": 0.0}],
    )
    [result] = announced(
        analysed(service, change(10, "h[1-2]"), labelled, job("a", "h1", 0, 20), job("z", "h2", 0, 10))
    )
    assert result.verdict == verdict


def test_nothing_passes_while_the_canary_is_stopped(service):
    service.store.results.put("incidents", [incident(14.5, None, "a", "link_down")])
    [result] = analysed(service, change(10, "h1"), job("a", "h1", 0, 14), job("b", "h2", 0, 20))
    assert (result.verdict, accept(result, Settings().regressions)) == ("inconclusive", "inconclusive")
    assert result.summary == "Incident inc-1 began after the change, and is not over."


def test_counter_rates_are_sampled_outside_faults():
    sides = [Window(0, "a", "changed", "before", at(0), at(10)), Window(0, "a", "changed", "after", at(10), at(20))]
    faults = [("a", Span(at(7), at(12))), ("a", Span(at(14), at(15)))]
    assert rate_spans(Selection(sides, faults)) == [Span(at(2), at(7)), Span(at(12), at(14))]


def test_a_shift_that_nobody_announced_is_found_until_a_change_explains_it(service):
    [shift] = analysed(service, job("a", "h1", 0, 30, step(17, 1.2)), job("b", "h2", 0, 30))
    assert (shift.change, shift.verdict, shift.time, shift.jobs) == (None, "regression", at(17), ["a"])
    assert outcomes(analysed(service, change(17, "h1"))) == [("firmware", "regression")]


def test_an_unannounced_shift_of_the_tail_alone_is_found(service):
    [shift] = analysed(service, job("a", "h1", 0, 20, stalls(10), every=0.1))
    assert (shift.time, shift.groups[0].moved[-1]) == (at(10), "p99")


def test_an_episode_is_withdrawn_once_it_is_over(service):
    assert len(analysed(service, job("a", "h1", 0, 20, step(10, 1.5)))) == 1
    assert analysed(service, job("a", "h1", 20, 30, seed=1)) == []


def test_a_shift_that_a_fault_explains_is_not_reported(service):
    service.store.results.put("incidents", [incident(10, None, "a")])
    assert analysed(service, job("a", "h1", 0, 20, step(10, 2)), job("b", "h2", 0, 20, step(10, 0.8))) == []


def test_a_final_shift_is_withdrawn_when_its_fault_is_found_later(service):
    [shift] = analysed(service, job("a", "h1", 0, 25, step(10, 2)), job("b", "h2", 500, 501))
    service.store.results.put("incidents", [incident(10, 25, "a")])
    assert shift.final
    assert analysed(service, job("b", "h2", 501, 502)) == []


def test_a_shift_between_nightly_runs_is_found(service):
    nights = [job("nightly", "h1", day * 1440, day * 1440 + 2, step(8 * 1440, 1.3), seed=day) for day in range(16)]
    [shift] = analysed(service, *nights)
    assert (shift.verdict, shift.time) == ("regression", at(8 * 1440))


def test_benchmark_runs_in_scope_are_compared_around_a_change(service):
    band = dict.fromkeys([MIB, 2 * MIB, 4 * MIB], 2.0)
    runs = run("a", nccl="2.18"), run("b", band, 20, nccl="2.21"), run("elsewhere", minute=21, hosts="h7 h8")
    [result] = analysed(service, change(10, "h1", "nccl"), *runs)
    assert (result.verdict, result.replicated, result.groups[0].n_after) == ("regression", False, 1)
    assert [(d.what, d.before, d.after) for d in result.differences] == [("nccl", "2.18", "2.21")]


def test_a_late_placement_renames_the_job_in_a_verdict(service):
    unnamed = job("unknown", "h1 h2", 0, 20, step(10, 1.3), job_guessed=True)
    assert analysed(service, change(10), unnamed)[0].jobs == ["unknown"]
    placed = records(placements=[{"job": "llm", "host": host, "start": at(0)} for host in ("h1", "h2")])
    assert analysed(service, placed)[0].jobs == ["llm"]


def test_a_job_is_in_scope_by_placement_where_only_one_rank_reports(service):
    lone = {"collectives": job("a", "h1 h2", 0, 20, step(10, 1.3))["collectives"].filter(pl.col("rank") == 0)}
    placed = records(placements=[{"job": "a", "host": host, "start": at(0)} for host in ("h1", "h2")])
    assert outcomes(analysed(service, lone, placed, change(10, "h2"))) == [("firmware", "regression")]


@needs_shared
@pytest.mark.parametrize(
    ("case", "regressed"),
    [
        ("clos-change-2", [True]), ("clos-change_aa-2", [False]), ("clos-healthy-2", []),
        ("rail-change_tail-2", [True]),
        ("rail-canary-1", [True]), ("rail-canary_confounded-2", [False]),
    ],
)  # fmt: skip
def test_labelled_clusters_get_their_verdicts(case, regressed):
    with loaded(sorted((SHARED / "cases" / case).glob("*.csv*")), Settings()) as service:
        service.monitor.catch_up(["incidents", "regressions"])
        results = service.store.results.overlapping("regressions", Regression)
    assert [result.verdict == "regression" for result in announced(results)] == regressed
    assert "confounded" in case or results == announced(results)


def lossy(sent, seed=0):
    return {"collectives": sent["collectives"].sample(fraction=0.7, seed=seed)}


def test_lost_records_leave_a_slowed_canary_among_the_changed(service):
    """With one record a rank every half minute, a host often sends none for a whole minute."""
    slowed = [job("a", "h1 h2 h3 h4", 0, 20, step(10, 1.3), every=30, comm=f"x{n}", seed=n) for n in range(16)]
    spared = [job("a", "h5 h6 h7 h8", 0, 20, every=30, comm=f"y{n}", seed=n) for n in range(4)]
    [result] = announced(analysed(service, change(10, "h1"), lossy(together(*slowed, *spared))))
    canary, control = result.groups
    assert (result.verdict, canary.role, control.role) == ("regression", "changed", "control")
    assert canary.p50_ratio == pytest.approx(1.3, abs=0.03)
    assert control.p95_ratio == pytest.approx(1, abs=0.04)


@pytest.mark.parametrize(("late_ranks", "verdict"), [([], "regression"), ([2], "inconclusive")])
def test_a_straggler_explains_waiting_but_not_a_slower_transfer(service, late_ranks, verdict):
    service.store.results.put("incidents", [incident(10, None, "a", "straggler")])
    usual, slow = (job("a", "h1 h2 h3 h4", 0, 20, step(10, ratio))["collectives"] for ratio in (1, 1.4))
    is_late = pl.col("rank").is_in(late_ranks)
    sent = {"collectives": pl.concat([usual.filter(is_late), slow.filter(~is_late)])}
    [result] = announced(analysed(service, change(10, "h1"), lossy(sent)))
    assert result.verdict == verdict


@pytest.mark.parametrize("changes", [[], [change(10)]])
@pytest.mark.parametrize(("batch", "regressed"), [(512, True), (1024, False)])
def test_a_larger_batch_is_more_work_and_no_regression(service, changes, batch, regressed):
    steps = timings("a", "step", "h1", 0, 20, step(10, 1.8))["timings"]
    steps = steps.with_columns(work=pl.when(pl.col("time") < at(10)).then(512.0).otherwise(batch))
    results = analysed(service, {"timings": steps}, job("a", "h1 h2", 0, 20, step(10, 1.3)), *changes)
    assert [result.verdict for result in results] == (["regression"] if regressed else ["inconclusive"] * len(changes))
    assert regressed or all("2.00 times the work" in result.summary for result in results)


def test_live_data_is_judged_when_its_minute_is_over_or_the_stream_stops(tmp_path, clock):
    traffic = job("a", "h1", 0, 13, step(10, 1.5))["collectives"]

    def samples_after(first, last):
        clock.now = at(last)
        with open_service(tmp_path, clock) as service:
            sent = traffic.filter(Span(at(first), at(last)).holds())
            [result] = analysed(service, change(10), {"collectives": sent})
        return result.groups[0].n_after

    # The first 20 s after the change are warm-up.
    assert samples_after(0, 11.25) == 40
    assert samples_after(11.25, 11.75) == 40
    assert samples_after(11.75, 12.5) == 100
    assert samples_after(13, 14) == 130


def test_failed_work_keeps_a_comparison_on_request_from_passing(service):
    def compared(**more):
        minutes = {"before_from": 0, "before_to": 10, "after_from": 10, "after_to": 20}
        periods = {name: at(minute).isoformat() for name, minute in minutes.items()}
        return client_of(service).get("/api/v1/compare", params=periods | more).raise_for_status().json()

    analysed(service, job("a", "h1", 0, 20), ended("CANCELLED", 12), ended("FAILED", 3, 7, 14, 18))
    assert compared()["verdict"] == "no_change"
    analysed(service, ended("NODE_FAIL", 16, host="h3"))
    found = compared()
    assert (found["verdict"], found["seen"][-1]["missing"]) == ("inconclusive", ["j16 ended as NODE_FAIL on h3"])
    assert compared(job="a")["verdict"] == "no_change"


@pytest.mark.parametrize(("state", "verdict"), [("COMPLETED", "no_change"), ("NODE_FAIL", "inconclusive")])
def test_failed_work_keeps_a_comparison_of_files_from_passing(state, verdict):
    assert compare(job("a", "h1", 0, 10), together(job("a", "h1", 10, 20), ended(state, 16))).verdict == verdict
