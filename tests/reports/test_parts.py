"""Each kind of part, with a planted fault and a harmless look-alike, through the store and its summaries."""

import csv
import io
import json
import shlex
from datetime import timedelta

import numpy as np
import polars as pl
import pytest

from tailwatch.monitor.incidents import INCIDENTS
from tailwatch.parts import parts_of
from tailwatch.store.batch import Batch
from tailwatch_pipelines.incidents.results import Culprit, Death, Incident, Interval
from tests.support.counters import read
from tests.support.rows import START, at, frame
from tests.support.service import SetClock, client_of, open_service, store_records

HOUR, DAY = 3600, 86400
DAYS = np.arange(0, 10 * DAY, 600) / DAY


def times(days):
    return pl.Series(np.round(days * DAY).astype(np.int64) * 10**6 + int(START.timestamp()) * 10**6)


def port(device, name, days=DAYS, light=-2.0, corrections=100.0, flaps=(), errors=0.0, **gauges):
    """Rates are a second. Light and corrections follow the temperature of the day."""
    warmth, seconds = np.sin(2 * np.pi * days), np.diff(days, prepend=days[0]) * DAY
    columns = {
        "rx_power_dbm": light - 0.3 * warmth,
        "fec_corrected": np.cumsum(corrections * 1.5**warmth * seconds).astype(np.int64),
        "crc_errors": np.cumsum(errors * seconds).astype(np.int64),
        "link_flaps": np.searchsorted(flaps, days),
    }
    return pl.DataFrame({"time": times(days), "device": device, "port": name, **columns, **gauges})


def gpu(host, number, **gauges):
    sound = dict.fromkeys(("xid", "ecc_uncorrected", "remapped_rows", "remap_failed", "remap_pending"), 0)
    gauges = {"uuid": f"GPU-{host}-{number}", "throttle_reasons": 4, **sound, **gauges}
    return pl.DataFrame({"time": times(DAYS), "host": host, "gpu": number, **gauges})


def during(*spans, value=1):
    return sum((start <= DAYS) & (end > DAYS) for start, end in spans) * value


def ramp(start, end=10, days=DAYS):
    return np.clip((days - start) / (end - start), 0, 1)


def failing(start=4, end=10, days=DAYS, until=99):
    worn = ramp(start, end, days) * (days < until)
    return {"light": -2 - 3 * worn, "corrections": 100 * 10 ** (3 * worn)}


def incident(number, day, cause, jobs, lost=3600.0, **culprit):
    start, end = at(day * DAY), at(day * DAY + HOUR)
    return Incident(
        id=f"inc-{number}", start=start, end=end, jobs=jobs, slowdown=1.3, lost_gpu_seconds=lost, cause=cause,
        confidence=0.9, culprits=[Culprit(**culprit)],
        intervals=[Interval(job=jobs[0], start=start, end=end, lost_gpu_seconds=lost)],
    )  # fmt: skip


def analysed(service, incidents=(), **records):
    store_records(service, {name: pl.concat(rows, how="diagonal_relaxed") for name, rows in records.items()})
    service.monitor.catch_up(only=("derive",))
    service.store.results.put(INCIDENTS, incidents)
    return parts_of(service)


def advised(found):
    return {item.name: (item.action, *item.signals) for item in found.items}


@pytest.fixture
def service(tmp_path):
    with open_service(tmp_path, SetClock()) as opened:
        yield opened


def link(a, b, **more):
    return dict(zip(("a_device", "a_port", "b_device", "b_port"), f"{a} {b}".split(), strict=True)) | more


