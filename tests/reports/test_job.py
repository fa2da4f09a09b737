import json
from datetime import timedelta
from functools import cache
from itertools import accumulate

import polars as pl
import pytest

from tailwatch.analysis import analysis_of
from tailwatch.demo.simulator import Fabric, Fault, Job, Rollout, Scenario, Simulator
from tailwatch.jobs import attempts, report_of
from tailwatch.store.batch import Batch
from tailwatch_pipelines.history import Span
from tailwatch_pipelines.reports.results import Gap
from tests.reports.rows import T0, at, frame
from tests.support.commands import tailwatch
from tests.support.prometheus import exported, load, prometheus
from tests.support.service import serving, store_records, wait_until_analysed

STORM = Fault("pfc_storm", start=400, end=600, host=0)
SIMULATED = Span(T0, at(900))


@cache
def simulated(*faults, rollouts=()):
    """Job 8812 has four hosts under two leaves, and job 8813 the four under the other two."""
    jobs = Job("8812", range(4), end=900), Job("8813", range(4, 8), end=900)
    fabric = Fabric(hosts=8, gpus_per_host=2, rails=False, hosts_per_leaf=2)
    simulator = Simulator(Scenario(fabric, jobs, faults, rollouts, start=T0))
    records = simulator.advance(960)
    del records["collectives"]
    return records, [simulator.culprits(fault) for fault in faults]


def reported(service, records, name="8812", without=(), **replaced):
    store_records(service, {record: rows for record, rows in (records | replaced).items() if record not in without})
    service.monitor.catch_up()
    return report_of(service, name)


def kinds(report):
    return {gap.kind for gap in report.not_seen}


