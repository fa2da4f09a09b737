"""Each fast path gives what its plain parser gives, whatever the lines look like."""

import json
import random
import struct

import cramjam
import pytest

from tailwatch_pipelines.errors import InputError
from tailwatch_pipelines.formats.counters import line_columns, prometheus_text, readings, write_columns
from tailwatch_pipelines.formats.counters.gnmic import decode_gnmic
from tailwatch_pipelines.formats.counters.line_protocol import decode_line_protocol
from tailwatch_pipelines.formats.counters.prometheus_text import decode_prometheus_text
from tailwatch_pipelines.formats.counters.remote_write import decode_remote_write
from tailwatch_pipelines.formats.counters.spans import Lines
from tailwatch_pipelines.formats.counters.telegraf_json import decode_telegraf_json
from tests.support.counters import context, rows, write_request

SEEDS = range(60)
STALE = struct.unpack("<d", struct.pack("<Q", 0x7FF0000000000002))[0]
NUMBERS = ["0", "7", "18446744073709551615", "9007199254740993", "1.5e+012", "2.5", "-3", "+4", "1e999", ".5", "007"]
NOISE = [*' ,="\\{}#:[]\t\ré', "\\\\", "  ", "i", "# {", "-", "\x00"]


def outcome(decode, data, fast):
    try:
        decoded = decode(data, context(), fast=fast)
    except InputError:
        return "refused"
    return {
        "rows": {record: rows(decoded, record, times=True) for record in decoded.records},
        "rejects": sorted((reject.line or 0, reject.reason, reject.raw) for reject in decoded.rejects),
        "account": (decoded.skipped, decoded.understood, sorted(decoded.warnings), decoded.stamped),
    }


def damaged(text, draw):
    if draw.random() < 0.6:
        return text
    at = draw.randrange(len(text) + 1)
    return text[:at] + draw.choice(["", *NOISE]) + text[at + draw.choice([0, 0, 1, 3]) :]


def point(draw):
    head = draw.choice(["ports", "ports", "ifcounters", r"my\ counters", "gpus", "timings"])
    tags = draw.choice(
        [",device=a,port=p1", r",device=a\ b,port=p\,2", r",device=b,port=p\=,queue=3", ",source=é,name=e", "",
         ",host=n1,gpu=0", ",job=j,name=step", r",device=a\\,port=p"]
    )  # fmt: skip
    names = ["tx_bytes", "in_octets", "oper_status", "link_up", "speed_gbps", "util", "duration_us", r"a\ b"]
    values = [*NUMBERS, "5i", "6u", "-2i", "true", "F", '"UP"', '"12"', '"a b,c=d"', r'"q\"q"', '""', "NaN", "1.5i"]
    fields = ",".join(f"{name}={draw.choice(values)}" for name in draw.sample(names, draw.randint(1, 3)))
    time = draw.choice([" 1750000000000000000", " 1750000001", "", " -5", " 99999999999999999999", " 0"])
    return f"{head}{tags} {fields}{time}"


def exposition_line(draw):
    name = draw.choice(["tx_bytes", "ports_drops_total", "node_network_up", "DCGM_FI_DEV_GPU_UTIL", "other"])
    labels = draw.choice(
        ['{device="a",port="p"}', '{device="a b", port="}{",}', r'{device="a\"",port="\\\n"}', '{gpu="0",Hostname="é"}',
         "", "{}", ' {device="a",port="# {"}']
    )  # fmt: skip
    value = draw.choice([*NUMBERS, "NaN", "+Inf", "ERROR - FAILED TO CONVERT TO STRING"])
    time = draw.choice(["", " 1750000000000", " 1750000000.5", " -1", ' # {trace="a"} 1', "  1750000001000"])
    return draw.choice([f"{name}{labels} {value}{time}"] * 8 + ["# HELP x a {b} c", ""])


