"""From samples to records: the one way that every counter format takes."""

import re
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from datetime import timedelta
from urllib.parse import urlsplit

import numpy as np
import polars as pl
from numpy.typing import NDArray

from tailwatch_pipelines.formats.base import MAX_LISTED_REJECTS, Context, Decoded, combine
from tailwatch_pipelines.formats.counters.catalog import (
    FACT,
    KINDS,
    REJECT,
    SKIP,
    Catalog,
    Dialect,
    Traits,
    catalog_for,
)
from tailwatch_pipelines.formats.counters.facts import Facts
from tailwatch_pipelines.formats.counters.latency_names import FRONTEND
from tailwatch_pipelines.formats.counters.lookup import Flags, Integers, hashes_of, mixed, numbered_pairs
from tailwatch_pipelines.formats.counters.names import UNMAPPED, number_from_word
from tailwatch_pipelines.formats.counters.places import Setting
from tailwatch_pipelines.formats.counters.port_fields import with_ports_from_fields
from tailwatch_pipelines.formats.counters.samples import BAD_TIME, NO_TIME, Locate, Reals, Samples, Values, microseconds
from tailwatch_pipelines.formats.counters.spans import take
from tailwatch_pipelines.formats.counters.wide import Cells, wide_rows
from tailwatch_pipelines.formats.operations import fallback_job
from tailwatch_pipelines.records import INTEGER, LATENCIES, PLACEMENTS, SETTINGS, TEXT, RecordName

_MEASURED: tuple[RecordName, ...] = ("ports", "gpus", "collectives", "latencies")
# Cutting text takes ten times its size in memory, and is quickest while that fits the processor's cache.
BLOCK_BYTES = 2 * 2**20
_LINE_END = re.compile(rb"\n")

# Telegraf caps unsigned values here, and DCGM's 64-bit blank markers lie just below.
_BLANKS_FROM, _BLANKS_TO = np.uint64(2**63 - 16), np.uint64(2**63)

# A node_exporter scrape has hundreds of other names; past this many they are counted together.
_MAX_LISTED_NAMES = 40

# A setting, and its time in microseconds.
TimedSetting = tuple[int, Setting]

UNKNOWN_DEVICE = "unknown"
NO_DEVICE_WARNING = f"some series name no device and are kept as {UNKNOWN_DEVICE!r}; name it with --device or ?device="


class Reading:
    """Takes an input's samples in any number of blocks, and merges them into rows at the end."""

    def __init__(self, dialect: Dialect, context: Context, decoded: Decoded) -> None:
        self.decoded = decoded
        # Rows that a format made by itself.
        self.others: list[Decoded] = []
        self._context, self._catalog = context, catalog_for(context, dialect)
        self._has_fields = dialect.together
        self._tally = _Tally(self._catalog, decoded)
        self._cells: dict[RecordName, list[Cells]] = {}
        self._settings: list[TimedSetting] = []
        self._facts = Facts(self._catalog, context, decoded)

    def add(self, samples: Samples, locate: Locate, context: Context) -> None:
        """`context` has the block's own line offset."""
        if not len(samples):
            return
        names = self._catalog.name_ids(samples.names)
        kinds = self._catalog.traits.kind.take(names)
        wanted = (kinds != SKIP) & (kinds != FACT)
        if not wanted.all():
            if self._has_fields:
                samples = with_ports_from_fields(samples, names, self._catalog)
            self._tally.skip(names[kinds == SKIP])
            if (facts := kinds == FACT).any():
                self._facts.add(samples.where(facts), names[facts])
            samples, names = samples.where(wanted), names[wanted]
        if len(samples):
            self._add_wanted(samples, names, locate, context)

    def _add_wanted(self, samples: Samples, names: Integers, locate: Locate, context: Context) -> None:
        catalog, time_us = self._catalog, samples.time_us
        meanings, notes, places = catalog.series(names, samples.labels)
        traits, present = catalog.traits, np.bincount(meanings).nonzero()[0]
        self._tally.understand(present)
        _read_words(samples.values, meanings, catalog)
        for number in present.tolist():
            if catalog.meanings.items[number].unit.may_be_percent:
                samples.values.real = _as_ratios(samples.values.real, meanings == number)
        bits, valid = _converted(samples.values, meanings, present, traits)
        kinds, earliest = traits.kind.take(meanings), time_us.min()
        if not valid.all() or earliest == BAD_TIME or traits.kind[present].max() >= SKIP:
            kinds = self._tally.drop_invalid(samples, meanings, kinds, valid, locate, context)
        if earliest <= NO_TIME:
            self.decoded.stamped |= bool(((time_us == NO_TIME) & (kinds < SKIP)).any())
            time_us = np.where(time_us == NO_TIME, microseconds(context.now), time_us)
        cells = Cells(places, time_us, meanings, bits)
        for record in _MEASURED:
            if (mine := kinds == KINDS[record]).any():
                self._cells.setdefault(record, []).append(cells if mine.all() else cells.where(mine))
        if notes.any() or (kinds == KINDS["settings"]).any():
            self._settings += _settings_seen(cells, notes, kinds, samples.values.text, catalog, self.decoded)

    def finish(self) -> Decoded:
        self._tally.close()
        for record, blocks in self._cells.items():
            cells = blocks[0] if len(blocks) == 1 else Cells._make(map(np.concatenate, zip(*blocks, strict=True)))
            blocks.clear()
            _finish_record(record, wide_rows(record, cells, self._catalog, self.decoded), self._context, self.decoded)
        if self._settings:
            _add_settings(self._settings, self._context, self.decoded)
        self._facts.finish()
        return combine([self.decoded, *self.others]) if self.others else self.decoded


