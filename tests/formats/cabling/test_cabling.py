import json

import pytest

from tailwatch_pipelines.errors import InputError
from tests.formats.reading import NOW, TEN, all_rows, cells, decode, reasons, sample

ENDS = ("a_device", "a_port", "b_device", "b_port")
TOPOLOGY = sample("ibnetdiscover").decode()


def test_ibnetdiscover_gives_each_cable_once():
    decoded = decode(TOPOLOGY)
    assert cells(decoded, "links", *ENDS, "a_kind", "width", "speed_gbps") == [
        ("gpu01", "mlx5_5", "leaf1", "1", "host", 4, 400),
        ("0x00000000000000b2", "1", "leaf1", "2", "host", 2, 200),
        ("leaf1", "33", "spine1", "4", "switch", 4, 200),
        ("0x00000000000000c1", "1", "leaf1", "65", "aggregation", 4, 400),
    ]
    assert cells(decoded, "links", "time", "origin", "a_guid", "b_guid")[0] == (
        TEN,
        "seen",
        f"0x{0xB1:016x}",
        f"0x{0xA1:016x}",
    )
    assert all_rows(decode("=~=~ PuTTY log =~=~\n" + TOPOLOGY.replace("\t", ""))) == all_rows(decoded)


def test_nodes_that_share_a_name_stay_apart():
    twins = TOPOLOGY.replace("MT4129 ConnectX7   Mellanox Technologies", "gpu01 mlx5_5").replace("spine1", "leaf1")
    decoded = decode(twins)
    assert len({*cells(decoded, "links", "a_device"), *cells(decoded, "links", "b_device")}) == 5


def test_the_boards_of_a_director_stay_apart():
    director = TOPOLOGY.replace("leaf1:MQM9700/U1", "core:MCS8500/L01/U1").replace(
        "spine1:MQM9700/U1", "core:MCS8500/S02/U1"
    )
    assert ("core/L01/U1", "33", "core/S02/U1", "4") in cells(decode(director), "links", *ENDS)


def test_a_damaged_node_line_does_not_give_its_ports_to_the_node_before():
    decoded = decode(TOPOLOGY.replace('Ca\t1 "H-', "Ca\t1 "))
    assert (decoded.accepted, reasons(decoded)) == (4, [(14, "the port line has no Switch or Ca line above it")])


def test_a_port_list_is_stamped_and_skips_empty_ports():
    decoded = decode(sample("ibnetdiscover-ports"))
    assert cells(decoded, "links", *ENDS, "speed_gbps", "time") == [("gpu01", "HCA-1", "leaf1", "7", 100, NOW)]
    assert (decoded.stamped, decoded.skipped) == (True, {"ports without a cable": 1})


def test_iblinkinfo_rates_are_per_lane_and_before_encoding():
    assert cells(decode(sample("iblinkinfo")), "links", *ENDS, "width", "speed_gbps") == [
        ("gpu01", "mlx5_0", "leaf1", "7", 4, 100),
        ("leaf1", "33", "spine1", "4", 2, 100),
    ]


def test_lldp_neighbours_with_and_without_names():
    decoded = decode(sample("lldp"), device="leaf1")
    assert cells(decoded, "links", *ENDS, "origin", "time") == [
        ("leaf1", "swp1", "spine1", "swp7", "seen", NOW),
        ("leaf1", "swp2", "02:00:00:00:00:02", "ens1f0np0", "seen", NOW),
    ]
    with pytest.raises(InputError, match="--device"):
        decode(sample("lldp"))


def test_lldp_shapes():
    single = {
        "swp1": {"chassis": {"spine1": {}}, "port": {"id": {"type": "local", "value": "535"}, "descr": "et-0/0/7"}}
    }
    json0 = [{"name": "swp1", "chassis": [{"name": [{"value": "spine1"}]}], "port": [{"id": [{"value": "et-0/0/7"}]}]}]
    own = {"lldp_loc_chassis": {"local-chassis": {"chassis": {"leaf1": {}}}}}
    for lldp in ({"interface": single}, [{"interface": json0}]):
        assert cells(decode(json.dumps(own | {"lldp": lldp})), "links", *ENDS) == [
            ("leaf1", "swp1", "spine1", "et-0/0/7")
        ]


def test_a_dot_plan_has_no_time():
    decoded = decode(sample("dot").replace(b"}", b"  leaf1 -- spine2\n}"))
    assert cells(decoded, "links", *ENDS, "rail", "a_kind", "origin", "time") == [
        ("gpu01", "eth1", "leaf1", "swp1", "0", "host", "planned", None),
        ("leaf1", "swp51", "spine-1", "Ethernet1/1", None, "switch", "planned", None),
    ]
    assert ([line for line, _ in reasons(decoded)], decoded.stamped) == ([7], False)


def test_a_netbox_export_with_a_trunk():
    assert cells(decode(sample("netbox")), "links", *ENDS, "cable", "origin") == [
        ("leaf1", "Ethernet49/1", "spine1", "Ethernet1/1", "C-001", "planned"),
        ("leaf1", "Ethernet50/1", "spine2", "Ethernet1/1", None, "planned"),
        ("leaf1", "Ethernet50/2", "spine2", "Ethernet1/2", None, "planned"),
    ]


def test_a_netbox_import_form_with_a_panel_and_a_power_cable():
    decoded = decode(
        "side_a_device,side_a_type,side_a_name,side_b_device,side_b_type,side_b_name\n"
        "leaf1,dcim.interface,swp1,panel3,dcim.frontport,12\nleaf1,dcim.powerport,PSU1,pdu1,dcim.poweroutlet,4\n"
    )
    assert cells(decoded, "links", *ENDS) == [("leaf1", "swp1", "panel3", "12")]
    assert "patch panel" in decoded.warnings[0]


def test_an_old_netbox_export_says_what_it_lacks():
    with pytest.raises(InputError, match="only the ids"):
        decode(
            "termination_a_type,termination_a_id,termination_b_type,termination_b_id\ndcim.interface,1,dcim.interface,2\n"
        )


def test_a_gpu_uses_its_nearest_nic_whatever_their_numbers():
    new = sample("nvidia-smi-topo").decode()
    old = new.partition("NIC Legend")[0].replace("NIC0", "mlx5_0").replace("NIC1", "mlx5_3").replace("NIC2", "mlx5_4")
    for text in (new, old, new.replace("\x1b", "").expandtabs()):
        assert cells(decode(text, device="gpu01"), "settings", "device", "port", "key", "value") == [
            ("gpu01", "mlx5_3", "gpu", "0"),
            ("gpu01", "mlx5_0", "gpu", "1 2"),
        ]
