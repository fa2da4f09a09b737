import json
import random
from collections import Counter
from datetime import UTC, datetime

import polars as pl
import pytest
from typer.testing import CliRunner

from tailwatch.cli.main import app
from tailwatch.demo.simulator import Fault
from tailwatch.goodput import goodput_of
from tailwatch_pipelines.fabric.placement import tenancies
from tailwatch_pipelines.history import ALWAYS, Span
from tailwatch_pipelines.incidents.results import Culprit, Death, Incident, Interval
from tailwatch_pipelines.records import INTEGER, PLACEMENTS, TEXT
from tailwatch_pipelines.regressions.results import Group, Regression
from tailwatch_pipelines.reports.goodput.document import as_html, as_markdown
from tailwatch_pipelines.reports.goodput.report import Usage, goodput_report, period_before
from tailwatch_pipelines.signals.progress import MINUTES_SCHEMA
from tests.incidents.clusters import at, feed, simulate
from tests.support.service import SetClock, client_of, open_service, store_records
from tests.support.serving import replica

KINDS = ("allocated", "productive", "lost", "unobserved")


def tailwatch(*arguments):
    """In this process, since starting one costs more than any command here."""
    done = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert done.exit_code == 0, done.output
    return done


def stay(job, host, start, end, **facts):
    return {"job": job, "host": host, "start": at(start), "end": end and at(end), **facts}


def work(job, start, end, **facts):
    return {"job": job, "start": at(start), "end": at(end), **facts}


def incident(job, start, end, lost, cause="straggler", culprit=None, **fields):
    return Incident(
        **{"id": f"{job}-{start}-{lost}", "start": at(start), "end": at(end), "jobs": [job], "slowdown": 2} | fields,
        lost_gpu_seconds=lost,
        intervals=[Interval(job=job, start=at(start), end=at(end), lost_gpu_seconds=lost)],
        cause=cause,
        confidence=0.9,
        culprits=[culprit] if culprit else [],
    )


def placed(stays):
    return PLACEMENTS.conform(pl.DataFrame(stays, infer_schema_length=None))


def report(stays=(), worked=(), incidents=(), sizes=(), start=0, end=10_000, price=None):
    usage = Usage(
        tenancies(placed(stays)),
        pl.DataFrame(list(worked), MINUTES_SCHEMA).drop("time"),
        pl.DataFrame(list(dict(sizes).items()), {"host": TEXT, "size": INTEGER}, orient="row"),
        incidents,
    )
    return goodput_report(usage, Span(at(start), at(end)), price, 100)


def seconds(totals):
    return tuple(getattr(totals, f"{kind}_gpu_seconds") for kind in KINDS)


def allocated(found):
    return {one.job: one.allocated_gpu_seconds for one in found.by_job}


def test_each_second_is_productive_lost_or_unobserved_and_has_a_price():
    stays, worked = [stay("a", "h", 0, 3600, gpus=8)], [work("a", 0, 1000), work("a", 2000, 3000)]
    found = report(stays, worked, [incident("a", 500, 1000, 1800), incident("a", 3000, 3600, 4800, "hang")], price=36)
    assert seconds(found) == (28_800, 14_200, 6600, 8000)
    assert (found.goodput, found.allocated_cost, found.lost_cost) == (pytest.approx(14_200 / 28_800, 1e-5), 288, 66)
    assert [(one.cause, one.lost_cost) for one in found.by_cause] == [("hang", 48), ("straggler", 18)]


def test_a_job_that_sends_nothing_is_unobserved_and_has_no_goodput():
    found = report([stay("a", "h", 0, 100, gpus=8)])
    assert (seconds(found), found.goodput, found.previous.goodput) == ((800, 0, 0, 800), None, None)
    assert "Unobserved" in found.notes[0]
    assert "nothing is known" in report().notes[0]


def test_incidents_that_claim_more_than_the_job_holds_share_it():
    both = [incident("a", 0, 100, 800, "hang"), incident("a", 0, 100, 200), incident("a", 100, 200, 50, "change")]
    found = report([stay("a", "h", 0, 100, gpus=8)], [work("a", 0, 100)], both)
    assert seconds(found) == (800, 0, 800, 0)
    assert [(one.cause, one.lost_gpu_seconds) for one in found.by_cause] == [("hang", 640), ("straggler", 160)]


def test_a_loss_in_seconds_of_the_whole_job_counts_for_all_its_gpus():
    found = report([stay("a", "h", 0, 100, gpus=8)], [], [incident("a", 0, 100, 25, gpus_unknown=["a"])])
    assert seconds(found) == (800, 0, 200, 600)


