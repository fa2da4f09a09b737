"""Decoding in tests, with a fixed clock."""

from datetime import UTC, datetime
from pathlib import Path

from tailwatch_pipelines.formats import registry
from tailwatch_pipelines.formats.base import Context
from tailwatch_pipelines.formats.options import ReadOptions

SAMPLES = Path(__file__).parent / "samples"
NOW = datetime(2026, 6, 1, tzinfo=UTC)
TEN = datetime(2026, 3, 14, 10, tzinfo=UTC)


def sample(name):
    (path,) = SAMPLES.glob(f"{name}.*")
    return path.read_bytes()


def decode(data, format=None, options=None, **context):
    data = data.encode() if isinstance(data, str) else data
    return registry.decode(data, Context(NOW, read=ReadOptions(**options or {}), **context), format)


def cells(decoded, record, *columns):
    """One column as a list, or several as a list of tuples."""
    frame = decoded.records[record]
    return frame[columns[0]].to_list() if len(columns) == 1 else frame.select(columns).rows()


def all_rows(decoded):
    return {name: frame.rows() for name, frame in decoded.records.items()}


def reasons(decoded):
    return [(reject.line, reject.reason) for reject in decoded.rejects]
