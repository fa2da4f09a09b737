"""Faults that users of other tools have reported, each with an input of our own."""

import itertools
import json
from datetime import UTC, datetime

import polars as pl
import pytest

from tailwatch_pipelines.formats.base import combine
from tailwatch_pipelines.signals.ports import queue_signals
from tests.support.counters import read, rows, write_request

START = 1_750_000_000


def increases(decoded, counter):
    return queue_signals(decoded.records["ports"])[counter].to_list()


def scrapes(series, values, every_ms=1_000):
    return "".join(f"{series} {value} {START * 1000 + every_ms * step}\n" for step, value in enumerate(values))


def event(second, **values):
    return {"timestamp": (START + second) * 10**9, "tags": {"source": "leaf", "interface_name": "e1"}, "values": values}


def test_impossible_gpu_values_are_dropped_and_counted_not_clamped():
    labels = '{gpu="0",Hostname="n1"}'
    decoded = read(
        scrapes(f"DCGM_FI_DEV_GPU_UTIL{labels}", [97, 4294967295, 98, 4100])
        + scrapes(f"DCGM_FI_PROF_SM_ACTIVE{labels}", [140737488355328])
        + scrapes(f"DCGM_FI_DEV_GPU_TEMP{labels}", [9223372036854775792, 2147483632])
    )
    gpus = decoded.records["gpus"]
    assert gpus["util"].mean() == pytest.approx(0.975)
    assert (gpus["sm_active"].count(), gpus["temp_c"].count(), sum(decoded.skipped.values())) == (0, 0, 5)


def test_a_renamed_host_label_continues_the_series():
    decoded = read(
        f'DCGM_FI_DEV_GPU_UTIL{{gpu="0",UUID="GPU-a",Hostname="n1"}} 50 {START}000\n'
        f'DCGM_FI_DEV_GPU_UTIL{{gpu="0",UUID="GPU-a",hostname="n1"}} 60 {START + 30}000\n'
    )
    assert decoded.records["gpus"].select("host", "gpu", "uuid").unique().rows() == [("n1", 0, "GPU-a")]
    assert not decoded.warnings


def test_gpus_of_two_hosts_called_localhost_stay_apart():
    lines = [f'DCGM_FI_DEV_GPU_UTIL{{gpu="0",UUID="GPU-{uuid}",Hostname="localhost"}} 50\n' for uuid in "ab"]
    decoded = read("".join(lines))
    assert decoded.records["gpus"]["host"].n_unique() == 2
    assert "localhost" in decoded.warnings[0]


@pytest.mark.parametrize("name", ["localhost", "dcgm-exporter-x7k2p", "3f2a9c01b7de"])
def test_a_host_label_that_names_no_node_gives_way_to_the_scrape_target(name):
    scraped = read(f'DCGM_FI_DEV_GPU_UTIL{{gpu="0",UUID="GPU-a",Hostname="{name}"}} 50', device="n1")
    written = read(f'DCGM_FI_DEV_GPU_UTIL{{gpu="0",UUID="GPU-a",Hostname="{name}",instance="n1:9400"}} 50')
    assert [rows(decoded, "gpus")[0]["host"] for decoded in (scraped, written)] == ["n1", "n1"]


def test_infiniband_words_are_scaled_once_for_each_source():
    raw = "".join(
        f"infiniband,host=n1,device=mlx5_0,port=1 port_xmit_data={step * 10**9}i {START + step}\n" for step in (0, 1)
    )
    name = 'node_infiniband_port_data_transmitted_bytes_total{instance="n1:9100",device="mlx5_0",port="1"}'
    scaled = f"{name} 8e9 {START + 2}000\n{name} 12e9 {START + 3}000\n"
    assert increases(combine([read(raw), read(scaled)]), "tx_bytes") == [None, 4e9, 4e9, 4e9]


def test_a_saturated_counter_has_no_rate():
    series = 'infiniband_portxmitwait_total{local_guid="0x1",local_name="sw",local_port="2"}'
    decoded = read(scrapes(series, [4294967000, *["4.294967295e+09"] * 3]))
    assert increases(decoded, "xmit_wait")[2:] == [None, None]


def test_a_reset_is_no_negative_rate_and_no_wrap():
    lines = (json.dumps(event(at, SAI_PORT_STAT_PFC_3_RX_PKTS=str(n))) for at, n in enumerate([9000, 9100, 12, 40]))
    rates = queue_signals(read("\n".join(lines)).records["ports"])
    assert rates.select("pause_rx_frames", "reset").rows() == [(None, False), (100, False), (12, True), (28, False)]


