"""What operators' commands print, on one host or through pdsh."""

from datetime import timedelta

import pytest

from tests.formats.reading import TEN, all_rows, cells, decode, reasons, sample

COMMANDS = [
    "dcgmi-dmon", "nvidia-smi-dmon", "sonic-pfc", "ibstat", "nvidia-smi", "nvidia-smi-topo", "lldp", "ethtool",
    "ibdev2netdev",
]  # fmt: skip


def read(name):
    return decode(sample(name), device="unit1")


def test_dcgmi_gives_ratios_and_leaves_blanks_empty():
    assert cells(read("dcgmi-dmon"), "gpus", "gpu", "util", "sm_active", "temp_c") == [
        (0, 0.97, 0.871, 61),
        (1, 0.12, None, 40),
    ]


def test_nvidia_smi_dmon_keeps_its_times():
    assert cells(read("nvidia-smi-dmon"), "gpus", "time", "util", "power_w", "temp_c", "sm_clock_mhz") == [
        (TEN, 0.97, 612, 61, 1980),
        (TEN + timedelta(seconds=1), 0.5, None, 62, 1410),
    ]


def test_of_readings_without_times_the_last_is_kept_with_a_warning():
    decoded = decode("# gpu  pwr  sm\n# Idx  W  %\n0  600  90\n0  100  10\n", device="a")
    assert cells(decoded, "gpus", "power_w", "util") == [(100, 0.1)]
    assert "add `-o DT`" in decoded.warnings[0]


def test_a_row_that_lacks_a_cell_is_set_aside():
    decoded = decode("#Entity SMACT TENSO\nGPU 0 0.5 0.4\nGPU 1 0.4\n", device="a")
    assert reasons(decoded) == [(3, "has 1 values, and the header has 2")]


def test_pfc_tables_give_each_priority_and_direction():
    rows = cells(read("sonic-pfc"), "ports", "port", "queue", "pause_rx_frames", "pause_tx_frames")
    assert sorted(rows) == [("Ethernet4", "0", 0, 0), ("Ethernet4", "3", 1_234_567, 12)]


def test_ibqueryerrors_names_ports_as_cabling_does():
    rows = cells(read("ibqueryerrors"), "ports", "device", "port", "symbol_errors", "tx_bytes", "link_flaps")
    assert sorted(rows) == [("gpu01", "mlx5_2", 52, 4000, None), ("spine2", "12", None, None, 3)]


def test_ibstat_gives_a_speed_only_for_a_port_that_is_up():
    decoded = read("ibstat")
    assert cells(decoded, "ports", "port", "link_up", "speed_gbps") == [("mlx5_2", 1, 40), ("mlx5_2:2", 0, None)]
    assert cells(decoded, "settings", "key", "value") == [("firmware", "20.39.1002")] * 2


@pytest.mark.parametrize("name", COMMANDS)
def test_pdsh_gives_what_each_host_would_alone(name):
    hosts = ("gpu-01", "gpu-02.example.org")
    text = "".join(f"{host}: {line}\n" for line in sample(name).decode().splitlines() for host in hosts)
    decoded, alone = decode(text), [all_rows(decode(sample(name), device=host)) for host in hosts]
    assert decoded.format == "pdsh"
    assert all_rows(decoded) == {record: alone[0][record] + alone[1][record] for record in alone[0]}


def test_pdsh_names_the_host_and_line_of_what_it_cannot_read():
    decoded = decode("a: #Entity SMACT\nb: bash: dcgmi: command not found\na: GPU 0 0.5\na: GPU 1 0.5 7\n")
    assert sorted(reasons(decoded)) == [
        (2, "b: printed no known output: 'bash: dcgmi: command not found'"),
        (4, "a: has 2 values, and the header has 1"),
    ]
