import re
from datetime import timedelta

import pytest

from tailwatch_pipelines.errors import InputError
from tests.formats.reading import NOW, TEN, all_rows, cells, decode, reasons, sample

MEGATRON, TITAN, QUERY = (sample(name).decode() for name in ("megatron", "torchtitan", "nvidia-smi"))


def seconds(decoded, origin):
    return [(time - origin) / timedelta(seconds=1) for time in cells(decoded, "timings", "time")]


def test_megatron_steps_start_a_duration_before_their_line():
    decoded = decode(MEGATRON)
    assert cells(decoded, "timings", "name", "seq", "duration_us") == [("step", 10, 2e6), ("step", 20, 2500500)]
    assert (seconds(decoded, TEN), decoded.stamped) == ([18, 42.4995], False)


def test_megatron_takes_its_time_from_the_line_before():
    decoded = decode(re.sub(r" (\[2026.*?\])", r"gpu01: \1 [INFO] step\ngpu02:", MEGATRON))
    assert (seconds(decoded, TEN), cells(decoded, "timings", "host")) == ([18, 42.4995], ["gpu02"] * 2)


def test_megatron_without_times_ends_now():
    decoded = decode(re.sub(r"\[2026.*?\]", "", MEGATRON))
    assert (seconds(decoded, NOW), decoded.stamped) == ([-27.005, -2.5005], True)


def test_a_megatron_line_that_is_cut_in_its_number_is_set_aside():
    assert [line for line, _ in reasons(decode(MEGATRON[: MEGATRON.index("00.5 | lm")]))] == [4]


def test_torchtitan_steps_come_from_gaps_and_count_once():
    assert cells(decode(TITAN), "timings", "seq", "duration_us") == [(10, 2e6), (20, 2.55e6)]


def test_a_torchtitan_restart_is_no_slow_step():
    again = "".join(line + "\n" for line in TITAN.replace(" 10:00:", " 11:00:").splitlines()[2:])
    assert cells(decode(TITAN + again), "timings", "seq", "duration_us")[2:] == [(20, 2.55e6)]


def test_nvidia_smi_units_and_blanks():
    decoded = decode(QUERY, device="gpu01")
    assert cells(decoded, "gpus", "host", "gpu", "util", "power_w", "sm_clock_mhz", "temp_c", "throttle_reasons") == [
        ("gpu01", 0, 0.97, 612.4, 1980, 61, 0),
        ("gpu01", 1, None, 70.05, 345, 88, 0x20),
    ]
    assert cells(decoded, "settings", "device", "key", "value") == [("gpu01", "driver", "570.86.15")]
    assert all_rows(decode(re.sub(" (%|W|MHz),", ",", QUERY), device="gpu01")) == all_rows(decoded)


def test_an_impossible_utilisation_is_no_reading():
    assert cells(decode(QUERY.replace("97 %", "4294967295 %"), device="a"), "gpus", "util", "temp_c")[0] == (None, 61)


def test_gpus_without_an_index_are_numbered_as_listed():
    text = "uuid, utilization.gpu [%]\nGPU-b, 1 %\nGPU-a, 2 %\nGPU-b, 3 %\n"
    assert cells(decode(text, device="a"), "gpus", "gpu") == [0, 1, 0]


@pytest.mark.parametrize(
    ("text", "device", "fix"),
    [
        (QUERY, None, "--device"),
        ("name, utilization.gpu [%]\nH100, 1 %\nH100, 2 %\n", "a", "add index"),
        (QUERY.partition("\n")[2], "a", "noheader"),
    ],
)
def test_what_nvidia_smi_leaves_unsaid_is_asked_for(text, device, fix):
    with pytest.raises(InputError, match=fix):
        decode(text, device=device)