def test_a_death_loses_its_unsaved_work_and_its_restart_but_not_its_time_in_the_queue():
    facts = {"state": "failed", "blame": "gpu", "network": "no", "action": "drain", "next_step": ""}
    death = Death(job="a", start=at(1000), end=at(1100), lost_work_seconds=400, restart_seconds=1200, **facts)
    stays = [stay("a", "h", 0, 1100, gpus=8), stay("a", "h2", 2000, 3000, gpus=8)]
    losses = [incident("a", 1000, 1100, 800, "crash", deaths=[death]), incident("a", 700, 800, 200)]
    found = report(stays, [work("a", 0, 1000), work("a", 2300, 3000)], losses)
    assert seconds(found) == (8 * 2100, 8 * (600 + 700), 8 * (400 + 100 + 300), 0)


def test_the_two_ends_of_a_cable_are_one_part():
    near = Culprit(device="leaf", port="p1", peer_device="h", peer_port="nic")
    far = Culprit(device="h", port="nic", peer_device="leaf", peer_port="p1")
    culprits = [near, far, Culprit(device="h", gpu=0), None]
    losses = [incident("a", 10 * n, 10 * n + 10, 9 - n, culprit=one) for n, one in enumerate(culprits)]
    found = report([stay("a", "h", 0, 100, gpus=8)], [], losses)
    assert [(one.name, one.lost_gpu_seconds) for one in found.by_part] == [
        ("leaf p1", 17),
        ("h GPU 0", 7),
        ("no part named", 6),
    ]


@pytest.mark.parametrize(
    ("stays", "worked", "sizes", "expected"),
    [
        # Labels repeat what the scheduler says, and outlast the job.
        ([stay("a", "h", 0, 100, gpus=2), *(stay("a", "h", 5, 160, gpu=n) for n in (0, 1))], [], {}, {"a": 200}),
        ([stay("a", "h", 0, 100), *(stay("a", "h", 5, 160, gpu=n) for n in (0, 1))], [], {"h": 8}, {"a": 200}),
        ([stay("a", "h", 0, 1000, gpu=0), stay("b", "h", 0, 500, gpu=0)], [], {}, {"a": 750, "b": 250}),
        ([stay("a", "h", 0, 100), stay("b", "h", 0, 100)], [], {"h": 8}, {"a": 400, "b": 400}),
        ([stay("a", "h", 0, 100, gpus=8), stay("cpu", "h2", 0, 100)], [], {"h2": 8}, {"a": 800}),
        ([stay("a", "h", 0, 100), stay("a", "h2", 0, 100)], [work("a", 0, 50, gpus=8)], {"h": 8}, {"a": 800}),
        # Only one of its GPUs has a label.
        ([stay("a", "h", 0, 100, gpu=0)], [work("a", 0, 100, gpus=16)], {}, {"a": 1600}),
        ([stay("8812", "h", 0, 100, gpus=8)], [work("llm", 0, 100, gpus=8, host="h")], {}, {"8812": 800}),
        ([stay("8812", "h", 0, 100, gpus=8)], [work("llm", 200, 300, gpus=2, host="h")], {}, {"8812": 800, "llm": 200}),
        ([], [work("a", 0, 100, gpus=4), work("a", 400, 500, gpus=4), work("a", 5000, 5100, gpus=2)], {}, {"a": 2200}),
    ],
)
def test_allocation(stays, worked, sizes, expected):
    assert allocated(report(stays, worked, sizes=sizes)) == expected


def test_an_unknown_gpu_count_is_said():
    found = report([], [work("a", 0, 100)])
    assert allocated(found) == {"a": 100}
    assert "Nothing gives the GPU count of a" in found.notes[-1]


