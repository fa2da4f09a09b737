"""What is particular to each format."""

import base64
import json
import struct
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest

from tailwatch_pipelines.errors import InputError
from tailwatch_pipelines.formats import registry
from tailwatch_pipelines.formats.counters import FORMATS
from tailwatch_pipelines.formats.counters.remote_write import count_and_decode
from tests.support.counters import NOW, context, read, rows, write_request

SAMPLES = Path(__file__).parents[1] / "samples"
TIME = datetime(2025, 6, 15, 15, 6, 40, tzinfo=UTC)
GUID = "0x0002c90300b10040"
PAUSED = {"device": "leaf2", "port": "swp7", "queue": "3", "pause_rx_frames": 12}


def sample(name):
    return next(SAMPLES.glob(f"{name}.*")).read_bytes()


@pytest.mark.parametrize("format", FORMATS, ids=lambda format: format.name)
def test_each_sample_is_detected(format):
    assert registry.detect(sample(format.name)) is format


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("otlp", [PAUSED]),
        ("otlp-json", [PAUSED]),
        ("gnmic-json", [{"device": "leaf2", "port": "Ethernet7/1", "rx_bytes": 912000450}]),
        ("remote-write", [{"device": "node07", "port": "mlx5_0", "rx_bytes": 455100200}]),
        ("perfquery", [{"device": "given", "port": "5", "tx_bytes": 576000, "xmit_wait": 17}]),
        ("ufm-json", [{"device": GUID, "port": "5", "tx_bytes": 576000, "xmit_wait": 17}]),
        (
            "ufm-csv",
            [
                {"device": GUID, "port": "5", "tx_bytes": 576000, "xmit_wait": 17},
                {"device": GUID, "port": "6", "tx_bytes": 288000, "xmit_wait": 0},
            ],
        ),
        (
            "telegraf-json",
            [
                {"device": "leaf2", "port": "Ethernet7", "tx_bytes": 455100200, "rx_bytes": 912000450},
                {"device": "node07", "port": "mlx5_0", "tx_bytes": 10000, "xmit_wait": 17},
            ],
        ),
        (
            "ethtool",
            [
                {"device": "given", "port": "eth2", "rx_bytes": 455100200},
                {"device": "given", "port": "eth2", "queue": "3", "pause_tx_frames": 12, "pause_tx_us": 3400},
            ],
        ),
        (
            "sonic",
            [
                {"device": "given", "port": "Ethernet16", "rx_bytes": 912000450},
                {"device": "given", "port": "Ethernet16", "queue": "3"}
                | {"pause_rx_frames": 12, "ecn_marked": 41, "queue_peak_bytes": 4096},
            ],
        ),
    ],
)
def test_samples(name, expected):
    assert rows(read(sample(name), device="given")) == expected


def test_all_eight_records_as_measurements():
    decoded = read(
        'ports,device=a tx_bytes=1i,port="p",queue=3i 1750000000\n'
        "collectives,job=j,op=all_reduce duration_us=1.5,bytes=8i 1750000000\n"
        "gpus,host=n1,gpu=0 util=0.5,colour=3i 1750000000\n"
        "timings,job=j,name=step duration_us=9 1750000000\n"
        'changes,kind=nccl,scope=n1\\ n2 to="2.21, \\"new\\"" 1750000000\n'
        'settings,device=a,key=firmware value="1.10" 1750000000\n'
        'placements,job=j,host=n1 end="2025-06-15T16:06:40Z" 1750000000\n'
        "links,a_device=a,a_port=p,b_device=n1,b_port=q speed_gbps=400\n"
    )
    assert {record: rows(decoded, record, times=True)[0] for record in decoded.records} == {
        "ports": {"time": TIME, "device": "a", "port": "p", "queue": "3", "tx_bytes": 1},
        "collectives": {"time": TIME, "job": "j", "op": "AllReduce", "duration_us": 1.5, "bytes": 8},
        "gpus": {"time": TIME, "host": "n1", "gpu": 0, "util": 0.5},
        "timings": {"time": TIME, "job": "j", "name": "step", "duration_us": 9},
        "changes": {"time": TIME, "kind": "nccl", "scope": "n1 n2", "to": '2.21, "new"'},
        "settings": {"time": TIME, "device": "a", "key": "firmware", "value": "1.10"},
        "placements": {"job": "j", "host": "n1", "start": TIME, "end": TIME + timedelta(hours=1)},
        "links": {"a_device": "a", "a_port": "p", "b_device": "n1", "b_port": "q", "speed_gbps": 400},
    }
    assert decoded.skipped == {"gpus/colour is not a column of gpus": 1}
    assert not decoded.stamped