def test_links_that_wear_are_told_from_those_that_are_merely_noisy(service):
    bins = np.cumsum(during((7, 7.1), (8, 8.1), (9, 9.1)))
    cases = {
        "fading": failing(),
        "repatched": {"light": -2 - 3.5 * (DAYS > 5)},
        "noisy": {"corrections": 2e6},
        "a-burst": {"corrections": 100 + during((5, 5.05), value=1e7), "errors": during((5, 5.05), value=50)},
        "copper": {"corrections": failing()["corrections"]},
        "flapping": {"flaps": [6, 7.5, 9]},
        "reseated": {"flaps": [6, 6.01]},
        "settled": {"flaps": [0.5, 1, 1.5]},
        "corrupting": {"errors": during((7, 7.1), (8, 8.1), (9, 9.1), value=50)},
        "slow": {"speed_gbps": 400 - during((8, 99), value=200)},
        "retrained": {"speed_gbps": 400 - during((5, 5.1), value=200)},
        "unsteady": {"speed_gbps": 400 - during((3.5, 3.6), (4.5, 4.6), (5.5, 5.6), value=200)},
        "laser": {"tx_power_dbm": 1 - 4 * ramp(4)},
        "high-ber": {"raw_ber": 5e-4},
        "usual-ber": {"raw_ber": 1e-6, "effective_ber": 1e-15},
        **{f"sound{n}": {"speed_gbps": 400, "tx_power_dbm": 1.0} for n in range(6)},
    }
    histograms = [
        pl.DataFrame({"time": times(DAYS), "device": "leaf1", "port": name, "queue": queue, "fec_codewords": counts})
        for name, queue, counts in (("marginal", "bin13", bins), ("sound0", "bin3", bins), ("sound1", "bin13", 5))
    ]
    # A whole switch that warms up, and one that restarts every few days.
    warm = [port("leaf2", f"p{n}", light=-2 - 2 * ramp(4), corrections=100 + 2000 * ramp(4)) for n in range(4)]
    restarted = [port("leaf3", f"p{n}", flaps=[3, 6, 9]) for n in range(4)]
    rows = [*(port("leaf1", name, **case) for name, case in cases.items()), *histograms, *warm, *restarted]
    found = analysed(service, ports=rows)
    assert advised(found) == {
        "leaf1 fading": ("replace", "rx_light", "corrections"),
        "leaf1 copper": ("replace", "corrections"),
        "leaf1 flapping": ("replace", "flaps"),
        "leaf1 corrupting": ("replace", "errors"),
        "leaf1 unsteady": ("replace", "speed"),
        "leaf1 laser": ("replace", "tx_light"),
        "leaf1 high-ber": ("replace", "raw_ber"),
        "leaf1 marginal": ("replace", "fec_bin"),
        "leaf1 slow": ("reset", "speed"),
        "leaf1 repatched": ("watch", "rx_light"),
        "leaf1 settled": ("watch", "flaps"),
    }
    fading = found.items[0]
    assert fading.reason.startswith("received light fell from -2.0 to -5.0 dBm; FEC corrections grew from 104 to ")
    assert at(4 * DAY) <= fading.since <= at(5 * DAY)
    assert [item.port for item in found.items if item.kind == "optic"] == ["laser"]


def test_what_bad_luck_does_to_one_of_many_links_is_only_watched(service):
    days, knocks = DAYS[::72], np.random.default_rng(1).poisson(0.3, 300).clip(0, 2)
    flaps = {f"p{n}": [3, 6][:count] for n, count in enumerate(knocks)} | {"unlucky": [3, 6, 9], "bad": range(1, 10)}
    rows = [port("leaf1", name, days, flaps=own) for name, own in flaps.items()]
    found = analysed(service, ports=rows)
    assert advised(found) == {"leaf1 bad": ("replace", "flaps"), "leaf1 unlucky": ("watch", "flaps")}
    assert found.items[1].reason.endswith("; among 302 links, chance explains 4 times")


