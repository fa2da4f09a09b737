"""Reads the raw samples that have changed, and keeps everything that is derived from them: summaries and events.

Whole minutes are derived again, so any batching, late data and a restart give what one pass gives.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from itertools import pairwise
from weakref import WeakKeyDictionary

import numpy as np
import polars as pl
from cachetools import FIFOCache

from tailwatch.monitor import events, fading, rollups
from tailwatch.monitor.pieces import overlap, pieces
from tailwatch.monitor.recabling import recabling
from tailwatch.monitor.tick import Tick
from tailwatch.store.store import Store
from tailwatch_pipelines.conditions.minutes import COLUMNS, MinutePass, Minutes, samples_of
from tailwatch_pipelines.conditions.signs import NO_SIGNS, SIGN_SCHEMA
from tailwatch_pipelines.executor import FrameFunction
from tailwatch_pipelines.fabric.model import Fabric
from tailwatch_pipelines.history import EARLIEST, HOUR, INSTANT, MINUTE, Span, Where, floor_to, merge_spans
from tailwatch_pipelines.records import REAL, RecordName
from tailwatch_pipelines.regressions import samples
from tailwatch_pipelines.signals import collectives
from tailwatch_pipelines.signals.collectives import RANK_COLUMNS, RANK_SPREAD, TIMING_COLUMNS
from tailwatch_pipelines.signals.samples import LOOKBACK, OBSERVED, epoch_us

# Nearly always this reaches the sample before the previous minute.
USUAL_LOOKBACK = MINUTE + timedelta(seconds=15)
# Nearly always a late sample changes nothing after this.
USUAL_EFFECT = 4 * MINUTE
# New cabling and new names are applied to at most this many stored samples, the newest.
RECABLED_ROWS = 20_000_000
# Two for the present, whose previous minute may still get rows, and two for a backlog.
TAILS_KEPT = 4


@dataclass(frozen=True)
class Summary:
    name: str
    record: RecordName
    columns: tuple[str, ...]
    # From raw rows to rows with a `time`. It treats each job by itself, and can be pickled.
    reduce: FrameFunction
    # A raw row bears on the summary's rows up to this far from it, on either side.
    reach: timedelta = timedelta()
    # Otherwise it is kept as long as the results are.
    expires_with_samples: bool = False


SUMMARIES = (
    Summary(rollups.COLLECTIVE_HISTOGRAMS, "collectives", RANK_COLUMNS, collectives.minute_histograms, RANK_SPREAD),
    Summary(rollups.TIMING_HISTOGRAMS, "timings", TIMING_COLUMNS, collectives.timing_histograms),
)


@dataclass
class _Memory:
    """What saves a turn from reading the past again. Losing it changes no result."""

    names: pl.DataFrame
    # By record and minute: each series' last samples before that minute.
    tails: dict[RecordName, FIFOCache[datetime, pl.DataFrame]] = field(
        default_factory=lambda: {record: FIFOCache(TAILS_KEPT) for record in COLUMNS}
    )
    # By record: the newest minute, and how many rows it had when it was last derived.
    open_minutes: dict[RecordName, tuple[datetime, int]] = field(default_factory=dict)
    roles: tuple[Fabric, pl.DataFrame] | None = None
    # Rollups from this hour on were written at this wall-clock time, and cannot be folded for some hours.
    unfolded: tuple[datetime, datetime] = (EARLIEST, EARLIEST)


_memories: WeakKeyDictionary[Store, _Memory] = WeakKeyDictionary()


def update(tick: Tick) -> None:
    for record in dict.fromkeys(summary.record for summary in SUMMARIES):
        summarise(tick, record, [summary for summary in SUMMARIES if summary.record == record])
    names, memory = tick.history.names(), _memories.pop(tick.store, None)
    if memory is None or not (memory.names is names or memory.names.equals(names)):
        memory = _Memory(names)
    with recabling(tick, events.EVENTS) as recabled:
        if recabled:
            memory.open_minutes.clear()
        ports = [*tick.changed.get("ports", []), *_recabled(tick, recabled)]
        redone = _Counters(tick, memory, "ports").update(ports)
        fading.update(tick, redone)
        redone += _Counters(tick, memory, "gpus").update(tick.changed.get("gpus", []))
        events.update(tick, redone)
    # Not after a failure, which may leave the events behind their signs.
    _memories[tick.store] = memory


def summarise(tick: Tick, record: RecordName, summaries: list[Summary], outdated: Iterable[Span] = ()) -> None:
    """A record's summaries share one reading of its rows. `outdated` are whole minutes to derive again although they
    have no new rows, as when a placement gives rows another job."""
    reach = max(summary.reach for summary in summaries)
    minutes = -(-reach // MINUTE) * MINUTE
    changed = [span.widened(minutes, minutes) for span in tick.changed.get(record, [])]
    columns = list(dict.fromkeys(column for summary in summaries for column in summary.columns))
    for span in pieces(tick, record, [*changed, *outdated]):
        rows = tick.history.read(record, span.widened(reach, reach), columns=columns)
        for summary in summaries:
            reduced = tick.executor.by_key(summary.reduce, rows, "job")
            _replace(tick, summary.name, span, reduced, summary.expires_with_samples)


def durations(tick: Tick, spans: Iterable[Span]) -> Iterator[tuple[Span, pl.DataFrame, pl.DataFrame]]:
    """Piece by piece, the durations that verdicts are drawn from, and the rows of benchmark runs.

    Verdicts ask for these once a minute, so they are not among the SUMMARIES that every turn renews.
    """
    for span in pieces(tick, "collectives", spans, "timings"):
        rows = tick.history.read("collectives", span, columns=samples.COLLECTIVE_COLUMNS)
        ranks = samples.as_ranks(rows, tick.history.read("timings", span, columns=samples.TIMING_COLUMNS))
        yield span, tick.executor.by_key(samples.summarise, ranks, "job"), rows.drop_nulls("run")


def _replace(tick: Tick, name: str, span: Span, rows: pl.DataFrame, expires_with_samples: bool) -> None:
    """Rows outside the span are left out. They are stored in order of time, so that a query skips other ranges."""
    store, time_us = tick.store, rows["time"].to_physical().to_numpy()
    at = np.flatnonzero((time_us >= epoch_us(span.start)) & (time_us < epoch_us(span.end)))
    if len(at) < rows.height or (np.diff(time_us) < 0).any():
        rows = rows[at[np.argsort(time_us[at], kind="stable")]]
    if expires_with_samples:
        store.summaries.replace(name, span, rows, timedelta(days=tick.settings.store.raw_days))
    else:
        store.summaries.replace(name, span, rows, written_after=store.expired_through())


def _recabled(tick: Tick, recabled: list[Span]) -> list[Span]:
    """The newest stored samples that the change bears on. What has outlived some of its samples stays as it is."""
    if not recabled or (extent := tick.store.extent("ports")) is None:
        return []
    start = max(extent.start, recabled[0].start, rollups.outlived_until(tick.store))
    stored = Span(start, floor_to(tick.watermark, MINUTE) + MINUTE)
    if stored.start >= stored.end:
        return []
    share = min(RECABLED_ROWS / max(tick.store.count("ports", stored), 1), 1)
    return [Span(floor_to(stored.end - (stored.end - stored.start) * share, MINUTE), stored.end)]


class _Counters:
    """One turn's work on the samples of ports or of GPUs, each of which is judged against the ones before it."""

    def __init__(self, tick: Tick, memory: _Memory, record: RecordName) -> None:
        self.tick, self.memory, self.record, self.tails = tick, memory, record, memory.tails[record]

    def update(self, changed: list[Span]) -> list[Span]:
        """Gives the spans whose signs were written."""
        for time in [time for time in self.tails if overlap(Span(time - LOOKBACK, time), changed)]:
            del self.tails[time]
        if changed and min(changed).start < self.memory.open_minutes.get(self.record, (EARLIEST, 0))[0]:
            del self.memory.open_minutes[self.record]
        done: list[Span] = []
        for span in merge_spans(changed, USUAL_EFFECT):
            usual = self._unfolded(span.widened(timedelta(), USUAL_EFFECT))
            done += self._derive(usual)
            # A series that is polled rarely, or fell silent, feels a late sample for longer.
            tail = self.tails.get(usual.end)
            if tail is not None and (tail["time"] < span.end + USUAL_EFFECT / 2).any():
                done += self._derive(self._unfolded(Span(usual.end, max(usual.end, span.end + LOOKBACK + 2 * MINUTE))))
        return done

    def _unfolded(self, span: Span) -> Span:
        """A folded hour can only be derived again whole."""
        tick, (hour, written) = self.tick, self.memory.unfolded
        if self.record != "ports" or (span.start >= hour and tick.now - written < HOUR):
            return span
        return rollups.with_folded_hours(tick.store, span)

    def _derive(self, whole: Span) -> list[Span]:
        tick, done = self.tick, []
        for span in self._cut_at_recablings(whole):
            rows = self._read(span)
            if span.end > tick.watermark:
                # The newest minute is offered whenever the watermark moves, and counters come less often than that.
                if self.memory.open_minutes.get(self.record) == (span.start, rows.height):
                    continue
                self.memory.open_minutes[self.record] = span.start, rows.height
            shares = self._minutes(span, rows)
            for time in shares[0].tails if shares else ():
                self._keep_tail(time, pl.concat([share.tails[time] for share in shares]))
            signs = pl.concat([share.signs for share in shares]) if shares else NO_SIGNS
            _replace(tick, events.SIGNS[self.record], span, signs, expires_with_samples=True)
            for index, name in enumerate(rollups.KEPT[self.record] if shares else ()):
                kept = pl.concat([share.kept[index] for share in shares])
                _replace(tick, name, span, kept, expires_with_samples=False)
            if shares and self.record == "ports" and span.end > tick.watermark:
                hour = floor_to(tick.watermark, HOUR)
                if (shares[0].kept[0]["time"] >= hour).any():
                    self.memory.unfolded = hour, tick.now
            done.append(span)
        return done

    def _keep_tail(self, time: datetime, tail: pl.DataFrame) -> None:
        """A large fabric's tail takes 60 MB, so those that it overtakes are dropped."""
        for older in [older for older in self.tails if time - LOOKBACK < older < time - MINUTE]:
            del self.tails[older]
        self.tails[time] = tail

    def _cut_at_recablings(self, whole: Span) -> Iterator[Span]:
        recablings = self.tick.history.recablings if self.record == "ports" else []
        for piece in pieces(self.tick, self.record, [whole]):
            cuts = {floor_to(time - INSTANT, MINUTE) + MINUTE for time in recablings if piece.start < time < piece.end}
            edges = [piece.start, *sorted(cut for cut in cuts if cut < piece.end), piece.end]
            yield from (Span(*pair) for pair in pairwise(edges))

    def _minutes(self, span: Span, rows: pl.DataFrame) -> list[Minutes]:
        tick, limits = self.tick, self.tick.settings.incidents
        past = self.tails.get(span.start)
        if past is None:
            past = self._read(Span(span.start - USUAL_LOOKBACK, span.start))
        if rows.is_empty() and past.is_empty():
            return []
        # The next turn begins with the last minute that has rows, or after it.
        last = rows["time"].max()
        next_starts = {floor_to(time, MINUTE) for time in (last, span.end) if isinstance(time, datetime)}
        earlier = tick.store.summaries.read(
            events.SIGNS[self.record], SIGN_SCHEMA, Span(span.start - MINUTE, span.start)
        )
        one_pass = MinutePass(
            self.record,
            span.start,
            sorted(time for time in next_starts if time not in self.tails),
            earlier,
            self._roles(span.start) if self.record == "ports" else None,
            limits.events,
            limits.xmit_wait_tick_seconds,
        )
        shares = tick.executor.map(one_pass, pl.concat([past, rows]), "device")
        devices = [device for share in shares for device in share.lacking_a_past]
        if devices and (longer := self._long_past(span.start, devices)) is not None:
            others = past.filter(~pl.col("device").is_in(devices))
            shares = tick.executor.map(one_pass, pl.concat([longer, others, rows]), "device")
        return shares

    def _long_past(self, start: datetime, devices: list[str]) -> pl.DataFrame | None:
        """The tail of these devices at `start`, from all the samples that can bear on it."""
        tail, where = None, {"device" if self.record == "ports" else "host": devices}
        for span in pieces(self.tick, self.record, [Span(start - LOOKBACK, start)]):
            if (rows := self._read(span, where)).height:
                tail = samples_of(self.record, rows if tail is None else pl.concat([tail, rows])).tail(epoch_us(start))
        return tail

    def _read(self, span: Span, where: Where | None = None) -> pl.DataFrame:
        rows = self.tick.history.read(self.record, span, columns=COLUMNS[self.record], where=where)
        if self.record == "gpus":
            rows.columns = [name.replace("host", "device") for name in rows.columns]
        return rows.hstack([pl.Series(OBSERVED, dtype=REAL).clear(rows.height)])

    def _roles(self, time: datetime) -> pl.DataFrame:
        fabric, memory = self.tick.history.fabric(time), self.memory
        if memory.roles is None or memory.roles[0] is not fabric:
            roles = fabric.roles(memory.names.filter(record="ports"))
            memory.roles = fabric, roles.drop("peer_device", "peer_port", "rail")
        return memory.roles[1]