def test_a_stated_precision_overrules_the_magnitude():
    (row,) = rows(read("ports,device=a,port=p drops=1i 86400000", precision="ms"), times=True)
    assert row["time"] == datetime(1970, 1, 2, tzinfo=UTC)


def test_rows_without_time_or_device_take_them_from_the_transport():
    decoded = read(
        'node_network_up{device="eth0"} 1\nnode_network_up{device="eth0",instance="[::2]:9100"} 0', device="n1"
    )
    assert rows(decoded, times=True) == [
        {"time": NOW, "device": "::2", "port": "eth0", "link_up": 0},
        {"time": NOW, "device": "n1", "port": "eth0", "link_up": 1},
    ]
    assert decoded.stamped
    assert "--device" in read('node_network_up{device="eth0"} 1').warnings[0]


def test_a_terminal_capture_may_have_a_prompt_log_lines_and_a_cut_end():
    whole = sample("gnmic-json").decode()
    decoded = read(f"ops@jump:~$ gnmic subscribe\n{whole}received signal 'interrupt'. terminating...\n{whole[:70]}")
    assert (decoded.accepted, [reject.line for reject in decoded.rejects]) == (1, [19])


@pytest.mark.parametrize(
    "stream", ["{0}{1}\n", "// pasted\n{0},\n{1},\n", "```json\n{0}\n\n{1}\n```\n", '{0}{1}{{"tags":\n'], ids=repr
)
def test_json_messages_may_be_joined_or_pasted(stream):
    events = (f'{{"tags":{{"source":"a","port":"{port}"}},"values":{{"drops":1}}}}' for port in "pq")
    decoded = read(stream.format(*events), "gnmic-event")
    assert ([row["port"] for row in rows(decoded)], decoded.rejected) == (["p", "q"], stream.count("tags"))


def test_gnmic_subtrees_take_their_keys_from_the_tree():
    tree = {
        "oc-if:interface": [
            {"name": f"e{n}", "state": {"name": f"e{n}", "counters": {"in-octets": str(n)}}} for n in (1, 2)
        ]
    }
    message = {
        "source": "leaf:6030",
        "timestamp": 1,
        "updates": [{"Path": "interfaces", "values": {"interfaces": tree}}],
    }
    assert rows(read(json.dumps(message))) == [{"device": "leaf", "port": f"e{n}", "rx_bytes": n} for n in (1, 2)]


def test_a_port_in_the_path_and_a_version_as_a_value():
    values = {
        "/Smash/counters/ethIntf/Chip/current/counter/Ethernet4/1/statistics/outOctets": 5,
        "/COUNTERS/Ethernet8/SAI_PORT_STAT_PFC_3_RX_PKTS": "6",
        "/system/state/software-version": "4.30",
    }
    decoded = read(json.dumps({"timestamp": 1, "tags": {"source": "leaf"}, "values": values}))
    assert rows(decoded) == [
        {"device": "leaf", "port": "Ethernet4/1", "tx_bytes": 5},
        {"device": "leaf", "port": "Ethernet8", "queue": "3", "pause_rx_frames": 6},
    ]
    assert rows(decoded, "settings") == [{"device": "leaf", "key": "os", "value": "4.30"}]