@pytest.mark.parametrize("seed", range(12))
def test_no_second_is_counted_twice(seed):
    """Against a count of every GPU in every 200 s, with jobs that overlap and incidents that claim too much."""
    rng, slot, slots = random.Random(seed), 200, 16

    def stretch():
        start = rng.randrange(slots)
        return start, rng.randint(start + 1, slots)

    seats = [(rng.choice("abc"), rng.choice("xy"), rng.randrange(2), *stretch()) for _ in range(10)]
    worked = [(job, start, rng.randint(start + 1, end)) for job, _, _, start, end in rng.sample(seats, 4)]
    losses = [(job, start, end, rng.uniform(0, 1.5)) for job, _, _, start, end in rng.choices(seats, k=5)]
    expected = {job: Counter() for job in "abc"}
    for now in range(slots):
        holding = {(job, host, gpu) for job, host, gpu, start, end in seats if start <= now < end}
        sharing = Counter(seat[1:] for seat in holding)
        for job, tally in expected.items():
            gpus = sum(1 / sharing[seat[1:]] for seat in holding if seat[0] == job)
            lost = min(gpus, sum(rate for of, start, end, rate in losses if of == job and start <= now < end))
            is_seen = any(of == job and start <= now < end for of, start, end in worked)
            tally.update({"allocated": gpus, "lost": lost, "productive" if is_seen else "unobserved": gpus - lost})

    given = (
        [stay(job, host, start * slot, end * slot, gpu=gpu) for job, host, gpu, start, end in seats],
        [work(job, start * slot, end * slot) for job, start, end in worked],
        [
            incident(
                job, a * slot, b * slot, rate * (b - a) * slot, rng.choice(["hang", "change"]), Culprit(device=job)
            )
            for job, a, b, rate in losses
        ],
        {"x": 2, "y": 2},
    )
    whole, halves = report(*given, end=slots * slot), report(*given, start=1601, end=3202)
    assert whole.allocated_gpu_seconds <= 4 * slots * slot
    assert whole.jobs == len({seat[0] for seat in seats})
    for one in whole.by_job:
        assert seconds(one) == pytest.approx([expected[one.job][kind] * slot for kind in KINDS], abs=0.1)
        assert one.lost_gpu_seconds <= one.allocated_gpu_seconds
    for rows in (whole.by_cause, whole.by_part, whole.by_job):
        assert sum(one.lost_gpu_seconds for one in rows) == pytest.approx(whole.lost_gpu_seconds, abs=0.3)
    added = [now + before for now, before in zip(seconds(halves), seconds(halves.previous), strict=True)]
    assert added == pytest.approx(seconds(whole), abs=0.3)


def test_the_period_before_a_month_is_a_month():
    def day(*date):
        return datetime(*date, tzinfo=UTC)

    assert period_before(Span(day(2026, 3, 1), day(2026, 4, 1))).start == day(2026, 2, 1)
    assert period_before(Span(day(2026, 1, 1), day(2026, 4, 1))).start == day(2025, 10, 1)
    assert period_before(Span(day(2026, 3, 8), day(2026, 3, 15))).start == day(2026, 3, 1)


def test_names_stay_text_and_an_unobserved_period_shows_no_zero():
    name = "<b>a|[x](y)"
    found = report(
        [stay(name, "h", 0, 3600, gpus=8)], [], [incident(name, 0, 3600, 7200, culprit=Culprit(device=name))]
    )
    assert "<b>" not in as_html(found) + as_markdown(found).replace("\\<", "")
    assert "<td>&lt;b&gt;a|[x](y)</td><td>2</td><td>-</td>" in as_html(found)
    assert "| straggler | 2 | - |" in as_markdown(found)


def steps(numbers, step_seconds=10, delay=lambda number: 0, **facts):
    times = [at(number * step_seconds + delay(number)) for number in numbers]
    return pl.DataFrame({"time": times, "seq": numbers}).with_columns(
        name=pl.lit("step"), duration_us=step_seconds * 1e6, **{k: pl.lit(v) for k, v in ({"job": "a"} | facts).items()}
    )


@pytest.mark.parametrize("every", [1, 40])
def test_a_log_vouches_for_the_steps_between_its_lines_and_not_for_a_pause(tmp_path, every):
    with open_service(tmp_path) as service:
        log = steps(range(0, 801, every), delay=lambda number: 500 * (number > 440))
        feed(service, {"timings": log, "placements": placed([stay("a", "h", 0, 8510, gpus=2)])})
        assert seconds(goodput_of(service)) == (17_020, 16_020, 0, 1000)


def test_a_late_placement_names_the_work_and_an_open_one_ends_with_the_data(tmp_path):
    with open_service(tmp_path) as service:
        feed(service, {"timings": steps(range(61), job="unknown", job_guessed=True, host="h")})
        feed(service, {"placements": placed([stay("8812", "h", 0, None, gpus=8)])})
        found = goodput_of(service, Span(at(0), at(86_400)))
        assert (allocated(found), found.goodput) == ({"8812": pytest.approx(4800, abs=80)}, 1)


def test_a_model_is_observed_while_its_server_reports(tmp_path):
    with open_service(tmp_path) as service:
        scrapes = replica(600, start=at(0), rate=1)
        feed(service, {"latencies": scrapes, "placements": placed([stay("pod", "gpu1", 0, 1000, gpus=2)])})
        assert seconds(goodput_of(service)) == (2000, 1200, 0, 800)


