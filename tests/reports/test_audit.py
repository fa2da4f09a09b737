import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tailwatch_pipelines.fabric.identity import IdentityOptions
from tailwatch_pipelines.history import ALWAYS, LATEST
from tailwatch_pipelines.reports.audit.links import priorities
from tailwatch_pipelines.reports.audit.port_states import port_states
from tailwatch_pipelines.reports.audit.report import audit
from tailwatch_pipelines.reports.thresholds import ReportThresholds
from tests.formats.reading import decode
from tests.reports.fabrics import NICS, cable, devices_of, fabric, ports_of, swap, without
from tests.reports.rows import history, link, sample, setting


def report(links, limits=None, **records):
    sent = history(links=links, **records)
    return audit(sent, port_states(sent, [ALWAYS]), LATEST, ReportThresholds(**limits or {}), IdentityOptions())


def found(links, limits=None, **records):
    return {(f.check, f.device, f.port) for f in report(links, limits, **records).findings}


def gauges(links, odd=None, **usual):
    return [sample(*port, **usual | (odd or {}).get(port, {})) for port in ports_of(links)]


def seen(links, time=0):
    return [row | {"origin": "seen", "time": time, "rail": None, "gpu": None} for row in links]


def renamed(links, hosts, names):
    for row in links:
        if row["a_device"] in hosts:
            row["a_port"] = names[NICS.index(row["a_port"])]
    return links


def anonymous(links):
    """The same cabling under names that say nothing."""
    devices = {name: f"d{n}" for n, name in enumerate(devices_of(links))}
    ports = {name: f"p{n}" for n, name in enumerate(sorted({port for _, port in ports_of(links)}))}
    return [{k: devices.get(v) or ports.get(v) or v for k, v in row.items()} for row in links], devices, ports


SWAPPED = {("rail", "gpu-0-1", "mlx5_3"), ("rail", "gpu-0-1", "mlx5_5")}


def swapped(links, **more):
    return swap(links, ("gpu-0-1", "mlx5_3"), ("gpu-0-1", "mlx5_5"), **more)


@given(st.integers(1, 3), st.integers(1, 6), st.integers(0, 4), st.integers(1, 4), st.booleans(), st.randoms())
def test_a_clean_fabric_of_any_shape_is_silent(units, hosts, spines, rails, declared, rng):
    links = fabric(units, hosts, spines, NICS[:rails], declared)
    links += [link("stor-1", "ens1", "leaf-0-0", "swp40", speed_gbps=100.0)]
    links = [
        row
        | {"a_device": row["b_device"], "a_port": row["b_port"], "b_device": row["a_device"], "b_port": row["a_port"]}
        if rng.random() < 0.5
        else row
        for row in links
    ]
    settings = [setting(d, "firmware", d.split("-")[0]) for d in devices_of(links)]
    settings += [setting(d, "pfc_priorities", "3") for d in devices_of(links)]
    assert found(links, ports=gauges(links, mtu=9000, link_up=1), settings=settings) == set()


@pytest.mark.parametrize("declared", [False, True])
@pytest.mark.parametrize("hosts", [3, 8])
def test_swapped_nics_are_on_the_wrong_rail(declared, hosts):
    assert found(swapped(fabric(hosts=hosts, declared=declared))) == SWAPPED


def test_a_swap_is_found_when_the_rail_column_describes_the_leaf():
    assert found(swapped(fabric(declared=True), columns=("b_device", "b_port", "rail"))) == SWAPPED


def test_a_swap_is_found_by_the_shape_of_the_cabling_alone():
    links, devices, ports = anonymous(swapped(fabric(hosts=6)))
    assert found(links) == {(check, devices[device], ports[port]) for check, device, port in SWAPPED}


def test_a_finding_names_both_ends_the_hardware_and_the_fix():
    links = fabric()
    cable(links, "gpu-0-1", "mlx5_3").update(b_device="leaf-0-2", b_port="swp9", rack="R7", cable="C-19", optic="DR4")
    finding = report(links).findings[0]
    assert (finding.peer_device, finding.peer_port, finding.rack) == ("leaf-0-2", "swp9", "R7")
    assert "rack R7, cable C-19, optic DR4" in finding.message
    assert finding.fix == "Move the cable to leaf-0-1."