def test_ports_that_are_polled_every_few_hours_are_judged_too(service):
    days = DAYS[::18]
    cases = {"fading": failing(days=days), "flapping": {"flaps": [6, 7.5, 9]}, "noisy": {"corrections": 2e6}, "ok": {}}
    assert advised(analysed(service, ports=[port("leaf1", name, days, **case) for name, case in cases.items()])) == {
        "leaf1 fading": ("replace", "rx_light", "corrections"),
        "leaf1 flapping": ("replace", "flaps"),
    }


def test_a_cable_is_one_part_and_says_what_pulling_it_touches(service):
    cables = [
        *(link(f"node{h} mlx5_{g}", f"leaf{h} p{g}", gpu=g) for h in (1, 2) for g in range(4)),
        *(link(f"leaf{h} up{s}", f"spine{s} p{h}") for h in (1, 2) for s in range(4)),
    ]
    flaps = {"node1 mlx5_0": [6, 7, 9], "leaf1 p0": [6, 7, 9], "leaf1 up0": [6, 7, 9], "spine1 p1": [5, 6.5, 8]}
    # Only the switch counts this host's restarts.
    flaps |= {f"leaf2 p{g}": [2, 4, 8] for g in range(4)}
    ends = [f"{one[f'{end}_device']} {one[f'{end}_port']}" for one in cables for end in "ab"]
    jobs = [{"job": job, "host": host, "start": START} for job, host in (("a", "node1"), ("a", "node2"))]
    incidents = [
        incident(1, 7, "link_down", ["a"], 100, device="spine1", port="p1"),
        incident(2, 8, "link_down", ["a"], 200, device="leaf1", port="up1"),
        incident(3, 8, "congestion", ["a"], 9000, device="leaf1", port="up2"),
        *(incident(n, n, "pfc_storm", ["a"], 10, device="node2", port="mlx5_3") for n in (4, 6, 9)),
        incident(5, 5, "pfc_storm", ["a"], 9000, device="node2", port="mlx5_2"),
    ]
    rows = [port(*end.split(), flaps=flaps.get(end, ())) for end in ends if not end.startswith("node2")]
    found = analysed(
        service, incidents, ports=rows, links=[frame("links", cables)], placements=[frame("placements", jobs)]
    )
    assert [(item.action, item.kind, item.name, item.lost_gpu_seconds) for item in found.items] == [
        ("replace", "link", "spine1 p1 <-> leaf1 up1", 300),
        ("replace", "nic", "node2 mlx5_3 <-> leaf2 p3", 30),
        ("replace", "link", "leaf1 p0 <-> node1 mlx5_0", 0),
        ("replace", "link", "leaf1 up0 <-> spine0 p1", 0),
        ("watch", "nic", "node2 mlx5_2 <-> leaf2 p2", 9000),
    ]
    uplink, _, cable, *_ = found.items
    assert (uplink.jobs, uplink.capacity_left) == (
        ["a"],
        "leaf1 keeps 2 of its 4 uplinks without all those listed (2:1)",
    )
    assert (cable.jobs, cable.capacity_left) == (["a"], "1 of 2 known hosts, with 4 of 8 GPUs")
    assert cable.reason.startswith("lost its link 3 times")
    assert cable.commands == [
        "scontrol update NodeName=node1 State=DRAIN 'Reason=tailwatch: replace link: flaps'",
        "kubectl cordon node1",
    ]


def test_discovery_shows_lost_width(service):
    seen = [
        link(f"node1 mlx5_{n}", f"leaf1 {n}", origin="seen", time=at(day * DAY), width=2 if (n, day) == (0, 3) else 4)
        for n in range(4)
        for day in (1, 3)
    ]
    [item] = analysed(service, links=[frame("links", seen)]).items
    assert (item.action, item.reason, item.since) == ("reset", "runs at 2 of its 4 lanes", at(3 * DAY))


