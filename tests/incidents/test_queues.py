import polars as pl
import pytest

from tailwatch_pipelines.incidents.queues import whole_ports
from tests.incidents.clusters import during, events_of, incidents_of, port, ring, stack


@pytest.mark.parametrize(
    ("metric", "by_queue", "total"),
    [
        ("drops", {None: 10, "3": 7, "0": 3}, 10),
        ("drops", {None: 10, "3": 10, "rx": 4, "3/wred": 2, "0/wred": 1}, 17),
        ("drops", {"3": 7, "0": 3, "rx": 4, "3/rx": 4}, 14),
        ("drops", {None: 10, "UC3": 10, "phy": 10, "kernel": 10, "driver": 10}, 10),
        ("retransmits", {None: 1, "timeout": 5, "adaptive": 2}, 8),
        ("crc_errors", {None: 5, "fcs": 5}, 5),
        ("crc_errors", {"driver": 5, "fcs": 5}, 5),
        ("pause_rx_frames", {"3": 5, "4": 1, "global": 6}, 6),
        ("pause_rx_us", {"3": 5, "4": 2}, 5),
        ("ecn_marked", {"rx": 9}, None),
        ("ecn_marked", {"3": 2, "rx": 9}, 2),
    ],
)
def test_each_packet_counts_once(metric, by_queue, total):
    rows = pl.DataFrame({"port": "p", "queue": list(by_queue), metric: list(map(float, by_queue.values()))})
    assert whole_ports(rows, ["port"], [metric], [])[metric].to_list() == [total]


def test_marks_that_a_nic_received_are_not_its_own():
    marks = port("store", "data0", 300, queue="rx", ecn_marked=during(180, 240, 3e5))
    traffic = port("store", "data0", 300, tx_bytes=during(180, 240, 1.2e10, 4e9), gauges={"speed_gbps": lambda _: 400})
    ports = stack(marks, traffic)
    collectives = ring("abcd", 300, transfer=during(180, 240, 0.5, 0.2))
    (incident,) = incidents_of({"collectives": collectives, "ports": ports})
    (event,) = events_of({"ports": ports})
    assert (incident.cause, incident.culprits) == ("unexplained", [])
    assert event.summary == "store data0 (rx) received 250,000 packets a second that a switch upstream had marked"


def test_drops_on_the_way_in_do_not_hide_those_on_the_way_out():
    ports = [port("leaf", "p", 200, queue=queue, drops=40) for queue in (None, "rx")]
    assert {event.queue for event in events_of({"ports": stack(*ports)})} == {None, "rx"}