def read_samples(samples: Samples, dialect: Dialect, locate: Locate, context: Context, decoded: Decoded) -> Decoded:
    """Add the samples' rows to `decoded`, and count every sample that is in none."""
    reading = Reading(dialect, context, decoded)
    reading.add(samples, locate, context)
    return reading.finish()


def read_blocks(
    data: bytes,
    dialect: Dialect,
    context: Context,
    add_block: Callable[[bytes, Context, Reading], None],
    boundary: re.Pattern[bytes] = _LINE_END,
) -> Decoded:
    """Read text a block at a time. A block ends where a match of `boundary` does."""
    reading, start, own = Reading(dialect, context, Decoded()), 0, context
    while (match := boundary.search(data, start + BLOCK_BYTES)) and len(data) - match.end() > BLOCK_BYTES // 2:
        block, start = data[start : match.end()], match.end()
        add_block(block, own, reading)
        lines = int(np.count_nonzero(np.frombuffer(block, np.uint8) == ord("\n")))
        own = replace(own, line_offset=own.line_offset + lines)
    add_block(data[start:], own, reading)
    return reading.finish()


def _read_words(values: Values, meanings: Integers, catalog: Catalog) -> None:
    if values.text is None or not len(rows := np.isnan(values.real).nonzero()[0]):
        return
    words = take(values.text, rows)
    pairs = mixed(meanings[rows].view(np.uint64), hashes_of(words))
    _, first, inverse = np.unique(pairs, return_index=True, return_inverse=True)
    named = (catalog.meanings.items[number] for number in meanings[rows[first]].tolist())
    numbers = [
        number_from_word(meaning.rule.metric, meaning.unit, word)
        for meaning, word in zip(named, take(words, first), strict=True)
    ]
    values.real[rows] = np.array(numbers, np.float64)[inverse]


def _as_ratios(values: Reals, chosen: Flags) -> Reals:
    """Percent are whole, so 1 is one of them if the rest are. A pod's ratio sums its processes, and may pass 1."""
    real, values = values[chosen], values.copy()
    is_whole = real == np.floor(real)
    is_percent = is_whole & (real > 1) & (real <= 100)
    if is_percent.any() and (is_whole | np.isnan(real)).all():
        is_percent |= real == 1
    values[chosen] = np.where(is_percent, real / 100, np.where(~is_whole & (real > 1), 1, real))
    return values