def test_gpus_are_judged_by_memory_xids_and_throttling(service):
    thrice = (3, 3.5), (6, 6.5), (9, 9.5)
    cases = {
        ("a", 0): {"remap_failed": during((5, 99))},
        ("a", 1): {"remap_pending": during((9, 99))},
        ("a", 2): {"remap_pending": during((5, 6)), "remapped_rows": 3},
        ("a", 3): {"ecc_uncorrected": during(*thrice)},
        ("b", 0): {"ecc_uncorrected": during((9, 99), value=2)},
        ("b", 1): {"xid": during(*thrice, value=79)},
        ("b", 2): {"xid": during(*thrice, value=13)},
        ("b", 3): {"throttle_reasons": during((8, 99), value=0x40)},
        ("c", 1): {"xid": during((9, 99), value=119)},
        ("c", 0): {"throttle_reasons": during((8, 8.005), value=0x40)},
        **{("d", n): {"throttle_reasons": during((8, 99), value=0x40)} for n in range(4)},
        **{("e", n): {"xid": during(*thrice, value=79)} for n in range(4)},
    }
    rows = [gpu(host, n, **cases.get((host, n), {})) for host in "abcde" for n in range(4)]
    # The gauge repeats its last code after every gap.
    rows.append(gpu("c", 4, xid=during((1, 99), value=119)).filter(DAYS % 1 < 0.5))
    assert advised(analysed(service, gpus=rows)) == {
        "a GPU 0": ("replace", "remap_failed"),
        "a GPU 3": ("replace", "ecc"),
        "b GPU 1": ("replace", "xid"),
        "b GPU 3": ("replace", "throttled"),
        "e": ("replace", "xid"),
        "a GPU 1": ("reset", "remap_pending"),
        "b GPU 0": ("reset", "ecc"),
        "c GPU 1": ("reset", "xid"),
        "c GPU 4": ("watch", "xid"),
        "d": ("watch", "throttled"),
    }


def schedule(seed, dies, hosts=32, neighbours=False):
    """Ten days of jobs on four hosts. A tenth fail by themselves."""
    rng, rows = np.random.default_rng(seed), []
    for slot in range(60):
        for group in (np.arange(hosts) if neighbours else rng.permutation(hosts)).reshape(-1, 4):
            state = "NODE_FAIL" if rng.random() < dies(group) else "FAILED" if rng.random() < 0.1 else "COMPLETED"
            run = {
                "job": f"j{len(rows)}",
                "start": at(slot * 4 * HOUR),
                "end": at((slot * 4 + 3) * HOUR),
                "state": state,
            }
            rows += [run | {"host": f"node{host}"} for host in group]
    return frame("placements", rows)


def test_a_host_whose_jobs_die_is_found_and_not_those_that_share_them(service):
    jobs = schedule(1, lambda group: 0.5 if 7 in group else 0.01)
    assert advised(analysed(service, placements=[jobs])) == {"node7": ("replace", "deaths")}


def test_hosts_that_always_run_together_are_only_watched(service):
    jobs = schedule(1, lambda group: 0.5 if 7 in group else 0.01, neighbours=True)
    assert advised(analysed(service, placements=[jobs])) == {f"node{n}": ("watch", "deaths") for n in range(4, 8)}


def test_a_host_that_does_most_of_the_work_or_runs_a_broken_script_is_not_listed(service):
    jobs = schedule(2, lambda group: 0.05)
    rare = (pl.col("host") != "node0") & (pl.col("start") > at(2 * DAY))
    retried = [
        {"job": f"try{n}", "host": "node9", "start": at(n * 2 * HOUR), "end": at(n * 2 * HOUR + 60), "state": "FAILED"}
        for n in range(30)
    ]
    assert analysed(service, placements=[jobs.filter(~rare), frame("placements", retried)]).items == []


