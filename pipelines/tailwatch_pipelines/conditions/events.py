"""Events: conditions strong enough to list. One ends on a clear reading, never because its port went quiet."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime, timedelta
from math import inf

import numpy as np
import polars as pl
from pydantic import BaseModel

from tailwatch_pipelines.conditions.registry import event_rules
from tailwatch_pipelines.conditions.rules import Fall, Rule, Surge
from tailwatch_pipelines.conditions.signs import APPEARED, HOLD_RATIO, SIGN_SCHEMA, SUBJECT
from tailwatch_pipelines.conditions.thresholds import EventThresholds
from tailwatch_pipelines.signals.arrays import Hashes, hashes_of, numbered, places_in
from tailwatch_pipelines.signals.ports import PRIORITY, RECEIVED
from tailwatch_pipelines.signals.samples import MINUTE_US, Flags, Integers, epoch_us

MINUTE = timedelta(minutes=1)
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


@dataclass(frozen=True, slots=True)
class Sign:
    time: datetime
    subject: Subject
    kind: str
    # The name of its rule.
    measure: str
    value: float
    worst: float
    usual: float | None
    first: datetime
    last: datetime | None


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
        past: defaultdict[tuple[Subject, str], dict[datetime, Sign]] = defaultdict(dict)
        telling = self._telling(signs, start)
        for sign in telling:
            past[sign.subject, sign.kind][sign.time] = sign
        for sign in telling:
            history = past[sign.subject, sign.kind]
            if sign.time < start:
                continue
            if sign.kind == APPEARED:
                for event in list(self._open.get(sign.subject, {}).values()):
                    if (
                        not isinstance(self._rules[event.kind], Fall)
                        and sign.time not in past[sign.subject, event.kind]
                    ):
                        self._end(event, sign, sign.time)
            elif ongoing := self._open.get(sign.subject, {}).get(sign.kind):
                self._continue(ongoing, sign, history)
            else:
                self._begin(sign, history, past[sign.subject, APPEARED])

    def _telling(self, signs: pl.DataFrame, start: datetime) -> list[Sign]:
        """Only the signs of what is open or may begin. On a busy fabric most ports are as they always are."""
        if signs.is_empty():
            return []
        subjects, (numbers, examples) = hashes_of(signs, SUBJECT), numbered(hashes_of(signs, ["kind"]))
        names: list[str] = signs["kind"][examples].to_list()
        keys = subjects + _kind_hashes(name.partition("/")[0] for name in names)[numbers]
        wanted = self._may_begin(signs, start, keys, [self._rules.get(name) for name in names], numbers)
        opened = [(subject, kind) for subject, events in self._open.items() for kind in events]
        if not opened and not wanted.any():
            return []
        rows = pl.DataFrame([one for one, _ in opened], {name: SIGN_SCHEMA[name] for name in SUBJECT}, orient="row")
        open_subjects = hashes_of(rows, SUBJECT)
        open_keys = open_subjects + _kind_hashes(kind for _, kind in opened)
        appearances = np.concatenate([subjects[wanted], open_subjects]) + _kind_hashes([APPEARED])
        at = np.flatnonzero(places_in(np.concatenate([keys[wanted], open_keys, appearances]), keys) >= 0)
        telling = [Sign(row[0], row[1:5], row[5].partition("/")[0], *row[5:]) for row in signs[at].iter_rows()]
        return sorted(telling, key=lambda sign: (sign.time, sign.kind != APPEARED, sign.measure))

    def _may_begin(
        self, signs: pl.DataFrame, start: datetime, keys: Hashes, rules: list[Rule | None], numbers: Integers
    ) -> Flags:
        """Each sign's rule is `rules[number]`. Of a surge's past, only the minute before last is looked at here."""
        floors = np.array([rule.floor if rule else inf for rule in rules])[numbers]
        falls, surges = (np.array([isinstance(rule, sort) for rule in rules])[numbers] for sort in (Fall, Surge))
        value, worst, usual = (signs[name].to_numpy() for name in ("value", "worst", "usual"))
        time_us = signs["time"].to_numpy().view(np.int64)
        moments = keys + time_us.view(np.uint64)
        earlier = np.append(value, 0)[places_in(moments + np.uint64(2 * MINUTE_US), moments)]
        surge_floors = np.fmax(floors, np.fmax(self._limits.over_siblings * usual, self._limits.over_past * earlier))
        strong: Flags = np.where(falls, usual - worst, value) >= np.where(surges, surge_floors, floors)
        return strong & (time_us >= epoch_us(start))

    def _begin(self, sign: Sign, history: dict[datetime, Sign], appearances: dict[datetime, Sign]) -> None:
        rule, usual = self._rules[sign.measure], sign.usual
        if isinstance(rule, Fall):
            begins = usual is not None and usual - sign.worst >= rule.floor
        elif isinstance(rule, Surge):
            own = _own_past(sign, history, appearances)
            limits = self._limits
            begins = own is not None and sign.value >= max(
                rule.floor, limits.over_siblings * (usual or 0), limits.over_past * own
            )
            usual = max(usual or 0, own or 0)
        else:
            begins = sign.value >= rule.floor
        if begins:
            event = self._open[sign.subject][sign.kind] = _event(sign, rule, usual)
            if isinstance(rule, Fall):
                self._continue(event, sign, history)

    def _continue(self, event: Event, sign: Sign, history: dict[datetime, Sign]) -> None:
        rule = self._rules[sign.measure]
        if isinstance(rule, Fall):
            if (event.usual or 0) - sign.value < rule.floor / 2:
                self._end(event, sign, sign.last or sign.first)
        elif sign.value <= (event.usual or 0) * (HOLD_RATIO if isinstance(rule, Surge) else 0):
            before = history.get(sign.time - MINUTE)
            self._end(event, sign, before.last if before and before.last else sign.time)
        elif not event.harmful and (worse := _event(sign, rule, event.usual)).harmful:
            update = worse.model_dump(include={"harmful", "summary", "value"})
            self._open[sign.subject][sign.kind] = event.model_copy(update=update)

    def _end(self, event: Event, sign: Sign, time: datetime) -> None:
        del self._open[sign.subject][event.kind]
        self.ended.append(event.model_copy(update={"end": max(time, event.start), "recovery_seen": sign.time}))


def _kind_hashes(kinds: Iterable[str]) -> Hashes:
    return np.array([hash(kind) for kind in kinds], np.int64).view(np.uint64)


def _own_past(sign: Sign, history: dict[datetime, Sign], appearances: dict[datetime, Sign]) -> float | None:
    """The highest of the last minutes, or None while they are too few. Given enough, the one before is left out, since
    it may hold the onset."""
    minutes = [sign.time - back * MINUTE for back in range(PAST // MINUTE + 1)]
    known = next((minutes[: back + 1] for back, minute in enumerate(minutes) if minute in appearances), minutes)[1:]
    if len(known) < LEAST_PAST_MINUTES:
        return None
    past = known[1:] if len(known[1:]) > LEAST_PAST_MINUTES else known
    return max(history[minute].value if minute in history else 0.0 for minute in past)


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
