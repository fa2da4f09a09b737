"""What samples say beside their values: settings, placements, and the device or job that they leave unsaid."""

from datetime import timedelta

import numpy as np
import polars as pl
from numpy.typing import NDArray

from tailwatch_pipelines.formats.base import Context, Decoded
from tailwatch_pipelines.formats.counters.catalog import KINDS, SKIP, Catalog
from tailwatch_pipelines.formats.counters.lookup import Integers, numbered_pairs
from tailwatch_pipelines.formats.counters.places import Fact
from tailwatch_pipelines.formats.counters.spans import take
from tailwatch_pipelines.formats.counters.wide import Cells, warn
from tailwatch_pipelines.formats.operations import fallback_job
from tailwatch_pipelines.records import INTEGER, PLACEMENTS, SETTINGS, TEXT, RecordName

# A fact, and its time in microseconds.
Sighting = tuple[int, Fact]

UNKNOWN_DEVICE = "unknown"
NO_DEVICE_WARNING = f"some series name no device and are kept as {UNKNOWN_DEVICE!r}; name it with --device or ?device="


def finish_record(record: RecordName, rows: pl.DataFrame, context: Context, decoded: Decoded) -> None:
    device = "device" if record == "ports" else "host"
    if rows[device].null_count():
        rows = rows.with_columns(pl.col(device).fill_null(_fallback_device(context, decoded)))
    if record == "collectives":
        job, guessed = fallback_job(context)
        unnamed = pl.when(pl.col("job").is_null() & guessed).then(True)
        rows = rows.with_columns(pl.col("job").fill_null(job), job_guessed=unnamed, time_guessed=True)
    if record == "gpus" and rows["job"].null_count() < rows.height:
        decoded.records["placements"] = _placements(rows, timedelta(seconds=context.counters.placement_hold_s))
    if record == "gpus" and context.job:
        rows = rows.with_columns(pl.col("job").fill_null(context.job))
    decoded.records[record] = rows


def _fallback_device(context: Context, decoded: Decoded) -> str:
    if not context.device:
        warn(decoded, NO_DEVICE_WARNING)
    return context.device or UNKNOWN_DEVICE


def _placements(gpus: pl.DataFrame, hold: timedelta) -> pl.DataFrame:
    """One placement for each unbroken stretch in which a GPU carried a job's label."""
    time, key = pl.col("time"), ("job", "host", "gpu")
    seen = gpus.lazy().select(*key, time).drop_nulls("job").sort(*key, time)
    stretches = seen.group_by(
        *key, (time.diff() > hold).fill_null(False).cum_sum().alias("stretch"), maintain_order=True
    )
    return PLACEMENTS.conform(stretches.agg(start=time.min(), end=time.max() + hold).collect())


def sightings(
    cells: Cells, notes: Integers, kinds: NDArray[np.uint8], texts: pl.Series | None, catalog: Catalog, decoded: Decoded
) -> list[Sighting]:
    """The facts in the samples' labels, and in the values of those that are settings."""
    facts: list[Sighting] = []
    noted = ((notes > 0) & (kinds < SKIP)).nonzero()[0]
    for row in noted[numbered_pairs(notes[noted], cells.time_us[noted])[1]].tolist():
        note = catalog.notes.items[notes[row]]
        facts += [(int(cells.time_us[row]), fact) for fact in note.facts]
        if note.warning:
            warn(decoded, note.warning)
    if texts is not None and len(rows := (kinds == KINDS["settings"]).nonzero()[0]):
        facts += _stated(cells.where(rows), take(texts, rows), catalog)
    return facts


def add_settings(facts: list[Sighting], context: Context, decoded: Decoded) -> None:
    """A fact is kept where it is first seen, and wherever it changes."""
    rows = []
    latest: dict[tuple[str, str, str | None], str] = {}
    for time_us, fact in sorted(facts, key=lambda sighting: (sighting[0], sighting[1].value)):
        device = fact.device or _fallback_device(context, decoded)
        if latest.get((device, fact.key, fact.port)) != fact.value:
            latest[device, fact.key, fact.port] = fact.value
            rows.append((time_us, device, fact.key, fact.value, fact.port))
    schema = {"time": INTEGER, **dict.fromkeys(Fact._fields, TEXT)}
    decoded.records["settings"] = SETTINGS.conform(pl.DataFrame(rows, schema=schema, orient="row"))


def _stated(cells: Cells, texts: pl.Series, catalog: Catalog) -> list[Sighting]:
    places = catalog.places["settings"].frame[pl.Series(cells.places)].rows()
    rules = (catalog.meanings.items[number].rule for number in cells.meanings.tolist())
    return [
        (time_us, Fact(device, rule.detail, text.strip(), port))
        for time_us, rule, text, (device, port) in zip(cells.time_us.tolist(), rules, texts, places, strict=True)
        if rule.metric == "setting" and text.strip() not in ("", "null", "N/A")
    ]