def _converted(
    values: Values, meanings: Integers, present: Integers, traits: Traits
) -> tuple[NDArray[np.uint64], Flags]:
    """Each value as the 64 bits of its column, and whether it is one that the metric can take."""
    real, whole, exact = values.real, values.whole, values.exact
    if traits.up_code[present].any():
        codes = traits.up_code.take(meanings)
        real, exact = np.where((codes > 0) & np.isfinite(real), real == codes, real), exact & (codes == 0)
    with np.errstate(invalid="ignore", over="ignore"):
        if (traits.scale[present] != 1).any():
            scale, divisor = traits.scale.take(meanings), traits.divisor.take(meanings)
            factor = scale.astype(np.uint64)
            real = np.where(divisor > 1, real / divisor, real * scale)
            whole, exact = whole * factor, exact & (factor == scale) & ((factor == 1) | (real < 2.0**64))
        valid = (real >= traits.low.take(meanings)) & (real <= traits.high.take(meanings))
        bits = whole
        if not exact.all():
            bits = np.where(exact, whole, real.astype(np.uint64))
            valid &= exact | (real < 2.0**64)
    if bits.max() >= _BLANKS_FROM:
        valid &= (bits < _BLANKS_FROM) | (bits > _BLANKS_TO) | traits.strict.take(meanings) | (real < 0)
    if traits.real[present].any():
        bits = np.where(traits.real.take(meanings), real.view(np.uint64), bits)
    return bits, valid


class _Tally:
    """Notes what became of each sample: understood as what, or skipped or rejected why."""

    def __init__(self, catalog: Catalog, decoded: Decoded) -> None:
        self._catalog, self._decoded = catalog, decoded
        self._unmapped: Counter[str] = Counter()

    def understand(self, present: Integers) -> None:
        for number in present.tolist():
            meaning = self._catalog.meanings.items[number]
            if meaning.record:
                self._decoded.understood[meaning.name] = meaning.explained

    def skip(self, meanings: Integers, why: str | None = None) -> None:
        counts = np.bincount(meanings)
        present = counts.nonzero()[0]
        for number, count in zip(present.tolist(), counts[present].tolist(), strict=True):
            meaning = self._catalog.meanings.items[number]
            if meaning.rule is UNMAPPED:
                self._unmapped[meaning.name] += count
            else:
                self._decoded.skip(f"{meaning.name} {why or meaning.rule.detail}", count)

    def drop_invalid(
        self,
        samples: Samples,
        meanings: Integers,
        kinds: NDArray[np.uint8],
        valid: Flags,
        locate: Locate,
        context: Context,
    ) -> NDArray[np.uint8]:
        """Count the samples that give no cell, and return `kinds` with those marked SKIP."""
        blank = ~valid & (kinds < KINDS["settings"])
        bad = (kinds == REJECT) | (samples.time_us == BAD_TIME) | (blank & self._catalog.traits.strict.take(meanings))
        rejected = np.zeros(len(samples), np.bool_)
        if bad.any():
            messages, first = np.unique(samples.message[bad], return_index=True)
            for row in bad.nonzero()[0][first[:MAX_LISTED_REJECTS]].tolist():
                line, raw = locate(int(samples.message[row]))
                self._decoded.reject(context, line, self._fault(samples, row, int(meanings[row])), raw)
            self._decoded.unlisted_rejects += max(0, len(messages) - MAX_LISTED_REJECTS)
            rejected = np.isin(samples.message, messages)
        self.skip(meanings[(kinds == SKIP) & ~rejected])
        self.skip(meanings[blank & ~rejected], "is blank or impossible")
        return np.where(blank | rejected, np.uint8(SKIP), kinds)

    def _fault(self, samples: Samples, row: int, number: int) -> str:
        meaning = self._catalog.meanings.items[number]
        if samples.time_us[row] == BAD_TIME:
            return "its time is unreadable, or not between 1970 and 2262; write it as an epoch in s, ms, us or ns"
        if meaning.rule.metric == "reject":
            return f"{meaning.name} {meaning.rule.detail}"
        text: pl.Series | None = samples.values.text
        shown = str(samples.values.real[row] if text is None else text[row])
        return f"{meaning.rule.metric} cannot be {shown[:60]!r}"

    def close(self) -> None:
        listed = sorted(self._unmapped.items(), key=lambda item: (-item[1], item[0]))[:_MAX_LISTED_NAMES]
        for name, count in listed:
            self._decoded.skip(f"{name} {UNMAPPED.detail}", count)
        if rest := self._unmapped.total() - sum(count for _, count in listed):
            self._decoded.skip("other names are not mapped to a metric", rest)


