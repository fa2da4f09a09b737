"""Events: conditions strong enough to list. One ends on a clear reading, never because its port went quiet."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Iterable
from datetime import datetime
from typing import NamedTuple

import numpy as np
import polars as pl
from pydantic import BaseModel

from tailwatch_pipelines.conditions.registry import event_rules
from tailwatch_pipelines.conditions.rules import Fall, Rule, Surge
from tailwatch_pipelines.conditions.signs import APPEARED, HOLD_RATIO, SIGN_SCHEMA, SUBJECT
from tailwatch_pipelines.conditions.thresholds import EventThresholds
from tailwatch_pipelines.history import MINUTE
from tailwatch_pipelines.signals.arrays import Hashes, frame_of, hashes_of, numbered, places_in
from tailwatch_pipelines.signals.ports import PRIORITY, RECEIVED
from tailwatch_pipelines.signals.samples import MINUTE_US, Flags, Integers, Reals, epoch_us

# A surge is judged against this much of its port's past.
PAST = 10 * MINUTE
# One minute may be quiet by chance.
LEAST_PAST_MINUTES = 2

Subject = tuple[str, str | None, str | None, int | None]


class Event(BaseModel):
    """A condition on a port or GPU, whether or not a job suffers."""

    id: str
    start: datetime
    end: datetime | None
    kind: str
    device: str
    port: str | None = None
    queue: str | None = None
    gpu: int | None = None
    summary: str
    # Worth an alert by itself, as a dead link is and a burst of ECN marks is not.
    harmful: bool = False
    # The reading that made it an event, or harmful, and what it was judged against. `summary` gives the unit.
    value: float | None = None
    usual: float | None = None
    # The minutes whose data showed that it had begun, and that it was over.
    first_minute: datetime | None = None
    recovery_seen: datetime | None = None


class Sign(NamedTuple):
    time: datetime
    subject: Subject
    # The name of its rule, or APPEARED.
    measure: str
    value: float
    worst: float
    # For a surge, the higher of its siblings' and its own past.
    usual: float | None
    first: datetime
    last: datetime | None
    # It is strong enough to begin an event.
    begins: bool

    @property
    def kind(self) -> str:
        return self.measure.partition("/")[0]


class EventTracker:
    """Takes signs in order of time, starting from the events that were open before the first."""

    def __init__(self, open_events: Iterable[Event], limits: EventThresholds) -> None:
        self._limits, self._rules = limits, event_rules(limits)
        self._open: defaultdict[Subject, dict[str, Event]] = defaultdict(dict)
        for event in open_events:
            reopened = event.model_copy(update={"end": None, "recovery_seen": None})
            self._open[event.device, event.port, event.queue, event.gpu][event.kind] = reopened
        self.ended: list[Event] = []

    @property
    def open_events(self) -> list[Event]:
        return [event for by_kind in self._open.values() for event in by_kind.values()]

    def feed(self, signs: pl.DataFrame, start: datetime) -> None:
        """The signs before `start`, back to PAST, serve only as the past."""
        telling = self._telling(signs, start) if signs.height else []
        known = {(sign.subject, sign.kind, sign.time): sign for sign in telling}
        for sign in (sign for sign in telling if sign.time >= start):
            ongoing = self._open[sign.subject]
            if sign.measure == APPEARED:
                # A whole minute without a sign clears a level. A gauge has to show that it is back.
                for kind, event in list(ongoing.items()):
                    if not isinstance(self._rules[kind], Fall) and (sign.subject, kind, sign.time) not in known:
                        self._end(event, sign, sign.time)
            elif sign.kind in ongoing:
                self._continue(ongoing[sign.kind], sign, known.get((sign.subject, sign.kind, sign.time - MINUTE)))
            elif sign.begins:
                ongoing[sign.kind] = _event(sign, self._rules[sign.measure], sign.usual)
                if isinstance(self._rules[sign.measure], Fall):
                    self._continue(ongoing[sign.kind], sign, None)

    def _telling(self, signs: pl.DataFrame, start: datetime) -> list[Sign]:
        """Only the signs of what is open or begins, in order. On a busy fabric most ports are as they always are."""
        subjects, (numbers, examples) = hashes_of(signs, SUBJECT), numbered(hashes_of(signs, ["kind"]))
        measures: list[str] = signs["kind"][examples].to_list()
        keys = subjects + _kind_hashes(measure.partition("/")[0] for measure in measures)[numbers]
        rules = [self._rules.get(measure) for measure in measures]
        begins, usual = self._beginnings(signs, subjects, keys, rules, numbers)
        begins &= signs["time"].to_physical().to_numpy() >= epoch_us(start)
        opened = [(subject, kind) for subject, events in self._open.items() for kind in events]
        if not opened and not begins.any():
            return []
        rows = pl.DataFrame([one for one, _ in opened], {name: SIGN_SCHEMA[name] for name in SUBJECT}, orient="row")
        open_subjects = hashes_of(rows, SUBJECT)
        appearances = np.concatenate([subjects[begins], open_subjects]) + _kind_hashes([APPEARED])
        wanted = [keys[begins], open_subjects + _kind_hashes(kind for _, kind in opened), appearances]
        at = np.flatnonzero(places_in(np.concatenate(wanted), keys) >= 0)
        telling = signs[at].with_columns(frame_of({"usual": usual[at], "begins": begins[at]}))
        found = [Sign(row[0], row[1:5], *row[5:]) for row in telling.iter_rows()]
        return sorted(found, key=lambda sign: (sign.time, sign.measure != APPEARED, sign.measure))

    def _beginnings(
        self, signs: pl.DataFrame, subjects: Hashes, keys: Hashes, rules: list[Rule | None], numbers: Integers
    ) -> tuple[Flags, Reals]:
        """Each sign's `begins` and `usual`. Its rule is `rules[number]`; its key stands for subject and kind."""
        floors = np.array([rule.floor if rule else np.inf for rule in rules])[numbers]
        falls, surges = (np.array([isinstance(rule, sort) for rule in rules])[numbers] for sort in (Fall, Surge))
        value, worst, usual = (signs[name].to_numpy(writable=True) for name in ("value", "worst", "usual"))
        begins = np.where(falls, usual - worst, value) >= floors
        begins &= ~(surges & (value < self._limits.over_siblings * usual))
        if len(at := np.flatnonzero(begins & surges)):
            own = _own_past(at, subjects, keys, signs["time"].to_physical().to_numpy().view(np.uint64), value)
            begins[at], usual[at] = value[at] >= self._limits.over_past * own, np.fmax(usual[at], own)
        return begins, usual

    def _continue(self, event: Event, sign: Sign, minute_before: Sign | None) -> None:
        rule = self._rules[sign.measure]
        if isinstance(rule, Fall):
            if (event.usual or 0) - sign.value < rule.floor / 2:
                self._end(event, sign, sign.last or sign.first)
        elif sign.value <= (event.usual or 0) * (HOLD_RATIO if isinstance(rule, Surge) else 0):
            self._end(event, sign, (minute_before and minute_before.last) or sign.time)
        elif not event.harmful and sign.value >= rule.harmful_from:
            update = _event(sign, rule, event.usual).model_dump(include={"harmful", "summary", "value"})
            self._open[sign.subject][sign.kind] = event.model_copy(update=update)

    def _end(self, event: Event, sign: Sign, time: datetime) -> None:
        del self._open[sign.subject][event.kind]
        self.ended.append(event.model_copy(update={"end": max(time, event.start), "recovery_seen": sign.time}))


