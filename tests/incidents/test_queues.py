from tests.incidents.clusters import during, events_of, incidents_of, port, ring, stack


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