def test_a_nic_on_the_wrong_plane():
    links = [link(f"n{h}", f"nic{h}{p}", f"leaf{p}", f"swp{h}", plane="AB"[p]) for h in range(4) for p in range(2)]
    assert found(links) == set()
    assert found(swap(links, ("n1", "nic10"), ("n1", "nic11"))) == {("rail", "n1", "nic10"), ("rail", "n1", "nic11")}


@pytest.mark.parametrize("others", [["gpu-0-5"], ["gpu-0-4", "gpu-0-5"], ["gpu-0-3", "gpu-0-4", "gpu-0-5"]])
def test_hosts_that_name_the_same_rails_otherwise_are_no_fault_and_hide_none(others):
    names = ("mlx5_0", "mlx5_1", "mlx5_4", "mlx5_5")
    assert found(renamed(fabric(hosts=6), others, names)) == set()
    links = swap(renamed(fabric(hosts=6), others, names), ("gpu-0-5", "mlx5_1"), ("gpu-0-5", "mlx5_4"))
    assert found(links) == {("rail", "gpu-0-5", "mlx5_1"), ("rail", "gpu-0-5", "mlx5_4")}


def test_management_hosts_and_unnamed_adapters_are_not_held_to_the_rails():
    extra = [link("ubuntu", f"mlx5_{n}", f"leaf-0-{n // 3 + 2}", "swp30", speed_gbps=100.0) for n in (0, 3)]
    extra += [link("0x00aa000000000001", "1", "leaf-1-0", "swp30", speed_gbps=400.0, a_kind="host")]
    extra += [link("ufm", "mlx5_0", "spine-0", "swp60", speed_gbps=100.0)]
    assert found(fabric(hosts=8) + extra) == set()


def test_fabrics_without_rails_have_no_wrong_ones():
    rng = random.Random(1)
    top_of_rack = [link(f"n{h}", nic, f"leaf{h // 4}", f"swp{h}{nic}") for h in range(8) for nic in NICS]
    scattered = [
        link(f"n{h}", nic, f"leaf{leaf}", f"swp{h}")
        for h in range(16)
        for nic, leaf in zip(NICS, rng.sample(range(4), 4), strict=True)
    ]
    assert found(top_of_rack) == found(scattered) == set()


def test_a_nic_on_the_right_rail_of_another_unit():
    links = swap(fabric(), ("gpu-0-1", "mlx5_3"), ("gpu-1-2", "mlx5_3"))
    assert found(links) == {("cabling", "gpu-0-1", "mlx5_3"), ("cabling", "gpu-1-2", "mlx5_3")}


def test_a_nic_without_a_link_and_a_whole_missing_leaf():
    assert found(without(fabric(), ("gpu-0-1", "mlx5_3"))) == {("cabling", "gpu-0-1", "mlx5_3")}
    [finding] = report([row for row in fabric(units=3) if "leaf-0-1" not in row.values()]).findings
    assert len(finding.devices) == 4 and "a whole leaf is missing" in finding.message


def test_seen_cabling_against_the_plan():
    plan = fabric(declared=True)
    assert found(plan + seen(fabric())) == set()
    crossed = swap(fabric(), ("gpu-0-1", "mlx5_0"), ("gpu-0-2", "mlx5_0"))
    assert found(plan + seen(crossed)) == {("cabling", "gpu-0-1", "mlx5_0"), ("cabling", "gpu-0-2", "mlx5_0")}
    assert found(plan + seen(without(fabric(), ("gpu-0-1", "mlx5_0")))) == {("cabling", "gpu-0-1", "mlx5_0")}
    extra = link("leaf-0-0", "swp40", "leaf-0-1", "swp40")
    assert found(plan + seen([*fabric(), extra])) == {("cabling", "leaf-0-0", "swp40")}


def test_one_switchs_lldp_with_mac_addresses_for_ports_contradicts_nothing():
    lldp = [link("leaf-0-0", f"swp{h}", f"GPU-0-{h}.example.com", f"0c:42:a1:00:00:0{h}") for h in range(4)]
    lldp += [row for row in fabric() if row["a_device"] == "leaf-0-0"]
    assert found(fabric() + seen(lldp)) == set()


