"""Saved answers of Prometheus' API, and snmp_exporter's series."""

import json

import pytest

from tailwatch_pipelines.errors import InputError
from tests.support.counters import read, rows

START = 1_767_225_600
PORT = {"device": "leaf1", "port": "swp1"}


def series(points, **labels):
    values = [[START + seconds, str(value)] for seconds, value in points]
    return {"metric": {"__name__": "tx_bytes", **PORT, **labels}, "values": values}


def answer(*result, kind="matrix", **said):
    return {"status": "success", "data": {"resultType": kind, "result": result}, **said}


def points(decoded):
    return [(row["time"].timestamp() - START, row["tx_bytes"]) for row in rows(decoded, times=True)]


@pytest.mark.parametrize("indent", [None, 2])
def test_ranges_and_instants_read_alike_however_they_are_saved(indent):
    instant = {"metric": {"__name__": "tx_bytes", **PORT}, "value": [START + 60, "9"]}
    documents = [answer(series([(0, 5), (15, "NaN"), (30.25, "7e0")]), series([])), answer(instant, kind="vector")]
    for text in (json.dumps(documents, indent=indent), "\n".join(json.dumps(one, indent=indent) for one in documents)):
        decoded = read(text)
        assert (decoded.format, decoded.rejected) == ("prometheus-api", 0)
        assert points(decoded) == [(0, 5), (30.25, 7), (60, 9)]


@pytest.mark.parametrize("text", [json.dumps(answer()), json.dumps(answer(series([]))), "[]"])
def test_an_empty_answer_has_no_rows(text):
    assert read(text, "prometheus-api").accepted == 0


def test_a_second_replica_only_fills_the_first_ones_outage():
    first = [(seconds, seconds) for seconds in (0, 30, 60, 360, 390)]
    second = [(seconds, seconds - 40) for seconds in range(45, 400, 30)]
    lone = series([(15, 1)], replica="b", port="swp2")
    decoded = read(json.dumps(answer(series(second, replica="b"), series(first, replica="a"), lone)))
    filled = [(seconds, seconds - 40) for seconds in (165, 195, 225, 255)]
    assert points(decoded) == sorted([*first, *filled, (15, 1)])


@pytest.mark.parametrize("said", [{"warnings": ["store down"]}, {"isPartial": True}])
def test_an_incomplete_answer_is_read_with_a_warning(said):
    decoded = read(json.dumps(answer(series([(0, 5)]), **said)))
    assert decoded.accepted == 1
    assert "incomplete" in decoded.warnings[0]


def test_the_result_of_a_function_is_explained():
    decoded = read(json.dumps(answer({"metric": PORT, "values": [[START, "1.5"]]})))
    assert decoded.accepted == 0
    assert "without rate()" in decoded.warnings[0]


def test_values_that_are_not_pairs_are_refused():
    with pytest.raises(InputError, match=r'not \[time, "value"\]'):
        read(json.dumps(answer({"metric": {"__name__": "tx_bytes", **PORT}, "values": [[START, "1", 2]]})))


def test_snmp_exporter():
    port = 'ifIndex="9",ifName="Ethernet8",ifDescr="Ethernet 8",instance="leaf1"'
    values = {
        "ifOperStatus": 7, "ifHighSpeed": 400_000, "ifMtu": 9100, "ifInErrors": 77, "ifOutDiscards": 12,
        "dot3StatsFCSErrors": 75, "dot3HCStatsFCSErrors": 2**32 + 75, "ieee8021PfcRequests": 5,
        "cpfcIfRequests": 2**32 + 5, "ieee8021PfcIndications": 6, "ifInDiscards": 3, "dot3InPauseFrames": 0,
    }  # fmt: skip
    lines = [f"{name}{{{port}}} {value}" for name, value in values.items()]
    lines += [
        f'cpfcIfPriorityRequests{{{port},cpfcIfPriorityValue="3"}} 4',
        f'aristaPfcPriorityIndications{{{port},aristaPfcPriorityIndex="3"}} 2',
    ]
    name = {"device": "leaf1", "port": "Ethernet8"}
    whole = {"link_up": 0, "speed_gbps": 400, "mtu": 9100, "rx_errors": 77, "drops": 12, "crc_errors": 2**32 + 75}
    assert rows(read("\n".join(lines))) == [
        {**name, **whole, "pause_tx_frames": 2**32 + 5, "pause_rx_frames": 6},
        {**name, "queue": "3", "pause_tx_frames": 4, "pause_rx_frames": 2},
        {**name, "queue": "global", "pause_rx_frames": 0},
        {**name, "queue": "rx", "drops": 3},
    ]
