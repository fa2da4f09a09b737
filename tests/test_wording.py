import pytest

from tailwatch_pipelines.wording import duration_text, figure, listed, size_text


def test_a_list_is_cut_only_where_that_saves_more_than_one_name():
    assert listed(["n10", "n2", "n2"]) == "n2 and n10"
    assert listed("dcba") == "a, b, c and d"
    assert listed("edcba", ranked=True) == "e, d, c and 2 more"
    assert listed([]) == ""


def test_an_exact_size_is_never_rounded_into_another():
    assert [size_text(size) for size in (0, 1023, 1536, 2**27, 2**27 + 4)] == [
        "0 B", "1023 B", "1.5 KiB", "128 MiB", "128 MiB",
    ]  # fmt: skip
    assert [size_text(size, exact=True) for size in (0, 1536, 2**27, 2**27 + 1024)] == [
        "0 B", "1536 B", "128 MiB", "131073 KiB",
    ]  # fmt: skip


@pytest.mark.parametrize(
    ("seconds", "text"),
    [(0, "0 s"), (25e-6, "25 µs"), (-0.0125, "-12.5 ms"), (90, "90 s"), (600, "10 min"), (3 * 86400, "3 days")],
)
def test_a_duration_takes_the_unit_that_reads_best(seconds, text):
    assert duration_text(seconds) == text


def test_a_figure_that_rounds_up_to_a_thousand_has_no_exponent():
    assert [figure(value) for value in (999.7, 12.34, None)] == ["1,000", "12.3", "-"]
