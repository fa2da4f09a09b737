"""Faults of every shape in time, seen through a step log, counters and DCGM alone."""

import numpy as np
import polars as pl
import pytest

from tailwatch_pipelines.formats import registry
from tailwatch_pipelines.formats.base import Context
from tests.incidents.clusters import at, during, gpu, incidents_of, links, origin, port, seconds_of, stack

HOSTS = ["a", "b", "c", "d"]
STAR = links(*((host, "mlx5_0", "leaf", f"to-{host}") for host in HOSTS))
PLACED = pl.DataFrame({"job": "train", "host": HOSTS, "start": at(0), "gpus": 8})


def log(seconds, step, *, start=0, every=1, work=lambda _: None):
    """A row for each `every` steps, with their mean. `step` gives a step's length from its time."""
    random, time, rows = np.random.default_rng(0), start, []
    while time < seconds:
        began = time
        for _ in range(every):
            time += step(time) * random.lognormal(0, 0.01)
        mean = (time - began) / every
        rows.append((at(time - mean), every * (len(rows) + 1), mean * 1e6, work(began)))
    schema = {"time": None, "seq": None, "duration_us": None, "work": pl.Float64}
    return pl.DataFrame(rows, schema, orient="row").with_columns(job=pl.lit("train"), name=pl.lit("step"))


def counters(seconds, every=30, **of_c):
    return stack(
        *(port(host, "mlx5_0", seconds, every=every, tx_bytes=5e9, **of_c if host == "c" else {}) for host in HOSTS)
    )


def cluster(timings, **others):
    return incidents_of({"timings": timings, "placements": PLACED, "links": STAR, **others})


def dcgm(seconds, **metrics):
    """Each metric is a function of the host and the time."""
    return stack(
        *(
            gpu(host, 0, seconds, every=30, **{name: lambda t, h=host, f=of: f(h, t) for name, of in metrics.items()})
            for host in HOSTS
        )
    )


def test_a_fault_that_comes_and_goes_is_one_incident_with_an_interval_for_each_turn():
    def on(time):
        return 600 <= time < 1800 and time % 300 < 120

    ports = counters(2400, pause_tx_us=lambda time: 4e5 * on(time))
    (incident,) = cluster(log(2400, lambda time: 3 if on(time) else 2), ports=ports)
    assert (incident.cause, origin(incident)) == ("pfc_storm", ("c", "mlx5_0"))
    assert [seconds_of(one.start) for one in incident.intervals] == pytest.approx([600, 900, 1200, 1500], abs=10)
    assert incident.lost_gpu_seconds == pytest.approx(4 * 40 * 32, rel=0.05)


@pytest.mark.parametrize(
    ("start", "end"), [(900, 1100), (300, 1000), (600, 900)], ids=["inside", "earlier", "ends early"]
)
def test_a_coincidence_is_unexplained(start, end):
    ports = counters(2400, crc_errors=during(start, end, 500))
    (incident,) = cluster(log(2400, during(600, 1500, 3, 2)), ports=ports)
    assert (incident.cause, incident.culprits) == ("unexplained", [])


def test_the_same_errors_are_the_cause_when_they_agree_in_time():
    (incident,) = cluster(log(2400, during(600, 1500, 3, 2)), ports=counters(2400, crc_errors=during(600, 1500, 500)))
    assert (incident.cause, origin(incident)) == ("link_errors", ("c", "mlx5_0"))
    assert incident.confidence > 0.85
    assert float(incident.evidence[0].summary.split("counted ")[1].split()[0]) == pytest.approx(500, rel=0.01)


@pytest.mark.parametrize(
    ("own", "blamed", "is_considered"),
    [
        ({}, [], False),
        ({"crc_errors": during(600, 1500, 500)}, ["c"], False),
        ({"pause_rx_us": during(600, 1500, 2e5)}, ["other"], True),
    ],
    ids=["alone", "beside its own fault", "holding it back"],
)
def test_without_cabling_another_hosts_link_counts_only_if_it_holds_the_job_back(own, blamed, is_considered):
    other = port("other", "mlx5_0", 2400, every=30, tx_bytes=5e9, gauges={"speed_gbps": during(600, 1500, 100, 400)})
    records = {
        "timings": log(2400, during(600, 1500, 3, 2)),
        "placements": stack(PLACED, PLACED.head(1).with_columns(job=pl.lit("next"), host=pl.lit("other"))),
        "ports": stack(counters(2400, **own), other),
    }
    (incident,) = incidents_of(records)
    assert [one.device for one in incident.culprits] == blamed
    assert any("other mlx5_0 dropped" in one.summary for one in incident.evidence) == is_considered
    # No switch reports, and the other host's port clears nothing.
    assert any(note.startswith("ecmp_imbalance: no switches'") for note in incident.not_checked)
    assert "congestion: no port took on new traffic in step with the loss (checked on 4 ports)" in incident.ruled_out