def steps(job, start, end, seconds=5):
    times = range(start, end, seconds)
    return [{"time": t, "job": job, "name": "step", "duration_us": seconds * 1e6, "seq": t // seconds} for t in times]


def placed(job, hosts, start, end, **more):
    return [{"job": job, "host": host, "start": start, "end": end, **more} for host in hosts]


def by_hand(service, **records):
    store_records(service, {name: frame(name, rows) for name, rows in records.items()})
    service.monitor.catch_up()


def test_a_storm_is_the_network_and_its_neighbour_is_well(service):
    records, [culprits] = simulated(STORM, rollouts=(Rollout(100, hosts=(0, 1)),))
    report = reported(service, records)
    assert (report.state, report.network, report.gpus, report.not_seen) == ("slow", "yes", 8, [])
    assert (report.culprit.device, report.culprit.port) == tuple(culprits[0][:2])
    assert report.lost_gpu_seconds == pytest.approx(report.incidents[0].lost_gpu_seconds_by_job["8812"], abs=1)
    assert report.summary.startswith("Job 8812 was slow, and it was the network: a pause storm from")
    assert {entry.kind for entry in report.timeline} == {"job", "incident", "event", "change"}
    assert [entry.time for entry in report.timeline] == sorted(entry.time for entry in report.timeline)
    assert any(note.startswith("link_errors") for note in report.ruled_out)

    other = report_of(service, "8813")
    assert (other.state, other.network, other.lost_gpu_seconds, other.incidents) == ("healthy", "no", 0, [])
    assert "change" not in {entry.kind for entry in other.timeline}
    assert report.culprit.device not in {entry.device for entry in other.timeline}


@pytest.mark.parametrize(
    ("cause", "without", "state", "network"),
    [
        ("straggler", (), "slow", "no"),
        ("straggler", ("ports",), "slow", "unknown"),
        ("hang", (), "hung", "no"),
        ("pfc_storm", ("ports",), "slow", "unknown"),
        ("pfc_storm", ("timings",), "unknown", "unknown"),
    ],
)
def test_the_network_is_cleared_only_where_it_was_watched(service, cause, without, state, network):
    report = reported(service, simulated(Fault(cause, start=400, end=600))[0], without=without)
    assert (report.state, report.network) == (state, network)
    assert (report.lost_gpu_seconds is None) == (state == "unknown")


@pytest.mark.parametrize(
    ("record", "change", "state", "gap"),
    [
        ("ports", lambda rows: rows.clear(), "healthy", "no_ports"),
        ("links", lambda rows: rows.clear(), "healthy", "no_links"),
        ("ports", lambda rows: rows.filter(~pl.col("time").is_between(at(300), at(700))), "healthy", "missing_counter"),
        ("ports", lambda rows: rows.select("time", "device", "port", "tx_bytes"), "healthy", "missing_counter"),
        ("timings", lambda rows: rows.filter(pl.col("time") < at(500)), "unknown", "steps_missing"),
        ("timings", lambda rows: rows.filter(pl.col("time") < at(30)), "unknown", "few_steps"),
    ],
)
def test_missing_data_is_never_good_news(service, record, change, state, gap):
    records = simulated()[0]
    report = reported(service, records, **{record: change(records[record])})
    assert (report.state, report.network) == (state, "unknown")
    assert gap in kinds(report)
    assert "cannot" in report.summary.lower()


def test_a_fault_that_lasts_the_whole_job_leaves_no_baseline(service):
    records = simulated()[0]
    nic = records["ports"].filter(pl.col("device") == records["placements"].filter(job="8812")["host"][0]).row(0)[1:3]
    is_nic = (pl.col("device") == nic[0]) & (pl.col("port") == nic[1])
    errors = pl.when(is_nic).then((pl.col("time") - T0).dt.total_seconds() * 1000).otherwise("crc_errors")
    report = reported(service, records, ports=records["ports"].with_columns(crc_errors=errors))
    assert (report.state, report.network, kinds(report)) == ("unknown", "unknown", {"no_baseline"})


def test_a_job_that_is_older_than_the_telemetry_is_judged_from_where_that_begins(service):
    records = simulated()[0]
    report = reported(service, records, placements=records["placements"].with_columns(start=at(-86400)))
    assert (report.state, report.network, kinds(report)) == ("healthy", "no", {"before_data"})
    assert report.summary.startswith("Since its data begins")


def test_a_job_keeps_the_incidents_that_have_outlived_its_first_samples(service, monkeypatch):
    whole = reported(service, simulated(STORM)[0])
    monkeypatch.setattr(service.store, "extent", lambda record: Span(at(800), at(960)))
    later = report_of(service, "8812")
    assert (later.state, later.lost_gpu_seconds) == ("slow", whole.lost_gpu_seconds)


def test_requeues_reused_ids_and_array_tasks_stay_apart(service, client):
    slow = [row | {"duration_us": 10e6} for row in steps("7", 600, 900, 10)]
    by_hand(
        service,
        placements=[
            *placed("7", "ab", 0, 900, gpus=8),
            *placed("7", "ab", 930, 1800, gpus=8),
            *placed("7", "ab", 10, 1850, gpu=0),
            *placed("7", "c", 90000, None, gpus=4),
            *placed("9_1", "d", 0, 900),
            *placed("9_2", "e", 0, 900),
        ],
        timings=[*steps("7", 0, 600), *({**row, "seq": 120 + n} for n, row in enumerate(slow)), *steps("7", 940, 1800)],
    )
    first, second, third = (client.get("/api/v1/jobs/7", params={"attempt": n}).json() for n in (1, 2, 3))
    assert (first["state"], first["gpus"]) == ("slow", 16)
    assert first["lost_gpu_seconds"] == pytest.approx(150 * 16, rel=0.05)
    assert (second["state"], second["incidents"]) == ("healthy", [])
    assert (third["state"], third["network"], third["hosts"], third["end"]) == ("unknown", "no", ["c"], None)
    assert client.get("/api/v1/jobs/7").json() == second
    assert client.get("/api/v1/jobs/7?attempt=4").status_code == 404
    assert client.get("/api/v1/jobs/9_2").json()["hosts"] == ["e"]
    assert "9_1 and 9_2" in client.get("/api/v1/jobs/9").json()["detail"]

    listed, cursor = [], {}
    while cursor.get("cursor", "") is not None:
        page = client.get("/api/v1/jobs", params={"limit": 2, **cursor}).json()
        listed, cursor = listed + [(one["job"], one["attempt"]) for one in page["items"]], {"cursor": page["next"]}
    assert listed == [("7", 3), ("7", 2), ("9_2", 1), ("9_1", 1), ("7", 1)]
    assert len(client.get("/api/v1/jobs", params={"from": at(1000).isoformat()}).json()["items"]) == 2


def test_holes_in_labels_and_sparse_logs_make_no_attempts(service, client):
    assert client.get("/api/v1/jobs").json() == {"items": [], "next": None}
    by_hand(
        service,
        placements=[
            *(row for span in ((0, 300), (360, 600)) for row in placed("missed scrape", "a", *span, gpu=0)),
            *(row for span in ((0, 300), (900, 1200)) for row in placed("ns/outage", "b", *span, gpu=0)),
        ],
        timings=[
            *steps("ns/outage", 0, 1200),
            *steps("sparse", 0, 36000, 1800),
            *steps("twice", 0, 600),
            *steps("twice", 7200, 7800),
        ],
    )
    assert sorted(one.job for one in attempts(service)) == ["missed scrape", "ns/outage", "sparse", "twice", "twice"]
    assert client.get("/api/v1/jobs/ns%2Foutage").json()["state"] == "healthy"


def test_a_log_in_another_time_zone_is_pointed_out(service):
    by_hand(service, placements=placed("7", "ab", 0, 900), timings=steps("7", 7200, 8100))
    report = report_of(service, "7")
    assert (report.network, report.hosts, report.not_seen[0].kind) == ("unknown", [], "no_overlap")
    assert "2 h" in report.not_seen[0].message and not report.restarts


def test_a_cause_that_comes_back_is_named_once(service):
    lengths = ([5] * 200 + [10] * 20) * 2 + [5] * 100
    starts = accumulate(lengths, initial=0)
    rows = [
        row | {"duration_us": n * 1e6} for t, n in zip(starts, lengths, strict=False) for row in steps("7", t, t + 1)
    ]
    by_hand(service, timings=[row | {"seq": seq} for seq, row in enumerate(rows)])
    report = report_of(service, "7")
    assert (len(report.incidents), report.gpus, report.network) == (2, None, "unknown")
    assert report.summary.endswith(": an unexplained slowdown cost 3.33 min, 6.9% of its time.")


def site_files(folder, records, log="slurm-8812.out", job="8812", span=SIMULATED, gpus=8):
    """A Megatron log, sacct's output and the cabling."""
    own = records["timings"].filter(job=job, name="step").unique("seq", keep="first").sort("seq")
    lines = [
        f" [{time + timedelta(microseconds=us):%Y-%m-%d %H:%M:%S.%f}] iteration {seq + 1:8}/  100000 | "
        f"elapsed time per iteration (ms): {us / 1000:.1f} | global batch size:   512 |"
        for time, seq, us in own.select("time", "seq", "duration_us").iter_rows()
    ]
    hosts = ",".join(records["placements"].filter(job=job)["host"].unique().sort())
    (folder / log).write_text("\n".join(lines))
    (folder / "sacct.txt").write_text(
        f"JobID|Start|End|NodeList|AllocTRES\n8812|{span.start:%FT%T}|{span.end:%FT%T}|{hosts}|cpu=8,gres/gpu={gpus}\n"
    )
    records["links"].write_parquet(folder / "links.parquet")
    return folder / log, folder / "sacct.txt", folder / "links.parquet"


def test_the_command_reads_files_or_asks_a_service(tmp_path):
    records, [culprits] = simulated(STORM)
    records["ports"].write_parquet(tmp_path / "ports.parquet")
    log, *others = [*site_files(tmp_path, records, "train.log"), tmp_path / "ports.parquet"]
    text = tailwatch("job", 8812, log, *others, "--html", tmp_path / "job.html").stdout
    assert text.startswith(f"Job 8812 was slow, and it was the network: a pause storm from {culprits[0][0]}")
    assert text.index("Timeline") < text.index("Ruled out") < text.index("Could not be seen") < text.index("dcgm")
    assert text.splitlines()[0] in (tmp_path / "job.html").read_text()

    missing = tailwatch("job", 8821, tmp_path / "sacct.txt", status=2).stderr
    assert all(part in missing for part in ("8821 was not found", "sacct.txt", "did you mean 8812?"))

    with serving(tmp_path / "service") as client:
        tailwatch("ingest", log, *others, "--job", 8812, "--url", client.base_url)
        wait_until_analysed(client)
        assert tailwatch("job", 8812, "--url", client.base_url).stdout == text


def test_local_times_are_read_in_the_zone_given_and_a_machine_elsewhere_asks_for_it(tmp_path):
    files = site_files(tmp_path, simulated(STORM)[0])
    asked = tailwatch("job", 8812, *files, env={"TZ": "Europe/Berlin"})
    assert "this machine keeps CE" in asked.stderr and "--timezone" in asked.stderr
    told = tailwatch("job", 8812, *files, "--timezone", "Europe/Berlin", "--json", env={"TZ": "Europe/Berlin"})
    assert (json.loads(told.stdout)["start"], told.stderr) == ("2026-02-28T23:00:00Z", "")


def test_from_the_real_prometheus_only_what_concerns_the_job_is_read(tmp_path):
    records, [culprits] = simulated(STORM)
    log, sacct, links = site_files(tmp_path, records)
    own = set(records["placements"].filter(job="8812")["host"])
    lines = [
        line.replace('job="dcgm"', 'hpc_job="8812",job="dcgm"') if any(f'"{host}"' in line for host in own) else line
        for line in exported(records["ports"], records["gpus"].filter(pl.col("time") < at(900)))
    ]
    folder, queries = load(tmp_path / "prometheus", lines), tmp_path / "queries.log"
    (folder / "prometheus.yml").write_text(f"global: {{query_log_file: {queries}}}\n")

    with prometheus(folder) as url:

        def asked(*arguments):
            return json.loads(tailwatch("job", 8812, *arguments, "--prometheus", url, "--json").stdout)

        by_sacct = asked(log, sacct, links)
        seen = queries.read_text()
        by_labels = asked(log, links)
        missing = tailwatch("job", 9999, "--prometheus", url, "--to", at(3600).isoformat(), status=2).stderr

    for report in (by_sacct, by_labels):
        assert (report["state"], report["network"], set(report["hosts"]), report["gpus"]) == ("slow", "yes", own, 8)
        first = report["incidents"][0]["culprits"][0]
        assert (first["device"], first["port"]) == tuple(culprits[0][:2])
    assert all(host in seen for host in own)
    assert not any(host in seen for host in records["placements"].filter(job="8813")["host"])
    assert "Prometheus from 2026-02-14 01:00:00 to 2026-03-01 01:00:00 UTC" in missing


def test_what_a_source_failed_to_give_keeps_the_network_in_doubt(service):
    assert reported(service, simulated()[0]).network == "no"
    report = report_of(service, "8812", unread=[Gap(kind="not_read", message="it went away", fix="")])
    assert (report.network, kinds(report)) == ("unknown", {"not_read"})


def test_good_news_says_what_was_not_seen(service):
    records = simulated()[0]
    mute = records["placements"].filter(job="8812")["host"][0]
    timings = records["timings"].filter(pl.col("time") < at(760))
    report = reported(service, records, timings=timings, gpus=records["gpus"].remove(host=mute))
    seen = {one.what: (one.seen, one.expected, one.missing) for one in report.seen}
    assert (seen["minutes of its steps"], seen["GPUs"]) == ((13, 15, []), (6, 8, []))
    assert seen["hosts with GPU data"] == (3, 4, [mute])
    assert seen["hosts in the cabling"] == (4, 4, [])
    assert (report.state, kinds(report)) == ("healthy", {"silent_gpus"})
    assert report.summary.endswith("lost no time to the network. But it saw only 13 of 15 minutes of its steps.")


def paced(*parts):
    """Each part is a number of steps, and their seconds."""
    lengths = [seconds for count, seconds in parts for _ in range(count)]
    starts = accumulate(lengths, initial=0)
    return [
        {"time": start, "job": "7", "name": "step", "duration_us": seconds * 1e6, "seq": seq}
        for seq, (start, seconds) in enumerate(zip(starts, lengths, strict=False))
    ]


def test_what_still_slows_a_job_comes_before_a_costlier_fault_that_is_over(service):
    records, _ = simulated(Fault("pfc_storm", 150, 400, host=0), Fault("straggler", 780, host=2, severity=0.5))
    so_far = {
        name: rows.filter(pl.col("time") < at(880))
        for name, rows in records.items()
        if "time" in rows and name != "links"
    }
    running = records["placements"].with_columns(end=pl.lit(None, records["placements"]["end"].dtype))
    report = reported(service, records | so_far, placements=running)
    assert [one.cause for one in report.incidents] == ["straggler", "pfc_storm"]
    assert (report.network, report.culprit.device) == ("yes", "node02")
    first, _, rest = report.summary.partition(" Before that, ")
    assert first.startswith("Job 8812 was still slow at 00:14:") and "it was not the network: a straggler" in first
    assert rest.startswith("a pause storm from node00")


def test_a_port_that_may_be_off_its_path_is_not_accused_as_fact(service):
    records, _ = simulated(Fault("link_errors", 400, 600, host=1, gpu=0, severity=0.9))
    switches = records["ports"].filter(~pl.col("device").str.starts_with("node"))
    report = reported(service, records, ports=switches, links=records["links"].clear())
    assert report.summary.startswith("Job 8812 was slow, and it was probably the network: errors on leaf")
    assert "(only a suspect)" in report.summary and report.culprit is None


def test_a_fault_that_was_over_is_not_why_a_job_failed(service):
    records, _ = simulated(STORM)
    report = reported(service, records, placements=records["placements"].with_columns(state=pl.lit("OUT_OF_MEMORY")))
    assert report.summary.startswith("Job 8812 failed, and it was not the network: it ran out of memory")
    assert "Before that, a pause storm" in report.summary
    assert (report.network, report.culprit) == ("yes", None)


def test_a_slowdown_is_not_over_because_the_log_stops(service):
    by_hand(service, placements=placed("7", "ab", 0, 3600), timings=paced((200, 5), (40, 10)))
    service.store.append([Batch({"gpus": frame("gpus", [{"time": 3600, "host": "a", "gpu": 0, "util": 0.0}])})])
    service.monitor.catch_up()
    told = [one.summary for one in report_of(service, "7").timeline if one.kind == "incident"]
    assert "lasted as long as its steps were seen" in told[-1]


def test_a_job_with_no_end_and_old_data_may_hang(service):
    by_hand(service, placements=placed("7", "ab", 0, None), timings=steps("7", 0, 900))
    report = report_of(service, "7")
    assert report.not_seen[0].kind == "stale"
    assert "But it has not ended, and nothing is known of it for the last" in report.summary


def test_steps_that_run_on_past_the_allocation_are_pointed_out_and_priced_for_every_gpu(service):
    late = [row | {"time": row["time"] + 3600} for row in paced((300, 5), (40, 10), (320, 5))]
    by_hand(service, placements=placed("7", "ab", 0, 3550, gpus=8), timings=late)
    report = report_of(service, "7")
    assert "58.3 min of its steps lie outside its allocation" in report.summary
    assert report.lost_gpu_seconds == pytest.approx(200 * 16, rel=0.05)
    assert [one.time for one in report.timeline if one.summary == "gave up its hosts"] == [at(3550)]


def test_a_restart_says_that_the_attempt_before_it_failed(service):
    stays = placed("7", "ab", 0, 900, state="NODE_FAIL") + placed("7", "ac", 1200, 2100)
    by_hand(service, placements=stays, timings=steps("7", 0, 900) + steps("7", 1200, 2100))
    assert report_of(service, "7").summary.endswith(f"The attempt before it failed at {at(900):%F %H:%M} UTC.")


@pytest.mark.parametrize(("without", "ending"), [((), "checkpoint without node00."), (("gpus",), "checkpoint.")])
def test_the_advice_for_a_hang_saves_the_evidence_and_names_only_a_known_culprit(service, without, ending):
    report = reported(service, simulated(Fault("hang", 400, 700, host=0))[0], without=without)
    assert report.next_step.startswith("Before anything is killed") and report.next_step.endswith(ending)


def test_a_hang_belongs_to_a_job_that_nothing_places(service):
    jobs = (Job("8812", range(4)),)
    scenario = Scenario(Fabric(hosts=4, gpus_per_host=2), jobs, [Fault("hang", 300, host=0)], start=T0)
    records = Simulator(scenario).advance(600)
    records["gpus"] = records["gpus"].with_columns(job=pl.lit(None, pl.String))
    report = reported(service, records, without=("placements",))
    assert (report.state, report.lost_gpu_seconds) == ("hung", pytest.approx(300 * 8, rel=0.1))


def test_counters_of_other_hours_ask_for_the_time_zone(service):
    records, _ = simulated(STORM)
    report = reported(service, records, without=("links",), ports=records["ports"].filter(pl.col("time") < at(300)))
    assert any(gap.kind == "short_counters" and "--timezone" in gap.fix for gap in report.not_seen)


@pytest.mark.parametrize(("errors", "state"), [(0, "healthy"), (500, "unknown")])
def test_a_few_slower_steps_are_told_and_beside_an_event_are_no_all_clear(service, errors, state):
    # The errors begin too early to be accused.
    counts = [(time, errors * min(max(time - 1800, 0), 600)) for time in range(0, 3700, 30)]
    ports = [{"time": time, "device": "a", "port": "mlx5_0", "crc_errors": count} for time, count in counts]
    timings = paced((420, 5), (13, 5.4), (280, 5))
    by_hand(service, placements=placed("7", "ab", 0, 3570), timings=timings, ports=ports)
    report = report_of(service, "7")
    assert (report.state, "ran 8% slower for 70.2 s" in report.summary) == (state, True)
    assert "ran 8% slower for 70.2 s, with no cause found" in analysis_of(service).seen[0].missing[0]
