"""Whatever the bytes, a decoder gives rows, rejects or an InputError."""

import random
from pathlib import Path

import cramjam
import pytest

from tailwatch_pipelines.errors import InputError, LimitError
from tailwatch_pipelines.formats.base import Limits
from tailwatch_pipelines.formats.counters import FORMATS
from tailwatch_pipelines.records import RECORDS
from tests.support.counters import context, read, rows, write_request

SAMPLES = Path(__file__).parents[1] / "samples"
ROUNDS = 150
PIECES = [
    b"", b"\n", b'"', b"\\", b"{", b"}", b"[", b"]", b",", b" ", b"=", b":", b"\xff", b"\x00", b"null", b"-", b"1e999",
    b"9" * 25, b'"\\ud800"', b"{}", b"[]", b"\x80\x80\x80", b"true", b"\n\n", "²".encode(), b"\r",
]  # fmt: skip


def mutated(data, draw):
    for _ in range(draw.choice([1, 1, 2, 6])):
        at, other = draw.randrange(len(data) + 1), draw.randrange(len(data) + 1)
        piece = draw.choice([*PIECES, bytes([draw.randrange(256)]), data[other : other + 30]])
        data = data[:at] + piece + data[at + draw.choice([0, len(piece), len(piece), 1, 9, 10_000]) :]
    return data


@pytest.mark.parametrize("format", FORMATS, ids=lambda format: format.name)
def test_damaged_samples(format):
    sample, draw = next(SAMPLES.glob(f"{format.name}.*")).read_bytes(), random.Random(format.name)
    second = write_request([({"__name__": "tx_bytes", "device": "a", "port": "p"}, [(1750000000000, 1.0)])] * 2, 2)
    for _ in range(ROUNDS):
        data = mutated(sample, draw)
        if format.name == "remote-write" and draw.random() < 0.9:
            inner = bytes(cramjam.snappy.decompress_raw(draw.choice([sample, second])))
            data = bytes(cramjam.snappy.compress_raw(mutated(inner, draw)))
        format.detect(data)
        try:
            decoded = format.decode(data, context())
        except InputError:
            continue
        for name, frame in decoded.records.items():
            assert frame.schema == dict(RECORDS[name].schema), data
            assert not any(frame[column].has_nulls() for column in RECORDS[name].required), data


@pytest.mark.parametrize(
    ("format", "good", "bad", "cause"),
    [
        ("line-protocol", "ports,device=a,port=p drops=1i", "ports,device=a,port=p drops=x", "'drops=x' is not field"),
        ("line-protocol", "ports,device=a,port=p drops=1i", "ports,device=a,port=q drops=-1i,mtu=9i", "cannot be '-1'"),
        ("line-protocol", "ports,device=a,port=p drops=1i", "ports,device=a drops=1i", "names no port"),
        ("line-protocol", "ports,device=a,port=p drops=1i", "ports,device=a,port=q drops=1i noon", "is not a time"),
        ("line-protocol", "ports,device=a,port=p drops=1i", "gpus,host=a,gpu=0 util=97", "ratio from 0 to 1"),
        ("prometheus", 'drops{device="a",port="p"} 1', 'drops{device="a",port="q"} many', "is not a number"),
        ("prometheus", 'drops{device="a",port="p"} 1', 'drops{device=a,port="q"} 1', "has labels that are not"),
        ("gnmic-event", '{"tags":{"source":"a","port":"p"},"values":{"drops":1}}', '{"tags":{"sou', "not a readable"),
        (
            "telegraf-json",
            '{"tags":{"source":"a","port":"p"},"fields":{"drops":1}}',
            '{"tags":{"source":"a","port":"q"},"fields":{"drops":1},"timestamp":"noon"}',
            "its time",
        ),
    ],
)
def test_a_bad_line_is_set_aside_and_the_rest_is_kept(format, good, bad, cause):
    decoded = read(f"{good}\n{bad}\n{good}\n", format, line_offset=100)
    assert rows(decoded) == [{"device": "a", "port": "p", "drops": 1}]
    (reject,) = decoded.rejects
    assert (reject.line, cause in reject.reason) == (102, True), reject
    with pytest.raises(InputError, match="line 1"):
        read(reject.raw, format)


def test_rejects_past_the_listed_ones_are_counted():
    decoded = read("ports,device=a,port=p drops=1i\n" + "ports,device=a,port=p drops=-1i\n" * 1_500)
    assert (len(decoded.rejects), decoded.rejected, decoded.accepted) == (1_000, 1_500, 1)


def test_a_snappy_bomb_is_refused_before_it_is_unpacked():
    with pytest.raises(LimitError, match="limit of 1,000 bytes"):
        read(bytes(cramjam.snappy.compress_raw(bytes(5_000))), "remote-write", limits=Limits(max_bytes=1_000))


def test_too_many_names_are_refused():
    with pytest.raises(LimitError, match="different names"):
        read("m " + ",".join(f"f{number}=1" for number in range(200_001)), "line-protocol")