def test_the_time_before_an_upgrade_is_observed_by_its_histograms(tmp_path):
    with open_service(tmp_path) as service:
        minutes = pl.DataFrame({"time": [at(0), at(60)], "job": "old", "nranks": 4})
        service.store.summaries.replace("collective_histograms", ALWAYS, minutes)
        feed(service, {"timings": steps(range(5000, 5010))})
        assert allocated(goodput_of(service)) == {"old": 480, "a": pytest.approx(100, abs=10)}


def test_the_route_agrees_with_the_incident_and_outlives_the_samples(tmp_path):
    clock = SetClock()
    with open_service(tmp_path, clock, incidents={"gpu_hour_price": 36}) as service, client_of(service) as client:
        (storm,) = feed(service, simulate(Fault("pfc_storm", 120, 240, host=2))[1])
        found = client.get("/api/v1/goodput").raise_for_status().json()
        assert found["allocated_gpu_seconds"] == pytest.approx(16 * 300, rel=0.02)
        assert found["lost_gpu_seconds"] == pytest.approx(storm.lost_gpu_seconds, rel=0.01)
        assert found["lost_cost"] == pytest.approx(found["lost_gpu_seconds"] / 100, abs=0.01)
        assert [(one["device"], one["causes"]) for one in found["by_part"]] == [("node02", ["pfc_storm"])]
        later = client.get("/api/v1/goodput", params={"from": at(180).isoformat(), "limit": 1}).json()
        assert 0 < later["previous"]["lost_gpu_seconds"] < found["lost_gpu_seconds"]
        assert len(later["by_job"]) == 1 < later["jobs"]
        for format in ("html", "markdown"):
            page = client.get("/api/v1/goodput", params={"format": format})
            assert page.headers["content-type"].startswith(f"text/{format}")
            assert "node02" in page.text
        assert client.get("/api/v1/goodput?from=2027-01-01").status_code == 400

        service.monitor.catch_up()
        for _ in range(2):
            clock.advance(days=20)
            service.housekeeping.run()
        assert service.store.read("collectives").is_empty()
        kept = client.get("/api/v1/goodput").json()
        assert kept["by_part"] == found["by_part"]
        assert kept["productive_gpu_seconds"] == pytest.approx(found["productive_gpu_seconds"], rel=0.01)


def test_the_command_on_files(tmp_path):
    steps(range(360)).write_csv(tmp_path / "steps.csv")
    (tmp_path / "placements.csv").write_text(f"job,host,start,end,gpus\na,h,{at(0)},{at(7200)},8\n")
    done = tailwatch("goodput", tmp_path, "--html", tmp_path / "page.html")
    assert "16 GPU-hours were allocated to 1 job, of which 50.0% productive, 0.0% lost, 50.0% unobserved" in done.stdout
    assert "50.0% unobserved" in (tmp_path / "page.html").read_text()
    assert json.loads(tailwatch("goodput", *tmp_path.glob("*.csv"), "--json").stdout)["goodput"] == 0.5


def test_full_goodput_says_what_it_does_not_rest_on(service):
    stays, worked = [stay("a", "h", 0, 1000, gpus=8)], [work("a", 0, 1000)]
    assert "But" not in as_markdown(report(stays, worked))
    found = report(stays, [*worked, work("loose", 0, 1000, gpus=4)])
    assert (found.goodput, [(one.seen, one.expected) for one in found.seen]) == (1, [(12_000, 12_000), (1, 2), (2, 2)])
    assert "0.0% unobserved. But it saw only 1 of 2 jobs' placements (not: loose)." in as_markdown(found)
    store_records(service, {"placements": placed([stay("a", "h", 0, 600, gpus=8)])})
    lacking = [str(one) for one in goodput_of(service, Span(at(0), at(3600))).seen if not one.whole]
    assert lacking == ["0 of 4,800 GPU-seconds", "10 of 60 minutes of the period"]


def test_a_regression_that_no_incident_charged_is_named(service):
    outcomes = {"quiet": "regression", "charged": "regression", "spared": "no_change"}
    shape = {"op": "step", "bytes": None, "nranks": 8, "n_before": 9, "n_after": 9, "p50_ratio": 1.04}
    groups = [Group(job=job, jobs=[job], verdict=outcome, **shape) for job, outcome in outcomes.items()]
    store_records(service, {"placements": placed([stay(job, job, 0, 900, gpus=8) for job in outcomes])})
    service.store.results.put("incidents", [incident("charged", 310, 900, 50, "change")])
    verdict = Regression(id="v", time=at(300), change=None, verdict="regression", replicated=True, groups=groups)
    service.store.results.put("regressions", [verdict])
    assert "A regression slowed quiet without an incident" in goodput_of(service).notes[-1]
    assert "regression" not in str(goodput_of(service, Span(at(0), at(200))).notes)