def test_a_culprit_is_replaced_only_beyond_its_share_and_as_feedback_corrects_it(service):
    incidents = [
        *(incident(n, 4 + n, "straggler", [f"j{n}"], device="node3") for n in range(5)),
        *(incident(10 + n, 4.2 + n, "straggler", [f"j{n}"], device="node4", gpu=2) for n in range(5)),
        *(incident(20 + n, 4.4 + n, "straggler", ["uneven"], device="node5") for n in range(5)),
    ]
    found = analysed(service, incidents, placements=[schedule(3, lambda group: 0)])
    assert advised(found) == {
        "node3": ("replace", "incidents"),
        "node4 GPU 2": ("replace", "incidents"),
        "node5": ("watch", "incidents"),
    }
    assert [item.lost_gpu_seconds for item in found.items] == [5 * 3600] * 3
    client = client_of(service)
    for number, told in ((10, {"cause": "none"}), (11, {"cause": "link_errors", "device": "leaf1", "port": "p"})):
        client.post(f"/api/v1/incidents/inc-{number}/feedback", json=told).raise_for_status()
    costs = {item.name: item.lost_gpu_seconds for item in parts_of(service).items}
    assert (costs["node4 GPU 2"], costs["leaf1 p"]) == (3 * 3600, 3600)
    # The same count is no more than the share of a host that did a third of the work.
    busy = [{"job": f"b{n}", "host": "node3", "start": START, "end": at(9 * DAY)} for n in range(13)]
    assert "node3" not in advised(analysed(service, placements=[frame("placements", busy)]))


def test_a_death_counts_against_its_origin_in_full_and_never_if_it_was_the_programs(service):
    def crashes(host, blame, role="origin"):
        for day in range(5, 10):
            one = incident(f"{host}-{day}", day, "crash", [f"{host}-{day}"], 100, device=host, role=role)
            told = {"state": "failed", "blame": blame, "network": "no", "action": "restart", "next_step": ""}
            costs = {"lost_work_gpu_seconds": 20, "restart_gpu_seconds": 3}
            one.deaths = [Death(job=one.jobs[0], start=one.start, end=one.end, **told, **costs)]
            yield one

    cases = ("node1", "host"), ("node2", "program"), ("node3", "unknown"), ("node4", "host", "suspect")
    incidents = [one for case in cases for one in crashes(*case)]
    [item] = analysed(service, incidents, placements=[schedule(3, lambda group: 0)]).items
    assert (item.name, item.action, item.lost_gpu_seconds) == ("node1", "replace", 5 * 123)


def test_the_kernels_xids_count_each_time_and_join_the_gauges(service):
    logged = (
        [(host, day, 79) for host in "ab" for day in (3, 6, 9)]
        + [("c", 9, 119), ("e", 10, 79)]
        + [("d", n, 13) for n in (3, 6, 9)]
    )
    lines = [
        f"{at(day * DAY).isoformat()} {host} kernel: NVRM: Xid (PCI:0000:3b:00): {code}, pid=1, name=python, Fault\n"
        for host, day, code in logged
    ]
    service.store.append([Batch(read("".join(lines)).records)])
    # This one ends a job after the last sample.
    died = incident(1, 10, "hang", ["j"], device="e", gpu=5)
    told = {"state": "hung", "blame": "gpu", "network": "no", "action": "drain", "next_step": ""}
    died.deaths = [Death(job="j", start=died.start, end=died.end, **told)]
    found = analysed(service, [died], gpus=[gpu("b", 0), gpu("b", 1, xid=during((3, 99), value=79))])
    assert advised(found) == {
        "a": ("replace", "xid"),
        "b GPU 1": ("replace", "xid"),
        "e GPU 5": ("reset", "xid", "incidents"),
        "c": ("reset", "xid"),
    }
    assert found.items[2].lost_gpu_seconds == 3600
    assert found.items[0].reason.startswith("the GPU at PCI 0000:3b:00 reported XID 79 on 3 occasions")
    assert found.items[3].commands[-1].startswith("nvidia-smi --gpu-reset -i 0000:3b:00.0  #")


