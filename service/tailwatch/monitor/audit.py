"""Keeps the stored findings equal to what the audit finds now."""

import io
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from weakref import WeakKeyDictionary

import numpy as np
import polars as pl
from numpy.typing import NDArray

from tailwatch.monitor.tick import Tick
from tailwatch.store.store import Store
from tailwatch_pipelines.history import INSTANT, Span, merge_spans
from tailwatch_pipelines.reports.audit.port_states import GAUGES, NO_STATES, port_states, verdicts
from tailwatch_pipelines.reports.audit.report import facts_at, findings_in
from tailwatch_pipelines.reports.results import Finding

FINDINGS = "findings"
STATES = "audit/port_states"
# What the findings were last worked out under: the settings, the names, and how many links had yet to begin.
BASIS = "audit/basis"
# The data time up to which the states were last brought.
STATES_THROUGH = "audit/states_through"
# Samples that only repeat the states are passed over for this long, and then read together.
REFRESH = timedelta(minutes=10)
# So are those that come up to this late.
LATE = timedelta(minutes=2)
SAID = ["device", "port", *GAUGES, "link_up"]
MOST_ROWS_CHECKED = 2_000_000


@dataclass
class _Memory:
    # Sorted hashes of what ports may say without changing a finding.
    repeats: NDArray[np.uint64] = field(default_factory=lambda: np.empty(0, np.uint64))
    configuration: str = ""


_memories: WeakKeyDictionary[Store, _Memory] = WeakKeyDictionary()


def update(tick: Tick) -> None:
    """Port states outlive the samples, so a finding ends on evidence and not because its data stopped."""
    store, limits = tick.store, tick.settings.reports
    memory = _memories.setdefault(store, _Memory())
    memory.configuration = memory.configuration or f"{limits!r} {tick.settings.identity!r}"
    believed, time = Span(end=tick.watermark + INSTANT), max(tick.now, tick.watermark)
    spans = [part for span in tick.changed.get("ports", ()) if (part := span.within(believed))]
    planned = int((store.read("links")["time"].to_numpy() > np.datetime64(time.replace(tzinfo=None))).sum())
    basis = f"{memory.configuration} {store.names().height} {planned}".encode()
    described_anew = bool(tick.changed.keys() & {"links", "settings"}) or store.state.get(BASIS) != basis
    saved = store.state.get(STATES_THROUGH)
    since = datetime.fromisoformat(saved.decode()) if saved else tick.watermark
    unsaved = Span(since - LATE, min(since + REFRESH, believed.end))
    may_wait = not described_anew and all(unsaved.start <= span.start and span.end <= unsaved.end for span in spans)
    if may_wait and all(_repeats(store, memory, span) for span in spans):
        return
    before = stored_states(store)
    states = port_states(store, merge_spans([*spans, *filter(None, [unsaved.within(believed)])]), before)
    current = verdicts(states, limits.down_seconds)
    if described_anew or not current.equals(verdicts(before, limits.down_seconds)):
        _keep(tick, findings_in(facts_at(store, states, time, limits, tick.settings.identity)))
        store.state.put(BASIS, basis)
    # Saved last: after a crash, the same samples must again look like news.
    states.write_parquet(buffer := io.BytesIO())
    store.state.put(STATES, buffer.getvalue())
    if store.extent("ports"):
        store.state.put(STATES_THROUGH, min(tick.watermark, store.watermark() or tick.watermark).isoformat().encode())
    memory.repeats = _hashes_of_repeats(
        store.read("ports", Span(tick.watermark - LATE, believed.end), columns=SAID), current
    )


def _repeats(store: Store, memory: _Memory, span: Span) -> bool:
    if not len(memory.repeats) or store.count("ports", span) > MOST_ROWS_CHECKED:
        return False
    said = store.read("ports", span, columns=SAID).hash_rows().to_numpy()
    return bool((memory.repeats.take(memory.repeats.searchsorted(said), mode="clip") == said).all())


def _hashes_of_repeats(said: pl.DataFrame, current: pl.DataFrame) -> NDArray[np.uint64]:
    agrees = [pl.col(name).is_null() | (pl.col(name) == pl.col(f"{name}_right")) for name in GAUGES]
    link_agrees = pl.col("link_up").is_null() | ((pl.col("link_up") == 0) == pl.col("down"))
    stays_down = (pl.col("link_up") == 0) & pl.col("down") & agrees[-1]
    same = said.unique().join(current, on=["device", "port"], how="left")
    return np.sort(same.filter(pl.all_horizontal(*agrees, link_agrees) | stays_down)[SAID].hash_rows().to_numpy())


def stored_states(store: Store) -> pl.DataFrame:
    saved = store.state.get(STATES)
    return pl.read_parquet(saved) if saved else NO_STATES


def _keep(tick: Tick, findings: list[Finding]) -> None:
    results = tick.store.results
    starts = {finding.id: finding.start for finding in results.overlapping(FINDINGS, Finding)}
    results.put(
        FINDINGS, [finding.model_copy(update={"start": starts.get(finding.id, tick.now)}) for finding in findings]
    )
    results.delete(FINDINGS, starts.keys() - {finding.id for finding in findings})
