import polars as pl
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tailwatch_pipelines.fabric.identity import IdentityOptions
from tailwatch_pipelines.fabric.joined import JoinedHistory
from tailwatch_pipelines.reports.coverage.report import EXAMINED, coverage
from tailwatch_pipelines.reports.thresholds import ReportThresholds
from tests.reports.fabrics import NICS, fabric, ports_of
from tests.reports.rows import at, collective, history, sample
from tests.support.service import SetClock, client_of, kill, open_service

HOSTS = ["gpu-0-0", "gpu-0-1", "gpu-0-2"]
COUNTERS = ("tx_bytes", "pause_rx_us", "ecn_marked", "queue_peak_bytes", "drops", "rx_errors", "cnp_rx", "link_up")


def healthy():
    links = fabric(units=1, hosts=3, spines=1, nics=NICS[:2], declared=True)
    return {
        "links": links,
        "ports": [
            sample(*port, t, **dict.fromkeys(COUNTERS, t + 1)) for port in ports_of(links) for t in range(0, 300, 10)
        ],
        "gpus": [
            {"time": t, "host": h, "gpu": g, "util": 1.0, "sm_active": 0.5 + t / 1000}
            for h in HOSTS
            for g in (0, 1)
            for t in range(0, 300, 10)
        ],
        "collectives": [collective(h, n, seq=n, rank=r, nranks=3) for n in range(100) for r, h in enumerate(HOSTS)],
    }


def report(records, last_seen=None, now=300):
    """`last_seen` gives devices another last time and last arrival."""
    view = JoinedHistory(history(**records), IdentityOptions())
    devices = view.names().select("record", "device").unique().rows()
    rows = [(*source, *map(at, (last_seen or {}).get(source[1], (290, 291)))) for source in devices]
    schema = {
        "record": pl.String,
        "device": pl.String,
        **dict.fromkeys(("last_time", "last_arrival"), pl.Datetime("us", "UTC")),
    }
    windows = {name: span for name in EXAMINED if (span := view.extent(name))}
    return coverage(view, windows, pl.DataFrame(rows, schema, orient="row"), now and at(now), ReportThresholds())


def gaps(records, **more):
    return {(gap.kind, gap.device) for gap in report(records, **more).gaps}


def edited(record, change):
    """The healthy cluster with each row of a record replaced by what `change` gives, or dropped."""
    records = healthy()
    return records | {record: [new for row in records[record] if (new := change(row))]}


def on(device, /, **cells):
    return lambda row: row | cells if device in (row.get("device"), row.get("host")) else row


def test_a_well_measured_cluster_has_no_gaps():
    result = report(healthy())
    assert (result.gaps, result.gpus, result.mapped_gpus) == ([], 6, 6)
    assert {row.interval_seconds for row in result.sampling} == {10}


def test_nothing_at_all_is_a_gap_for_each_record():
    assert {kind for kind, _ in gaps({})} == {"no_ports", "no_gpus", "no_collectives", "no_links"}


def test_gpus_without_a_known_nic():
    result = report(edited("links", lambda row: row | {"gpu": None} if row["a_device"] == "gpu-0-1" else row))
    assert (result.mapped_gpus, [(gap.kind, gap.device) for gap in result.gaps]) == (4, [("unmapped_gpus", "gpu-0-1")])


