import io
import json
from datetime import timedelta

import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tailwatch_pipelines.errors import InputError
from tests.formats.reading import TEN, all_rows, cells, decode, reasons, sample

ROWS = [
    {"time": "2026-03-14T10:00:00Z", "device": "leaf1", "port": 7, "tx_bytes": 2**64 - 1},
    {"time": 1773482400.5, "device": "leaf1", "port": "swp1", "drops": "3", "link_up": True, "tx_bytes": None},
]
EXPECTED = [(TEN, "7", 2**64 - 1, None, None), (TEN + timedelta(seconds=0.5), "swp1", None, 3, 1)]


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


@pytest.mark.parametrize(
    "text",
    [
        lines(ROWS),
        json.dumps(ROWS),
        json.dumps(ROWS, indent=2),
        json.dumps({"items": ROWS, "next": None}),
        json.dumps({"next": "abc", "items": ROWS}, indent=2),
        lines([{"items": ROWS[:1]}, {"items": ROWS[1:]}]),
        lines([[row] for row in ROWS]),
        "".join(json.dumps(row, indent=1) for row in ROWS),
        lines([{key.upper(): cell for key, cell in ROWS[0].items()}, ROWS[1]]),
        "// by hand\n[\n" + lines(ROWS).replace("\n", ",\n").replace("null", "NaN") + "]\n",
    ],
)
def test_every_json_layout_gives_the_same_rows(text):
    decoded = decode(text)
    assert (cells(decoded, "ports", "time", "port", "tx_bytes", "drops", "link_up"), decoded.rejects) == (EXPECTED, [])


def test_an_empty_page_is_no_error():
    assert decode('{"items": [], "next": null}').accepted == 0


def test_records_may_be_mixed_without_naming_themselves():
    decoded = decode(
        lines([*ROWS, {"time": 1, "host": "a", "gpu": 0, "util": 1}, {"time": 1, "kind": "nccl", "scope": "*"}])
    )
    assert {name: frame.height for name, frame in decoded.records.items()} == {"ports": 2, "gpus": 1, "changes": 1}


def test_a_key_that_first_appears_late_is_read():
    assert cells(decode(lines([ROWS[0]] * 2_000 + [ROWS[0] | {"drops": 9}])), "ports", "drops")[-1] == 9


def test_bad_lines_are_set_aside_one_by_one():
    text = '{"time": 1, "dev\n' + lines(
        [ROWS[0], 7, {"hello": 1}, ROWS[0] | {"drops": [1]}, ROWS[0] | {"record": "port"}]
    )
    decoded = decode(text + "\n" + lines(ROWS))
    assert decoded.accepted == 3
    assert [line for line, _ in reasons(decoded)] == [1, 3, 4, 5, 6]
    assert decoded.rejects[0].raw == b'{"time": 1, "dev'


def test_a_broken_document_names_its_line():
    with pytest.raises(InputError, match="line 9: not valid JSON"):
        decode(json.dumps(ROWS, indent=1).replace("1773482400.5", "oops"))


CELLS = st.one_of(st.none(), st.integers(-1, 2**64), st.booleans(), st.sampled_from([1.0, 2.5, "7", "x", "", [1]]))
NAMES = st.text(st.sampled_from('ab "\\:,é\n{['), max_size=5)


@given(
    st.lists(
        st.fixed_dictionaries({"device": NAMES, "port": NAMES}, optional={"drops": CELLS, "mtu": CELLS}), max_size=4
    )
)
def test_the_columnar_path_and_the_plain_one_agree(rows):
    rows = [ROWS[0], *({"time": 1773482400} | row for row in rows)]
    columnar, plain = decode(lines(rows)), decode(json.dumps(rows))
    assert (all_rows(columnar), columnar.rejected) == (all_rows(plain), plain.rejected)


@pytest.mark.parametrize("write", ["write_parquet", "write_ipc", "write_ipc_stream"])
def test_typed_columns_are_converted(write):
    frame, file = (
        pl.DataFrame({"Time": [TEN] * 2, "job": "a", "op": "all_gather", "bytes": [8.0, -8.0], "tags": [[1], [2]]}),
        io.BytesIO(),
    )
    frame = frame.with_columns(
        pl.col("Time").dt.convert_time_zone("Asia/Tokyo").dt.cast_time_unit("ns"),
        pl.col("job").cast(pl.Categorical),
        duration_us=pl.duration(milliseconds=2),
    )
    getattr(frame, write)(file)
    decoded = decode(file.getvalue())
    assert cells(decoded, "collectives", "time", "job", "op", "bytes", "duration_us") == [
        (TEN, "a", "AllGather", 8, 2000)
    ]
    assert reasons(decoded) == [(None, "row 2: bytes '-8.0' is not zero or more")]


def test_an_arrow_column_name_that_is_not_text_is_a_message():
    with pytest.raises(InputError, match="damaged"):
        decode(sample("arrow").replace(b"drops", b"dr\xe9ps"))
