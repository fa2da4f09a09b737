"""Keeps the stored findings equal to what the audit finds now."""

import io

import polars as pl

from tailwatch.monitor.tick import Tick
from tailwatch.store.store import Store
from tailwatch_pipelines.history import Span
from tailwatch_pipelines.reports.audit.port_states import NO_STATES, port_states, verdicts
from tailwatch_pipelines.reports.audit.report import audit
from tailwatch_pipelines.reports.results import Finding
from tailwatch_pipelines.reports.windows import INSTANT, clipped

FINDINGS = "findings"
STATES = "audit/port_states"
# What the findings were last worked out under: the settings, the names, and how many links had begun.
BASIS = "audit/basis"


def update(tick: Tick) -> None:
    """Port states outlive the samples, so a finding ends on evidence and not because its data stopped."""
    store, limits = tick.store, tick.settings.reports
    believed = Span(end=tick.watermark + INSTANT)
    spans = [part for span in tick.changed.get("ports", ()) if (part := clipped(span, believed))]
    before = stored_states(store)
    states = port_states(store, spans, before)
    time = max(tick.now, tick.watermark)
    begun = store.read("links", Span(end=time + INSTANT), columns=["time"]).height
    basis = f"{limits!r} {tick.settings.identity!r} {store.names().height} {begun}".encode()
    same_ports = verdicts(states, limits.down_seconds).equals(verdicts(before, limits.down_seconds))
    if not same_ports or tick.changed.keys() & {"links", "settings"} or store.state.get(BASIS) != basis:
        _keep(tick, audit(store, states, time, limits, tick.settings.identity).findings)
        store.state.put(BASIS, basis)
    # Saved last: after a crash, the same samples must again look like news.
    if spans:
        buffer = io.BytesIO()
        states.write_parquet(buffer)
        store.state.put(STATES, buffer.getvalue())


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