def test_protojson():
    prefix = {"target": "leaf", "elem": [{"name": "interfaces"}, {"name": "interface", "key": {"name": "et-0/0/1"}}]}
    updates = [
        {"path": {"elem": [{"name": "in-octets"}]}, "val": {"uintVal": "18014398509481985"}},
        {"path": {"elem": [{"name": "state"}]}, "val": {"jsonIetfVal": base64.b64encode(b'{"mtu":9216}').decode()}},
    ]
    decoded = read(json.dumps({"update": {"timestamp": "1750000000000000000", "prefix": prefix, "update": updates}}))
    assert rows(decoded, times=True) == [
        {"time": TIME, "device": "leaf", "port": "et-0/0/1", "rx_bytes": 18014398509481985, "mtu": 9216}
    ]


def test_sonic_exporter_calls_the_port_device_and_hides_pauses_among_errors():
    series = 'sonic_interface_receive_errs_total{instance="leaf:9101",device="Ethernet0",type="%s"} %d\n'
    decoded = read(series % ("pause", 3) + series % ("error", 4) + series % ("other", 5))
    assert rows(decoded) == [{"device": "leaf", "port": "Ethernet0", "pause_rx_frames": 3, "rx_errors": 4}]


def test_versions_guids_and_netdevs_become_settings():
    decoded = read(
        'node_infiniband_info{instance="n1:9100",device="mlx5_0",firmware_version="28.39"} 1\n'
        'np_cnp_sent{host="n1",device="mlx5_0",port="1",netdev="eth2"} 1\n'
        'infiniband_hca_info{guid="2c90300b10040",hca="n1 mlx5_0"} 1\n'
        'infiniband_hca_info{guid="0x7",hca="MT4129 ConnectX7   Mellanox Technologies"} 1\n'
        'infiniband_switch_info{guid="0x8",switch="ib-leaf1"} 1\n'
    )
    assert rows(decoded, "settings") == [
        {"device": "ib-leaf1", "key": "guid", "value": "0x0000000000000008"},
        {"device": "n1", "key": "firmware", "value": "28.39", "port": "mlx5_0"},
        {"device": "n1", "key": "guid", "value": GUID, "port": "mlx5_0"},
        {"device": "n1", "key": "netdev", "value": "eth2", "port": "mlx5_0"},
    ]


def test_ibdev2netdev():
    assert rows(read(sample("ibdev2netdev"), device="n1"), "settings") == [
        {"device": "n1", "key": "firmware", "value": "28.39.1002", "port": "mlx5_1"},
        {"device": "n1", "key": "netdev", "value": "eth2", "port": "mlx5_0"},
        {"device": "n1", "key": "netdev", "value": "eth3", "port": "mlx5_1"},
    ]


def test_a_sites_own_labels_do_not_rename_what_node_exporter_sends():
    site = 'instance="n1:9100",switch="leaf2",source="prometheus-a"'
    decoded = read(
        f'node_network_up{{{site},device="eth0"}} 1\nnode_network_up{{{site},device="veth1f"}} 1\n'
        f'node_os_info{{{site},name="Debian",pretty_name="Debian 13"}} 1\n'
    )
    assert rows(decoded) == [{"device": "n1", "port": "eth0", "link_up": 1}]
    assert rows(decoded, "settings") == [{"device": "n1", "key": "os", "value": "Debian 13"}]


@pytest.mark.parametrize(
    "line", ["prometheus,%s node_ethtool_received_bytes_phy=5", "node_ethtool_received_bytes_phy,%s gauge=5"]
)
def test_series_that_telegraf_scraped(line):
    assert rows(read(line % "host=n1,device=eth0")) == [{"device": "n1", "port": "eth0", "rx_bytes": 5}]


def test_otlp_points_with_every_field_and_a_rejected_one_that_reads_alone():
    attributes = [{"key": key, "value": {"stringValue": key * 200}} for key in ("note", "interface")]
    point = {"attributes": attributes, "startTimeUnixNano": "1", "exemplars": [{"asInt": "1"}] * 2, "asDouble": 7}
    points = [point | {"timeUnixNano": time} for time in ("1750000000000000000", str(2**64 - 1))]
    decoded = read(json.dumps({"name": "drops", "gauge": {"dataPoints": points}}), device="leaf")
    assert rows(decoded, times=True) == [{"time": TIME, "device": "leaf", "port": "interface" * 200, "drops": 7}]
    with pytest.raises(InputError, match="its time"):
        read(decoded.rejects[0].raw, "otlp")