def test_leaves_whose_own_lldp_was_not_collected_do_not_lack_uplinks():
    assert found(seen([row for row in fabric() if not row["a_device"].startswith("leaf-1")])) == set()


def test_border_leaves_have_a_design_of_their_own():
    border = [link(f"border{n}", f"swp{p}", f"spine-{p}", f"swp6{n}") for n in range(2) for p in range(2)]
    border += [link("gpu-9", nic, f"border{n}", "swp9") for n, nic in enumerate(NICS[:2])]
    assert found(fabric(units=3, nics=NICS[:2], speed_gbps=None) + border) == set()


def test_a_spine_with_fewer_uplinks_in_three_tiers():
    links = [link(f"n{p}{x}{h}", "mlx5_0", f"leaf{p}{x}", f"swp{h}") for p in range(3) for x in "ab" for h in range(2)]
    links += [
        link(f"leaf{p}{x}", f"swp5{s}", f"spine{p}{s}", f"swp{ord(x)}")
        for p in range(3)
        for x in "ab"
        for s in range(2)
    ]
    links += [
        link(f"spine{p}{s}", f"swp{c}", f"core{s}{c}", f"swp{p}") for p in range(3) for s in range(2) for c in range(2)
    ]
    assert found(links) == set()
    assert found(without(links, ("spine10", "swp1"))) == {("cabling", "spine10", None)}


def test_a_port_with_two_cables_at_once_but_not_one_after_the_other():
    second = link("gpu-0-0", "mlx5_0", "leaf-0-0", "swp9", speed_gbps=400.0)
    assert found([*fabric(), second]) == {("cabling", "gpu-0-0", "mlx5_0")}
    assert found([*fabric(), second | {"time": 10}]) == set()


def test_a_leaf_with_fewer_uplinks():
    short = without(fabric(), ("leaf-1-2", "swp51"))
    expected = {("cabling", "leaf-1-2", None), ("oversubscription", "leaf-1-2", None)}
    assert found(short) == expected
    assert report(short).findings[0].peer_device == "spine-1"
    assert found(seen(fabric()) + seen(short, time=60)) == expected
    assert found(without(fabric(), *(("leaf-1-2", f"swp5{s}") for s in range(4)))) == {("cabling", "leaf-1-2", None)}


@pytest.mark.parametrize(("down_for", "missing"), [(60, False), (600, True)])
def test_an_uplink_that_stays_down_is_missing(down_for, missing):
    ports = [sample("spine-1", "swp0", 0, link_up=1), sample("spine-1", "swp0", down_for, link_up=0, speed_gbps=0.0)]
    assert (("cabling", "leaf-0-0", None) in found(fabric(), ports=ports)) == missing


def test_uplinks_bunched_on_one_spine():
    links = fabric()
    cable(links, "leaf-0-0", "swp50").update(b_device="spine-1", b_port="swp40")
    assert found(links) == {("cabling", "leaf-0-0", None)}


def test_half_as_many_uplinks_at_twice_the_speed_are_no_fault():
    links = without(fabric(), ("leaf-0-0", "swp50"), ("leaf-0-0", "swp51"))
    for port in ("swp52", "swp53"):
        cable(links, "leaf-0-0", port)["speed_gbps"] = 800.0
    assert found(links) == set()


def test_oversubscription_now_and_after_a_failure():
    links = [
        *fabric(units=1, hosts=6, spines=2, nics=NICS[:2]),
        link("leaf-0-0", "swp60", "spine-0", "swp60", speed_gbps=400.0),
    ]
    leaf = report(links).leaves[0]
    assert (leaf.oversubscription, leaf.after_link_failure, leaf.after_spine_failure) == (2, 3, 6)
    assert leaf.worst_spine == "spine-0"
    assert report(fabric(spines=1)).leaves[0].after_spine_failure is None


