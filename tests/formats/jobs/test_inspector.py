import json
from datetime import timedelta

from hypothesis import given
from hypothesis import strategies as st

from tailwatch_pipelines.formats.jobs import inspector
from tests.formats.reading import TEN, all_rows, cells, decode, reasons, sample

LINES = [json.loads(line) for line in sample("nccl-inspector").splitlines()]


def text(lines):
    return "".join(json.dumps(line) + "\n" for line in lines)


def changed(**performance):
    return LINES[0] | {"coll_perf": LINES[0]["coll_perf"] | performance}


def test_sizes_are_whole_buffers_and_only_verbose_times_are_real():
    decoded = decode(text(LINES), source="nccl-inspector-812/gpu01-pid4101.log")
    assert cells(decoded, "collectives", "op", "bytes", "duration_us", "seq", "time", "time_guessed") == [
        ("AllReduce", 1048576, 250, 7, TEN + timedelta(microseconds=499_750), True),
        ("AllGather", 4096, 40.5, 3, TEN + timedelta(microseconds=100_200), None),
        ("SendRecv", 8192, 15, 12, TEN + timedelta(microseconds=499_985), True),
    ]
    assert set(cells(decoded, "collectives", "job", "job_guessed", "comm", "rank", "nranks", "host", "pid", "gpu")) == {
        ("nccl-inspector-812", True, "0xabc123", 0, 4, "gpu01", 4101, None)
    }


def test_records_inherit_from_the_dump_and_dropped_ones_are_reported():
    def marker(rank):
        header = LINES[0]["header"] | {"rank": rank}
        return {"header": header, "metadata": LINES[0]["metadata"], "dump_stats": {"coll_dropped_since_last_dump": 600}}

    bare = {"coll_perf": LINES[0]["coll_perf"]}
    data = text([bare, marker(1), bare, {"proxy_trace": {}}, marker(2), bare])
    decoded = decode(data)
    assert cells(decoded, "collectives", "rank", "host") == [(1, "gpu01"), (2, "gpu01")]
    assert reasons(decoded) == [(1, "time is missing")]
    assert "dropped 1,200 records" in decoded.warnings[0]
    assert not inspector.FORMAT.line_by_line(data.encode())


def test_a_bad_line_costs_only_itself():
    decoded = decode(
        text([LINES[0], changed(coll_sn="x"), changed(coll_exec_time_us=None)]) + '{"header":\n' + text(LINES)
    )
    assert decoded.accepted == 4
    assert sorted(reasons(decoded)) == [
        (2, "coll_sn cannot be 'x'"),
        (3, "duration_us is missing"),
        (4, "is not valid JSON"),
    ]


def test_a_time_too_far_off_to_be_written_is_set_aside():
    decoded = decode(text([LINES[0], LINES[0] | {"metadata": {"dump_timestamp_us": 2**63 - 1}}]))
    assert (decoded.accepted, [line for line, _ in reasons(decoded)]) == (1, [2])


@given(
    st.lists(
        st.fixed_dictionaries(
            {},
            optional={
                "coll": st.sampled_from(["AllGather", "Reduce", None]),
                "coll_sn": st.sampled_from([0, -1, 2**63, 2.5, "7", None]),
                "coll_exec_time_us": st.sampled_from([0, 1.5, -1, None, "x"]),
                "coll_algo": st.text('a"\\é\n', max_size=3),
            },
        ),
        max_size=3,
    )
)
def test_the_columnar_path_and_the_checked_one_agree(changes):
    lines = [*LINES, *(changed(**change) for change in changes)]
    columnar, checked = decode(text(lines)), decode(json.dumps(lines, indent=1))
    assert (all_rows(columnar), columnar.rejected) == (all_rows(checked), checked.rejected)