def test_a_switch_without_ecn_and_with_a_watermark_that_changes_once_a_minute():
    def change(row):
        return on("leaf-0-0", ecn_marked=None, queue_peak_bytes=row["time"] // 60)(row)

    ecn, watermark = report(edited("ports", change)).gaps
    assert ecn.message == "leaf-0-0 sends no ECN marks"
    assert watermark.kind == "slow_refresh" and "queue data only every 60 s" in watermark.message


def test_infiniband_needs_neither_pfc_nor_ecn():
    roce = dict.fromkeys(("pause_rx_us", "ecn_marked", "queue_peak_bytes", "cnp_rx"))
    assert gaps(edited("ports", lambda row: row | roce | {"xmit_wait": row["time"]})) == set()


def test_a_saturated_counter():
    def change(row):
        return on("spine-0", xmit_wait=2**32 - (1 if row["time"] else 296))(row)

    assert gaps(edited("ports", change)) == {("saturated_counter", "spine-0")}


def test_gpu_values_that_refresh_more_slowly_than_they_are_scraped():
    cached = [{"time": t, "host": "gpu-0-0", "gpu": 0, "sm_active": 0.5 + t // 30 / 100} for t in range(300)]
    result = report(healthy() | {"gpus": cached})
    assert [(s.interval_seconds, s.refresh_seconds) for s in result.sampling if s.record == "gpus"] == [(1, 30)]
    assert [gap.kind for gap in result.gaps if gap.kind != "silent_gpus"] == ["slow_refresh"]


def test_periodic_pauses_and_an_idle_ports_keepalives_are_no_slow_refresh():
    def every_minute(bytes_each):
        return edited(
            "ports", lambda r: on("spine-0", pause_rx_us=r["time"] // 60, tx_bytes=r["time"] // 60 * bytes_each)(r)
        )

    assert gaps(every_minute(300)) == set()
    assert gaps(every_minute(10**9)) == {("slow_refresh", "spine-0")}


def test_coarse_sampling_and_samples_that_share_a_second():
    coarse = edited("ports", lambda row: None if row["device"] == "spine-0" and row["time"] % 60 else row)
    assert gaps(coarse) == {("coarse_sampling", "spine-0")}
    records = healthy()
    records["ports"] += [sample("spine-0", "swp0", 290, tx_bytes=300 + n) for n in range(10)]
    assert gaps(records) == {("shared_timestamps", "spine-0")}


@pytest.mark.parametrize(("sm_active", "kind"), [(None, "missing_counter"), (0.0, "reads_zero")])
def test_sm_activity_that_is_absent_or_reads_zero(sm_active, kind):
    assert gaps(edited("gpus", on("gpu-0-2", sm_active=sm_active))) == {(kind, "gpu-0-2")}


def test_dropped_records_are_counted_for_each_rank():
    lost = {0: range(30, 70), 1: range(10, 30), 2: ()}
    result = report(edited("collectives", lambda row: None if row["seq"] in lost[row["rank"]] else row))
    assert [(job.records, job.expected) for job in result.collectives] == [(240, 300)]
    assert [gap.kind for gap in result.gaps] == ["dropped_records"]


@pytest.mark.parametrize(
    "numbered", [lambda n: n, lambda n: n // 3 if n % 3 == 0 else 5000 + n - n // 3, lambda n: 10 * n]
)
def test_other_ways_to_number_collectives_lose_nothing(numbered):
    def change(row):
        return row | {"op": "AllGather" if row["seq"] % 3 else "AllReduce", "seq": numbered(row["seq"])}

    assert gaps(edited("collectives", change)) == set()


@pytest.mark.parametrize(
    ("change", "kind"),
    [
        (lambda row: row["rank"] and row, "missing_ranks"),
        (lambda row: row | {"time_guessed": True}, "untimed_records"),
        (lambda row: row | {"host": None}, "unplaced_job"),
        (lambda row: row | {"job": "unknown", "job_guessed": True}, "unplaced_job"),
    ],
)
def test_records_that_lack_ranks_times_hosts_or_jobs(change, kind):
    assert gaps(edited("collectives", change)) == {(kind, None)}


def test_a_clock_offset_is_not_a_late_rank():
    [gap] = report(edited("collectives", lambda row: on("gpu-0-0", time=row["time"] - 4)(row))).gaps
    assert gap.message.startswith("gpu-0-0 has a clock 4 s behind")

    def late(row):
        return row | ({"time": row["time"] + 4} if row["rank"] == 0 else {"duration_us": 4_001_000.0})

    assert gaps(edited("collectives", late)) == set()


@pytest.mark.parametrize(
    ("last", "kind"), [((10, 11), "silent_source"), ((-3600, 291), "stale_timestamps"), ((330, 291), "clock_offset")]
)
def test_a_source_that_is_silent_repeats_an_old_time_or_runs_ahead(last, kind):
    assert gaps(healthy(), last_seen={"spine-0": last}) == {(kind, "spine-0")}


def test_a_host_that_lost_both_its_counters_and_its_gpu_samples_is_said_to():
    [gap] = report(healthy(), last_seen={"gpu-0-0": (100, 101)}).gaps
    assert gap.message.startswith("gpu-0-0 has sent no gpus or ports data since")


def test_in_files_a_source_is_silent_only_against_the_others():
    assert gaps(healthy(), last_seen={"spine-0": (10, 291)}, now=None) == {("silent_source", "spine-0")}


def test_old_files_loaded_into_a_service_do_not_fall_silent_but_a_stream_does_even_after_a_restart(tmp_path):
    def silent():
        families = text_string_to_metric_families(client.get("/metrics").text)
        count = sum(s.value for family in families if family.name.endswith("silent_sources") for s in family.samples)
        found = client.get("/api/v1/coverage").json()["gaps"]
        return [gap["device"] for gap in found if gap["kind"] == "silent_source"], count

    def send(device, days_ago=0):
        row = f"{clock().timestamp() - days_ago * 86_400:.0f},{device},1,0"
        client.post("/api/v1/ingest", content=f"time,device,port,drops\n{row}\n").raise_for_status()

    clock = SetClock()
    service = open_service(tmp_path, clock)
    with client_of(service) as client:
        send("march", 270), send("april", 240)
        for _ in range(5):
            send("live"), service.monitor.catch_up(only=["alerts"]), clock.advance(seconds=30)
        clock.advance(hours=1)
        assert silent() == (["live"], 1)
        service.monitor.catch_up(only=["alerts"])
        service.store.database.flush()
    kill(service)
    with open_service(tmp_path, clock) as service, client_of(service) as client:
        clock.advance(minutes=6)
        assert silent() == (["live"], 1)


@pytest.mark.parametrize("since", [0, 100])
def test_one_silent_nic_port_or_gpu_among_many(since):
    def without(record, **cells):
        return edited(record, lambda row: None if cells.items() <= row.items() and row["time"] >= since else row)

    assert gaps(without("ports", device="gpu-0-1", port=NICS[1])) == {("silent_ports", "gpu-0-1")}
    assert gaps(without("ports", device="leaf-0-0", port="swp50")) == {("silent_ports", "leaf-0-0")}
    uncabled = without("ports", device="gpu-0-1", port=NICS[1]) | {"links": []}
    assert (("silent_ports", "gpu-0-1") in gaps(uncabled)) == bool(since)
    placed = {"placements": [{"job": "train", "host": "gpu-0-2", "gpu": 1, "start": 0}]}
    assert gaps(without("gpus", host="gpu-0-2", gpu=1) | placed) == {("silent_gpus", "gpu-0-2")}


def test_a_gpu_host_that_never_sent_and_a_leaf_that_sends_one_port():
    result = report(edited("gpus", lambda row: row["host"] != "gpu-0-1" and row))
    assert [(gap.kind, gap.device) for gap in result.gaps] == [("silent_gpus", "gpu-0-1")]
    assert list(map(str, result.seen)) == ["16 of 16 cabled ports", "2 of 3 GPU hosts (not: gpu-0-1)"]
    [gap] = report(edited("ports", lambda row: (row["device"] != "leaf-0-0" or row["port"] == "swp0") and row)).gaps
    assert gap.message == "leaf-0-0 sends 1 of its 4 ports, and nothing for swp1, swp2 and swp50"


def test_pause_counters_on_one_port_only():
    records = edited("ports", lambda row: row if row["port"] == "swp0" else on("leaf-0-0", pause_rx_us=None)(row))
    [gap] = report(records).gaps
    assert gap.message.startswith("leaf-0-0 sends pause or transmit-wait counters for 1 of 4 ports")
    assert gap in report(records | {"links": []}).gaps
    records = healthy()
    records["ports"] += [sample("leaf-0-0", "eth0", t) for t in range(0, 300, 10)]
    assert gaps(records) == set()


def test_a_leaf_whose_uplinks_are_missing_from_the_cabling():
    def lacking(records, *leaves):
        links = [row for row in records["links"] if row["a_device"] not in leaves]
        return {device for kind, device in gaps(records | {"links": links}) if kind == "missing_uplinks"}

    assert lacking(healthy(), "leaf-0-0") == {"leaf-0-0"}
    assert lacking(healthy(), "leaf-0-0", "leaf-0-1") == set()
    busy = edited("ports", lambda row: row | {"tx_bytes": row["time"] * 10**9})
    assert lacking(busy, "leaf-0-0", "leaf-0-1") == {"leaf-0-0", "leaf-0-1"}


def test_names_that_do_not_join():
    stranger, unheard = report(edited("ports", on("spine-0", device="spine0"))).gaps
    assert stranger.message.endswith("did you mean spine-0?") and unheard.kind == "unmonitored_device"
    assert gaps(edited("ports", on("spine-0", device="SPINE-0.example.com"))) == set()
    netdevs = edited("ports", lambda row: on("gpu-0-0", port=f"ens{row['port'][-1]}")(row))
    assert gaps(netdevs) == {("unjoined_port", "gpu-0-0")}


def test_two_gpus_under_one_name_but_not_a_replaced_gpu():
    records = edited("gpus", lambda row: row | {"uuid": f"{row['host']}-{row['gpu']}-{row['time'] > 100}"})
    assert gaps(records) == set()
    records = edited("gpus", lambda row: on("gpu-0-1", host="gpu-0-0")(row) | {"uuid": f"{row['host']}-{row['gpu']}"})
    assert gaps(records) == {("ambiguous_host", "gpu-0-0")}
    assert ("ambiguous_host", "localhost") in gaps(edited("gpus", on("gpu-0-1", host="localhost")))