def test_a_setting_that_changes_back_is_seen_each_time():
    series = 'DCGM_FI_DEV_GPU_UTIL{gpu="0",Hostname="n1",DCGM_FI_DRIVER_VERSION="%s"} 1 %d\n'
    decoded = read("".join(series % (version, 1750000000 + at) for at, version in enumerate(["5", "5", "6", "6", "5"])))
    assert [(row["time"].second, row["value"]) for row in rows(decoded, "settings", times=True)] == [
        (40, "5"), (42, "6"), (44, "5"),
    ]  # fmt: skip


@pytest.mark.parametrize(
    ("labels", "job"),
    [
        ('hpc_job="8812",job="dcgm"', "8812"),
        ('pod="llm-worker-3"', "llm"),
        ('pod="dcgm-exporter-x",exported_pod="trainer"', "trainer"),
        ('pod="nvidia-dcgm-exporter-x",job="dcgm",hpc_job=""', None),
    ],
)
def test_job_labels(labels, job):
    decoded = read(f'DCGM_FI_DEV_GPU_UTIL{{gpu="2",Hostname="n1",{labels}}} 57')
    assert rows(decoded, "gpus") == [{"host": "n1", "gpu": 2, "util": 0.57} | ({"job": job} if job else {})]
    assert [row["job"] for row in rows(decoded, "placements")] == ([job] if job else [])


def test_a_placement_covers_each_unbroken_stretch():
    series = 'DCGM_FI_DEV_GPU_UTIL{gpu="0",Hostname="n1",hpc_job="7"} 1 %d\n'
    decoded = read("".join(series % (1750000000 + second) for second in (0, 30, 60, 600)))
    spans = [((row["start"] - TIME).seconds, (row["end"] - TIME).seconds) for row in rows(decoded, "placements")]
    assert spans == [(0, 120), (600, 660)]


def test_amd_percentages_and_mig_instances():
    decoded = read(
        'amd_gpu_prof_sm_active{HOSTNAME="n1",GPU_ID="1",job_id="9",pod="",gpu_partition_id="0"} 80\n'
        'DCGM_FI_PROF_SM_ACTIVE{Hostname="n2",gpu="0",GPU_I_ID="1"} 0.1\n'
        'DCGM_FI_PROF_SM_ACTIVE{Hostname="n2",gpu="0",GPU_I_ID="2"} 0.2\n'
    )
    assert rows(decoded, "gpus") == [
        {"host": "n1", "gpu": 1, "job": "9", "sm_active": 0.8},
        {"host": "n2", "gpu": 0, "sm_active": 0.1, "instance": "1"},
        {"host": "n2", "gpu": 0, "sm_active": 0.2, "instance": "2"},
    ]


def test_inspector_means_say_what_they_lack():
    labels = 'slurm_job_id="7",node="n1",gpu="GPU3",nranks="8",collective="AllGather",message_size="2-3MB"'
    decoded = read(f"nccl_collective_exec_time_microseconds{{{labels}}} 950.5")
    assert rows(decoded, "collectives") == [
        {"job": "7", "op": "AllGather", "duration_us": 950.5, "bytes": 2**24, "nranks": 8, "host": "n1", "gpu": 3}
        | {"time_guessed": True}
    ]
    assert "no tail" in decoded.warnings[0]


@pytest.mark.parametrize("version", [1, 2])
def test_remote_write_counts_its_samples_and_stores_no_stale_marker(version):
    stale = struct.unpack("<d", struct.pack("<Q", 0x7FF0000000000002))[0]
    labels = {"__name__": "drops", "device": "a", "port": "p"}
    body = write_request([(labels, [(1750000000000, 0.0), (1750000010000, stale)])], version)
    count, decoded = count_and_decode(body, context(), version)
    assert (count, rows(decoded, times=True)) == (2, [{"time": TIME, "device": "a", "port": "p", "drops": 0}])
    assert decoded.skipped == {"a stale marker, which ends a series": 1}
    assert registry.detect(body).name == "remote-write"
    assert count_and_decode(write_request([], version), context(), version)[0] == 0


