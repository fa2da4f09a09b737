import pytest

from tailwatch.store.journal import Place
from tailwatch_pipelines.incidents.results import Culprit
from tests.alerts.bench import LINK, finding


def test_a_harmful_event_waits_for_its_incident_then_pages_and_resolves_after_a_hold(bench):
    bench.hear("leaf1")
    event = bench.event("leaf1")
    [alert] = bench.put("events", event, bench.event("leaf9", kind="ecn_burst", harmful=False))
    assert (alert.title, alert.state) == ("Link down on leaf1 swp1", "firing")
    bench.run(90, "leaf1")
    assert bench.told() == []
    bench.run(60, "leaf1")
    assert bench.told() == ["firing"]
    bench.put("events", event.model_copy(update={"end": bench.clock()}))
    assert bench.run(240, "leaf1")[0].state == "firing"
    assert bench.run(120, "leaf1")[0].state == "resolved"
    assert bench.told() == ["firing", "resolved"]


def test_a_storm_on_500_ports_is_one_page(bench):
    bench.hear("leaf0")
    for wave in range(5):
        bench.put("events", *(bench.event(f"leaf{wave}", f"swp{port}", "pfc_watchdog") for port in range(100)))
        bench.run(30, "leaf0")
    [alert] = bench.run(120, "leaf0")
    assert (len(alert.members), len(alert.evidence)) == (500, 12)
    assert bench.told() == ["firing"]


def test_both_ends_and_every_flap_of_a_link_share_an_alert_but_a_later_fault_does_not(bench):
    bench.describe("links", LINK)
    bench.hear("leaf1")
    flaps = [bench.event("leaf1", age=age, id=f"flap{age}", end=bench.ago(age - 5)) for age in (2000, 1800, 1600)]
    far_end = bench.event("node1", "mlx5_0", "link_errors", 1500, end=bench.ago(1400))
    link, other = bench.put("events", *flaps, far_end, bench.event("leaf5", age=1000))
    assert (len(link.members), link.places, link.state) == (4, [["leaf1", "node1"]], "resolved")
    assert other.places == [["leaf5"]]


def test_events_that_an_incident_accounts_for_have_no_alert_but_a_bystander_does(bench):
    bench.hear("leaf2")
    origin, victim = bench.event("leaf2", "swp7", "link_errors", 90), bench.event("spine1", kind="pfc_watchdog", age=80)
    assert len(bench.put("events", origin, victim, bench.event("leaf9", age=85))) == 3
    bench.clock.advance(seconds=1)
    bench.put("incidents", bench.incident())
    bench.run(180, "leaf2")
    assert [notice.alert.places for notice in bench.notices()] == [[["node7", "leaf2"]], [["leaf9"]]]
    assert len(bench.alerts()) == 2


def test_an_open_storm_accounts_for_switches_pauses_but_not_for_those_of_another_host(bench):
    bench.describe("links", *(LINK | {"a_port": f"swp{n}", "b_device": f"node{n}"} for n in (1, 2, 7)))
    incident = bench.incident()
    incident.culprits.append(Culprit(device="node2", port="mlx5_0", role="suspect"))
    bench.put("incidents", incident)
    storms = [("leaf1", "swp9"), *((f"node{n}", "mlx5_0") for n in (1, 2, 7))]
    alerts = bench.put("events", *(bench.event(*place, "pause_storm") for place in storms))
    assert [alert.places for alert in alerts if alert.kind == "port"] == [[["leaf1", "node1"], ["leaf1", "node2"]]]


@pytest.mark.parametrize("is_over", [True, False])
def test_a_storm_whose_data_comes_back_is_not_sent_before_it_can_have_been_cleared(bench, is_over):
    storm = bench.event("node7", "mlx5_0", "pause_storm", age=90)
    bench.hear("node7")
    bench.put("incidents", bench.incident(end=bench.clock()))
    bench.put("events", storm)
    bench.run(360, "leaf1")
    bench.run(150, "leaf1", "node7")
    assert bench.told() == []
    bench.put("events", storm.model_copy(update={"end": bench.ago(500) if is_over else None}))
    bench.run(90, "leaf1", "node7")
    assert bench.told() == ["firing"] * (not is_over)


def test_a_link_that_stays_dead_after_its_incident_gets_an_alert_of_its_own(bench):
    bench.hear("leaf2")
    bench.put("incidents", bench.incident(cause="link_down", end=bench.clock()))
    bench.put("events", bench.event("leaf2", "swp7", age=90))
    assert [alert.kind for alert in bench.run(240, "leaf2")] == ["incident"]
    bench.run(120, "leaf2")
    assert [notice.alert.title for notice in bench.notices()] == ["Link down on leaf2 swp7"]


def test_an_event_that_late_data_withdraws_takes_its_unsent_alert_along(bench):
    [alert] = bench.put("events", bench.event("leaf1", age=9000, end=bench.ago(8000)))
    bench.run(60)
    bench.store.results.delete("events", alert.members)
    assert bench.turn() == []


def test_findings_share_an_alert_by_check_and_a_later_one_is_not_hidden_among_them(bench):
    bench.hear("leaf1")
    alerts = bench.put("findings", *(finding(f"leaf{n}") for n in range(40)), finding("node3", "rail"))
    assert sorted((alert.cause, len(alert.members)) for alert in alerts) == [("mtu", 40), ("rail", 1)]
    bench.run(300, "leaf1")
    assert len(bench.put("findings", finding("spine1"))) == 3
    bench.store.results.delete("findings", ["rail-node3", "mtu-leaf0"])
    states = sorted((alert.cause, alert.state, len(alert.members)) for alert in bench.turn())
    assert states == [("mtu", "firing", 1), ("mtu", "firing", 39), ("rail", "resolved", 1)]
    assert bench.told() == ["firing", "firing", "firing", "resolved"]


def test_findings_are_not_sent_until_the_fabric_reports_current_data(bench):
    bench.put("findings", finding("leaf1"))
    bench.hear("leaf1", lag=86_400)
    bench.run(60)
    assert bench.told() == []
    bench.run(30, "leaf1")
    assert bench.told() == ["firing"]


def test_an_old_event_is_not_sent_however_its_source_spells_the_device(bench):
    bench.describe("links", LINK)
    bench.hear("leaf1.dc.example", lag=86_400)
    bench.hear("spine1")
    [name] = set(bench.service.history().read("links")["a_device"])
    assert name != "leaf1.dc.example"
    bench.put("events", bench.event(name, age=86_500))
    assert [(alert.state, alert.live) for alert in bench.run(60, "spine1")] == [("firing", False)]


def test_a_ports_alert_waits_for_an_incident_analysis_that_is_behind(bench):
    bench.hear("leaf1")
    bench.store.journal.advance("incidents", Place(watermark=bench.clock()))
    bench.put("events", bench.event("leaf1"))
    bench.run(180, "leaf1")
    assert bench.told() == []
    bench.store.journal.advance("incidents", Place(watermark=bench.clock()))
    bench.turn()
    assert bench.told() == ["firing"]