def test_a_replacement_starts_a_part_afresh_and_says_whether_it_worked(service):
    cases = {
        "mended": failing(1, 5, until=6),
        "still-dim": failing(1, 5),
        "flapped": {"flaps": [0.5, 1, 1.5, 2]},
        "flaps-again": {"flaps": [0.5, 1, 1.5, 6, 7, 8]},
        "just-now": {"flaps": [6, 7, 8]},
        "untouched": {"flaps": [6.2, 7.2, 8.2]},
        **{f"sound{n}": {} for n in range(6)},
    }
    serials = [
        {"time": at(day * DAY), "device": "leaf1", "port": name, "key": "serial", "value": f"{name}-{day}"}
        for name in ("mended", "still-dim", "sound0")
        for day in (0, 6)
    ]
    changes = [
        {"time": at(2 * DAY), "kind": "replacement", "scope": "leaf1:flapped,LEAF1:flaps-again"},
        {"time": at(9 * DAY), "kind": "cable", "scope": "leaf*", "note": "ticket 12, just-now"},
        {"time": at(9 * DAY), "kind": "firmware", "scope": "leaf1"},
        {"time": at(6 * DAY), "kind": "rma", "scope": "gpu-[1-2]", "note": "GPU 2 of gpu-1"},
    ]
    gpus = [
        gpu("gpu-1", 0, remap_failed=during((3, 6)), uuid=np.where(DAYS < 6, "GPU-old", "GPU-new")),
        gpu("gpu-1", 1, xid=during((3, 4), (5, 5.5), (8, 9), value=79)),
        gpu("gpu-1", 2, remap_failed=during((3, 99))),
    ]
    found = analysed(
        service,
        [incident(1, 5, "link_errors", ["a"], device="leaf1", port="still-dim")],
        ports=[port("leaf1", name, **case) for name, case in cases.items()],
        gpus=gpus,
        settings=[frame("settings", serials)],
        changes=[frame("changes", changes)],
    )
    assert {repair.name: repair.outcome for repair in found.repairs} == {
        "leaf1 mended": "worked",
        "leaf1 flapped": "worked",
        "gpu-1 GPU 0": "worked",
        "leaf1 still-dim": "failed",
        "leaf1 flaps-again": "failed",
        "gpu-1 GPU 2": "failed",
        "leaf1 just-now": "unknown",
    }
    items = {item.name: item for item in found.items}
    assert items.keys() == {"leaf1 still-dim", "leaf1 flaps-again", "leaf1 untouched", "gpu-1 GPU 1", "gpu-1 GPU 2"}
    dim = items["leaf1 still-dim"]
    assert (dim.serial, dim.replaced, dim.lost_gpu_seconds) == ("still-dim-6", at(6 * DAY), 0)
    assert items["leaf1 flaps-again"].reason.startswith("lost its link 3 times")


def test_the_record_outlives_the_samples_and_a_restart(tmp_path):
    clock, days = SetClock(), DAYS[:145]
    with open_service(tmp_path, clock) as service:
        ports = [
            port("leaf1", "bad", days, flaps=[0.2, 0.5, 0.8], **failing(0.2, 0.6, days)),
            port("leaf1", "ok", days),
        ]
        before = analysed(service, ports=ports, gpus=[gpu("a", 0, remap_failed=during((0.5, 99)))[:145]])
        service.monitor.catch_up()
        for _ in range(3):
            clock.now += timedelta(days=10)
            service.housekeeping.run()
        assert not any(service.store.read(record).height for record in ("ports", "gpus"))
    with open_service(tmp_path, clock) as service:
        assert advised(parts_of(service)) == advised(before)
    assert advised(before) == {
        "leaf1 bad": ("replace", "rx_light", "flaps", "corrections"),
        "a GPU 0": ("replace", "remap_failed"),
    }