@pytest.mark.parametrize(("paused", "blamed"), [(0, []), (during(600, 1500, 2e5), ["other"]), (None, ["other"])])
def test_without_cabling_another_hosts_storm_is_a_suspect_unless_the_jobs_nics_were_not_paused(paused, blamed):
    counted = {} if paused is None else {"pause_rx_us": paused}
    own = [port(host, "mlx5_0", 2400, every=30, tx_bytes=5e9, **counted) for host in HOSTS]
    records = {
        "timings": log(2400, during(600, 1500, 3, 2)),
        "placements": stack(PLACED, PLACED.head(1).with_columns(job=pl.lit("next"), host=pl.lit("other"))),
        "ports": stack(*own, port("other", "mlx5_0", 2400, every=30, pause_tx_us=during(600, 1500, 4e5))),
    }
    assert [one.device for one in incidents_of(records)[0].culprits] == blamed


@pytest.mark.parametrize(("control", "causes"), [(2, ["change"]), (2.9, ["unexplained"])])
def test_a_change_is_not_accused_where_an_untouched_job_slowed_alike(control, causes):
    untouched = log(1800, during(600, 1900, control, 2)).with_columns(job=pl.lit("control"))
    records = {
        "timings": stack(log(1800, during(600, 1900, 3, 2)), untouched),
        "placements": stack(PLACED, PLACED.head(1).with_columns(job=pl.lit("control"), host=pl.lit("other"))),
        "changes": pl.DataFrame({"time": [at(600)], "kind": "nccl", "scope": "a b", "to": "2.26"}),
    }
    found = incidents_of(records)
    assert [one.cause for one in found] == causes
    assert found[0].evidence[0].summary.startswith("Not accused: nccl changed") == (causes == ["unexplained"])


@pytest.mark.parametrize(
    ("own", "headline"),
    [({"pause_rx_us": during(0, 0, 0)}, None), ({"pause_rx_us": during(600, 1500, 2e5)}, "(only a suspect)")],
    ids=["never paused", "paused"],
)
def test_a_nic_that_reports_under_two_names_tells_whether_another_hosts_storm_reached_it(own, headline):
    netdevs = [port(host, "eth2", 2400, every=30, **own) for host in PLACED["host"]]
    devices = [port(host, "mlx5_0", 2400, every=30, tx_bytes=5e9) for host in PLACED["host"]]
    storm = port("other", "eth2", 2400, every=30, pause_tx_us=during(600, 1500, 7e5), pause_rx_us=during(0, 0, 0))
    records = {
        "timings": log(2400, during(600, 1500, 3, 2)),
        "placements": stack(PLACED, PLACED.head(1).with_columns(job=pl.lit("next"), host=pl.lit("other"))),
        "ports": stack(*netdevs, *devices, storm),
    }
    (incident,) = incidents_of(records)
    assert incident.summary.endswith(headline or "for no reason that the data shows")


def test_a_job_born_in_a_storm_shows_it_by_speeding_up():
    ports = counters(1800, pause_tx_us=during(100, 900, 4e5))
    (incident,) = cluster(log(1800, during(0, 900, 3, 2), start=300), ports=ports)
    assert (incident.cause, seconds_of(incident.start)) == ("pfc_storm", pytest.approx(300, abs=5))
    assert incident.lost_gpu_seconds == pytest.approx(200 * 32, rel=0.05)


def test_a_sparse_log_is_priced_over_every_step_and_an_unknown_gpu_count_is_said():
    timings = log(20_000, during(10_000, 13_000, 3, 2), every=100)
    (known,), (unknown,) = cluster(timings), incidents_of({"timings": timings})
    assert (known.lost_gpu_seconds, known.gpus_unknown) == (pytest.approx(1000 * 32, rel=0.05), [])
    assert (unknown.lost_gpu_seconds, unknown.gpus_unknown) == (pytest.approx(1000, rel=0.05), ["train"])
    assert any("GPU count" in note for note in unknown.not_checked)


