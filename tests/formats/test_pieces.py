import gzip
import io

import polars as pl
import pytest

from tailwatch_pipelines.errors import LimitError
from tailwatch_pipelines.formats.base import Context, Limits, combine
from tailwatch_pipelines.formats.pieces import cut
from tests.formats.reading import NOW, all_rows, decode, reasons, sample

NOTES = ["plain", '"two\nlines"', '"a, b"', "plain"] * 10
TABLE = "Changes\n\ntime,kind,scope,note\n" + "".join(
    f"{'never' if n == 33 else 1773482400 + n},nccl,*,{note}\n" for n, note in enumerate(NOTES)
)
LINES = sample("nccl-inspector") * 4 + b'{"cut\n' + sample("nccl-inspector")


def pieces_of(data, size, limits=None):
    return list(cut(io.BytesIO(data), "input", limits or Limits(), piece_bytes=size))


@pytest.mark.parametrize("size", [150, 211, 600])
@pytest.mark.parametrize(
    "data",
    [TABLE.encode(), gzip.compress(TABLE.replace("\n", "\r\n").encode("utf-16")), LINES],
    ids=["csv", "utf-16", "lines"],
)
def test_pieces_give_the_rows_and_line_numbers_of_the_whole(data, size):
    pieces, whole = pieces_of(data, size), decode(data)
    joined = combine([piece.decode(Context(NOW)) for piece in pieces])
    assert len(pieces) > 1
    assert whole.rejected == 1
    assert reasons(joined) == reasons(whole)
    assert {n: sorted(rows, key=str) for n, rows in all_rows(joined).items()} == {
        n: sorted(rows, key=str) for n, rows in all_rows(whole).items()
    }


def test_a_file_that_can_be_cut_may_be_over_the_size_limit():
    limits = Limits(max_bytes=1_000)
    assert (
        sum(piece.decode(Context(NOW, limits=limits)).accepted for piece in pieces_of(TABLE.encode(), 10**6, limits))
        == 39
    )
    with pytest.raises(LimitError):
        pieces_of(sample("pytorch-profiler"), 10**6, limits)


def test_parquet_comes_in_batches():
    file = io.BytesIO()
    pl.DataFrame({"time": range(10**9, 10**9 + 40_000), "host": "a", "gpu": 0, "util": 0.5}).write_parquet(file)
    parts = [piece.decode(Context(NOW)) for piece in pieces_of(file.getvalue(), 2**16)]
    assert len(parts) == 3
    assert combine(parts).records["gpus"].equals(decode(file.getvalue()).records["gpus"])
