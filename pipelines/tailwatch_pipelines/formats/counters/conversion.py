"""From a source's values to the units and types of the records."""

import numpy as np
from numpy.typing import NDArray

from tailwatch_pipelines.formats.counters.catalog import Catalog, Traits
from tailwatch_pipelines.formats.counters.lookup import Flags, Integers, hashes_of, mixed
from tailwatch_pipelines.formats.counters.samples import Values
from tailwatch_pipelines.formats.counters.spans import take
from tailwatch_pipelines.formats.counters.units import number_from_word

# Telegraf caps unsigned values here, and DCGM's 64-bit blank markers lie just below.
_BLANKS_FROM, _BLANKS_TO = np.uint64(2**63 - 16), np.uint64(2**63)


def read_words(values: Values, meanings: Integers, catalog: Catalog) -> None:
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


def converted(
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
