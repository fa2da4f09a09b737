"""The public Python API. Import these from `tailwatch`."""

import warnings
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import polars as pl

from tailwatch.analysis import Analysis, analysis_of
from tailwatch.clock import utc_now
from tailwatch.config import load_settings
from tailwatch.ingest.files import decode_files
from tailwatch.offline import scratch_service
from tailwatch.store.batch import Batch
from tailwatch_pipelines.errors import InputError
from tailwatch_pipelines.formats.base import Context, combine
from tailwatch_pipelines.formats.cells import parse_rows
from tailwatch_pipelines.records import RECORDS, Records
from tailwatch_pipelines.regressions.compare import compare as compare_records
from tailwatch_pipelines.regressions.results import Verdict

Frames = Mapping[str, pl.DataFrame]


def read(
    *paths: str | Path, job: str | None = None, device: str | None = None, config: str | Path | None = None
) -> dict[str, pl.DataFrame]:
    """Read files, folders or globs of any supported format into one frame a record. Bad rows raise a warning."""
    context = load_settings(config).context("", utc_now(), job=job, device=device)
    decoded = combine(list(decode_files(paths, context)))
    if decoded.rejected:
        warnings.warn(f"{decoded.rejected} rows were left out, the first at {decoded.rejects[0]}", stacklevel=2)
    return {str(name): rows for name, rows in decoded.records.items()}


def analyze(records: Frames, *, config: str | Path | None = None) -> Analysis:
    """The incidents, regressions and events in frames that have the records' columns."""
    settings = load_settings(config)
    checked = _checked(records, settings.context("", utc_now()))
    with scratch_service(settings) as service:
        service.store.append([Batch(checked)])
        return analysis_of(service)


def compare(before: Frames, after: Frames, *, config: str | Path | None = None) -> Verdict:
    """Whether `after` is slower than `before`, and at which operations and sizes."""
    settings = load_settings(config)
    context = settings.context("", utc_now())
    return compare_records(_checked(before, context), _checked(after, context), settings.regressions)


def _checked(frames: Frames, context: Context) -> Records:
    if not isinstance(frames, Mapping):
        raise InputError("give frames by their record's name, as `tailwatch.read(path)` returns them")
    if unknown := frames.keys() - RECORDS.keys():
        raise InputError(f"{unknown.pop()!r} is not a record; the records are {', '.join(RECORDS)}")
    given = [(record, frames[name]) for name, record in RECORDS.items() if name in frames]
    decoded = combine([parse_rows(record, rows, replace(context, source=record.name)) for record, rows in given])
    if decoded.rejects:
        raise InputError(str(decoded.rejects[0]))
    return decoded.records
