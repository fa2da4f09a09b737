"""What became of each sample: understood as what, or skipped or rejected why."""

from collections import Counter

import numpy as np
import polars as pl
from numpy.typing import NDArray

from tailwatch_pipelines.formats.base import MAX_LISTED_REJECTS, Context, Decoded
from tailwatch_pipelines.formats.counters.catalog import KINDS, REJECT, SKIP, Catalog
from tailwatch_pipelines.formats.counters.lookup import Flags, Integers
from tailwatch_pipelines.formats.counters.names import UNMAPPED
from tailwatch_pipelines.formats.counters.samples import BAD_TIME, Locate, Samples

# A node_exporter scrape has hundreds of other names; past this many they are counted together.
_MAX_LISTED_NAMES = 40


class Account:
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

    def sift(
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
        spoilt = np.zeros(len(samples), np.bool_)
        if bad.any():
            messages, first = np.unique(samples.message[bad], return_index=True)
            for row in bad.nonzero()[0][first[:MAX_LISTED_REJECTS]].tolist():
                line, raw = locate(int(samples.message[row]))
                self._decoded.reject(context, line, self._fault(samples, row, int(meanings[row])), raw)
            self._decoded.unlisted_rejects += max(0, len(messages) - MAX_LISTED_REJECTS)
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
            self._decoded.skip(f"{name} {UNMAPPED.detail}", count)
        if rest := self._unmapped.total() - sum(count for _, count in listed):
            self._decoded.skip("other names are not mapped to a metric", rest)