def test_remote_write_needs_snappy():
    with pytest.raises(InputError, match="snappy"):
        read(b"\n\x02\n\x00", "remote-write")


def test_otlp_leaves_out_deltas_histograms_and_points_without_a_value():
    point = {
        "attributes": [{"key": "interface", "value": {"stringValue": "swp1"}}],
        "timeUnixNano": "1750000000000000000",
    }
    metrics = [
        {"name": "tx_bytes", "sum": {"aggregationTemporality": 2, "dataPoints": [point | {"asInt": str(2**62 + 1)}]}},
        {"name": "rx_bytes", "sum": {"aggregationTemporality": 1, "dataPoints": [point | {"asInt": "5"}]}},
        {"name": "drops", "gauge": {"dataPoints": [point | {"asDouble": 0, "flags": 1}]}},
        {"name": "depth", "histogram": {"dataPoints": [point]}},
    ]
    decoded = read(json.dumps({"resourceMetrics": [{"scopeMetrics": [{"metrics": metrics}]}]}), device="leaf")
    assert rows(decoded, times=True) == [{"time": TIME, "device": "leaf", "port": "swp1", "tx_bytes": 2**62 + 1}]
    assert sorted(reason.split()[0] for reason in decoded.skipped) == ["depth", "drops", "rx_bytes"]


@pytest.mark.parametrize(
    ("unit", "per_packet", "warned"), [("words", 72, 0), ("words", 288, 1), ("words", 4000, 1), ("bytes", 72, 1)]
)
def test_ufm_data_unit_is_checked_against_packets(unit, per_packet, warned):
    table = f"node_guid;port_num;PortXmitDataExtended;PortXmitPktsExtended\n0x1;1;{per_packet * 5000};5000\n"
    decoded = read(table, options={"ufm_data_unit": unit})
    assert rows(decoded)[0]["tx_bytes"] == per_packet * 5000 * (4 if unit == "words" else 1)
    assert len(decoded.warnings) == warned


@pytest.mark.parametrize("data", ["1,144,000", "1.144.000", "1 144 000", "1144000.0"])
def test_ufm_csv_that_went_through_a_spreadsheet(data):
    decoded = read(f"Node_GUID;Port_Number;PortXmitDataExtended;PortXmitWaitExtended\n0x1;5;{data};N/A\n")
    assert rows(decoded) == [{"device": "0x0000000000000001", "port": "5", "tx_bytes": 4_576_000}]


def test_perfquery_prefers_extended_counters_and_keeps_lids_apart():
    block = "# Port %scounters: Lid %d port 1 (CapMask: 0x1)\nPortXmitData:......%d\n"
    decoded = read(block % ("extended ", 4, 2**33) + block % ("", 4, 2**32 - 1) + block % ("", 5, 1), device="one")
    assert [(row["device"], row["tx_bytes"]) for row in rows(decoded)] == [("lid-4", 2**35), ("lid-5", 4)]


def test_ethtool_takes_its_port_from_the_file_name_and_skips_rings():
    decoded = read("NIC statistics:\n [0]: rx_bytes: 5\n rx_bytes: 9\n", source="in/n1_ens1f0np0.txt", device="n1")
    assert rows(decoded) == [{"device": "n1", "port": "ens1f0np0", "rx_bytes": 9}]


def test_a_cache_that_keeps_filling_up_gives_threads_the_right_rows():
    def check(batch):
        ports = range(batch * 300, batch * 300 + 3_000)
        text = "".join(f'drops{{device="d",port="{port}"}} {port}\n' for port in ports)
        frame = read(text, "prometheus", options={"cached_series": 4_000}).records["ports"]
        return frame.select("port", "drops").sort("drops").rows() == [(str(port), port) for port in ports]

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(check, range(12)))
