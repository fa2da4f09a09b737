from tailwatch_pipelines.fabric.cabling import cabling_at, vanished
from tests.reports.rows import at, frame, link


def peers(links, seconds):
    ends = cabling_at(frame("links", links), at(seconds)).filter(device="n1")
    return dict(ends.select("port", "peer_device").rows())


def seen(*ends, time):
    return link(*ends, origin="seen", time=time)


def test_each_time_has_its_own_cabling():
    links = [link("n1", "a", "old", "1", time=10), link("new", "1", "n1", "a", time=20)]
    assert [peers(links, t) for t in (5, 15, 25)] == [{}, {"a": "old"}, {"a": "new"}]


def test_a_link_ends_when_its_far_port_is_reused():
    assert peers([link("n1", "a", "leaf", "1"), link("n2", "a", "leaf", "1", time=10)], 20) == {}


def test_discovery_overrules_the_plan_which_still_gives_the_rail():
    links = [link("n1", "a", "leaf", "1", rail="3"), link("n1", "b", "leaf", "2", time=20)]
    links += [seen("leaf", "1", "n1", "a", time=10), seen("other", "2", "n1", "b", time=10)]
    ends = cabling_at(frame("links", links), at(30)).filter(device="n1")
    assert ends.select("peer_device", "rail").rows() == [("leaf", "3"), ("other", None)]


def test_only_the_first_discovery_holds_for_older_data():
    links = [seen("n1", "a", "old", "1", time=100), seen("n1", "a", "new", "1", time=200)]
    links.append(seen("n1", "b", "added", "1", time=200))
    assert peers(links, 0) == {"a": "old"}
    assert peers(links, 200) == {"a": "new", "b": "added"}


def test_a_dated_link_beats_a_discovery_from_later():
    links = [link("n1", "a", "then", "1", time=0), seen("n1", "a", "now", "1", time=100)]
    assert [peers(links, t) for t in (50, 100)] == [{"a": "then"}, {"a": "now"}]


def test_a_link_vanishes_from_a_full_listing_but_not_from_a_single_report():
    first = [seen("leaf", str(n), f"n{n}", "a", time=0) for n in range(4)]
    again = [seen("leaf", str(n), f"n{n}", "a", time=10) for n in range(3)]
    assert set(vanished(frame("links", first + again), at(20))["device"]) == {"leaf", "n3"}
    assert vanished(frame("links", first + again[:1]), at(20)).is_empty()


def test_what_the_hosts_see_later_does_not_make_a_leafs_uplink_vanish():
    leaf = [seen("leaf", str(n), f"n{n}", "a", time=0) for n in range(4)] + [seen("leaf", "9", "spine", "1", time=0)]
    hosts = [seen(f"n{n}", "a", "leaf", str(n), time=10) for n in range(4)]
    assert vanished(frame("links", leaf + hosts), at(20)).is_empty()


def test_of_two_plans_for_one_link_the_later_row_holds_from_either_end():
    old = [link(f"n{n}", "a", "leaf", str(n), speed_gbps=200) for n in range(60)]
    new = [link(f"n{n}", "a", "leaf", str(n), speed_gbps=400) for n in range(30)]
    new += [link("leaf", str(n), f"n{n}", "a", speed_gbps=400) for n in range(30, 60)]
    assert set(cabling_at(frame("links", old + new), at(0))["speed_gbps"]) == {400}