def _finish_record(record: RecordName, rows: pl.DataFrame, context: Context, decoded: Decoded) -> None:
    if record == "latencies":
        decoded.records[record] = finish_latencies(rows, context)
        return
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


def finish_latencies(rows: pl.DataFrame, context: Context) -> pl.DataFrame:
    """A server's own page does not name it, and a host may run several, so the address that was read stands in."""
    address = urlsplit(context.source).netloc if context.source.startswith(("http://", "https://")) else None
    return LATENCIES.conform(rows).with_columns(
        pl.col("replica").fill_null(pl.lit(address or context.device, TEXT)),
        # A bound has one value, whichever way it was written or worked out.
        pl.col("le_us").round_sig_figs(7),
        host=pl.coalesce("host", pl.when(pl.col("server") != FRONTEND).then(pl.lit(context.device, TEXT))),
        job=pl.coalesce(pl.lit(context.job, TEXT), "job", pl.lit(fallback_job(context)[0])),
    )


def _fallback_device(context: Context, decoded: Decoded) -> str:
    if not context.device:
        decoded.warn(NO_DEVICE_WARNING)
    return context.device or UNKNOWN_DEVICE


def _placements(gpus: pl.DataFrame, hold: timedelta) -> pl.DataFrame:
    """One placement for each unbroken stretch in which a GPU carried a job's label."""
    time, key = pl.col("time"), ("job", "host", "gpu")
    seen = gpus.lazy().select(*key, time).drop_nulls("job").sort(*key, time)
    stretches = seen.group_by(
        *key, (time.diff() > hold).fill_null(False).cum_sum().alias("stretch"), maintain_order=True
    )
    return PLACEMENTS.conform(stretches.agg(start=time.min(), end=time.max() + hold, sampled=True).collect())


def _settings_seen(
    cells: Cells, notes: Integers, kinds: NDArray[np.uint8], texts: pl.Series | None, catalog: Catalog, decoded: Decoded
) -> list[TimedSetting]:
    """Settings from the samples' labels, such as a driver's version, and from the values of samples that state one."""
    settings: list[TimedSetting] = []
    noted = ((notes > 0) & (kinds < SKIP)).nonzero()[0]
    for row in noted[numbered_pairs(notes[noted], cells.time_us[noted])[1]].tolist():
        note = catalog.notes.items[notes[row]]
        settings += [(int(cells.time_us[row]), setting) for setting in note.settings]
        if note.warning:
            decoded.warn(note.warning)
    if texts is not None and len(rows := (kinds == KINDS["settings"]).nonzero()[0]):
        settings += _stated(cells.where(rows), take(texts, rows), catalog)
    return settings


def _add_settings(settings: list[TimedSetting], context: Context, decoded: Decoded) -> None:
    """A setting is kept where it is first seen, and wherever it changes."""
    rows = []
    latest: dict[tuple[str, str, str | None], str] = {}
    for time_us, setting in sorted(settings, key=lambda timed: (timed[0], timed[1].value)):
        device = setting.device or _fallback_device(context, decoded)
        if latest.get((device, setting.key, setting.port)) != setting.value:
            latest[device, setting.key, setting.port] = setting.value
            rows.append((time_us, device, setting.key, setting.value, setting.port))
    schema = {"time": INTEGER, **dict.fromkeys(Setting._fields, TEXT)}
    decoded.records["settings"] = SETTINGS.conform(pl.DataFrame(rows, schema=schema, orient="row"))


def _stated(cells: Cells, texts: pl.Series, catalog: Catalog) -> list[TimedSetting]:
    places = catalog.places["settings"].frame[pl.Series(cells.places)].rows()
    rules = (catalog.meanings.items[number].rule for number in cells.meanings.tolist())
    return [
        (time_us, Setting(device, rule.detail, text.strip(), port))
        for time_us, rule, text, (device, port) in zip(cells.time_us.tolist(), rules, texts, places, strict=True)
        if rule.metric == "setting" and text.strip() not in ("", "null", "N/A")
    ]
