import pytest
from pydantic import ValidationError

from tailwatch_pipelines.fabric.identity import IdentityOptions
from tailwatch_pipelines.fabric.joined import JoinedHistory
from tests.reports.rows import history, link, sample, setting


def ports_named(*spelled, options=None, **records):
    samples = [sample(device, port, time) for time, (device, port) in enumerate(spelled)]
    view = JoinedHistory(history(ports=samples, **records), IdentityOptions(**options or {}))
    named = view.read("ports").sort("time").select("device", "port").rows()
    assert set(view.names().select("device", "port").rows()) == set(named)
    return named


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("leaf7", "LEAF7"),
        ("leaf7", "leaf7.dc1.example.com."),
        ("leaf7.dc1", "leaf7.dc1.example.com"),
        ("leaf7", "Leaf7.example.com:6030"),
        ("10.0.0.7", "10.0.0.7:57400"),
        ("fd00::7", "[fd00:0:0::7]:57400"),
        ("2c90300a1b2c3", "0x0002C90300A1B2C3"),
        ("0x2c90300a1b2c3", "0002:c903:00a1:b2c3"),
    ],
)
def test_spellings_of_one_device(one, other):
    assert ports_named((one, "1"), (other, "1")) == [(one, "1")] * 2


@pytest.mark.parametrize(
    "names",
    [
        ["leaf1", "leaf10", "leaf01"],
        ["10.0.0.7", "10.0.0.70", "10"],
        ["leaf7", "leaf7.dc1.example.com", "leaf7.dc2.example.com"],
        ["rack1", "rack1.2"],
        ["127.0.0.1:57401", "127.0.0.1:57402"],
        ["proxy:57401", "proxy:57402"],
    ],
)
def test_different_devices_stay_apart(names):
    spelled = [(name, "Ethernet1") for name in names]
    assert ports_named(*spelled) == spelled


def test_two_exporters_of_a_host_are_that_host():
    named = ports_named(("n1:9100", "mlx5_0"), ("n1:9273", "mlx5_0"), links=[link("n1", "mlx5_0", "leaf", "1")])
    assert named == [("n1", "mlx5_0")] * 2


@pytest.mark.parametrize(
    ("cabled", "sent"),
    [
        ("Ethernet1/1", "Et1/1"),
        ("Et1/1", "Ethernet1/1"),
        ("Ethernet1/6", "eth1/6"),
        ("ethernet-1/1", "e1-1"),
        ("HundredGigE0/0/0/1", "Hu0/0/0/1"),
        ("mlx5_0", "mlx5_0:1"),
        ("mlx5_0:1", "mlx5_0/1"),
        ("mlx5_0/1", "mlx5_0"),
        ("7", "07"),
    ],
)
def test_a_port_takes_the_cablings_spelling(cabled, sent):
    assert ports_named(("X.example.com", sent), links=[link("x", cabled, "y", "swp1")]) == [("x", cabled)]


@pytest.mark.parametrize(
    "names",
    [
        ["eth0", "Ethernet0"],
        ["Ethernet1", "Ethernet1/1", "Ethernet1:1", "Ethernet11"],
        ["et-0/0/0", "xe-0/0/0", "xe-0/0/0:1"],
        ["mlx5_0", "mlx5_0:1", "mlx5_0:2"],
        ["mlx5_1", "mlx5_10", "HCA-1", "HCA-2"],
    ],
)
def test_different_ports_stay_apart(names):
    spelled = [("x", name) for name in names]
    assert ports_named(*spelled) == spelled


def test_a_netdev_is_its_nic_on_that_host_only():
    named = ports_named(
        ("n1", "ens1"),
        ("n2", "ens1"),
        links=[link("n1", "mlx5_3", "leaf", "1"), link("n2", "mlx5_3", "leaf", "2")],
        settings=[setting("n1", "netdev", "ens1", "mlx5_3:1")],
    )
    assert named == [("n1", "mlx5_3"), ("n2", "ens1")]


def test_a_bond_is_none_of_its_nics():
    bond = [setting("n1", "netdev", "bond0", nic) for nic in ("mlx5_0", "mlx5_1")]
    spelled = [("n1", "mlx5_0"), ("n1", "mlx5_1"), ("n1", "bond0")]
    assert ports_named(*spelled, settings=bond) == spelled


def test_counters_keyed_by_guid_land_on_the_switch_and_the_nic():
    kinds = {"a_kind": "switch", "b_kind": "host", "a_guid": "0x00aa00000000000b", "origin": "seen"}
    links = [link("leaf", str(n), "n1", f"mlx5_{n}", b_guid=f"0x00cc00000000000{n}", **kinds) for n in (1, 2)]
    named = ports_named(("0xaa00000000000b", "2"), ("cc000000000001", "1"), ("0xCC000000000002", "1"), links=links)
    assert named == [("leaf", "2"), ("n1", "mlx5_1"), ("n1", "mlx5_2")]


def test_a_guid_setting_names_a_device():
    settings = [setting("spine", "guid", "0x00aa00000000000b")]
    assert ports_named(("0xaa00000000000b", "9"), settings=settings) == [("spine", "9")]


def test_aliases_apply_to_every_spelling_of_what_they_name():
    options = {
        "devices": {"10.0.0.7": "leaf7"},
        "device_patterns": {"(.+)-mgmt": r"\1"},
        "ports": {"gpu-*": {"HCA-1": "mlx5_0"}},
    }
    spelled = [("10.0.0.7:6030", "1"), ("LEAF7.example.com", "1"), ("GPU-1-mgmt", "hca-1"), ("store", "HCA-1")]
    assert ports_named(*spelled, options=options) == [
        ("leaf7", "1"), ("leaf7", "1"), ("GPU-1", "mlx5_0"), ("store", "HCA-1"),
    ]  # fmt: skip


def test_an_alias_of_an_alias_ends_at_one_name():
    options = {"devices": {"10.0.0.7": "old7", "old7": "leaf7"}}
    assert ports_named(("10.0.0.7", "1"), ("old7", "1"), options=options) == [("leaf7", "1")] * 2


@pytest.mark.parametrize("patterns", [{"(": "x"}, {"a": r"\2"}])
def test_a_bad_pattern_is_refused(patterns):
    with pytest.raises(ValidationError, match="not a valid rewrite"):
        IdentityOptions(device_patterns=patterns)
