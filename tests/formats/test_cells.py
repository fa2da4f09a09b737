import polars as pl
import pytest

from tailwatch_pipelines.errors import InputError
from tailwatch_pipelines.formats.base import MAX_LISTED_REJECTS, Context
from tailwatch_pipelines.formats.cells import parse_rows
from tailwatch_pipelines.formats.operations import operation
from tests.formats.reading import NOW, cells, decode, reasons


def durations(*texts, **options):
    return decode(
        "time;job;op;duration_us\n" + "".join(f"1773482400;a;allreduce;{t}\n" for t in texts), options=options
    )


def counters(*texts):
    return decode("time;device;port;drops\n" + "".join(f"1773482400;leaf1;swp1;{text}\n" for text in texts))


@pytest.mark.parametrize(
    ("texts", "numbers"),
    [
        (["12,5", "1,250"], [12.5, 1.25]),
        (["12.5", "1,250"], [12.5, 1250]),
        (["1.250,5", "1.250"], [1250.5, 1250]),
        (["1,250,000", "1,250", "1,25,000"], [1_250_000, 1250, 125_000]),
        (["1 250,5", "1\u202f250", "1'250"], [1250.5, 1250, 1250]),
        (["1.250", "30.975"], [1.25, 30.975]),
        (["1.5E3", " 7 ", "+8", "9 us", "10µs"], [1500, 7, 8, 9, 10]),
    ],
)
def test_the_file_settles_its_decimal_mark(texts, numbers):
    assert cells(durations(*texts), "collectives", "duration_us") == numbers


@pytest.mark.parametrize("texts", [["7", "1,250"], ["1,5", "30.975"]])
def test_a_number_with_two_readings_names_its_line_and_the_option(texts):
    with pytest.raises(InputError, match=rf"line 3: '{texts[1]}' is ambiguous.*read\.decimal"):
        durations(*texts)


def test_the_option_settles_the_decimal_mark():
    assert cells(durations("1,250", "1.250", decimal="comma"), "collectives", "duration_us") == [1.25, 1250]
    assert cells(durations("1,250", "1.250", decimal="point"), "collectives", "duration_us") == [1250, 1.25]


def test_counters_are_exact_to_64_bits_however_they_are_written():
    top = 2**64 - 1
    assert cells(counters(top, f"{top}.0", f"{top:,}", "1e3"), "ports", "drops") == [top, top, top, 1000]


@pytest.mark.parametrize("text", [2**64, -1, "1.5", "1.234", "1.8e19", "inf", "#DIV/0!", "about 5", "5 ms"])
def test_a_counter_that_cannot_be_exact_sets_its_row_aside(text):
    decoded = counters(12345, text)
    assert cells(decoded, "ports", "drops") == [12345]
    assert reasons(decoded) == [(3, f"drops '{text}' is not a whole number from 0 to 2^64-1")]


def test_missing_is_never_zero():
    assert cells(counters("", "N/A", "null", "NaN", "-", 0), "ports", "drops") == [None] * 5 + [0]


def test_negative_numbers_and_truth_words():
    decoded = decode("time,device,port,rx_power_dbm,link_up\n1,a,b,(2.5),UP\n2,a,b,\u22122.5 dBm,false\n3,a,b,2.5-,1\n")
    assert cells(decoded, "ports", "rx_power_dbm", "link_up") == [(-2.5, 1), (-2.5, 0), (-2.5, 1)]


def test_gpu_activity_is_a_ratio():
    decoded = decode("time,host,gpu,util\n1,a,0,0.87\n2,a,0,87%\n3,a,0,87\n4,a,0,4294967295\n")
    assert cells(decoded, "gpus", "util") == [0.87, 0.87]
    assert [line for line, reason in reasons(decoded) if "ratio from 0 to 1" in reason] == [4, 5]


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        ("soon,a,allreduce,1", "time 'soon' is not a time"),
        (",a,allreduce,1", "time is missing"),
        ("2,a,,1", "op is missing"),
        ("2,a,allreduce,", "duration_us is missing"),
        ("2,a,allreduce,-1", "duration_us '-1' is not zero or more"),
    ],
)
def test_a_reject_has_its_line_and_reason_and_decodes_by_itself(row, reason):
    (reject,) = decode(f"time,job,op,duration_us\n1,a,allreduce,1\n{row}\n", source="a.csv", line_offset=100).rejects
    assert str(reject).startswith(f"a.csv, line 103: {reason}")
    with pytest.raises(InputError, match=f"line 2: {reason}"):
        decode(reject.raw)


def test_rejects_past_the_listed_ones_are_counted():
    decoded = counters(1, *["x"] * (MAX_LISTED_REJECTS + 5))
    assert (decoded.accepted, len(decoded.rejects), decoded.unlisted_rejects) == (1, MAX_LISTED_REJECTS, 5)


def test_spreadsheet_day_counts_are_not_taken_for_1970():
    with pytest.raises(InputError, match=r"line 2: '46095\.4166' is ambiguous.*spreadsheet"):
        decode("time,host,gpu,util\n46095.4166,a,0,0.5\n")


@pytest.mark.parametrize(
    ("context", "job"),
    [
        ({"job": "given", "source": "runs/exp7/a.csv"}, ("given", None)),
        ({"source": "runs/exp7/a.csv"}, ("exp7", True)),
        ({"source": "/api/v1/ingest"}, ("unknown", True)),
        ({"source": "kafka:traces/3"}, ("unknown", True)),
    ],
)
def test_a_job_comes_from_the_row_then_the_sender_then_the_folder(context, job):
    decoded = decode("time,job,op,duration_us\n1,own,allreduce,1\n2,,allreduce,1\n", **context)
    assert cells(decoded, "collectives", "job", "job_guessed") == [("own", None), job]


def test_typed_cells_are_checked_too():
    frame = pl.DataFrame({"port": [1, 2, 3], "drops": [4.0, 4.5, float("nan")], "queue": [3.0, None, None]})
    decoded = parse_rows("ports", frame, Context(NOW, device="leaf1"))
    assert cells(decoded, "ports", "time", "device", "port", "queue", "drops") == [
        (NOW, "leaf1", "1", "3", 4),
        (NOW, "leaf1", "3", None, None),
    ]
    assert decoded.stamped
    assert decoded.rejects[0].reason.startswith("row 2: drops '4.5'")


@pytest.mark.parametrize(
    ("op", "names"),
    [
        ("AllReduce", "allreduce ALL_REDUCE all-reduce ncclAllReduce MPI_Allreduce all_reduce_perf"),
        ("AllGather", "_allgather_base all_gather_into_tensor"),
        ("ReduceScatter", "_reduce_scatter_base reducescatter"),
        ("AllToAll", "alltoallv all_to_all_single all2all a2a"),
        ("Broadcast", "bcast broadcast"),
        ("Reduce", "reduce"),
        ("SendRecv", "send Recv sendrecv p2p"),
        ("Unknown", "barrier gather ncclDevKernel_Generic"),
    ],
)
def test_operations_get_one_spelling(op, names):
    assert {operation(name) for name in names.split()} == {op}