def test_ecn_that_is_not_collected_is_not_zero_and_a_watermark_is_a_peak():
    dump = {
        "Ethernet0": {"SAI_PORT_STAT_PFC_3_RX_PKTS": "5"},
        "Ethernet0:3": {"SAI_QUEUE_STAT_SHARED_WATERMARK_BYTES": "64"},
    }
    assert rows(read(json.dumps(dump), device="leaf")) == [
        {"device": "leaf", "port": "Ethernet0", "queue": "3", "pause_rx_frames": 5, "queue_peak_bytes": 64}
    ]


def test_pause_time_is_divided_by_the_time_that_really_passed():
    series = 'node_ethtool_received_prio3_pause_duration{instance="n1",device="eth0"}'
    rates = queue_signals(read(scrapes(series, [1_000, 181_000], every_ms=900)).records["ports"])
    assert rates["pause_rx_us"][1] / 1e6 / rates["pause_rx_us_seconds"][1] == pytest.approx(0.2)


@pytest.mark.parametrize("time", [1747940055, 1747940055148, 1747940055148000, 1747940055148000000, 1747940055.148])
def test_times_in_any_unit_land_on_the_same_second(time):
    for values in ("fields", "values"):
        message = {"timestamp": time, "tags": {"source": "leaf", "name": "e1"}, values: {"in_octets": 1}}
        (row,) = rows(read(json.dumps(message)), times=True)
        assert row["time"].replace(microsecond=0) == datetime(2025, 5, 22, 18, 54, 15, tzinfo=UTC)


def test_samples_that_share_a_second_are_kept_with_a_warning():
    message = '{"fields":{"in_octets":%d},"name":"m","tags":{"source":"leaf","name":"e1"},"timestamp":1747940055}\n'
    decoded = read("".join(message % value for value in range(10)))
    assert sorted(decoded.records["ports"]["rx_bytes"]) == list(range(10))
    assert "json_timestamp_units" in decoded.warnings[0]


@pytest.mark.parametrize("shape", [lambda one: one, lambda one: [one]], ids=["objects", "arrays"])
def test_disorder_and_redelivery_give_the_answer_of_ordered_delivery(shape):
    decoded = read("\n".join(json.dumps(shape(event(second, in_octets=100 * second))) for second in (1, 3, 2, 2)))
    rates = queue_signals(decoded.records["ports"])
    assert rates.select("rx_bytes", "reset").rows() == [(None, False), (100, False), (100, False)]
    assert not decoded.warnings


@pytest.mark.parametrize(
    ("names", "labels"),
    [
        (("in_discards", "out_discards"), {"source": "leaf", "interface_name": "e1"}),
        (("in_fcs_errors", "in_crc_errors"), {"source": "leaf", "interface_name": "e1"}),
        (("packet_seq_err", "roce_adp_retrans"), {"host": "n1", "device": "mlx5_0", "port": "1"}),
        (
            ("node_ethtool_received_bytes_total", "node_ethtool_received_bytes_phy"),
            {"instance": "n1", "device": "eth0"},
        ),
    ],
)
@pytest.mark.parametrize("batch", [1, 2, 3, 8])
def test_two_counters_of_one_metric_never_share_a_series(names, labels, batch):
    series = [
        ({"__name__": name, **labels}, [((START + step) * 1000, float(base + step))])
        for step, (name, base) in itertools.product(range(4), zip(names, (5, 1_000_000), strict=True))
    ]
    decoded = combine([read(write_request(series[at : at + batch])) for at in range(0, len(series), batch)])
    rates = queue_signals(decoded.records["ports"])
    steps = rates.select(pl.selectors.by_name("drops", "crc_errors", "retransmits", "rx_bytes", require_all=False))
    assert steps.unpivot()["value"].drop_nulls().to_list() == [1] * 6


def test_counters_stay_exact_past_the_reach_of_floats():
    big = 2**64 - 3
    for text in (
        f"ports,device=a,port=p tx_bytes={big}u",
        f'tx_bytes{{device="a",port="p"}} {big}',
        json.dumps(event(0, out_octets=big)),
        json.dumps(event(0, out_octets=str(big))),
    ):
        assert rows(read(text))[0]["tx_bytes"] == big