def test_a_transceiver_with_its_own_name_reaches_its_port(service):
    def event(day, tags, path, value):
        time = int(at(day * DAY).timestamp()) * 10**9
        return json.dumps(
            {"name": "s", "timestamp": time, "tags": {"source": "leaf1", **tags}, "values": {path: value}}
        )

    optic, light = {"component_name": "FPC0:PIC0:PORT0:Xcvr0"}, "physical-channels/channel/state/input-power/instant"
    lines = [
        *(event(d, optic | {"channel_index": "2"}, f"/components/component/transceiver/{light}", -d) for d in range(8)),
        event(0, optic, "/components/component/transceiver/state/serial-no", "X1"),
        event(0, {"interface_name": "et-0/0/0"}, "/interfaces/interface/state/transceiver", "FPC0:PIC0:PORT0:Xcvr0"),
    ]
    service.store.append([Batch(read("\n".join(lines)).records)])
    [item] = analysed(service).items
    assert (item.name, item.serial, item.action) == ("leaf1 et-0/0/0", "X1", "replace")
    assert item.reason == "received light fell from 0.0 to -6.0 dBm (lane2)"


def test_names_stay_text_in_commands_and_in_the_csv(service):
    hosts = ["=x;reboot$(id)'", "ALL", "n[1-9]", "-n"]
    analysed(service, gpus=[gpu(host, 0, remap_failed=1)[:2] for host in hosts])
    client = client_of(service)
    commands = {item["device"]: item["commands"] for item in client.get("/api/v1/parts").json()["items"]}
    drain, cordon = map(shlex.split, commands.pop(hosts[0]))
    assert (drain[2], cordon) == (f"NodeName={hosts[0]}", ["kubectl", "cordon", hosts[0]])
    assert [shlex.split(line, comments=True) for lines in commands.values() for line in lines] == [[], [], []]
    rows = list(csv.DictReader(io.StringIO(client.get("/api/v1/parts", params={"format": "csv"}).text)))
    assert {row["device"] for row in rows} == {f"'{hosts[0]}", "ALL", "n[1-9]", "'-n"}


def test_missing_data_is_not_an_all_clear(service):
    assert parts_of(service).not_checked == ["Nothing: there is no data yet"]
    assert client_of(service).get("/api/v1/parts", params={"format": "csv"}).text.startswith("action,kind,device,")
    found = analysed(service, ports=[port("leaf1", "p", DAYS[:9]), port("leaf2", "p", DAYS[:9]).drop("rx_power_dbm")])
    assert found.not_checked[0] == "Only 1 of 2 devices report received light (not: leaf2)"
    assert [text.partition(":")[0] for text in found.not_checked[1:]] == ["GPUs", "Jobs that die"]
    cables = frame("links", [link("leaf1 p", "spine1 p1"), link("leaf2 p", "spine1 p2")])
    later = analysed(service, ports=[port("leaf1", "p", 2 + DAYS[:9])], links=[cables])
    assert later.not_checked[0] == "Only 1 of 2 cabled links were heard from in the last day (not: leaf2 p)"


@pytest.mark.parametrize(("gauge", "name"), [(0, "b"), (during((9, 99), value=79), "b GPU 1")], ids=["log", "both"])
def test_a_death_by_a_gpu_of_unknown_index_is_listed_once(service, gauge, name):
    line = f"{at(9 * DAY).isoformat()} b kernel: NVRM: Xid (PCI:0000:3b:00): 79, pid=1, name=python, Fault\n"
    service.store.append([Batch(read(line).records)])
    died = incident(1, 9, "hang", ["j"], device="b")
    told = {"state": "hung", "blame": "gpu", "network": "no", "action": "drain", "next_step": ""}
    died.deaths = [Death(job="j", start=died.start, end=died.end, **told)]
    (item,) = analysed(service, [died], gpus=[gpu("b", 0), gpu("b", 1, xid=gauge)]).items
    assert (item.kind, item.name, item.signals, item.lost_gpu_seconds) == ("gpu", name, ["xid", "incidents"], 3600)