def test_drift_lone_spikes_and_a_larger_batch_are_no_incident():
    assert cluster(log(10_800, lambda time: 2 + 0.06 * np.sin(time / 860) + 40 * (time % 1500 < 2))) == []
    assert cluster(log(1200, during(600, 1300, 3, 2), work=during(600, 1300, 768, 512))) == []


@pytest.mark.parametrize(("activity", "incidents"), [(0.8, 0), (0.55, 1)])
def test_gpu_activity_that_holds_while_steps_lengthen_is_more_work(activity, incidents):
    gpus = dcgm(1800, util=lambda *_: 1.0, sm_active=lambda _, time: activity if 600 < time <= 1200 else 0.8)
    assert len(cluster(log(1800, during(600, 1200, 3, 2)), gpus=gpus)) == incidents


@pytest.mark.parametrize(
    ("metric", "usual", "own", "peers"),
    [("sm_active", 0.8, 0.85, 0.53), ("util", 1.0, 0.65, 1.0), ("sm_clock_mhz", 1980.0, 1200.0, 1980.0)],
)
def test_dcgm_alone_names_the_host_that_computes_idles_or_throttles(metric, usual, own, peers):
    gpus = dcgm(1800, **{metric: lambda host, time: (own if host == "b" else peers) if 600 < time <= 1200 else usual})
    (incident,) = cluster(log(1800, during(600, 1200, 3, 2)), gpus=gpus)
    assert (incident.cause, origin(incident)) == ("straggler", ("b", None))
    assert any("no SM or tensor activity" in note for note in incident.not_checked) == (metric != "sm_active")


@pytest.mark.parametrize(("since", "culprits"), [(600, ["d"]), (-1, [])], ids=["new", "old"])
def test_in_a_hang_only_a_new_xid_names_a_gpu(since, culprits):
    gpus = dcgm(
        900,
        util=lambda *_: 1.0,
        sm_active=lambda _, time: 0.8 if time <= 600 else 0.1,
        xid=lambda host, time: 109 * (host == "d" and time > since),
    )
    (incident,) = cluster(log(600, lambda _: 2), gpus=gpus)
    assert (incident.cause, [one.device for one in incident.culprits]) == ("hang", culprits)


@pytest.mark.parametrize(("changed", "cause"), [(600, "change"), (1000, "unexplained")])
def test_a_setting_is_the_cause_only_if_the_loss_steps_up_with_it(changed, cause):
    settings = pl.DataFrame({"time": [at(0), at(changed)], "device": "a", "key": "driver", "value": ["550", "560"]})
    (incident,) = cluster(log(1500, during(600, 9999, 3, 2)), settings=settings)
    assert incident.cause == cause


def test_the_links_of_a_dead_spine_are_one_fault():
    uplinks = [(f"leaf-{host}", f"up{n}", f"spine{n}", host) for host in HOSTS for n in (0, 1)]
    cabling = links(*uplinks, *((host, "mlx5_0", f"leaf-{host}", "down") for host in HOSTS))
    up = {"up0": during(600, 1200, 0, 1), "up1": lambda _: 1}
    ports = stack(*(port(leaf, name, 1800, gauges={"link_up": up[name]}) for leaf, name, _, _ in uplinks))
    (incident,) = cluster(log(1800, during(600, 1200, 3, 2)), ports=ports, links=cabling)
    assert (incident.cause, {one.device for one in incident.culprits}) == ("link_down", {"spine0"})


@pytest.mark.parametrize("last_seconds", [180, 4000])
def test_a_log_that_ends_on_one_very_long_step_is_no_incident(last_seconds):
    assert cluster(log(601, during(598, 9999, last_seconds, 2))) == []


def test_a_slowdown_ends_with_its_placement_though_no_sample_follows():
    timings = log(900, during(600, 9999, 3, 2))
    (running,), (ended,) = cluster(timings), cluster(timings, placements=PLACED.with_columns(end=at(905)))
    assert (running.end, seconds_of(ended.end)) == (None, pytest.approx(900, abs=4))


