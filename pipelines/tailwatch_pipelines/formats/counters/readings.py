"""From samples to records: the one way that every counter format takes."""

from collections import Counter

import numpy as np
import polars as pl
from numpy.typing import NDArray

from tailwatch_pipelines.formats.base import MAX_LISTED_REJECTS, Context, Decoded
from tailwatch_pipelines.formats.counters.catalog import KINDS, REJECT, SKIP, Catalog, Dialect, Traits, catalog_for
from tailwatch_pipelines.formats.counters.facts import add_settings, finish_record
from tailwatch_pipelines.formats.counters.lookup import Flags, Integers, hashes_of, mixed
from tailwatch_pipelines.formats.counters.names import UNMAPPED
from tailwatch_pipelines.formats.counters.samples import BAD_TIME, NO_TIME, Locate, Samples, Values, microseconds
from tailwatch_pipelines.formats.counters.spans import take
from tailwatch_pipelines.formats.counters.units import number_from_word
from tailwatch_pipelines.formats.counters.wide import Cells, wide_rows
from tailwatch_pipelines.records import RecordName

# A node_exporter scrape has hundreds of other names; past this many they are counted together.
_MAX_LISTED_NAMES = 40
# Telegraf caps unsigned values here, and DCGM's 64-bit blank markers lie just below.
_BLANKS_FROM, _BLANKS_TO = np.uint64(2**63 - 16), np.uint64(2**63)
_MEASURED: tuple[RecordName, ...] = ("ports", "gpus", "collectives")


def read_samples(samples: Samples, dialect: Dialect, locate: Locate, context: Context, decoded: Decoded) -> Decoded:
    """Add the samples' rows to `decoded`, and an account of every sample that is in none."""
    if not len(samples):
        return decoded
    catalog = catalog_for(context, dialect)
    account = _Account(catalog, locate, context, decoded)
    names = catalog.name_ids(samples.names)
    wanted = catalog.traits.kind.take(names) != SKIP
    if not wanted.all():
        account.skip(names[~wanted])
        samples, names = samples.where(wanted), names[wanted]
    if len(samples):
        _read_wanted(samples, names, catalog, account)
    account.close()
    return decoded


def _read_wanted(samples: Samples, names: Integers, catalog: Catalog, account: "_Account") -> None:
    context, decoded = account.context, account.decoded
    meanings, notes, places = catalog.series(names, samples.labels)
    traits, present = catalog.traits, np.bincount(meanings).nonzero()[0]
    _read_words(samples.values, meanings, catalog)
    bits, valid = _converted(samples.values, meanings, present, traits)
    kinds = traits.kind.take(meanings)
    time_us = samples.time_us
    if not valid.all() or time_us.min() == BAD_TIME or traits.kind[present].max() >= SKIP:
        kinds = account.sift(samples, meanings, kinds, valid)
    if time_us.min() <= NO_TIME:
        decoded.stamped |= bool(((time_us == NO_TIME) & (kinds < SKIP)).any())
        time_us = np.where(time_us == NO_TIME, microseconds(context.now), time_us)
    account.understand(present)
    cells = Cells(places, time_us, meanings, bits)
    for record in _MEASURED:
        if (mine := kinds == KINDS[record]).any():
            rows = wide_rows(record, cells if mine.all() else cells.where(mine), catalog, decoded)
            finish_record(record, rows, context, decoded)
    if notes.any() or (kinds == KINDS["settings"]).any():
        add_settings(cells, np.where(kinds < SKIP, notes, 0), kinds, samples.values.text, catalog, context, decoded)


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
            scale = traits.scale.take(meanings)
            factor = scale.astype(np.uint64)
            # Dividing by 100 gives 0.57 where multiplying by 0.01 gives 0.5700000000000001.
            real = np.where(scale < 1, real / (1 / scale).round(6), real * scale)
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


class _Account:
    """What became of the samples, for `Decoded`."""

    def __init__(self, catalog: Catalog, locate: Locate, context: Context, decoded: Decoded) -> None:
        self.context, self.decoded = context, decoded
        self._catalog, self._locate = catalog, locate
        self._unmapped: Counter[str] = Counter()

    def understand(self, present: Integers) -> None:
        for number in present.tolist():
            meaning = self._catalog.meanings.items[number]
            if meaning.record:
                self.decoded.understood[meaning.name] = meaning.explained

    def skip(self, meanings: Integers, why: str | None = None) -> None:
        counts = np.bincount(meanings)
        present = counts.nonzero()[0]
        for number, count in zip(present.tolist(), counts[present].tolist(), strict=True):
            meaning = self._catalog.meanings.items[number]
            if meaning.rule is UNMAPPED:
                self._unmapped[meaning.name] += count
            else:
                self.decoded.skip(f"{meaning.name} {why or meaning.rule.detail}", count)

    def sift(self, samples: Samples, meanings: Integers, kinds: NDArray[np.uint8], valid: Flags) -> NDArray[np.uint8]:
        """Count the samples that give no cell, and return `kinds` with those marked SKIP."""
        blank = ~valid & (kinds < KINDS["settings"])
        bad = (kinds == REJECT) | (samples.time_us == BAD_TIME) | (blank & self._catalog.traits.strict.take(meanings))
        spoilt = np.zeros(len(samples), np.bool_)
        if bad.any():
            messages, first = np.unique(samples.message[bad], return_index=True)
            for row in bad.nonzero()[0][first[:MAX_LISTED_REJECTS]].tolist():
                line, raw = self._locate(int(samples.message[row]))
                self.decoded.reject(self.context, line, self._fault(samples, row, int(meanings[row])), raw)
            self.decoded.unlisted_rejects += max(0, len(messages) - MAX_LISTED_REJECTS)
            spoilt = np.isin(samples.message, messages)
        self.skip(meanings[(kinds == SKIP) & ~spoilt])
        self.skip(meanings[blank & ~spoilt], "is blank or impossible")
        return np.where(blank | spoilt, np.uint8(SKIP), kinds)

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
            self.decoded.skip(f"{name} {UNMAPPED.detail}", count)
        if rest := self._unmapped.total() - sum(count for _, count in listed):
            self.decoded.skip("other names are not mapped to a metric", rest)
