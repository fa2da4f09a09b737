"""From samples to records: the one way that every counter format takes."""

import re
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from tailwatch_pipelines.formats.base import Context, Decoded, combine
from tailwatch_pipelines.formats.counters.account import Account
from tailwatch_pipelines.formats.counters.catalog import KINDS, SKIP, Dialect, catalog_for
from tailwatch_pipelines.formats.counters.conversion import converted, read_words
from tailwatch_pipelines.formats.counters.facts import Sighting, add_settings, finish_record, sightings
from tailwatch_pipelines.formats.counters.lookup import Integers
from tailwatch_pipelines.formats.counters.samples import BAD_TIME, NO_TIME, Locate, Samples, microseconds
from tailwatch_pipelines.formats.counters.wide import Cells, wide_rows
from tailwatch_pipelines.records import RecordName

_MEASURED: tuple[RecordName, ...] = ("ports", "gpus", "collectives")
# Cutting text takes ten times its size in memory, and is quickest while that fits the processor's cache.
BLOCK_BYTES = 2 * 2**20
_LINE_END = re.compile(rb"\n")


class Reading:
    """Takes an input's samples in any number of blocks, and merges them into rows at the end."""

    def __init__(self, dialect: Dialect, context: Context, decoded: Decoded) -> None:
        self.decoded = decoded
        # Rows that a format made by itself.
        self.others: list[Decoded] = []
        self._context, self._catalog = context, catalog_for(context, dialect)
        self._account = Account(self._catalog, decoded)
        self._cells: dict[RecordName, list[Cells]] = {}
        self._facts: list[Sighting] = []

    def add(self, samples: Samples, locate: Locate, context: Context) -> None:
        """`context` has the block's own line offset."""
        if not len(samples):
            return
        names = self._catalog.name_ids(samples.names)
        wanted = self._catalog.traits.kind.take(names) != SKIP
        if not wanted.all():
            self._account.skip(names[~wanted])
            samples, names = samples.where(wanted), names[wanted]
        if len(samples):
            self._add_wanted(samples, names, locate, context)

    def _add_wanted(self, samples: Samples, names: Integers, locate: Locate, context: Context) -> None:
        catalog, time_us = self._catalog, samples.time_us
        meanings, notes, places = catalog.series(names, samples.labels)
        traits, present = catalog.traits, np.bincount(meanings).nonzero()[0]
        self._account.understand(present)
        read_words(samples.values, meanings, catalog)
        bits, valid = converted(samples.values, meanings, present, traits)
        kinds, earliest = traits.kind.take(meanings), time_us.min()
        if not valid.all() or earliest == BAD_TIME or traits.kind[present].max() >= SKIP:
            kinds = self._account.sift(samples, meanings, kinds, valid, locate, context)
        if earliest <= NO_TIME:
            self.decoded.stamped |= bool(((time_us == NO_TIME) & (kinds < SKIP)).any())
            time_us = np.where(time_us == NO_TIME, microseconds(context.now), time_us)
        cells = Cells(places, time_us, meanings, bits)
        for record in _MEASURED:
            if (mine := kinds == KINDS[record]).any():
                self._cells.setdefault(record, []).append(cells if mine.all() else cells.where(mine))
        if notes.any() or (kinds == KINDS["settings"]).any():
            self._facts += sightings(cells, notes, kinds, samples.values.text, catalog, self.decoded)

    def finish(self) -> Decoded:
        self._account.close()
        for record, blocks in self._cells.items():
            cells = blocks[0] if len(blocks) == 1 else Cells._make(map(np.concatenate, zip(*blocks, strict=True)))
            blocks.clear()
            finish_record(record, wide_rows(record, cells, self._catalog, self.decoded), self._context, self.decoded)
        if self._facts:
            add_settings(self._facts, self._context, self.decoded)
        return combine([self.decoded, *self.others]) if self.others else self.decoded


def read_samples(samples: Samples, dialect: Dialect, locate: Locate, context: Context, decoded: Decoded) -> Decoded:
    """Add the samples' rows to `decoded`, and an account of every sample that is in none."""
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