def message(draw, values_key):
    values = [0, 7, 2**64 - 1, 1.5, -1, "12", "UP", 'a"b', "a, b", "x:{", "", None, True, {"in-octets": 4}, [1], "é"]
    names = ["/a/in-octets", "out_octets", "state/oper-status", "x y", "counters", "tx_bytes"]
    event = {
        "name": draw.choice(["s", "ports"]),
        "timestamp": draw.choice([1750000000000000000, 1750000001, 1750000002.5, "1750000003000", -1, None]),
        "tags": draw.choice([{"source": "a:1", "name": "e1"}, {"device": 'é"', "port": 4}, {}, None]),
        values_key: {name: draw.choice(values) for name in draw.sample(names, draw.randint(0, 3))},
    }
    separators = draw.choice([(",", ":"), (", ", ": "), (" ,", " : ")])
    return json.dumps(draw.choice([event, [event, event]]), separators=separators, ensure_ascii=draw.random() < 0.5)


TEXT_FORMATS = {
    "line-protocol": (decode_line_protocol, point),
    "prometheus": (decode_prometheus_text, exposition_line),
    "gnmic": (decode_gnmic, lambda draw: message(draw, "values")),
    "telegraf-json": (decode_telegraf_json, lambda draw: message(draw, "fields")),
}


@pytest.mark.parametrize(("decode", "line"), TEXT_FORMATS.values(), ids=TEXT_FORMATS)
def test_text_formats(decode, line):
    accepted = 0
    for seed in SEEDS:
        draw = random.Random(seed)
        data = "\n".join(damaged(line(draw), draw) for _ in range(draw.choice([1, 3, 40]))).encode()
        fast = outcome(decode, data, fast=True)
        assert fast == outcome(decode, data, fast=False), data
        accepted += len(fast["rows"].get("ports", ()))
    assert accepted > 20


def random_series(draw):
    labels = {
        "__name__": draw.choice(["tx_bytes", "rx_bytes", "DCGM_FI_DEV_GPU_UTIL", "other"]),
        **draw.choice([{"device": "a", "port": f"p{draw.randrange(200)}"}, {"Hostname": "é", "gpu": "1"}, {}]),
        **draw.choice([{}, {}, {"note": "x" * draw.choice([0, 120, 300])}]),
    }
    times = [1750000000000 + draw.randrange(10**9) for _ in range(draw.choice([1, 1, 1, 0, 3]))]
    return labels, [(time, draw.choice([0.0, 5.0, 2.0**60, -1.0, STALE, 0.5])) for time in times]


@pytest.mark.parametrize("version", [1, 2])
def test_remote_write(version):
    def decode(body, context, fast):
        return decode_remote_write(body, context, version, fast)

    for seed in SEEDS:
        draw = random.Random(seed)
        series = [random_series(draw) for _ in range(draw.choice([1, 5, 150]))]
        series += draw.choice([[], [], [({"device": "a"}, [(1, 1.0)])], [({"__name__": "tx_bytes"}, [(-1, 1.0)])]])
        body = write_request(series, version)
        assert outcome(decode, body, fast=True) == outcome(decode, body, fast=False), seed


def test_ordinary_input_takes_the_fast_path():
    points = b'ports,device=a\\ b,port=p tx_bytes=1i,rx_power_dbm=-1.5 17\nx,name=e oper_status="UP",up=true\n'
    assert not len(line_columns.cut_points(Lines(points), None)[1])
    scrape = b'# HELP a b\na{model="NVIDIA H100"} 1.5e+09\nb 2\nc{} 3 1750000000000\n'
    assert not len(prometheus_text.cut_samples(Lines(scrape))[1])
    series = [({"__name__": "a", "UUID": "u" * 200}, [(1750000000000, 0.0), (1750000001000, 1.0)])] * 2
    for version in (1, 2):
        data = bytes(cramjam.snappy.decompress_raw(write_request(series, version)))
        assert len(write_columns.read_columns(data, version)[0]) == 4


@pytest.mark.parametrize(("decode", "line"), TEXT_FORMATS.values(), ids=TEXT_FORMATS)
def test_the_size_of_blocks_changes_nothing(decode, line, monkeypatch):
    draw = random.Random(1)
    data = "\n".join(damaged(line(draw), draw) for _ in range(80)).encode()
    whole = outcome(decode, data, fast=True)
    monkeypatch.setattr(readings, "BLOCK_BYTES", 500)
    assert outcome(decode, data, fast=True) == whole
