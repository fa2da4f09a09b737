"""From signs to events. An event ends on a clear reading, never because its port went quiet."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime, timedelta

import polars as pl

from tailwatch_pipelines.fabric.events.kinds import Kind, event_kinds
from tailwatch_pipelines.fabric.events.signs import APPEARED, SIGN_SCHEMA, SUBJECT
from tailwatch_pipelines.fabric.events.thresholds import EventThresholds
from tailwatch_pipelines.incidents.queues import PRIORITY, RECEIVED
from tailwatch_pipelines.incidents.results import Event

MINUTE = timedelta(minutes=1)
# A surge is judged against this much of its port's past.
PAST = 10 * MINUTE
# One minute may be quiet by chance.
LEAST_PAST_MINUTES = 2
RECEIVED_MARKS = "received {value:,.0f} packets a second that a switch upstream had marked"

Subject = tuple[str, str | None, str | None, int | None]


@dataclass(frozen=True, slots=True)
class Sign:
    time: datetime
    subject: Subject
    kind: str
    # The name under which `event_kinds` has its rule.
    measure: str
    value: float
    worst: float
    usual: float | None
    first: datetime
    last: datetime | None


class Runs:
    """Takes signs in order of time, starting from the events that were open before the first."""

    def __init__(self, open_events: Iterable[Event], limits: EventThresholds) -> None:
        self._limits, self._kinds = limits, event_kinds(limits)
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
                    if self._kinds[event.kind].rule != "fall" and sign.time not in past[sign.subject, event.kind]:
                        self._end(event, sign, sign.time)
            elif ongoing := self._open.get(sign.subject, {}).get(sign.kind):
                self._continue(ongoing, sign, history)
            else:
                self._begin(sign, history, past[sign.subject, APPEARED])

    def _telling(self, signs: pl.DataFrame, start: datetime) -> list[Sign]:
        """Only the signs of what is open or may begin. On a busy fabric most ports are as they always are."""
        key, value, limits = [*SUBJECT, "name"], pl.col("value"), self._limits
        rules = pl.DataFrame(
            [(name, kind.rule, float(kind.floor)) for name, kind in self._kinds.items()],
            ["kind", "rule", "floor"],
            orient="row",
        )
        signs = signs.with_columns(name=pl.col("kind").str.strip_suffix("/frames"))
        earlier = signs.select(*SUBJECT, "kind", pl.col("time") + 2 * MINUTE, earlier="value")
        surged = value >= pl.max_horizontal(
            limits.over_siblings * pl.col("usual"), limits.over_past * pl.col("earlier"), 0
        )
        reach = pl.when(pl.col("rule") == "fall").then(pl.col("usual") - pl.col("worst")).otherwise(value)
        beginning = (
            signs.filter(pl.col("time") >= start)
            .join(rules, on="kind")
            .filter(reach >= pl.col("floor"))
            .join(earlier, on=[*SUBJECT, "kind", "time"], how="left", nulls_equal=True)
            .filter((pl.col("rule") != "surge") | surged)
        )
        opened = [(*subject, kind) for subject, events in self._open.items() for kind in events]
        wanted = pl.concat([beginning.select(key), pl.DataFrame(opened, beginning.select(key).schema, orient="row")])
        wanted = pl.concat([wanted, wanted.with_columns(name=pl.lit(APPEARED))])
        rows = signs.join(wanted, on=key, how="semi", nulls_equal=True).sort("time", pl.col("kind") != APPEARED, "kind")
        return [Sign(row[0], row[1:5], row[-1], *row[5:-1]) for row in rows.select(*SIGN_SCHEMA, "name").iter_rows()]

    def _begin(self, sign: Sign, history: dict[datetime, Sign], appearances: dict[datetime, Sign]) -> None:
        kind, usual = self._kinds[sign.measure], sign.usual
        if kind.rule == "fall":
            begins = usual is not None and usual - sign.worst >= kind.floor
        elif kind.rule == "surge":
            own = _own_past(sign, history, appearances)
            limits = self._limits
            begins = own is not None and sign.value >= max(
                kind.floor, limits.over_siblings * (usual or 0), limits.over_past * own
            )
            usual = max(usual or 0, own or 0)
        else:
            begins = sign.value >= kind.floor
        if begins:
            event = self._open[sign.subject][sign.kind] = _event(sign, kind, usual)
            if kind.rule == "fall":
                self._continue(event, sign, history)

    def _continue(self, event: Event, sign: Sign, history: dict[datetime, Sign]) -> None:
        kind = self._kinds[sign.measure]
        if kind.rule == "fall":
            if (event.usual or 0) - sign.value < kind.floor / 2:
                self._end(event, sign, sign.last or sign.first)
        elif sign.value <= (event.usual or 0) * (1.5 if kind.rule == "surge" else 0):
            before = history.get(sign.time - MINUTE)
            self._end(event, sign, before.last if before and before.last else sign.time)
        elif not event.harmful and (worse := _event(sign, kind, event.usual)).harmful:
            update = worse.model_dump(include={"harmful", "summary", "value"})
            self._open[sign.subject][sign.kind] = event.model_copy(update=update)

    def _end(self, event: Event, sign: Sign, time: datetime) -> None:
        del self._open[sign.subject][event.kind]
        self.ended.append(event.model_copy(update={"end": max(time, event.start), "recovery_seen": sign.time}))


def _own_past(sign: Sign, history: dict[datetime, Sign], appearances: dict[datetime, Sign]) -> float | None:
    """The highest of the last minutes, or None while they are too few. Given enough, the one before is left out, since
    it may hold the onset."""
    minutes = [sign.time - back * MINUTE for back in range(PAST // MINUTE + 1)]
    known = next((minutes[: back + 1] for back, minute in enumerate(minutes) if minute in appearances), minutes)[1:]
    if len(known) < LEAST_PAST_MINUTES:
        return None
    past = known[1:] if len(known[1:]) > LEAST_PAST_MINUTES else known
    return max(history[minute].value if minute in history else 0.0 for minute in past)


def _event(sign: Sign, kind: Kind, usual: float | None) -> Event:
    device, port, queue, gpu = sign.subject
    counted = sign.kind in ("link_flap", "pfc_watchdog")
    value = sign.value if counted or kind.rule == "surge" else sign.worst
    series = queue and (f"priority {queue}" if re.match(PRIORITY, queue) else f"({queue})")
    wording = RECEIVED_MARKS if (sign.kind, queue) == ("ecn_surge", RECEIVED) else kind.wording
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
        harmful=sign.value >= kind.harmful_from,
        value=round(value, 4),
        usual=usual and round(usual, 4),
        first_minute=sign.time,
    )
