import gzip
import io
import tracemalloc

import polars as pl
import pytest
import zstandard

from tailwatch_pipelines.errors import InputError, LimitError
from tailwatch_pipelines.formats.base import Limits, NoTelemetryError
from tests.formats.reading import decode, sample

SMALL = Limits(max_bytes=2**20, max_line_bytes=1_000)
ROW = '{"time":1,"host":"a","gpu":0,"util":0.5,"note":%s}\n'


@pytest.mark.parametrize("compress", [gzip.compress, zstandard.compress])
def test_a_bomb_is_refused_before_it_is_unpacked(compress):
    bomb = compress(b"0" * 2**22) * 256
    tracemalloc.start()
    with pytest.raises(LimitError, match="after decompression"):
        decode(bomb, limits=SMALL)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 32 * 2**20


@pytest.mark.parametrize("compress", [gzip.compress, zstandard.compress])
def test_joined_archives_are_read_whole_and_cut_ones_are_refused(compress):
    one = compress((ROW % 1).encode())
    assert decode(one * 3).accepted == 3
    with pytest.raises(InputError, match="cut short"):
        decode(one + one[:-5])


def test_compression_may_be_two_layers_deep():
    twice = gzip.compress(zstandard.compress(sample("csv")))
    assert decode(twice).accepted == 3
    with pytest.raises(LimitError):
        decode(gzip.compress(twice))


@pytest.mark.parametrize(
    "write",
    [
        lambda frame, file: frame.write_parquet(file),
        lambda frame, file: frame.write_ipc(file, compression="zstd"),
        lambda frame, file: frame.write_ipc_stream(file, compression="lz4"),
    ],
)
def test_a_small_columnar_file_may_hold_too_much(write):
    file = io.BytesIO()
    write(pl.DataFrame({"time": range(2_000), "gpu": 0, "util": 0.5, "host": ["h" * 5_000] * 2_000}), file)
    assert len(file.getvalue()) < SMALL.max_bytes
    assert decode(file.getvalue()).accepted == 2_000
    with pytest.raises(LimitError):
        decode(file.getvalue(), limits=SMALL)


@pytest.mark.parametrize("deep", ["[" * 64 + "]" * 64, '["]",' * 100_000, '{"\\"}":' * 70, "[\n" * 100_000])
def test_deep_nesting_is_refused(deep):
    with pytest.raises(LimitError, match="nested deeper"):
        decode(ROW % deep)


def test_brackets_in_strings_in_a_row_or_on_cut_lines_are_no_nesting():
    assert decode(ROW % f'"{"[" * 100}"' + ROW % ("[" + "[]," * 100 + "[]]")).accepted == 2
    assert decode((ROW % 1 + '{"time":[\n') * 100).rejected == 100


def test_a_long_line_is_refused_unless_it_is_a_whole_document():
    with pytest.raises(LimitError, match="line 2: longer than the limit of 1,000 bytes"):
        decode(ROW % 1 + ROW % f'"{"x" * 1_000}"', limits=SMALL)
    assert decode(f"[{','.join([(ROW % 1).strip()] * 100)}]", limits=SMALL).accepted == 100


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b" \n", "is empty"),
        (b"PK\x03\x04abc", "spreadsheet"),
        (b"\x89PNG\0\0", "is binary"),
        (b"# Notes\n", "--formats"),
    ],
)
def test_what_is_not_telemetry_says_so(data, cause):
    with pytest.raises(NoTelemetryError, match=cause):
        decode(data)


def test_an_unknown_format_name_lists_the_known_ones():
    with pytest.raises(InputError, match="choose from parquet"):
        decode(sample("csv"), "excel")