def _kind_hashes(kinds: Iterable[str]) -> Hashes:
    return np.array([hash(kind) for kind in kinds], np.int64).view(np.uint64)


def _own_past(at: Integers, subjects: Hashes, keys: Hashes, time_us: Hashes, values: Reals) -> Reals:
    """For the signs `at`: the highest value in the minutes of PAST since their subject appeared, or NaN while those are
    too few. Given enough, the minute just before is left out, since it may hold the onset."""
    back = np.arange(PAST // MINUTE + 1)
    minutes = time_us[at, None] - (back * MINUTE_US).astype(np.uint64)
    wanted = np.stack([keys[at, None] + minutes, (subjects[at] + _kind_hashes([APPEARED]))[:, None] + minutes])
    own, appeared = places_in(keys + time_us, wanted.ravel()).reshape(wanted.shape)
    known = np.where(appeared >= 0, back, back[-1]).min(axis=1, keepdims=True)
    counts = (back <= known) & (back > (known > LEAST_PAST_MINUTES + 1))
    highest = np.where(counts & (own >= 0), values[own], 0).max(axis=1)
    return np.where(known[:, 0] >= LEAST_PAST_MINUTES, highest, np.nan)


def _event(sign: Sign, rule: Rule, usual: float | None) -> Event:
    device, port, queue, gpu = sign.subject
    value = sign.worst if isinstance(rule, Fall) or rule.quotes == "worst" else sign.value
    series = queue and (f"priority {queue}" if re.match(PRIORITY, queue) else f"({queue})")
    wording = (isinstance(rule, Surge) and queue == RECEIVED and rule.received_wording) or rule.wording
    # Levels far under the floor are not kept, so none is quoted.
    against = f"against {usual:,.0f}" if usual else "against little or none"
    name = " ".join(filter(None, [device, port, series, None if gpu is None else f"GPU {gpu}"]))
    digest = hashlib.sha256(repr((sign.subject, sign.kind)).encode()).hexdigest()[:10]
    return Event(
        id=f"evt-{sign.time:%Y%m%d-%H%M}-{digest}",
        start=sign.first,
        end=None,
        kind=sign.kind,
        device=device,
        port=port,
        queue=queue,
        gpu=gpu,
        summary=f"{name} {wording.format(value=value, usual=usual or 0, against=against)}",
        harmful=sign.value >= rule.harmful_from,
        value=round(value, 4),
        usual=usual and round(usual, 4),
        first_minute=sign.time,
    )