def test_oversubscription_against_siblings_and_against_limits():
    crowded = fabric(units=4, nics=NICS[:1]) + [
        link(f"gpu-9-{h}", "mlx5_0", "leaf-0-0", f"swp2{h}", speed_gbps=400.0) for h in range(3)
    ]
    assert found(crowded) == {("oversubscription", "leaf-0-0", None)}
    assert found(crowded, {"max_oversubscription": 2}) == set()
    assert len(found(fabric(hosts=8), {"max_oversubscription": 1.5})) == 8
    assert len(found(fabric(), {"max_oversubscription_after_failure": 1.2})) == 8


@pytest.mark.parametrize("port", [("gpu-0-1", "mlx5_3"), ("leaf-0-1", "swp1"), ("spine-2", "swp3")])
@pytest.mark.parametrize("planned_gbps", [400.0, None])
def test_a_port_that_negotiated_less(port, planned_gbps):
    links = fabric(hosts=3, speed_gbps=planned_gbps)
    assert found(links, ports=gauges(links, {port: {"speed_gbps": 200.0}}, speed_gbps=400.0)) == {("speed", *port)}


def test_only_the_latest_speed_counts():
    ports = [sample("gpu-0-1", "mlx5_3", time, speed_gbps=speed) for time, speed in ((900, 400.0), (0, 100.0))]
    assert found(fabric(), ports=ports) == set()


def test_a_slow_or_narrow_link_in_the_cabling_but_not_an_older_host():
    links = [row | {"width": 4} for row in seen(fabric())]
    cable(links, "gpu-0-1", "mlx5_3").update(width=2, speed_gbps=200.0)
    for nic in NICS:
        cable(links, "gpu-1-0", nic)["speed_gbps"] = 200.0
    [finding] = report(links).findings
    assert "200 Gb/s on 2 of 4 lanes" in finding.message and finding.device == "gpu-0-1"


@pytest.mark.parametrize("port", [("gpu-0-1", "mlx5_3"), ("leaf-0-1", "swp1"), ("spine-2", "swp3")])
@pytest.mark.parametrize("mtu", [1500, 9000])
def test_an_mtu_that_differs_blames_the_odd_end(port, mtu):
    links = fabric()
    assert found(links, ports=gauges(links, {port: {"mtu": mtu}}, mtu=9216)) == {("mtu", *port)}


@pytest.mark.parametrize(("host_mtu", "findings"), [(9000, 0), (9214, 0), (1500, 32)])
def test_hosts_a_little_below_their_switches_are_a_design(host_mtu, findings):
    links = fabric()
    settings = [setting(d, "mtu", host_mtu if d.startswith("gpu") else 9216) for d in devices_of(links)]
    assert len(found(links, settings=settings)) == findings


def test_pfc_priorities_that_differ():
    links = fabric()
    settings = [setting(d, "pfc_priorities", "3,4" if d.startswith("gpu") else "4 3") for d in devices_of(links)]
    assert found(links, settings=settings) == set()
    odd_port, odd_device = (
        setting("leaf-0-0", "pfc_priorities", 3, "swp1"),
        setting("gpu-1-1", "pfc_priorities", 5, time=9),
    )
    assert found(links, settings=[*settings, odd_port, odd_device]) == {
        ("pfc", "leaf-0-0", "swp1"),
        ("pfc", "gpu-1-1", None),
    }


@pytest.mark.parametrize("written", ["3,4", "[4, 3]", "3-4", "0x18", "0,0,0,1,1,0,0,0"])
def test_spellings_of_priorities(written):
    assert priorities(written) == "3,4"


@pytest.mark.parametrize(
    ("device", "key"),
    [
        ("gpu-0-1", "nccl"),
        ("gpu-1-3", "driver"),
        ("leaf-0-2", "ecn_kmin"),
        ("spine-1", "firmware"),
        ("leaf-1-0", "queue_policy"),
    ],
)
@pytest.mark.parametrize("cabled", [True, False])
def test_drift_from_the_rest_of_a_kind(device, key, cabled):
    links = fabric()
    settings = [setting(d, key, f"{d[:3]}-1") for d in devices_of(links)] + [setting(device, key, "old", time=5)]
    assert found(links * cabled, settings=settings) == {("drift", device, None)}
    assert found(links * cabled, settings=[*settings, setting(device, key, f"{device[:3]}-1", time=9)]) == set()