def exported(until, labelled_until, util=lambda _: 100):
    """What dcgm-exporter gives for the job's hosts."""
    lines = [
        f'DCGM_FI_DEV_GPU_UTIL{{gpu="0",Hostname="{host}"{label}}} {util(time)} {at(time).timestamp() * 1000:.0f}\n'
        for time in range(0, until + 1, 30)
        for host in HOSTS
        for label in [',hpc_job="train"' * (time <= labelled_until)]
    ]
    return registry.decode("".join(lines).encode(), Context(at(until))).records


@pytest.mark.parametrize(
    ("steps_until", "exported_until", "labelled_until", "has_ended"),
    [(900, 900, 900, False), (1300, 750, 750, False), (900, 1300, 900, True)],
    ids=["all data stops", "the exporter stops", "the label goes"],
)
def test_a_label_that_stops_with_its_exporter_ends_no_slowdown(steps_until, exported_until, labelled_until, has_ended):
    records = {"timings": log(steps_until, during(600, 9999, 3, 2)), "ports": port("far", "1", 1300, tx_bytes=1)}
    (incident,) = incidents_of(records | exported(exported_until, labelled_until))
    assert (incident.end is not None) == has_ended


@pytest.mark.parametrize(("others_until", "has_ended"), [(960, False), (1300, True)])
def test_pods_have_ended_only_if_others_are_still_listed(others_until, has_ended):
    others = PLACED.head(1).with_columns(job=pl.lit("next"), host=pl.lit("far"), end=at(others_until))
    pods = stack(PLACED.with_columns(end=at(960)), others).with_columns(sampled=True)
    gpus = dcgm(1300, util=lambda *_: 1.0)
    (incident,) = cluster(log(900, during(600, 9999, 3, 2)), placements=pods, gpus=gpus)
    assert (incident.end is not None) == has_ended


@pytest.mark.parametrize("cabling", [{}, {"links": STAR}], ids=["uncabled", "cabled"])
@pytest.mark.parametrize("lacking", ["everything", "the pauses", "sent pauses", "the slowdown"])
def test_a_cause_is_not_ruled_out_while_one_host_lacks_its_counters(cabling, lacking):
    ports = stack(*(port(host, "mlx5_0", 2400, every=30, tx_bytes=5e9, pause_tx_us=0) for host in HOSTS))
    is_c = pl.col("device") == "c"
    ports = {
        "everything": ports.remove(is_c),
        "the pauses": ports.with_columns(pl.when(~is_c).then("pause_tx_us")),
        "sent pauses": ports.with_columns(pl.when(~is_c).then("pause_tx_us"), pause_rx_us=0),
        "the slowdown": ports.remove(is_c, pl.col("time").is_between(at(600), at(1500))),
    }[lacking]
    records = {"timings": log(2400, during(600, 1500, 3, 2)), "placements": PLACED, "ports": ports}
    (incident,) = incidents_of(records | cabling)
    (note,) = [note for note in incident.not_checked if note.startswith("pfc_storm")]
    assert note.endswith(("would have shown it at c", "would have shown it at c mlx5_0"))
    assert [note.partition(":")[0] for note in incident.ruled_out] == ["congestion"] * ("pauses" in lacking)


def test_a_job_that_is_fastest_in_its_first_steps_is_not_read_backwards():
    steps = pl.DataFrame({"duration_us": [1e7] * 7 + [1e8] * 13}).with_row_index("seq")
    ends = pl.col("duration_us").cum_sum() - pl.col("duration_us")
    timings = steps.with_columns(time=at(0) + ends.cast(pl.Duration("us")), job=pl.lit("train"), name=pl.lit("step"))
    assert [one.slowdown for one in cluster(timings)] == [pytest.approx(10, rel=0.01)]


def test_an_earlier_incident_is_not_taken_for_the_jobs_usual_unsteadiness():
    def step(time):
        return 4 if 700 <= time < 850 else 2.4 if 1200 <= time < 1320 else 2

    gpus = dcgm(1500, sm_clock_mhz=lambda host, time: 1500.0 if host == "b" and 1200 < time <= 1320 else 1980.0)
    ports = counters(1500, pause_tx_us=during(700, 850, 4e5))
    assert [one.cause for one in cluster(log(1500, step), gpus=gpus, ports=ports)] == ["pfc_storm", "straggler"]