def test_ports_drift_only_from_ports_that_face_the_same_way():
    links = fabric()
    ports = [port for port in ports_of(links) if port[0].startswith("leaf")]
    settings = [setting(d, "ecn_kmin", 300000 if p.startswith("swp5") else 150000, p) for d, p in ports]
    assert found(links, settings=settings) == set()
    settings.append(setting("leaf-0-0", "ecn_kmin", 300000, "swp1", time=1))
    assert found(links, settings=settings) == {("drift", "leaf-0-0", "swp1")}


def test_an_even_split_another_model_and_a_benchmark_are_no_drift():
    hosts = [d for d in devices_of(fabric()) if d.startswith("gpu")]
    settings = [setting(h, "driver", h[:5]) for h in hosts] + [setting(h, "nccl", "2.27") for h in hosts]
    settings += [setting(hosts[0], "nccl", "2.18", time=5, run="r1")]
    settings += [setting(h, key, h == hosts[3]) for h in hosts for key in ("model", "firmware")]
    assert found(fabric(), settings=settings) == set()


def test_a_rollout_on_many_hosts_is_one_finding_that_keeps_its_id():
    def findings(upgraded):
        return report(
            [], settings=[setting(f"n{n}", "driver", 570 if n < upgraded else 550) for n in range(60)]
        ).findings

    [before], [after] = findings(10), findings(15)
    assert (before.id, len(before.devices), len(after.devices)) == (after.id, 10, 15)


def test_what_could_not_be_checked_is_said():
    assert any(what.startswith("MTU") for what in report(fabric()).not_checked)
    assert not any(what.startswith("MTU") for what in report(fabric(), ports=gauges(fabric(), mtu=9000)).not_checked)


def test_links_that_iblinkinfo_says_could_be_faster_until_they_are_mended():
    def listing(*states):
        lines = [
            f' 1 {n}[  ] ==( {state} Gbps Active/  LinkUp)==> 2{n} 1[  ] "gpu0{n} mlx5_0" ({hint})\n'
            for n, (state, hint) in enumerate(states, 1)
        ]
        return decode("Switch: 0xa1 MF0;leaf1:MQM8700/U1:\n" + "".join(lines)).records["links"].to_dicts()

    slow, narrow = ("4X 25.78125", " Could be 53.125 Gbps"), ("2X 53.125", "Could be 4X ")
    links = [row | {"time": 0} for row in listing(slow, slow, narrow)]
    findings = report(links).findings
    assert [(f.check, f.device) for f in findings] == [("speed", f"gpu0{n}") for n in (1, 2, 3)]
    assert all(f.message.endswith("both its ends can run at 200 Gb/s") for f in findings)
    assert found(links + [row | {"time": 60} for row in listing(*[("4X 53.125", " ")] * 3)]) == set()
    plan = [link(f"gpu0{n}", "mlx5_0", "leaf1", str(n), speed_gbps=100.0) for n in (1, 2)]
    assert found(links[:2] + plan) == set()


def test_a_check_that_had_data_for_some_links_says_for_how_many():
    links = fabric()
    whole = report(links, ports=gauges(links, mtu=9000, speed_gbps=400.0))
    assert not any(what.startswith(("MTU", "speed")) for what in whole.not_checked)
    rows = [row for row in gauges(links, mtu=9000, speed_gbps=400.0) if row["device"] != "gpu-0-0"]
    part = report(links, ports=rows)
    lacking = {one.what: one.expected - one.seen for one in part.seen if one.expected == len(links)}
    # One end's speed will do, and a plan's will not.
    assert (part.findings, lacking["links with both MTUs"], lacking["links with a reported speed"]) == (
        [],
        len(NICS),
        0,
    )
    told = (
        f"MTU, in part: it saw only {len(links) - len(NICS)} of {len(links)} links with both MTUs (not: gpu-0-0 mlx5_0"
    )
    assert any(what.startswith(told) for what in part.not_checked)
    assert "speed (no speeds from ports or discovery)" in report(links).not_checked
